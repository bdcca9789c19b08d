//! What every device must do, written once against the device interface.
//!
//! Each test's comment states the verbs behaviour that it checks. Where real devices differ, the
//! test accepts the variants that it lists and no others. Running the same tests on a kernel
//! driver is what keeps the software device honest.
//!
//! Soft-RoCE has no XRC, so the tests that need it, and only those, have `xrc` in their names.

mod end;
pub mod failure;
pub mod multicast;
pub mod rc;
pub mod rig;
pub mod rnr;
pub mod srq;
pub mod states;
mod transfer;
pub mod ud;
pub mod wakeup;
pub mod xrc;

pub use transfer::{rc_transfer, xrc_transfer};

/// Instantiates the listed groups of tests as module `$name`, once with the two ends on two
/// opened devices and once with them on two CQs of one.
macro_rules! back_end {
    ($name:ident, $fabric:expr, $attributes:tt, [$($group:ident),*]) => {
        mod $name {
            mod two_devices {
                $(group!($group, ($fabric, TwoDevices, $attributes));)*
            }
            mod one_device {
                $(group!($group, ($fabric, OneDevice, $attributes));)*
            }
        }
    };
}

macro_rules! tests {
    ($group:ident, $setup:tt: $($test:ident)*) => {
        mod $group {
            $(one_test!($group, $test, $setup);)*
        }
    };
}

macro_rules! one_test {
    ($group:ident, $test:ident, ($fabric:expr, $layout:ident, [$(#[$attribute:meta])*])) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            use crate::suite::rig::{Layout, Rig};
            crate::suite::$group::$test(&mut Rig::new($fabric, Layout::$layout));
        }
    };
}

// A test that is missing from these lists is reported as dead code.
macro_rules! group {
    (states, $setup:tt) => {
        tests! { states, $setup:
            a_change_that_lacks_an_attribute_is_refused
            a_change_with_a_surplus_attribute_is_refused
            a_datagram_qp_has_masks_of_its_own
            illegal_transitions_are_refused
            a_send_before_rts_is_refused
            a_receive_posted_in_init_is_filled_in_rtr
            reset_discards_requests_and_the_qp_works_again
            a_failed_qp_works_again_after_reset
            queues_beyond_the_stated_limits_are_refused
        }
    };
    (rc, $setup:tt) => {
        tests! { rc, $setup:
            messages_arrive_whole_and_in_order
            traffic_flows_both_ways_for_many_queue_lengths
            qps_of_one_cq_can_talk_to_each_other
            an_empty_send_consumes_a_receive
            inline_data_is_copied_during_the_post
            only_signalled_sends_complete
            one_completion_frees_every_earlier_slot
            a_list_stops_at_its_first_bad_request
            a_full_send_queue_refuses_the_next_request
            a_full_receive_queue_refuses_the_next_buffer
        }
    };
    (failure, $setup:tt) => {
        tests! { failure, $setup:
            err_flushes_unsignalled_sends_in_order
            err_does_not_flush_what_was_acknowledged
            err_flushes_private_receives_in_order
            a_marker_posted_after_err_returns_last
            a_receive_posted_after_err_is_flushed
            destroying_a_qp_flushes_nothing
            a_send_is_retried_until_the_receiver_reaches_rtr
            a_receiver_that_never_reaches_rtr_exhausts_the_retries
            a_destroyed_peer_is_noticed_only_by_sending
            a_peer_in_err_exhausts_the_retries
            a_sender_ahead_of_the_expected_psn_delivers_nothing
            an_oversized_message_fails_both_qps
            a_failed_qp_does_not_disturb_its_neighbours
            cq_overrun_is_never_silent
        }
    };
    (rnr, $setup:tt) => {
        tests! { rnr, $setup:
            finite_retries_fail_only_the_sender
            infinite_retries_deliver_as_buffers_come
            a_waiting_qp_does_not_hold_up_its_neighbour
        }
    };
    (srq, $setup:tt) => {
        tests! { srq, $setup:
            qps_share_the_buffers_and_completions_name_the_qp
            a_full_srq_refuses_the_next_buffer
            an_empty_srq_makes_the_sender_wait
            a_failed_qp_leaves_the_buffers_to_the_others
            err_raises_last_wqe_reached_with_the_context
            a_qp_that_fails_by_itself_raises_last_wqe_reached
            the_limit_fires_once_when_it_is_crossed
        }
    };
    (ud, $setup:tt) => {
        tests! { ud, $setup:
            the_payload_starts_at_byte_40
            the_receiver_learns_who_sent_it
            one_qp_reaches_many_with_or_without_an_srq
            a_wrong_qkey_or_qp_number_drops_the_datagram_silently
            a_datagram_that_finds_no_receive_is_dropped
            a_datagram_beyond_the_mtu_is_not_delivered
            a_buffer_without_room_for_the_grh_gets_nothing
            err_flushes_receives_and_the_marker
        }
    };
    (multicast, $setup:tt) => {
        tests! { multicast, $setup:
            each_member_gets_one_copy_addressed_to_the_group
            copies_stop_when_the_last_membership_is_dropped
            groups_are_kept_apart
            a_connected_qp_or_a_unicast_address_is_refused
        }
    };
    (wakeup, $setup:tt) => {
        tests! { wakeup, $setup:
            a_receive_wakes_the_receiver_each_time_it_arms
            an_acknowledgement_wakes_the_sender
            a_failed_send_wakes_the_sender
            a_flush_wakes_the_owner
            an_idle_cq_lets_its_owner_sleep
            an_async_event_makes_the_device_readable
        }
    };
    (rc_transfer, $setup:tt) => {
        group!(@transfer rc_transfer, $setup);
    };
    (xrc_transfer, $setup:tt) => {
        group!(@transfer xrc_transfer, $setup);
    };
    (@transfer $group:ident, $setup:tt) => {
        tests! { $group, $setup:
            the_right_bytes_cross_and_the_owner_hears_nothing
            an_empty_transfer_needs_no_key
            more_reads_than_may_be_in_flight_complete_in_order
            a_send_arrives_after_the_writes_before_it
            a_bad_key_range_or_right_fails_both_qps
            a_qp_without_remote_access_refuses
            memory_that_is_registered_again_has_a_new_key
            nothing_changes_once_deregistration_returns
            err_flushes_a_read_and_leaves_its_sink_alone
        }
    };
    (xrc, $setup:tt) => {
        tests! { xrc, $setup:
            each_type_has_masks_of_its_own
            a_send_reaches_the_srq_that_it_names
            an_event_of_an_srq_carries_its_context
            receives_complete_in_order_on_the_cq_of_their_srq
            several_connections_feed_one_srq
            a_vanished_srq_fails_both_qps
            an_srq_that_was_never_reached_fails_both_qps_too
            an_empty_srq_holds_back_later_completions
            an_empty_srq_exhausts_finite_retries
            a_destroyed_receive_qp_exhausts_the_retries
            err_flushes_the_sends_to_every_srq_in_order
            a_completed_send_arrives_whatever_becomes_of_its_sender
            a_long_backlog_for_an_unpolled_cq_holds_up_no_other
        }
    };
}
