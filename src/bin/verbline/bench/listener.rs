//! The listening side: it serves one client, doing as that client's plans say, and exits.

use std::time::Duration;

use verbline::SendError;

use super::args::{Args, Placement};
use super::arrival::{Message, Request};
use super::child;
use super::control::{Answer, Control, Plan};
use super::layer::{CLIENT_TOPIC, LISTENER_TOPIC, Layer, METHOD, Messages, Publications};
use super::link::Link;
use super::payload::{Sink, Source};
use crate::failure::{Failure, Result, note};
use crate::network::LISTENING;

/// Time enough for a person to start the client on another host.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(args: &Args, address: &str, placement: Placement) -> Result<()> {
    if let Some(parent) = args.parent {
        child::die_with(parent)?;
    }
    let mut worker = args.network.builder(placement.poll)?.inspect(true).build()?;
    worker.serve(METHOD)?;
    let address = worker.listen(address)?;
    worker.pin(placement.core)?;
    note(format_args!("{LISTENING}{address}"));

    let mut link = Link::accept(worker, CLIENT_TIMEOUT)?;
    serve(&mut link).inspect_err(|failure| link.give_up(failure))?;
    link.close();
    Ok(())
}

fn serve(link: &mut Link) -> Result<()> {
    let mut round = Round::new(link, Plan { size: 0, verify: false, answer: Answer::Nothing })?;
    loop {
        let answer = match round.next_request(link)? {
            Control::CountConnections => Control::Connections(link.other_connections()),
            Control::CountReadBytes => Control::ReadBytes(link.worker.stats().read_bytes),
            Control::Start(plan) => {
                round = Round::new(link, plan)?;
                link.begin_size(plan.size);
                Control::Ready
            }
            Control::Confirm(sent) => {
                round.sink.confirm(sent)?;
                Control::Confirmed
            }
            Control::Goodbye => return Ok(()),
            other => return Err(other.out_of_turn()),
        };
        link.tell(&answer)?;
    }
}

/// The messages of one size.
struct Round {
    sink: Sink,
    duty: Duty,
}

/// Answers from a `Source` are made afresh, so those that must wait for room take no memory.
enum Duty {
    Count { every: u64, reported: u64 },
    Send(Source<Messages>),
    Publish(Source<Publications>),
    Reply,
}

impl Round {
    fn new(link: &mut Link, plan: Plan) -> Result<Self> {
        let duty = match plan.answer {
            Answer::Nothing => Duty::Count { every: u64::MAX, reported: 0 },
            Answer::CountEvery(every) => Duty::Count { every, reported: 0 },
            Answer::Each => Duty::Send(Source::new(Messages(link.connection()), plan)),
            Answer::Publication => {
                let topic = link.exchange_topics(LISTENER_TOPIC, CLIENT_TOPIC)?;
                Duty::Publish(Source::new(Publications(topic), plan))
            }
            Answer::Reply => Duty::Reply,
        };
        // Calls may overtake one another, so only their caller knows what each should hold. It
        // checks the echo, which has made both trips.
        let verify = plan.verify && plan.answer != Answer::Reply;
        Ok(Self { sink: Sink::new(Plan { verify, ..plan }), duty })
    }

    /// Takes measured messages until a control message comes.
    fn next_request(&mut self, link: &mut Link) -> Result<Control> {
        let sink = &mut self.sink;
        match &mut self.duty {
            Duty::Count { every, reported } => until_control(link, |link| {
                if sink.received - *reported >= *every
                    && link.try_tell(&Control::Received(sink.received))?
                {
                    *reported = sink.received;
                }
                link.wait(|_, Message, payload| sink.take(payload))
            }),
            Duty::Send(source) => answer_each(link, sink, source),
            Duty::Publish(source) => answer_each(link, sink, source),
            Duty::Reply => until_control(link, |link| {
                link.wait(|worker, Request(call), payload| {
                    sink.take(payload)?;
                    match worker.reply(call, payload) {
                        // An event follows that says why.
                        Ok(()) | Err(SendError::Closed) => Ok(()),
                        Err(error) => Err(Failure::new(error)),
                    }
                })
            }),
        }
    }
}

fn answer_each<L: Layer>(
    link: &mut Link,
    sink: &mut Sink,
    source: &mut Source<L>,
) -> Result<Control> {
    until_control(link, |link| {
        source.send_until(&mut link.worker, sink.received)?;
        link.wait(|worker, _: L::Arrival, payload| {
            sink.take(payload)?;
            source.send_until(worker, sink.received).map(drop)
        })
    })
}

/// Each timed loop is a function of its own, so that none shapes the code of another.
#[inline(never)]
fn until_control(
    link: &mut Link,
    mut step: impl FnMut(&mut Link) -> Result<()>,
) -> Result<Control> {
    loop {
        if let Some(request) = link.take_control() {
            return Ok(request);
        }
        step(link)?;
    }
}
