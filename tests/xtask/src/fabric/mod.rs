//! `cargo xtask fabric`: Linux, Hermit and a bare-metal board as guests of one subnet.
//!
//! opensm runs in the Linux guest. So does `tests/guest/verbs-peer`, which connects to each of the
//! others through the exchange over datagrams. Both ends check what they get, and both must pass.

mod manager;

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::slice;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::qemu::Running;
use crate::rig::plan::{Boot, Check, check};
use crate::rig::{Guest, Programs, Show};
use crate::{boards, hermit, workspace};

/// The other guests' cards, which take the switch's first ports. Each socket is where that guest
/// looks for its first card, as seen from the Linux guest's folder.
const STRANGERS: [[&str; 2]; 3] = [
    ["--device=model:mthca-arbel", "--socket=../hermit/card1.sock"],
    ["--device=model:mthca-tavor", "--socket=../board/card1.sock"],
    ["--device=model:mlx5", "--socket=../table/card1.sock"],
];
/// How long the others get to end, once Linux has.
const PATIENCE: Duration = Duration::from_secs(60);

/// The command line of `cargo xtask fabric`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Have Linux spoil one byte of a write, so that Hermit and the board must fail
    #[arg(long)]
    corrupt: bool,
    /// Instead, have a board's connection manager meet librdmacm's programs. Each name is a card,
    /// perhaps with `-loss` [default: all]
    #[arg(long, value_name = "BOOT", num_args = 0.., conflicts_with = "corrupt")]
    cm: Option<Vec<String>>,
    /// Show every guest's output
    #[arg(long, short)]
    verbose: bool,
}

/// Does what the command line asks.
pub fn run(args: &Args) -> Result<()> {
    if let Some(names) = &args.cm {
        return manager::run(names, args.verbose);
    }
    let (hermit, board) = (hermit::Images::build(None)?, boards::X86.build()?);
    let boot = linux(if args.corrupt { "corrupt" } else { "traffic" });
    let (hermit_folder, table_folder) = (folder(&boot, "hermit")?, folder(&boot, "table")?);
    let board_folder = folder(&boot, "board")?;
    let linux = Guest::prepare(&boot, &Programs::build(slice::from_ref(&boot), false)?)?;

    let mut peer = hermit.boot("checks", "peer", &hermit_folder, 1)?;
    let table = hermit.boot("table", "", &table_folder, 1)?;
    let board_log = board_folder.join("log.defmt");
    let mut qemu = board.qemu(&board_folder, 1, "peer")?;
    let mut qemu = Running::start(qemu.stdin(Stdio::null()).stdout(File::create(&board_log)?))?;

    let mut failed = linux.check(Show { console: args.verbose, output: args.verbose })?;
    let mut report = |name: &str, result: Result<String>, console: String| {
        if args.verbose || result.is_err() {
            print!("{console}");
        }
        match result {
            Ok(summary) => println!("ok   {name:52} {summary}"),
            Err(error) => {
                println!("FAIL {name:52} {error:#}");
                failed.push(name.into());
            }
        }
    };
    report("fabric/hermit", peer.finish(PATIENCE), peer.console()?);
    let status = qemu.wait(PATIENCE);
    let log = board.decode(&board_log)?;
    let verdict = status.and_then(|status| board.board.verdict(&log, status));
    let summary = log.lines().find(|line| line.starts_with("checked")).unwrap_or("").into();
    report("fabric/board", verdict.map(|()| summary), log);
    let console = table.console()?;
    let client = console.lines().find(|line| line.starts_with("connected to fe80::"));
    report("fabric/table", client.map(String::from).context("it had no client"), console);
    ensure!(failed.is_empty(), "these did not pass: {}", failed.join(" "));
    Ok(())
}

fn linux(job: &str) -> Boot {
    let with = |name, switch_port, job| Check {
        variables: vec![("OPENSM", "1"), ("ONE_CARD", "1")],
        ..check(name, &format!("stranger {switch_port} {job}"))
    };
    Boot {
        name: "fabric/linux".into(),
        family: "mlx4",
        cards: vec!["model:mlx4"],
        serve_flags: [&["--no-sm"], STRANGERS.as_flattened()].concat(),
        checks: vec![with("hermit", 1, job), with("board", 2, job), with("table", 3, "table")],
        ..Boot::default()
    }
}

/// An empty folder beside the Linux guest's.
fn folder(linux: &Boot, name: &str) -> Result<PathBuf> {
    let (sh, folder) = (workspace::shell()?, linux.folder().with_file_name(name));
    sh.remove_path(&folder)?;
    Ok(sh.create_dir(folder)?)
}
