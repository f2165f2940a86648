//! The figures of a run.

use std::fmt;
use std::time::Duration;

use bareverbs::Mtu;
use hdrhistogram::Histogram;
use serde::Serialize;

use super::{Op, Plan};
use crate::site::{Role, Sites};

#[derive(Debug, Serialize)]
pub struct Report {
    device: String,
    model: bool,
    role: Role,
    op: Op,
    iters: u32,
    tx_depth: u32,
    mtu: u32,
    /// A server has none.
    results: Vec<Row>,
}

/// The figures of one size.
#[derive(Debug, Serialize)]
pub struct Row {
    size: u32,
    messages_per_second: f64,
    bytes_per_second: f64,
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
    pub(super) fn new(sites: &Sites<'_>, plan: Plan, mtu: Mtu, results: Vec<Row>) -> Self {
        let (Plan { op, iters, tx_depth, .. }, card) = (plan, &sites.near.card);
        let (device, model) = (card.name.clone(), card.model().is_some());
        Self { device, model, role: sites.role, op, iters, tx_depth, mtu: mtu.bytes(), results }
    }
}

impl Row {
    /// From a stream of `messages` that took `elapsed`, and the times of single ones.
    pub fn new(size: u32, messages: u32, elapsed: Duration, nanoseconds: &Histogram<u64>) -> Self {
        let messages_per_second = f64::from(messages) / elapsed.as_secs_f64();
        let [min, p50, p90, p99, p999, max] = [0.0, 0.5, 0.9, 0.99, 0.999, 1.0]
            .map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
        Self {
            size,
            messages_per_second,
            bytes_per_second: messages_per_second * f64::from(size),
            latency_us: Latency { min, p50, p90, p99, p999, max },
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, iters, tx_depth, mtu, .. } = self;
        writeln!(
            f,
            "{op:?}: {iters} requests of each size, up to {tx_depth} in flight, MTU {mtu}"
        )?;
        if self.role == Role::Server {
            return writeln!(f, "The client has finished, and has the figures.");
        }
        write!(f, "{:>10} {:>12} {:>10}", "bytes", "messages/s", "MB/s")?;
        let heads = ["min us", "p50 us", "p90 us", "p99 us", "p99.9 us", "max us"];
        heads.iter().try_for_each(|head| write!(f, " {head:>9}"))?;
        for Row { size, messages_per_second, bytes_per_second, latency_us } in &self.results {
            write!(f, "\n{size:>10} {messages_per_second:>12.0} {:>10.2}", bytes_per_second / 1e6)?;
            let Latency { min, p50, p90, p99, p999, max } = latency_us;
            [min, p50, p90, p99, p999, max].iter().try_for_each(|us| write!(f, " {us:>9.2}"))?;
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
