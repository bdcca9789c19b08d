//! What the operator's commands write to stdout: aligned columns for people, and JSON.
//!
//! Much of it was named by a peer or by another process, so nothing leaves here that could start a
//! line, steer the terminal or reorder the text around it.

use std::fmt::{self, Display, Write as _};

use rustix::io::Errno;
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::stdout::write_all;

/// Columns as wide as their widest cell. It displays as whole lines.
#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<String>>,
    indent: usize,
}

impl Table {
    /// [`Table::default`] has no headings.
    pub fn new(headings: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self::default();
        table.row(headings);
        table
    }

    pub fn indented(self, indent: usize) -> Self {
        Self { indent, ..self }
    }

    /// Cells are escaped. A row may be shorter than the others, and its last cell widens no column.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.rows.push(cells.into_iter().map(escaped).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = vec![0; self.rows.iter().map(Vec::len).max().unwrap_or(0)];
        for (_, padded) in self.rows.iter().filter_map(|row| row.split_last()) {
            for (width, cell) in widths.iter_mut().zip(padded) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in &self.rows {
            let mut line = " ".repeat(self.indent);
            for (cell, width) in row.iter().zip(&widths) {
                line += cell;
                line += &" ".repeat(width.saturating_sub(cell.chars().count()) + 2);
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// Control characters, line separators, and the marks that change the direction of text.
fn is_unruly(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_unruly(text: &str, write: impl Fn(&mut String, char) -> fmt::Result) -> String {
    let mut tamed = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unruly(character) {
            true => write(&mut tamed, character).expect("a string takes all"),
            false => tamed.push(character),
        }
    }
    tamed
}

/// The text as part of one line.
pub fn escaped(text: impl Display) -> String {
    replace_unruly(&text.to_string(), |out, it| write!(out, "{}", it.escape_default()))
}

/// The value as one whole line of JSON.
pub fn json(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).expect("every key is a string");
    replace_unruly(&text, |out, it| write!(out, "\\u{:04x}", u32::from(it))) + "\n"
}

/// Writes to stdout at once, as it is. A reader that has gone had all that it wanted.
pub fn print(text: impl Display) -> Result<()> {
    print_if_read(text).map(drop)
}

/// As [`print()`], and says whether the reader is still there.
pub fn print_if_read(text: impl Display) -> Result<bool> {
    match write_all(text.to_string().as_bytes()) {
        Ok(()) => Ok(true),
        Err(Errno::PIPE | Errno::CONNRESET) => Ok(false),
        Err(error) => {
            let remedy = "check where it is redirected";
            Err(Failure::new(format!("cannot write to stdout: {error}; {remedy}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_what_is_shown() {
        let mut table = Table::new(["NAME", "PID"]).indented(1);
        table.row(["µ\n\x1b[2J", "7"]);
        table.row(["a last cell widens nothing"]);
        let lines = [" NAME          PID", r" µ\n\u{1b}[2J  7", " a last cell widens nothing"];
        assert_eq!(table.to_string(), lines.join("\n") + "\n");
    }

    #[test]
    fn json_is_plain_text_that_decodes_to_the_original() {
        let name = "a\n\x7f\u{9b}\u{202e}\u{2028}\"";
        let line = json(&name);
        assert!(line.trim_end().bytes().all(|byte| byte.is_ascii_graphic()), "{line}");
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), name);
    }
}
