//! The file of `selftest --report`: all that we need to know of a card that misbehaves.
//!
//! The manual's `first-card.md` describes the format. Every later release must open version 1.

mod like;
mod recording;

use std::path::Path;

use anyhow::{Context, Result};
pub use like::Like;
pub use recording::Recording;
use serde_json::{Value, json};

use crate::logger;

const FORMAT: &str = "bareverbs-report";
const VERSION: u64 = 1;

/// Writes the file. `found` has the card, as far as it opened, and `outcome` its checks.
pub fn write(
    path: &Path,
    port: u8,
    found: &Value,
    outcome: Result<Value, String>,
    recording: &Recording,
) -> Result<()> {
    let (config, trace, left_out) = recording.take();
    let report = json!({
        "format": FORMAT,
        "version": VERSION,
        "bareverbs": env!("CARGO_PKG_VERSION"),
        "os": std::env::consts::OS,
        "arch": std::env::consts::ARCH,
        "kernel": std::fs::read_to_string("/proc/sys/kernel/osrelease").ok().as_deref().map(str::trim),
        "port": port,
        "error": outcome.as_ref().err(),
        "pci_config": config.or_else(|| kernel_config(found)).map(|it| bareverbs::decode::Value::Bytes(&it).to_string()),
        "card": found,
        "selftest": outcome.ok(),
        "log": logger::lines(),
        "trace_left_out": left_out,
    });
    // One record on each line keeps the file short.
    let head = serde_json::to_string_pretty(&report)?;
    let text = format!(
        "{},\n  \"trace\": [\n{}\n  ]\n}}\n",
        head.trim_end_matches(['}', '\n']),
        trace.join(",\n")
    );
    std::fs::write(path, text).with_context(|| format!("cannot write {path:?}"))
}

/// The header of a card that the kernel drives, which is all that any user may read.
#[cfg(target_os = "linux")]
fn kernel_config(found: &Value) -> Option<Vec<u8>> {
    use std::io::Read;

    let card =
        bareverbs_linux::devices().ok()?.into_iter().find(|it| found["device"] == it.name())?;
    let mut file =
        std::fs::File::open(format!("/sys/bus/pci/devices/{}/config", card.pci_address()?)).ok()?;
    let mut header = vec![0; 64];
    file.read_exact(&mut header).ok().map(|()| header)
}

#[cfg(not(target_os = "linux"))]
fn kernel_config(_: &Value) -> Option<Vec<u8>> {
    None
}
