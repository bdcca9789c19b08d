//! Peers that are of another version, greedy or silent, or that erase the bell.

use std::time::{Duration, Instant};

use super::*;
use crate::soft::link::Refusal;
use crate::soft::lobby::{FIRST_KEY, HELLO_TIMEOUT};
use crate::soft::shm::door::MAX_UNINTRODUCED;
use crate::soft::shm::links::FEW_RINGS;
use crate::soft::shm::socket::Process;

#[test]
fn a_hello_of_another_version_is_told_ours_whatever_its_length() {
    let mut host = Host::new();
    for len in [8, 33, 200] {
        let (dialler, mut hello) = (Dialler::knock(&host), b"VERBSHM2".to_vec());
        hello.resize(len, 1);
        let cause = Hello::decode(&hello).unwrap_err().to_string();
        assert_eq!(cause, "the peer's link is of version 2 and ours of 1; upgrade the older");
        assert_eq!(dialler.say(&mut host, &hello).0, b"VERBSHM1\x01");
        assert!(is_closed(&dialler.socket));
    }
}

#[test]
fn an_answer_that_is_no_welcome_fails_the_sends_with_its_cause() {
    for (answer, verdict) in [
        (b"VERBSHM2\0", Verdict::Unreachable),
        (b"VERBSHM1\x01", Verdict::Unreachable),
        (b"VERBSHM1\x02", Verdict::Exhausted),
    ] {
        let (mut host, (peer, listener)) = (Host::new(), listen());
        host.send(&peer, &ROUTE, b"hi");
        let (bell, sleep) = (Shared::<Bell>::create().unwrap(), Shared::<Sleep>::create().unwrap());
        let socket = listener.accept().unwrap();
        socket.send(answer, &[bell.0.as_fd(), sleep.0.as_fd()]).unwrap();
        assert_eq!(host.poll(1), [verdict]);
    }
}

#[test]
fn a_process_gets_only_its_share_of_links_and_another_when_one_ends() {
    let mut host = Host::new();
    host.port.shares.lock().most = 3;
    let dial = |host: &mut Host| {
        let dialler = Dialler::knock(host);
        (dialler.say(host, hello().as_bytes()).0[8], dialler)
    };
    let mut links: Vec<_> = (0..4).map(|_| dial(&mut host)).collect();
    assert_eq!(links.iter().map(|link| link.0).collect::<Vec<_>>(), [0, 0, 0, 2]);
    assert!(host.port.shares.lock().take(Process(-1)).is_some(), "another process has its own");
    links.remove(0);
    host.poll(1);
    assert_eq!(dial(&mut host).0, 0);
}

#[test]
fn silent_sockets_make_way_for_a_hello_and_are_dropped_at_their_deadline() {
    let mut host = Host::new();
    let silent: Vec<_> =
        (0..MAX_UNINTRODUCED + 10).map(|_| Socket::dial(host.gid).unwrap()).collect();
    let closed = || silent.iter().filter(|socket| is_closed(socket)).count();
    let deadline = Instant::now() + Duration::from_secs(60);
    while closed() < 10 {
        assert!(Instant::now() < deadline, "none was dropped");
        host.poll(1);
    }
    let guest = Dialler::knock(&host);
    assert_eq!(guest.say(&mut host, hello().as_bytes()).0, Answer::WELCOME.as_bytes());

    let later = Instant::now() + HELLO_TIMEOUT;
    host.port.door.lock().serve(FIRST_KEY, later, &mut |_, _: &[u8], _| panic!("none has spoken"));
    assert!(closed() == silent.len() && !is_closed(&guest.socket));
}

#[test]
fn no_peer_can_write_the_word_that_says_whether_an_engine_sleeps() {
    let mut host = Host::new();
    let (_, files) = Dialler::knock(&host).say(&mut host, hello().as_bytes());
    assert!(memfd::adopt(files[1].as_fd(), 8, Access::ReadWrite).is_err());
    assert!(rustix::io::pwrite(&files[1], &[0; 8], 0).is_err());

    host.links.prepare_sleep();
    rustix::io::pwrite(&files[0], &[0; 8], 0).unwrap();
    let (sleep, mut ended) = (Shared::<Sleep>::adopt(files[1].as_fd()).unwrap(), SleepNumber(0));
    assert_eq!([(); 2].map(|()| sleep.interrupt(&mut ended, || true)), [true, false]);
}

#[test]
fn an_engine_does_not_sleep_for_good_on_a_record_whose_ringing_was_erased() {
    for links in [2, FEW_RINGS + 1] {
        let mut host = Host::new();
        let mut diallers: Vec<_> = (0..links).map(|_| Dialler::knock(&host)).collect();
        diallers.iter().for_each(|dialler| drop(dialler.say(&mut host, hello().as_bytes())));
        let is_dormant = |dialler: &Dialler| Writer::dormant_reader(&dialler.ring).is_some();
        while !diallers.iter().any(is_dormant) {
            host.links.prepare_sleep();
            host.poll(1);
        }
        host.links.prepare_sleep();
        host.links.tend();
        let writer = diallers.iter_mut().find(|dialler| is_dormant(dialler)).unwrap();
        writer.write(Kind::Route, 0, &record::encode_route(&ROUTE));
        writer.write(Kind::Inline, 0, &Body::default());
        while host.recorder.0.is_empty() {
            std::thread::sleep(host.links.prepare_sleep().expect("it would sleep for good"));
            host.links.receive(8, &mut host.recorder);
        }
    }
}

#[test]
fn a_process_without_descriptors_says_so_and_recovers() {
    scarcity::alone(|| {
        let (mut host, (peer, listener)) = (Host::new(), listen());
        let hint = &mut LinkHint::default();
        let packet = Outgoing { peer: &peer, route: &ROUTE, payload: Span::EMPTY, tag: None };
        for free in 0..2 {
            // SAFETY: the payload is empty.
            let sent =
                scarcity::with_free_descriptors(free, || unsafe { host.links.send(&packet, hint) });
            assert_eq!(sent, Err(Refusal::Exhausted));
        }
        drop(listener);

        for free in 1..4 {
            let dialler = Dialler::knock(&host);
            let said = scarcity::with_free_descriptors(free, || {
                dialler.say(&mut host, hello().as_bytes())
            });
            assert_eq!(said.0, b"VERBSHM1\x02");
        }
        let dialler = Dialler::knock(&host);
        dialler
            .socket
            .send(hello().as_bytes(), &dialler.files.each_ref().map(AsFd::as_fd))
            .unwrap();
        scarcity::starve_accepts(host.port.descriptor().unwrap(), || host.port.serve());
        assert_eq!(receive(&dialler.socket).0, Answer::WELCOME.as_bytes());
    });
}
