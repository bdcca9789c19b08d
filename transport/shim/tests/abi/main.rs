//! What the shim itself does for C programs, beyond what the device interface can ask of it.

mod program;

use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use verbline_transport::verbs::abi::*;

use program::*;

type Side = (Program, *mut ibv_qp);

fn rc_pair() -> (Side, Side) {
    let (a, b) = (Program::new(), Program::new());
    let (from, to) = (a.qp(IBV_QPT_RC, null_mut()), b.qp(IBV_QPT_RC, null_mut()));
    b.admit(from, to);
    a.admit(to, from);
    ((a, from), (b, to))
}

#[test]
fn a_message_is_gathered_and_scattered_across_entries() {
    let ((a, from), (b, to)) = rc_pair();
    let (source, sink) = (a.buffer(b"world hello "), b.buffer(b"................"));
    b.receive(to, &mut [sink.entry(0, 4), sink.entry(6, 10)]);
    assert_eq!(a.post(from, send(1), &mut [source.entry(6, 6), source.entry(0, 5)]), 0);
    let wc = b.completion();
    assert_eq!((wc.status, wc.opcode, wc.byte_len), (IBV_WC_SUCCESS, IBV_WC_RECV, 11));
    assert_eq!(sink.contents(), b"hell..o world...");
}

#[test]
fn a_send_outside_its_region_fails_in_its_turn_and_flushes_the_rest() {
    let faults: [fn(&Program) -> ibv_sge; 4] = [
        |a| a.buffer(b"1234").entry(1, 4),
        |a| ibv_sge { lkey: 0xbad, ..a.buffer(b"1234").entry(0, 4) },
        |a| ibv_sge { addr: u64::MAX, ..a.buffer(b"1234").entry(0, 4) },
        |a| Buffer::new(ibv_alloc_pd(a.context), b"1234", 0).entry(0, 4),
    ];
    for fault in faults {
        let ((a, from), (b, to)) = rc_pair();
        assert_eq!(a.post(from, send(1), &mut []), 0);
        assert_eq!(a.post(from, send(2), &mut [fault(&a)]), 0);
        assert_eq!(a.post(from, send(3), &mut []), 0);
        b.receive(to, &mut []);
        let ends = [(); 3].map(|()| a.completion()).map(|wc| (wc.wr_id, wc.status));
        assert_eq!(ends, [(1, IBV_WC_SUCCESS), (2, IBV_WC_LOC_PROT_ERR), (3, IBV_WC_WR_FLUSH_ERR)]);
        assert_eq!(state(from), IBV_QPS_ERR);
    }
}

#[test]
fn a_receive_into_read_only_or_deregistered_memory_writes_nothing() {
    for access in [0, IBV_ACCESS_LOCAL_WRITE] {
        let ((a, from), (b, to)) = rc_pair();
        let sink = Buffer::new(b.pd, b"....", access);
        b.receive(to, &mut [sink.entry(0, 4)]);
        if access != 0 {
            assert_eq!(ibv_dereg_mr(sink.mr), 0);
        }
        assert_eq!(a.post(from, send(1), &mut [a.buffer(b"1234").entry(0, 4)]), 0);
        assert_eq!(b.completion().status, IBV_WC_LOC_PROT_ERR);
        assert_eq!((sink.contents(), state(to)), (b"....".to_vec(), IBV_QPS_ERR));
    }
}

#[test]
fn unsignalled_sends_keep_their_slots_after_delivery() {
    let ((a, from), (b, to)) = rc_pair();
    for id in 0..4 {
        b.receive(to, &mut []);
        assert_eq!(a.post(from, ibv_send_wr { send_flags: 0, ..send(id) }, &mut []), 0);
        assert_eq!(b.completion().status, IBV_WC_SUCCESS);
    }
    assert_eq!(a.post(from, send(4), &mut []), libc::ENOMEM);
}

#[test]
fn a_send_to_a_vanished_peer_fails_no_sooner_than_its_timeout() {
    let ((a, from), (_b, to)) = rc_pair();
    assert_eq!(ibv_destroy_qp(to), 0);
    let start = Instant::now();
    assert_eq!(a.post(from, send(1), &mut []), 0);
    assert_eq!(a.completion().status, IBV_WC_RETRY_EXC_ERR);
    assert!(start.elapsed() >= Duration::from_millis(67));
}

#[test]
fn what_the_device_lacks_is_not_supported() {
    const UNRELIABLE_CONNECTED: u32 = 3;
    const FETCH_AND_ADD: u32 = 6;
    let ((a, from), _) = rc_pair();
    let atomic = ibv_send_wr { opcode: FETCH_AND_ADD, ..send(1) };
    assert_eq!(a.post(from, atomic, &mut []), libc::EOPNOTSUPP);
    assert_eq!(ibv_attach_mcast(from, &ibv_gid::default(), 0), libc::EOPNOTSUPP);
    assert!(a.qp(UNRELIABLE_CONNECTED, null_mut()).is_null());
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EOPNOTSUPP));
}

#[test]
fn an_object_outlasts_those_that_use_it() {
    let a = Program::new();
    let domain = a.domain(-1, libc::O_CREAT).unwrap();
    let qps = [a.qp(IBV_QPT_RC, null_mut()), a.qp(IBV_QPT_XRC_RECV, domain)];
    let destroy_parents = || [ibv_destroy_cq(a.cq), ibv_dealloc_pd(a.pd), a.close_domain(domain)];
    assert_eq!(destroy_parents(), [libc::EBUSY; 3]);
    assert_eq!(qps.map(|qp| ibv_destroy_qp(qp)), [0; 2]);
    assert_eq!(destroy_parents(), [0; 3]);
}

#[test]
fn destroying_a_cq_waits_for_its_events_to_be_acknowledged() {
    let mut a = Program::new();
    let channel = ibv_create_comp_channel(a.context);
    a.cq = ibv_create_cq(a.context, 4, channel.cast(), channel, 0);
    let qp = a.qp(IBV_QPT_RC, null_mut());
    a.admit(qp, qp);
    a.arm();
    a.receive(qp, &mut []);
    assert_eq!(a.post(qp, send(1), &mut []), 0);
    let (mut cq, mut cq_context) = (null_mut(), null_mut());
    assert_eq!(ibv_get_cq_event(channel, &mut cq, &mut cq_context), 0);
    assert_eq!((cq, cq_context), (a.cq, channel.cast()));
    assert_eq!(ibv_destroy_qp(qp), 0);

    let (address, (done, destroyed)) = (cq.expose_provenance(), mpsc::channel());
    std::thread::spawn(move || {
        done.send(ibv_destroy_cq(std::ptr::with_exposed_provenance_mut(address)))
    });
    assert!(destroyed.recv_timeout(Duration::from_millis(100)).is_err());
    ibv_ack_cq_events(cq, 1);
    assert_eq!(destroyed.recv_timeout(Duration::from_secs(30)), Ok(0));
}

#[test]
fn a_domain_exists_while_any_context_has_its_file_open() {
    let (a, b, file) = (Program::new(), Program::new(), tempfile::tempfile().unwrap());
    let (fd, exclusive) = (file.as_raw_fd(), libc::O_CREAT | libc::O_EXCL);
    assert_eq!(a.domain(fd, 0), Err(libc::EAGAIN));
    let first = a.domain(fd, exclusive).unwrap();
    assert_eq!(b.domain(fd, exclusive), Err(libc::EINVAL));
    let second = b.domain(fd, 0).unwrap();
    assert_eq!([a.close_domain(first), b.close_domain(second)], [0; 2]);
    assert_eq!(b.domain(fd, 0), Err(libc::EAGAIN));
}

#[test]
fn a_receive_qp_delivers_to_another_context_only_within_its_domain() {
    let [a, holder, member, outsider] = [(); 4].map(|()| Program::new());
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let open = |program: &Program, file: usize| {
        program.domain(files[file].as_raw_fd(), libc::O_CREAT).unwrap()
    };
    let from = a.qp(IBV_QPT_XRC_SEND, null_mut());
    let to = holder.qp(IBV_QPT_XRC_RECV, open(&holder, 0));
    holder.admit(from, to);
    a.admit(to, from);
    // So that the member's own first receive QP does not happen to have the number of `to`.
    member.qp(IBV_QPT_XRC_RECV, open(&member, 0));
    let send_to = |program: &Program, file| {
        let sink = program.buffer(b"....");
        let remote_srqn = program.xrc_srq(open(program, file), sink.entry(0, 4));
        let request = ibv_send_wr { remote_srqn, ..send(1) };
        assert_eq!(a.post(from, request, &mut [a.buffer(b"1234").entry(0, 4)]), 0);
        (a.completion().status, sink)
    };

    for program in [&member, &holder] {
        let (status, sink) = send_to(program, 0);
        assert_eq!((status, program.completion().qp_num), (IBV_WC_SUCCESS, read(to).qp_num));
        assert_eq!(sink.contents(), b"1234");
    }
    let (status, sink) = send_to(&outsider, 1);
    assert_eq!((status, sink.contents()), (IBV_WC_REM_INV_REQ_ERR, b"....".to_vec()));
    assert_eq!([state(from), state(to)], [IBV_QPS_ERR; 2]);
}
