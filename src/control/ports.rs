//! A node's open devices, and the choice among them for each connection.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use verbline_transport::device::{Device, DeviceError, LocalPort};
use verbline_transport::queue::{Budget, Queue};
use verbline_transport::{soft, verbs};

use super::mail::{Owner, PortIndex};
use crate::proto::credit::BUFFERS_PER_CONNECTION;
use crate::settings::Settings;
use crate::wire::control::{Offer, OfferedPort, Text, TransportCode, WorkerIndex};
use crate::{Error, ErrorKind, QpKind, SkippedTransport, Transport};

pub(crate) struct Port {
    pub transport: Transport,
    /// The device's, as it was when last open.
    pub(super) name: String,
    /// Or why it is gone.
    device: Result<Arc<dyn Device>, Error>,
    /// It outlives the device, since a stuck worker may still hold what it pinned there.
    pub(super) budget: Arc<Budget>,
    /// Its address for no peer in particular, as last seen.
    pub(super) usual: Option<LocalPort>,
    /// Whether the control thread wakes for the device's events.
    watched: bool,
}

impl Port {
    pub fn new(transport: Transport, device: Arc<dyn Device>, budget: Arc<Budget>) -> Self {
        let usual = device.local_port(None).ok();
        let name = device.info().name.clone();
        Self { transport, name, device: Ok(device), budget, usual, watched: false }
    }

    pub fn device(&self) -> Result<&Arc<dyn Device>, Error> {
        self.device.as_ref().map_err(Error::clone)
    }
}

/// Opens a transport's device, at the start and whenever it has been lost.
pub(crate) type Opener =
    Box<dyn Fn(Transport, &Settings) -> Result<Arc<dyn Device>, DeviceError> + Send>;

/// Opens one transport's device on this host.
pub(crate) fn open_device(
    transport: Transport,
    settings: &Settings,
) -> Result<Arc<dyn Device>, DeviceError> {
    match transport {
        Transport::Shm => soft::shm::open(),
        Transport::Rdma => verbs::open(&settings.verbs),
        Transport::Tcp => soft::tcp::open(settings.tcp),
    }
}

/// Makes one worker's queue, at the start and whenever it has failed.
pub(crate) fn open_queue(
    device: &dyn Device,
    budget: &Arc<Budget>,
    worker: WorkerIndex,
) -> Result<Queue, DeviceError> {
    let queue = Queue::open(device, budget, Owner { worker: Some(worker), qp: None }.context())?;
    queue.plan().check(device.info(), BUFFERS_PER_CONNECTION).map(|()| queue)
}

pub(crate) struct Ports {
    /// Best first.
    pub open: Vec<Port>,
    /// Transports that were wanted, and why they are not open.
    pub missing: Vec<(Transport, Error)>,
    pub opener: Opener,
}

/// The port for a connection, and why each better one was passed over.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub port: PortIndex,
    pub skipped: Vec<SkippedTransport>,
    /// What to try if the path turns out not to work.
    pub fallback: Option<PortIndex>,
}

impl Ports {
    pub fn get(&self, index: PortIndex) -> &Port {
        &self.open[index.0]
    }

    /// Lets go of a device, which closes with the last of its objects.
    pub(super) fn lose(&mut self, index: PortIndex, why: Error) {
        self.open[index.0].device = Err(why);
    }

    /// The port's device, opened anew if it has been lost.
    pub(super) fn reopen(
        &mut self,
        index: PortIndex,
        settings: &Settings,
    ) -> Result<Arc<dyn Device>, Error> {
        let port = &mut self.open[index.0];
        if port.device.is_err() {
            let device = (self.opener)(port.transport, settings).map_err(Error::unopened)?;
            *port = Port::new(port.transport, device, Arc::clone(&port.budget));
        }
        port.device().cloned()
    }

    /// Passes each device's event descriptor to `watch`, until that has succeeded once.
    pub(super) fn watch(
        &mut self,
        watch: impl Fn(BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        for port in self.open.iter_mut().filter(|port| !port.watched) {
            port.device
                .iter()
                .filter_map(|device| device.event_descriptor())
                .try_for_each(&watch)?;
            port.watched = true;
        }
        Ok(())
    }

    pub(super) fn find(&self, code: TransportCode) -> Option<PortIndex> {
        self.open.iter().position(|port| TransportCode::from(port.transport) == code).map(PortIndex)
    }

    /// `near` is our end of the session with the peer.
    pub(super) fn local_port(&self, index: PortIndex, near: IpAddr) -> Result<LocalPort, Error> {
        self.get(index).device()?.local_port(Some(near)).map_err(Error::device)
    }

    pub(super) fn offers(&self, near: IpAddr) -> Vec<Offer> {
        let open = self.open.iter().map(|Port { transport, device, .. }| {
            let offered = device.as_ref().map_err(Text::new).and_then(|device| {
                let local = device.local_port(Some(near)).map_err(Text::new)?;
                Ok(OfferedPort { address: local.address, xrc: device.info().xrc })
            });
            (*transport, offered)
        });
        let missing = self.missing.iter().map(|(transport, why)| (*transport, Err(Text::new(why))));
        open.chain(missing)
            .map(|(transport, port)| Offer { transport: transport.into(), port })
            .collect()
    }

    pub(super) fn choose(
        &self,
        offers: &[Offer],
        near: IpAddr,
        qp: QpKind,
    ) -> Result<Choice, Error> {
        let mut skipped = Vec::new();
        for transport in Transport::ALL {
            if let Some(port) = self.find(transport.into()) {
                match self.check(port, offers, near, qp) {
                    Ok(()) => {
                        // Of the transports, only RDMA cannot be checked without sending.
                        let fallback = self.find(Transport::Tcp.into()).filter(|&tcp| {
                            transport == Transport::Rdma
                                && self.check(tcp, offers, near, qp).is_ok()
                        });
                        return Ok(Choice { port, skipped, fallback });
                    }
                    Err(why) => {
                        // A choice is kept, so a passing shortage must not decide it.
                        super::room::check_for_a_link(transport)?;
                        skipped.push(SkippedTransport { transport, reason: why });
                    }
                }
            }
            let missing = self.missing.iter().filter(|(missing, _)| *missing == transport);
            let reasons = missing.map(|(_, why)| why.to_string());
            skipped.extend(reasons.map(|reason| SkippedTransport { transport, reason }));
        }
        let reasons: Vec<_> =
            skipped.iter().map(|it| format!("{}: {}", it.transport, it.reason)).collect();
        let message = format!("no transport reaches the peer ({})", reasons.join(") ("));
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Moves a choice on to its fallback, if it has one. Returns the old port and the new.
    pub(super) fn pass_over(&self, choice: &mut Choice, why: &Error) -> Option<[PortIndex; 2]> {
        let next = choice.fallback.take()?;
        let failed = std::mem::replace(&mut choice.port, next);
        let reason = format!("it was tried and failed: {why}");
        choice.skipped.push(SkippedTransport { transport: self.get(failed).transport, reason });
        Some([failed, next])
    }

    fn check(
        &self,
        port: PortIndex,
        offers: &[Offer],
        near: IpAddr,
        qp: QpKind,
    ) -> Result<(), String> {
        let Port { transport, device, .. } = self.get(port);
        let device = device.as_ref().map_err(Error::to_string)?;
        let offer = offers.iter().find(|offer| offer.transport == (*transport).into());
        let offer = offer.ok_or("the peer is set to another transport")?;
        let remote = offer.port.as_ref().map_err(|why| format!("on the peer, {why}"))?;
        let local = self.local_port(port, near).map_err(|error| error.to_string())?;
        device.check_reach(&local, &remote.address).map_err(|error| error.to_string())?;
        match (qp, device.info().xrc, remote.xrc) {
            (QpKind::Xrc, false, _) => {
                Err(format!("{} has no XRC; use RC or UD", device.info().name))
            }
            (QpKind::Xrc, _, false) => Err("the peer's device has no XRC; use RC or UD".into()),
            _ => Ok(()),
        }
    }
}
