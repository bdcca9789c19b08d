//! One connection on a worker of its own, driven a step at a time.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::settings::Settings;
use crate::{Builder, CallOptions, ConnectOptions, ConnectionId, ConnectionInfo, Error, ErrorKind};
use crate::{Event, PollMode, Transport, Worker};

/// No program serves it, so a listener refuses it without running a handler.
pub(super) const METHOD: &str = "verbline.doctor.probe";

/// A set-up has a timeout for its session, its queues and its first packet, and then a teardown.
const TIMEOUTS_IN_A_SET_UP: u32 = 3;
const TEARDOWN: Duration = Duration::from_secs(6);

/// Starts a worker that uses `transport` or fails.
pub(super) fn worker(settings: &Settings, transport: Transport) -> Result<Worker, Error> {
    let mut settings = settings.clone();
    if transport != Transport::Rdma {
        settings.verbs = Default::default();
    }
    settings.transport = Some(transport);
    settings.poll_mode = PollMode::Event;
    // So that the packet which opens a long call, and draws the refusal, is a full one.
    settings.packing = true;
    Builder { settings, threads: () }.build()
}

pub(super) struct Trial<'a> {
    worker: &'a mut Worker,
    connection: ConnectionId,
    timeout: Duration,
    pub info: ConnectionInfo,
}

/// A connection that did not come up.
pub(super) struct Unconnected {
    pub error: Error,
    /// If both sides had joined their queues, so that only the first packet was missing.
    pub agreed: Option<Box<ConnectionInfo>>,
}

impl<'a> Trial<'a> {
    pub fn connect(
        worker: &'a mut Worker,
        address: SocketAddr,
        options: &ConnectOptions,
        timeout: Duration,
    ) -> Result<Self, Unconnected> {
        let connection = worker
            .connect_with(address, options.clone())
            .map_err(|error| Unconnected { error, agreed: None })?;
        let patience = timeout * TIMEOUTS_IN_A_SET_UP + TEARDOWN;
        let (deadline, mut agreed) = (Instant::now() + patience, None);
        loop {
            let mut outcome = None;
            let in_time = wait(worker, deadline, |event| match event {
                Event::Connected { connection: it } if it == connection => outcome = Some(Ok(())),
                Event::Closed { connection: it, error, .. } if it == connection => {
                    outcome = Some(Err(error.cloned().unwrap_or_else(closed)));
                }
                _ => {}
            });
            agreed = agreed.or_else(|| worker.info(connection).cloned().map(Box::new));
            match (outcome, agreed) {
                (Some(Ok(())), Some(info)) => {
                    return Ok(Self { worker, connection, timeout, info: *info });
                }
                (Some(Err(error)), agreed) => return Err(Unconnected { error, agreed }),
                (_, agreed) if !in_time => {
                    return Err(Unconnected { error: Error::timed_out(patience), agreed });
                }
                (_, so_far) => agreed = so_far,
            }
        }
    }

    /// Calls [`METHOD`], which the worker itself answers with the request if it serves it.
    pub fn call(&mut self, request: &[u8]) -> Result<Vec<u8>, Error> {
        let options = CallOptions::new().timeout(self.timeout);
        self.worker.call_with(self.connection, METHOD, request, &options)?;
        let (deadline, mut reply) = (Instant::now() + self.timeout + TEARDOWN, None);
        while reply.is_none()
            && wait(self.worker, deadline, |event| {
                if let Event::Reply { result, .. } = event {
                    reply = Some(result.map(<[u8]>::to_vec).map_err(Error::clone));
                }
            })
        {}
        reply.unwrap_or_else(|| Err(Error::timed_out(self.timeout)))
    }

    /// Closes cleanly, so that the listener has no error to report.
    pub fn close(self) {
        self.worker.close(self.connection);
        let deadline = Instant::now() + self.timeout;
        while self.worker.info(self.connection).is_some() && wait(self.worker, deadline, |_| ()) {}
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the peer closed the connection")
}

/// Waits for one turn of the worker. Returns false once the deadline has passed.
fn wait(worker: &mut Worker, deadline: Instant, mut handler: impl FnMut(Event<'_>)) -> bool {
    let left = deadline.saturating_duration_since(Instant::now());
    !left.is_zero()
        && worker.wait(Some(left), |worker, event| match event {
            // If it cannot be answered, the caller hears why.
            Event::Request { call, payload, .. } => _ = worker.reply(call, payload),
            event => handler(event),
        })
}
