//! The listening side: it serves one client, doing as that client's plans say, and exits.

use std::time::Duration;

use super::args::{Args, Placement};
use super::child;
use super::control::{Answer, Control, Plan};
use super::link::Link;
use super::payload::{Sink, Source};
use crate::failure::{Result, note};

/// Time enough for a person to start the client on another host.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(args: &Args, address: &str, placement: Placement) -> Result<()> {
    if let Some(parent) = args.parent {
        child::die_with(parent)?;
    }
    let mut worker = args.network.builder(placement.poll)?.build()?;
    let address = worker.listen(address)?;
    worker.pin(placement.core)?;
    note(format_args!("{}{address}", child::LISTENING));

    let mut link = Link::accept(worker, CLIENT_TIMEOUT)?;
    serve(&mut link).inspect_err(|failure| link.give_up(failure))?;
    link.close();
    Ok(())
}

fn serve(link: &mut Link) -> Result<()> {
    let mut round = Round::new(link, Plan { size: 0, verify: false, answer: Answer::Nothing });
    loop {
        let answer = match round.next_request(link)? {
            Control::CountConnections => Control::Connections(link.other_connections()),
            Control::Start(plan) => {
                round = Round::new(link, plan);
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
    answer: Answer,
    sink: Sink,
    /// Answers are made afresh, so those that must wait for room take no memory.
    source: Source,
    reported: u64,
}

impl Round {
    fn new(link: &Link, plan: Plan) -> Self {
        let size = if plan.answer == Answer::Each { plan.size } else { 0 };
        let source = Source::new(link.connection(), Plan { size, ..plan });
        Self { answer: plan.answer, sink: Sink::new(plan), source, reported: 0 }
    }

    /// Takes measured messages until a control message comes.
    fn next_request(&mut self, link: &mut Link) -> Result<Control> {
        let Self { answer, sink, source, reported } = self;
        loop {
            if let Some(request) = link.take_control() {
                return Ok(request);
            }
            if *answer == Answer::Each {
                source.send_until(&mut link.worker, sink.received)?;
                link.wait(|worker, payload| {
                    sink.take(payload)?;
                    source.send_until(worker, sink.received).map(drop)
                })?;
                continue;
            }
            if let Answer::CountEvery(step) = *answer
                && sink.received - *reported >= step
                && link.try_tell(&Control::Received(sink.received))?
            {
                *reported = sink.received;
            }
            link.wait(|_, payload| sink.take(payload))?;
        }
    }
}
