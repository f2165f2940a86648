//! A board's own connection manager against librdmacm's programs in a Linux guest.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{PATIENCE, folder};
use crate::boards::{self, Image};
use crate::qemu::Running;
use crate::rig::plan::{Boot, Check, check};
use crate::rig::{self, Guest, Programs, Show};

pub fn run(names: &[String], verbose: bool) -> Result<()> {
    let mut boots = boots();
    let known = boots.iter().map(|boot| boot.name.clone()).collect::<Vec<_>>().join(" ");
    boots.retain(|boot| {
        names.is_empty() || names.iter().any(|it| boot.name.eq_ignore_ascii_case(&name(it)))
    });
    ensure!(boots.len() >= names.len().max(1), "the boots are {known}");
    let (board, programs) = (boards::X86.build()?, Programs::build(&boots, false)?);
    let failures = boots.iter().filter(|boot| {
        let outcome = meet(boot, &board, &programs, verbose);
        outcome.inspect_err(|error| println!("FAIL {}: {error:#}", boot.name)).is_err()
    });
    ensure!(failures.count() == 0, "not every boot passed");
    Ok(())
}

fn name(card: &str) -> String {
    format!("board-cm/{card}/linux")
}

/// Each of the guest rig's boots for the connection manager, with a board that has the same kind of card.
fn boots() -> Vec<Boot> {
    let with_board = |boot: Boot| {
        let (card, loss) =
            boot.name.split_once("-cm").filter(|_| boot.kernel == Default::default())?;
        let (device, is_wire) = (*boot.cards.first()?, boot.serve_flags.contains(&"--wire"));
        let one = Check {
            variables: if is_wire { Vec::new() } else { vec![("OPENSM", "1"), ("ONE_CARD", "1")] },
            timeout: Duration::from_secs(600),
            ..check("board", &format!("cm_board {loss}"))
        };
        Some(Boot {
            name: name(&format!("{card}{loss}")),
            cards: vec![device],
            iommu: false,
            serve_flags: [
                &boot.serve_flags[..],
                &["--device", device, "--socket=../board/card1.sock"],
            ]
            .concat(),
            checks: vec![one],
            ..boot
        })
    };
    rig::boots().into_iter().filter_map(with_board).collect()
}

fn meet(boot: &Boot, board: &Image, programs: &Programs, verbose: bool) -> Result<()> {
    let folder = folder(boot, "board")?;
    let (linux, raw) = (Guest::prepare(boot, programs)?, folder.join("log.defmt"));
    let mut qemu =
        board.qemu(&folder, 1, if boot.name.contains("-loss") { "cm-lossy" } else { "cm" })?;
    let mut qemu = Running::start(qemu.stdin(Stdio::null()).stdout(File::create(&raw)?))?;
    let (failed, status) =
        linux.check_and(Show { console: verbose, output: verbose }, || qemu.wait(PATIENCE))?;
    let log = board.decode(&raw)?;
    let verdict = status.and_then(|status| board.board.verdict(&log, status));
    if verbose || verdict.is_err() {
        print!("{log}");
    }
    ensure!(failed.is_empty(), "Linux's end failed");
    verdict.map(|()| println!("ok   the board, in {} roles", log.matches("checked: ").count()))
}
