//! Where a raw datagram comes from or goes to, and how that is written.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::str::FromStr;

use verbline_transport::device::{Address, Gid, Lid, LinkLayer, QpNumber};
use verbline_transport::queue::Source;

use crate::wire::channel::GroupCode;
use crate::{Error, ErrorKind, Transport};

/// The address of a worker that has [bound datagrams](crate::Worker::bind_datagrams), or of a
/// multicast group.
///
/// It displays as one word that parses back, so it can be passed to another process by any means.
#[derive(Clone, Copy)]
pub struct DatagramAddress {
    transport: Transport,
    pub(crate) target: Target,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Qp(Address, QpNumber),
    Group(IpAddr),
}

impl DatagramAddress {
    pub(crate) fn of_qp(transport: Transport, mut port: Address, qp: QpNumber) -> Self {
        if port.link_layer == LinkLayer::Ethernet {
            port.lid = Lid(0);
        }
        // The written form does not say whether the port needs a header, and one never hurts.
        port.requires_grh = port.gid != subnet_of(port.gid);
        Self { transport, target: Target::Qp(port, qp) }
    }

    pub(crate) fn of_group(transport: Transport, group: IpAddr) -> Self {
        Self { transport, target: Target::Group(group.to_canonical()) }
    }

    /// The sender of what arrived at the port `local`. `None` if no reply could be meant for it.
    pub(crate) fn of_source(transport: Transport, local: &Address, source: Source) -> Option<Self> {
        let Address { link_layer, gid, .. } = *local;
        // Only traffic within an InfiniBand subnet comes without a GID.
        let gid = source.gid.or((link_layer == LinkLayer::InfiniBand).then(|| subnet_of(gid)))?;
        let port = Address { link_layer, lid: source.lid, gid, requires_grh: false };
        Some(Self::of_qp(transport, port, source.qp)).filter(Self::is_valid)
    }

    /// How a subscription names it, if it is a group.
    pub(crate) fn group_code(&self) -> Option<GroupCode> {
        match self.target {
            Target::Group(ip) => Some((self.transport.into(), ip)),
            Target::Qp(..) => None,
        }
    }

    /// The transport that reaches it.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The IP address of a group, or the one that a RoCE port's GID spells.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.target {
            Target::Group(ip) => Some(ip),
            Target::Qp(port, _) => {
                let roce =
                    self.transport == Transport::Rdma && port.link_layer == LinkLayer::Ethernet;
                roce.then(|| port.gid.to_ip())
            }
        }
    }

    /// A worker's address must not lead to a whole group, nor a group's to anything else.
    fn is_valid(&self) -> bool {
        let multicast = self.ip().is_some_and(|ip| ip.is_multicast());
        match self.target {
            Target::Group(_) => multicast,
            Target::Qp(_, qp) => !multicast && qp != QpNumber::MULTICAST,
        }
    }

    /// What tells addresses apart. An InfiniBand arrival may not carry its sender's whole GID,
    /// and must equal that sender's own address all the same.
    fn identity(&self) -> (Transport, Target) {
        match self.target {
            Target::Qp(port, qp) if port.link_layer == LinkLayer::InfiniBand => {
                let port = Address { gid: subnet_of(port.gid), requires_grh: false, ..port };
                (self.transport, Target::Qp(port, qp))
            }
            target => (self.transport, target),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split('/');
        let name = fields.next()?;
        let transport = Transport::ALL.into_iter().find(|each| each.to_string() == name)?;
        let ip: IpAddr = fields.next()?.parse().ok()?;
        let Some(qp) = fields.next() else { return Some(Self::of_group(transport, ip)) };
        let qp = qp.parse().ok().filter(|&qp| QpNumber::new(qp).get() == qp)?;
        let (link_layer, lid) = match fields.next() {
            Some(lid) => (LinkLayer::InfiniBand, lid.strip_prefix("lid")?.parse().ok()?),
            None => (LinkLayer::Ethernet, 0),
        };
        let port = Address { link_layer, lid: Lid(lid), gid: ip.into(), requires_grh: false };
        fields.next().is_none().then(|| Self::of_qp(transport, port, QpNumber::new(qp)))
    }
}

fn subnet_of(mut gid: Gid) -> Gid {
    gid.0[8..].fill(0);
    gid
}

impl PartialEq for DatagramAddress {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for DatagramAddress {}

impl Hash for DatagramAddress {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for DatagramAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/", self.transport)?;
        match self.target {
            Target::Group(ip) => write!(f, "{ip}"),
            Target::Qp(Address { link_layer: LinkLayer::Ethernet, gid, .. }, qp) => {
                write!(f, "{}/{qp}", gid.to_ip())
            }
            Target::Qp(Address { gid, lid, .. }, qp) => write!(f, "{gid}/{qp}/lid{}", lid.0),
        }
    }
}

impl fmt::Debug for DatagramAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DatagramAddress({self})")
    }
}

impl FromStr for DatagramAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).filter(Self::is_valid).ok_or_else(|| {
            let message = format!(
                "{text:?} is not a datagram address; write it as it displays, such as \
                 rdma/192.0.2.1/17 for a worker or rdma/239.1.1.1 for a group"
            );
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(link_layer: LinkLayer, lid: u16, gid: &str) -> Address {
        Address {
            link_layer,
            lid: Lid(lid),
            gid: gid.parse::<IpAddr>().unwrap().into(),
            requires_grh: false,
        }
    }

    #[test]
    fn an_infiniband_arrival_without_a_gid_equals_its_senders_own_address() {
        let (local, qp) = (port(LinkLayer::InfiniBand, 4, "fe80::4"), QpNumber::new(17));
        let from = |lid| {
            let source = Source { gid: None, lid: Lid(lid), qp };
            DatagramAddress::of_source(Transport::Rdma, &local, source).unwrap()
        };
        let sender = "rdma/fe80::9/17/lid9".parse().unwrap();
        assert_eq!(from(9), sender);
        assert_ne!(from(8), sender);
    }

    #[test]
    fn a_source_that_would_turn_a_reply_into_a_multicast_is_refused() {
        let local = port(LinkLayer::Ethernet, 0, "192.0.2.1");
        let from = |ip, qp| {
            let source = Source { gid: Some(port(local.link_layer, 0, ip).gid), lid: Lid(3), qp };
            DatagramAddress::of_source(Transport::Rdma, &local, source)
        };
        assert_eq!(from("192.0.2.2", QpNumber::new(17)), "rdma/192.0.2.2/17".parse().ok());
        assert_eq!(from("239.1.1.1", QpNumber::new(17)), None);
        assert_eq!(from("192.0.2.2", QpNumber::MULTICAST), None);
    }
}
