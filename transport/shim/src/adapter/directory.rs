//! How one context asks another about its XRC objects: a Unix socket named after the LID, and one
//! question on each connection. Both sides talk only to their own user.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use verbline_transport::device::*;

use super::domain::{DomainKey, QpAddress};
use super::{Adapter, progress};

/// How long the other side may take to speak.
const PATIENCE: Duration = Duration::from_secs(5);
/// Room for the longest question or answer.
const MESSAGE_LEN: usize = 128;

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Answered by a [`Receiver`].
    Receiver(QpNumber),
    /// Answered by the engine's number for the SRQ, if it is in that domain.
    Srq(SrqNumber, DomainKey),
    /// Answered by the number of a new receive QP that takes the place of `original` for `sender`.
    StandIn { original: QpAddress, sender: QpAddress, domain: DomainKey },
}

#[derive(Default, Serialize, Deserialize)]
pub struct Receiver {
    /// `None` if there is no such receive QP.
    pub domain: Option<DomainKey>,
    /// An engine number that no SRQ there has, for a send that has to fail.
    pub vanished_srq: SrqNumber,
}

fn socket_name(lid: Lid) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("verbline-shim/{}/{}", geteuid().as_raw(), lid.0))
}

/// One side of a connection to a process of the same user.
struct Line(UnixStream);

impl Line {
    fn new(stream: UnixStream) -> Option<Self> {
        stream.set_read_timeout(Some(PATIENCE)).ok()?;
        (socket_peercred(&stream).ok()?.uid == geteuid()).then_some(Self(stream))
    }

    /// A new socket's buffer always has room for one message.
    fn write(&mut self, message: &impl Serialize) -> Option<()> {
        let mut bytes = [0; MESSAGE_LEN];
        postcard::to_slice(message, &mut bytes).ok()?;
        // Unlike `write`, this does not raise SIGPIPE in a C program.
        rustix::net::send(&self.0, &bytes, rustix::net::SendFlags::NOSIGNAL).ok().map(drop)
    }

    fn read<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut bytes = [0; MESSAGE_LEN];
        self.0.read_exact(&mut bytes).ok()?;
        postcard::from_bytes(&bytes).ok()
    }
}

/// `None` if the answer is no, or if nobody gives one. The caller must not hold its own state,
/// since it may be asking itself, or a context that is asking it.
pub fn ask<Answer: DeserializeOwned>(lid: Lid, question: &Question) -> Option<Answer> {
    let mut line = Line::new(UnixStream::connect_addr(&socket_name(lid).ok()?).ok()?)?;
    line.write(question)?;
    line.read()
}

impl Adapter {
    pub(super) fn start_directory(self: &Arc<Self>) -> Result<()> {
        let listener = socket_name(self.port.address.lid)
            .and_then(|name| UnixListener::bind_addr(&name))
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .map_err(|error| DeviceError::os("listen for XRC senders", error))?;
        let adapter = self.clone();
        self.threads.spawn("verbs-directory", move || {
            let closing = &adapter.threads.closing;
            while !closing.is_ringing() {
                match listener.accept() {
                    Ok((stream, _)) => _ = adapter.answer(stream),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        progress::wait([listener.as_fd(), closing.as_fd()], None);
                    }
                    // Out of descriptors: the listener stays readable, so do not spin on it.
                    Err(_) => progress::wait([closing.as_fd()], Some(Duration::from_millis(50))),
                }
            }
        })
    }

    fn answer(&self, stream: UnixStream) -> Option<()> {
        let mut line = Line::new(stream)?;
        match line.read()? {
            Question::Receiver(number) => {
                line.write(&self.change(|state| state.describe_receiver(number))?)
            }
            Question::Srq(number, domain) => line.write(&self.lock().find_srq(number, domain)?),
            Question::StandIn { original, sender, domain } => {
                line.write(&self.change(|state| state.stand_in(original, sender, domain))?)
            }
        }
    }
}
