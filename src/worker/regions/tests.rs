//! Frames that no worker would send.

use std::time::Duration;

use crate::sim::Simulation;
use crate::wire::packet::FrameKind;
use crate::wire::region::{GrantId, Head, LONGEST_NOTICE, LONGEST_PIECE, MOST_GRANTS};
use crate::{Access, Batch, ConnectOptions, ErrorKind, Event, QpKind, Worker};

fn frame(head: Head, bytes: &[u8]) -> Vec<u8> {
    [head.encode(&mut [0; _]), bytes].concat()
}

/// The victim lets its peer write bytes 0..8 of a region and read 8..16, and is reading 8 bytes
/// itself. The peer sends `frames`, given those two grants, and never polls again.
#[track_caller]
fn assert_breaks_the_protocol(frames: impl FnOnce([GrantId; 2]) -> Vec<Vec<u8>>) {
    let mut simulation = Simulation::new(0);
    let mut workers =
        [(); 2].map(|()| simulation.start_workers(Worker::builder(), 1, &[]).unwrap().1.remove(0));
    let address = workers[0].listen("127.0.0.1:0").unwrap();
    workers[1].connect_with(address, ConnectOptions::new().qp(QpKind::Ud)).unwrap();
    let mut ends = [None; 2];
    while simulation.elapsed() < Duration::from_millis(50) {
        simulation.step(&mut workers, |index, _, event| {
            if let Event::Connected { connection } = event {
                ends[index] = Some(connection);
            }
        });
    }
    let ([victim, peer], [near, far]) = (&mut workers, ends.map(Option::unwrap));
    let (region, theirs) = (victim.region(32).unwrap(), peer.region(8).unwrap());
    let grants = [(0..8, Access::Write), (8..16, Access::Read)]
        .map(|(range, access)| victim.grant(near, &region, range, access).unwrap());
    let offered = peer.grant(far, &theirs, .., Access::Read).unwrap();
    victim.transfer(near, Batch::new().read(&region, 16..24, &offered.descriptor(), 0)).unwrap();
    for body in frames(grants.each_ref().map(|grant| grant.descriptor().grant())) {
        assert!(peer.write_frame(far.0, FrameKind::Region, [], &body));
    }
    peer.flush();

    let mut verdict = None;
    while verdict.is_none() {
        assert!(simulation.elapsed() < Duration::from_secs(1), "the frames were put up with");
        simulation.step(&mut workers[..1], |_, _, event| {
            if let Event::Closed { error, .. } = event {
                verdict = Some(error.unwrap().kind());
            }
        });
    }
    assert_eq!(verdict, Some(ErrorKind::Protocol));
    assert_eq!(*region.read(..).unwrap(), [0; 32]);
}

#[test]
fn a_write_outside_its_grant_changes_nothing_and_ends_the_connection() {
    for (which, offset) in [(0, 1), (0, 9), (0, u64::MAX), (1, 0)] {
        assert_breaks_the_protocol(|grants| {
            vec![frame(Head::Put { grant: grants[which], offset }, &[1; 8])]
        });
    }
}

#[test]
fn a_malformed_frame_ends_the_connection() {
    let grant = GrantId { slot: MOST_GRANTS as u16, generation: 1 };
    for body in [
        vec![],
        vec![0xff; 40],
        frame(Head::Revoked(grant), &[]),
        frame(Head::Confirm(grant), &[0]),
        frame(Head::Get { grant, offset: 0, len: LONGEST_PIECE as u32 + 1 }, &[]),
        frame(Head::Notice, &[0; LONGEST_NOTICE + 1]),
    ] {
        assert_breaks_the_protocol(|_| vec![body]);
    }
}

#[test]
fn an_answer_that_does_not_fit_its_request_ends_the_connection() {
    let done = |succeeded| frame(Head::Done { succeeded }, &[]);
    assert_breaks_the_protocol(|_| vec![frame(Head::Data, &[1; 9])]);
    assert_breaks_the_protocol(|_| vec![done(true)]);
    assert_breaks_the_protocol(|_| vec![done(false), done(false)]);
    assert_breaks_the_protocol(|_| vec![done(false), frame(Head::Data, &[1])]);
}

#[test]
fn a_flood_of_requests_ends_the_connection() {
    assert_breaks_the_protocol(|[_, grant]| {
        vec![frame(Head::Get { grant, offset: u64::MAX, len: 8 }, &[]); 40]
    });
}
