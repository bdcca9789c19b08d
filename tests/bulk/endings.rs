//! Transfers that are cut short give back all their memory, and only when that is safe.

use std::time::Duration;

use verbline::{CallId, CallOptions, ErrorKind, Outcome, QpKind};

use crate::actions::{At, verdict};
use crate::support::{MIB, payload};
use crate::world::{End, Fabric, World};

const LEN: usize = 8 * MIB;

/// Makes a call whose timeout has not passed by the time that `sender` is in mid-transfer.
fn catch_in_time(
    world: &mut World,
    [sender, receiver]: [End; 2],
    mut call: impl FnMut(&mut World, &CallOptions) -> At<CallId>,
) -> At<CallId> {
    let mut timeout = Duration::from_millis(50);
    loop {
        let id = call(world, &CallOptions::new().timeout(timeout));
        let caught = world.until_some("it is under way or over", |world| {
            let over = world.record(id.0).replies.contains_key(&id.1);
            (over || world.is_under_way(sender.0, receiver.0)).then_some(!over)
        });
        if caught {
            return id;
        }
        world.until_released();
        timeout *= 2;
    }
}

pub fn a_call_cancelled_in_mid_transfer_harms_nothing(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (sibling, _) = world.connect(near.0, far.0);
    let request = payload(0, LEN);
    for (method, request, sender, receiver, outcome) in [
        ("echo", &request[..], near, far, Outcome::NotSent),
        ("grow", &LEN.to_le_bytes(), far, near, Outcome::Unknown),
    ] {
        let call = world.call(near, method, request);
        world.until_under_way(sender.0, receiver.0);
        world.worker(near.0).cancel(call.1);
        assert_eq!(verdict(&world.reply_to(call).unwrap_err()), (ErrorKind::Cancelled, outcome));
        world.carry(sender, receiver, MIB);
        world.prove(sibling);
        world.until_released();
    }
}

pub fn a_timeout_is_prompt_and_the_exposure_waits_for_its_answer(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (sibling, _) = world.connect(near.0, far.0);
    let request = payload(0, LEN);
    let call = catch_in_time(&mut world, [near, far], |world, options| {
        world.call_with(near, "echo", &request, options)
    });
    world.members[far.0].paused = true;
    let error = world.reply_to(call).unwrap_err();
    assert_eq!(verdict(&error), (ErrorKind::TimedOut, Outcome::NotSent));
    assert_eq!(world.stats(near.0).transfer_bytes > 0, fabric.qp != QpKind::Ud);
    world.members[far.0].paused = false;
    world.until_released();
    [near, sibling].into_iter().for_each(|end| world.prove(end));
}

/// On the software device a READ waits for the memory's owner to poll.
pub fn a_read_held_past_its_deadline_keeps_its_memory_out_of_circulation(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let third = world.add(fabric.builder());
    let (other, _) = world.connect(third, near.0);
    // Long enough that its READs are posted, too.
    let call = loop {
        let before = world.stats(near.0).reads;
        let call = catch_in_time(&mut world, [far, near], |world, options| {
            world.call_with(near, "grow", &LEN.to_le_bytes(), options)
        });
        world.members[far.0].paused = true;
        let error = world.reply_to(call).unwrap_err();
        if world.stats(near.0).reads > before {
            break error;
        }
        world.members[far.0].paused = false;
        world.until_released();
    };
    assert_eq!(call.kind(), ErrorKind::TimedOut);
    assert_eq!(world.stats(near.0).transfer_bytes, LEN);

    let message = payload(1, LEN);
    world.send(other, &message);
    let kept = world.next_message(near.0);
    assert_eq!(world.stats(near.0).transfer_bytes, LEN);
    world.members[far.0].paused = false;
    world.until_released();
    assert!(kept == message);
    world.prove(near);
}

pub fn an_abort_or_a_death_in_mid_transfer_spares_other_connections(fabric: Fabric) {
    let mut world = World::new(fabric);
    let message = payload(0, LEN);
    for (by_sender, dies) in [(true, false), (false, false), (true, true), (false, true)] {
        let [sender, receiver] = [(); 2].map(|()| world.add(fabric.builder()));
        let [(near, far), sibling] = [(); 2].map(|()| world.connect(sender, receiver));
        world.send(near, &message);
        world.until_under_way(sender, receiver);
        world.step();
        assert_eq!(world.worker(sender).unconfirmed(near.1), Some(1));
        let (leaver, other) = if by_sender { (near, far) } else { (far, near) };
        match dies {
            true => world.members[leaver.0].worker = None,
            false => world.worker(leaver.0).abort(leaver.1),
        }
        assert!(world.until_closed(other).is_some());
        assert!(world.record(receiver).messages.is_empty());
        if !dies {
            assert_eq!(world.carry(sibling.0, sibling.1, MIB) >= 1, fabric.qp != QpKind::Ud);
            world.prove(sibling.1);
        }
    }
    world.until_released();
}

pub fn a_receiver_that_stops_in_mid_transfer_is_a_stall(fabric: Fabric) {
    let impatient = fabric.builder().stall_timeout(Duration::from_millis(300));
    let (mut world, near, far) = World::pair_with(fabric, impatient, fabric.builder());
    let (sibling, _) = world.connect(near.0, far.0);
    world.send(near, &payload(0, LEN));
    world.until_under_way(near.0, far.0);
    world.members[far.0].paused = true;
    assert_eq!(world.until_closed(near).unwrap().kind(), ErrorKind::Stalled);
    assert_eq!(world.stats(near.0).transfer_bytes > 0, fabric.qp == QpKind::Xrc);
    world.until("it has lingered", |world| world.stats(near.0).transfer_bytes == 0);
    world.members[far.0].paused = false;
    world.until_released();
    world.prove(sibling);
}
