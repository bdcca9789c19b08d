//! Traffic through the verbs device.

use std::net::IpAddr;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_transport::device::*;
use verbline_transport::verbs::{self, Options};

const RETRIES: Retries = Retries { timeout: AckTimeout(16), count: 6, rnr_count: 7 };
const SLOT: usize = 256;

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
        let spec = CqSpec { entries: 1024, send_memory: 0, context: EventContext(1) };
        let (cq, factory) = device.create_cq(&spec).unwrap();
        let memory = factory.allocate(256 * SLOT, Purpose::Receive).unwrap();
        Self { port: device.local_port(None).unwrap(), device, cq, factory, memory }
    }

    fn qp(&self, qp_type: QpType, receives: Receives) -> Result<Arc<dyn QueuePair>> {
        let context = EventContext(u64::MAX);
        self.factory.create_qp(&QpSpec {
            qp_type,
            send_depth: 256,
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

    fn receives(&self, count: usize) -> Vec<RecvRequest> {
        let slot = |index: usize| {
            let start = self.memory.bytes().cast::<u8>().as_ptr().wrapping_add(index * SLOT);
            let span = Span { start, len: SLOT as u32, key: self.memory.key() };
            RecvRequest { wr_id: WrId(index as u64), span }
        };
        (0..count).map(slot).collect()
    }

    fn send(&mut self, qp: &dyn QueuePair, target: Target, count: usize) {
        let span = Span { start: b"hello".as_ptr().cast_mut(), len: 5, key: LocalKey(0) };
        let request = SendRequest { wr_id: WrId(0), span, target, signalled: false, inline: true };
        // SAFETY: the QP is alive, and the payload static.
        unsafe { self.cq.post_send(qp.handle(), &vec![request; count]) }.unwrap();
    }

    /// Sleeps on the completion channel until `count` successes have come.
    fn completions(&mut self, count: usize) -> Vec<Completion> {
        let (mut all, mut filled) = (vec![Completion::default(); count], 0);
        loop {
            self.cq.arm().unwrap();
            filled += self.cq.poll(&mut all[filled..]).unwrap();
            if filled == count {
                assert!(all.iter().all(|done| done.status == Status::SUCCESS), "{all:?}");
                return all;
            }
            await_readable(self.cq.descriptor().unwrap());
            self.cq.take_notifications().unwrap();
        }
    }
}

fn await_readable(descriptor: std::os::fd::BorrowedFd<'_>) {
    let deadline = Timespec { tv_sec: 20, tv_nsec: 0 };
    assert_eq!(poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&deadline)), Ok(1));
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_long_lists_cross_an_srq_and_the_failed_qp_reports_its_context() {
    let mut rig = Rig::new();
    let spec = SrqSpec { depth: 200, xrc: false, context: EventContext(2) };
    let srq = rig.factory.create_srq(&spec).unwrap();
    let qp = rig.looped(Receives::Shared(srq.clone()));
    let receives = rig.receives(200);
    // SAFETY: the memory outlives the SRQ.
    unsafe { rig.cq.post_srq_recv(srq.handle(), &receives) }.unwrap();
    rig.send(&*qp, Target::Connected, 200);
    assert!(rig.completions(200).iter().all(|done| (done.len, done.qp) == (5, qp.number())));

    qp.modify(&QpAttributes::to(QpState::Error)).unwrap();
    await_readable(rig.device.event_descriptor().unwrap());
    let context = Some(EventContext(u64::MAX));
    let expected = AsyncEvent { kind: EventKind::LastWqeReached, context };
    assert_eq!(rig.device.next_event().unwrap(), Some(expected));
    assert!(Rig::new().qp(QpType::Rc, Receives::Shared(srq)).is_err());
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
    let receives = rig.receives(1);
    // SAFETY: the memory outlives the QP.
    unsafe { rig.cq.post_recv(qp.handle(), &receives) }.unwrap();
    let target = Target::Datagram { ah: ah.handle(), qp: QpNumber::MULTICAST, qkey: member.qkey() };
    rig.send(&*qp, target, 1);
    let done = rig.completions(1)[0];
    assert_eq!((done.len as usize, done.source_qp), (GRH_LEN + 5, qp.number()));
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
    let receives = rig.receives(1);
    // SAFETY: the memory outlives the QP.
    unsafe { rig.cq.post_recv(qp.handle(), &receives) }.unwrap();
    rig.send(&*qp, Target::Connected, 1);
    assert_eq!(rig.completions(1)[0].len, 5);
}
