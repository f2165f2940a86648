//! The rounds of one case in one stack.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{BURST, Case, INLINE_BYTES, PAYLOAD_BYTES, Stack};
use crate::cards::{FIRST_QPN, FIRST_SRQN, Finished, Message, Outcome};
use crate::kernel::{Kernel, Opening};
use crate::libibverbs::Verb;

const SENT: Finished = Finished::Send { silent: 0, bytes: PAYLOAD_BYTES as u32 };

/// Callgrind counts only inside this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn measured(work: &mut dyn FnMut() -> usize) -> usize {
    black_box(work())
}

pub trait Rounds {
    /// Runs at least that many bursts, and returns the measured time of each.
    fn measure(&mut self, bursts: usize) -> Result<Vec<Duration>>;
}

pub struct Meter<S> {
    stack: S,
    card: Opening,
    case: Case,
    /// The QPs, in the order of their CQEs.
    order: Vec<usize>,
    /// Until this is set, nothing is measured.
    is_warm: bool,
    /// The measured time of the present burst, and of those before it.
    spent: Duration,
    times: Vec<Duration>,
}

impl<S: Stack> Meter<S> {
    /// Also runs a first round, which pays for page faults and for the dynamic linker.
    pub fn open(kernel: &Kernel, case: Case) -> Result<Self> {
        let opened = S::open(kernel, case);
        let (stack, card) = opened.with_context(|| format!("{} cannot set up {case}", S::NAME))?;
        let mut order: Vec<_> = (0..case.qps()).collect();
        if let Case::Among(_) = case {
            // Peers do not take turns by QP number, so the CPU must not be able to guess the next.
            fastrand::Rng::with_seed(1).shuffle(&mut order);
        }
        let (spent, times) = Default::default();
        let mut meter = Self { stack, card, case, order, is_warm: false, spent, times };
        meter.measure(1)?;
        meter.is_warm = true;
        Ok(meter)
    }

    fn run(&mut self, is_measured: bool, work: fn(&mut S) -> usize) -> usize {
        if !(is_measured && self.is_warm) {
            return work(&mut self.stack);
        }
        let start = Instant::now();
        let handled = measured(&mut || work(&mut self.stack));
        self.spent += start.elapsed();
        handled
    }

    fn post(&mut self, is_measured: bool, work: fn(&mut S) -> usize) -> Result<()> {
        ensure!(self.run(is_measured, work) == BURST, "a request was refused");
        self.card.card(|card| card.look());
        Ok(())
    }

    /// Has the card finish a burst of requests, which are numbered from `first`.
    fn complete(&self, first: usize, finished: impl Fn(usize) -> Finished) -> Result<()> {
        let outcome = |id: usize| Outcome {
            qpn: FIRST_QPN + self.order[id % self.order.len()] as u32,
            finished: finished(id),
            failure: None,
        };
        let mut ids = first..first + BURST;
        self.card.card(|card| ids.try_for_each(|id| card.complete(&outcome(id)).map(drop)))
    }

    /// Polls that burst, which ends its measurement.
    fn poll(&mut self, first: usize, is_measured: bool, work: fn(&mut S) -> usize) -> Result<()> {
        let polled = self.run(is_measured, work);
        let expected = (first as u64..).take(BURST).map(Some);
        ensure!(polled == BURST, "{polled} completions came, not {BURST}");
        ensure!(self.stack.take_ids().into_iter().eq(expected), "the wrong completions came");
        self.times.push(std::mem::take(&mut self.spent));
        Ok(())
    }

    fn round_on_one_qp(&mut self) -> Result<()> {
        let (case, message) = (self.case, message());
        self.stack.prepare()?;
        let (post, finished): (fn(&mut S) -> usize, _) = match case {
            Case::Inline => (S::inline, Finished::Send { silent: 0, bytes: INLINE_BYTES as u32 }),
            Case::Write16 => (S::write16, SENT),
            Case::Recv => (S::recv, Finished::Receive(message)),
            Case::Srq16 => {
                (S::srq16, Finished::Shared { srqn: FIRST_SRQN, nth: 0, xrc: false, message })
            }
            _ => (S::write, SENT),
        };
        self.post(!matches!(case, Case::Poll1 | Case::Poll16 | Case::Idle), post)?;
        ensure!(self.run(case == Case::Idle, S::idle) == 0, "a completion came too early");
        self.complete(0, |_| finished)?;
        match case {
            Case::Poll1 => self.poll(0, true, S::poll1),
            _ => self.poll(0, matches!(case, Case::Poll16 | Case::Srq16), S::poll16),
        }
    }

    /// Every QP is posted to before any is polled, so that a poll does not find its QP in a cache
    /// only because the post has just been there.
    fn round_on_many_qps(&mut self) -> Result<()> {
        let requests = self.case.outstanding();
        for (first, &qp) in self.order.iter().enumerate() {
            for id in (first..requests).step_by(self.order.len()) {
                ensure!(self.stack.write_one(qp, id as u64), "a request was refused");
            }
            self.card.card(|card| card.fetch_sends(FIRST_QPN + qp as u32));
        }
        (0..requests).step_by(BURST).try_for_each(|first| {
            self.complete(first, |_| SENT)?;
            self.poll(first, true, S::poll16)
        })
    }

    fn round_of_replies(&mut self) -> Result<()> {
        self.post(true, S::take_and_recv)?;
        self.post(true, S::take_and_send)?;
        for first in [0, BURST] {
            self.complete(first, |id| [SENT, Finished::Receive(message())][id % 2])?;
            ensure!(self.run(true, S::poll_and_drop) == BURST, "a request did not succeed");
        }
        self.times.push(std::mem::take(&mut self.spent));
        Ok(())
    }
}

impl<S: Stack> Rounds for Meter<S> {
    fn measure(&mut self, bursts: usize) -> Result<Vec<Duration>> {
        while self.times.len() < bursts {
            let outcome = match self.case {
                Case::Mixed16 | Case::Among(_) => self.round_on_many_qps(),
                Case::Reply => self.round_of_replies(),
                _ => self.round_on_one_qp(),
            };
            outcome.with_context(|| format!("{} fails in {}", S::NAME, self.case))?;
        }
        Ok(std::mem::take(&mut self.times))
    }
}

fn message() -> Message {
    Message { verb: Verb::Send, bytes: PAYLOAD_BYTES as u32, ..Message::default() }
}
