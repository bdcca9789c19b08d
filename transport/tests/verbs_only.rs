//! What the verbs device promises beyond the conformance suite.

use std::net::IpAddr;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_transport::device::*;
use verbline_transport::soft;
use verbline_transport::verbs::{self, Options};

const RETRIES: Retries = Retries { timeout: AckTimeout(16), count: 6, rnr_count: 7 };
const MESSAGE: &[u8] = b"hello";
const CQ: CqSpec = CqSpec { entries: 16, send_memory: 0, context: EventContext(1) };

struct Rig {
    device: Arc<dyn Device>,
    port: LocalPort,
    cq: Cq,
    factory: Arc<dyn Factory>,
    memory: Box<dyn Memory>,
}

impl Rig {
    fn new() -> Self {
        let device = verbs::open(&Options::default()).unwrap();
        let (cq, factory) = device.create_cq(&CQ).unwrap();
        let memory = factory.allocate(4096, Purpose::Receive).unwrap();
        Self { port: device.local_port(None).unwrap(), device, cq, factory, memory }
    }

    fn qp(&self, qp_type: QpType, receives: Receives) -> Result<Arc<dyn QueuePair>> {
        let context = EventContext(u64::MAX);
        self.factory.create_qp(&QpSpec {
            qp_type,
            send_depth: 4,
            receives,
            max_inline: 4096,
            context,
        })
    }

    /// An RC QP connected to itself.
    fn looped(&self, receives: Receives) -> Arc<dyn QueuePair> {
        let qp = self.qp(QpType::Rc, receives).unwrap();
        let (path, psn) = (self.port.path_to(&self.port.address), Psn::new(5));
        let (mtu, timer) = (self.port.mtu, RnrTimer(12));
        qp.modify(&QpAttributes::init_connected()).unwrap();
        qp.modify(&QpAttributes::ready_to_receive(QpType::Rc, path, mtu, qp.number(), psn, timer))
            .unwrap();
        qp.modify(&QpAttributes::ready_to_send(QpType::Rc, psn, RETRIES)).unwrap();
        qp
    }

    /// Sends `qp` a message that it must get back, and returns the receive's completion.
    fn echo(&mut self, qp: &dyn QueuePair, target: Target) -> Completion {
        let (wr_id, key) = (WrId(0), self.memory.key());
        let buffer = Span { start: self.memory.bytes().cast().as_ptr(), len: 4096, key };
        let span = Span { start: MESSAGE.as_ptr().cast_mut(), len: MESSAGE.len() as u32, key };
        let send = SendRequest { wr_id, span, target, signalled: false, inline: true };
        self.cq.arm().unwrap();
        // SAFETY: the QP is alive, the memory outlives it, and the payload is static.
        unsafe {
            self.cq.post_recv(qp.handle(), &[RecvRequest { wr_id, span: buffer }]).unwrap();
            self.cq.post_send(qp.handle(), &[send]).unwrap();
        }
        let (descriptor, deadline) =
            (self.cq.descriptor().unwrap(), Timespec { tv_sec: 20, tv_nsec: 0 });
        assert_eq!(poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&deadline)), Ok(1));
        let mut done = [Completion::default()];
        assert_eq!((self.cq.poll(&mut done).unwrap(), done[0].status), (1, Status::SUCCESS));
        done[0]
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_qp_refuses_an_srq_of_another_device() {
    let rig = Rig::new();
    let spec = SrqSpec { depth: 4, xrc: false, context: EventContext(2) };
    for other in [verbs::open(&Options::default()).unwrap(), soft::shm::open().unwrap()] {
        let (_cq, factory) = other.create_cq(&CQ).unwrap();
        let srq = factory.create_srq(&spec).unwrap();
        let error = rig.qp(QpType::Rc, Receives::Shared(srq)).unwrap_err();
        assert!(error.to_string().contains("another device"), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_limits_of_soft_roce_are_found_and_named_in_the_lab() {
    let rig = Rig::new();
    assert_eq!(rig.qp(QpType::Rc, Receives::Private(1)).unwrap().max_inline(), 512);
    assert!(!rig.device.info().xrc);
    let xrc_srq = SrqSpec { depth: 4, xrc: true, context: EventContext(2) };
    for error in [
        rig.qp(QpType::XrcSend, Receives::None).unwrap_err(),
        rig.device.create_xrc_recv_qp(EventContext(3)).unwrap_err(),
        rig.factory.create_srq(&xrc_srq).unwrap_err(),
    ] {
        assert!(error.is_unsupported() && error.to_string().contains("XRC on rxe0"), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_multicast_arrives_while_one_of_two_memberships_remains() {
    let mut rig = Rig::new();
    let qp = rig.qp(QpType::Ud, Receives::Private(4)).unwrap();
    qp.modify(&QpAttributes::init_datagram(QKey::RDMA_CM)).unwrap();
    qp.modify(&QpAttributes::to(QpState::Rtr)).unwrap();
    qp.modify(&QpAttributes::ready_to_send(QpType::Ud, Psn::new(0), RETRIES)).unwrap();
    let group = IpAddr::from([239, 1, 1, 1]);
    let member = qp.clone().join(group, &rig.port).unwrap();
    drop(qp.clone().join(group, &rig.port).unwrap());
    let ah = rig.factory.create_ah(&member.path()).unwrap();
    let target = Target::Datagram { ah: ah.handle(), qp: QpNumber::MULTICAST, qkey: member.qkey() };
    let done = rig.echo(&*qp, target);
    assert_eq!((done.len as usize, done.source_qp), (GRH_LEN + MESSAGE.len(), qp.number()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_objects_survive_a_forked_child_that_fails_and_drops_them() {
    let mut rig = Rig::new();
    let qp = rig.looped(Receives::Private(1));
    // SAFETY: the child takes no lock but the allocator's, which `fork` leaves usable.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = qp.modify(&QpAttributes::to(QpState::Error)).is_err();
        drop((qp, rig));
        // SAFETY: the call takes no pointer.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: `status` is a place for the result.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(rig.echo(&*qp, Target::Connected).len as usize, MESSAGE.len());
}
