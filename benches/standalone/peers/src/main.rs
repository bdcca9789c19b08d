//! Ping-pong between two pinned threads, timed as `verbline bench latency` times it.
//!
//! `peers cache-line|eventfd|iceoryx2 [--rate PER_SEC] ROUND_TRIPS CORE CORE` prints half the
//! median round trip.

mod floor;
#[cfg(feature = "iceoryx2")]
mod iceoryx;

use std::error::Error;
use std::num::NonZeroU32;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use core_affinity::CoreId;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// One side of an exchange of numbered messages.
trait End {
    fn send(&mut self, number: u64) -> Result<()>;

    /// Waits for that message, and reads it.
    fn receive(&mut self, number: u64) -> Result<()>;
}

#[derive(Clone, Copy)]
struct Plan {
    round_trips: u64,
    cores: [usize; 2],
    /// From one message's start to the next. Without it, each follows the last reply at once.
    interval: Option<Duration>,
}

fn main() -> Result<()> {
    let usage = "usage: peers cache-line|eventfd|iceoryx2 [--rate PER_SEC] ROUND_TRIPS CORE CORE";
    let mut arguments: Vec<_> = std::env::args().skip(1).collect();
    let mut interval = None;
    if let [_, flag, rate, ..] = &arguments[..]
        && flag == "--rate"
    {
        interval = Some(Duration::from_secs(1) / rate.parse::<NonZeroU32>()?.get());
        arguments.drain(1..3);
    }
    let [kind, round_trips, first, second] = &arguments[..] else { return Err(usage.into()) };
    let cores = [first.parse()?, second.parse()?];
    let plan = Plan { round_trips: round_trips.parse()?, cores, interval };
    let nanos = match kind.as_str() {
        "cache-line" => floor::cache_line(plan),
        "eventfd" => floor::eventfd(plan),
        #[cfg(feature = "iceoryx2")]
        "iceoryx2" => iceoryx::publish_subscribe(plan),
        _ => Err(usage.into()),
    }?;
    println!(r#"{{"p50_ns":{nanos}}}"#);
    Ok(())
}

impl Plan {
    /// Each thread opens its own end, 0 or 1. A fifth as many round trips again come first, untimed.
    fn one_way_nanos<E: End>(self, open: impl Fn(usize) -> Result<E> + Sync) -> Result<f64> {
        let total = self.round_trips + self.round_trips / 5;
        let together = Barrier::new(2);
        let start = |side: usize| -> Result<E> {
            if !core_affinity::set_for_current(CoreId { id: self.cores[side] }) {
                return Err(format!("cannot run on core {}", self.cores[side]).into());
            }
            open(side).inspect(|_| _ = together.wait())
        };
        let mut trips = thread::scope(|scope| {
            scope.spawn(|| or_exit(start(1).and_then(|end| echo(end, total, &together))));
            or_exit(start(0).and_then(|end| match self.interval {
                None => time(end, total, &together),
                Some(interval) => time_on_schedule(end, total, interval, &together),
            }))
        });
        let timed = &mut trips[(total - self.round_trips) as usize..];
        timed.sort_unstable();
        Ok(*timed.get(timed.len() / 2).ok_or("no round trip was asked for")? as f64 / 2.0)
    }
}

/// The other thread would wait for ever for one that has failed.
fn or_exit<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        eprintln!("peers: {error}");
        std::process::exit(1)
    })
}

fn echo(mut end: impl End, count: u64, finished: &Barrier) -> Result<()> {
    (1..=count).try_for_each(|number| end.receive(number).and_then(|()| end.send(number)))?;
    finished.wait();
    Ok(())
}

/// The clock is read just after each send, while the message travels.
fn time(mut end: impl End, count: u64, finished: &Barrier) -> Result<Vec<u64>> {
    let clock = quanta::Clock::new();
    let mut readings = vec![u64::MAX; count as usize];
    for (number, reading) in (1..).zip(&mut readings) {
        end.send(number)?;
        *reading = clock.raw();
        end.receive(number)?;
    }
    let last = clock.raw();
    finished.wait();
    readings.push(last);
    Ok(readings.windows(2).map(|pair| clock.delta_as_nanos(pair[0], pair[1])).collect())
}

/// Spins until each message is due, and counts its round trip from then.
fn time_on_schedule(
    mut end: impl End,
    count: u64,
    interval: Duration,
    finished: &Barrier,
) -> Result<Vec<u64>> {
    let (mut trips, mut due) = (Vec::with_capacity(count as usize), Instant::now());
    for number in 1..=count {
        due += interval;
        while Instant::now() < due {}
        end.send(number)?;
        end.receive(number)?;
        trips.push(due.elapsed().as_nanos().try_into()?);
    }
    finished.wait();
    Ok(trips)
}
