//! Work requests and their completions.

use std::fmt;

use super::{Lid, QKey, QpNumber, SrqNumber};

/// The bytes that precede the payload in every UD receive, and count in its length.
pub const GRH_LEN: usize = 40;

/// The 64 bits that a request carries to its completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WrId(pub u64);

/// The key of registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalKey(pub u32);

/// A QP as its own device knows it: an address or an index, valid while the QP lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpHandle(pub(crate) usize);

/// An SRQ as its own device knows it, valid while the SRQ lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqHandle(pub(crate) usize);

/// An address handle as its own device knows it, valid while the handle lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AhHandle(pub(crate) usize);

/// A request's one scatter/gather entry. An empty span is posted as no entry at all.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The first byte.
    pub start: *mut u8,
    /// How many bytes.
    pub len: u32,
    /// The key of the memory that holds them. An inline send needs none.
    pub key: LocalKey,
}

// SAFETY: a span is only a description; whoever posts it answers for the memory.
unsafe impl Send for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, key: LocalKey(0) };
}

/// Where a send goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// RC: to the connected QP.
    Connected,
    /// XRC: to this SRQ behind the connected QP.
    Srq(SrqNumber),
    /// UD: to any QP.
    Datagram {
        /// The port or group.
        ah: AhHandle,
        /// The QP there.
        qp: QpNumber,
        /// That QP's key.
        qkey: QKey,
    },
}

/// One SEND.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    /// Returned in the completion.
    pub wr_id: WrId,
    /// The payload.
    pub span: Span,
    /// The destination.
    pub target: Target,
    /// Whether success produces a completion. Failure always may.
    pub signalled: bool,
    /// Whether the payload is copied during the post.
    pub inline: bool,
}

/// One receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct RecvRequest {
    /// Returned in the completion.
    pub wr_id: WrId,
    /// Where the message goes.
    pub span: Span,
}

/// A work completion. After a failure only `wr_id`, `status` and `qp` mean anything, which is
/// why there is no opcode: `wr_id` has to say what completed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    /// The request's own.
    pub wr_id: WrId,
    /// How it ended.
    pub status: Status,
    /// The local QP; for an XRC receive, the receive QP that carried it.
    pub qp: QpNumber,
    /// Receives only: the bytes written, with [`GRH_LEN`] on UD.
    pub len: u32,
    /// UD receives only: the sender's QP.
    pub source_qp: QpNumber,
    /// UD receives on InfiniBand only: the sender's LID.
    pub source_lid: Lid,
    /// UD receives only: whether the first [`GRH_LEN`] bytes hold a header.
    pub has_grh: bool,
}

/// An `ibv_wc_status`. The set is open: devices add their own.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($code:literal $name:ident $meaning:literal,)*) => {
        impl Status {
            $(#[doc = $meaning] pub const $name: Self = Self($code);)*
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($code => f.write_str($meaning),)*
                    other => write!(f, "completion status {other}"),
                }
            }
        }
    };
}

statuses! {
    0 SUCCESS "success",
    1 LOCAL_LENGTH "the message did not fit its buffer",
    2 LOCAL_QP_OPERATION "the QP could not carry out the request",
    4 LOCAL_PROTECTION "the buffer is not registered for this use",
    5 FLUSHED "the request was flushed from a failed QP",
    9 REMOTE_INVALID_REQUEST "the peer's device found the request invalid",
    10 REMOTE_ACCESS "the peer's device refused access",
    11 REMOTE_OPERATION "the peer's device could not carry out the request",
    12 RETRY_EXCEEDED "the peer's device did not acknowledge",
    13 RNR_RETRY_EXCEEDED "the peer had no receive buffer",
    19 FATAL "the device failed",
    256 EXHAUSTED "this process or its peer is out of descriptors or mappings; raise `ulimit -n` or `ulimit -v`",
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Status({}: {self})", self.0)
    }
}
