//! `verbline serve`: something to call.

use verbline::{Event, Worker};

use super::endpoint::Endpoint;
use crate::failure::Result;
use crate::network::{NetworkArgs, parse_address};

#[derive(clap::Args)]
#[command(after_help = "\
Ctrl-C or SIGTERM stops it, with status 0.

Example:
  verbline serve --listen 127.0.0.1:7471 &
  verbline call 127.0.0.1:7471 echo hello")]
pub struct Args {
    /// Where to listen, as HOST:PORT; the address that was bound is printed on stderr
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: String,

    #[command(flatten)]
    network: NetworkArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut endpoint = Endpoint::server(&args.network)?;
    endpoint.worker.serve("echo")?;
    endpoint.listen(&args.listen)?;
    while !endpoint.stop.is_requested() {
        endpoint.wait([None, None], None, echo)?;
    }
    // A close waits for the calls that are already on their way.
    endpoint.close(echo).map(drop)
}

fn echo(worker: &mut Worker, event: Event<'_>) {
    if let Event::Request { call, payload, .. } = event {
        // It fails only if the call has ended, which its caller is told.
        let _ = worker.reply(call, payload);
    }
}
