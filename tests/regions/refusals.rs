//! What is refused before it can do harm.

use verbline::sim::Quirk;
use verbline::{Access, Batch, Descriptor, Error, ErrorKind, Outcome, QpKind, Stats, Worker};

use crate::world::{Fabric, PIECE, World};

fn posted(stats: Stats) -> [u64; 3] {
    [stats.posts, stats.reads, stats.writes]
}

#[track_caller]
fn assert_refused(world: &mut World, batch: Batch, kind: ErrorKind, words: &str) {
    let before = posted(world.holder.stats());
    let batch = world.holder.start(batch.notice("never"));
    assert_eq!(posted(world.holder.stats()), before);
    let error = Error::from(world.result(batch).unwrap_err());
    assert_eq!((error.kind(), error.outcome()), (kind, Outcome::NotSent));
    assert!(error.to_string().contains(words), "{error}");
}

pub fn a_bad_descriptor_is_refused_with_nothing_posted(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (local, remote) = (world.holder.region(&[0; 200]), world.owner.region(&[7; 100]));
    let foreign = world.owner.grant(&remote, Access::Read);
    world.connect();
    let revoked = world.owner.grant(&remote, Access::Read).descriptor();
    world.until_known_revoked(&revoked);
    // It takes the slot that the revoked one had.
    let grant = world.owner.grant(&remote, Access::Read);
    let (good, other) = (grant.descriptor(), world.holder.region(&[0; 100]));
    let own = world.holder.grant(&other, Access::Read);

    let read = |range, from: &Descriptor, offset| Batch::new().read(&local, range, from, offset);
    for (batch, words) in [
        (read(0..101, &good, 0), "covers 100 bytes"),
        (read(0..1, &good, 100), "covers 100 bytes"),
        (read(0..2, &good, usize::MAX), "covers 100 bytes"),
        (read(150..201, &good, 0), "a region of 200"),
        (Batch::new().write(&local, ..1, &good, 0), "allows Read, not Write"),
        (read(0..1, &foreign.descriptor(), 0), "another connection"),
        (read(0..1, &own.descriptor(), 0), "another connection"),
    ] {
        assert_refused(&mut world, batch, ErrorKind::InvalidInput, words);
    }
    assert_refused(&mut world, read(0..1, &revoked, 0), ErrorKind::Revoked, "revoked");

    world.run(read(0..100, &good, 0)).unwrap();
    let stats = world.holder.stats();
    assert_eq!((stats.reads, stats.writes), (u64::from(fabric.qp != QpKind::Ud), 0));
    assert_eq!(*local.read(..100).unwrap(), [7; 100]);
    assert!(world.owner.notices.is_empty() && world.holder.closed.is_empty());
}

pub fn a_descriptor_from_an_earlier_life_of_the_peer_is_refused(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (local, remote) = (world.holder.region(&[0; 8]), world.owner.region(&[7; 8]));
    let old = world.owner.grant(&remote, Access::Read);
    world.owner.kill();
    assert!(!old.is_live() && remote.write(..).is_ok());
    world.until_closed();
    world.restart_owner();
    let _same_slot_and_generation = world.owner.grant(&remote, Access::Read);
    let batch = Batch::new().read(&local, .., &old.descriptor(), 0);
    assert_refused(&mut world, batch, ErrorKind::InvalidInput, "another connection");
}

pub fn a_damaged_descriptor_cannot_be_decoded(fabric: Fabric) {
    let mut world = World::new(fabric);
    let remote = world.owner.region(&[7; 8]);
    let descriptor = world.owner.grant(&remote, Access::Write).descriptor();
    assert_eq!((descriptor.len(), descriptor.access()), (8, Access::Write));
    let bytes = descriptor.to_bytes();
    assert_eq!(Descriptor::from_bytes(&bytes).unwrap(), descriptor);
    for bit in 0..8 * bytes.len() {
        let mut damaged = bytes.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(Descriptor::from_bytes(&damaged).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert!(Descriptor::from_bytes(&bytes[..bit / 8]).is_err());
    }
    assert!(Descriptor::from_bytes(&[&bytes[..], &[0]].concat()).is_err());

    let mut typed = postcard::to_stdvec(&descriptor).unwrap();
    assert_eq!(postcard::from_bytes(&typed), Ok(descriptor));
    typed[9] ^= 1;
    assert!(postcard::from_bytes::<Descriptor>(&typed).is_err());
}

pub fn a_failed_entry_spares_the_others_and_withholds_the_notice(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (local, remote) = (world.holder.region(&[1, 2, 3]), world.owner.region(&[0; 3]));
    let grant = world.owner.grant(&remote, Access::Write);
    let batch = [0, 3, 2].into_iter().enumerate().fold(Batch::new(), |batch, (from, to)| {
        batch.write(&local, from..=from, &grant.descriptor(), to)
    });
    let error = world.run(batch.notice("first")).unwrap_err();
    assert!(matches!(error.entries(), [Ok(()), Err(_), Ok(())]), "{error:?}");
    world.run(Batch::new().notice("second")).unwrap();
    assert_eq!(world.owner.notices, [b"second"]);
    grant.revoke().unwrap();
    assert_eq!(*remote.read(..).unwrap(), [1, 0, 3]);
}

pub fn guards_grants_and_transfers_exclude_each_other(fabric: Fabric) {
    fn in_use<T>(result: Result<T, Error>) -> bool {
        result.is_err_and(|error| error.kind() == ErrorKind::InUse)
    }
    let mut world = World::new(fabric);
    let (local, remote) = (world.holder.region(&[0; 8]), world.owner.region(&[7; 16]));
    let (connection, owner) = (world.owner.connection(), world.owner.worker());
    let guard = remote.read(7..8).unwrap();
    assert!(in_use(owner.grant(connection, &remote, ..8, Access::Write)));
    drop(guard);
    let writable = owner.grant(connection, &remote, ..8, Access::Write).unwrap();
    let readable = owner.grant(connection, &remote, 8.., Access::Read).unwrap();
    assert!(in_use(remote.read(7..9)) && in_use(remote.write(..1)) && in_use(remote.write(15..)));
    assert!(in_use(owner.grant(connection, &remote, ..1, Access::Read)));
    assert!(remote.read(8..).is_ok());

    let read = Batch::new().read(&local, .., &readable.descriptor(), 0);
    let guard = local.read(..1).unwrap();
    assert_refused(&mut world, read.clone(), ErrorKind::InUse, "in use");
    drop(guard);
    let batch = world.holder.start(read);
    assert!(in_use(local.read(..)));
    world.result(batch).unwrap();
    let batch = world.holder.start(Batch::new().write(&local, .., &writable.descriptor(), 0));
    assert!(local.read(..).is_ok());
    world.result(batch).unwrap();
}

pub fn grants_batches_and_notices_are_bounded(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (nothing, connection) = (world.owner.region(&[]), world.owner.connection());
    let grants: Vec<_> = (0..4096).map(|_| world.owner.grant(&nothing, Access::Read)).collect();
    let refusal = world.owner.worker().grant(connection, &nothing, .., Access::Read).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Exhausted);
    let last = grants[4095].descriptor();
    drop(grants);
    world.until_known_revoked(&last);
    assert_eq!(world.owner.stats().grants, 0);
    assert!(world.owner.grant(&nothing, Access::Read).is_live());

    let connection = world.holder.connection();
    let refusal = world.holder.worker().transfer(connection, Batch::new().notice(vec![0; 201]));
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::TooLarge);
    let batches: Vec<_> = (0..1024).map(|_| world.holder.start(Batch::new().notice(""))).collect();
    let refusal = world.holder.worker().transfer(connection, Batch::new());
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Full);
    batches.into_iter().for_each(|batch| world.result(batch).unwrap());
    assert_eq!(world.owner.notices.len(), 1024);
}

pub fn an_entry_that_cannot_be_pinned_fails_alone_and_names_the_remedy(fabric: Fabric) {
    const LIMIT: usize = 8 << 20;
    let builder = fabric.configure(Worker::builder());
    let mut world = World::with(fabric, builder, &[Quirk::LockedMemory(LIMIT)]);
    let [sink, ballast] = [(); 2].map(|()| world.holder.region(&[0; PIECE]));
    let remote = world.owner.region(&[7; PIECE]);
    let grant = world.owner.grant(&remote, Access::Read);
    let read = Batch::new().read(&sink, .., &grant.descriptor(), 0);
    let hogs = [(); LIMIT / PIECE].map(|()| world.holder.grant(&ballast, Access::Read));
    assert_refused(&mut world, read.clone(), ErrorKind::Exhausted, "ulimit -l");
    drop(hogs);
    world.run(read).unwrap();
    assert!(*sink.read(..).unwrap() == [7; PIECE]);
}
