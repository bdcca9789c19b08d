//! A worker that waits together with signals and the standard streams, and closes in good order.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use verbline::{ConnectionId, ErrorKind, Event, PollMode, Worker};

use super::stop::{GRACE, Stop};
use crate::failure::{Failure, Result, note, warn};
use crate::network::{LISTENING, NetworkArgs};

/// The library's default limit.
pub const MAX_MESSAGE_LEN: usize = 1 << 30;
/// `Worker::wait` sees no other descriptor, so it gets only as long as it would spin.
const SPIN: Duration = Duration::from_micros(50);

/// A descriptor and what to wait for. Errors and hang-ups always count.
pub type Watch<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

pub struct Endpoint {
    pub worker: Worker,
    pub stop: Stop,
    mode: PollMode,
    peers: Peers,
}

#[derive(Default)]
struct Peers {
    open: BTreeMap<ConnectionId, SocketAddr>,
    closing: bool,
    lost_subscribers: usize,
}

impl Endpoint {
    pub fn client(network: &NetworkArgs) -> Result<Self> {
        Self::new(network, false)
    }

    /// One that `res` and `watch` can look into.
    pub fn server(network: &NetworkArgs) -> Result<Self> {
        Self::new(network, true)
    }

    fn new(network: &NetworkArgs, inspect: bool) -> Result<Self> {
        let stop = Stop::on_signals()?;
        let builder = network.builder(network.poll_mode().unwrap_or_default())?;
        let worker = builder.max_message_len(MAX_MESSAGE_LEN).inspect(inspect).build()?;
        Ok(Self { mode: worker.poll_mode(), worker, stop, peers: Peers::default() })
    }

    /// How many were evicted or failed while they were subscribed. Each has been reported.
    pub fn lost_subscribers(&self) -> usize {
        self.peers.lost_subscribers
    }

    pub fn listen(&mut self, address: &str) -> Result<()> {
        let address = self.worker.listen(address)?;
        note(format_args!("{LISTENING}{address}"));
        Ok(())
    }

    pub fn connect(&mut self, address: &str, network: &NetworkArgs) -> Result<ConnectionId> {
        self.worker.connect_with(address, network.connect_options()).map_err(|error| {
            match error.kind() {
                ErrorKind::InvalidInput => Failure::usage(error),
                _ => Failure::new(error),
            }
        })
    }

    /// Handles events until there has been one, a descriptor is ready, a signal comes or the
    /// deadline passes, and says which descriptors are ready. It may return sooner.
    pub fn wait(
        &mut self,
        [first, second]: [Watch<'_>; 2],
        deadline: Option<Instant>,
        mut on_event: impl FnMut(&mut Worker, Event<'_>),
    ) -> Result<[bool; 2]> {
        // One type for every command, so that the worker's receive path is compiled once.
        let handler: &mut dyn FnMut(&mut Worker, Event<'_>) = &mut |worker, event| {
            self.peers.follow(worker, &event);
            on_event(worker, event);
        };
        let ready = await_any([first, second], Some(Duration::ZERO))?;
        let spins = self.mode != PollMode::Event && ready == [false; 2];
        let spin = if spins { SPIN } else { Duration::ZERO };
        if self.worker.wait(Some(spin), &mut *handler)
            || ready != [false; 2]
            || self.mode == PollMode::Busy
            || !self.worker.arm(handler)
        {
            return Ok(ready);
        }
        let watches =
            [first, second, readable(self.worker.as_fd()), self.stop.alarm().and_then(readable)];
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        await_any(watches, timeout).map(|[first, second, ..]| [first, second])
    }

    /// Closes every connection, and waits until each peer has all that was sent to it, or has
    /// failed. Returns how many were left waiting when the grace after a signal ran out.
    pub fn close(&mut self, on_event: impl FnMut(&mut Worker, Event<'_>)) -> Result<usize> {
        self.close_by(None, on_event)
    }

    /// Closes as a courtesy to the peers, when the command's outcome is settled.
    pub fn leave(&mut self) {
        let _ = self.close_by(Some(Instant::now() + GRACE), |_, _| {});
    }

    fn close_by(
        &mut self,
        deadline: Option<Instant>,
        mut on_event: impl FnMut(&mut Worker, Event<'_>),
    ) -> Result<usize> {
        self.peers.closing = true;
        self.peers.open.keys().for_each(|&connection| self.worker.close(connection));
        while !self.peers.open.is_empty() {
            let deadline = self.stop.deadline().into_iter().chain(deadline).min();
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break;
            }
            self.wait([None, None], deadline, &mut on_event)?;
        }
        Ok(self.peers.open.len())
    }
}

impl Peers {
    fn follow(&mut self, worker: &mut Worker, event: &Event<'_>) {
        match *event {
            Event::Connected { connection, .. } => {
                self.open
                    .extend(worker.info(connection).map(|info| (connection, info.peer_address)));
                if self.closing {
                    worker.close(connection);
                }
            }
            Event::Closed { connection, .. } => _ = self.open.remove(&connection),
            Event::SubscriberLost { connection, error, .. } => {
                self.lost_subscribers += 1;
                let place = self.open.get(&connection).map(|address| format!(" at {address}"));
                warn(format_args!("lost the subscriber{}: {error}", place.unwrap_or_default()));
            }
            Event::Device(ref event) => warn(event),
            _ => {}
        }
    }
}

pub fn readable(descriptor: BorrowedFd<'_>) -> Watch<'_> {
    Some((descriptor, PollFlags::IN))
}

/// Says which are ready. A signal may end the wait with none, and so does having none to watch.
pub fn await_any<const N: usize>(
    watches: [Watch<'_>; N],
    timeout: Option<Duration>,
) -> Result<[bool; N]> {
    let watched = watches.iter().flatten();
    let mut polled: Vec<_> = watched.map(|(each, flags)| PollFd::new(each, *flags)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    if !polled.is_empty()
        && let Err(error) = poll(&mut polled, timeout.as_ref())
        && error != Errno::INTR
    {
        return Err(Failure::os("wait for input", error.into()));
    }
    let mut ready = polled.iter().map(|each| !each.revents().is_empty());
    Ok(watches.map(|watch| watch.is_some() && ready.next() == Some(true)))
}
