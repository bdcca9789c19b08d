//! Workers on one thread, each with a record of what it has been told.

use std::time::{Duration, Instant};

use verbline::{Builder, ConnectionId, DatagramAddress, Error, Event, Transport, Worker};

/// Only a hang gets here, even under an emulated CPU.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub struct Arrival {
    pub from: DatagramAddress,
    pub group: Option<DatagramAddress>,
    pub payload: Vec<u8>,
}

pub struct Party {
    pub worker: Worker,
    /// Whether it sends every datagram back, from within the handler.
    pub echoes: bool,
    pub datagrams: Vec<Arrival>,
    pub messages: Vec<Vec<u8>>,
    pub connected: Vec<ConnectionId>,
    pub unbound: Vec<(DatagramAddress, Error)>,
}

pub fn builder(transport: Transport) -> Builder {
    Worker::builder().transport(transport).connect_timeout(PATIENCE).peer_timeout(PATIENCE)
}

impl Party {
    pub fn new(transport: Transport) -> Self {
        let worker = builder(transport).no_auth().build().unwrap();
        let (datagrams, messages, connected, unbound) = Default::default();
        Self { worker, echoes: false, datagrams, messages, connected, unbound }
    }

    pub fn payloads(&self) -> Vec<&[u8]> {
        self.datagrams.iter().map(|arrival| &arrival.payload[..]).collect()
    }

    fn poll(&mut self) -> bool {
        self.worker.poll(|worker, event| match event {
            Event::Datagram { from, group, payload, .. } => {
                self.datagrams.push(Arrival { from, group, payload: payload.to_vec() });
                if self.echoes {
                    worker.send_to(from, payload).unwrap();
                }
            }
            Event::Message { payload, .. } => self.messages.push(payload.to_vec()),
            Event::Connected { connection, .. } => self.connected.push(connection),
            Event::Unbound { address, error, .. } => self.unbound.push((address, error.clone())),
            _ => {}
        })
    }
}

/// Parties that have bound datagrams, each in a node of its own, and their addresses.
pub fn bound<const N: usize>(transport: Transport) -> ([Party; N], [DatagramAddress; N]) {
    let mut parties = [(); N].map(|()| Party::new(transport));
    let addresses = parties.each_mut().map(|party| party.worker.bind_datagrams(transport).unwrap());
    (parties, addresses)
}

#[track_caller]
pub fn until(parties: &mut [Party], mut holds: impl FnMut(&mut [Party]) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds(parties) {
        assert!(Instant::now() < deadline, "it never came to pass");
        if parties.iter_mut().map(Party::poll).filter(|&progress| progress).count() == 0 {
            // The control threads need a core too.
            std::thread::yield_now();
        }
    }
}
