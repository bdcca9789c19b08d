//! The events that the kernel gives to everyone who has a device open.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use verbline_transport::device::{DeviceError, EventKind};
use verbline_transport::verbs::{self, Observer};

use crate::{DeviceEvent, DeviceEventKind, Error, ErrorKind};

/// How often it looks for a device that is new, or is back.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// Hears the port and device events of RDMA devices, including those that appear later.
///
/// Events of a QP, CQ or SRQ go only to its owner; [`inspect`](crate::inspect) has those of a
/// Verbline process. Soft-RoCE cannot delete a device while it is watched.
#[derive(Debug)]
pub struct Watcher {
    wanted: Option<String>,
    open: Vec<Observer>,
    refused: Vec<Error>,
    next_search: Instant,
}

impl Watcher {
    /// Watches every device that can be opened.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unavailable`] with the cause, if none can.
    pub fn all() -> Result<Self, Error> {
        Self::open(None)
    }

    /// Watches one device.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unavailable`] with the cause, if it cannot be opened.
    pub fn device(name: &str) -> Result<Self, Error> {
        Self::open(Some(name.to_owned()))
    }

    fn open(wanted: Option<String>) -> Result<Self, Error> {
        let unavailable = |error: DeviceError| Error::new(ErrorKind::Unavailable, error);
        let (mut open, mut refused, mut listed) = (Vec::new(), Vec::new(), Vec::new());
        let opened = verbs::observe(|name| {
            listed.push(name.to_owned());
            wanted.as_ref().is_none_or(|wanted| wanted == name)
        });
        for (_, observer) in opened.map_err(unavailable)? {
            match observer {
                Ok(observer) => open.push(observer),
                Err(error) => refused.push(unavailable(error)),
            }
        }
        if open.is_empty() {
            return Err(refused.into_iter().next().unwrap_or_else(|| {
                let (name, listed) = (wanted.unwrap_or_default(), listed.join(" or "));
                let message = format!("there is no RDMA device {name:?}; use {listed}");
                Error::new(ErrorKind::Unavailable, message)
            }));
        }
        Ok(Self { wanted, open, refused, next_search: Instant::now() + SEARCH_INTERVAL })
    }

    /// The devices that it has open now.
    pub fn devices(&self) -> impl Iterator<Item = &str> {
        self.open.iter().map(Observer::name)
    }

    /// Why others could not be opened at the start.
    pub fn refused(&self) -> &[Error] {
        &self.refused
    }

    /// The next event, or `None` if `timeout` passes first.
    ///
    /// # Errors
    ///
    /// Only if the operating system cannot wait. A device that fails or goes is an event.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<DeviceEvent>, Error> {
        let (started, timeout) = (Instant::now(), timeout.unwrap_or(Duration::MAX));
        loop {
            if let Some(event) = self.take().or_else(|| self.search()) {
                return Ok(Some(event));
            }
            let Some(left) = timeout.checked_sub(started.elapsed()) else { return Ok(None) };
            let pause = Timespec::try_from(left.min(SEARCH_INTERVAL)).expect("it is short");
            let descriptors = self.open.iter().map(Observer::event_descriptor);
            let watched = descriptors.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            match poll(&mut watched.collect::<Vec<_>>(), Some(&pause)) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(Error::os("wait for events", error)),
            }
        }
    }

    fn take(&mut self) -> Option<DeviceEvent> {
        let mut taken = self.open.iter().map(|it| it.next_event().transpose()).enumerate();
        let (index, taken) = taken.find_map(|(index, taken)| Some((index, taken?)))?;
        let observer = self.open.remove(index);
        let (kind, port) = taken.unwrap_or((EventKind::DeviceFatal, None));
        let event = DeviceEvent::reported(observer.name(), None, kind);
        // A failed device cannot come back while it is open. Any other waits its turn again.
        if kind != EventKind::DeviceFatal {
            self.open.push(observer);
        }
        Some(port.into_iter().fold(event, DeviceEvent::on_port))
    }

    fn search(&mut self) -> Option<DeviceEvent> {
        if Instant::now() < self.next_search {
            return None;
        }
        let is_new = |name: &str| {
            self.wanted.as_ref().is_none_or(|wanted| wanted == name)
                && self.devices().all(|open| open != name)
        };
        let opened = verbs::observe(is_new).unwrap_or_default();
        let Some(observer) = opened.into_iter().find_map(|(_, observer)| observer.ok()) else {
            self.next_search = Instant::now() + SEARCH_INTERVAL;
            return None;
        };
        let event = DeviceEvent::new(
            observer.name(),
            None,
            DeviceEventKind::Appeared,
            "the device appeared",
        );
        self.open.push(observer);
        Some(event)
    }
}
