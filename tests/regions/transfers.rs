//! Batches that succeed.

use std::time::Duration;

use verbline::sim::Quirk;
use verbline::{Access, Batch, QpKind, Worker};

use crate::world::{Fabric, PIECE, World, pattern};

pub fn scattered_entries_of_every_size_are_written_and_read_back(fabric: Fabric) {
    let mut world = World::new(fabric);
    let lens = [0, 1, 63, 4096, 8257, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE + 7];
    let lens: Vec<_> = lens.into_iter().chain([100; 40]).collect();
    let total: usize = lens.iter().sum();
    let (bytes, zeros) = (pattern(1, total), vec![0; total]);
    let (source, sink) = (world.holder.region(&bytes), world.holder.region(&zeros));
    // A byte either side of the grant, which must stay as it is.
    let remote = world.owner.worker().region(total + 2).unwrap();
    let connection = world.owner.connection();
    let ranges = lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end));
    let ranges: Vec<_> = ranges.collect();

    let grant = world.owner.worker().grant(connection, &remote, 1..=total, Access::Write).unwrap();
    let scatter = ranges.iter().fold(Batch::new(), |batch, range| {
        batch.write(&source, range.clone(), &grant.descriptor(), total - range.end)
    });
    world.run(scatter).unwrap();
    grant.revoke().unwrap();
    let reversed = ranges.iter().rev().flat_map(|range| &bytes[range.clone()]);
    assert!(remote.read(..).unwrap().iter().eq([0].iter().chain(reversed).chain(&[0])));

    let grant = world.owner.worker().grant(connection, &remote, 1..=total, Access::Read).unwrap();
    let gather = ranges.iter().fold(Batch::new(), |batch, range| {
        batch.read(&sink, range.clone(), &grant.descriptor(), total - range.end)
    });
    world.run(gather).unwrap();
    assert!(*sink.read(..).unwrap() == bytes);
    assert!(source.write(..).is_ok());
    let stats = world.holder.stats();
    assert_eq!((stats.batches, stats.abandoned_transfers), (0, 0));
    let one_sided = if fabric.qp == QpKind::Ud { 0 } else { total as u64 };
    assert_eq!((stats.read_bytes, stats.written_bytes), (one_sided, one_sided));
}

pub fn every_byte_is_readable_the_instant_that_the_notice_arrives(fabric: Fabric) {
    let mut world = World::new(fabric);
    world.change_conditions(|it| {
        it.jitter = Duration::from_micros(300);
        [it.loss, it.duplication, it.reordering] = [0.05; 3];
    });
    let len = 3 * PIECE;
    let remote = world.owner.worker().region(len).unwrap();
    for round in 0..4 {
        let bytes = pattern(round.into(), len);
        let source = world.holder.region(&bytes);
        let grant = world.owner.grant(&remote, Access::Write);
        let to = grant.descriptor();
        world.owner.awaited = Some((grant, remote.clone()));
        // The last entry is short, and may well end first.
        let batch = Batch::new().write(&source, 9.., &to, 9).write(&source, ..9, &to, 0);
        world.run(batch.notice(vec![round; 200])).unwrap();
        assert_eq!(std::mem::take(&mut world.owner.notices), [[round; 200]]);
        assert!(world.owner.at_notice == bytes);
    }
}

pub fn a_message_and_a_short_batch_pass_a_long_batch(fabric: Fabric) {
    let mut world = World::new(fabric);
    let [source, remote] = [&mut world.holder, &mut world.owner].map(|it| it.region(&[1; PIECE]));
    let grant = world.owner.grant(&remote, Access::Write);
    let to = grant.descriptor();
    let long = (0..64).fold(Batch::new(), |batch, _| batch.write(&source, .., &to, 0));
    let long = world.holder.start(long);
    let connection = world.holder.connection();
    world.holder.worker().send(connection, b"short").unwrap();
    world.run(Batch::new().write(&source, ..8, &to, 0)).unwrap();
    world.until("the message arrives", |world| world.owner.messages == 1);
    assert!(!world.holder.results.contains_key(&long));
    world.result(long).unwrap();
}

pub fn short_batches_pass_a_long_message_in_chunks(fabric: Fabric) {
    let mut world = World::new(fabric);
    let [source, remote] = [&mut world.holder, &mut world.owner].map(|it| it.region(&[1; 8]));
    let grant = world.owner.grant(&remote, Access::Write);
    let connection = world.holder.connection();
    world.holder.worker().send(connection, &vec![0; 64 * PIECE]).unwrap();
    world.until("the message is under way", |world| world.owner.stats().transfer_bytes > 0);
    for _ in 0..4 {
        world.run(Batch::new().write(&source, .., &grant.descriptor(), 0)).unwrap();
    }
    assert_eq!(world.owner.messages, 0);
}

pub fn a_grant_too_large_to_pin_is_served_from_frames(fabric: Fabric) {
    assert_ne!(fabric.qp, QpKind::Ud);
    const LIMIT: usize = 8 << 20;
    let builder = fabric.configure(Worker::builder());
    let mut world = World::with(fabric, builder, &[Quirk::LockedMemory(LIMIT)]);
    let bytes = pattern(1, LIMIT + 1);
    let (local, remote) = (world.holder.region(&bytes), world.owner.region(&vec![0; LIMIT + 1]));
    let grant = world.owner.grant(&remote, Access::Write);
    world.run(Batch::new().write(&local, .., &grant.descriptor(), 0)).unwrap();
    grant.revoke().unwrap();
    assert!(*remote.read(..).unwrap() == bytes);

    local.write(..).unwrap().fill(0);
    let connection = world.owner.connection();
    let whole = world.owner.grant(&remote, Access::Read);
    let pinned = world.owner.worker().grant(connection, &remote, ..PIECE, Access::Read).unwrap();
    let batch = Batch::new().read(&local, ..PIECE, &pinned.descriptor(), 0);
    world.run(batch.read(&local, PIECE.., &whole.descriptor(), PIECE)).unwrap();
    let stats = world.holder.stats();
    assert_eq!((stats.reads, stats.writes), (1, 0));
    assert!(*local.read(..).unwrap() == bytes);
}
