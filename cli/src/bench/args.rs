//! The command line, which takes perftest's flags wherever they mean something here.

use std::time::Duration;

use anyhow::{Result, ensure};
use bareverbs::Mtu;

use super::plan::{ATOMIC_BYTES, Op};
use crate::numbers::{self, count};
use crate::site;

const SIZES: [u32; 5] = [8, 64, 512, 4 << 10, 64 << 10];
/// perftest's one size (`DEF_SIZE_BW`), so that a run with `--duration` takes that long.
const TIMED_SIZE: u32 = 64 << 10;
/// perftest's `--all` goes from 2 to 2²³ bytes (`write_bw.c`).
const LOG_LARGEST: u32 = 23;

/// The command line of `bareverbs bench`. A server does what its client asks for.
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_arg("gid_index", |arg| arg.visible_short_alias('x')))]
#[command(mut_arg("sl", |arg| arg.visible_short_alias('S')))]
pub struct Args {
    /// The operation
    #[arg(long, default_value = "write", ignore_case = true)]
    pub(super) op: Op,
    /// Message sizes, between commas [default: 8,64,512,4k,64k; with --duration, 64k; for atomic, 8]
    #[arg(short, long, alias = "sizes", value_name = "BYTES", value_delimiter = ',', value_parser = numbers::size)]
    size: Vec<u32>,
    /// Run each power of two from 2 bytes to 8 MiB, in place of --size
    #[arg(short, long)]
    pub(super) all: bool,
    /// Requests on each queue pair for a size's rate, and in all for its latency
    #[arg(short = 'n', long, value_name = "N", default_value = "1000", value_parser = count::<u32>(1..=u32::MAX.into()))]
    pub(super) iters: u32,
    /// Stream each size for this long, in place of --iters requests
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = count::<u32>(1..=u32::MAX.into()))]
    pub(super) duration: Option<u32>,
    /// The start and the end of --duration that are not measured [default: a quarter, rounded down]
    #[arg(short = 'f', long, value_name = "SECONDS", requires = "duration", value_parser = numbers::limited::<u32>(0, "less than half of --duration"))]
    margin: Option<u32>,
    /// Queue pairs, each with --tx-depth requests in flight
    #[arg(short, long = "qp", alias = "qps", value_name = "N", default_value = "1", value_parser = numbers::depth)]
    pub(super) qps: u32,
    /// Requests in flight while the rate is measured [default: 32, or as many as fit 2 MiB]
    #[arg(short, long, value_name = "N", value_parser = numbers::depth)]
    pub(super) tx_depth: Option<u32>,
    /// The path's MTU. A server whose port has a smaller one lowers it [default: the port's]
    #[arg(short, long, value_name = "BYTES", value_parser = numbers::mtu)]
    pub(super) mtu: Option<Mtu>,
    /// Give bandwidth in Gb/s, of 10⁹ bits
    #[arg(long = "report_gbits", alias = "report-gbits")]
    pub(super) gigabits: bool,
    /// perftest's flag against its warning on the CPU's speed. Our clock does not depend on that
    #[arg(short = 'F', long = "CPU-freq")]
    _cpu_frequency: bool,
    /// perftest's flag against measuring a peak, which we never do.
    #[arg(short = 'N', long = "noPeak", hide = true)]
    _no_peak: bool,
    /// perftest's flag for the transport, of which we have one.
    #[arg(short = 'c', long = "connection", hide = true, ignore_case = true, value_parser = ["RC"])]
    _connection: Option<String>,
    #[command(flatten)]
    pub(super) place: site::Args,
}

/// The times of a stream that runs for `--duration`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub duration: Duration,
    /// What is left out at each end.
    pub margin: Duration,
}

impl Args {
    /// Refuses flags that contradict each other.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.op != Op::Atomic || self.sizes().iter().all(|&size| size == ATOMIC_BYTES),
            "an atomic is always {ATOMIC_BYTES} bytes; leave {} out",
            if self.all { "--all" } else { "--size" }
        );
        if let Some((duration, margin)) = self.duration.zip(self.margin) {
            let most = (duration - 1) / 2;
            ensure!(margin <= most, "--margin is {margin}, but that --duration takes 0 to {most}");
        }
        Ok(())
    }

    pub(super) fn sizes(&self) -> Vec<u32> {
        match self {
            Self { all: true, .. } => (1..=LOG_LARGEST).map(|log| 1 << log).collect(),
            Self { size, .. } if !size.is_empty() => size.clone(),
            Self { op: Op::Atomic, .. } => vec![ATOMIC_BYTES],
            Self { duration: Some(_), .. } => vec![TIMED_SIZE],
            _ => SIZES.into(),
        }
    }

    /// The default margin is perftest's (`force_dependecies` in `perftest_parameters.c`).
    pub(super) fn timing(&self) -> Option<Timing> {
        let seconds = |count: u32| Duration::from_secs(count.into());
        self.duration.map(|duration| Timing {
            duration: seconds(duration),
            margin: seconds(self.margin.unwrap_or(duration / 4)),
        })
    }
}
