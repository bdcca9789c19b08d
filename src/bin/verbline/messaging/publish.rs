//! `verbline pub`: a message for each line of stdin.

use std::io;
use std::os::fd::AsFd;

use verbline::{SendError, TopicId, Worker};

use super::endpoint::{Endpoint, readable};
use super::input::Lines;
use crate::failure::{Failure, Result};
use crate::network::{NetworkArgs, parse_address};

#[derive(clap::Args)]
#[command(after_help = "\
A line may be any bytes, up to 64 MiB, and is sent without its newline. It goes to those who are
subscribed at the time. At the end of the input, pub exits once they have everything. The status
is 1 if one of them was lost or evicted.

Example:
  seq 3 | verbline pub --listen 127.0.0.1:7471 prices.eur --wait-for 1")]
pub struct Args {
    /// Where to listen, as HOST:PORT; the address that was bound is printed on stderr
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: String,

    /// Parts joined by dots, such as prices.eur
    topic: String,

    /// Read nothing until this many have subscribed to the topic
    #[arg(long, value_name = "N", default_value_t = 0)]
    wait_for: usize,

    #[command(flatten)]
    network: NetworkArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut endpoint = Endpoint::server(&args.network)?;
    let topic = endpoint.worker.topic(&args.topic);
    let topic =
        topic.map_err(|error| Failure::usage(format!("{error}; write it like prices.eur")))?;
    endpoint.listen(&args.listen)?;
    while endpoint.worker.subscribers(topic) < args.wait_for && !endpoint.stop.is_requested() {
        endpoint.wait([None, None], None, |_, _| {})?;
    }
    // The lines before a bad one are delivered too.
    let published = publish_stdin(&mut endpoint, topic);
    published.and(deliver(&mut endpoint))
}

fn publish_stdin(endpoint: &mut Endpoint, topic: TopicId) -> Result<()> {
    let (stdin, mut lines) = (io::stdin(), Lines::default());
    while !endpoint.stop.is_requested() {
        let has_room = publish_lines(&mut endpoint.worker, topic, &mut lines)?;
        if lines.is_exhausted() {
            break;
        }
        let input = readable(stdin.as_fd()).filter(|_| has_room);
        if let [true, _] = endpoint.wait([input, None], None, |_, _| {})? {
            lines.read(stdin.as_fd())?;
        }
    }
    Ok(())
}

/// Publishes the lines that have been read. False if a subscriber must catch up first.
fn publish_lines(worker: &mut Worker, topic: TopicId, lines: &mut Lines) -> Result<bool> {
    while let Some(line) = lines.peek()? {
        match worker.publish(topic, line) {
            Ok(_) => lines.advance(),
            Err(SendError::Full) => return Ok(false),
            Err(error) => return Err(Failure::new(error)),
        }
    }
    Ok(true)
}

/// A subscriber that is lost holds up no other, so it is only now that the command fails.
fn deliver(endpoint: &mut Endpoint) -> Result<()> {
    match (endpoint.close(|_, _| {})?, endpoint.lost_subscribers()) {
        (0, 0) => Ok(()),
        (0, lost) => Err(Failure::new(format!("{lost} of the subscribers may lack messages"))),
        (abandoned, lost) => Err(Failure::new(format!(
            "stopped before {} of the subscribers had everything",
            abandoned + lost
        ))),
    }
}
