//! The cases, and the queues that each runs on.

use std::fmt;
use std::str::FromStr;

use super::{BURST, INLINE_BYTES};
use crate::libibverbs::Sizes;

const DEPTH: u32 = 2 * BURST as u32;
const CAPACITY: u32 = 2 * DEPTH - 1;
/// The most QPs that `c/verbs.c` has room for.
const MOST_QPS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Case {
    /// A signalled RDMA write of one entry, with its doorbell.
    Write,
    /// A signalled inline send, pushed to the card where that is possible.
    Inline,
    /// Such writes in batches.
    Write16,
    Recv,
    /// A write's completion, one to a call.
    Poll1,
    Poll16,
    /// A poll that finds nothing.
    Idle,
    /// As `Poll16`, with the CQEs alternating between two QPs.
    Mixed16,
    /// A receive of an SRQ: its post and its poll, both in batches.
    Srq16,
    /// A receive and a send, each posted and polled alone. Safe buffers come from the pool and go back.
    Reply,
    /// As `Poll16`, with each CQE for another of that many QPs.
    Among(usize),
}

impl Case {
    const NAMED: [Self; 10] = [
        Self::Write,
        Self::Inline,
        Self::Write16,
        Self::Recv,
        Self::Poll1,
        Self::Poll16,
        Self::Idle,
        Self::Mixed16,
        Self::Srq16,
        Self::Reply,
    ];

    pub fn qps(self) -> usize {
        match self {
            Self::Among(qps) => qps,
            Self::Mixed16 => 2,
            _ => 1,
        }
    }

    /// The most work requests that are outstanding at once.
    pub fn outstanding(self) -> usize {
        if self == Self::Reply { 2 * BURST } else { self.qps().next_multiple_of(BURST) }
    }

    pub fn srq_depth(self) -> Option<u32> {
        (self == Self::Srq16).then_some(DEPTH - 1)
    }

    pub fn sizes(self) -> Sizes {
        let (send_depth, recv_depth) = match self {
            Self::Among(qps) => ((DEPTH / qps as u32).max(2), 0),
            Self::Srq16 => (DEPTH, 0),
            _ => (DEPTH, DEPTH - 1),
        };
        let inline_bytes = INLINE_BYTES as u32;
        Sizes { send_depth, recv_depth, send_sges: 1, recv_sges: 1, inline_bytes }
    }

    /// The CQ's capacity. At the safe level it must hold all that its queues can, which only
    /// `Mixed16` makes more than the others' CQ holds.
    pub fn capacity(self, is_safe: bool) -> u32 {
        let Sizes { send_depth, recv_depth, .. } = self.sizes();
        match self {
            Self::Mixed16 if !is_safe => CAPACITY,
            _ => CAPACITY.max(self.qps() as u32 * (send_depth + recv_depth)),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Among(qps) => qps.fmt(f),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl FromStr for Case {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let among = name.parse().ok().filter(|qps| (1..=MOST_QPS).contains(qps)).map(Self::Among);
        Self::NAMED.into_iter().find(|case| case.to_string() == name).or(among).ok_or_else(|| {
            let names = Self::NAMED.map(|case| case.to_string()).join(", ");
            format!("a case is one of {names}, or a number of QPs from 1 to {MOST_QPS}")
        })
    }
}
