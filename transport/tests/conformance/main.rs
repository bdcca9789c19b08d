//! The conformance suite, once for each back end.

#[macro_use]
mod suite;

use verbline_transport::{soft, verbs};

use suite::rig::RealTime;

fn shm_fabric() -> RealTime {
    RealTime::new(soft::shm::open)
}

fn rdma_fabric() -> RealTime {
    RealTime::new(|| verbs::open(&verbs::Options::default()))
}

back_end!(shm, crate::shm_fabric(), [], [states, rc, failure, rnr, srq, ud, wakeup, xrc]);
back_end!(
    rdma,
    crate::rdma_fabric(),
    [#[ignore = "needs an RDMA device"]],
    [states, rc, failure, rnr, srq, ud, wakeup, xrc]
);
