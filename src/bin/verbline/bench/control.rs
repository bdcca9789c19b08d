//! What the client and the listener say to each other between measured messages.
//!
//! Both share one connection, and a measured message has no room for a tag: it may be empty. So
//! length tells them apart. A control message is padded if it would have the size being measured.

use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::units;

/// The library's default limit, and so the most that a client can make a listener allocate.
pub const MAX_SIZE: usize = 1 << 30;
const MAX_REASON_CHARS: usize = 400;

/// The client asks one thing at a time, and waits for the answer.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    /// Answered by `Connections`.
    CountConnections,
    Connections(u64),
    /// Answered by `Ready`.
    Start(Plan),
    Ready,
    /// Answered by `Confirmed` if that many messages have come since `Start`.
    Confirm(u64),
    Confirmed,
    /// How many have come since `Start`, sent unasked to move the client's window.
    Received(u64),
    /// The client has finished.
    Goodbye,
    /// Why the sender gives up.
    Failed(String),
    /// Answered by `ReadBytes`: all that the listener has fetched by RDMA READ.
    CountReadBytes,
    ReadBytes(u64),
}

/// What the listener must know about the messages of one size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub size: usize,
    pub verify: bool,
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Nothing,
    /// A message of the same size for each.
    Each,
    /// `Received`, once this many more have come.
    CountEvery(u64),
    /// The messages are requests, and each is its own reply.
    Reply,
    /// The messages are publications, and so are their answers.
    Publication,
}

impl Answer {
    pub fn is_for_each(self) -> bool {
        matches!(self, Self::Each | Self::Reply | Self::Publication)
    }
}

impl Control {
    pub fn failed(failure: &Failure) -> Self {
        Self::Failed(failure.to_string().chars().take(MAX_REASON_CHARS).collect())
    }

    pub fn encode(&self, measured_size: usize) -> Vec<u8> {
        let mut bytes = postcard::to_stdvec(self).expect("every variant can be serialized");
        if bytes.len() == measured_size {
            bytes.push(0);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let short = bytes.len() <= 8 * MAX_REASON_CHARS;
        match short.then(|| postcard::from_bytes(bytes)) {
            Some(Ok(Self::Start(plan))) if plan.size > MAX_SIZE => Err(Failure::new(format!(
                "the peer asked for messages of {} bytes; the limit is {}",
                plan.size,
                units::bytes(MAX_SIZE)
            ))),
            Some(Ok(Self::Start(Plan { answer: Answer::CountEvery(0), .. }))) => {
                Err(Failure::new("the peer asked for an empty window"))
            }
            Some(Ok(control)) => Ok(control),
            _ => Err(Failure::new(format!(
                "the peer sent an unexpected message of {} bytes; run the same version of \
                 `verbline bench` on both sides",
                bytes.len()
            ))),
        }
    }

    /// The failure for a message that makes no sense at this point.
    pub fn out_of_turn(&self) -> Failure {
        Failure::new(format!("the peer sent {self:?} out of turn"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_control_message_never_has_the_measured_size() {
        for control in [Control::Ready, Control::Confirm(1 << 40), Control::Failed("why".into())] {
            for size in 0..16 {
                let bytes = control.encode(size);
                assert_ne!(bytes.len(), size);
                assert_eq!(Control::decode(&bytes).unwrap(), control);
            }
        }
    }

    #[test]
    fn a_plan_beyond_the_limits_is_refused() {
        let decode = |size, answer| {
            Control::decode(&Control::Start(Plan { size, verify: false, answer }).encode(0))
        };
        assert!(decode(MAX_SIZE, Answer::CountEvery(1)).is_ok());
        assert!(decode(MAX_SIZE + 1, Answer::Each).is_err());
        assert!(decode(1, Answer::CountEvery(0)).is_err());
    }

    proptest! {
        #[test]
        fn arbitrary_bytes_are_refused_or_decode_to_a_sound_message(
            tag in 0..12u8,
            rest in prop::collection::vec(any::<u8>(), 0..24),
        ) {
            if let Ok(control) = Control::decode(&[&[tag], &rest[..]].concat()) {
                prop_assert_eq!(Control::decode(&control.encode(0)).unwrap(), control);
            }
        }
    }
}
