//! What a check saw, how much it matters, and what to do about it.

use std::fmt::{self, Display};

use serde::Serialize;

/// How much a [`Finding`] matters, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// The check passed.
    Ok,
    /// Worth knowing, and not wrong: a host without RDMA, for one.
    Note,
    /// It works, but more slowly or on a smaller scale than it could.
    Warning,
    /// Something that was asked for, or that the hardware is there for, does not work.
    Fault,
}

impl Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Fault => "fault",
        })
    }
}

/// The outcome of one check. `check` and `name` are for programs and keep their meaning across
/// releases, which may add more. The rest is for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What was checked, or the step of a path: `memlock` or `first-packet`, for example.
    pub check: &'static str,
    /// The cause, such as `wrong-key`, or `ok` if the check passed.
    pub name: &'static str,
    /// The device, port, variable or transport that it concerns, if the check covers several.
    pub subject: Option<String>,
    /// What was seen.
    pub seen: String,
    /// What to do about it. Every warning and fault has one.
    pub remedy: Option<String>,
}

/// A check that is about to say what it found.
#[derive(Clone, Debug)]
pub(super) struct Check {
    name: &'static str,
    subject: Option<String>,
}

impl Check {
    pub fn new(name: &'static str) -> Self {
        Self { name, subject: None }
    }

    pub fn of(name: &'static str, subject: impl Display) -> Self {
        Self { name, subject: Some(subject.to_string()) }
    }

    pub fn passed(&self, seen: impl Display) -> Finding {
        Finding { severity: Severity::Ok, ..self.note("ok", seen) }
    }

    pub fn note(&self, name: &'static str, seen: impl Display) -> Finding {
        let (check, subject, seen) = (self.name, self.subject.clone(), seen.to_string());
        Finding { severity: Severity::Note, check, name, subject, seen, remedy: None }
    }

    pub fn warning(&self, name: &'static str, seen: impl Display, remedy: impl Display) -> Finding {
        self.fault(name, seen, remedy).at_most(Severity::Warning)
    }

    pub fn fault(&self, name: &'static str, seen: impl Display, remedy: impl Display) -> Finding {
        let remedy = Some(remedy.to_string());
        Finding { severity: Severity::Fault, remedy, ..self.note(name, seen) }
    }

    /// A fault in the error's own words. Those end in their remedy if they know of one.
    pub fn failed(&self, name: &'static str, error: &dyn Display, otherwise: &str) -> Finding {
        let text = error.to_string();
        let (seen, remedy) = text.rsplit_once("; ").unwrap_or((&text, otherwise));
        self.fault(name, seen, remedy)
    }
}

impl Finding {
    pub(super) fn at_most(self, severity: Severity) -> Self {
        Self { severity: self.severity.min(severity), ..self }
    }
}
