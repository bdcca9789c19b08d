//! A worker calls itself, through each transport and on each kind of QP.

use super::finding::{Check, Finding, Severity};
use super::trial::{self, METHOD, Trial};
use crate::control::ports::open_device;
use crate::settings::Settings;
use crate::{ConnectOptions, Error, ErrorKind, QpKind, SharedKey, Transport, Worker};

/// One that goes inline, and one of several full packets.
const SIZES: [usize; 2] = [32, 20_000];

pub(super) fn check(settings: &Settings, has_rdma: bool, findings: &mut Vec<Finding>) {
    for transport in super::transports(settings) {
        let check = Check::of("loopback", transport);
        if transport == Transport::Rdma && !has_rdma {
            findings.push(check.note("not-tested", "RDMA cannot be used, as said above"));
        } else if let Err(error) = check_transport(settings, transport, findings) {
            findings.push(check.failed("loopback-failed", &error, remedy(transport)));
        }
    }
}

fn check_transport(
    settings: &Settings,
    transport: Transport,
    findings: &mut Vec<Finding>,
) -> Result<(), Error> {
    let settings = private(settings)?;
    let device = open_device(transport, &settings).map_err(Error::unopened)?.info().clone();
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        let check = Check::of("loopback", format_args!("{transport} {qp}"));
        if qp == QpKind::Xrc && !device.xrc {
            let seen = format!("{} has no XRC", device.name);
            findings.push(check.fault("no-xrc", seen, "use RC or UD").at_most(Severity::Note));
            continue;
        }
        // A worker for each, since a low memlock limit has room for only one kind's buffers.
        let mut worker = trial::worker(&settings, transport)?;
        findings.push(match echo(&mut worker, qp, &settings) {
            Ok(()) => check.passed(format_args!(
                "{} and {} bytes came back intact through {}",
                SIZES[0], SIZES[1], device.name
            )),
            Err(error) => check.failed("loopback-failed", &error, remedy(transport)),
        });
    }
    Ok(())
}

/// The same device and timeout, for a node that nobody else can join and that takes no port which
/// a running service may have.
fn private(settings: &Settings) -> Result<Settings, Error> {
    let mut secret = [0; 32];
    verbline_transport::fill_random(&mut secret).map_err(|error| Error::os("make a key", error))?;
    Ok(Settings {
        variables: Some(Vec::new()),
        verbs: settings.verbs.clone(),
        connect_timeout: settings.connect_timeout,
        key: Some(SharedKey::new(secret)?),
        ..Settings::default()
    })
}

fn echo(worker: &mut Worker, qp: QpKind, settings: &Settings) -> Result<(), Error> {
    worker.serve(METHOD)?;
    let (address, options) = (worker.listen("127.0.0.1:0")?, ConnectOptions::new().qp(qp));
    let mut trial = Trial::connect(worker, address, &options, settings.connect_timeout)
        .map_err(|unconnected| unconnected.error)?;
    for size in SIZES {
        let request: Vec<_> = (0..=250).cycle().take(size).collect();
        if trial.call(&request)? != request {
            let message = format!("{size} bytes came back changed");
            return Err(Error::new(ErrorKind::Transport, message));
        }
    }
    trial.close();
    Ok(())
}

fn remedy(transport: Transport) -> &'static str {
    match transport {
        Transport::Shm => "let this process use memfds and abstract Unix sockets",
        Transport::Rdma => "see `dmesg` and `verbline watch` for the driver's side of it",
        Transport::Tcp => "bring the interface lo up, and let TCP and UDP through on it",
    }
}
