//! TCP devices on loopback, each introduced to itself and to all the others as it is opened.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::{Contact, Device, Opening, QpNumber};
use verbline_transport::soft::tcp;

use crate::suite::rig::Fabric;

/// Any QP of a device's first CQ, and of its second: a number's top byte names the CQ.
const DATAGRAM_QPS: [QpNumber; 2] = [QpNumber::new(1 << 16), QpNumber::new(2 << 16)];

pub struct Loopback {
    host: SocketAddr,
    devices: RefCell<Vec<Arc<dyn Device>>>,
    contacts: RefCell<Vec<Box<dyn Contact>>>,
    start: Instant,
}

impl Loopback {
    pub fn new(ip: impl Into<IpAddr>) -> Self {
        let (devices, contacts) = Default::default();
        Self { host: SocketAddr::new(ip.into(), 1), devices, contacts, start: Instant::now() }
    }

    fn meet(&self, device: &dyn Device) -> Box<dyn Contact> {
        device.meet(self.host, self.host).unwrap().unwrap()
    }
}

fn invite(device: &dyn Device, host: &dyn Contact, guest: &dyn Contact) {
    for opening in DATAGRAM_QPS.map(Opening::Datagrams).into_iter().chain([Opening::Connected]) {
        let mut invitation = host.invite(opening).unwrap();
        // The suite knows each device by one address, whoever is asking.
        invitation.gid = device.local_port(None).unwrap().address.gid;
        guest.accept(&invitation).unwrap();
    }
}

impl Fabric for Loopback {
    fn open(&self) -> Arc<dyn Device> {
        let new = tcp::open(tcp::Options::default()).unwrap();
        let with_itself = self.meet(&*new);
        invite(&*new, &*with_itself, &*with_itself);
        self.contacts.borrow_mut().push(with_itself);
        for old in &*self.devices.borrow() {
            let (at_new, at_old) = (self.meet(&*new), self.meet(&**old));
            invite(&*new, &*at_new, &*at_old);
            invite(&**old, &*at_old, &*at_new);
            self.contacts.borrow_mut().extend([at_new, at_old]);
        }
        self.devices.borrow_mut().push(Arc::clone(&new));
        new
    }

    fn tick(&self) -> Duration {
        std::thread::yield_now();
        self.start.elapsed()
    }
}
