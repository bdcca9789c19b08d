//! Timeouts, closes and failures with batches in flight.

use std::time::Duration;

use verbline::{Access, Batch, ErrorKind, Outcome, QpKind, Worker};

use crate::world::{Fabric, PIECE, World, pattern};

const TIMEOUT: Duration = Duration::from_millis(1);
const LATENCY: Duration = Duration::from_millis(20);

pub fn a_timeout_is_prompt_and_a_device_keeps_the_memory_until_it_has_finished(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (buffer, remote) = (world.holder.region(&[0; 4096]), world.owner.region(&[7; 4096]));
    let grant = world.owner.grant(&remote, Access::Read);
    let read = Batch::new().read(&buffer, .., &grant.descriptor(), 0);
    world.change_conditions(|it| it.latency = LATENCY);
    let start = world.elapsed();
    let error = world.run(read.clone().timeout(TIMEOUT)).unwrap_err();
    assert_eq!(error.error().kind(), ErrorKind::TimedOut);
    assert_eq!(error.error().outcome(), Outcome::Unknown);
    assert!(world.elapsed() - start < LATENCY, "on the virtual clock");

    // Frames are copied by the worker, which can simply stop.
    if fabric.qp != QpKind::Ud {
        assert_eq!(world.holder.stats().abandoned_transfers, 1);
        assert_eq!(buffer.read(..).unwrap_err().kind(), ErrorKind::InUse);
        assert_eq!(world.run(read.clone()).unwrap_err().error().kind(), ErrorKind::InUse);
        world.until("the READ ends", |world| world.holder.stats().abandoned_transfers == 0);
    }
    buffer.write(..).unwrap().fill(1);
    world.run(Batch::new().notice("behind the late answer")).unwrap();
    assert_eq!(*buffer.read(..).unwrap(), [1; 4096]);
    world.run(read).unwrap();
    assert_eq!(*buffer.read(..).unwrap(), [7; 4096]);
}

pub fn a_notice_never_follows_a_timeout(fabric: Fabric) {
    let mut world = World::new(fabric);
    let [source, remote] = [&mut world.holder, &mut world.owner].map(|it| it.region(&[1; PIECE]));
    let grant = world.owner.grant(&remote, Access::Write);
    let write = Batch::new().write(&source, .., &grant.descriptor(), 0);
    world.change_conditions(|it| it.latency = LATENCY);
    assert!(world.run(write.clone().notice("late").timeout(TIMEOUT)).is_err());
    world.run(write.notice("in time")).unwrap();
    assert_eq!(world.owner.notices, [b"in time"]);
}

pub fn an_owner_that_never_answers_stalls_the_connection(fabric: Fabric) {
    let builder = fabric.configure(Worker::builder()).stall_timeout(Duration::from_secs(2));
    let mut world = World::with(fabric, builder, &[]);
    world.owner.paused = true;
    let error = world.run(Batch::new().notice("").timeout(Duration::MAX)).unwrap_err();
    assert_eq!(error.error().kind(), ErrorKind::Stalled);
}

pub fn a_clean_close_from_either_side_finishes_the_batches_in_flight(fabric: Fabric) {
    for owner_closes in [false, true] {
        let mut world = World::new(fabric);
        let bytes = pattern(1, 5 * PIECE);
        let (sink, remote) = (world.holder.region(&vec![0; 5 * PIECE]), world.owner.region(&bytes));
        let grant = world.owner.grant(&remote, Access::Read);
        let batch = Batch::new().read(&sink, .., &grant.descriptor(), 0).notice("read");
        let batch = world.holder.start(batch);
        let closer = if owner_closes { &mut world.owner } else { &mut world.holder };
        let connection = closer.connection();
        closer.worker().close(connection);
        let refusal = closer.worker().transfer(connection, Batch::new()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Closed);

        assert!(world.until_closed().is_none());
        world.result(batch).unwrap();
        assert!(*sink.read(..).unwrap() == bytes);
        assert_eq!(world.owner.notices, [b"read"]);
        assert!(!grant.is_live() && remote.write(..).is_ok());
    }
}

pub fn the_end_of_a_connection_revokes_its_grants_and_ends_its_batches(fabric: Fabric) {
    let mut world = World::new(fabric);
    let len = 5 * PIECE;
    let [sink, remote] = [&mut world.holder, &mut world.owner].map(|it| it.region(&vec![1; len]));
    let grant = world.owner.grant(&remote, Access::Read);
    let batch = world.holder.start(Batch::new().read(&sink, .., &grant.descriptor(), 0));
    let connection = world.owner.connection();
    world.owner.worker().abort(connection);
    assert!(!grant.is_live() && remote.write(..).is_ok());

    let verdict = world.until_closed().unwrap();
    let error = world.holder.results[&batch].clone().unwrap_err();
    assert_eq!((error.error().kind(), error.error().outcome()), (verdict.kind(), Outcome::Unknown));
    world.until("the sink is back", |_| sink.write(..).is_ok());
}
