//! Long payloads between simulated hosts that have less than the usual.

use verbline::sim::{Quirk, Simulation};
use verbline::{CallOptions, QpKind, SendError};

use crate::support::{MIB, THRESHOLD};
use crate::world::{End, Fabric, World};

const COMMON_LIMIT: &[Quirk] = &[Quirk::LockedMemory(8 * MIB)];

fn pair(fabric: Fabric, quirks: [&'static [Quirk]; 2]) -> (World, End, End) {
    let mut world = World::new(fabric);
    let [client, server] = quirks.map(|quirks| {
        world.quirks = quirks;
        world.add(fabric.builder())
    });
    let (near, far) = world.connect(client, server);
    (world, near, far)
}

/// Connects until the server can pin no more.
fn exhaust(world: &mut World, client: usize, server: usize) {
    let refusal = (0..1024).find_map(|_| world.try_connect(client, server).err()).unwrap();
    assert!(refusal.to_string().contains("ulimit -l"), "{refusal}");
}

pub fn sixteen_mib_pass_under_8_mib_of_locked_memory(fabric: Fabric) {
    let (mut world, near, far) = pair(fabric, [COMMON_LIMIT; 2]);
    assert_eq!(world.carry(near, far, 16 * MIB), fabric.read_of(16 * MIB));
    world.until_released();
}

pub fn under_64_kib_of_locked_memory_the_error_gives_need_limit_and_remedy(fabric: Fabric) {
    let quirks = [Quirk::LockedMemory(64 << 10)];
    let error =
        Simulation::new(0).start_workers(fabric.builder(), 1, &quirks).unwrap_err().to_string();
    assert!(["768 KiB", "64 KiB", "ulimit -l"].iter().all(|part| error.contains(part)), "{error}");
}

pub fn peers_that_came_before_memory_ran_out_are_unharmed(fabric: Fabric) {
    let (mut world, near, far) = pair(fabric, [&[], COMMON_LIMIT]);
    exhaust(&mut world, near.0, far.0);
    for (from, to) in [(near, far), (far, near)] {
        let read = world.carry(from, to, 3 * MIB);
        // RC's last QPs may take the room that pools leave for transfers.
        assert!(read == 3 * MIB as u64 || fabric.qp == QpKind::Rc);
    }
    world.until_released();
}

pub fn a_side_that_can_pin_nothing_falls_back_to_chunks(fabric: Fabric) {
    let (mut world, near, far) = pair(fabric, [&[], &[Quirk::LockedMemory(MIB)]]);
    exhaust(&mut world, near.0, far.0);
    for len in [THRESHOLD, 3 * MIB] {
        assert_eq!([world.carry(near, far, len), world.carry(far, near, len)], [0, 0]);
    }
    world.until_released();
}

pub fn unequal_adapters_carry_long_payloads(fabric: Fabric) {
    let quirks: &[Quirk] = &[Quirk::SmallMtu, Quirk::NoInline, Quirk::NoXrc];
    let usable = |quirk: &&[Quirk]| (fabric.qp, quirk[0]) != (QpKind::Xrc, Quirk::NoXrc);
    for quirk in quirks.chunks(1).filter(usable) {
        let (mut world, near, far) = pair(fabric, [&[], quirk]);
        for len in [THRESHOLD - 1, THRESHOLD, MIB + 1] {
            let read = [world.carry(near, far, len), world.carry(far, near, len)];
            assert_eq!(read, [fabric.read_of(len); 2], "{quirk:?}");
        }
    }
}

pub fn a_long_message_needs_no_free_channel_and_is_never_refused(fabric: Fabric) {
    const CHANNELS: usize = 4096;
    let (mut world, near, far) =
        World::pair_with(fabric, fabric.builder(), fabric.builder().max_calls(CHANNELS));
    (0..CHANNELS).for_each(|_| _ = world.call(near, "hold", b""));
    world.until("all are held", |world| world.record(far.0).requests.len() == CHANNELS);
    for _ in 0..2 {
        assert_eq!(world.carry(near, far, MIB), fabric.read_of(MIB));
        world.until("it is confirmed", |world| world.worker(near.0).unconfirmed(near.1) == Some(0));
        let refused = world.worker(near.0).call_with(near.1, "hold", b"", &CallOptions::new());
        assert!(matches!(refused, Err(SendError::Full)));
    }
}
