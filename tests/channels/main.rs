//! Calls, streams and subscriptions on `Worker`: one suite, run over every device and QP kind.

mod accounting;
mod actions;
mod calls;
mod ending;
mod failures;
mod limits;
mod model;
mod multicast;
mod pressure;
mod record;
mod stalls;
mod streams;
mod topics;
mod wakeups;
mod world;

use proptest::test_runner::Config;

/// `usual` cases, unless `PROPTEST_CASES` asks for another number. A failure prints its input.
fn cases(usual: u32) -> Config {
    let config = Config { failure_persistence: None, max_shrink_iters: 500, ..Config::default() };
    let asked = std::env::var_os("PROPTEST_CASES").is_some();
    Config { cases: if asked { config.cases } else { usual }, ..config }
}

#[macro_use]
#[path = "../common/on_fabric.rs"]
mod on_fabric;

/// What runs everywhere. The emulated lab leaves `thorough` out.
macro_rules! common {
    ($attributes:tt) => {
        tests!($attributes
            calls::requests_and_replies_of_every_size_arrive_intact
            calls::either_end_can_call_and_the_dialler_before_it_is_connected
            ending::a_clean_close_from_either_side_answers_the_calls_in_flight
            failures::a_timeout_ends_the_call_on_both_sides_even_if_one_is_not_polled
            pressure::a_thousand_calls_wait_in_the_library_for_a_server_that_is_not_polled
            streams::a_paused_stream_takes_one_window_and_holds_up_no_other
            topics::a_long_burst_is_delivered_or_reported_to_the_last
            wakeups::a_lone_call_reply_item_or_publication_leaves_without_a_poll
        );

        mod thorough {
            use super::FABRIC;

            tests!($attributes
                accounting::an_evicted_subscriber_is_told_of_all_up_to_its_eviction
                calls::calls_of_every_size_can_be_in_flight_together_with_or_without_packing
                calls::a_burst_of_calls_leaves_in_a_few_batches_unless_posts_are_system_calls
                calls::metadata_and_the_time_left_reach_the_handler
                calls::deferred_replies_can_come_in_any_order_but_only_once
                calls::more_methods_than_aliases_are_never_confused
                calls::short_calls_pass_a_long_request_and_a_long_reply
                calls::a_connection_with_too_many_calls_is_writable_when_one_ends
                ending::a_clean_close_delivers_what_streams_and_topics_had_accepted
                ending::an_abort_or_a_dropped_worker_ends_every_channel_before_the_connection
                failures::an_unknown_method_is_refused_by_name_until_it_is_served
                failures::a_rejection_carries_the_start_of_its_reason_escaped
                failures::a_panicking_callback_fails_that_call_alone
                failures::calls_beyond_the_servers_limit_are_refused_and_refusals_take_no_place
                failures::too_large_a_request_is_not_sent_and_too_large_a_reply_fails_its_call
                failures::a_cancelled_call_tells_its_handler_if_it_has_one
                failures::a_call_on_a_connection_that_is_never_made_is_not_sent
                pressure::floods_both_ways_whose_handlers_call_back_all_end
                pressure::keeping_ten_pools_of_payloads_holds_no_buffer
                pressure::no_peer_of_a_crowd_starves_over_ten_windows_one_way
                pressure::a_caller_that_takes_no_replies_is_refused_and_others_are_served
                streams::messages_of_every_size_arrive_in_order_both_ways
                streams::the_least_window_and_backlog_still_carry_every_size
                streams::either_half_can_finish_first_while_the_other_goes_on
                streams::releasing_delivers_what_was_written_and_discards_what_comes
                streams::a_rejection_follows_what_was_written_and_reaches_even_a_released_stream
                streams::either_side_or_a_timeout_can_end_a_stream_in_mid_message
                topics::publications_of_every_size_reach_every_subscriber
                topics::wildcards_select_topics_made_before_and_after
                topics::a_subscription_gets_all_from_its_confirmation_to_its_end
                topics::a_message_too_large_for_one_subscriber_is_a_gap_for_it
                topics::a_laggard_is_named_and_its_policy_spares_all_other_traffic
            );
        }
    };
}

macro_rules! on_device {
    ($(#[$attribute:meta])* $name:ident = $transport:ident, $qp:ident; $($more:tt)*) => {
        mod $name {
            const FABRIC: crate::world::Fabric = crate::world::Fabric {
                transport: Some(verbline::Transport::$transport),
                qp: verbline::QpKind::$qp,
            };
            common!([$(#[$attribute])*]);
            tests!([$(#[$attribute])*]
                wakeups::replies_credits_deadlines_and_endings_all_wake_a_sleeper
                $($more)*
            );
        }
    };
}

macro_rules! simulated {
    ($name:ident = $qp:ident; $($more:tt)*) => {
        mod $name {
            const FABRIC: crate::world::Fabric =
                crate::world::Fabric { transport: None, qp: verbline::QpKind::$qp };
            common!([]);
            tests!([]
                accounting::delivered_and_missing_add_up_to_published_under_every_policy
                limits::greedy_callers_leave_places_for_a_modest_one
                limits::subscriptions_that_match_too_many_topics_are_refused_or_ended
                model::each_call_ends_once_no_handler_runs_twice_and_all_is_given_back
                multicast::members_and_other_subscribers_account_for_a_whole_burst
                multicast::the_loss_of_the_very_last_message_is_reported_without_another
                stalls::a_stream_that_stays_paused_stalls_alone
                stalls::a_subscriber_that_is_waited_for_is_evicted_only_when_it_stops
                stalls::long_messages_on_a_slow_link_are_no_stall
                stalls::a_transfer_that_waits_for_a_budget_stalls_only_if_the_queue_does
                stalls::a_paused_subscriber_that_may_lose_messages_is_never_a_stall
                stalls::a_close_waits_for_a_long_message_that_waits_for_its_turn
                stalls::a_close_waits_for_a_slow_call_only_if_that_has_a_timeout
                $($more)*
            );
        }
    };
}

on_device!(shm_rc = Shm, Rc; multicast::members_and_other_subscribers_account_for_a_whole_burst);
on_device!(shm_ud = Shm, Ud;);
on_device!(shm_xrc = Shm, Xrc;
    ending::confirmed_messages_outlive_an_abort_that_comes_before_the_receiver_polls
);
on_device!(tcp_rc = Tcp, Rc;);
on_device!(tcp_ud = Tcp, Ud;);
on_device!(tcp_xrc = Tcp, Xrc;
    ending::confirmed_messages_outlive_an_abort_that_comes_before_the_receiver_polls
);
simulated!(sim_rc = Rc;
    ending::confirmed_messages_outlive_an_abort_that_comes_before_the_receiver_polls
);
simulated!(sim_ud = Ud;);
simulated!(sim_xrc = Xrc;
    ending::confirmed_messages_outlive_an_abort_that_comes_before_the_receiver_polls
);
on_device!(#[ignore = "needs an RDMA device"] rdma_rc = Rdma, Rc;);
on_device!(#[ignore = "needs an RDMA device"] rdma_ud = Rdma, Ud;);
on_device!(#[ignore = "needs an RDMA device with XRC"] rdma_xrc = Rdma, Xrc;);
