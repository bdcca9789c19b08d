//! The per-core queue on shared memory, and on simulated adapters with each of their quirks.

mod adapter;
mod host;
mod leases;
mod mixed;
mod network;
mod pinning;
mod pressure;
mod revocation;
mod rig;
mod transfers;

use verbline_transport::device::Mtu;
use verbline_transport::soft::sim::{Addressing, Profile};

macro_rules! on_every_device {
    ($($name:ident: $profile:expr,)*) => {$(
        mod $name {
            use super::*;

            on_every_device!(@tests $profile;
                mixed::every_completion_reaches_its_owner_among_errors_and_teardowns
                pressure::two_hundred_qps_that_fail_together_do_not_overrun_a_small_cq
                pressure::a_stalled_qp_does_not_stop_the_rest
                pressure::messages_that_arrived_before_a_drain_are_delivered
                pressure::a_datagram_names_its_sender
                transfers::a_qp_gets_its_share_and_a_drain_ends_each_transfer_once
            );
        }
    )*};
    (@tests $profile:expr; $($group:ident::$test:ident)*) => {$(
        #[test]
        fn $test() {
            $group::$test($profile);
        }
    )*};
}

on_every_device! {
    shm: None,
    strict: Some(Profile::default()),
    infiniband: Some(Profile { addressing: Addressing::InfiniBand, ..Profile::default() }),
    ipv6: Some(Profile { addressing: Addressing::RoceIpv6, mtu: Mtu::B1024, ..Profile::default() }),
    tidy: Some(Profile { garbage: false, purges_completions: false, ..Profile::default() }),
    no_inline: Some(Profile { max_inline: 0, ..Profile::default() }),
    small_cq: Some(Profile { max_cq_entries: 256, ..Profile::default() }),
    little_memory: Some(Profile { lockable_bytes: 8 << 20, ..Profile::default() }),
    silent_flush: Some(Profile { reports_unsignalled_flushes: false, ..Profile::default() }),
    lost_markers: Some(Profile { loses_markers: true, ..Profile::default() }),
    no_last_wqe: Some(Profile { last_wqe_events: 0, ..Profile::default() }),
    repeated_last_wqe: Some(Profile { last_wqe_events: 3, ..Profile::default() }),
}
