//! What posting and polling cost the CPU, in each stack.
//!
//! A round posts a burst, has the card's stand-in complete it, and polls it. Only the calls of one
//! case, with the loop around them, are measured.

mod c;
mod ours;

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use bareverbs::Safe;
use bareverbs::raw::Raw;

use crate::cards::{FIRST_QPN, Finished, Message, Outcome};
use crate::kernel::{Kernel, Opening};
use crate::libibverbs::{Sizes, Verb};

pub const BURST: usize = 256;
const BATCH: usize = 16;
const CAPACITY: u32 = 1023;
const PAYLOAD_BYTES: usize = 8;
const INLINE_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Case {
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
    /// As `Poll16`, with the entries alternating between two queue pairs.
    Mixed16,
    /// As `Poll16`, with each entry for the next of that many queue pairs.
    Among(usize),
}

impl Case {
    const ALL: [Self; 8] = [
        Self::Write,
        Self::Inline,
        Self::Write16,
        Self::Recv,
        Self::Poll1,
        Self::Poll16,
        Self::Idle,
        Self::Mixed16,
    ];

    const AMONG: [usize; 6] = [1, 2, 10, 100, 1000, 10_000];

    fn name(self) -> String {
        match self {
            Self::Among(qps) => qps.to_string(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    fn qps(self) -> usize {
        match self {
            Self::Among(qps) => qps,
            Self::Mixed16 => 2,
            _ => 1,
        }
    }

    /// A safe completion queue on a NetXtreme takes half as many queue pairs as entries.
    fn capacity(self) -> u32 {
        CAPACITY.max(2 * self.qps() as u32)
    }

    /// Queues that fill a safe completion queue between them.
    fn sizes(self) -> Sizes {
        let depth = (2 * BURST / self.qps()).max(1) as u32;
        Sizes {
            send_depth: depth,
            recv_depth: depth - 1,
            send_sges: 1,
            recv_sges: 1,
            inline_bytes: INLINE_BYTES as u32,
        }
    }
}

/// Each method that is measured handles a burst, and returns how many requests it handled.
trait Stack: Sized {
    const NAME: &str;

    fn open(kernel: &Kernel, case: Case) -> Result<(Self, Opening)>;

    /// Gets the next burst's buffers ready.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, qp: usize) -> usize;
    /// Posts a single write. It is never measured.
    fn write_one(&mut self, qp: usize, id: u64) -> bool;
    fn inline(&mut self) -> usize;
    fn write16(&mut self) -> usize;
    fn recv(&mut self) -> usize;
    fn poll1(&mut self) -> usize;
    fn poll16(&mut self) -> usize;
    fn idle(&mut self) -> usize;

    /// The identifier of each completion of the last burst, or `None` for a failure.
    fn take_ids(&mut self) -> Vec<Option<u64>>;
}

/// Callgrind counts only inside this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn measured(work: &mut dyn FnMut() -> usize) -> usize {
    black_box(work())
}

/// Callgrind writes out its count after this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn case_ended(case: Case) {
    black_box(case);
}

struct Meter<S> {
    stack: S,
    card: Opening,
    case: Case,
    best: f64,
}

impl<S: Stack> Meter<S> {
    fn run(&mut self, is_measured: bool, work: fn(&mut S) -> usize) -> usize {
        if !is_measured {
            return work(&mut self.stack);
        }
        let start = Instant::now();
        let handled = measured(&mut || work(&mut self.stack));
        self.best = self.best.min(start.elapsed().as_nanos() as f64 / BURST as f64);
        handled
    }

    fn round(&mut self) -> Result<()> {
        let case = self.case;
        for qp in 0..case.qps() {
            self.stack.prepare()?;
            let posted = match case {
                Case::Inline => self.run(true, S::inline),
                Case::Write16 => self.run(true, S::write16),
                Case::Recv => self.run(true, S::recv),
                Case::Write => self.run(true, |stack| stack.write(0)),
                _ => self.stack.write(qp),
            };
            ensure!(posted == BURST, "{} refused a request in {case:?}", S::NAME);
            self.card.card(|card| card.look());
        }
        ensure!(
            self.run(case == Case::Idle, S::idle) == 0,
            "{} found a completion too early",
            S::NAME
        );
        for pass in 0..case.qps() {
            self.complete(0)?;
            let polled = match case {
                Case::Poll1 => self.run(true, S::poll1),
                _ => {
                    self.run(case == Case::Poll16 || case == Case::Mixed16 && pass == 0, S::poll16)
                }
            };
            let expected =
                (pass * BURST..).take(BURST).map(|index| Some((index / case.qps()) as u64));
            ensure!(
                polled == BURST && self.stack.take_ids().into_iter().eq(expected),
                "{} polled wrongly in {case:?}",
                S::NAME
            );
        }
        Ok(())
    }

    /// A round of [`Case::Among`], which starts with request number `first`.
    fn round_among(&mut self, first: usize) -> Result<()> {
        self.stack.prepare()?;
        for id in 0..BURST {
            let qp = (first + id) % self.case.qps();
            ensure!(self.stack.write_one(qp, id as u64), "{} refused a request", S::NAME);
            self.card.card(|card| card.fetch_sends(FIRST_QPN + qp as u32));
        }
        self.complete(first)?;
        let polled = self.run(true, S::poll16);
        let is_in_order = self.stack.take_ids().into_iter().eq((0..BURST as u64).map(Some));
        ensure!(polled == BURST && is_in_order, "{} lost a request", S::NAME);
        Ok(())
    }

    fn complete(&self, first: usize) -> Result<()> {
        let bytes = PAYLOAD_BYTES as u32;
        let finished = match self.case {
            Case::Recv => {
                Finished::Receive(Message { verb: Verb::Send, bytes, ..Message::default() })
            }
            Case::Inline => Finished::Send { silent: 0, bytes: INLINE_BYTES as u32 },
            _ => Finished::Send { silent: 0, bytes },
        };
        let outcome = |index| Outcome {
            qpn: FIRST_QPN + ((first + index) % self.case.qps()) as u32,
            finished,
            failure: None,
        };
        self.card
            .card(|card| (0..BURST).try_for_each(|index| card.complete(&outcome(index)).map(drop)))
    }
}

fn measure<S: Stack>(kernel: &Kernel, case: Case, rounds: usize) -> Result<()> {
    let (stack, card) = S::open(kernel, case)?;
    let mut meter = Meter { stack, card, case, best: f64::INFINITY };
    (0..rounds).try_for_each(|round| match case {
        Case::Among(_) => meter.round_among(round * BURST),
        _ => meter.round(),
    })?;
    case_ended(case);
    println!("{}\t{}\t{}\t{:.2}", S::NAME, case.name(), rounds * BURST, meter.best);
    Ok(())
}

pub fn run(kernel: &Kernel, rounds: usize, among_queues: bool) -> Result<()> {
    let cases = if among_queues { &Case::AMONG.map(Case::Among)[..] } else { &Case::ALL };
    for &case in cases {
        measure::<c::C>(kernel, case, rounds)?;
        measure::<ours::Ours<Raw>>(kernel, case, rounds)?;
        measure::<ours::Ours<Safe>>(kernel, case, rounds)?;
    }
    Ok(())
}
