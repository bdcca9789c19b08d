//! Ordered messages, on a connection or one way on a stream: each arrives once and in its turn, and
//! no more are lost than their sender is told.

use verbline::Bytes;

use super::{Ledger, Pair};
use crate::payload::{Label, any_len, class};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowNumber(usize);

#[derive(Debug)]
pub(super) struct Flow {
    pair: Pair,
    accepted: u64,
    arrived: u64,
    /// How many the peer's program is said to get,
    promised: u64,
    /// and how many unless it loses what its device has.
    acknowledged: u64,
}

impl Ledger {
    pub fn new_flow(&mut self, pair: Pair) -> FlowNumber {
        self.flows.push(Flow { pair, accepted: 0, arrived: 0, promised: 0, acknowledged: 0 });
        FlowNumber(self.flows.len() - 1)
    }

    pub fn next_message(&mut self, FlowNumber(owner): FlowNumber) -> Bytes {
        Label { owner, sequence: self.flows[owner].accepted }.payload(any_len(&mut self.rng))
    }

    pub fn accept(&mut self, flow: FlowNumber) {
        self.flows[flow.0].accepted += 1;
    }

    pub fn arrive(&mut self, what: &str, message: &[u8]) -> FlowNumber {
        let Label { owner, sequence } = Label::of(message);
        let flow = &mut self.flows[owner];
        let in_turn = sequence == flow.arrived && sequence < flow.accepted;
        assert!(in_turn, "{what} {sequence} of flow {owner} came out of turn: {flow:?}");
        flow.arrived += 1;
        self.tally.count(format_args!("{what} arrived: {}", class(message.len())));
        FlowNumber(owner)
    }

    /// Its sender has been told that the peer's program gets all but the last `doubtful`.
    pub fn promise(&mut self, flow: FlowNumber, doubtful: u64) {
        let flow = &mut self.flows[flow.0];
        flow.promised = flow.accepted.saturating_sub(doubtful);
    }

    /// Its sender has been told that the peer's side has all but the last `unconfirmed`.
    pub fn acknowledge(&mut self, flow: FlowNumber, unconfirmed: u64) {
        let flow = &mut self.flows[flow.0];
        assert!(unconfirmed <= flow.accepted, "{unconfirmed} are unconfirmed: {flow:?}");
        flow.acknowledged = flow.accepted - unconfirmed;
    }

    /// Its receiver has been told that there are no more.
    pub fn complete(&self, FlowNumber(number): FlowNumber) {
        let flow = &self.flows[number];
        assert!(flow.arrived == flow.accepted, "flow {number} was cut short: {flow:?}");
    }

    pub(super) fn audit_flows(&mut self) {
        for (number, flow) in self.flows.iter().enumerate() {
            let excused = self.forgetful.contains(&flow.pair.to);
            let due = flow.promised.max(if excused { 0 } else { flow.acknowledged });
            assert!(flow.arrived >= due, "flow {number} lost messages silently: {flow:?}");
            self.tally.add("messages lost, as reported", flow.accepted - flow.arrived);
        }
    }
}
