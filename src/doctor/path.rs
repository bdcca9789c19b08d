//! The steps of a path after the handshake: choosing a transport, and proving that it carries data.
//!
//! Transports are taken in a node's order, each by name, so that none can hide behind a fallback.

use verbline_transport::device::{LinkLayer, LocalPort};

use super::finding::{Check, Finding, Severity};
use super::session::{self, Listener};
use super::sizes;
use super::trial::{self, Trial, Unconnected};
use crate::control::ports::open_device;
use crate::settings::Settings;
use crate::{ConnectOptions, ConnectionInfo, Error, ErrorKind, QpKind, Transport, Worker};

struct Path<'a> {
    listener: Listener,
    settings: &'a Settings,
    options: &'a ConnectOptions,
    findings: &'a mut Vec<Finding>,
}

/// What a transport would do to a connection.
#[derive(PartialEq, Eq)]
enum Verdict {
    Carries,
    FallsBack,
    Fails,
}

pub(super) fn walk(
    address: &str,
    settings: &Settings,
    options: &ConnectOptions,
    findings: &mut Vec<Finding>,
) {
    match session::meet(address, settings, findings) {
        Ok(listener) => Path { listener, settings, options, findings }.try_transports(),
        Err(fault) => findings.push(fault),
    }
}

impl Path<'_> {
    fn try_transports(&mut self) {
        let named = self.settings.transport;
        let mut rdma_failed = false;
        for transport in super::transports(self.settings) {
            let (mut worker, local) = match self.prepare(transport) {
                Ok(prepared) => prepared,
                Err(obstacle) if named.is_some() => {
                    return self.findings.push(Finding { severity: Severity::Fault, ..obstacle });
                }
                // Most peers are on other hosts, and that calls for no remedy.
                Err(obstacle) if transport == Transport::Shm => {
                    self.findings.push(Finding { remedy: None, ..obstacle });
                    continue;
                }
                Err(obstacle) => {
                    self.findings.push(obstacle);
                    continue;
                }
            };
            match self.try_connection(&mut worker, transport, &local) {
                Verdict::FallsBack => rdma_failed = true,
                Verdict::Carries if rdma_failed => {
                    return self.findings.push(Check::of("transport", transport).warning(
                        "fallback",
                        "connections wait for RDMA to fail, and then use TCP",
                        "mend the fault above; insist on the rdma transport to fail instead",
                    ));
                }
                Verdict::Carries | Verdict::Fails => return,
            }
        }
        if !rdma_failed {
            let (seen, remedy) = ("no transport reaches the peer", "mend one of those above");
            self.findings.push(Check::new("transport").fault("no-transport", seen, remedy));
        }
    }

    /// The error says why a node would pass the transport over without trying it.
    fn prepare(&self, transport: Transport) -> Result<(Worker, LocalPort), Finding> {
        let check = Check::of("transport", transport);
        let offer = self.listener.offers.iter().find(|offer| offer.transport == transport.into());
        let remote = offer.map(|offer| &offer.port);
        let opened =
            open_device(transport, self.settings).map_err(Error::unopened).and_then(|device| {
                let local = device.local_port(Some(self.listener.near));
                Ok((local.map_err(Error::device)?, device))
            });
        // RDMA that goes unused is worth a warning only if one of the two has it.
        let in_reach = opened.is_ok() || remote.is_some_and(Result::is_ok);
        let severity = match transport {
            Transport::Rdma if in_reach => Severity::Warning,
            _ => Severity::Note,
        };
        let lacking = |error: Error| {
            check.failed("unavailable-here", &error, "see this host's findings").at_most(severity)
        };
        let (local, device) = opened.map_err(lacking)?;
        let obstacle = match remote {
            None => check.fault(
                "not-offered",
                "the peer is set to another transport",
                "set both sides to the same one, or to auto",
            ),
            Some(Err(why)) => check.fault(
                "unavailable-on-peer",
                format_args!("on the peer, {why}"),
                "run `verbline doctor` there, as the listener's user",
            ),
            Some(Ok(remote)) => match device.check_reach(&local, &remote.address) {
                Err(error) if transport == Transport::Shm => {
                    check.fault("out-of-reach", error, "run both as one user on one host")
                }
                Err(error) => check.failed("out-of-reach", &error, "use TCP"),
                Ok(())
                    if self.settings.qp_for(self.options) == QpKind::Xrc
                        && !(device.info().xrc && remote.xrc) =>
                {
                    let seen = match (device.info().xrc, remote.xrc) {
                        (false, false) => "neither device has XRC",
                        (false, true) => "this side's device has no XRC",
                        (true, _) => "the peer's device has no XRC",
                    };
                    check.fault("no-xrc", seen, "use RC or UD")
                }
                Ok(()) => {
                    drop(device);
                    return Ok((trial::worker(self.settings, transport).map_err(lacking)?, local));
                }
            },
        };
        Err(obstacle.at_most(severity))
    }

    fn try_connection(
        &mut self,
        worker: &mut Worker,
        transport: Transport,
        local: &LocalPort,
    ) -> Verdict {
        let subject = format!("{transport} {}", self.settings.qp_for(self.options));
        let (address, timeout) = (self.listener.address, self.settings.connect_timeout);
        let first_packet = Check::of("first-packet", &subject);
        let Unconnected { error, agreed } =
            match Trial::connect(worker, address, self.options, timeout) {
                Ok(trial) => {
                    self.report_agreement(&subject, &trial.info);
                    self.findings.push(first_packet.passed("it arrived, and was answered"));
                    let finding = sizes::check(trial, &Check::of("full-packets", &subject));
                    let broken = finding.severity == Severity::Fault;
                    self.findings.push(finding);
                    return if broken { Verdict::Fails } else { Verdict::Carries };
                }
                Err(unconnected) => unconnected,
            };
        let lost_on_the_way = match error.kind() {
            ErrorKind::Transport => true,
            ErrorKind::Unreachable | ErrorKind::TimedOut => agreed.is_some(),
            _ => false,
        };
        let fault = match &agreed {
            Some(info) => {
                self.report_agreement(&subject, info);
                match lost_on_the_way {
                    true => self.explain_silence(&first_packet, info, local),
                    false => first_packet.fault("connection-lost", &error, sizes::SEE_THE_LOG),
                }
            }
            None => {
                let name = match error.kind() {
                    ErrorKind::Unreachable => "not-polled",
                    ErrorKind::WrongPeer => "wrong-peer",
                    _ => "set-up-failed",
                };
                Check::of("transport", &subject).failed(name, &error, sizes::SEE_THE_LOG)
            }
        };
        self.findings.push(fault);
        match lost_on_the_way && transport == Transport::Rdma {
            true => Verdict::FallsBack,
            false => Verdict::Fails,
        }
    }

    fn report_agreement(&mut self, subject: &str, info: &ConnectionInfo) {
        let gids = info.gids.map(|[ours, theirs]| format!(", from GID {ours} to GID {theirs}"));
        let seen = format!("agreed with worker {}{}", info.peer_worker, gids.unwrap_or_default());
        self.findings.push(Check::of("transport", subject).passed(seen));
        let Some([ours, theirs]) = info.mtus.map(|mtus| mtus.map(|mtu| mtu.bytes())) else {
            return;
        };
        let check = Check::of("peer-mtu", subject);
        self.findings.push(match ours == theirs {
            true => check.passed(format_args!("both ports have {ours}")),
            false => check.warning(
                "mtu-mismatch",
                format_args!(
                    "this port has {ours} and the peer's {theirs}, so both use {}",
                    ours.min(theirs)
                ),
                format_args!(
                    "raise the MTU {}, and on the switches between",
                    if ours < theirs { "here" } else { "on the peer" }
                ),
            ),
        });
    }

    /// The listener's worker has just answered the set-up, so it is the path that is silent.
    fn explain_silence(&self, check: &Check, info: &ConnectionInfo, local: &LocalPort) -> Finding {
        let session = [self.listener.near, self.listener.address.ip().to_canonical()];
        let [near, far] = session;
        let on_roce = local.address.link_layer == LinkLayer::Ethernet;
        match (info.transport, info.gids.map(|gids| gids.map(|gid| gid.to_ip()))) {
            (Transport::Rdma, Some(gids)) if on_roce && gids == session => check.fault(
                "roce-blocked",
                format_args!("TCP passes between {near} and {far}, but RoCE does not"),
                "let UDP port 4791 through both ways, in each host's firewall and on the switches",
            ),
            (Transport::Rdma, Some([ours, theirs])) if on_roce => check.fault(
                "gid-unreachable",
                format_args!(
                    "nothing passes between the GIDs {ours} and {theirs}, which are not the \
                     addresses that TCP took"
                ),
                "dial the address of the peer's RDMA interface, or choose devices and GIDs on one network; \
                 then check that UDP port 4791 is let through",
            ),
            (Transport::Rdma, _) => check.fault(
                "no-first-packet",
                "nothing passes between the two ports",
                "check that they are on one fabric, and in one partition at P_Key index 0",
            ),
            (Transport::Tcp, _) => check.fault(
                "data-port-blocked",
                format_args!("the session reaches {far}, but data does not"),
                match info.qp {
                    QpKind::Ud => "set a data port on both sides, and let UDP through to each",
                    _ => "set a data port on the listener, and let TCP through to it",
                },
            ),
            (Transport::Shm, _) => {
                check.fault("no-first-packet", "the peer did not answer it", sizes::SEE_THE_LOG)
            }
        }
    }
}
