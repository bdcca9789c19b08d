//! The idle connections of `--connections`, which show what a crowd costs the measured one.

use std::thread;
use std::time::{Duration, Instant};

use verbline::{Event, Worker};

use super::control::Control;
use super::link::{Link, PATIENCE, no_data};
use crate::failure::{Failure, Result};
use crate::network::NetworkArgs;

pub const MAX_WORKERS: u64 = 100;
/// More handshakes at once would only wait, with their time-outs running.
const MAX_PENDING: u64 = 64;

/// Opens `count` connections, spread over `workers`, and returns once the listener has them all.
pub fn connect(
    workers: &mut [Worker],
    count: u64,
    address: &str,
    network: &NetworkArgs,
    link: &mut Link,
) -> Result<()> {
    let (mut started, mut open) = (0, 0);
    let mut deadline = Instant::now() + PATIENCE;
    while open < count || at_listener(link)? < count {
        while started < count.min(open + MAX_PENDING) {
            let turn = started as usize % workers.len();
            workers[turn].connect_with(address, network.connect_options())?;
            started += 1;
        }
        link.poll(no_data)?;
        match newly_open(workers)? {
            0 if Instant::now() > deadline => {
                let cause = format!("none has opened for {PATIENCE:?}");
                return Err(Failure::new(format!("cannot open {count} idle connections: {cause}")));
            }
            0 => thread::sleep(Duration::from_micros(200)),
            more => {
                open += more;
                deadline = Instant::now() + PATIENCE;
            }
        }
    }
    Ok(())
}

/// A result must not claim a crowd that had left.
pub fn check(count: u64, link: &mut Link) -> Result<()> {
    match at_listener(link)? {
        open if open < count => {
            Err(Failure::new(format!("only {open} of {count} idle connections stayed open")))
        }
        _ => Ok(()),
    }
}

fn at_listener(link: &mut Link) -> Result<u64> {
    link.tell(&Control::CountConnections)?;
    match link.answer()? {
        Control::Connections(count) => Ok(count),
        other => Err(other.out_of_turn()),
    }
}

fn newly_open(workers: &mut [Worker]) -> Result<u64> {
    let mut opened = 0;
    let mut lost = None;
    for worker in workers {
        worker.poll(|_, event| match event {
            Event::Connected { .. } => opened += 1,
            Event::Closed { error, .. } => {
                lost.get_or_insert(error.map_or("the peer closed it".into(), ToString::to_string));
            }
            _ => {}
        });
    }
    lost.map_or(Ok(opened), |why| Err(Failure::new(format!("an idle connection failed: {why}"))))
}
