//! Calls, a stream or a subscription, kept running by a thread through one handle for good.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use bytes::Buf;
use parking_lot::{Mutex, MutexGuard};
use verbline::{Error, Outcome, Peer, Subscription, Update};

use crate::payload::{seal, unseal};
use crate::server::{FLOW, Ledger};
use crate::{PACE, is_stopping};

/// How many calls, or messages of a stream, are in flight at once.
const WINDOW: u64 = 3;

#[derive(Clone)]
pub struct Flow {
    pub name: String,
    /// Whether it may miss messages while its connection lasts.
    pub best_effort: bool,
    record: Arc<Mutex<Record>>,
}

#[derive(Default)]
pub struct Record {
    /// Replies, echoes or publications that have come intact.
    pub delivered: u64,
    pub missing: u64,
    pub errors: Vec<Error>,
    pub restarts: u64,
    /// The life of the server that answered each call, or else what became of it.
    calls: BTreeMap<u64, Result<u64, Outcome>>,
    /// A subscription's topic, and the last sequence number that was delivered or counted missing.
    position: Option<(String, u64)>,
}

impl Flow {
    pub fn calls(name: String, peer: Peer) -> Self {
        // The server tells a restarted client's numbers from the old ones by this.
        let first = u64::from(fastrand::u32(..)) << 24;
        Self::spawn(name, false, move |flow| {
            for batch in (first..).step_by(WINDOW as usize).take_while(|_| !is_stopping()) {
                flow.call(&peer, batch..batch + WINDOW);
                thread::sleep(PACE);
            }
        })
    }

    pub fn stream(name: String, peer: Peer) -> Self {
        Self::spawn(name, false, move |flow| {
            while !is_stopping() {
                let Err(error) = flow.stream_until_it_fails(&peer);
                flow.record().errors.push(error);
                thread::sleep(PACE);
            }
        })
    }

    pub fn subscription(name: String, best_effort: bool, subscription: Subscription) -> Self {
        Self::spawn(name, best_effort, move |flow| {
            let mut interrupted = false;
            loop {
                match subscription.recv().wait() {
                    Ok(update) => flow.take(update, &mut interrupted),
                    Err(error) => return crate::expect_stopping(&error),
                }
            }
        })
    }

    fn spawn(name: String, best_effort: bool, run: impl FnOnce(Self) + Send + 'static) -> Self {
        let flow = Self { name, best_effort, record: Arc::default() };
        let shared = flow.clone();
        thread::spawn(move || run(shared));
        flow
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    fn call(&self, peer: &Peer, numbers: std::ops::Range<u64>) {
        let start = |number| peer.call("call", seal(&self.name, number)).metadata(FLOW, &self.name);
        let started: Vec<_> = numbers.map(|number| (number, start(number).start())).collect();
        for (number, call) in started {
            let (ending, mut record) = (call.wait(), self.record());
            let ending = match ending {
                Ok(mut reply) => {
                    let life = reply.get_u64();
                    assert_eq!(unseal(&self.name, &reply), number, "the reply is another call's");
                    record.delivered += 1;
                    Ok(life)
                }
                Err(error) => {
                    record.errors.push(error.clone());
                    Err(error.outcome())
                }
            };
            record.calls.insert(number, ending);
        }
    }

    fn stream_until_it_fails(&self, peer: &Peer) -> Result<std::convert::Infallible, Error> {
        let stream = peer.open("stream").metadata(FLOW, &self.name).wait()?;
        let mut sent = 0;
        loop {
            stream.send(seal(&self.name, sent)).wait()?;
            sent += 1;
            if let Some(expected) = sent.checked_sub(WINDOW) {
                let echo = stream.recv().wait()?.expect("no server finishes its stream");
                assert_eq!(unseal(&self.name, &echo), expected, "{} is out of order", self.name);
                self.record().delivered += 1;
            }
            thread::sleep(PACE);
        }
    }

    fn take(&self, update: Update, interrupted: &mut bool) {
        let (name, record) = (&self.name, &mut *self.record());
        match update {
            Update::Publication(message) => {
                let (topic, sequence) = (message.topic(), message.sequence());
                assert_eq!(unseal(topic, message.payload()), sequence);
                let (_, last) = record.position.get_or_insert((topic.into(), sequence - 1));
                assert_eq!(sequence, *last + 1, "{name}: delivered plus missing is not published");
                *last = sequence;
                record.delivered += 1;
            }
            Update::Gap(gap) => {
                record.missing += gap.missing();
                record.position.iter_mut().for_each(|(_, last)| *last += gap.missing());
            }
            Update::Interrupted(error) => {
                assert!(!std::mem::replace(interrupted, true), "{name} was interrupted twice");
                record.errors.push(error);
            }
            Update::Resumed => assert!(std::mem::take(interrupted), "{name} resumed unasked"),
            Update::Restarted => {
                assert!(std::mem::take(interrupted), "{name} restarted unasked");
                record.restarts += 1;
                record.position.iter_mut().for_each(|(_, last)| *last = 0);
            }
            other => panic!("{name} got {other:?}"),
        }
    }

    /// Takes the endings of the calls so far, for [`Endings::check`] against a later ledger.
    pub fn take_endings(&self) -> Endings {
        Endings { flow: self.name.clone(), calls: std::mem::take(&mut self.record().calls) }
    }

    /// Whether all that the ledger has as published was delivered or counted missing.
    pub fn has_caught_up(&self, ledger: &Ledger) -> bool {
        self.record().position.as_ref().is_none_or(|(topic, last)| *last >= ledger.published[topic])
    }
}

pub struct Endings {
    flow: String,
    calls: BTreeMap<u64, Result<u64, Outcome>>,
}

impl Endings {
    /// Each call was handled if its ending says so, and not if that says otherwise.
    pub fn check(&self, ledger: &Ledger) {
        for (number, ending) in &self.calls {
            let handled = ledger.calls[&self.flow].contains(number);
            let fits = match *ending {
                Ok(life) => handled == (life == ledger.life),
                Err(Outcome::Unknown) => true,
                Err(outcome) => outcome == Outcome::NotSent && !handled,
            };
            assert!(fits, "call {number} of {} ended as {ending:?}; handled: {handled}", self.flow);
        }
    }
}
