//! What a node's events have said.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;

use parking_lot::{Mutex, MutexGuard};
use verbline::{DeviceEventKind, Node, NodeEvent, Peer, Transport};

#[derive(Default)]
pub struct Seen {
    pub connected: HashSet<Peer>,
    pub disconnections: usize,
    pub device_events: HashSet<DeviceEventKind>,
}

pub struct Watch(Arc<Mutex<Seen>>);

impl Watch {
    pub fn start(role: &'static str, node: Node) -> Self {
        let shared = Arc::<Mutex<Seen>>::default();
        let seen = Arc::clone(&shared);
        thread::spawn(move || {
            while let Ok(event) = node.event().wait() {
                seen.lock().note(role, event);
            }
        });
        Self(shared)
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock()
    }
}

impl Seen {
    fn note(&mut self, role: &str, event: NodeEvent) {
        match event {
            NodeEvent::Connected { peer, .. } => {
                assert_eq!(peer.info().unwrap().transport, Transport::Rdma);
                assert!(self.connected.insert(peer), "a peer connected twice");
            }
            NodeEvent::Disconnected { peer, error, .. } => {
                assert!(self.connected.remove(&peer), "a connection ended twice");
                self.disconnections += 1;
                if let Some(error) = error.filter(|_| !crate::is_stopping()) {
                    eprintln!("  {role}, {}: {error}", peer.info().unwrap().qp);
                }
            }
            NodeEvent::Missed { count, .. } => panic!("{count} events were missed"),
            NodeEvent::Device(event) => {
                let is_news = self.device_events.insert(event.kind());
                if is_news {
                    eprintln!("  {role}: {event}");
                }
            }
            _ => {}
        }
    }
}
