//! The options that every command with a connection shares.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use verbline::{Builder, ConnectOptions, PollMode, QpKind, SharedKey, Transport, Worker};

use crate::failure::Result;
use crate::units::parse_device;

/// What a listener writes to stderr before its address.
pub const LISTENING: &str = "listening on ";

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkArgs {
    /// What carries the messages; auto tries shm, then rdma, then tcp [default: auto]
    #[arg(long, value_parser = transport_parser())]
    transport: Option<TransportChoice>,

    /// The kind of queue pair, which the connecting side chooses [default: rc]
    #[arg(long, value_enum)]
    qp: Option<QpChoice>,

    /// How this process waits for messages [default: adaptive, or busy for bench]
    #[arg(long, value_enum)]
    poll: Option<PollChoice>,

    /// The RDMA device [default: the first with an active port]
    #[arg(long, value_name = "NAME[:PORT]", value_parser = parse_device)]
    device: Option<(String, Option<u8>)>,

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
    no_packing: bool,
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

impl NetworkArgs {
    /// The mode that was asked for, if any. Each command has a default of its own.
    pub fn poll_mode(&self) -> Option<PollMode> {
        self.poll.map(|choice| match choice {
            PollChoice::Adaptive => PollMode::Adaptive,
            PollChoice::Busy => PollMode::Busy,
            PollChoice::Event => PollMode::Event,
        })
    }

    /// A flag beats its variable, which beats `poll` and whatever else a command sets.
    pub fn builder(&self, poll: PollMode) -> Result<Builder> {
        let variables = env::vars_os().filter(|(name, value)| !self.overrules(name, value));
        let mut builder = Worker::builder().environment(variables);
        builder = builder.poll_mode(poll).packing(!self.no_packing);
        if let Some(TransportChoice(Some(transport))) = self.transport {
            builder = builder.transport(transport);
        }
        if let Some((name, port)) = &self.device {
            builder = builder.device(name);
            if let Some(port) = *port {
                builder = builder.device_port(port);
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

    fn overrules(&self, variable: &OsStr, value: &OsStr) -> bool {
        let names_hardware = self.device.is_some() || self.gid_index.is_some();
        let bars_rdma = || ["shm", "tcp"].iter().any(|name| value.eq_ignore_ascii_case(name));
        match variable.to_str().and_then(|name| name.strip_prefix("VERBLINE_")) {
            Some("TRANSPORT") => self.transport.is_some() || (names_hardware && bars_rdma()),
            Some("QP") => self.qp.is_some(),
            Some("POLL") => self.poll.is_some(),
            Some("DEVICE") => self.device.is_some(),
            Some("GID_INDEX") => self.gid_index.is_some(),
            Some("DATA_PORT") => self.data_port.is_some(),
            Some("KEY_FILE" | "NO_AUTH") => self.key_file.is_some() || self.no_auth,
            Some("PACKING") => self.no_packing,
            _ => false,
        }
    }

    pub fn connect_options(&self) -> ConnectOptions {
        let options = ConnectOptions::new();
        match self.qp {
            None => options,
            Some(QpChoice::Rc) => options.qp(QpKind::Rc),
            Some(QpChoice::Ud) => options.qp(QpKind::Ud),
            Some(QpChoice::Xrc) => options.qp(QpKind::Xrc),
        }
    }
}

fn transport_parser() -> impl TypedValueParser<Value = TransportChoice> {
    PossibleValuesParser::new(["auto", "rdma", "shm", "tcp"]).map(|name| {
        let named = [Transport::Rdma, Transport::Shm, Transport::Tcp];
        TransportChoice(named.into_iter().find(|transport| transport.to_string() == name))
    })
}

/// Checks the shape of `HOST:PORT`, leaving the name to be looked up later.
pub fn parse_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:7471 or [::1]:7471"),
    }
}
