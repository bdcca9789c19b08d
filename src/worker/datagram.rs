//! Raw datagrams on the UD QP that a worker's UD connections share: binding, groups and arrival.
//!
//! A raw datagram is a packet header with the token that no connection has, then the payload. So
//! it is met only where a packet has turned out to belong to no connection.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use verbline_transport::device::QpNumber;
use verbline_transport::queue::{QpId, Received};

use super::datagram_groups::{Group, Rejoining};
use super::datagram_send::Outbox;
use super::{Event, Handler, Worker};
use crate::control::Lease;
use crate::control::mail::{PortIndex, Request, Serial};
use crate::wire::packet::{PACKET_HEADER_LEN, PacketHeader, Token};
use crate::{DatagramAddress, Error, ErrorKind, Transport};

#[derive(Default)]
pub(super) struct Datagrams {
    /// At most one for each transport.
    bindings: Vec<Binding>,
    /// Bindings whose QP is draining, until the program has been told.
    lost: VecDeque<(DatagramAddress, Error)>,
    pub rejoining: Rejoining,
}

pub(super) struct Binding {
    address: DatagramAddress,
    pub port: PortIndex,
    pub qp: QpId,
    qp_number: QpNumber,
    pub groups: Vec<Group>,
    pub outbox: Outbox,
    pub lease: Lease,
}

impl Datagrams {
    pub fn on(&self, transport: Transport) -> Option<&Binding> {
        self.bindings.iter().find(|each| each.address.transport() == transport)
    }

    pub fn on_mut(&mut self, transport: Transport) -> Option<&mut Binding> {
        self.iter_mut().find(|each| each.address.transport() == transport)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Binding> {
        self.bindings.iter_mut()
    }
}

impl Binding {
    pub fn max_len(&self) -> usize {
        self.lease.local.mtu.bytes() - PACKET_HEADER_LEN
    }

    pub fn group(&self, address: DatagramAddress) -> Option<&Group> {
        self.groups.iter().find(|group| group.address == address)
    }

    /// The event for a packet that is a raw datagram meant for this binding, and whether it is
    /// marked as a publication.
    fn admit<'a>(&self, received: &'a Received) -> Option<(Event<'a>, bool)> {
        let datagram = received.datagram().filter(|_| received.qp() == self.qp_number)?;
        let (header, payload) = PacketHeader::decode(datagram.payload())?;
        let local = &self.lease.local.address;
        // A RoCE QP gets what is sent to any GID of its port, and to a group it has just left.
        let group = match datagram.destination().filter(|&gid| gid != local.gid) {
            None => None,
            gid => Some(self.groups.iter().find(|each| each.gid == gid)?.address),
        };
        let from = DatagramAddress::of_source(self.address.transport(), local, datagram.source())?;
        let event = Event::Datagram { from, group, payload };
        (header.token == Token::RAW).then_some((event, header.flow.control))
    }
}

impl Worker {
    /// Turns on raw datagrams over `transport`, and returns the address that others
    /// [send to](Self::send_to). They arrive as [`Event::Datagram`].
    ///
    /// The address holds until the worker is dropped or reports [`Event::Unbound`], and calling
    /// this again returns the same one. The first call may take milliseconds, to create a QP.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](ErrorKind::Unavailable) on TCP, or if the node does not have that transport.
    /// Datagrams are not authenticated, so on RDMA it is [`InvalidInput`](ErrorKind::InvalidInput)
    /// unless the node has [opted out](crate::Builder::no_auth) and has no key.
    pub fn bind_datagrams(&mut self, transport: Transport) -> Result<DatagramAddress, Error> {
        self.binding(transport).map(|binding| binding.address)
    }

    /// The longest payload that [`send_to`](Self::send_to) takes on `transport`: the port's MTU
    /// less 8 bytes. `None` unless datagrams are bound there.
    pub fn max_datagram_len(&self, transport: Transport) -> Option<usize> {
        self.datagrams.on(transport).map(Binding::max_len)
    }

    /// Joins a multicast group, [binding datagrams](Self::bind_datagrams) if they are not, and
    /// returns its address. What a member sends there goes to every other member. Joining twice
    /// is the same as joining once.
    ///
    /// It blocks the calling thread, and no other, until the fabric answers: on InfiniBand for up
    /// to 5 s.
    ///
    /// # Errors
    ///
    /// As for [`bind_datagrams`](Self::bind_datagrams), [`InvalidInput`](ErrorKind::InvalidInput)
    /// if `group` is not a multicast address, or why the device refused.
    pub fn join(&mut self, transport: Transport, group: IpAddr) -> Result<DatagramAddress, Error> {
        if !group.to_canonical().is_multicast() {
            let message = format!(
                "cannot join {group}: it is not a multicast address; use one such as 239.1.1.1"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let address = DatagramAddress::of_group(transport, group);
        let binding = self.binding(transport)?;
        if binding.group(address).is_some() {
            return Ok(address);
        }
        let port = binding.port;
        let supplier = Arc::clone(self.outlets.ports[port.0].queue.supplier());
        let binding = self.binding(transport)?;
        binding.groups.push(Group::join(address, group, &binding.lease, &supplier)?);
        Ok(address)
    }

    /// Leaves a group that [`join`](Self::join) returned. Nothing more is delivered from it, not
    /// even what has already arrived. Any other address is ignored.
    pub fn leave(&mut self, group: DatagramAddress) {
        if let Some(binding) = self.datagrams.on_mut(group.transport()) {
            binding.groups.retain(|each| each.address != group);
        }
    }

    /// Finds or makes the binding on a transport.
    fn binding(&mut self, transport: Transport) -> Result<&mut Binding, Error> {
        let bound = self.datagrams.iter_mut().position(|it| it.address.transport() == transport);
        if let Some(place) = bound {
            return Ok(&mut self.datagrams.bindings[place]);
        }
        let binding = self
            .bind(transport)
            .map_err(|why| why.prefixed(format_args!("cannot bind datagrams on {transport}")))?;
        Ok(self.datagrams.bindings.push_mut(binding))
    }

    fn bind(&mut self, transport: Transport) -> Result<Binding, Error> {
        let (port, lease) = self.node.control.lock().lease_for_datagrams(self.index, transport)?;
        let held = self.outlets.ports[port.0]
            .make_room_for_datagrams(&lease.srq)
            .and_then(|()| self.hold_qp(port, lease.qp_serial, &lease.qp, None));
        let qp = match held {
            Ok(qp) => qp,
            Err(error) => {
                self.request(Request::Release(lease));
                return Err(error);
            }
        };
        let qp_number = lease.qp.number();
        let address = DatagramAddress::of_qp(transport, lease.local.address, qp_number);
        let (groups, outbox) = (Vec::new(), Outbox::new());
        Ok(Binding { address, port, qp, qp_number, groups, outbox, lease })
    }

    /// Takes a packet that belongs to no connection.
    #[inline(never)]
    pub(super) fn on_unconnected(
        &mut self,
        port: PortIndex,
        received: Received,
        handler: &mut impl Handler,
    ) {
        let binding = self.datagrams.bindings.iter().find(|each| each.port == port);
        let mut outcome = Ok(());
        match binding.and_then(|binding| Some((binding.address, binding.admit(&received)?))) {
            // Devices differ in whether a member hears itself.
            Some((own, (Event::Datagram { from, group: Some(_), .. }, _))) if from == own => {}
            Some((_, (Event::Datagram { group: Some(group), payload, .. }, true))) => {
                let deliver = || self.on_multicast(group, payload, handler);
                outcome = catch_unwind(AssertUnwindSafe(deliver));
            }
            Some((_, (event, false))) => {
                outcome = catch_unwind(AssertUnwindSafe(|| handler(self, event)));
            }
            _ => self.stray_packets += 1,
        }
        self.outlets.ports[port.0].queue.release(received);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }

    /// Ends the binding on a QP that has failed, if it has one.
    pub(super) fn lose_datagrams(&mut self, qp: Serial, error: &Error) {
        let Datagrams { bindings, lost, .. } = &mut self.datagrams;
        let Some(place) = bindings.iter().position(|each| each.lease.qp_serial == qp) else {
            return;
        };
        let binding = bindings.swap_remove(place);
        lost.push_back((binding.address, error.clone()));
        self.remember_groups(binding.port, &binding.groups);
        self.request(Request::Dispose(Box::new(binding)));
    }

    #[cold]
    pub(super) fn report_lost_datagrams(&mut self, handler: &mut impl Handler) {
        while let Some((address, error)) = self.datagrams.lost.pop_front() {
            handler(self, Event::Unbound { address, error: &error });
        }
    }

    /// Leaves every group and lets go of the QPs, as the worker is dropped.
    pub(super) fn release_datagrams(&mut self) {
        for binding in std::mem::take(&mut self.datagrams.bindings) {
            self.request(Request::Release(binding.lease));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::SendToError;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn a_failed_qp_is_reported_and_its_handler_can_bind_again() {
        let mut worker = Worker::builder().transport(Transport::Shm).build().unwrap();
        let deadline = Instant::now() + PATIENCE;
        for _ in 0..20 {
            let old = worker.bind_datagrams(Transport::Shm).unwrap();
            let cause = verbline_transport::queue::QpFailure::other("a test said so");
            worker.on_qp_failed(worker.datagrams.bindings[0].lease.qp_serial, &cause);
            assert_eq!(worker.send_to(old, b"late"), Err(SendToError::NotBound));
            let mut heard = false;
            while !heard {
                assert!(Instant::now() < deadline, "nothing came after binding again");
                worker.wait(Some(Duration::from_secs(1)), |worker, event| match event {
                    Event::Unbound { address, error } => {
                        assert_eq!((address, error.kind()), (old, ErrorKind::Transport));
                        let new = worker.bind_datagrams(Transport::Shm).unwrap();
                        worker.send_to(new, b"again").unwrap();
                    }
                    Event::Datagram { payload, .. } => heard = payload == b"again",
                    _ => {}
                });
            }
        }
        assert_eq!(worker.stats().qps, 1);
    }

    #[test]
    fn a_qp_that_is_not_bound_delivers_no_datagram() {
        let mut workers = Worker::builder().transport(Transport::Shm).build_many(2).unwrap();
        workers[0].bind_datagrams(Transport::Shm).unwrap();
        // The QP without its binding, as if only a connection used it.
        let unbound = workers[1].bind(Transport::Shm).unwrap();
        workers[0].send_to(unbound.address, b"unasked").unwrap();
        let deadline = Instant::now() + PATIENCE;
        while workers[1].stats().stray_packets == 0 {
            assert!(Instant::now() < deadline, "the datagram never arrived");
            workers.iter_mut().for_each(|each| _ = each.poll(|_, event| panic!("{event:?}")));
        }
    }

    #[test]
    fn a_datagram_that_gets_its_handle_while_the_qp_is_full_leaves_later() {
        let build = || Worker::builder().transport(Transport::Shm).build().unwrap();
        let (mut sender, mut receiver) = (build(), build());
        let [own, to] =
            [&mut sender, &mut receiver].map(|each| each.bind_datagrams(Transport::Shm).unwrap());
        sender.send_to(own, b"finds the way").unwrap();
        while sender.stats().posts == 0 {
            assert!(sender.wait(Some(PATIENCE), |_, _| ()));
        }
        while sender.send_to(own, b"filler").is_ok() {}
        sender.send_to(to, b"patient").unwrap();
        let deadline = Instant::now() + PATIENCE;
        while !sender.agenda.blocked.contains(&Token::RAW) {
            assert!(Instant::now() < deadline, "it never had to wait for room");
            sender.read_mail();
        }
        let mut heard = false;
        while !heard {
            assert!(Instant::now() < deadline, "it never left");
            sender.poll(|_, _| ());
            receiver.poll(|_, event| heard = matches!(event, Event::Datagram { .. }));
        }
    }
}
