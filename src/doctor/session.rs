//! The steps of a path up to the end of the handshake.
//!
//! They are taken one by one on a plain socket, with a node's own handshake, so that a failure is
//! known by where it happens. The session is never confirmed, so the listener's workers see nothing.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::finding::{Check, Finding};
use crate::environment::{Environment, System};
use crate::proto::channel::{Channel, Side};
use crate::proto::handshake::{Handshake, Opening, Progress};
use crate::settings::Settings;
use crate::wire::control::{Greeting, Introduction, NodeId, Offer, VERSIONS, Welcome};
use crate::wire::name::Name;
use crate::{Error, ErrorKind};

/// A node that has let us in.
pub(super) struct Listener {
    pub address: SocketAddr,
    /// Our end of the way to it.
    pub near: IpAddr,
    pub offers: Vec<Offer>,
}

/// Adds a finding for each step that passes. The error is that of the step that fails.
pub(super) fn meet(
    address: &str,
    settings: &Settings,
    findings: &mut Vec<Finding>,
) -> Result<Listener, Finding> {
    let candidates = resolve(address, settings.connect_timeout)?;
    findings.push(Check::new("resolve").passed(listed(&candidates)));
    let (mut stream, near, address) = connect(&candidates, settings.connect_timeout)?;
    findings.push(Check::new("connect").passed(format_args!("from {near} to {address}")));
    let offers = shake_hands(&mut stream, settings, findings)?.offers;
    Ok(Listener { address, near, offers })
}

fn listed(addresses: &[SocketAddr]) -> String {
    addresses.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(", ")
}

fn resolve(address: &str, timeout: Duration) -> Result<Vec<SocketAddr>, Finding> {
    if let Ok(address) = address.parse() {
        return Ok(vec![address]);
    }
    let (check, name) = (Check::new("resolve"), address.to_owned());
    // A lookup cannot be interrupted, so a slow one is left to finish alone.
    let (sender, answer) = mpsc::channel();
    std::thread::Builder::new()
        .name("verbline-lookup".into())
        .spawn(move || sender.send(name.to_socket_addrs().map(Vec::from_iter)))
        .map_err(|error| local_failure(&check, &Error::no_thread("start a name lookup", error)))?;
    match answer.recv_timeout(timeout) {
        Ok(Ok(addresses)) => Ok(addresses),
        Ok(Err(error)) => Err(check.fault("unknown-host", error, "check the host name")),
        Err(_) => Err(check.fault(
            "lookup-timeout",
            format_args!("no answer about {address} in {timeout:?}"),
            "check the name servers in /etc/resolv.conf, or give an IP address",
        )),
    }
}

fn local_failure(check: &Check, error: &Error) -> Finding {
    check.failed("local-failure", error, "check this process's limits and sandbox")
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
}

/// Tries the addresses in order under one deadline, as a node does.
fn connect(
    candidates: &[SocketAddr],
    timeout: Duration,
) -> Result<(TcpStream, IpAddr, SocketAddr), Finding> {
    use io::ErrorKind::*;
    let deadline = Instant::now() + timeout;
    let (mut error, mut tried) = (io::Error::from(AddrNotAvailable), 0);
    while let Some(&address) = candidates.get(tried).filter(|_| error.kind() != TimedOut) {
        tried += 1;
        let attempt = time_left(deadline)
            .and_then(|left| TcpStream::connect_timeout(&address, left))
            .and_then(|stream| Ok((stream.local_addr()?.ip().to_canonical(), stream)));
        match attempt {
            Ok((near, stream)) => return Ok((stream, near, address)),
            Err(latest) => error = latest,
        }
    }
    let (check, tried) = (Check::new("connect"), listed(&candidates[..tried]));
    Err(match error.kind() {
        ConnectionRefused => check.fault(
            "no-listener",
            format_args!("the connection to {tried} was refused"),
            "start a listener there, or check the port and the address that it is bound to",
        ),
        TimedOut => check.fault(
            "connect-timeout",
            format_args!("no answer from {tried} in {timeout:?}"),
            "check that the host is up, and let that TCP port through every firewall",
        ),
        HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable => check.fault(
            "no-route",
            format_args!("{tried}: {error}"),
            "check the address, that the host is up, and `ip route get` for it",
        ),
        _ => local_failure(&check, &Error::os(format!("connect to {tried}"), error)),
    })
}

/// Why a handshake stopped.
enum Stop {
    Socket(io::Error),
    Verdict(Error),
}

fn shake_hands(
    stream: &mut TcpStream,
    settings: &Settings,
    findings: &mut Vec<Finding>,
) -> Result<Greeting, Finding> {
    let mut channel = Channel::new(Side::Dialler);
    let mut handshake = Handshake::begin(&mut channel, opening(settings));
    let outcome = exchange(stream, &mut channel, &mut handshake, settings);
    let greeted = handshake.claimed_peer().is_some();

    let [protocol, key, admission] = ["handshake", "key", "admission"].map(Check::new);
    let understood = protocol.passed("a Verbline node that shares a protocol version");
    let key_passed = key.passed(match settings.key {
        Some(_) => "both sides have the same one",
        None => "neither side has one",
    });
    let error = match outcome {
        Ok((peer, welcome)) => {
            let name = welcome.introduction.name.map(|name| format!(", named {name:?}"));
            let node = crate::NodeId(peer.node.0);
            let admitted = admission.passed(format!("by node {node}{}", name.unwrap_or_default()));
            findings.extend([understood, key_passed, admitted]);
            return Ok(peer);
        }
        Err(Stop::Socket(error)) => return Err(silence(&protocol, &error, settings)),
        Err(Stop::Verdict(error)) => error,
    };
    Err(match (error.kind(), greeted) {
        (ErrorKind::Unauthenticated, _) => {
            findings.push(understood);
            let (name, seen) = match (greeted, &settings.key) {
                (true, _) => ("wrong-key", "the listener's key is not the same as ours"),
                (false, None) => ("key-missing", "the listener has a key and this side has none"),
                (false, Some(_)) => ("key-unused", "this side has a key and the listener has none"),
            };
            key.fault(name, seen, "give both sides the same key file")
        }
        (ErrorKind::Refused, false) => protocol.failed("version-mismatch", &error, "upgrade"),
        // A crowded listener refuses before it has looked at the key.
        (ErrorKind::Refused, true) => {
            findings.push(understood);
            admission.fault("not-admitted", error, "see the listener's `admit` hook and limits")
        }
        (_, false) => protocol.failed("not-verbline", &error, "check the port"),
        (_, true) => protocol.fault("handshake-broken", error, "see the listener's log"),
    })
}

fn silence(check: &Check, error: &io::Error, settings: &Settings) -> Finding {
    match error.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => check.fault(
            "handshake-timeout",
            format_args!("the port is open, but no answer came in {:?}", settings.connect_timeout),
            "check that the port is Verbline's, and that its process is not stopped",
        ),
        _ => check.fault(
            "handshake-broken",
            format_args!("the other side left during the handshake: {error}"),
            "check that the port is Verbline's, and any proxy in front of it",
        ),
    }
}

fn opening(settings: &Settings) -> Opening {
    let random = || [System.random(), System.random()];
    let greeting = Greeting {
        versions: VERSIONS,
        features: 0,
        node: NodeId(random()),
        nonce: random(),
        has_key: settings.key.is_some(),
        peer_timeout_ms: settings.peer_timeout.as_millis() as u64,
        offers: Vec::new(),
    };
    // The listener's hook may go by the name.
    let name = settings.name.as_deref().and_then(|name| Name::new(name).ok());
    Opening { greeting, introduction: Introduction { name, address: None } }
}

fn exchange(
    stream: &mut TcpStream,
    channel: &mut Channel,
    handshake: &mut Handshake,
    settings: &Settings,
) -> Result<(Greeting, Welcome), Stop> {
    let deadline = Instant::now() + settings.connect_timeout;
    loop {
        let progress = handshake.advance(channel, settings.key.as_ref()).map_err(Stop::Verdict)?;
        if let Some(Progress::Welcomed(peer, welcome)) = progress {
            return Ok((peer, welcome));
        }
        match write_and_read(stream, channel, deadline) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => outcome.map_err(Stop::Socket)?,
        }
    }
}

fn write_and_read(
    stream: &mut TcpStream,
    channel: &mut Channel,
    deadline: Instant,
) -> io::Result<()> {
    stream.set_write_timeout(Some(time_left(deadline)?))?;
    // If this fails, reading tells why, after whatever the listener said last.
    let _ = stream.write_all(&std::mem::take(&mut channel.output));
    stream.set_read_timeout(Some(time_left(deadline)?))?;
    let mut bytes = [0; 4096];
    let len = stream.read(&mut bytes)?;
    channel.input.extend_from_slice(&bytes[..len]);
    if len == 0 { Err(io::Error::other("its socket closed")) } else { Ok(()) }
}
