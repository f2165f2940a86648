//! What both ends set up, and the limits on that.

use anyhow::{Result, ensure};
use bareverbs::Features;
use serde::{Deserialize, Serialize};

use super::Args;
use crate::numbers::{self, MAX_BYTES};
use crate::site::Site;

pub const ATOMIC_BYTES: u32 = 8;
const DEFAULT_DEPTH: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    /// Send, into the peer's receives
    Send,
    /// RDMA write
    Write,
    /// RDMA read
    Read,
    /// Fetch-and-add
    Atomic,
}

/// What the responder must be ready for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub op: Op,
    pub largest: u32,
    pub iters: u32,
    /// On each queue pair.
    pub tx_depth: u32,
    #[serde(default = "one")]
    pub qps: u32,
    /// In seconds.
    pub duration: Option<u32>,
}

fn one() -> u32 {
    1
}

impl Plan {
    /// The receives of each of the responder's queue pairs: twice the sender's depth, so that half
    /// are posted while the others are being polled.
    pub fn receives(&self, site: &Site<'_>) -> u32 {
        let most = site.device().info().limits.queue_depth;
        if self.op == Op::Send { self.tx_depth.saturating_mul(2).min(most) } else { 1 }
    }

    /// Refuses what the card cannot do, whether the user or a client asks for it. `ends` is how
    /// many of the two ends are on this card.
    pub fn check(&self, site: &Site<'_>, ends: u32) -> Result<()> {
        self.depth(site, ends, Some(self.tx_depth)).map(drop)
    }

    /// The depth that was `asked` for, or the default, if the rest of the plan can run with it.
    fn depth(&self, site: &Site<'_>, ends: u32, asked: Option<u32>) -> Result<u32> {
        let (Self { op, largest, qps, .. }, info) = (*self, site.device().info());
        ensure!(
            op != Op::Atomic || info.features.contains(Features::ATOMICS),
            "this card has no atomics; it takes --op send, write, read"
        );
        site.check_size(largest)?;
        let (most, why) = numbers::least([
            (info.limits.qps / ends, "this card's queue pairs"),
            (info.limits.cq_capacity / self.entries(1), "this card's completion queue"),
            (MAX_BYTES / largest.max(1), "1 GiB of buffers"),
        ]);
        ensure!((1..=most).contains(&qps), "--qp is {qps}, but 1 to {most} fit the limit of {why}");
        numbers::fit_depth("--tx-depth", asked, DEFAULT_DEPTH, largest * qps, self.most_depth(site))
    }

    /// The most room that one queue pair of that `depth` takes in either end's completion queue.
    fn entries(&self, depth: u32) -> u32 {
        depth * if self.op == Op::Send { 2 } else { 1 } + 1
    }

    fn most_depth(&self, site: &Site<'_>) -> u32 {
        let limits = &site.device().info().limits;
        let room = (limits.cq_capacity / self.qps.max(1)).saturating_sub(1);
        limits.queue_depth.min(room / (self.entries(1) - 1))
    }
}

/// Sizes that run with one plan. Large messages have a smaller depth, and so a plan of their own.
#[derive(Debug)]
pub struct Stage {
    pub plan: Plan,
    pub sizes: Vec<u32>,
}

impl Stage {
    /// The stages of a run. There is at least one.
    pub fn all(args: &Args, site: &Site<'_>, ends: u32) -> Result<Vec<Self>> {
        let Args { op, iters, qps, duration, .. } = *args;
        let sizes = args.sizes();
        let plan = |largest| Plan { op, largest, iters, tx_depth: 1, qps, duration };
        // The largest size has the tightest limits, so those are the ones to state. Only the sizes
        // of `--all`, which the user did not choose, may lower a depth that was asked for.
        let widest = plan(sizes.iter().copied().max().unwrap_or(0));
        widest.depth(site, ends, args.tx_depth.filter(|_| !args.all))?;
        let mut stages = Vec::<Self>::new();
        for size in sizes {
            let fitting = MAX_BYTES / (size * qps).max(1);
            let is_lowered = args.all && !stages.is_empty();
            let asked =
                args.tx_depth.map(|depth| if is_lowered { depth.min(fitting) } else { depth });
            let tx_depth = plan(size).depth(site, ends, asked)?;
            match stages.last_mut().filter(|stage| stage.plan.tx_depth == tx_depth) {
                Some(stage) => {
                    stage.plan.largest = stage.plan.largest.max(size);
                    stage.sizes.push(size);
                }
                None => {
                    stages.push(Self { plan: Plan { tx_depth, ..plan(size) }, sizes: vec![size] })
                }
            }
        }
        Ok(stages)
    }
}
