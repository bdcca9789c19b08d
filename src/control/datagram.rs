//! The control plane's part in raw datagrams: a hold on a worker's UD QP, and address handles.

use std::sync::Arc;

use verbline_transport::device::{Address, LocalPort};
use verbline_transport::queue::Ah;

use super::Control;
use super::mail::{Mail, PortIndex, Request};
use super::network::SocketId;
use super::queues::{Lease, Place};
use crate::wire::control::WorkerIndex;
use crate::{Error, ErrorKind, QpKind, Transport};

/// Sockets are numbered from one, and a UD QP belongs to none of them.
const NO_SESSION: SocketId = SocketId(0);

/// A worker's request for an address handle.
#[derive(Clone, Copy)]
pub(crate) struct Lookup {
    pub worker: WorkerIndex,
    pub port: PortIndex,
    pub local: LocalPort,
    pub remote: Address,
}

impl Control {
    /// Counts raw datagrams as one more user of the worker's UD QP, until [`Request::Release`].
    pub fn lease_for_datagrams(
        &mut self,
        worker: WorkerIndex,
        transport: Transport,
    ) -> Result<(PortIndex, Lease), Error> {
        let port = self.ports.find(transport.into()).ok_or_else(|| {
            let missing = self.ports.missing.iter().find(|(missing, _)| *missing == transport);
            let elsewhere =
                || Error::new(ErrorKind::Unavailable, "the node is set to another transport");
            missing.map_or_else(elsewhere, |(_, why)| why.clone())
        })?;
        self.check_datagrams_allowed(transport)?;
        self.retire_failed_qps();
        let local = self.ports.get(port).device()?.local_port(None).map_err(Error::device)?;
        let lease = self.lease(Place { worker, port }, QpKind::Ud, NO_SESSION, local)?;
        self.note_datagrams(&lease);
        Ok((port, lease))
    }

    fn check_datagrams_allowed(&self, transport: Transport) -> Result<(), Error> {
        let refusal = match (transport, &self.settings.key, self.settings.no_auth) {
            (Transport::Tcp, ..) => {
                let why = "TCP has no raw datagrams or multicast; use a UD connection, RDMA or shm";
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
            // Only this user's processes can reach shared memory.
            (Transport::Shm, ..) | (_, None, true) => return Ok(()),
            (_, None, false) => "anyone on the fabric could send them; opt out with no-auth",
            (_, Some(_), _) => {
                "they would bypass this node's key; use a node that has no key, with no-auth"
            }
        };
        Err(Error::new(ErrorKind::InvalidInput, refusal))
    }

    /// A worker may bind again before its report of a failed QP has had its turn.
    fn retire_failed_qps(&mut self) {
        self.requests.extend(self.inbox.mailbox.take());
        for place in 0..self.requests.len() {
            if let Request::QpFailed { qp } = self.requests[place] {
                self.on_qp_failed(qp);
            }
        }
    }

    /// Only one in each step: ARP takes a second to give up, and heartbeats must go out between.
    pub(super) fn answer_one_lookup(&mut self) {
        let Some(lookup) = self.lookups.pop_front() else { return };
        let Lookup { worker, remote, .. } = lookup;
        if self.workers[usize::from(worker.0)].stopped {
            return;
        }
        let handle = self.look_up(lookup);
        if let Err(error) = &handle {
            tracing::info!(%error, "datagrams cannot reach {}", remote.gid);
        }
        self.mail(worker, Mail::Resolved { lookup, handle: handle.ok() });
    }

    fn look_up(&mut self, lookup: Lookup) -> Result<Arc<Ah>, Error> {
        let Lookup { worker, port, local, remote } = lookup;
        self.ports.get(port).device()?.check_reach(&local, &remote).map_err(Error::device)?;
        self.address_handle(Place { worker, port }, &local, &remote)
    }
}
