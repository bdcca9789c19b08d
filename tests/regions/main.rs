//! Regions: one suite, run over every device and QP kind.

mod ending;
mod nodes;
mod refusals;
mod revocation;
mod transfers;
mod world;

#[macro_use]
#[path = "../common/on_fabric.rs"]
mod on_fabric;

/// The emulated lab leaves `thorough` out.
macro_rules! suite {
    ($(#[$attribute:meta])* $name:ident = $transport:expr, $qp:ident; $($more:tt)*) => {
        mod $name {
            const FABRIC: crate::world::Fabric =
                crate::world::Fabric { transport: $transport, qp: verbline::QpKind::$qp };

            tests!([$(#[$attribute])*]
                refusals::a_bad_descriptor_is_refused_with_nothing_posted
                revocation::no_byte_changes_after_a_revocation_that_races_a_write
                transfers::scattered_entries_of_every_size_are_written_and_read_back
                transfers::every_byte_is_readable_the_instant_that_the_notice_arrives
            );

            mod thorough {
                use super::FABRIC;

                tests!([$(#[$attribute])*]
                    ending::a_clean_close_from_either_side_finishes_the_batches_in_flight
                    ending::the_end_of_a_connection_revokes_its_grants_and_ends_its_batches
                    refusals::a_descriptor_from_an_earlier_life_of_the_peer_is_refused
                    refusals::a_damaged_descriptor_cannot_be_decoded
                    refusals::a_failed_entry_spares_the_others_and_withholds_the_notice
                    refusals::guards_grants_and_transfers_exclude_each_other
                    refusals::grants_batches_and_notices_are_bounded
                    revocation::memory_that_is_mapped_anew_shows_new_bytes_and_refuses_old_descriptors
                    revocation::pages_come_back_from_a_paused_writer_that_resumes_or_dies
                    transfers::a_message_and_a_short_batch_pass_a_long_batch
                    $($more)*
                );
            }
        }
    };
}

macro_rules! on_device {
    ($(#[$attribute:meta])* $name:ident = $transport:ident, $qp:ident) => {
        suite!($(#[$attribute])* $name = Some(verbline::Transport::$transport), $qp;
            nodes::a_peer_writes_pages_that_a_call_names_and_sends_a_notice
            nodes::dropped_and_forgotten_futures_give_their_ranges_back
            nodes::a_shutdown_ends_grants_batches_and_the_wait_for_notices
        );
    };
}

macro_rules! simulated {
    ($name:ident = $qp:ident; $($more:tt)*) => {
        suite!($name = None, $qp;
            ending::a_timeout_is_prompt_and_a_device_keeps_the_memory_until_it_has_finished
            ending::a_notice_never_follows_a_timeout
            $($more)*
        );
    };
}

on_device!(shm_rc = Shm, Rc);
on_device!(shm_ud = Shm, Ud);
on_device!(shm_xrc = Shm, Xrc);
on_device!(tcp_rc = Tcp, Rc);
on_device!(tcp_ud = Tcp, Ud);
on_device!(tcp_xrc = Tcp, Xrc);
simulated!(sim_rc = Rc;
    nodes::notices_beyond_those_that_a_node_keeps_are_refused
    refusals::an_entry_that_cannot_be_pinned_fails_alone_and_names_the_remedy
    transfers::a_grant_too_large_to_pin_is_served_from_frames
);
simulated!(sim_ud = Ud;
    ending::an_owner_that_never_answers_stalls_the_connection
    transfers::short_batches_pass_a_long_message_in_chunks
);
simulated!(sim_xrc = Xrc; transfers::a_grant_too_large_to_pin_is_served_from_frames);
on_device!(
    #[ignore = "needs an RDMA device"]
    rdma_rc = Rdma,
    Rc
);
on_device!(
    #[ignore = "needs an RDMA device"]
    rdma_ud = Rdma,
    Ud
);
on_device!(
    #[ignore = "needs an RDMA device with XRC"]
    rdma_xrc = Rdma,
    Xrc
);
