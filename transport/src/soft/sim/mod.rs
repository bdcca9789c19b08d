//! The software device on a simulated network: one process, a virtual clock and a seed.
//!
//! Like an adapter, a simulated device works whether or not its owner polls: its engines run
//! whenever the [`Network`]'s clock is advanced. The same seed and the same calls give the same
//! run. Locks are taken in one order: an engine, then a port's books or the wire.

mod arrival;
mod cq;
mod device;
mod gids;
mod lane;
mod links;
mod network;
mod port;
mod profile;
mod wire;

use std::ops::Range;

pub(crate) use self::cq::SimCq;
pub use self::network::{Adapter, Network};
pub use self::port::Counters;
pub use self::profile::{Addressing, Profile};
pub use self::wire::{Model, Traffic};

const SEED_VARIABLE: &str = "VERBLINE_SEED";

/// The seeds to try: `usual`, or only the one that `VERBLINE_SEED` names.
///
/// # Panics
///
/// If the variable is set to anything but a number.
pub fn seeds(usual: Range<u64>) -> impl Iterator<Item = u64> {
    let chosen = std::env::var_os(SEED_VARIABLE).map(|text| {
        let seed = text.to_str().and_then(|text| text.parse().ok());
        seed.unwrap_or_else(|| panic!("{SEED_VARIABLE} is {text:?}, which is not a whole number"))
    });
    chosen.into_iter().chain(usual.filter(move |_| chosen.is_none()))
}
