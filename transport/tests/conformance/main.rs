//! The conformance suite, once for each back end.

#[macro_use]
mod suite;
mod loopback;

use std::sync::Arc;
use std::time::Duration;

use verbline_transport::device::Device;
use verbline_transport::soft::sim::{self, Addressing, Network, Profile};
use verbline_transport::{soft, verbs};

use loopback::Loopback;
use suite::rig::{Fabric, RealTime};

struct Simulated(Network, Profile);

impl Fabric for Simulated {
    fn open(&self) -> Arc<dyn Device> {
        self.0.open(self.1).device()
    }

    fn tick(&self) -> Duration {
        let soon = self.0.now() + Duration::from_millis(1);
        self.0.advance_to(self.0.next_due().map_or(soon, |due| due.min(soon)));
        self.0.elapsed()
    }
}

fn sim_fabric(addressing: Addressing) -> Simulated {
    let seed = sim::seeds(0..1).next().unwrap();
    Simulated(Network::new(seed), Profile { addressing, ..Profile::default() })
}

fn shm_fabric() -> RealTime {
    RealTime::new(soft::shm::open)
}

fn rdma_fabric() -> RealTime {
    RealTime::new(|| verbs::open(&verbs::Options::default()))
}

back_end!(
    shm,
    crate::shm_fabric(),
    [],
    [states, rc, failure, rnr, srq, ud, multicast, wakeup, xrc, rc_transfer, xrc_transfer]
);
back_end!(
    tcp_ipv4,
    crate::Loopback::new(std::net::Ipv4Addr::LOCALHOST),
    [],
    [states, rc, failure, rnr, srq, ud, wakeup, xrc, rc_transfer, xrc_transfer]
);
back_end!(tcp_ipv6, crate::Loopback::new(std::net::Ipv6Addr::LOCALHOST), [], [rc, ud]);
back_end!(
    sim_ipv4,
    crate::sim_fabric(crate::Addressing::RoceIpv4),
    [],
    [states, rc, failure, rnr, srq, ud, multicast, xrc, rc_transfer, xrc_transfer]
);
back_end!(sim_ipv6, crate::sim_fabric(crate::Addressing::RoceIpv6), [], [ud, multicast]);
back_end!(
    sim_infiniband,
    crate::sim_fabric(crate::Addressing::InfiniBand),
    [],
    [rc, ud, multicast, rc_transfer]
);
back_end!(
    rdma,
    crate::rdma_fabric(),
    [#[ignore = "needs an RDMA device"]],
    [states, rc, failure, rnr, srq, ud, wakeup, xrc, rc_transfer, xrc_transfer]
);
// Apart from the rest, which also run on the shim: joining needs librdmacm and a kernel device.
back_end!(rdma_cm, crate::rdma_fabric(), [#[ignore = "needs an RDMA device"]], [multicast]);
