//! Builds the bare-metal images, boots each with every kind of card, and reports what they used.

mod board;
mod boot;

use std::thread;

use anyhow::{Context, Result, ensure};
use bareverbs_model::Model;
pub use board::*;
use boot::Figures;
use xshell::cmd;

use crate::rig::plan::CLI;
use crate::workspace;

/// What `cargo clippy` sets. Run apart, it would check each target's standard library all over again.
const UNDER_CLIPPY: &[(&str, &str)] =
    &[("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"), ("CLIPPY_ARGS", "-Dwarnings")];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Boards to run: x86_64, riscv64, aarch64 or cortex-m [default: all]
    #[arg(value_name = "NAME", value_parser = board_named)]
    boards: Vec<&'static Board>,
    /// Boot with this kind of card only, such as mlx4
    #[arg(long = "card", value_name = "MODEL")]
    cards: Vec<Model>,
    /// Also check the formatting of every board, named or not, and run clippy on it
    #[arg(long)]
    lint: bool,
    /// Print each image's log
    #[arg(long, short)]
    verbose: bool,
}

fn board_named(name: &str) -> Result<&'static Board> {
    let is = |known: &str| known.replace('_', "-").eq_ignore_ascii_case(&name.replace('_', "-"));
    Board::ALL.iter().find(|board| is(board.name) || is(board.target)).with_context(|| {
        let names: Vec<_> = Board::ALL.iter().map(|board| board.name).collect();
        format!("the boards are {}", names.join(", "))
    })
}

pub fn run(args: &Args) -> Result<()> {
    let all: Vec<_> = Board::ALL.iter().collect();
    let boards = if args.boards.is_empty() { &all } else { &args.boards };
    let cards = Model::ALL.iter().filter(|it| args.cards.is_empty() || args.cards.contains(it));
    if args.lint {
        let (sh, cargo) = (workspace::shell()?, env!("CARGO"));
        cmd!(sh, "{cargo} fmt --check --all --manifest-path boards/Cargo.toml").quiet().run()?;
        let mut others = all.iter().filter(|it| boards.iter().all(|named| named.name != it.name));
        others.try_for_each(|board| board.cargo("check", UNDER_CLIPPY))?;
    }
    let server = workspace::build(CLI.cargo)?;

    println!("{:9} {:18} {}", "board", "card", Figures::HEADING);
    let mut failures = 0;
    for board in boards {
        let image = if args.lint { board.build_with(UNDER_CLIPPY) } else { board.build() };
        let (image, server) = (&image?, &server);
        // A boot mostly sleeps, through the card's resets.
        let results: Vec<_> = thread::scope(|scope| {
            let boot =
                |&card| (card, scope.spawn(move || boot::run(image, card, server, args.verbose)));
            let boots: Vec<_> = cards.clone().map(boot).collect();
            boots.into_iter().map(|(card, it)| (card, it.join().expect("no boot panics"))).collect()
        });
        for (card, result) in results {
            failures += usize::from(result.is_err());
            let outcome =
                result.map_or_else(|error| format!("FAILED: {error:#}"), |it| it.to_string());
            println!("{:9} {card:18} {outcome}", board.name);
        }
    }
    ensure!(failures == 0, "{failures} boots failed; their logs are in target/boards/runs");
    Ok(())
}
