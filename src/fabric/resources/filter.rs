//! Choosing rows by their fields, in the notation of `rdma resource show`.

use std::ops::RangeInclusive;
use std::path::Path;

use super::{ResourceKind, Row, Value, invalid, kernel};
use crate::inspect::{ConnectionState, QpPhase, Vocabulary, Wait};
use crate::{Error, ErrorKind};

/// A row must pass them all.
#[derive(Clone, Debug, Default)]
pub(super) struct Filters(Vec<(String, Wanted)>);

#[derive(Clone, Debug)]
enum Wanted {
    Numbers(Vec<RangeInclusive<u64>>),
    Words(Vec<String>),
    Link(String, Ports),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ports {
    Any,
    /// For a QP that has not been given one yet.
    Unbound,
    Only(u8),
}

/// The names of the filters that take numbers, and of those that take text.
fn names(kind: Option<ResourceKind>) -> (&'static str, &'static str) {
    use ResourceKind::*;
    match kind {
        None => ("pid", ""),
        Some(Pd) => ("pid pdn users ctxn", "comm node"),
        Some(Cq) => ("pid cqn cqe users ctxn worker core", "poll-ctx comm node"),
        Some(Qp) => (
            "pid lqpn rqpn rq-psn sq-psn pdn worker core sends credits",
            "type state path-mig-state comm node peer peer-name drain",
        ),
        Some(CmId) => {
            ("pid cm-idn lqpn src-port dst-port", "qp-type state ps src-addr dst-addr comm")
        }
        Some(Mr) => ("pid mrn rkey lkey mrlen pdn worker core", "comm node purpose"),
        Some(Ctx) => ("pid ctxn", "comm node"),
        Some(Srq) => ("pid srqn lqpn pdn cqn worker core", "type comm node serves"),
        Some(Conn) => (
            "pid id lqpn worker core sends credits",
            "transport type state comm node peer peer-name waiting-for",
        ),
    }
}

/// A mistyped word must not look like an idle host.
fn check_words(kind: ResourceKind, name: &str, words: &[String]) -> Result<(), Error> {
    let known = match (kind, name) {
        (_, "drain") => QpPhase::WORDS.to_vec(),
        (_, "waiting-for") => Wait::WORDS.to_vec(),
        (_, "purpose") => vec!["send", "receive"],
        (_, "transport") => vec!["shm", "rdma", "tcp"],
        (_, "serves") | (ResourceKind::Conn, "type") => vec!["RC", "UD", "XRC"],
        (ResourceKind::Conn, "state") => ConnectionState::WORDS.to_vec(),
        _ => kernel::words(kind, name).unwrap_or_default(),
    };
    let is_known = |word: &&String| known.iter().any(|each| each.eq_ignore_ascii_case(word));
    match words.iter().find(|word| !known.is_empty() && !is_known(word)) {
        Some(word) => Err(invalid(format_args!("{name} takes {}, not {word:?}", known.join(", ")))),
        None => Ok(()),
    }
}

impl Filters {
    pub fn add(&mut self, kind: Option<ResourceKind>, name: &str, text: &str) -> Result<(), Error> {
        let (numbers, words) = names(kind);
        let among = |names: &str| names.split_whitespace().any(|each| each == name);
        let (wanted, expected) = if among("dev link") {
            (link(text), "a device and perhaps a port, such as mlx5_0 or mlx5_0/1")
        } else if among(numbers) {
            let ranges = text.split(',').map(range).collect::<Option<_>>();
            (ranges.map(Wanted::Numbers), "numbers and rising ranges, such as 5-7,9")
        } else if among(words) {
            let words = text.split(',').map(|word| (!word.is_empty()).then(|| word.to_owned()));
            (words.collect::<Option<_>>().map(Wanted::Words), "words with commas between")
        } else {
            let what = kind.map_or("the summary", ResourceKind::name);
            let all = format!("dev link {numbers} {words}").trim_end().replace(' ', ", ");
            return Err(invalid(format_args!("{what} has no filter {name:?}; use one of {all}")));
        };
        let wanted =
            wanted.ok_or_else(|| invalid(format_args!("{name} takes {expected}, not {text:?}")))?;
        if let (Some(kind), Wanted::Words(words)) = (kind, &wanted) {
            check_words(kind, name, words)?;
        }
        self.0.push((name.to_owned(), wanted));
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(each, _)| each == name)
    }

    fn links(&self) -> impl Iterator<Item = (&str, Ports)> {
        self.0.iter().filter_map(|(_, wanted)| match wanted {
            Wanted::Link(device, ports) => Some((&**device, *ports)),
            _ => None,
        })
    }

    /// A mistyped name must not look like an idle device.
    pub fn check_devices(&self, names: &[&str]) -> Result<(), Error> {
        for (device, ports) in self.links() {
            let lacks = |port: u8| {
                let ports = Path::new("/sys/class/infiniband").join(device).join("ports");
                if ports.exists() { !ports.join(port.to_string()).exists() } else { port != 1 }
            };
            let message = match ports {
                _ if !names.contains(&device) => {
                    format!("there is no device {device:?}; use {}", names.join(" or "))
                }
                Ports::Only(port) if lacks(port) => {
                    format!("{device} has no port {port}; `verbline devices` lists its ports")
                }
                _ => continue,
            };
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }

    pub fn admit_device(&self, row: &Row) -> bool {
        self.links().all(|(device, _)| row.text("ifname") == Some(device))
    }

    /// Whether a row that one of these threads owns could pass.
    pub fn admit_any_of(&self, threads: &[u64]) -> bool {
        let mut wanted = self.0.iter().filter(|(name, _)| name == "pid");
        wanted.all(|(_, wanted)| threads.iter().any(|&id| wanted.admits(&Value::Number(id))))
    }

    /// The process or thread, if they name exactly one.
    pub fn only_pid(&self) -> Option<u32> {
        match &self.0.iter().find(|(name, _)| name == "pid")?.1 {
            Wanted::Numbers(ranges)
                if ranges.len() == 1 && ranges[0].start() == ranges[0].end() =>
            {
                u32::try_from(*ranges[0].start()).ok()
            }
            _ => None,
        }
    }

    pub fn apply(&self, kind: ResourceKind, mut rows: Vec<Row>) -> Vec<Row> {
        rows.retain_mut(|row| self.0.iter().all(|(name, wanted)| wanted.keep(kind, name, row)));
        rows
    }
}

impl Wanted {
    /// A list of QPs is cut down to those that are wanted.
    fn keep(&self, kind: ResourceKind, name: &str, row: &mut Row) -> bool {
        let has = |name: &str| row.get(name).is_some_and(|value| self.admits(value));
        match (self, name, row.get(name)) {
            (Self::Link(device, ports), ..) => {
                let on_port = match (*ports, row.number("port")) {
                    (Ports::Any, _) | (Ports::Unbound, None) => true,
                    (Ports::Only(wanted), Some(port)) => port == u64::from(wanted),
                    (Ports::Only(_), None) => kind != ResourceKind::Qp,
                    (Ports::Unbound, Some(_)) => false,
                };
                on_port && row.text("ifname") == Some(device)
            }
            (_, "pid", _) => has("pid") || has("process"),
            (_, "src-port", _) => has("src-addr"),
            (_, "dst-port", _) => has("dst-addr"),
            (Self::Numbers(wanted), _, Some(Value::Ranges(held))) => {
                let left = overlap(wanted, held);
                let any = !left.is_empty();
                row.set(name.to_owned(), Value::Ranges(left));
                any
            }
            _ => has(name),
        }
    }

    fn admits(&self, value: &Value) -> bool {
        let among = |ranges: &[RangeInclusive<u64>], it| ranges.iter().any(|r| r.contains(&it));
        let said = |words: &[String], it: &str| words.iter().any(|w| w.eq_ignore_ascii_case(it));
        match (self, value) {
            (Self::Numbers(ranges), Value::Number(it) | Value::Hex(it)) => among(ranges, *it),
            (Self::Numbers(ranges), Value::Address(at)) => among(ranges, at.port().into()),
            (Self::Words(words), Value::Address(at)) => {
                said(words, &at.to_string()) || words.iter().any(|w| w.parse() == Ok(at.ip()))
            }
            (Self::Words(words), Value::Text(text)) => {
                said(words, text) || text.parse().is_ok_and(|at| self.admits(&Value::Address(at)))
            }
            _ => false,
        }
    }
}

/// In order, with none touching the next.
fn overlap(a: &[RangeInclusive<u64>], b: &[RangeInclusive<u64>]) -> Vec<RangeInclusive<u64>> {
    let pairs = a.iter().flat_map(|a| b.iter().map(move |b| (a, b)));
    let common = pairs.map(|(a, b)| *a.start().max(b.start())..=*a.end().min(b.end()));
    let mut common: Vec<_> = common.filter(|range| !range.is_empty()).collect();
    common.sort_unstable_by_key(|range| *range.start());
    common.dedup_by(|next, kept| {
        let touches = *next.start() <= kept.end().saturating_add(1);
        if touches {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        touches
    });
    common
}

fn link(text: &str) -> Option<Wanted> {
    let (device, port) = text.split_once(['/', ':']).unwrap_or((text, ""));
    let ports = match port {
        "" => Ports::Any,
        "-" => Ports::Unbound,
        number => Ports::Only(number.parse().ok().filter(|&port| port > 0)?),
    };
    (!device.is_empty()).then(|| Wanted::Link(device.to_owned(), ports))
}

fn range(text: &str) -> Option<RangeInclusive<u64>> {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
}
