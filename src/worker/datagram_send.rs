//! Sending raw datagrams.
//!
//! A datagram leaves at once if its destination has an address handle. Making one can block, so
//! the first few to a new port wait here while the control plane does that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::{Address, QpNumber};
use verbline_transport::queue::{Ah, Destination, QpId, Queue, SendTag};

use super::Worker;
use super::datagram_routes::Routes;
use super::spares::StoredPacket;
use crate::control::datagram::Lookup;
use crate::control::mail::Request;
use crate::datagram_address::Target;
use crate::wire::packet::{Flow, PacketHeader, Token};
use crate::{DatagramAddress, SendToError};

const MOST_WAITING: usize = 256;
/// So that one silent port leaves room for the others.
const MOST_WAITING_FOR_ONE_PORT: usize = 64;
/// Longer than a failed lookup takes, so that one silent port cannot occupy the control thread.
const RETRY_UNREACHABLE_AFTER: Duration = Duration::from_secs(5);

enum Route {
    Known(Arc<Ah>),
    Unreachable { until: Instant },
}

struct Waiting {
    remote: Address,
    qp: QpNumber,
    /// Once this is set, it waits only for room on the queue.
    handle: Option<Arc<Ah>>,
    payload: StoredPacket,
}

pub(super) struct Outbox {
    routes: Routes<Route>,
    waiting: VecDeque<Waiting>,
}

impl Outbox {
    pub fn new() -> Self {
        Self { routes: Routes::new(), waiting: VecDeque::with_capacity(MOST_WAITING) }
    }
}

impl Worker {
    /// Sends a copy of `payload` as one datagram, which may be lost, repeated or overtaken. It
    /// never blocks.
    ///
    /// It leaves at once, unless the way to `to` has yet to be found: then it leaves during a
    /// later poll, or is dropped if there is no way.
    ///
    /// # Errors
    ///
    /// [`SendToError`] says why it was not accepted.
    pub fn send_to(&mut self, to: DatagramAddress, payload: &[u8]) -> Result<(), SendToError> {
        let binding = self.datagrams.on_mut(to.transport()).ok_or(SendToError::NotBound)?;
        if payload.len() > binding.max_len() {
            return Err(SendToError::TooLarge { len: payload.len(), limit: binding.max_len() });
        }
        let (handle, qp) = match to.target {
            Target::Group(_) => {
                (&binding.group(to).ok_or(SendToError::NotJoined)?.handle, QpNumber::MULTICAST)
            }
            Target::Qp(remote, qp) => match binding.outbox.routes.get(&remote) {
                Some(Route::Known(handle)) => (handle, qp),
                Some(Route::Unreachable { until }) if self.outlets.environment.now() < *until => {
                    return Err(SendToError::Unreachable);
                }
                _ => return self.await_route(to, remote, qp, payload),
            },
        };
        let destination = Destination::Datagram(Arc::clone(handle), qp);
        let queue = &mut self.outlets.ports[binding.port.0].queue;
        let sent = transmit(queue, binding.qp, &destination, Flow::default(), &[payload]);
        queue.post_sends();
        if sent { Ok(()) } else { Err(SendToError::Full) }
    }

    #[cold]
    fn await_route(
        &mut self,
        to: DatagramAddress,
        remote: Address,
        qp: QpNumber,
        payload: &[u8],
    ) -> Result<(), SendToError> {
        let binding = self.datagrams.on_mut(to.transport()).ok_or(SendToError::NotBound)?;
        let waiting = &mut binding.outbox.waiting;
        let ahead = waiting.iter().filter(|each| each.awaits(remote)).count();
        if waiting.len() == MOST_WAITING || ahead == MOST_WAITING_FOR_ONE_PORT {
            return Err(SendToError::Full);
        }
        let payload = self.outlets.spares.store(payload, 0);
        waiting.push_back(Waiting { remote, qp, handle: None, payload });
        if ahead == 0 {
            let (worker, port, local) = (self.index, binding.port, binding.lease.local);
            self.request(Request::Resolve(Lookup { worker, port, local, remote }));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn on_resolved(&mut self, lookup: Lookup, handle: Option<Arc<Ah>>) {
        let Lookup { port, local, remote, .. } = lookup;
        // The binding that asked may have given way to one with another address.
        let asker = self.datagrams.iter_mut().find(|it| (it.port, it.lease.local) == (port, local));
        let Some(binding) = asker else {
            return self.request(Request::Dispose(Box::new(handle)));
        };
        let Outbox { routes, waiting } = &mut binding.outbox;
        let route = match handle {
            Some(handle) => {
                for datagram in waiting.iter_mut().filter(|each| each.awaits(remote)) {
                    datagram.handle = Some(Arc::clone(&handle));
                }
                Route::Known(handle)
            }
            None => {
                waiting.retain(|each| !each.awaits(remote));
                let until = self.outlets.environment.now() + RETRY_UNREACHABLE_AFTER;
                Route::Unreachable { until }
            }
        };
        if let Some(Route::Known(evicted)) = routes.insert(remote, route) {
            self.request(Request::Dispose(Box::new(evicted)));
        }
        self.send_waiting_datagrams();
    }

    /// Sends those that have their address handle. Any that find no room take a turn among the
    /// blocked connections, under the token that no connection has.
    #[cold]
    pub(super) fn send_waiting_datagrams(&mut self) {
        let mut starved = !self.send_waiting_publications();
        for binding in self.datagrams.iter_mut() {
            let queue = &mut self.outlets.ports[binding.port.0].queue;
            let waiting = &mut binding.outbox.waiting;
            for _ in 0..waiting.len() {
                let Some(datagram) = waiting.pop_front() else { break };
                if let Some(handle) = &datagram.handle {
                    let destination = Destination::Datagram(Arc::clone(handle), datagram.qp);
                    let payload = [&datagram.payload.bytes[..]];
                    if transmit(queue, binding.qp, &destination, Flow::default(), &payload) {
                        self.outlets.spares.recycle(datagram.payload);
                        continue;
                    }
                    starved = true;
                }
                waiting.push_back(datagram);
            }
            queue.post_sends();
        }
        if starved {
            self.await_room_for_datagrams();
        }
    }

    pub(super) fn await_room_for_datagrams(&mut self) {
        if !self.agenda.blocked.contains(&Token::RAW) {
            self.agenda.blocked.push_back(Token::RAW);
        }
    }
}

impl Waiting {
    fn awaits(&self, remote: Address) -> bool {
        self.handle.is_none() && self.remote == remote
    }
}

/// Returns false if the queue has no room.
pub(super) fn transmit(
    queue: &mut Queue,
    qp: QpId,
    destination: &Destination,
    flow: Flow,
    parts: &[&[u8]],
) -> bool {
    let Some(mut buffer) = queue.reserve(qp) else { return false };
    let (header, mut len) = (PacketHeader { token: Token::RAW, flow }.encode(), 0);
    for part in [&header[..]].iter().chain(parts) {
        buffer.bytes_mut()[len..len + part.len()].copy_from_slice(part);
        len += part.len();
    }
    queue.send(buffer, len, destination, SendTag(Token::RAW.bits()));
    true
}
