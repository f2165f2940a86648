//! A trace file as a timeline.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::trace::{Ending, ReadError, Reader, Record, Step, Timeline};
use encoding_rs_io::DecodeReaderBytes;
use serde_json::Value;

use super::{Input, json};
use crate::output;

/// What `--only` takes.
pub const EVENTS: [&str; 14] = [
    "start",
    "identity",
    "config_read",
    "config_write",
    "read",
    "write",
    "doorbell",
    "command",
    "reply",
    "alloc",
    "free",
    "map",
    "unmap",
    "end",
];

/// The most blanks between two records, or zeros after the last, as a crash may leave them.
const MAX_GAP: usize = 16 << 20;

/// Prints each record as it is read, so a trace may have any length.
pub fn run(Input { name, reader }: Input, only: &[String], json: bool) -> Result<()> {
    let explain = |error| match error {
        ReadError::NotATrace => anyhow!(
            "cannot decode {name}: {error}; for a card's bytes, give a FAMILY and a WHAT, as in \
             `bareverbs decode mlx4 cqe FILE`"
        ),
        error => anyhow!("cannot decode {name}: {error}"),
    };
    let (mut input, mut out) =
        (BufReader::new(DecodeReaderBytes::new(reader)), BufWriter::new(io::stdout().lock()));
    let (mut reader, mut timeline, mut line) = (Reader::new(), Timeline::new(), Vec::new());
    let (mut gap, mut has_begun) = (0, false);
    loop {
        line.clear();
        // The reader refuses a line that has been cut to this length.
        let read = (&mut input).take(2 * Reader::MAX_LINE as u64).read_until(b'\n', &mut line);
        if read.with_context(|| format!("cannot read {name}"))? == 0 {
            break;
        }
        gap += line.len();
        if let Some(record) = reader.read(&line).map_err(explain)? {
            (gap, has_begun) = (0, true);
            let step = timeline.explain(&record);
            let is_asked = |name: &String| name.eq_ignore_ascii_case(record.event.name());
            match json {
                _ if !only.is_empty() && !only.iter().any(is_asked) => {}
                true => writeln!(out, "{}", describe(&record, &step)?)?,
                false => writeln!(out, "{step}")?,
            }
        }
        ensure!(has_begun || gap <= Reader::MAX_LINE, explain(ReadError::NotATrace));
        ensure!(
            gap <= MAX_GAP,
            "cannot decode {name}: it has nothing but zeros or blanks for over {MAX_GAP} bytes"
        );
        // Whoever follows a trace that is still being written sees it as it comes.
        if input.buffer().is_empty() {
            out.flush()?;
        }
    }
    out.flush()?;
    if reader.finish().map_err(explain)? != Ending::Whole {
        output::complain(
            "note: the trace is cut short; its writer was killed, or is still running",
        );
    }
    Ok(())
}

/// The record's own line, with its names and its parts.
fn describe(record: &Record<'_>, step: &Step<'_>) -> Result<Value> {
    let mut object: Value = serde_json::from_str(&record.json().to_string())?;
    for (key, name) in [("name", step.name()), ("status_name", step.status())] {
        if let Some(name) = name {
            object[key] = name.into();
        }
    }
    object["parts"] = step.parts().iter().map(json::part).collect();
    Ok(object)
}
