//! The thread that drives the engine while the program computes, blocks or polls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use verbline_transport::device::*;

use super::{Adapter, State, receive};

/// An eventfd that wakes a thread, and costs no system call while it is already ringing.
pub struct Doorbell {
    descriptor: OwnedFd,
    ringing: AtomicBool,
}

impl Doorbell {
    pub fn new() -> Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| DeviceError::os("make an eventfd", error))?;
        Ok(Self { descriptor, ringing: AtomicBool::new(false) })
    }

    pub fn ring(&self) {
        if !self.ringing.swap(true, Ordering::SeqCst) {
            // It could fail only by overflowing, and is then readable anyway.
            let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
        }
    }

    pub fn is_ringing(&self) -> bool {
        self.ringing.load(Ordering::SeqCst)
    }

    /// Must precede the work that the ringing asked for.
    fn silence(&self) {
        if rustix::io::read(&self.descriptor, &mut [0; 8]).is_ok() {
            self.ringing.store(false, Ordering::SeqCst);
        }
    }
}

/// Waits until one of the descriptors is readable, the time is up or a signal interrupts.
pub fn wait<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Option<Duration>) {
    let readable = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
    let mut set: Vec<_> = descriptors.into_iter().map(readable).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    // Every caller looks again at what it waits for.
    let _ = poll(&mut set, timeout.as_ref());
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// The threads of one adapter.
pub struct Threads {
    /// Rung once, and never silenced.
    pub closing: Doorbell,
    running: Mutex<Vec<JoinHandle<()>>>,
}

impl Threads {
    pub fn new() -> Result<Self> {
        Ok(Self { closing: Doorbell::new()?, running: Mutex::default() })
    }

    pub fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
        let spawn = || std::thread::Builder::new().name(name.into()).spawn(run);
        let thread = without_signals(spawn).map_err(|e| DeviceError::os("start a thread", e))?;
        self.running.lock().push(thread);
        Ok(())
    }

    pub fn stop(&self) {
        self.closing.ring();
        for thread in self.running.lock().drain(..) {
            // A panic has been printed already, and closing goes on without the thread.
            let _ = thread.join();
        }
    }
}

/// A thread inherits its creator's mask, and the program's signals are not for ours.
fn without_signals<T>(spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    // SAFETY: zero is a value of `sigset_t`, and each call is given pointers to live ones.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}

impl Adapter {
    pub(super) fn start_progress(self: &Arc<Self>) -> Result<()> {
        let engine = self.lock().engine.descriptor().map(|shared| shared.try_clone_to_owned());
        let engine = engine.transpose().map_err(|e| DeviceError::os("copy a descriptor", e))?;
        let adapter = self.clone();
        self.threads.spawn("verbs-progress", move || adapter.run(engine.as_ref()))
    }

    fn run(&self, engine: Option<&OwnedFd>) {
        let doorbells = [self.doorbell.as_fd(), self.threads.closing.as_fd()];
        let sources = [engine.map(AsFd::as_fd), self.device.event_descriptor()];
        while !self.threads.closing.is_ringing() {
            self.doorbell.silence();
            let turn = self.lock().turn();
            match turn {
                Ok(timeout) => wait(sources.into_iter().flatten().chain(doorbells), timeout),
                Err(_) => return self.lock().events.raise_for_device(EventKind::DeviceFatal),
            }
        }
    }
}

impl State {
    /// Does what is due, and returns how long the thread may sleep.
    fn turn(&mut self) -> Result<Option<Duration>> {
        self.engine.take_notifications()?;
        self.engine.arm()?;
        // An event such as LAST_WQE_REACHED must not overtake the completions before it.
        let events: Vec<_> =
            std::iter::from_fn(|| self.device.next_event().transpose()).collect::<Result<_>>()?;
        let found = self.empty_engine()?;
        for event in events {
            self.disarm_srq(event);
            self.events.forward(event);
        }
        // This also acknowledges what arrived, before a program that sees it can exit.
        let timeout = self.engine.prepare_sleep().into_iter().chain(self.release_failures()).min();
        Ok(if found { Some(Duration::ZERO) } else { timeout })
    }

    /// Sorts the engine's completions into the program's CQs, and says whether there were any.
    /// It ends because the program cannot post while the state is locked.
    pub(super) fn empty_engine(&mut self) -> Result<bool> {
        let mut batch = [Completion::default(); 64];
        let mut found = false;
        loop {
            let count = self.engine.poll(&mut batch)?;
            for completion in &batch[..count] {
                if receive::is_receive(completion.wr_id) {
                    self.complete_receive(completion);
                } else {
                    self.complete_send(completion);
                }
            }
            found |= count > 0;
            if count < batch.len() {
                return Ok(found);
            }
        }
    }
}
