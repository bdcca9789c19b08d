//! A TCP proxy for sessions, which can fall silent or answer late.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

#[derive(Default)]
struct State {
    silent: AtomicBool,
    dropped: AtomicBool,
    late_replies: AtomicUsize,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<State>,
}

impl Proxy {
    /// For the sockets whose numbers are `late`, the target's reply is held until the dialler has
    /// given up.
    pub fn start(target: &str, late: fn(usize) -> bool) -> Self {
        let target: SocketAddr = target.parse().unwrap();
        // On the target's own address, since that is where TCP's data is sent.
        let listener = TcpListener::bind((target.ip(), 0)).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = Arc::clone(&proxy.state);
        thread::spawn(move || {
            let sockets = listener.incoming().take_while(|_| !state.dropped.load(SeqCst));
            for (nth, near) in sockets.enumerate() {
                if let (Ok(near), Ok(far)) = (near, TcpStream::connect(target)) {
                    let state = Arc::clone(&state);
                    thread::spawn(move || state.join(&near, &far, late(nth)));
                }
            }
        });
        proxy
    }

    /// From now on it passes nothing on, not even the end of a socket.
    pub fn fall_silent(&self) {
        self.state.silent.store(true, SeqCst);
    }

    pub fn late_replies(&self) -> usize {
        self.state.late_replies.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.dropped.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

impl State {
    fn join(&self, near: &TcpStream, far: &TcpStream, late: bool) {
        if late {
            self.pump(near, far);
            self.late_replies.fetch_add(1, SeqCst);
            self.forward(far, near);
        } else {
            thread::scope(|scope| {
                scope.spawn(|| self.forward(near, far));
                self.forward(far, near);
            });
        }
    }

    fn forward(&self, from: &TcpStream, to: &TcpStream) {
        self.pump(from, to);
        if !self.silent.load(SeqCst) {
            let _ = to.shutdown(Shutdown::Write);
        }
    }

    fn pump(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let _ = to.set_nodelay(true);
        let mut bytes = [0; 4096];
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            if !self.silent.load(SeqCst) && to.write_all(&bytes[..len]).is_err() {
                return;
            }
        }
    }
}
