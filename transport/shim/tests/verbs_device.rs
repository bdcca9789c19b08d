//! The conformance suite on the verbs device, with the shim as its libibverbs. This runs the lines
//! of the verbs device that only an adapter with XRC would otherwise reach.

#[macro_use]
#[expect(dead_code, reason = "the multicast tests need librdmacm and a kernel device")]
#[path = "../../tests/conformance/suite/mod.rs"]
mod suite;
mod support;

use std::sync::Once;

use verbline_transport::verbs;

use suite::rig::RealTime;

fn fabric() -> RealTime {
    static CHOOSE_LIBRARY: Once = Once::new();
    // SAFETY: every test begins here, so none reads the environment until this has returned.
    CHOOSE_LIBRARY
        .call_once(|| unsafe { std::env::set_var("VERBLINE_LIBIBVERBS", support::shim()) });
    RealTime::new(|| verbs::open(&verbs::Options::default()))
}

back_end!(
    shim,
    crate::fabric(),
    [],
    [states, rc, failure, rnr, srq, ud, wakeup, xrc, rc_transfer, xrc_transfer]
);
