//! Builds and runs `tests/peer`, in which libibverbs' own providers run beside bareverbs.

mod c_calls;
mod callgrind;
mod chart;
pub mod cost;
pub mod diff;
pub mod streams;

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{rdma_core, workspace};

/// What `cost` and `diff` both take.
#[derive(Debug, clap::Args)]
pub struct Choice {
    /// The cards to run on [default: all]
    cards: Vec<String>,
    /// The prefix of an installed rdma-core, such as /usr [default: release 65, fetched with micromamba]
    #[arg(long, value_name = "DIR")]
    rdma_core: Option<PathBuf>,
    /// Run this build of tests/peer, such as another commit's [default: build it]
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
}

#[derive(Clone)]
struct Card {
    name: String,
    /// How many times fewer instructions than C the raw level must take.
    target: Option<f64>,
    /// Whether C has two more ways to post and poll on it.
    has_extended_calls: bool,
}

struct Peer {
    program: PathBuf,
    library: PathBuf,
    cards: Vec<Card>,
}

impl Peer {
    /// Builds both sides. `measured` leaves out cards that have no target, unless they are named.
    fn build(choice: &Choice, measured: bool) -> Result<Self> {
        let sh = workspace::shell()?;
        let prefix = choice.rdma_core.clone().map_or_else(rdma_core::fetch, Ok)?;
        let library = sh.create_dir(workspace::target().join("peer"))?.join("verbs.so");
        let (headers, libraries) = (prefix.join("include"), prefix.join("lib"));
        cmd!(sh, "cc -O2 -Wall -Werror -shared -fPIC tests/peer/c/verbs.c -o {library} -I{headers} -L{libraries} -Wl,-rpath,{libraries} -libverbs")
            .quiet()
            .run()
            .context("the C side needs a C compiler and rdma-core's headers")?;
        let build = || workspace::build(&["build", "--release", "-p", "bareverbs-peer"]);
        let program = choice.program.clone().map_or_else(build, Ok)?;

        let mut peer = Self { program, library, cards: Vec::new() };
        let listing = peer.command(&sh, &[]).arg("cards").read()?;
        let card = |line: &str| {
            let mut cells = line.split('\t');
            let (name, target) = (cells.next()?.into(), cells.next()?.parse().ok());
            Some(Card { name, target, has_extended_calls: cells.next() == Some("true") })
        };
        let known: Vec<_> = listing.lines().filter_map(card).collect();
        for name in &choice.cards {
            let card = known.iter().find(|card| card.name.eq_ignore_ascii_case(name));
            peer.cards.push(card.cloned().with_context(|| {
                let names: Vec<_> = known.iter().map(|card| &*card.name).collect();
                format!("there is no card {name:?}; there are {}", names.join(", "))
            })?);
        }
        if peer.cards.is_empty() {
            peer.cards.extend(known.into_iter().filter(|card| !measured || card.target.is_some()));
        }
        Ok(peer)
    }

    /// The program, run by `wrapper` if that is not empty.
    fn command<'a>(&self, sh: &'a Shell, wrapper: &[&str]) -> Cmd<'a> {
        let (program, library) = (&self.program, &self.library);
        cmd!(sh, "env {wrapper...} {program} --library {library}").quiet()
    }
}
