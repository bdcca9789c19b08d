//! One situation at a time, on every device.

use verbline_transport::queue::*;
use verbline_transport::soft::sim::Profile;

use crate::host::SHORTEST;
use crate::rig::Rig;

/// Shared memory has no small CQ, but there too the send budget is spent.
pub fn two_hundred_qps_that_fail_together_do_not_overrun_a_small_cq(profile: Option<Profile>) {
    let mut rig = Rig::new(profile.map(|profile| Profile { max_cq_entries: 64, ..profile }));
    let pairs: Vec<_> = (0..200).map(|_| rig.rc_pair().unwrap()).collect();
    for (side, host) in rig.hosts.iter_mut().enumerate() {
        host.polled = false;
        for pair in &pairs {
            host.fill_up(pair[side], SHORTEST);
        }
        assert_eq!(host.outstanding.len(), host.queue.plan().send_budget as usize);
    }
    (0..500).for_each(|_| rig.step());
    let deadline = rig.drain_deadline();
    rig.hosts.iter_mut().for_each(|host| host.drain_all(deadline));
    rig.step();
    rig.finish();
}

/// The working QP's sequence numbers wrap on the way.
pub fn a_stalled_qp_does_not_stop_the_rest(profile: Option<Profile>) {
    let mut rig = Rig::new(profile);
    let [working, _] = rig.rc_pair().unwrap();
    // Its SRQ never gets a buffer, so each sender to it waits for ever.
    let empty = rig.hosts[1].queue.supplier().create_srq(QpKind::Rc, Default::default()).unwrap();
    rig.hosts[1].srqs[0].1 = empty;
    let stalled = [(); 4].map(|()| rig.rc_pair().unwrap()[0]);
    let stuck: usize = stalled.map(|qp| rig.hosts[0].fill_up(qp, BUFFER_LEN).len()).iter().sum();
    assert!(stuck >= stalled.len());
    rig.until("the working QP's messages", |[a, b]| {
        a.fill_up(working, BUFFER_LEN);
        b.arrivals.len() >= 1000
    });
    rig.until("their completions", |[a, _]| a.outstanding.len() == stuck);
    assert!(rig.hosts[0].failed.is_empty());
    rig.finish();
}

pub fn messages_that_arrived_before_a_drain_are_delivered(profile: Option<Profile>) {
    let mut rig = Rig::new(profile);
    let [a, b] = rig.rc_pair().unwrap();
    // An adapter takes messages by itself, whereas shared memory must be polled.
    rig.hosts[1].polled = profile.is_none();
    let send = |_| rig.hosts[0].send(a, &Destination::Connected, 100).unwrap();
    let tags: Vec<_> = (0..8).map(send).collect();
    rig.until("the acknowledgements", |[a, _]| a.succeeded.len() == tags.len());
    rig.drain(1, b);
    rig.finish();
    assert_eq!(rig.hosts[1].arrivals.iter().map(|each| each.tag).collect::<Vec<_>>(), tags);
}

pub fn a_datagram_names_its_sender(profile: Option<Profile>) {
    let mut rig = Rig::new(profile);
    let [from, to] = rig.hosts.each_mut().map(|host| host.add_ud().unwrap());
    let destination = rig.hosts[0].datagrams_to(&rig.hosts[1], to);
    for count in 1..=200 {
        rig.until("room to send", |[a, _]| a.send(from, &destination, SHORTEST).is_some());
        rig.until("a datagram", |[_, b]| b.arrivals.len() == count);
    }
    let [a, b] = &rig.hosts;
    for source in b.arrivals.iter().map(|arrival| arrival.source.unwrap()) {
        assert_eq!(source.qp, a.number(from));
        match source.gid {
            Some(gid) => assert_eq!(gid, a.port.address.gid),
            None => assert_eq!(source.lid, a.port.address.lid),
        }
    }
    rig.finish();
}
