//! How a fabric makes the software device imitate a particular adapter. None of it is consulted
//! on the way of a successful send or receive.

use std::fmt::Debug;

use super::device::MTU;
use super::link::MAX_INLINE;
use crate::device::{CqSpec, EventContext, Mtu, QpSpec, SrqSpec};

/// What adapters disagree on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Habits {
    pub mtu: Mtu,
    /// Beyond [`MAX_INLINE`], the fabric's CQ must keep the payload for the engine.
    pub max_inline: u32,
    /// Whether destroying or resetting a QP deletes its unpolled completions.
    pub purges_completions: bool,
    pub reports_unsignalled_flushes: bool,
    /// How many times a failed QP says that it will take no more SRQ buffers.
    pub last_wqe_events: u8,
}

impl Default for Habits {
    fn default() -> Self {
        Self {
            mtu: MTU,
            max_inline: MAX_INLINE as u32,
            purges_completions: false,
            reports_unsignalled_flushes: true,
            last_wqe_events: 1,
        }
    }
}

/// Something about to be made.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "sim"), expect(dead_code, reason = "shared memory keeps no accounts"))]
pub(crate) enum Resource<'a> {
    Cq(CqSpec),
    Qp(&'a QpSpec),
    XrcRecvQp(EventContext),
    Srq(SrqSpec),
    Memory(usize),
}

/// Something that a fabric takes back when this is dropped.
pub(crate) type Claim = Box<dyn Debug + Send + Sync>;
