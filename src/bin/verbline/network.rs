//! The options that every command with a connection shares.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use verbline::{Builder, ConnectOptions, PollMode, QpKind, SharedKey, Transport, Worker};

use crate::failure::Result;

/// What a listener writes to stderr before its address.
pub const LISTENING: &str = "listening on ";

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkArgs {
    /// What carries the messages; auto tries shm, then rdma, then tcp
    #[arg(long, default_value = "auto", value_parser = transport_parser())]
    transport: TransportChoice,

    /// The kind of queue pair, which the connecting side chooses
    #[arg(long, value_enum, default_value = "rc")]
    qp: QpChoice,

    /// How this process waits for messages [default: adaptive, or busy for bench]
    #[arg(long, value_enum)]
    poll: Option<PollChoice>,

    /// The RDMA device [default: the first with an active port]
    #[arg(long, value_name = "NAME[:PORT]", value_parser = parse_device)]
    device: Option<Device>,

    /// The entry of the port's GID table [default: chosen by address]
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,

    /// The port for tcp's data, to let through a firewall [default: any]
    #[arg(long, value_name = "PORT")]
    data_port: Option<u16>,

    /// A file with the secret that both sides share
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,

    /// Listen off loopback without a key, admitting anyone
    #[arg(long, conflicts_with = "key_file")]
    no_auth: bool,

    /// Give each message a work request of its own
    #[arg(long)]
    pub no_packing: bool,
}

#[derive(Clone, Copy)]
struct TransportChoice(Option<Transport>);

#[derive(Clone, Copy, ValueEnum)]
enum QpChoice {
    Rc,
    Ud,
    Xrc,
}

#[derive(Clone, Copy, ValueEnum)]
enum PollChoice {
    Adaptive,
    Busy,
    Event,
}

#[derive(Clone)]
struct Device {
    name: String,
    port: Option<u8>,
}

impl NetworkArgs {
    /// The mode that was asked for, if any. Each command has a default of its own.
    pub fn poll_mode(&self) -> Option<PollMode> {
        self.poll.map(|choice| match choice {
            PollChoice::Adaptive => PollMode::Adaptive,
            PollChoice::Busy => PollMode::Busy,
            PollChoice::Event => PollMode::Event,
        })
    }

    pub fn builder(&self, poll: PollMode) -> Result<Builder> {
        let mut builder = Worker::builder().poll_mode(poll).packing(!self.no_packing);
        if let Some(transport) = self.transport.0 {
            builder = builder.transport(transport);
        }
        if let Some(device) = &self.device {
            builder = builder.device(device.name.as_str());
            if let Some(port) = device.port {
                builder = builder.port(port);
            }
        }
        if let Some(index) = self.gid_index {
            builder = builder.gid_index(index);
        }
        if let Some(port) = self.data_port {
            builder = builder.data_port(port);
        }
        if let Some(path) = &self.key_file {
            builder = builder.key(SharedKey::from_file(path)?);
        }
        Ok(if self.no_auth { builder.no_auth() } else { builder })
    }

    pub fn connect_options(&self) -> ConnectOptions {
        ConnectOptions::new().qp(match self.qp {
            QpChoice::Rc => QpKind::Rc,
            QpChoice::Ud => QpKind::Ud,
            QpChoice::Xrc => QpKind::Xrc,
        })
    }
}

fn transport_parser() -> impl TypedValueParser<Value = TransportChoice> {
    PossibleValuesParser::new(["auto", "rdma", "shm", "tcp"]).map(|name| {
        let named = [Transport::Rdma, Transport::Shm, Transport::Tcp];
        TransportChoice(named.into_iter().find(|transport| transport.to_string() == name))
    })
}

fn parse_device(text: &str) -> Result<Device, &'static str> {
    let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
    match port.map(str::parse).transpose() {
        Ok(port) if !name.is_empty() && port != Some(0) => Ok(Device { name: name.into(), port }),
        _ => Err("expected a name and perhaps a port from 1 to 255, such as mlx5_0 or mlx5_0:1"),
    }
}

/// Checks the shape of `HOST:PORT`, leaving the name to be looked up later.
pub fn parse_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:7471 or [::1]:7471"),
    }
}
