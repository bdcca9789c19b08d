//! Raw datagrams and multicast, on shared memory and on a real device.

mod addresses;
mod groups;
mod party;
mod unicast;

macro_rules! on_every_device {
    ($($module:ident::$test:ident)*) => {
        mod shm {
            $(#[test]
            fn $test() {
                crate::$module::$test(verbline::Transport::Shm);
            })*
        }

        // Multicast leaves the host, so these stay off real networks.
        mod rdma_in_the_lab {
            $(#[test]
            #[ignore = "needs an RDMA device"]
            fn $test() {
                crate::$module::$test(verbline::Transport::Rdma);
            })*
        }
    };
}

on_every_device!(
    unicast::a_handler_can_reply_to_a_sender_that_it_has_never_met
    unicast::every_size_up_to_the_limit_arrives_and_one_more_is_refused
    unicast::a_burst_to_a_new_address_is_bounded_and_what_was_accepted_arrives
    unicast::datagrams_share_the_qp_of_a_ud_connection_and_outlive_it
    unicast::a_worker_that_has_not_bound_cannot_send
    unicast::sending_to_a_worker_that_is_gone_harms_nothing
    unicast::a_panicking_handler_costs_no_buffer
    groups::each_other_member_gets_one_copy_and_can_reply
    groups::nothing_comes_after_leaving_until_joining_again
    groups::only_a_multicast_address_can_be_joined
);
