//! Receipts that wait for a reply to travel with, and the port's sending of those that are left.
//!
//! A program may take a message and then not poll for minutes, and its sender must not think it
//! stalled. Leaving the receipt corked in the kernel would do, but costs each message a system call.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::output::Output;
use crate::soft::timer::Timer;

const SWEEP_AFTER: Duration = Duration::from_millis(200);

/// A stream's socket. While it holds receipts the port may write to it, and the engine may not.
#[derive(Debug)]
pub(super) struct SharedSocket {
    pub socket: TcpStream,
    held: Mutex<Held>,
}

#[derive(Debug, Default)]
struct Held {
    bytes: Vec<u8>,
    listed: bool,
}

impl SharedSocket {
    pub fn new(socket: TcpStream) -> Arc<Self> {
        Arc::new(Self { socket, held: Mutex::default() })
    }

    /// All that comes before the receipt in the stream must have been written or be held.
    #[inline]
    pub fn hold(self: &Arc<Self>, receipt: &[u8], sweeper: &Sweeper) {
        let mut held = self.held.lock();
        held.bytes.extend_from_slice(receipt);
        if !std::mem::replace(&mut held.listed, true) {
            drop(held);
            sweeper.list(Arc::downgrade(self));
        }
    }

    /// Takes back whatever the port has not written.
    #[inline]
    pub fn reclaim(&self, output: &mut Output) {
        let mut held = self.held.lock();
        output.push(&held.bytes);
        held.bytes.clear();
    }

    /// Returns whether it must be swept again.
    fn sweep(&self) -> bool {
        let mut held = self.held.lock();
        if !held.bytes.is_empty() {
            match send(&self.socket, &held.bytes, SendFlags::NOSIGNAL) {
                Ok(len) => drop(held.bytes.drain(..len)),
                Err(Errno::AGAIN) => {}
                // The engine will find the same failure.
                Err(_) => held.listed = false,
            }
        }
        held.listed &= !held.bytes.is_empty();
        held.listed
    }
}

/// The sockets that have held a receipt since the last sweep.
#[derive(Debug)]
pub(super) struct Sweeper {
    listed: Mutex<Vec<Weak<SharedSocket>>>,
    timer: Timer,
}

impl Sweeper {
    pub fn new(epoll: &OwnedFd, key: u64) -> io::Result<Self> {
        Ok(Self { listed: Mutex::default(), timer: Timer::new(epoll, key)? })
    }

    #[cold]
    fn list(&self, socket: Weak<SharedSocket>) {
        let mut listed = self.listed.lock();
        if listed.is_empty() {
            self.timer.set(Some(SWEEP_AFTER));
        }
        listed.push(socket);
    }

    /// Call when its key is ready.
    pub fn sweep(&self) {
        // Taken out first, so that no engine waits for the whole sweep.
        let due: Vec<_> = {
            let mut listed = self.listed.lock();
            self.timer.set(None);
            listed.drain(..).collect()
        };
        let unfinished = |socket: &Weak<SharedSocket>| socket.upgrade().is_some_and(|s| s.sweep());
        due.into_iter().filter(unfinished).for_each(|socket| self.list(socket));
    }
}
