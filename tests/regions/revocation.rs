//! Taking memory back from a peer that may still be writing it.

use verbline::{Access, Batch, BatchId, ErrorKind, Grant, Region};

use crate::world::{Fabric, PIECE, World, pattern};

const MARKER: u8 = 0xee;

/// Starts a batch of more than can be in flight at once.
fn start_writing(world: &mut World, pages: &Region) -> (Grant, BatchId) {
    let source = world.holder.region(&vec![1; pages.len()]);
    let grant = world.owner.grant(pages, Access::Write);
    let write = |batch: Batch, _| batch.write(&source, .., &grant.descriptor(), 0);
    let batch = world.holder.start((0..40).fold(Batch::new(), write).notice("written"));
    (grant, batch)
}

/// Nothing is polled between the revocation and the reuse.
fn take_back(grant: Grant, pages: &Region) {
    grant.revoke().unwrap();
    pages.write(..).unwrap().fill(MARKER);
}

fn is_marked(pages: &Region) -> bool {
    pages.read(..).unwrap().iter().all(|&byte| byte == MARKER)
}

/// The race may have failed the connection, though either end may not know yet.
fn reconnect(world: &mut World) {
    let connection = world.holder.connection();
    world.holder.worker().abort(connection);
    world.until_closed();
    world.connect();
}

pub fn no_byte_changes_after_a_revocation_that_races_a_write(fabric: Fabric) {
    for under_way in [false, true] {
        let mut world = World::new(fabric);
        let pages = world.owner.worker().region(PIECE).unwrap();
        let (grant, batch) = start_writing(&mut world, &pages);
        if under_way {
            // Batches take turns, so this ends when the other has landed some pieces but not all.
            let byte = world.holder.region(&[1]);
            world.run(Batch::new().write(&byte, .., &grant.descriptor(), 0)).unwrap();
        }
        take_back(grant, &pages);
        let error = world.result(batch).unwrap_err();
        assert!(error.entries()[39].is_err() && (error.entries()[0].is_ok() || !under_way));
        assert!(is_marked(&pages) && world.owner.notices.is_empty());
    }
}

pub fn pages_come_back_from_a_paused_writer_that_resumes_or_dies(fabric: Fabric) {
    let mut world = World::new(fabric);
    let pages = world.owner.worker().region(4096).unwrap();
    let rounds = if fabric.transport.is_none() { 1000 } else { 4 };
    for round in 0..rounds {
        let (grant, batch) = start_writing(&mut world, &pages);
        world.holder.paused = true;
        (0..round / 2 % 24).for_each(|_| world.step());
        take_back(grant, &pages);
        if round % 2 == 0 {
            world.holder.paused = false;
            assert!(world.result(batch).is_err());
            reconnect(&mut world);
        } else {
            world.holder.kill();
            world.until_closed();
            world.holder = world.new_side();
            world.connect();
        }
        assert!(is_marked(&pages), "round {round}");
    }
    assert!(world.owner.notices.is_empty());
    let stats = world.owner.stats();
    assert_eq!((stats.grants, stats.connections), (0, 1));
}

pub fn memory_that_is_mapped_anew_shows_new_bytes_and_refuses_old_descriptors(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (mut addresses, mut old) = (Vec::new(), Vec::new());
    // Other threads map memory too, so an address may take a few rounds to come again.
    for round in 0..1000 {
        let bytes = pattern(round, 20_000);
        let (remote, local) = (world.owner.region(&bytes), world.holder.region(&[0; 20_000]));
        let grant = world.owner.grant(&remote, Access::Read);
        world.run(Batch::new().read(&local, .., &grant.descriptor(), 0)).unwrap();
        assert!(*local.read(..).unwrap() == bytes);
        for descriptor in &old {
            let error = world.run(Batch::new().read(&local, .., descriptor, 0)).unwrap_err();
            assert_eq!(error.error().kind(), ErrorKind::Revoked);
        }
        let address = remote.read(..).unwrap().as_ptr();
        if addresses.contains(&address) {
            return;
        }
        addresses.push(address);
        old.push(grant.descriptor());
        grant.revoke().unwrap();
        world.until_known_revoked(&old[round as usize]);
    }
    panic!("no address was ever used again");
}
