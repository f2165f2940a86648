//! What the commands print: a report on standard output, and errors on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

/// Standard output, for people or for programs.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    /// Prints a command's result. As JSON it is one line, and all that the command prints.
    pub fn report(self, report: &(impl Serialize + Display)) -> Result<()> {
        let text = if self.json { serde_json::to_string(report)? } else { report.to_string() };
        Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
    }

    /// Tells a person what is going on.
    pub fn note(self, text: impl Display) -> Result<()> {
        if !self.json {
            writeln!(io::stdout(), "{text}")?;
        }
        Ok(())
    }
}

/// Prints one line on standard error.
pub fn complain(text: &str) {
    // If that is closed too, the exit status is all that is left.
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Text from a user, a peer or the system, with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}
