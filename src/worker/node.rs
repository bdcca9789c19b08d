//! What a node's workers have in common, and putting a node together.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use verbline_transport::Signal;
use verbline_transport::block::Blocks;
use verbline_transport::device::{Device, DeviceError};
use verbline_transport::queue::{Budget, Queue};

use super::Worker;
use super::port::Port as WorkerPort;
pub(crate) use super::publish::MAX_TOPICS;
use crate::control::mail::Inbox;
use crate::control::ports::{Port, Ports, open_queue};
use crate::control::thread::ControlThread;
use crate::control::{Commons, Control};
use crate::environment::Environment;
use crate::settings::{Settings, checked_address};
use crate::wire::control::WorkerIndex;
use crate::{ConnectionId, Error, ErrorKind, NodeId, Transport};

pub(super) struct Node {
    /// First, so that it has stopped before the control plane goes. `None` in a simulation.
    pub thread: Option<ControlThread>,
    /// Workers lock it only to listen and to leave.
    pub control: Arc<Mutex<Control>>,
    pub commons: Commons,
    pub id: NodeId,
    /// To tell the process that made it from a forked child.
    pub process: u32,
}

/// A node whose devices are open, but whose control plane has not started.
pub(crate) struct Parts {
    commons: Commons,
    ports: Ports,
    /// For each worker, its side of each port.
    queues: Vec<Vec<WorkerPort>>,
}

impl Parts {
    pub fn open(
        settings: Settings,
        workers: usize,
        environment: Arc<dyn Environment>,
        open_device: impl Fn(Transport, &Settings) -> Result<Arc<dyn Device>, DeviceError>
        + Send
        + 'static,
    ) -> Result<Self, Error> {
        let settings = Arc::new(settings.validated(workers)?);
        let mut ports =
            Ports { open: Vec::new(), missing: Vec::new(), opener: Box::new(open_device) };
        let blocks = Blocks::default();
        let mut queues: Vec<Vec<_>> = (0..workers).map(|_| Vec::new()).collect();
        let wanted =
            |transport: &Transport| settings.transport.is_none_or(|only| only == *transport);
        for transport in Transport::ALL.into_iter().filter(wanted) {
            let mut needed = settings.transport.is_some()
                || (transport == Transport::Rdma && settings.names_rdma_hardware());
            // A transport is left out for good, so a passing shortage must not decide it.
            let mut failed = |error: DeviceError, explain: fn(DeviceError) -> Error| {
                needed |= error.lacks_descriptors();
                explain(error)
            };
            let device = (ports.opener)(transport, &settings)
                .map_err(|error| failed(error, Error::unopened));
            let opened = device.and_then(|device| {
                let queues = open_queues(&*device, workers, &blocks);
                Ok((queues.map_err(|error| failed(error, Error::device))?, device))
            });
            match opened {
                Ok(((opened, budget), device)) => {
                    for (ports, queue) in queues.iter_mut().zip(opened) {
                        ports.push(WorkerPort::new(queue, device.info().name.clone()));
                    }
                    ports.open.push(Port::new(transport, device, budget));
                }
                Err(error) if needed => return Err(error),
                Err(error) => ports.missing.push((transport, error)),
            }
        }
        if ports.open.is_empty() {
            let reasons = ports.missing.iter().map(|(name, why)| format!(" ({name}: {why})"));
            let message = format!("no transport is available{}", reasons.collect::<String>());
            let ran_out = ports.missing.iter().any(|(_, why)| why.kind() == ErrorKind::Exhausted);
            let kind = if ran_out { ErrorKind::Exhausted } else { ErrorKind::Unavailable };
            return Err(Error::new(kind, message));
        }
        let (serials, journal, missed_publications) = Default::default();
        let commons = Commons {
            settings,
            environment,
            serials,
            journal,
            missed_publications,
            requests: Inbox::new()?,
        };
        Ok(Self { commons, ports, queues })
    }

    pub fn into_workers(
        self,
        start: impl FnOnce(
            &Commons,
            Ports,
        ) -> Result<(Arc<Mutex<Control>>, Option<ControlThread>), Error>,
    ) -> Result<Vec<Worker>, Error> {
        let Self { commons, ports, queues } = self;
        let (control, thread) = start(&commons, ports)?;
        let id = control.lock().node();
        let node = Arc::new(Node { thread, control, commons, id, process: std::process::id() });
        let worker = |(index, ports)| Worker::new(Arc::clone(&node), WorkerIndex(index), ports);
        (0..).zip(queues).map(worker).collect()
    }
}

/// Lets any thread change where all of a node's workers listen.
pub(crate) struct Listening {
    node: Weak<Node>,
    workers: usize,
}

impl Listening {
    pub fn start(&self, address: &str) -> Result<SocketAddr, Error> {
        let node = self.node.upgrade().ok_or_else(Error::shut_down)?;
        let bound = node.listen(WorkerIndex(0), address)?;
        let mut control = node.control.lock();
        self.indices().try_for_each(|worker| control.listen(worker, bound).map(drop))?;
        Ok(bound)
    }

    pub fn stop(&self) {
        if let Some(node) = self.node.upgrade() {
            self.indices().for_each(|worker| node.control.lock().stop_listening(worker));
        }
    }

    fn indices(&self) -> impl Iterator<Item = WorkerIndex> {
        (0..).take(self.workers).map(WorkerIndex)
    }
}

impl Node {
    pub fn listen(
        &self,
        worker: WorkerIndex,
        address: impl std::fmt::Display,
    ) -> Result<SocketAddr, Error> {
        let address = checked_address(address)?;
        let unknown = |why: &dyn std::fmt::Display| {
            let message = format!("cannot listen on {address}: {why}; check the host name");
            Error::new(ErrorKind::InvalidInput, message)
        };
        let mut outcome = Err(unknown(&"it has no address"));
        for candidate in address.to_socket_addrs().map_err(|error| unknown(&error))? {
            outcome = outcome.or_else(|_| self.control.lock().listen(worker, candidate));
        }
        outcome
    }
}

/// What it takes to run a worker for other threads.
impl Worker {
    pub(crate) fn listening(&self, workers: usize) -> Listening {
        Listening { node: Arc::downgrade(&self.node), workers }
    }

    pub(crate) fn commons(&self) -> &Commons {
        &self.node.commons
    }

    /// Raising it ends the worker's sleep.
    pub(crate) fn signal(&self) -> Arc<Signal> {
        Arc::clone(&self.inbox.signal)
    }

    /// Ends a connection whose last message had to be dropped, so that none after it is delivered.
    pub(crate) fn drop_with_messages(&mut self, connection: ConnectionId) {
        let message = "too many one-way messages wait for the receiving program";
        self.connections.get_mut(connection.0).into_iter().for_each(|each| each.deaf = true);
        self.fail(connection.0, Error::new(ErrorKind::Overloaded, message));
    }

    /// Hands every request to the program, which [refuses](Self::refuse) those that it lacks,
    /// and [releases](Self::release) each stream once its handler can no longer fail it.
    pub(crate) fn serve_any(&mut self) {
        self.recovery.unattended = true;
        self.ledger.holds_streams = true;
        self.ledger.takes_any_method = true;
    }
}

fn open_queues(
    device: &dyn Device,
    workers: usize,
    blocks: &Blocks,
) -> Result<(Vec<Queue>, Arc<Budget>), DeviceError> {
    let budget = Budget::fit_sharing(device.info(), workers, blocks.clone())?;
    let open = |index| open_queue(device, &budget, WorkerIndex(index as u16));
    Ok(((0..workers).map(open).collect::<Result<_, _>>()?, budget))
}
