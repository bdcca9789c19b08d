//! Time and chance, which a simulation replaces.

use std::time::Instant;

/// All that a node takes from the outside world besides its devices and its sockets.
pub(crate) trait Environment: Send + Sync {
    fn now(&self) -> Instant;

    /// Unpredictable to peers.
    fn random(&self) -> u64;

    /// Where a new connection's PSNs or UD sequence numbers begin.
    fn first_sequence(&self) -> u32 {
        self.random() as u32
    }
}

pub(crate) struct System;

impl Environment for System {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn random(&self) -> u64 {
        let mut bytes = [0; 8];
        // Going on with guessable nonces would be worse than stopping.
        verbline_transport::fill_random(&mut bytes).expect("the kernel has no random numbers");
        u64::from_ne_bytes(bytes)
    }
}
