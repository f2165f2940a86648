//! One boot of an image with two cards of one kind, and the figures that it reports.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs_model::Model;

use super::board::{self, Image};
use crate::qemu::Running;
use crate::rig::console::Event;
use crate::rig::server;
use crate::workspace;

const STACK_LIMIT: usize = 8 << 10;
const DMA_LIMIT: usize = 1 << 20;
/// A boot takes five seconds on an idle machine.
const PATIENCE: Duration = Duration::from_secs(300);

pub fn run(image: &Image, card: Model, server: &Path, verbose: bool) -> Result<Figures> {
    let name = format!("{}-{}", image.board.name, card.name().trim_start_matches("model:"));
    let (sh, folder) = (workspace::shell()?, board::output().join("runs").join(&name));
    sh.remove_path(&folder)?;
    sh.create_dir(&folder)?;

    let (sender, events) = mpsc::channel();
    let (served, mut qemu) = if image.board.has_pci {
        let served = server::start(server, &folder, &[card.name(); 2], &[], sender)?;
        (Some(served), image.qemu(&folder, 2, "")?)
    } else {
        drop(sender);
        (None, image.qemu(&folder, 0, card.name())?)
    };
    let raw = folder.join("log.defmt");
    qemu.stdin(Stdio::null()).stdout(File::create(&raw)?);
    let mut qemu = Running::start(qemu.stderr(File::create(folder.join("qemu.log"))?))?;
    let status = qemu.wait(PATIENCE);
    drop((qemu, served));

    let log = image.decode(&raw)?;
    sh.write_file(folder.join("log.txt"), &log)?;
    if verbose {
        print!("--- {name}\n{log}");
    }
    for event in events {
        if let Event::Complaint(complaint) = event {
            bail!("the server said {complaint}");
        }
    }
    image.board.verdict(&log, status?)?;
    Figures::parse(&log)
}

/// What an image has measured.
#[derive(Debug)]
pub struct Figures {
    stack: usize,
    /// With both ends of the traffic on it, which has no limit.
    both_ends: usize,
    firmware: usize,
    dma: usize,
    private: usize,
    /// How often it slept until the card's interrupt, if it has one.
    woken: Option<usize>,
}

impl Figures {
    pub const HEADING: &str =
        "stack, bytes  with both ends  firmware, KiB  other DMA, KiB  private, KiB  waits";

    /// Reads the lines of the form `NAME: NUMBER UNIT`, and refuses figures past their limits.
    fn parse(log: &str) -> Result<Self> {
        let figure = |name: &str| {
            let line = log.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
            let number = line.and_then(|line| line.split(' ').next()?.parse().ok());
            number.with_context(|| format!("the image gave no figure for {name}"))
        };
        let (stack, dma) = (figure("stack")?, figure("dma")?);
        ensure!(stack <= STACK_LIMIT, "{stack} bytes of stack, and the limit is {STACK_LIMIT}");
        ensure!(dma <= DMA_LIMIT, "{dma} bytes of DMA memory, and the limit is {DMA_LIMIT}");
        let (firmware, private) = (figure("firmware")?, figure("private")?);
        let both_ends = figure("stack with both ends")?;
        Ok(Self { stack, both_ends, firmware, dma, private, woken: figure("woken").ok() })
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [firmware, dma, private] =
            [self.firmware, self.dma, self.private].map(|bytes| bytes.div_ceil(1024));
        let waits = if self.woken.is_some() { "by interrupt" } else { "by polling" };
        write!(
            f,
            "{:12} {:15} {firmware:14} {dma:15} {private:13}  {waits}",
            self.stack, self.both_ends
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_is_missing_or_past_its_limit_fails() {
        let parse = |stack, dma| {
            let log = format!("stack: {stack} bytes\nfirmware: 0 bytes\n{dma}\nprivate: 9 bytes\n");
            let log = format!("stack with both ends: 9999 bytes\n{log}");
            Figures::parse(&log).map(|figures| figures.stack).map_err(|error| error.to_string())
        };
        assert_eq!(parse(8192, "dma: 1048576 bytes"), Ok(8192));
        assert!(parse(8193, "dma: 1 bytes").unwrap_err().contains("8193 bytes of stack"));
        assert!(parse(1, "dma: 1048577 bytes").unwrap_err().contains("DMA memory"));
        assert!(parse(1, "").unwrap_err().contains("no figure for dma"));
    }
}
