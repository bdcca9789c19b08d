//! Each call ends once, and its outcome is true of its handler.

use std::time::Duration;

use verbline::{Bytes, Error, ErrorKind, Outcome};

use super::{Ledger, Pair};
use crate::chance::Chance;
use crate::payload::{Label, any_len, class};

const REQUEST: u64 = 0;
const REPLY: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallNumber(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Now,
    Later,
    Never,
    Fail,
    Panic,
    /// Runs a batch on the descriptor in the metadata, and then replies.
    Transfer,
    Unserved,
}

impl Method {
    pub const SERVED: [Self; 6] =
        [Self::Now, Self::Later, Self::Never, Self::Fail, Self::Panic, Self::Transfer];

    pub fn name(self) -> &'static str {
        ["now", "later", "never", "fail", "panic", "transfer", "unserved"][self as usize]
    }
}

pub struct Request {
    pub number: CallNumber,
    pub method: Method,
    pub body: Bytes,
    pub timeout: Option<Duration>,
}

#[derive(Debug)]
enum End {
    Replied,
    Failed(Error),
    /// Its future or its worker was dropped.
    Abandoned,
}

#[derive(Debug)]
pub(super) struct Call {
    pair: Pair,
    method: Method,
    may_time_out: bool,
    has_run: bool,
    end: Option<End>,
}

impl Ledger {
    pub fn any_request(&mut self, pair: Pair) -> Request {
        use Method::{Fail, Later, Never, Now, Panic, Unserved};
        let methods = [(12, Now), (6, Later), (1, Never), (1, Fail), (1, Panic), (1, Unserved)];
        let method = self.rng.weighted(&methods);
        // One that waits for long would hold up a close, and so the calls behind that.
        let timeout = (method == Never || self.rng.one_in(6)).then(|| self.rng.moment());
        self.request(pair, method, timeout)
    }

    pub fn request(&mut self, pair: Pair, method: Method, timeout: Option<Duration>) -> Request {
        let number = CallNumber(self.calls.len());
        let may_time_out = timeout.is_some();
        self.calls.push(Call { pair, method, may_time_out, has_run: false, end: None });
        let body = Label { owner: number.0, sequence: REQUEST }.payload(any_len(&mut self.rng));
        self.narrate(format_args!("{number:?}: {pair:?} {method:?} {} {timeout:?}", body.len()));
        Request { number, method, body, timeout }
    }

    pub fn handle(&mut self, method: &str, body: &[u8]) -> (CallNumber, Method) {
        let Label { owner, sequence } = Label::of(body);
        let call = &mut self.calls[owner];
        assert_eq!((method, sequence), (call.method.name(), REQUEST), "call {owner}");
        assert!(!std::mem::replace(&mut call.has_run, true), "call {owner} ran twice: {call:?}");
        self.tally.count(format_args!("request arrived: {}", class(body.len())));
        (CallNumber(owner), call.method)
    }

    pub fn reply(&mut self, CallNumber(owner): CallNumber) -> Bytes {
        Label { owner, sequence: REPLY }.payload(any_len(&mut self.rng))
    }

    pub fn end_call(&mut self, number: CallNumber, result: Result<&[u8], &Error>) {
        let Call { pair, may_time_out, .. } = self.calls[number.0];
        let end = match result {
            Ok(reply) => {
                assert_eq!(Label::of(reply), Label { owner: number.0, sequence: REPLY });
                self.tally.count(format_args!("reply arrived: {}", class(reply.len())));
                End::Replied
            }
            Err(error) => {
                self.judge("call", pair, error);
                let held_up =
                    error.outcome() == Outcome::NotSent && self.slow_to_drain.contains(&pair.from);
                let hung = error.kind() == ErrorKind::TimedOut && !may_time_out && !held_up;
                assert!(!(hung && self.is_sheltered(pair)), "{number:?} hung for no fault");
                self.tally.count(format_args!("call's outcome: {:?}", error.outcome()));
                End::Failed(error.clone())
            }
        };
        self.note_end(number, end);
    }

    pub fn abandon_call(&mut self, number: CallNumber) {
        self.tally.count("call abandoned");
        self.note_end(number, End::Abandoned);
    }

    /// `None` until it has ended.
    pub fn was_answered(&self, number: CallNumber) -> Option<bool> {
        self.calls[number.0].end.as_ref().map(|end| matches!(end, End::Replied))
    }

    /// Whether it failed because a host could pin no more.
    pub fn lacked_memory(&self, number: CallNumber) -> bool {
        let end = &self.calls[number.0].end;
        matches!(end, Some(End::Failed(error)) if error.to_string().contains("locked-memory limit"))
    }

    pub fn met_overload(&self, number: CallNumber) -> bool {
        let end = &self.calls[number.0].end;
        matches!(end, Some(End::Failed(error)) if error.kind() == ErrorKind::Overloaded)
    }

    pub(super) fn pair_of(&self, number: CallNumber) -> Pair {
        self.calls[number.0].pair
    }

    fn note_end(&mut self, number: CallNumber, end: End) {
        let earlier = self.calls[number.0].end.replace(end);
        assert!(earlier.is_none(), "{number:?} ended twice, first as {earlier:?}");
    }

    pub(super) fn unfinished_call(&self) -> Option<String> {
        let (number, call) = self.calls.iter().enumerate().find(|(_, call)| call.end.is_none())?;
        Some(format!("call {number} has not ended: {call:?}"))
    }

    pub(super) fn audit_calls(&self) {
        for (number, call) in self.calls.iter().enumerate() {
            let truthful = match &call.end {
                None => false,
                Some(End::Replied) => call.has_run,
                Some(End::Abandoned) => true,
                Some(End::Failed(error)) => match error.outcome() {
                    Outcome::NotSent | Outcome::Refused => !call.has_run,
                    Outcome::Failed => call.has_run,
                    _ => true,
                },
            };
            assert!(truthful, "the end of call {number} belies its handler: {call:?}");
        }
    }
}
