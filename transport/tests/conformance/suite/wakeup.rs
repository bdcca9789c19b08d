//! Sleeping on a CQ's descriptor, and on a device's. A simulated device has neither.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_transport::device::*;

use super::end::End;
use super::rig::{DEADLINE, HASTY, PATIENT, Rig, all, outcomes, set_state};

fn readable(descriptor: Option<BorrowedFd<'_>>) -> bool {
    let mut set = [PollFd::from_borrowed_fd(descriptor.unwrap(), PollFlags::IN)];
    poll(&mut set, Some(&Timespec::default())) == Ok(1)
}

/// Waits for a completion as a sleeping reactor would, polling `sleeper` only when its descriptor
/// or its timer says so. `meanwhile` runs once, when it is first asleep.
#[track_caller]
fn sleep_until_completion(
    rig: &mut Rig,
    sleeper: fn(&mut Rig) -> &mut End,
    meanwhile: impl FnOnce(&mut Rig),
) {
    let mut meanwhile = Some(meanwhile);
    sleeper(rig).polled = false;
    loop {
        let end = sleeper(rig);
        end.cq.arm().unwrap();
        end.poll().unwrap();
        if !end.completions.is_empty() {
            break;
        }
        let alarm = end.cq.prepare_sleep().and_then(|wait| Instant::now().checked_add(wait));
        if let Some(action) = meanwhile.take() {
            action(rig);
        }
        rig.until("a wake-up", |rig| {
            readable(sleeper(rig).cq.descriptor()) || alarm.is_some_and(|at| Instant::now() >= at)
        });
        sleeper(rig).cq.take_notifications().unwrap();
    }
    sleeper(rig).polled = true;
}

/// An armed CQ wakes for a receive: the first of a connection, and each later one after arming
/// again.
pub fn a_receive_wakes_the_receiver_each_time_it_arms(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, 0..5, 8).unwrap();
    for id in 0..5 {
        sleep_until_completion(rig, |rig| &mut rig.b, |rig| rig.a.send(&a, id, 8));
        assert_eq!(outcomes(&rig.at_b(1)), all([id], Status::SUCCESS));
    }
}

/// An armed CQ wakes when a signalled send is acknowledged, also after waiting for a buffer.
pub fn an_acknowledgement_wakes_the_sender(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    for id in 0..3 {
        rig.a.send(&a, id, 8);
        sleep_until_completion(rig, |rig| &mut rig.a, |rig| rig.b.receive(&b, [id], 8).unwrap());
        assert_eq!(outcomes(&rig.at_a(1)), all([id], Status::SUCCESS));
    }
}

/// Retries run out while the sender sleeps, and the failure wakes it.
pub fn a_failed_send_wakes_the_sender(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(HASTY);
    drop(b);
    rig.a.send(&a, 1, 8);
    sleep_until_completion(rig, |rig| &mut rig.a, |_| ());
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::RETRY_EXCEEDED));
}

/// Setting ERR from outside wakes the CQ's owner for the flushed requests.
pub fn a_flush_wakes_the_owner(rig: &mut Rig) {
    let (_a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, [10], 8).unwrap();
    sleep_until_completion(rig, |rig| &mut rig.b, |_| set_state(&b, QpState::Error));
    assert_eq!(outcomes(&rig.at_b(1)), all([10], Status::FLUSHED));
}

/// Once notifications are taken an idle CQ's descriptor is quiet and it asks for no timer, so a
/// reactor really sleeps.
pub fn an_idle_cq_lets_its_owner_sleep(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, [10, 11], 8).unwrap();
    sleep_until_completion(rig, |rig| &mut rig.b, |rig| rig.a.send(&a, 1, 8));
    rig.at_a(1);
    rig.until("a quiet descriptor", |rig| {
        rig.b.cq.take_notifications().unwrap();
        rig.b.cq.arm().unwrap();
        rig.b.poll().unwrap();
        rig.b.cq.prepare_sleep().is_none() && !readable(rig.b.cq.descriptor())
    });
}

/// An async event makes the device's descriptor readable until it has been taken.
pub fn an_async_event_makes_the_device_readable(rig: &mut Rig) {
    let receives = Receives::Shared(rig.b.srq(EventContext(0)));
    let (a, b) = (rig.a.rc_qp(), rig.b.qp(QpType::Rc, receives, EventContext(1)));
    rig.connect(&a, &b, PATIENT);
    rig.until("a quiet descriptor", |rig| !readable(rig.b.device.event_descriptor()));
    set_state(&b, QpState::Error);
    let start = Instant::now();
    while !readable(rig.b.device.event_descriptor()) {
        assert!(start.elapsed() < DEADLINE, "the descriptor stayed quiet");
        rig.b.poll().unwrap();
    }
    rig.await_event(EventKind::LastWqeReached, EventContext(1));
    rig.until("a quiet descriptor", |rig| !readable(rig.b.device.event_descriptor()));
}
