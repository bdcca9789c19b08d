//! Whether packets of every size reach a listener.
//!
//! Its refusal of a call proves that the call's packet arrived. The sizes rise, so that one loss is
//! enough to bracket the largest that passes.

use super::finding::{Check, Finding};
use super::trial::Trial;
use crate::{Error, ErrorKind, Transport};

pub(super) const SEE_THE_LOG: &str = "see the listener's log, and try again";

/// With their headers, each but the last just fits an RDMA MTU. The last fills any.
const SIZES: [usize; 6] = [192, 448, 960, 1984, 4032, 8192];

pub(super) fn check(mut trial: Trial<'_>, check: &Check) -> Finding {
    let limit = trial.info.max_message_len;
    let mut passed = None;
    for size in SIZES.map(|size| size.min(limit)) {
        match trial.call(&vec![0; size]) {
            Err(error) if !is_an_answer(&error) => {
                return explain(check, trial.info.transport, passed, size, &error);
            }
            _ => passed = Some(size),
        }
    }
    trial.close();
    let longest = SIZES[SIZES.len() - 1];
    if limit < longest {
        let seen = format!("only {limit} bytes could be tried, which is `max_message_len`");
        return check.note("not-tested", seen);
    }
    check.passed(format_args!("requests of up to {longest} bytes arrive"))
}

fn is_an_answer(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::UnknownMethod | ErrorKind::Overloaded | ErrorKind::Remote)
}

fn explain(
    check: &Check,
    transport: Transport,
    passed: Option<usize>,
    lost: usize,
    error: &Error,
) -> Finding {
    let vanished = matches!(error.kind(), ErrorKind::Transport | ErrorKind::TimedOut);
    match passed.filter(|_| vanished && transport != Transport::Shm) {
        Some(passed) => check.fault(
            "large-packets-dropped",
            format_args!("a request of {passed} bytes arrives, but one of {lost} does not"),
            "the path's MTU is below the ports': raise it on every switch and router between, \
             or lower the MTU of both interfaces",
        ),
        None => {
            let seen = format!("a request of {lost} bytes failed: {error}");
            check.fault("connection-lost", seen, SEE_THE_LOG)
        }
    }
}
