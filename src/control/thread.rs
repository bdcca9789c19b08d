//! The sleeping thread that steps a node's control plane on a real host.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use parking_lot::Mutex;
use verbline_transport::Signal;

use super::inspection::server::Server;
use super::network::SocketId;
use super::ports::Ports;
use super::tcp::TcpNetwork;
use super::{Commons, Control};
use crate::Error;

/// For all that is not a socket: every step looks at requests and device events anyway.
const OTHER: Token = Token(usize::MAX);

/// Stops and joins the thread when dropped.
pub(crate) struct ControlThread {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    wake: Arc<Signal>,
    _inspection: Option<Server>,
}

impl ControlThread {
    pub fn start(commons: &Commons, ports: Ports) -> Result<(Arc<Mutex<Control>>, Self), Error> {
        Self::try_start(commons, ports)
            .map_err(|error| Error::no_thread("start the control thread", error))
    }

    fn try_start(commons: &Commons, mut ports: Ports) -> io::Result<(Arc<Mutex<Control>>, Self)> {
        let poll = Poll::new()?;
        let wake = Arc::clone(&commons.requests.signal);
        watch(&poll, wake.as_fd())?;
        ports.watch(|descriptor| watch(&poll, descriptor))?;
        let network = TcpNetwork::new(poll.registry().try_clone()?, Arc::clone(&wake));
        let control = Arc::new(Mutex::new(Control::new(commons, ports, Box::new(network))));
        let stop = Arc::new(AtomicBool::new(false));
        let thread = std::thread::Builder::new().name("verbline-control".into()).spawn({
            let (control, stop, wake) =
                (Arc::clone(&control), Arc::clone(&stop), Arc::clone(&wake));
            move || run(poll, &control, &stop, &wake)
        })?;
        let node = control.lock().node();
        // A node is worth more than the means to look into it.
        let _inspection =
            commons.settings.inspect.then(|| Server::start(commons, node)).and_then(|started| {
                started
                    .inspect_err(
                        |error| tracing::warn!(%error, "cannot open the node to inspection"),
                    )
                    .ok()
            });
        Ok((control, Self { thread: Some(thread), stop, wake, _inspection }))
    }
}

fn watch(poll: &Poll, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&descriptor.as_raw_fd()), OTHER, Interest::READABLE)
}

fn run(mut poll: Poll, control: &Mutex<Control>, stop: &AtomicBool, wake: &Signal) {
    let mut events = Events::with_capacity(256);
    loop {
        wake.clear();
        if stop.load(Ordering::Acquire) {
            return;
        }
        let sockets = events.iter().map(|event| event.token()).filter(|&token| token != OTHER);
        let mut control = control.lock();
        let due = control.step(sockets.map(|Token(id)| SocketId(id)));
        // For a device that was opened again. Until it works, every step reads the events anyway.
        let _ = control.ports.watch(|descriptor| watch(&poll, descriptor));
        drop(control);
        let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
        // A signal is the only failure that a valid epoll set has, and it leaves no events.
        let _ = poll.poll(&mut events, timeout);
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.wake.raise();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
