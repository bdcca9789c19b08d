//! Protocol state machines. They do no I/O and read no clock.

pub(crate) mod backlog;
pub(crate) mod channel;
pub(crate) mod credit;
pub(crate) mod grants;
pub(crate) mod handshake;
pub(crate) mod lag;
pub(crate) mod mux;
pub(crate) mod patience;
pub(crate) mod reassembly;
pub(crate) mod reliable;
pub(crate) mod topic;

use std::time::Instant;

#[inline]
fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
