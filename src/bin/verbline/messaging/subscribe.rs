//! `verbline sub`: a line on stdout for each message.

use clap::{ValueEnum, value_parser};
use verbline::{Error, ErrorKind, Event, Lag, SendError, SubscribeOptions, SubscriptionId};

use super::endpoint::Endpoint;
use super::output::Output;
use crate::failure::{Failure, Result, warn};
use crate::network::{NetworkArgs, parse_address};

/// With this much waiting for stdout, the subscription is paused, and so begins to lag.
const MAX_PENDING_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
#[command(after_help = "\
Each message is printed as it is, followed by a newline. Missed messages are reported on stderr.
The status is 0 when the publisher closes, and 1 if it is lost.

Examples:
  verbline sub 127.0.0.1:7471 prices.eur --count 10
  verbline sub 127.0.0.1:7471 'prices.>' --lag keep-latest")]
pub struct Args {
    /// The publisher, as HOST:PORT
    #[arg(value_name = "ADDR", value_parser = parse_address)]
    address: String,

    /// A topic, in which * stands for one part between dots, and a final > for one or more
    pattern: String,

    /// Exit after this many messages
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// What happens when the reader of stdout falls behind
    #[arg(long, value_enum, value_name = "POLICY", default_value = "wait")]
    lag: LagChoice,

    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum LagChoice {
    /// The publisher waits, for up to a minute at a time
    Wait,
    /// The oldest messages make way
    DropOldest,
    /// A waiting message is replaced by the next on its topic
    KeepLatest,
    /// The subscription ends, with status 1
    Evict,
}

impl From<LagChoice> for Lag {
    fn from(choice: LagChoice) -> Self {
        match choice {
            LagChoice::Wait => Self::Wait,
            LagChoice::DropOldest => Self::DropOldest,
            LagChoice::KeepLatest => Self::KeepLatest,
            LagChoice::Evict => Self::Evict,
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut endpoint = Endpoint::client(&args.network)?;
    let mut output = Output::start()?;
    let subscription = subscribe(&mut endpoint, args)?;
    let ended = print_messages(&mut endpoint, subscription, &mut output, args.count);
    endpoint.worker.unsubscribe(subscription);
    endpoint.leave();
    // What came before the subscription failed is still printed.
    let error = ended?;
    output.finish(&mut endpoint.stop)?;
    error.map_or(Ok(()), |error| Err(explain(&error, args)))
}

fn subscribe(endpoint: &mut Endpoint, args: &Args) -> Result<SubscriptionId> {
    let connection = endpoint.connect(&args.address, &args.network)?;
    let options = SubscribeOptions::new().lag(args.lag.into());
    let subscription = endpoint.worker.subscribe_with(connection, &args.pattern, &options);
    subscription.map_err(|error| match error {
        SendError::InvalidName { why, .. } => Failure::usage(format!(
            "{:?} is not a valid pattern: {why}; write it like prices.eur, 'prices.*' or 'prices.>'",
            args.pattern
        )),
        error => Failure::new(error),
    })
}

/// Returns the error that ended the subscription, if one did.
fn print_messages(
    endpoint: &mut Endpoint,
    subscription: SubscriptionId,
    output: &mut Output,
    count: Option<u64>,
) -> Result<Option<Error>> {
    let mut wanted = count.unwrap_or(u64::MAX);
    let (mut paused, mut failure) = (false, None);
    while wanted > 0 && !output.is_closed() && !endpoint.stop.is_requested() {
        let mut text = std::mem::take(&mut output.pending);
        let ready = endpoint.wait(output.watches(), None, |_, event| match event {
            _ if wanted == 0 => {}
            Event::Publication { payload, .. } => {
                text.extend_from_slice(payload);
                text.push(b'\n');
                wanted -= 1;
            }
            Event::Gap { topic, missing, .. } => report_gap(topic, missing),
            Event::Unsubscribed { error, .. } => {
                failure = error.filter(|error| error.kind() != ErrorKind::Closed).cloned();
                wanted = 0;
            }
            _ => {}
        })?;
        output.pending = text;
        output.advance(ready)?;
        if paused != (output.pending.len() >= MAX_PENDING_BYTES) {
            paused = !paused;
            endpoint.worker.pause_subscription(subscription, paused);
        }
    }
    Ok(failure)
}

fn report_gap(topic: Option<&str>, missing: u64) {
    let noun = if missing == 1 { "message" } else { "messages" };
    let place = topic.map(|topic| format!(" on {}", topic.escape_debug())).unwrap_or_default();
    warn(format_args!("gap: missed {missing} {noun}{place}"));
}

fn explain(error: &Error, args: &Args) -> Failure {
    let address = &args.address;
    Failure::new(match error.kind() {
        ErrorKind::Evicted => format!(
            "evicted by {address} for falling behind; read stdout sooner, or use --lag drop-oldest"
        ),
        ErrorKind::PeerLost | ErrorKind::PeerSilent | ErrorKind::Aborted => {
            format!("lost the publisher at {address}: {error}; subscribe again once it is back")
        }
        _ => error.to_string(),
    })
}
