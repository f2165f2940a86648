//! Builds and runs `tests/peer`, in which libibverbs' own providers run beside bareverbs.

mod chart;
pub mod cost;
pub mod diff;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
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
}

struct Peer {
    sh: Shell,
    program: PathBuf,
    library: PathBuf,
    cards: Vec<String>,
}

impl Peer {
    /// Builds both sides. `measured` leaves out the cards that only `diff` runs on.
    fn build(choice: &Choice, measured: bool) -> Result<Self> {
        let sh = workspace::shell()?;
        let prefix = choice.rdma_core.clone().map_or_else(rdma_core::fetch, Ok)?;
        let library = sh.create_dir(workspace::target().join("peer"))?.join("verbs.so");
        let (headers, libraries) = (prefix.join("include"), prefix.join("lib"));
        cmd!(sh, "cc -O2 -Wall -Werror -shared -fPIC tests/peer/c/verbs.c -o {library} -I{headers} -L{libraries} -Wl,-rpath,{libraries} -libverbs")
            .quiet()
            .run()
            .context("the C side needs a C compiler and rdma-core's headers")?;
        let program = workspace::build(&["build", "--release", "-p", "bareverbs-peer"])?;

        let mut peer = Self { sh, program, library, cards: Vec::new() };
        let listing = peer.command(&[]).arg("cards").read()?;
        let rows = listing.lines().filter_map(|line| line.split_once('\t'));
        let known: Vec<_> =
            rows.filter(|row| !measured || row.1 == "true").map(|row| row.0.to_owned()).collect();
        peer.cards = choice.cards.iter().map(|name| name.to_lowercase()).collect();
        for name in &peer.cards {
            ensure!(
                known.contains(name),
                "there is no card {name:?}; there are {}",
                known.join(", ")
            );
        }
        if peer.cards.is_empty() {
            peer.cards = known;
        }
        Ok(peer)
    }

    /// The program, run by `wrapper` if that is not empty.
    fn command(&self, wrapper: &[&str]) -> Cmd<'_> {
        let (program, library) = (&self.program, &self.library);
        cmd!(self.sh, "env {wrapper...} {program} --library {library}").quiet()
    }
}
