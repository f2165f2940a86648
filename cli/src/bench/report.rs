//! The figures of a run.

use std::fmt;
use std::time::Duration;

use bareverbs::Mtu;
use hdrhistogram::Histogram;
use serde::Serialize;

use super::Args;
use super::plan::{Op, Plan};
use crate::site::{Role, Sites};

#[derive(Debug, Serialize)]
pub struct Report {
    device: String,
    model: bool,
    role: Role,
    op: Op,
    iters: u32,
    /// In seconds.
    duration: Option<u32>,
    qps: u32,
    /// The first size's.
    tx_depth: u32,
    mtu: u32,
    /// A server has none.
    results: Vec<Row>,
    #[serde(skip)]
    in_gigabits: bool,
}

/// The figures of one size.
#[derive(Debug, Serialize)]
pub struct Row {
    size: u32,
    tx_depth: u32,
    /// The requests in the part of the stream that was measured, and how long that took.
    messages: u64,
    seconds: f64,
    messages_per_second: f64,
    bytes_per_second: f64,
    gigabits_per_second: f64,
    latency_us: Latency,
}

/// From a post to its completion.
#[derive(Debug, Serialize)]
struct Latency {
    min: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Report {
    pub(super) fn new(
        sites: &Sites<'_>,
        args: &Args,
        plan: Plan,
        mtu: Mtu,
        results: Vec<Row>,
    ) -> Self {
        let (Plan { op, iters, duration, qps, tx_depth, .. }, card) = (plan, &sites.near.card);
        let (device, model) = (card.name.clone(), card.software().is_some());
        let (role, mtu, in_gigabits) = (sites.role, mtu.bytes(), args.gigabits);
        Self { device, model, role, op, iters, duration, qps, tx_depth, mtu, results, in_gigabits }
    }
}

impl Row {
    /// From a stream of `messages` that took `elapsed`, and the times of single ones.
    pub fn new(
        size: u32,
        tx_depth: u32,
        messages: u64,
        elapsed: Duration,
        nanoseconds: &Histogram<u64>,
    ) -> Self {
        let seconds = elapsed.as_secs_f64();
        let messages_per_second = messages as f64 / seconds;
        let bytes_per_second = messages_per_second * f64::from(size);
        let [min, p50, p90, p99, p999, max] = [0.0, 0.5, 0.9, 0.99, 0.999, 1.0]
            .map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
        Self {
            size,
            tx_depth,
            messages,
            seconds,
            messages_per_second,
            bytes_per_second,
            gigabits_per_second: bytes_per_second * 8e-9,
            latency_us: Latency { min, p50, p90, p99, p999, max },
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, iters, qps, tx_depth, mtu, .. } = self;
        match self.duration {
            Some(seconds) => write!(f, "{op:?}: {seconds} s of each size")?,
            None => write!(f, "{op:?}: {iters} requests of each size")?,
        }
        let deepest = self.results.iter().map(|row| row.tx_depth).max().unwrap_or(*tx_depth);
        write!(f, ", up to {deepest} in flight")?;
        if *qps != 1 {
            write!(f, ", on each of {qps} queue pairs")?;
        }
        writeln!(f, ", MTU {mtu}")?;
        if self.role == Role::Server {
            return writeln!(f, "The client has finished, and has the figures.");
        }
        let (unit, digits) = if self.in_gigabits { ("Gb/s", 4) } else { ("MB/s", 2) };
        write!(f, "{:>10} {:>12} {unit:>10}", "bytes", "messages/s")?;
        let heads = ["min us", "p50 us", "p90 us", "p99 us", "p99.9 us", "max us"];
        heads.iter().try_for_each(|head| write!(f, " {head:>9}"))?;
        for row @ Row { size, messages_per_second, latency_us, .. } in &self.results {
            let bandwidth =
                if self.in_gigabits { row.gigabits_per_second } else { row.bytes_per_second / 1e6 };
            write!(f, "\n{size:>10} {messages_per_second:>12.0} {bandwidth:>10.digits$}")?;
            let Latency { min, p50, p90, p99, p999, max } = latency_us;
            [min, p50, p90, p99, p999, max].iter().try_for_each(|us| write!(f, " {us:>9.2}"))?;
            if row.tx_depth != deepest {
                write!(f, "  ({} in flight)", row.tx_depth)?;
            }
        }
        if self.model {
            write!(
                f,
                "\nThese figures are the software model's, on this CPU. They are not a card's."
            )?;
        }
        Ok(())
    }
}
