//! Why a command stopped, as one line on stderr and an exit status.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

/// What every error line starts with.
pub const PREFIX: &str = "verbline: ";

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Boxed, so that a `Result` in a timed loop fits in a register.
#[derive(Debug)]
pub struct Failure(Box<Details>);

#[derive(Debug)]
struct Details {
    message: String,
    status: u8,
}

impl Failure {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        Self(Box::new(Details { message: message.to_string(), status: 1 }))
    }

    pub fn usage(message: impl Display) -> Self {
        Self(Box::new(Details { message: message.to_string(), status: 2 }))
    }

    /// A descriptor, a thread or memory could not be had, while trying to do `action`.
    pub fn os(action: &str, error: io::Error) -> Self {
        Self::new(format!("cannot {action}: {error}; check the limits that `ulimit -a` shows"))
    }

    pub fn report(&self) -> ExitCode {
        note(format_args!("{PREFIX}{self}"));
        ExitCode::from(self.0.status)
    }
}

/// Control characters are escaped, since a message may quote a peer or a file name.
impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.message.chars().try_for_each(|character| match character.is_control() {
            true => character.escape_default().fmt(f),
            false => character.fmt(f),
        })
    }
}

impl From<verbline::Error> for Failure {
    fn from(error: verbline::Error) -> Self {
        Self::new(error)
    }
}

/// Reports something that the command survives, in the form of an error.
pub fn warn(message: impl Display) {
    Failure::new(message).report();
}

/// Writes a line to stderr in one piece. Unlike `eprintln!`, it survives a closed stderr.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_cannot_add_a_line_or_steer_the_terminal() {
        assert_eq!(Failure::new("a\nb\x1b[2J µs").to_string(), r"a\nb\u{1b}[2J µs");
    }
}
