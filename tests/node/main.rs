//! One suite for `Node`, over every device and QP kind.

mod adapters;
mod bounds;
mod bytes;
mod calls;
mod dropping;
mod faults;
mod flow;
mod hosted;
mod laggards;
mod leaks;
mod messages;
mod probes;
mod pubsub;
mod restarts;
mod shutdown;
mod streams;
mod threads;
mod tower;
mod wakeups;
mod workers;
mod world;

macro_rules! suite {
    ($(#[$attribute:meta])? $name:ident = $device:ident, $qp:ident: $($group:ident)*) => {
        suite!(@module $name ($device $qp $($attribute)?) $($group)*);
    };
    // The emulated lab leaves `thorough` out.
    (#[$attribute:meta] $name:ident = Rdma, $qp:ident) => {
        mod $name {
            suite!(@brief (Rdma $qp $attribute));
            suite!(@module thorough (Rdma $qp $attribute) anywhere threads tokio);
        }
    };
    (@brief $on:tt) => {
        suite!(@tests $on
            calls::every_kind_of_handler_answers_every_size
            dropping::dropped_futures_give_back_all_that_they_took
            flow::both_sides_flood_long_requests_whose_handlers_call_back
            hosted::one_thread_runs_both_nodes_and_every_kind_of_handler
            leaks::running_out_of_descriptors_at_each_step_leaves_nothing
            leaks::a_node_that_starts_short_of_descriptors_has_every_transport_or_is_exhausted
            messages::a_lone_message_is_flushed_and_let_go_with_no_timer_or_further_traffic
            pubsub::the_first_message_after_subscribing_arrives_and_a_restart_shows
            shutdown::a_shutdown_finishes_what_had_begun_and_refuses_the_rest
            wakeups::credit_a_close_and_a_death_each_wake_sleepers
        );
    };
    (@module $name:ident $on:tt $($group:ident)*) => {
        mod $name {
            $(suite!(@$group $on);)*
        }
    };
    (@anywhere $on:tt) => {
        suite!(@tests $on
            calls::every_kind_of_handler_answers_every_size
            calls::a_handler_sees_who_calls_and_can_call_back
            calls::a_panic_in_any_kind_of_handler_fails_that_call_alone
            calls::dropping_a_call_drops_its_handler_and_tells_its_responder
            calls::a_deadline_travels_as_the_time_that_remains
            calls::each_failure_has_its_kind_and_outcome
            calls::calls_beyond_what_a_connection_takes_wait_their_turn
            calls::a_short_call_passes_long_ones_that_waited_for_the_same_dial
            calls::calls_to_one_peer_have_a_limit_that_dropping_them_gives_back
            calls::typed_calls_carry_values_and_refuse_other_types
            calls::the_try_forms_never_wait_and_reach_the_same_results
            dropping::dropped_futures_give_back_all_that_they_took
            dropping::forgotten_futures_corrupt_nothing_and_hold_up_no_shutdown
            flow::a_thousand_calls_to_a_sleeping_receiver_wait_in_the_library
            flow::both_sides_flood_long_requests_whose_handlers_call_back
            flow::keeping_ten_pools_of_messages_starves_nothing
            flow::all_to_all_one_way_traffic_runs_for_many_windows
            laggards::a_laggard_on_its_own_node_gets_its_policy_and_the_rest_flows
            laggards::a_laggard_on_a_shared_connection_gets_its_policy_and_the_rest_flows
            laggards::a_subscriber_whose_reactor_stands_still_is_named_under_every_policy
            messages::messages_arrive_in_order_and_can_be_answered
            messages::a_lone_message_is_flushed_and_let_go_with_no_timer_or_further_traffic
            messages::a_full_inbox_holds_up_its_senders_and_no_call_and_loses_nothing
            messages::messages_that_a_failed_connection_may_have_lost_are_reported_once
            messages::a_flush_to_a_peer_that_never_receives_ends_as_stalled
            messages::a_shutdown_counts_messages_whose_loss_nobody_was_told
            pubsub::patterns_pick_their_topics_and_dropping_unsubscribes
            pubsub::the_first_message_after_subscribing_arrives_and_a_restart_shows
            pubsub::a_burst_of_a_million_is_delivered_or_reported_to_its_very_end
            pubsub::every_policy_accounts_for_all_on_every_worker
            pubsub::every_policy_accounts_for_all_across_reconnects_to_other_workers
            pubsub::a_subscription_to_a_peer_that_dialled_ends_with_that_connection
            restarts::one_handle_outlasts_a_hundred_restarts_and_repeats_no_call
            restarts::a_subscription_and_a_stream_can_wait_for_a_server_that_starts_later
            shutdown::a_shutdown_finishes_what_had_begun_and_refuses_the_rest
            shutdown::a_shutdown_ends_at_its_limit_and_says_what_it_abandoned
            shutdown::a_node_lasts_as_long_as_any_handle_that_the_program_made
            streams::a_client_streams_and_gets_one_answer_after_its_half_close
            streams::a_server_streams_and_its_error_comes_after_all_that_it_sent
            streams::both_directions_flow_at_once_with_messages_longer_than_the_window
            streams::a_handler_that_fails_after_both_sides_have_finished_still_fails_its_stream
            streams::a_server_that_has_finished_still_receives
            streams::a_reader_that_falls_behind_holds_up_its_own_writer_alone
            streams::dropping_cancelling_or_outlasting_a_stream_drops_its_handler
            tower::a_method_is_ready_only_with_a_place_reserved_and_gives_it_back
            tower::long_requests_fill_a_method_sooner
            tower::a_failed_dial_fails_one_call_and_leaves_the_service_usable
            tower::a_service_is_called_only_when_ready_and_never_once_it_has_failed
            wakeups::a_pending_future_wakes_the_task_that_it_was_moved_to
            wakeups::credit_a_close_and_a_death_each_wake_sleepers
            wakeups::a_waker_that_panics_ends_no_reactor
            workers::connections_are_spread_over_the_workers_of_both_nodes
            workers::a_node_uses_all_that_a_worker_offers
            workers::a_worker_uses_all_that_a_node_offers
        );
    };
    (@threads $on:tt) => {
        suite!(@tests $on
            leaks::running_out_of_descriptors_at_each_step_leaves_nothing
            leaks::a_node_that_starts_short_of_descriptors_has_every_transport_or_is_exhausted
            leaks::handles_can_be_dropped_in_every_order
            leaks::a_node_can_be_dropped_during_a_panic_or_in_its_own_handler
            leaks::a_node_can_be_dropped_before_or_after_its_runtime
            threads::threads_share_one_handle_and_block_on_it
            threads::an_async_handler_that_blocks_stalls_no_reactor_and_an_inline_one_may_not
            threads::each_reactor_is_pinned_to_its_core
            threads::handlers_run_on_the_programs_runtime_and_fail_once_it_has_ended
            threads::a_shutdown_lets_go_of_the_spawner
            threads::a_reactor_that_was_given_up_on_ends_when_its_handler_returns
            threads::a_handler_thread_that_was_blocked_during_a_shutdown_still_ends
            threads::a_reactor_that_the_program_brings_down_takes_its_node_along
            wakeups::ping_pong_around_the_point_of_falling_asleep_never_stalls
            wakeups::a_waker_may_poll_at_once
        );
    };
    (@tokio $on:tt) => {
        suite!(@tests $on
            adapters::a_streams_sink_waits_for_room_and_closing_it_ends_what_comes_in
            adapters::messages_and_publications_flow_from_a_sink_to_a_stream
            adapters::a_task_drives_a_plain_worker_beside_others
            bytes::bytes_cross_both_ways_through_a_small_window_and_each_side_closes_its_half
            bytes::dropping_delivers_what_was_written_and_stops_a_peer_that_sends_on
            bytes::a_dropped_stream_gives_up_on_a_peer_that_never_finishes
            bytes::a_handler_that_drops_its_bytes_and_works_on_holds_up_no_sender
            bytes::a_clone_of_dropped_bytes_does_not_take_discarded_messages_for_the_end
            bytes::only_a_finish_reads_as_the_end_and_every_other_end_is_an_error
            bytes::a_writer_waits_for_its_reader_and_so_does_its_flush
            bytes::a_listener_has_a_limit_and_frees_its_method
            hosted::one_thread_runs_both_nodes_and_every_kind_of_handler
            hosted::a_handler_that_begins_without_a_task_fails_waits_and_is_cancelled_as_usual
            hosted::tasks_on_many_threads_share_many_reactors
            hosted::a_flood_starves_no_other_task_and_busy_tasks_starve_no_reactor
            hosted::an_idle_runtime_sleeps_and_is_woken_by_peers_threads_and_timeouts
            hosted::blocking_fails_on_the_runtimes_threads_and_works_on_others
            hosted::a_node_dropped_in_its_runtime_delivers_and_blocks_nothing
            hosted::a_runtime_that_ends_delivers_what_was_sent_and_fails_who_waits
            hosted::what_a_runtime_cannot_do_is_refused_at_the_start
        );
    };
    (@simulated $on:tt) => {
        suite!(@tests $on
            faults::a_burst_survives_loss_duplicates_and_reordering_to_its_last_message
            faults::lost_multicast_is_reported_without_a_further_publication
            faults::a_partition_fails_every_waiter_and_healing_reports_what_was_missed
            faults::a_killed_node_fails_its_own_waiters_and_its_peers
            faults::failing_each_step_of_a_connection_gives_an_error_and_leaks_nothing
            faults::a_failed_qp_interrupts_a_subscription_and_loses_nothing_unreported
            flow::slow_and_steady_readers_are_not_taken_for_stalled
            flow::more_senders_than_receive_buffers_all_get_through_or_are_refused
            restarts::dials_thin_out_however_the_calls_are_spaced
            restarts::a_server_that_was_long_away_is_found_within_the_redial_interval
            restarts::a_server_that_answered_is_dialled_again_without_the_old_back_off
        );
    };
    // It would leave the host on a real device.
    (@multicast $on:tt) => {
        suite!(@tests $on
            pubsub::a_multicast_topic_reaches_members_and_others
        );
    };
    (@tests $on:tt $($module:ident::$test:ident)*) => {
        $(suite!(@test $on $module $test);)*
    };
    (@test ($device:ident $qp:ident $($attribute:meta)?) $module:ident $test:ident) => {
        #[test]
        $(#[$attribute])?
        fn $test() {
            use crate::world::{Device, World};
            crate::$module::$test(&World::new(Device::$device, verbline::QpKind::$qp));
        }
    };
}

suite!(shm_rc = Shm, Rc: anywhere threads tokio multicast);
suite!(shm_ud = Shm, Ud: anywhere threads tokio multicast);
suite!(shm_xrc = Shm, Xrc: anywhere threads tokio multicast);
suite!(tcp_rc = Tcp, Rc: anywhere tokio);
suite!(tcp_ud = Tcp, Ud: anywhere);
suite!(tcp_xrc = Tcp, Xrc: anywhere);
suite!(sim_rc = Sim, Rc: anywhere simulated multicast);
suite!(sim_ud = Sim, Ud: anywhere simulated multicast);
suite!(sim_xrc = Sim, Xrc: anywhere simulated multicast);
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
suite!(#[ignore = "needs an RDMA device with XRC"] rdma_xrc = Rdma, Xrc: anywhere threads);
