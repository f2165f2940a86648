//! Runs `bareverbs serve` for a guest.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::console::{self, Event};
use crate::qemu::Running;

/// The socket of card `number`, counting from 1. It is relative to the server's folder because a
/// socket's path may be about 100 bytes long at most.
pub fn socket(number: usize) -> String {
    format!("card{number}.sock")
}

/// The value of QEMU's `-device` that plugs card `number` into `bus`.
pub fn device(number: usize, bus: &str) -> String {
    let socket = json!({ "type": "unix", "path": socket(number) });
    // A busy host can keep the server off the CPU for longer than QEMU's default of five seconds.
    json!({
        "driver": "vfio-user-pci", "id": format!("card{number}"), "bus": bus, "socket": socket,
        "x-msg-timeout": 60_000,
    })
    .to_string()
}

/// Starts `program` serving `cards` in `folder`, and waits until it is ready. What it logs from then
/// on goes to `events`.
pub fn start(
    program: &Path,
    folder: &Path,
    cards: &[&str],
    flags: &[&str],
    events: Sender<Event>,
) -> Result<Running> {
    let mut command = Command::new(program);
    command.args(["--json", "serve", "--command-log", "commands.jsonl"]).args(flags);
    for (index, card) in cards.iter().enumerate() {
        command.args(["--device", card, "--socket", &socket(index + 1)]);
    }
    let mut server = Running::start(command.current_dir(folder).stdout(Stdio::piped()))?;
    let mut output = BufReader::new(server.0.stdout.take().expect("it is piped"));
    let mut first = String::new();
    output.read_line(&mut first)?;
    ensure!(kind(&first).as_deref() == Some("ready"), "the server did not start: {first}");
    let log = File::create(folder.join("server.log"))?;
    console::follow(output, log, events, Event::ServerEnded, |line| match kind(&line).as_deref() {
        Some("violation" | "refused") => Event::Complaint(line),
        _ => Event::Line(line),
    });
    Ok(server)
}

fn kind(line: &str) -> Option<String> {
    serde_json::from_str::<Value>(line).ok()?["event"].as_str().map(String::from)
}
