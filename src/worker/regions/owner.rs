//! The granting end of a connection: its grants, and its answers to what comes in frames.

use std::collections::VecDeque;

use super::grant::Hold;
use super::wire::Wire;
use crate::proto::grants::Granted;
use crate::proto::mux::Violation;
use crate::wire::region::{GrantId, Head, MOST_IN_FLIGHT};

pub(super) enum Answer {
    /// What is left of a read. It is taken from the grant as it leaves, so it costs no memory.
    Data {
        grant: GrantId,
        offset: u64,
        len: usize,
    },
    Done {
        succeeded: bool,
    },
}

#[derive(Default)]
pub(super) struct Owner {
    pub grants: Granted<Hold>,
    answers: VecDeque<Answer>,
}

impl Owner {
    pub fn has_output(&self) -> bool {
        self.grants.has_untold() || !self.answers.is_empty()
    }

    pub fn owe(&mut self, answer: Answer) -> Result<(), Violation> {
        if self.answers.len() == MOST_IN_FLIGHT {
            return Err("too many unanswered requests for regions");
        }
        self.answers.push_back(answer);
        Ok(())
    }

    /// `None` if the link has no room for the rest.
    pub fn pump(&mut self, wire: &mut Wire<'_, '_>) -> Option<()> {
        self.grants.tell(|grant| wire.put(Head::Revoked(grant), &[]))?;
        while let Some(answer) = self.answers.front_mut() {
            match answer {
                Answer::Data { len: 0, .. } => *answer = Answer::Done { succeeded: true },
                Answer::Data { grant, offset, len } => {
                    let send = |bytes: &[u8]| wire.put_some(Head::Data, bytes);
                    match self.grants.get(*grant).and_then(|hold| hold.get(*offset, *len, send)) {
                        Some(sent) => (*offset, *len) = (*offset + sent? as u64, *len - sent?),
                        None => *answer = Answer::Done { succeeded: false },
                    }
                }
                &mut Answer::Done { succeeded } => {
                    wire.put(Head::Done { succeeded }, &[])?;
                    self.answers.pop_front();
                }
            }
        }
        Some(())
    }
}
