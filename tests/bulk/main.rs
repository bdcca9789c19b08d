//! Long payloads on `Worker`: one suite, run over every device and QP kind.

#[allow(dead_code)]
#[path = "../channels/actions.rs"]
mod actions;
mod delivery;
mod endings;
mod limits;
#[allow(dead_code)]
#[path = "../channels/record.rs"]
mod record;
mod support;
#[allow(dead_code)]
#[path = "../channels/world.rs"]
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
                delivery::long_messages_keep_their_place_and_a_close_waits_for_them
                endings::a_call_cancelled_in_mid_transfer_harms_nothing
                $($more)*
            );

            mod thorough {
                use super::FABRIC;

                tests!([$(#[$attribute])*]
                    delivery::every_kind_of_payload_arrives_either_side_of_every_threshold
                    delivery::bytes_are_shared_on_the_way_out_and_kept_without_a_copy
                    delivery::short_calls_overtake_a_long_transfer_either_way
                    endings::a_timeout_is_prompt_and_the_exposure_waits_for_its_answer
                    endings::an_abort_or_a_death_in_mid_transfer_spares_other_connections
                );
            }
        }
    };
}

macro_rules! simulated {
    ($name:ident = $qp:ident; $($more:tt)*) => {
        suite!($name = None, $qp;
            endings::a_receiver_that_stops_in_mid_transfer_is_a_stall
            limits::sixteen_mib_pass_under_8_mib_of_locked_memory
            limits::unequal_adapters_carry_long_payloads
            limits::a_long_message_needs_no_free_channel_and_is_never_refused
            $($more)*
        );
    };
}

suite!(shm_rc = Some(verbline::Transport::Shm), Rc;
    delivery::a_buffer_of_256_mib_arrives_intact
    delivery::a_nodes_buffer_makes_a_round_trip
    endings::a_read_held_past_its_deadline_keeps_its_memory_out_of_circulation
);
suite!(shm_ud = Some(verbline::Transport::Shm), Ud;);
suite!(shm_xrc = Some(verbline::Transport::Shm), Xrc;
    endings::a_read_held_past_its_deadline_keeps_its_memory_out_of_circulation
);
suite!(tcp_rc = Some(verbline::Transport::Tcp), Rc;
    delivery::a_buffer_of_256_mib_arrives_intact
    endings::a_read_held_past_its_deadline_keeps_its_memory_out_of_circulation
);
suite!(tcp_ud = Some(verbline::Transport::Tcp), Ud;);
suite!(tcp_xrc = Some(verbline::Transport::Tcp), Xrc;);
simulated!(sim_rc = Rc;
    limits::under_64_kib_of_locked_memory_the_error_gives_need_limit_and_remedy
    limits::peers_that_came_before_memory_ran_out_are_unharmed
    limits::a_side_that_can_pin_nothing_falls_back_to_chunks
);
simulated!(sim_ud = Ud;);
simulated!(sim_xrc = Xrc; limits::peers_that_came_before_memory_ran_out_are_unharmed);
suite!(#[ignore = "needs an RDMA device"] rdma_rc = Some(verbline::Transport::Rdma), Rc;);
suite!(#[ignore = "needs an RDMA device"] rdma_ud = Some(verbline::Transport::Rdma), Ud;);
suite!(#[ignore = "needs an RDMA device with XRC"] rdma_xrc = Some(verbline::Transport::Rdma), Xrc;);
