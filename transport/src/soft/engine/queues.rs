//! The engine's own view of its QPs and SRQs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::completions::Completions;
use super::transfers::Transfer;
use crate::device::WrId;
use crate::device::{AckTimeout, Completion, DeviceError, EventContext, Gid, PostError, Psn, QKey};
use crate::device::{QpAttributes, QpNumber, QpState, QpType, RecvRequest, Retries, Span, Status};
use crate::soft::link::{LinkHint, MAX_INLINE, Peer, Route, Slot, destination};
use crate::soft::shared::{NewQp, QpStatus};

/// Just short of where sequence numbers wrap, so that every busy QP tries that out early.
const FIRST_SEND: u32 = u32::MAX - 50;

pub(super) struct Table<T>(Vec<Option<T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, slot: Slot, value: T) {
        if self.0.len() <= slot.index() {
            self.0.resize_with(slot.index() + 1, || None);
        }
        self.0[slot.index()] = Some(value);
    }

    pub fn remove(&mut self, slot: Slot) {
        if let Some(entry) = self.0.get_mut(slot.index()) {
            *entry = None;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    #[cfg(feature = "sim")]
    pub fn slots_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<Slot> {
        let entries = (0..=u16::MAX).map(Slot).zip(&self.0);
        entries.filter_map(|(slot, entry)| wanted(entry.as_ref()?).then_some(slot)).collect()
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.0.get(slot.index())?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.0.get_mut(slot.index())?.as_mut()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Waiting,
    InFlight,
    /// A READ that has had its verdict, and not its data.
    Accepted,
    Done(Status),
}

impl Progress {
    /// Nothing may be sent after such a send, or it would arrive after a gap.
    #[inline]
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Done(status) if status != Status::SUCCESS)
    }
}

/// A send's bytes, kept until it is done because it may have to be sent again.
pub(super) enum Payload {
    Inline { bytes: [u8; MAX_INLINE], len: u32 },
    Posted(Span),
    Copied(Box<[u8]>),
    Transfer(Transfer),
}

impl Payload {
    pub fn span(&mut self) -> Span {
        match self {
            Self::Inline { bytes, len } => {
                Span { start: bytes.as_mut_ptr(), len: *len, ..Span::EMPTY }
            }
            Self::Posted(span) | Self::Transfer(Transfer { span, .. }) => *span,
            Self::Copied(bytes) => {
                Span { start: bytes.as_mut_ptr(), len: bytes.len() as u32, ..Span::EMPTY }
            }
        }
    }
}

pub(super) struct Wqe {
    pub wr_id: WrId,
    pub signalled: bool,
    pub progress: Progress,
    pub peer: Peer,
    pub route: Route,
    pub payload: Payload,
}

impl Wqe {
    #[inline]
    pub fn is_transfer(&self) -> bool {
        matches!(self.payload, Payload::Transfer(_))
    }

    pub fn is_read(&self) -> bool {
        matches!(&self.payload, Payload::Transfer(transfer) if transfer.is_read())
    }
}

/// Retries used since the QP last made progress.
#[derive(Default)]
pub(super) struct Attempts {
    pub not_ready: u8,
    pub no_buffer: u8,
}

pub(super) struct Qp {
    pub number: QpNumber,
    pub qp_type: QpType,
    pub state: QpState,
    pub status: Arc<QpStatus>,
    /// Some adapters refuse sends, drain markers too, on a QP that never reached RTS.
    pub reached_rts: bool,

    pub peer_gid: Gid,
    pub peer_qp: QpNumber,
    pub sq_psn: Psn,
    pub qkey: QKey,
    pub retries: Retries,

    /// Sends that have not completed; the front one has the sequence number `first_send`.
    pub sends: VecDeque<Wqe>,
    pub first_send: u32,
    /// XRC sends that have completed without a verdict, each with its sequence number.
    pub adopted: VecDeque<(u32, Wqe)>,
    /// Whether the first send has moved since it was last looked at; `None` if nobody is looking.
    pub front_moved: Option<bool>,
    /// The oldest send whose slot is still taken.
    pub first_held: u32,
    pub send_depth: u32,
    /// Whether the QP is in the engine's stalled list. New sends may then have to queue.
    pub stalled: bool,
    pub resume_at: Option<Instant>,
    pub attempts: Attempts,
    pub hint: LinkHint,

    pub srq: Option<Slot>,
    pub receives: VecDeque<RecvRequest>,
    receive_depth: u32,
}

impl Qp {
    pub fn new(number: QpNumber, new: NewQp) -> Self {
        Self {
            number,
            qp_type: new.qp_type,
            state: QpState::Reset,
            status: new.status,
            reached_rts: false,
            peer_gid: Gid::default(),
            peer_qp: QpNumber::default(),
            sq_psn: Psn::default(),
            qkey: QKey::default(),
            retries: Retries { timeout: AckTimeout(0), count: 0, rnr_count: 0 },
            sends: VecDeque::with_capacity(new.send_depth as usize),
            first_send: FIRST_SEND,
            adopted: VecDeque::new(),
            front_moved: None,
            first_held: FIRST_SEND,
            send_depth: new.send_depth,
            stalled: false,
            resume_at: None,
            attempts: Attempts::default(),
            hint: LinkHint::default(),
            srq: new.srq,
            receives: VecDeque::new(),
            receive_depth: new.receive_depth,
        }
    }

    pub fn apply(&mut self, attributes: &QpAttributes) {
        if attributes.state == QpState::Reset {
            let Self { qp_type, send_depth, receive_depth, srq, .. } = *self;
            let status = Arc::clone(&self.status);
            status.reset_carried_out();
            *self =
                Self::new(self.number, NewQp { qp_type, send_depth, receive_depth, srq, status });
        }
        if self.state == QpState::Error {
            // The QP failed while this change was on its way, and only RESET ends that.
            self.status.fail();
            return;
        }
        self.state = attributes.state;
        self.reached_rts |= attributes.state == QpState::Rts;
        self.peer_gid = attributes.path.as_ref().map_or(self.peer_gid, destination);
        self.peer_qp = attributes.dest_qp.unwrap_or(self.peer_qp);
        self.sq_psn = attributes.sq_psn.unwrap_or(self.sq_psn);
        self.qkey = attributes.qkey.unwrap_or(self.qkey);
        self.retries = Retries {
            timeout: attributes.timeout.unwrap_or(self.retries.timeout),
            count: attributes.retry_count.unwrap_or(self.retries.count),
            rnr_count: attributes.rnr_retry.unwrap_or(self.retries.rnr_count),
        };
    }

    #[inline]
    pub fn next_sequence(&self) -> u32 {
        self.first_send.wrapping_add(self.sends.len() as u32)
    }

    #[inline(always)]
    pub fn takes_datagram(&self, route: &Route) -> bool {
        let receiving = matches!(self.state, QpState::Rtr | QpState::Rts | QpState::SendError);
        self.qp_type == QpType::Ud && receiving && self.qkey.0 == route.key
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.next_sequence().wrapping_sub(self.first_held) < self.send_depth
    }

    #[inline]
    pub fn send_mut(&mut self, sequence: u32) -> Option<&mut Wqe> {
        let position = sequence.wrapping_sub(self.first_send) as usize;
        let adopted = self.adopted.iter_mut().find(|(adopted, _)| *adopted == sequence);
        adopted.map(|(_, send)| send).or_else(|| self.sends.get_mut(position))
    }

    pub fn post_receives(&mut self, list: &[RecvRequest]) -> Result<(), PostError> {
        if self.state == QpState::Reset || self.receive_depth == 0 {
            let cause = "the QP is in RESET or has no receive queue of its own";
            return Err(PostError {
                posted: 0,
                cause: DeviceError::invalid("post a receive", cause),
            });
        }
        let room = self.receive_depth as usize - self.receives.len();
        self.receives.extend(list.iter().take(room));
        all_fitted(list, room)
    }

    pub fn flush_receives(&mut self, completions: &mut Completions) {
        for RecvRequest { wr_id, .. } in self.receives.drain(..) {
            let (status, qp) = (Status::FLUSHED, self.number);
            completions.push(Completion { wr_id, status, qp, ..Completion::default() }, None);
        }
    }
}

pub(super) struct Srq {
    /// Used last in, first out. Verbs promise no order, and this one keeps buffers in cache
    /// however many are posted.
    pub receives: Vec<RecvRequest>,
    depth: u32,
    pub xrc: bool,
    pub limit: u32,
    pub context: EventContext,
}

impl Srq {
    pub fn new(depth: u32, xrc: bool, context: EventContext) -> Self {
        Self { receives: Vec::new(), depth, xrc, limit: 0, context }
    }

    #[inline]
    pub fn post(&mut self, list: &[RecvRequest]) -> Result<(), PostError> {
        let room = self.depth as usize - self.receives.len();
        self.receives.extend(list.iter().take(room));
        all_fitted(list, room)
    }
}

#[inline]
fn all_fitted(list: &[RecvRequest], room: usize) -> Result<(), PostError> {
    if list.len() > room {
        let cause = DeviceError::exhausted("post a receive", "the queue is full");
        return Err(PostError { posted: room, cause });
    }
    Ok(())
}
