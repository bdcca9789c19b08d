//! Checks a host, or the path to a node, and says how to mend what is wrong.
//!
//! ```
//! use verbline::doctor::{Doctor, Severity};
//!
//! for finding in Doctor::new(&verbline::Worker::builder()).check_host() {
//!     if finding.severity >= Severity::Warning {
//!         println!("{}: {}; {}", finding.name, finding.seen, finding.remedy.unwrap_or_default());
//!     }
//! }
//! ```

mod finding;
mod loopback;
mod path;
mod process;
mod rdma;
mod session;
mod sizes;
mod trial;

use std::fmt::Display;
use std::time::Duration;

use self::finding::Check;
pub use self::finding::{Finding, Severity};
use crate::settings::{Settings, Variable, checked_address};
use crate::{Builder, ConnectOptions, Error, Transport};

const LONGEST_DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Finds out what a node with certain settings would meet. Its checks block the calling thread.
#[derive(Clone, Debug)]
pub struct Doctor {
    settings: Settings,
    /// What reading them showed.
    about_settings: Vec<Finding>,
}

impl Doctor {
    /// Takes the builder's settings, with their `VERBLINE_*` overrides. A bad one becomes a
    /// finding, and the other checks go on without it.
    pub fn new<T>(builder: &Builder<T>) -> Self {
        let mut about_settings = Vec::new();
        let mut settings = effective(builder.settings.clone(), &mut about_settings);
        settings.connect_timeout = settings.connect_timeout.min(LONGEST_DEFAULT_TIMEOUT);
        Self { settings, about_settings }
    }

    /// How long each step may wait for an answer. The default is the
    /// [`connect_timeout`](Builder::connect_timeout), or a minute if that is longer.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout =
            timeout.clamp(Duration::from_millis(1), Settings::LONGEST_WAIT);
        self
    }

    /// Checks the settings, the RDMA stack and this process's limits, and then makes calls through
    /// each transport on each kind of QP. None of those leaves the host.
    pub fn check_host(&self) -> Vec<Finding> {
        let (mut findings, has_rdma) = self.look_around();
        loopback::check(&self.settings, has_rdma, &mut findings);
        findings
    }

    /// Checks the host without those calls, and then takes each step to the node at `host:port`
    /// until one fails. If RDMA fails, it goes on over TCP where a node would.
    ///
    /// Any listener will do. Its [hook](Builder::admit) is asked once, and again for each transport
    /// that is tried. Its program sees a connection open and close, and no message or request.
    /// Full packets are sent only towards it, so check from there too.
    ///
    /// # Errors
    ///
    /// If the address is malformed. Whatever else goes wrong is a finding.
    pub fn check_path(
        &self,
        address: impl Display,
        options: &ConnectOptions,
    ) -> Result<Vec<Finding>, Error> {
        let address = checked_address(address)?;
        let (mut findings, _) = self.look_around();
        path::walk(&address, &self.settings, options, &mut findings);
        Ok(findings)
    }

    /// Also says whether RDMA should work.
    fn look_around(&self) -> (Vec<Finding>, bool) {
        let (mut findings, mut device) = (self.about_settings.clone(), None);
        if self.settings.transport.is_none_or(|only| only == Transport::Rdma) {
            device = rdma::check(&self.settings, &mut findings);
            let memlock = process::memlock(device.is_some());
            let fork = device.as_ref().map(|_| process::fork());
            let can_pin = memlock.severity < Severity::Fault;
            findings.extend([Some(memlock), fork].into_iter().flatten());
            device = device.filter(|_| can_pin);
        }
        findings.push(process::cores());
        findings.extend(device.as_ref().map(process::numa));
        (findings, device.is_some())
    }
}

/// What a node would run with, less whatever would stop it. No variable is left to read.
fn effective(mut settings: Settings, findings: &mut Vec<Finding>) -> Settings {
    let (check, mut trial, mut overrides) = (Check::new("settings"), settings.clone(), Vec::new());
    for variable in settings.variables.take().unwrap_or_else(Variable::of_process) {
        match variable.apply(&mut trial) {
            Ok(applies) => overrides.extend(applies.then_some(variable)),
            Err(error) => {
                let check = Check::of("settings", variable.name.escape_debug());
                findings.push(check.failed("bad-setting", &error, "correct or unset it"));
            }
        }
    }
    let names: Vec<_> = overrides.iter().map(|variable| variable.name.as_str()).collect();
    let passed = check.passed(match names.is_empty() {
        true => "no variable overrides them".to_owned(),
        false => format!("overridden by {}", names.join(", ")),
    });
    settings.variables = Some(overrides);
    let key = trial.key;
    let settings = settings.overridden().and_then(|it| it.validated(1)).unwrap_or_else(|error| {
        findings.push(check.failed("bad-setting", &error, "correct it"));
        Settings { key, ..Settings::default() }
    });
    if findings.is_empty() {
        findings.push(passed);
    }
    Settings { variables: Some(Vec::new()), inspect: false, ..settings }
}

/// The transports that a node would consider, best first.
fn transports(settings: &Settings) -> impl Iterator<Item = Transport> + use<> {
    let named = settings.transport;
    Transport::ALL.into_iter().filter(move |&each| named.is_none_or(|only| only == each))
}
