//! `verbline call`: one request, and its reply on stdout.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use verbline::{CallOptions, Error, ErrorKind, Event, Outcome, SendError};

use super::endpoint::Endpoint;
use super::input;
use super::output::Output;
use crate::failure::{Failure, Result};
use crate::network::{NetworkArgs, parse_address};
use crate::units::parse_duration;

#[derive(clap::Args)]
#[command(after_help = "\
The request and the reply may be any bytes, up to 1 GiB. No newline is added or removed.

Examples:
  verbline call 127.0.0.1:7471 echo hello
  verbline call 127.0.0.1:7471 echo --timeout 2s <request.bin >reply.bin")]
pub struct Args {
    /// The server, as HOST:PORT
    #[arg(value_name = "ADDR", value_parser = parse_address)]
    address: String,

    /// The method to call; `verbline serve` answers echo
    method: String,

    /// The request [default: all of stdin]
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,

    /// How long connecting and the call may take together, such as 500ms or 2s
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    network: NetworkArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut endpoint = Endpoint::client(&args.network)?;
    let request = match &args.body {
        Some(body) => body.as_bytes().to_vec(),
        None => input::read_all(&endpoint.stop)?.ok_or_else(|| interrupted("the call was made"))?,
    };
    let mut output = Output::start()?;
    output.pending = call(&mut endpoint, args, request)?;
    output.advance([false; 2])?;
    endpoint.leave();
    match output.finish(&mut endpoint.stop)? {
        true => Ok(()),
        false => Err(interrupted("all of the reply was written")),
    }
}

fn call(endpoint: &mut Endpoint, args: &Args, request: Vec<u8>) -> Result<Vec<u8>> {
    let connection = endpoint.connect(&args.address, &args.network)?;
    let options = CallOptions::new().timeout(args.timeout);
    match endpoint.worker.call_with(connection, &args.method, &request, &options) {
        Ok(_) => drop(request),
        Err(SendError::InvalidName { why, .. }) => {
            let cause = format!("{:?} is not a valid method: {why}", args.method);
            return Err(Failure::usage(format!("{cause}; give a name such as echo")));
        }
        Err(error) => return Err(Failure::new(error)),
    }
    let mut reply = None;
    while reply.is_none() && !endpoint.stop.is_requested() {
        endpoint.wait([None, None], None, |_, event| {
            if let Event::Reply { result, .. } = event {
                reply = Some(result.map(<[u8]>::to_vec).map_err(|error| explain(error, args)));
            }
        })?;
    }
    reply.unwrap_or_else(|| Err(interrupted("the reply came; the call may have run")))
}

fn explain(error: &Error, args: &Args) -> Failure {
    let Args { address, timeout, .. } = args;
    let fate = if error.outcome() == Outcome::Unknown { ", and the call may have run" } else { "" };
    Failure::new(match error.kind() {
        ErrorKind::TimedOut => format!(
            "the call to {address} timed out after {timeout:?}{fate}; check the server, or raise --timeout"
        ),
        ErrorKind::PeerLost | ErrorKind::PeerSilent | ErrorKind::Aborted | ErrorKind::Closed => {
            format!("no reply from {address}: {error}{fate}; check that the server is running")
        }
        _ => error.to_string(),
    })
}

fn interrupted(before: &str) -> Failure {
    Failure::new(format!("stopped by a signal before {before}"))
}
