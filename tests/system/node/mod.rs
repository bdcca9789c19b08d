//! A program that runs tasks on a `Node`. They are polled only when woken, so a lost wake-up hangs.

mod errands;
mod handlers;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use async_executor::{LocalExecutor, Task};
use futures_lite::future::block_on;
use verbline::{ConnectOptions, DatagramAddress, Node, NodeEvent, Peer, Publisher, QpKind};

use crate::KINDS;
use crate::chance::Chance;
use crate::ledger::{Book, CallNumber, MULTICAST, Method, Pair, Place, PublisherNumber};
use crate::ledger::{ReaderNumber, Site, TOPICS};

/// Few enough that each sees much traffic.
const MOST_DIALLED: usize = 4;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    AddPeer,
    Disconnect,
    Send,
    Call,
    DropCall,
    Lend,
    Stream,
    DropStream,
    Publish,
    Subscribe,
    Unsubscribe,
}

pub const ACTIONS: [(u32, Action); 11] = [
    (6, Action::AddPeer),
    (2, Action::Disconnect),
    (12, Action::Send),
    (20, Action::Call),
    (4, Action::DropCall),
    (4, Action::Lend),
    (4, Action::Stream),
    (1, Action::DropStream),
    (10, Action::Publish),
    (4, Action::Subscribe),
    (1, Action::Unsubscribe),
];

/// A peer, and who is behind it.
#[derive(Clone)]
struct Contact {
    peer: Peer,
    pair: Pair,
    place: Place,
    dialled: bool,
}

pub struct NodeProgram {
    node: Node,
    site: Site,
    book: Book,
    contacts: Rc<RefCell<Vec<Contact>>>,
    publisher: PublisherNumber,
    topics: [Publisher; TOPICS.len()],
    group: DatagramAddress,
    /// These end by themselves,
    errands: Vec<(String, Task<()>)>,
    /// these when they are dropped or the node ends,
    readers: Vec<(ReaderNumber, Task<()>)>,
    /// and these with the node.
    listeners: Vec<Task<()>>,
    executor: LocalExecutor<'static>,
}

impl NodeProgram {
    pub fn start(node: Node, site: Site, group: DatagramAddress, book: &Book) -> Self {
        handlers::serve(&node, book);
        let topics = std::array::from_fn(|topic| match topic {
            MULTICAST => node.multicast(TOPICS[topic], group).unwrap(),
            _ => node.publisher(TOPICS[topic]).unwrap(),
        });
        node.listen(site.address()).unwrap();
        let places = book.lock().places.clone().into_iter();
        let publisher = book.lock().new_publisher(places.filter(|place| place.site == site));
        let (executor, contacts) = (LocalExecutor::new(), Rc::default());
        let listeners = vec![
            executor.spawn(handlers::read_messages(node.clone(), book.clone())),
            executor.spawn(handlers::read_notices(node.clone(), book.clone())),
            executor.spawn(read_events(node.clone(), site, Rc::clone(&contacts), book.clone())),
        ];
        let (book, errands, readers) = (book.clone(), Vec::new(), Vec::new());
        Self {
            node,
            site,
            book,
            contacts,
            publisher,
            topics,
            group,
            errands,
            readers,
            listeners,
            executor,
        }
    }

    pub fn run_tasks(&mut self) {
        if std::iter::from_fn(|| self.executor.try_tick().then_some(())).count() > 0 {
            // Awaiting them passes their panics on.
            self.errands.extract_if(.., |it| it.1.is_finished()).for_each(|it| block_on(it.1));
            self.readers.extract_if(.., |it| it.1.is_finished()).for_each(|it| block_on(it.1));
            self.listeners.extract_if(.., |task| task.is_finished()).for_each(block_on);
        }
    }

    pub fn act(&mut self) {
        let action = self.book.lock().rng.weighted(&ACTIONS);
        let action = if self.contacts.borrow().is_empty() { Action::AddPeer } else { action };
        if self.attempt(action).is_some() {
            let mut ledger = self.book.lock();
            ledger.narrate(format_args!("{:?} did {action:?}", self.site));
            ledger.tally.count(format_args!("node: {action:?}"));
        }
    }

    /// `None` if there was nothing to do it to.
    fn attempt(&mut self, action: Action) -> Option<()> {
        let (book, mut rng) = (self.book.clone(), self.book.lock().rng.fork());
        let usable = |(_, it): &(usize, Contact)| it.dialled || it.peer.is_connected();
        let contacts = self.contacts.borrow().clone().into_iter().enumerate().filter(usable);
        let contacts: Vec<_> = contacts.collect();
        let dialled = contacts.iter().filter(|(_, contact)| contact.dialled).count();
        let (index, contact) = rng.choice(contacts).unzip();
        let burst = rng.pick(&[1, 1, 2, 4, 20]);
        match action {
            Action::AddPeer if dialled >= MOST_DIALLED => return None,
            Action::AddPeer => {
                let place = rng.pick(&book.lock().places);
                self.contact(place, rng.pick(&KINDS));
            }
            Action::Disconnect => contact?.peer.disconnect(),
            // One at a time, since a loss is reported to only one sender.
            Action::Send => self.alone(format!("send {}", index?), contact?.send(burst, book))?,
            Action::Call | Action::DropCall => {
                let request = book.lock().any_request(contact.as_ref()?.pair);
                self.spawn(
                    action,
                    contact?.call(request, matches!(action, Action::DropCall), book),
                );
            }
            Action::Lend => self.spawn(action, contact?.lend(self.node.clone(), book)),
            Action::Stream => self.spawn(action, contact?.talk(false, book)),
            Action::DropStream => self.spawn(action, contact?.talk(true, book)),
            Action::Publish => {
                let topic = rng.usize(..TOPICS.len());
                let handle = self.topics[topic].clone();
                let errand = errands::publish(handle, self.publisher, topic, burst, book);
                self.alone(format!("publish {topic}"), errand)?;
            }
            Action::Subscribe => {
                let wish = book.lock().wish(contact.as_ref()?.pair);
                let task = self.executor.spawn(contact?.subscribe(wish, self.group, book));
                self.readers.push((wish.number, task));
            }
            Action::Unsubscribe => self.unsubscribe(rng.choice(0..self.readers.len())?),
        }
        Some(())
    }

    fn contact(&mut self, place: Place, qp: QpKind) -> Contact {
        let options = ConnectOptions::new().qp(qp).worker(place.worker);
        let peer = self.node.peer_with(place.site.address(), options);
        let pair = Pair { from: self.site, to: place.site };
        remember(&self.contacts, Contact { peer, pair, place, dialled: true })
    }

    fn spawn(&mut self, action: Action, errand: impl Future<Output = ()> + 'static) {
        self.errands.push((format!("{action:?}"), self.executor.spawn(errand)));
    }

    fn alone(&mut self, name: String, errand: impl Future<Output = ()> + 'static) -> Option<()> {
        let is_free = self.errands.iter().all(|(each, _)| *each != name);
        is_free.then(|| self.errands.push((name, self.executor.spawn(errand))))
    }

    fn unsubscribe(&mut self, index: usize) {
        let (number, task) = self.readers.remove(index);
        drop(task);
        self.book.lock().end_subscription(number, None);
    }

    /// Makes a call, on the handle that it has used all along if there is one.
    pub fn greet(&mut self, to: Place, qp: QpKind) -> CallNumber {
        let contact = self.contact(to, qp);
        let request = self.book.lock().request(contact.pair, Method::Now, None);
        let number = request.number;
        self.spawn(Action::Call, contact.call(request, false, self.book.clone()));
        number
    }

    pub fn unsubscribe_all(&mut self) {
        (0..self.readers.len()).rev().for_each(|index| self.unsubscribe(index));
    }

    pub fn close_all(&self) {
        let contacts = self.contacts.borrow();
        contacts.iter().filter(|it| it.peer.is_connected()).for_each(|it| it.peer.disconnect());
    }

    pub fn shut_down(&mut self, timeout: Duration) {
        let done = self.node.shutdown(timeout);
        self.listeners.push(self.executor.spawn(async { _ = done.await }));
    }

    /// Something that it still waits for.
    pub fn unfinished(&self) -> Option<String> {
        self.errands.first().map(|(name, _)| format!("{:?} has not finished {name}", self.site))
    }

    /// Whether every task has ended, as all must when the node has.
    pub fn has_ended(&self) -> bool {
        self.errands.len() + self.readers.len() + self.listeners.len() == 0
    }
}

fn remember(contacts: &RefCell<Vec<Contact>>, contact: Contact) -> Contact {
    let mut contacts = contacts.borrow_mut();
    if contacts.iter().all(|known| known.peer != contact.peer) {
        contacts.push(contact.clone());
    }
    contact
}

async fn read_events(node: Node, site: Site, contacts: Rc<RefCell<Vec<Contact>>>, book: Book) {
    while let Ok(event) = node.event().await {
        let mut ledger = book.lock();
        ledger.narrate(format_args!("{site:?}: {event:?}"));
        let (NodeEvent::Connected { peer, .. } | NodeEvent::Disconnected { peer, .. }) = &event
        else {
            continue;
        };
        let info = peer.info().unwrap();
        let place = Place::of_peer(&info);
        let pair = Pair { from: site, to: place.site };
        match &event {
            NodeEvent::Connected { .. } => {
                ledger.tally.count(format_args!("node connected: {}", info.qp));
                remember(&contacts, Contact { peer: peer.clone(), pair, place, dialled: false });
            }
            NodeEvent::Disconnected { error: Some(error), .. } => {
                ledger.judge("connection", pair, error);
            }
            _ => {}
        }
    }
}
