//! `verbline watch`: a line for each event, as it comes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};
use verbline::fabric::Watcher;
use verbline::{DeviceEvent, ErrorKind, inspect};

use crate::devices::Named;
use crate::failure::{Failure, Result, note};
use crate::table::{self, escaped};

/// How soon it finds, with nothing to write, that its reader has gone.
const GLANCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Only the events of this device [default: all]
    #[arg(long, value_name = "NAME[:PORT]", value_parser = Named::parse)]
    device: Option<Named>,

    /// The events of this Verbline process: those of its ports, queues and connections
    #[arg(long, value_name = "N")]
    pid: Option<u32>,

    /// Exit after this many events
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Print a JSON object for each event, one to a line
    #[arg(long, short)]
    json: bool,
}

/// An event from either source.
#[derive(Default, Serialize)]
struct Line {
    time: String,
    ifname: Option<String>,
    port: Option<u8>,
    event: String,
    code: Option<u32>,
    message: String,
    #[serde(flatten)]
    within: Option<Within>,
}

/// Where in a process it happened.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Within {
    pid: u32,
    node: String,
    worker: Option<usize>,
    lqpn: Option<u32>,
    conn: Option<u64>,
    peer: Option<String>,
    peer_name: Option<String>,
    peer_node: Option<String>,
    missed: Option<u64>,
}

enum Source {
    Devices(Watcher),
    Process(u32, inspect::Watch),
}

pub fn run(args: &Args) -> Result<()> {
    // Nothing is ever held back, so there is nothing to finish first.
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            0,
            Arc::new(AtomicBool::new(true)),
        )
        .map_err(|error| Failure::os("handle signals", error))?;
    }
    let mut source = Source::open(args)?;
    let mut shown = 0;
    while args.count.is_none_or(|count| shown < count) {
        let line = match source.next() {
            Ok(Some(line)) if args.device.as_ref().is_none_or(|it| line.concerns(it)) => line,
            Ok(_) if reader_has_gone() => break,
            Ok(_) => continue,
            Err(error) if error.kind() == ErrorKind::Closed => {
                note(escaped(error));
                break;
            }
            Err(error) => return Err(error.into()),
        };
        if !table::print_if_read(if args.json { table::json(&line) } else { line.for_people() })? {
            break;
        }
        shown += 1;
    }
    Ok(())
}

fn reader_has_gone() -> bool {
    poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

impl Source {
    /// Says on stderr when it is ready, so that a script can wait for that.
    fn open(args: &Args) -> Result<Self> {
        let Some(pid) = args.pid else { return Self::devices(args.device.as_ref()) };
        if let Some(named) = &args.device {
            named.check()?;
        }
        let watch = inspect::watch(pid)?;
        note(format_args!("watching process {pid}"));
        Ok(Self::Process(pid, watch))
    }

    fn devices(named: Option<&Named>) -> Result<Self> {
        let watcher = named.map_or_else(Watcher::all, |named| Watcher::device(&named.name));
        let watcher = watcher.map_err(|error| {
            Failure::new(format!("{error}. `watch --pid` follows a process on any transport"))
        })?;
        named.filter(|named| named.port.is_some()).map_or(Ok(()), Named::check)?;
        watcher.refused().iter().for_each(|why| note(format_args!("note: {}", escaped(why))));
        note(format_args!(
            "watching {}",
            escaped(watcher.devices().collect::<Vec<_>>().join(", "))
        ));
        Ok(Self::Devices(watcher))
    }

    fn next(&mut self) -> Result<Option<Line>, verbline::Error> {
        Ok(match self {
            Self::Devices(watcher) => watcher.next(Some(GLANCE))?.as_ref().map(Line::of_device),
            Self::Process(pid, watch) => {
                watch.next(Some(GLANCE))?.map(|it| Line::of_node(*pid, it))
            }
        })
    }
}

fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

impl Line {
    fn of_device(event: &DeviceEvent) -> Self {
        Self {
            time: stamp(SystemTime::now()),
            ifname: Some(event.device().to_owned()),
            port: event.port(),
            event: event.name().to_owned(),
            code: event.code(),
            message: event.message().to_owned(),
            within: None,
        }
    }

    fn of_node(pid: u32, event: inspect::Event) -> Self {
        let inspect::Event { node, worker, lqpn, connection, missed, peer, .. } = event;
        let (peer, peer_name, peer_node) =
            peer.map_or((None, None, None), |it| (Some(it.address), it.name, Some(it.node)));
        let conn = connection;
        let kind = || event.kind.to_string().to_uppercase().replace('-', "_");
        Self {
            time: stamp(event.time),
            ifname: event.device,
            port: event.port,
            event: event.name.unwrap_or_else(kind),
            code: event.code,
            message: event.message,
            within: Some(Within {
                pid,
                node,
                worker,
                lqpn,
                conn,
                peer,
                peer_name,
                peer_node,
                missed,
            }),
        }
    }

    /// A notice of missed events, or of a peer that was refused, belongs to no device.
    fn concerns(&self, named: &Named) -> bool {
        self.ifname.as_ref().is_none_or(|name| *name == named.name)
            && self.port.zip(named.port).is_none_or(|(port, wanted)| port == wanted)
    }

    fn for_people(&self) -> String {
        let Self { time, event, message, .. } = self;
        let mut link = self.ifname.clone().unwrap_or("-".into());
        link.extend(self.port.map(|port| format!("/{port}")));
        let subjects = self.within.iter().flat_map(|within| {
            let name = within.peer_name.as_ref().map(|name| format!(" ({name})"));
            [
                within.worker.map(|worker| format!("worker {worker}")),
                within.lqpn.map(|lqpn| format!("QP {lqpn}")),
                within.peer.as_ref().map(|peer| format!("peer {peer}{}", name.unwrap_or_default())),
            ]
        });
        let subjects = subjects.flatten().collect::<Vec<_>>().join(", ");
        let colon = if subjects.is_empty() { "" } else { ": " };
        escaped(format_args!("{time}  {link:<8}  {event:<19}  {subjects}{colon}{message}")) + "\n"
    }
}
