//! `bareverbs decode`: a card's bytes field by field, or a trace as a timeline.

mod bytes;
mod json;
mod timeline;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bareverbs::Family;
use bareverbs::decode::Decoder;
use serde::Serialize;

use crate::output::{self, Output};

/// What to decode, and from where.
#[derive(Debug, clap::Args)]
#[command(override_usage = "bareverbs decode [OPTIONS] FAMILY WHAT [FILE]\n       \
                            bareverbs decode [OPTIONS] FAMILY\n       \
                            bareverbs decode [OPTIONS] [TRACE]")]
pub struct Args {
    #[arg(value_name = "ARGUMENT", num_args = 0..=3, help = arguments_help())]
    arguments: Vec<OsString>,
    #[command(flatten)]
    bytes: bytes::Args,
    /// Show only these events of a trace, between commas
    #[arg(long, value_name = "EVENTS", value_delimiter = ',', ignore_case = true, value_parser = timeline::EVENTS)]
    only: Vec<String>,
}

fn arguments_help() -> String {
    let mut names: Vec<_> = Family::ALL.iter().map(|family| family.name()).collect();
    let last = names.pop().unwrap_or_default();
    format!(
        "FAMILY is {} or {last}. WHAT is wqe, cqe, eqe, qp or another that FAMILY alone lists. \
         With no file, or with -, standard input is read",
        names.join(", ")
    )
}

pub fn run(args: &Args, json: bool) -> Result<()> {
    let family = |name: &OsString| name.to_string_lossy().parse::<Family>();
    match &args.arguments[..] {
        [name] if let Ok(family) = family(name) => Output::new(json).report(&List::of(family)),
        [name, what, file @ ..] => {
            let family = family(name).with_context(|| format!("cannot decode {name:?}"))?;
            let decoder = Decoder::new(family, &what.to_string_lossy())
                .with_context(|| format!("cannot decode {what:?}"))?;
            ensure!(file.len() <= 1, "there are {} files, but one is read at a time", file.len());
            ensure!(
                args.only.is_empty(),
                "--only is for a trace, which takes no FAMILY and no WHAT"
            );
            bytes::run(decoder, Input::open(file.first())?, &args.bytes, json)
        }
        file => {
            ensure!(args.bytes.is_default(), "--format and --words need a FAMILY and a WHAT");
            timeline::run(Input::open(file.first())?, &args.only, json)
        }
    }
}

/// A file, or standard input.
struct Input {
    name: String,
    reader: Box<dyn Read>,
}

impl Input {
    fn open(path: Option<&OsString>) -> Result<Self> {
        let Some(path) = path.filter(|&path| path != "-").map(Path::new) else {
            if io::stdin().is_terminal() {
                output::complain("Paste it here, then press Enter and Ctrl-D.");
            }
            return Ok(Self { name: "standard input".into(), reader: Box::new(io::stdin()) });
        };
        let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
        Ok(Self { name: format!("{path:?}"), reader: Box::new(file) })
    }
}

/// A family's decoders.
#[derive(Serialize)]
struct List {
    family: String,
    decoders: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    name: &'static str,
    description: Option<&'static str>,
}

impl List {
    fn of(family: Family) -> Self {
        let decoders = Decoder::all().filter(|decoder| decoder.family() == family);
        let entry = |it: Decoder| Entry { name: it.name(), description: it.description() };
        Self { family: family.to_string(), decoders: decoders.map(entry).collect() }
    }
}

impl std::fmt::Display for List {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut layouts = Vec::new();
        for &Entry { name, description } in &self.decoders {
            match description {
                Some(description) => writeln!(f, "{name:14}{description}")?,
                None => layouts.push(name),
            }
        }
        layouts.sort_unstable();
        writeln!(f, "\nAnd each of these layouts:")?;
        layouts.chunks(4).try_for_each(|names| writeln!(f, "  {}", names.join(" ")))
    }
}
