//! One messaging suite, run over every device and QP kind.

mod delivery;
mod ending;
mod flow;
mod nodes;
mod world;

macro_rules! suite {
    ($(#[$attribute:meta])* $name:ident = $transport:ident, $qp:ident $(, $quirks:expr)?) => {
        mod $name {
            const FABRIC: crate::world::Fabric = crate::world::Fabric {
                transport: verbline::Transport::$transport,
                qp: verbline::QpKind::$qp,
                quirks: suite!(@quirks $($quirks)?),
            };

            suite!(@tests [$(#[$attribute])*]:
                delivery::every_size_around_every_threshold_arrives_intact
                delivery::a_message_written_in_place_equals_one_that_is_copied
                delivery::messages_sent_before_the_connection_is_up_arrive_in_order
                delivery::a_lone_message_leaves_without_a_poll_and_is_confirmed_without_more_traffic
                delivery::later_messages_share_packets_and_a_flush_sends_them
                delivery::a_stream_without_packing_arrives_in_order
                delivery::a_handler_can_reply_from_the_borrowed_payload
                delivery::the_lower_of_the_two_limits_refuses_a_message_and_nothing_else
                delivery::the_connection_reports_what_it_uses
                ending::a_clean_close_delivers_what_both_sides_had_accepted
                ending::closing_from_both_sides_at_once_is_clean
                ending::a_close_stays_clean_when_its_worker_is_dropped_at_once
                ending::an_abort_or_a_dropped_worker_reads_differently_from_a_close
                ending::messages_that_an_aborting_peer_never_saw_are_unconfirmed_and_the_close_unclean
                ending::a_message_from_a_peer_that_has_left_still_comes_after_connected
                ending::an_old_id_does_not_reach_the_next_connection_in_its_place
                ending::aborting_at_any_point_of_the_set_up_leaves_nothing_behind
                ending::a_panicking_handler_costs_one_connection_and_no_buffer
                ending::dropping_one_worker_leaves_its_siblings_connections_running
                ending::tearing_down_half_of_many_connections_under_load_harms_none_of_the_rest
                flow::a_full_connection_becomes_writable_and_loses_nothing
                flow::sixty_four_flooders_are_promised_only_posted_buffers_and_none_starves
                flow::an_idle_connection_hands_its_window_back
                flow::a_peer_that_stops_polling_holds_up_nobody_else_and_then_loses_nothing
                flow::a_peer_that_never_polls_again_is_reported_as_stalled
                flow::long_messages_beyond_the_reassembly_budget_take_turns
                nodes::workers_that_listen_at_one_address_take_connections_in_turn
                nodes::a_connection_can_name_the_remote_worker
                nodes::a_worker_that_is_not_polled_holds_up_no_sibling
                nodes::a_worker_can_reach_itself_and_its_sibling
                nodes::nodes_that_dial_each_other_at_once_can_all_talk
                nodes::a_connection_beyond_the_limit_is_refused_and_harms_no_other
            );
        }
    };
    (@quirks) => { None };
    (@quirks $quirks:expr) => { Some(&$quirks) };
    (@tests $attributes:tt: $($module:ident::$test:ident)*) => {
        $(suite!(@test $attributes $module $test);)*
    };
    (@test [$(#[$attribute:meta])*] $module:ident $test:ident) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            crate::$module::$test(FABRIC);
        }
    };
}

suite!(shm_rc = Shm, Rc);
suite!(shm_ud = Shm, Ud);
suite!(shm_xrc = Shm, Xrc);
suite!(tcp_rc = Tcp, Rc);
suite!(tcp_ud = Tcp, Ud);
suite!(tcp_xrc = Tcp, Xrc);
suite!(sim_rc = Rdma, Rc, []);
suite!(sim_ud = Rdma, Ud, []);
suite!(sim_xrc = Rdma, Xrc, []);
suite!(
    #[ignore = "needs an RDMA device"]
    rdma_rc = Rdma,
    Rc
);
suite!(
    #[ignore = "needs an RDMA device"]
    rdma_ud = Rdma,
    Ud
);
suite!(
    #[ignore = "needs an RDMA device with XRC"]
    rdma_xrc = Rdma,
    Xrc
);
