//! Events that wait for the program behind a descriptor, and the count of those it has yet to
//! acknowledge.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use verbline_transport::device::*;

use super::{Adapter, Id, State};

/// Events beyond this many unread are lost.
const MAILBOX_CAPACITY: usize = 1 << 16;

/// Unread events, each about an object or about the whole device. The descriptor is a semaphore
/// that counts them, so reading it blocks or not as the program has set it to.
pub struct Mailbox<T> {
    descriptor: Arc<OwnedFd>,
    unread: VecDeque<(Option<Id>, T)>,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)
            .map_err(|error| DeviceError::os("make an event descriptor", error))?;
        Ok(Self { descriptor: Arc::new(descriptor), unread: VecDeque::new() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    pub fn push(&mut self, about: Option<Id>, event: T) {
        if self.unread.len() < MAILBOX_CAPACITY
            && rustix::io::write(&self.descriptor, &1u64.to_ne_bytes()).is_ok()
        {
            self.unread.push_back((about, event));
        }
    }

    /// Their counts stay in the descriptor, and a reader passes over them.
    pub fn discard(&mut self, about: Id) {
        self.unread.retain(|(id, _)| *id != Some(about));
    }
}

/// An object that can have events.
struct Subject {
    /// The address of its C structure.
    address: usize,
    unacknowledged: i64,
    destroyed: bool,
}

pub struct Events {
    asynchronous: Mailbox<EventKind>,
    subjects: HashMap<Id, Subject>,
}

impl Events {
    pub fn new() -> Result<Self> {
        Ok(Self { asynchronous: Mailbox::new()?, subjects: HashMap::new() })
    }

    pub fn raise(&mut self, about: Id, kind: EventKind) {
        if self.subjects.get(&about).is_some_and(|subject| !subject.destroyed) {
            self.asynchronous.push(Some(about), kind);
        }
    }

    pub fn raise_for_device(&mut self, kind: EventKind) {
        self.asynchronous.push(None, kind);
    }

    /// Passes on an event of the engine, unless its object is gone or was never the program's.
    pub fn forward(&mut self, event: AsyncEvent) {
        match event.context {
            Some(context) => self.raise(context.into(), event.kind),
            None => self.raise_for_device(event.kind),
        }
    }

    /// Drops the unread events of a destroyed object, and any that come later.
    pub fn discard(&mut self, about: Id) {
        self.asynchronous.discard(about);
        self.subjects.entry(about).and_modify(|subject| subject.destroyed = true);
    }

    pub fn acknowledge(&mut self, about: Id, count: u32) {
        self.subjects.entry(about).and_modify(|subject| subject.unacknowledged -= i64::from(count));
    }

    pub fn is_settled(&self, id: Id) -> bool {
        self.subjects.get(&id).is_none_or(|subject| subject.unacknowledged == 0)
    }

    pub fn forget(&mut self, id: Id) {
        self.subjects.remove(&id);
    }

    fn fetched(&mut self, about: Id) -> Option<usize> {
        let subject = self.subjects.get_mut(&about)?;
        subject.unacknowledged += 1;
        Some(subject.address)
    }
}

impl State {
    /// Lets events name an object by the address of its C structure.
    pub fn name_in_events(&mut self, id: Id, address: usize) {
        self.events.subjects.insert(id, Subject { address, unacknowledged: 0, destroyed: false });
    }

    pub fn async_descriptor(&self) -> RawFd {
        self.events.asynchronous.descriptor()
    }
}

impl Adapter {
    /// The next async event, with the address of the object that it is about.
    pub fn next_async_event(&self) -> Result<(Option<usize>, EventKind)> {
        self.fetch(|state| Some(&mut state.events.asynchronous))
    }

    /// The address of the next CQ to have notified `channel`.
    pub fn next_notification(&self, channel: Id) -> Result<usize> {
        let (cq, ()) = self.fetch(|state| state.channels.get_mut(&channel))?;
        Ok(cq.expect("a destroyed CQ's notifications are discarded"))
    }

    fn fetch<T>(
        &self,
        mailbox: impl Fn(&mut State) -> Option<&mut Mailbox<T>>,
    ) -> Result<(Option<usize>, T)> {
        let gone = || DeviceError::new(libc::EBADF, "read an event", "the channel is destroyed");
        let descriptor = mailbox(&mut self.lock()).ok_or_else(gone)?.descriptor.clone();
        loop {
            rustix::io::read(&descriptor, &mut [0; 8])
                .map_err(|error| DeviceError::os("read an event", error))?;
            let mut state = self.lock();
            if let Some((about, event)) = mailbox(&mut state).ok_or_else(gone)?.unread.pop_front() {
                return Ok((about.and_then(|id| state.events.fetched(id)), event));
            }
        }
    }
}
