//! Arming clears old notifications, so what came just before it is found only by the poll after it.
//! Tests with real peers seldom hit that gap; these put mail there.

use std::cell::Cell;
use std::sync::Arc;

use super::Interrupt;
use crate::control::mail::{Inbox, Mail};
use crate::wire::packet::Token;
use crate::wire::region::GrantId;
use crate::{PollMode, Transport, Worker};

fn idle_worker() -> Worker {
    let builder = Worker::builder().transport(Transport::Shm).poll_mode(PollMode::Event);
    let mut worker = builder.build().unwrap();
    while !worker.arm(|_, _| ()) {}
    worker
}

fn harmless_mail() -> Mail {
    Mail::Revoked { token: Token::RAW, grant: GrantId { slot: 0, generation: 1 } }
}

/// Posts mail once, between a wait's last fruitless poll and its arming.
struct LateMail(Cell<Option<Arc<Inbox<Mail>>>>);

impl Interrupt for LateMail {
    fn is_pending(&self) -> bool {
        self.0.take().inspect(|inbox| inbox.post(harmless_mail()));
        false
    }

    fn doze(&self, _: impl FnOnce()) {
        panic!("it would sleep with mail that nothing will announce");
    }
}

#[test]
fn a_wait_polls_again_after_arming() {
    let mut worker = idle_worker();
    let late = LateMail(Cell::new(Some(Arc::clone(&worker.inbox))));
    assert!(worker.wait_unless(&late, None, |_, _| ()));
    assert!(late.0.take().is_none() && !worker.inbox.mailbox.has_mail());
}

#[test]
fn arm_polls_again_after_arming() {
    let mut worker = idle_worker();
    worker.inbox.post(harmless_mail());
    assert!(!worker.arm(|_, _| ()), "the program would sleep with mail waiting");
    assert!(!worker.inbox.mailbox.has_mail());
}
