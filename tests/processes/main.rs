//! Peers in real processes that are killed, stopped, forked or starved, on shared memory and TCP
//! and with each QP kind.

mod census;
mod crossing;
mod deaths;
mod forks;
mod kills;
mod neighbours;
mod peer;
#[expect(dead_code, reason = "the suite for `Node` uses the rest")]
#[path = "../node/probes.rs"]
mod probes;
mod process;
mod proxy;
mod scarcity;
mod traffic;
mod transfers;
#[expect(dead_code, reason = "the suite for `Node` uses the rest")]
#[path = "../node/world.rs"]
mod world;

use verbline::QpKind;

use crate::world::{Device, World};

const PATHS: [(Device, QpKind); 6] = [
    (Device::Shm, QpKind::Rc),
    (Device::Shm, QpKind::Ud),
    (Device::Shm, QpKind::Xrc),
    (Device::Tcp, QpKind::Rc),
    (Device::Tcp, QpKind::Ud),
    (Device::Tcp, QpKind::Xrc),
];

/// Runs `test` on every path at once, since most of the time goes in waiting.
fn on_every_path(test: impl Fn(&World) + Sync) {
    side_by_side(PATHS, |(device, qp)| test(&World::new(device, qp)));
}

/// Runs each case on a thread that is named after it.
fn side_by_side<T: std::fmt::Debug + Send>(
    cases: impl IntoIterator<Item = T>,
    test: impl Fn(T) + Sync,
) {
    let outer = std::thread::current().name().unwrap_or_default().to_owned();
    std::thread::scope(|scope| {
        for case in cases {
            let thread = std::thread::Builder::new().name(format!("{outer} {case:?}"));
            thread.spawn_scoped(scope, || test(case)).unwrap();
        }
    });
}

/// `usual`, times `VERBLINE_SCALE` if that is set.
fn scaled(usual: usize) -> usize {
    usual * std::env::var("VERBLINE_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

fn seeded() -> fastrand::Rng {
    let seed = std::env::var("VERBLINE_SEED").map_or(fastrand::u64(..), |it| it.parse().unwrap());
    eprintln!("VERBLINE_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}
