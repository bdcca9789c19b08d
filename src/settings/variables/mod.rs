//! The `VERBLINE_*` variables, by which an operator overrides what a program chose.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::process::{getegid, geteuid, getgid, getuid};

use super::text::{parse_bytes, parse_device, parse_duration};
use super::{PollMode, Settings, checked_address};
use crate::wire::name::Name;
use crate::{Error, ErrorKind, QpKind, SharedKey, Transport};

const PREFIX: &str = "VERBLINE_";
const KEY_FILE: &str = "KEY_FILE";
/// Read where the library is loaded.
const LIBIBVERBS: &str = "LIBIBVERBS";

/// An error says what the variable accepts.
type Parsed<T> = Result<T, String>;
type Setter = fn(&mut Settings, &str) -> Parsed<()>;

/// There is no `PORT` or `SERVICE_*`: Kubernetes sets those for a service named verbline.
const SETTERS: &[(&str, Setter)] = &[
    ("TRANSPORT", |to, text| transport(text).map(|value| to.transport = value)),
    ("QP", |to, text| qp(text).map(|value| to.qp = Some(value))),
    ("POLL", |to, text| poll_mode(text).map(|value| to.poll_mode = value)),
    ("DEVICE", |to, text| device(text).map(|value| (to.verbs.device, to.verbs.port) = value)),
    ("GID_INDEX", |to, text| gid_index(text).map(|value| to.verbs.gid_index = value)),
    ("DATA_PORT", |to, text| port(text).map(|value| to.tcp.port = value.try_into().ok())),
    ("NO_AUTH", |to, text| switch(text).map(|value| to.no_auth = value)),
    ("INSPECT", |to, text| switch(text).map(|value| to.inspect = value)),
    ("PACKING", |to, text| switch(text).map(|value| to.packing = value)),
    ("NAME", |to, text| name(text).map(|value| to.name = Some(value))),
    ("ADVERTISE", |to, text| address(text).map(|value| to.advertised = Some(value))),
    ("MAX_MESSAGE_LEN", |to, text| {
        size(text, 1..=Settings::MAX_MESSAGE_LEN).map(|value| to.max_message_len = value)
    }),
    ("SEND_BACKLOG", |to, text| {
        size(text, 0..=Settings::MAX_MESSAGE_LEN).map(|value| to.send_backlog = value)
    }),
    ("STREAM_WINDOW", |to, text| {
        size(text, 1..=Settings::MAX_WINDOW).map(|value| to.stream_window = value)
    }),
    ("MAX_PEERS", |to, text| {
        count(text, Settings::MAX_CONNECTIONS).map(|value| to.max_peers = value)
    }),
    ("MAX_CONNECTIONS", |to, text| {
        count(text, Settings::MAX_CONNECTIONS).map(|value| to.max_connections = value)
    }),
    ("MAX_CONNECTIONS_PER_PEER", |to, text| {
        count(text, Settings::MAX_CONNECTIONS).map(|most| to.max_connections_per_peer = Some(most))
    }),
    ("MAX_CALLS", |to, text| count(text, Settings::MAX_CALLS).map(|value| to.max_calls = value)),
    ("CALL_TIMEOUT", |to, text| time(text).map(|value| to.call_timeout = value)),
    ("CONNECT_TIMEOUT", |to, text| time(text).map(|value| to.connect_timeout = value)),
    ("PEER_TIMEOUT", |to, text| time(text).map(|value| to.peer_timeout = value)),
    ("STALL_TIMEOUT", |to, text| time(text).map(|value| to.stall_timeout = value)),
    ("IDLE_AFTER", |to, text| time(text).map(|value| to.idle_after = value)),
];

/// What a builder's method or a flag would lead one to write, and the name that is meant.
const GUESSES: &[(&str, &str)] = &[
    ("KEY", KEY_FILE),
    ("SHARED_KEY", KEY_FILE),
    ("KEY_PATH", KEY_FILE),
    ("POLL_MODE", "POLL"),
    ("QP_KIND", "QP"),
    ("QP_TYPE", "QP"),
    ("GID", "GID_INDEX"),
    ("NO_PACKING", "PACKING"),
    ("MAX_MESSAGE_SIZE", "MAX_MESSAGE_LEN"),
    ("MAX_MESSAGE_LENGTH", "MAX_MESSAGE_LEN"),
    ("TIMEOUT", "CALL_TIMEOUT"),
];

/// A variable whose name begins with `VERBLINE_`, in any case.
#[derive(Clone)]
pub(crate) struct Variable {
    pub name: String,
    value: OsString,
}

impl Variable {
    /// Those of this process. A set-user-ID or set-group-ID program has none, since its caller is
    /// not its operator.
    pub fn of_process() -> Vec<Self> {
        let trusted = getuid() == geteuid() && getgid() == getegid();
        Self::among(std::env::vars_os().filter(|_| trusted))
    }

    /// In the order of their names.
    pub fn among(
        pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Vec<Self> {
        let ours = pairs.into_iter().filter_map(|(name, value)| {
            let name = name.as_ref().to_string_lossy();
            let prefixed = name.get(..PREFIX.len())?.eq_ignore_ascii_case(PREFIX);
            prefixed.then(|| Self { name: name.into_owned(), value: value.as_ref().into() })
        });
        let mut ours: Vec<_> = ours.collect();
        ours.sort_by(|a, b| a.name.cmp(&b.name));
        ours
    }

    /// Says whether it changed a setting. One that is empty, or is nothing like a setting's name,
    /// does not: tests, scripts and container runtimes use the prefix too.
    pub fn apply(&self, settings: &mut Settings) -> Result<bool, Error> {
        let Self { name, value } = self;
        let short = name.strip_prefix(PREFIX);
        if short == Some(KEY_FILE) {
            return self.apply_key(settings).map(|()| true);
        }
        let Some((_, set)) = SETTERS.iter().find(|(known, _)| short == Some(known)) else {
            return match likely_meant(&name[PREFIX.len()..]) {
                Some(meant) if short != Some(meant) => Err(invalid(format!(
                    "{} is not a setting; write {PREFIX}{meant}, or unset it",
                    name.escape_debug()
                ))),
                _ => Ok(false),
            };
        };
        if value.is_empty() {
            return Ok(false);
        }
        let text = value.to_str().ok_or_else(|| "text in UTF-8".to_owned());
        let outcome = text.and_then(|text| set(settings, text.trim())).map(|()| true);
        outcome.map_err(|accepted| invalid(format!("{name} is {value:?}; it accepts {accepted}")))
    }

    /// An empty name is an error here, where a template's missing value would leave a node open.
    fn apply_key(&self, settings: &mut Settings) -> Result<(), Error> {
        let Self { name, value } = self;
        if value.is_empty() {
            return Err(invalid(format!("{name} is empty; it accepts the path of a key file")));
        }
        let key = SharedKey::from_file(value).map_err(|why| invalid(format!("{name}: {why}")))?;
        if settings.key.as_ref().is_some_and(|own| own.secret() != key.secret()) {
            return Err(invalid(format!(
                "{name} holds another key than the one that this program sets; \
                 unset it, or change the program's key"
            )));
        }
        settings.key = Some(key);
        Ok(())
    }
}

/// Without the value, which may be a secret under a mistaken name.
impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.name, f)
    }
}

impl Settings {
    /// With the variables that the builder was given, or else with those of the process.
    pub fn overridden(mut self) -> Result<Self, Error> {
        let choice_of_hardware = |settings: &Self| {
            (settings.transport, settings.verbs.device.clone(), settings.verbs.gid_index)
        };
        let before = choice_of_hardware(&self);
        for variable in self.variables.take().unwrap_or_else(Variable::of_process) {
            if variable.apply(&mut self)? {
                tracing::debug!(?variable, "the environment overrides a setting");
            }
        }
        // An operator who asks for TCP cannot take back a device that the program names, and one
        // who names a host's device does not mean to stop its programs that use no RDMA.
        let without_rdma = self.transport.is_some_and(|only| only != Transport::Rdma);
        if without_rdma && choice_of_hardware(&self) != before {
            self.verbs = Default::default();
        }
        Ok(self)
    }
}

/// The setting that this is a slip of the hand away from. Short names allow fewer slips.
fn likely_meant(written: &str) -> Option<&'static str> {
    let letters = |name: &str| name.replace(['_', '-'], "").to_ascii_uppercase();
    let names = SETTERS.iter().map(|&(name, _)| name).chain([KEY_FILE, LIBIBVERBS]);
    let spellings = names.map(|name| (name, name)).chain(GUESSES.iter().copied());
    let near = spellings.filter_map(|(spelling, meant)| {
        let slips = strsim::osa_distance(&letters(written), &letters(spelling));
        (slips <= (spelling.len() / 4).min(2)).then_some((slips, meant))
    });
    near.min().map(|(_, meant)| meant)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn one_of<T: Display + Copy>(text: &str, choices: [T; 3]) -> Parsed<T> {
    let chosen = choices.into_iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text));
    chosen.ok_or_else(|| format!("{}, {} or {}", choices[0], choices[1], choices[2]))
}

fn unless_auto<T>(text: &str, parsed: Parsed<T>) -> Parsed<Option<T>> {
    match text.eq_ignore_ascii_case("auto") {
        true => Ok(None),
        false => parsed.map(Some).map_err(|accepted| format!("auto, {accepted}")),
    }
}

fn transport(text: &str) -> Parsed<Option<Transport>> {
    unless_auto(text, one_of(text, Transport::ALL))
}

fn qp(text: &str) -> Parsed<QpKind> {
    one_of(text, [QpKind::Rc, QpKind::Ud, QpKind::Xrc])
}

fn poll_mode(text: &str) -> Parsed<PollMode> {
    one_of(text, [PollMode::Adaptive, PollMode::Busy, PollMode::Event])
}

fn device(text: &str) -> Parsed<(Option<String>, Option<u8>)> {
    let accepted = "or a name and perhaps a port from 1 to 255, such as mlx5_0 or mlx5_0:1";
    let named = unless_auto(text, parse_device(text).map_err(|_| accepted.into()))?;
    Ok(named.map_or((None, None), |(name, port)| (Some(name), port)))
}

fn gid_index(text: &str) -> Parsed<Option<u8>> {
    unless_auto(text, text.parse().map_err(|_| "or a number from 0 to 255".into()))
}

fn port(text: &str) -> Parsed<u16> {
    text.parse().map_err(|_| "a port from 1 to 65535, or 0 for any".into())
}

fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "0" | "off" | "false" | "no" => Ok(false),
        _ => Err("1, on, true or yes, and 0, off, false or no".into()),
    }
}

fn name(text: &str) -> Parsed<String> {
    let accepted = |_| format!("1 to {} bytes with no control character", Name::MAX_LEN);
    Name::check(text).map(|()| text.into()).map_err(accepted)
}

fn address(text: &str) -> Parsed<String> {
    let address = name(text).ok().and_then(|text| checked_address(text).ok());
    address.ok_or_else(|| "HOST:PORT, such as 192.0.2.1:7471 or [::1]:7471".into())
}

fn size(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    parse_bytes(text).ok().filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        format!("a size from {} to {} bytes, such as 4096 or 256KiB", range.start(), range.end())
    })
}

fn count(text: &str, most: usize) -> Parsed<usize> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("a whole number from 1 to {most}"))
}

fn time(text: &str) -> Parsed<Duration> {
    let never = text.eq_ignore_ascii_case("never").then_some(Duration::MAX);
    let time = never.or(parse_duration(text).ok()).filter(|&time| time >= Settings::SHORTEST_WAIT);
    time.ok_or_else(|| "a time of at least 1ms with its unit, such as 500ms or 2s, or never".into())
}

#[cfg(test)]
mod tests;
