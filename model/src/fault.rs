//! Faults that a test injects into one card.

use alloc::vec::Vec;

use crate::CompletionStatus;
use crate::transport::SendWqe;

/// Something that goes wrong in a card or its host. Each kind counts its own occasions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// A firmware command does nothing, and ends with `status`.
    CommandStatus {
        /// The command to fail, or `None` for any.
        opcode: Option<u16>,
        /// The family's code for the failure.
        status: u8,
    },
    /// A firmware command waits until the faults are cleared, and then runs and answers late.
    CommandHang {
        /// The command to hold, or `None` for any.
        opcode: Option<u16>,
    },
    /// The [`Host`](crate::Host) refuses a DMA block, a mapping or private memory.
    Allocation,
    /// One of the card's reads or writes of memory fails.
    Dma,
    /// The card is pulled out just before a register access.
    Removal,
    /// A send request fails with this status instead of running.
    Completion(CompletionStatus),
    /// A completion entry has the right owner bit and is otherwise random.
    MalformedCqe,
    /// A completion queue overruns as if it were full.
    CqOverrun,
    /// An interrupt is not delivered.
    LostInterrupt,
}

/// On which of its occasions a [`Fault`] strikes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum When {
    /// On this one alone, counting the next as 1.
    Nth(u64),
    /// On each with this probability, drawn from the fabric's seed.
    Rate(f64),
    /// On all.
    Always,
}

/// The faults that wait in one card.
pub(crate) struct Faults {
    waiting: Vec<(Fault, When)>,
    pub(crate) fired: u64,
    /// Set by a hung command, and cleared with the faults.
    pub(crate) hanging: bool,
    pub(crate) random: fastrand::Rng,
}

impl Faults {
    pub(crate) fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { waiting: Vec::new(), fired: 0, hanging: false, random }
    }

    pub(crate) fn add(&mut self, fault: Fault, when: When) {
        self.waiting.push((fault, when));
    }

    pub(crate) fn clear(&mut self) {
        self.waiting.clear();
        self.hanging = false;
    }

    /// Counts an occasion for each fault that `applies`, and returns the first that strikes.
    #[inline]
    pub(crate) fn strike(&mut self, applies: impl Fn(Fault) -> bool) -> Option<Fault> {
        if self.waiting.is_empty() { None } else { self.count(&applies) }
    }

    /// Counts an occasion for `fault`, and tells whether it strikes.
    #[inline]
    pub(crate) fn strikes(&mut self, fault: Fault) -> bool {
        self.strike(|waiting| waiting == fault).is_some()
    }

    /// Counts an occasion for [`Fault::Completion`], and fails the request if it strikes.
    #[inline]
    pub(crate) fn spoil_request(&mut self, wqe: &mut SendWqe) {
        if let Some(Fault::Completion(status)) =
            self.strike(|fault| matches!(fault, Fault::Completion(_)))
        {
            wqe.fault = Some(status).filter(|&status| status != CompletionStatus::Success);
        }
    }

    #[cold]
    fn count(&mut self, applies: &dyn Fn(Fault) -> bool) -> Option<Fault> {
        let mut struck = None;
        self.waiting.retain_mut(|(fault, when)| {
            let (strikes, stays) = match when {
                _ if !applies(*fault) => (false, true),
                When::Nth(left) => {
                    *left = left.saturating_sub(1);
                    (*left == 0, *left != 0)
                }
                When::Rate(rate) => (self.random.f64() < *rate, true),
                When::Always => (true, true),
            };
            struck = struck.or(strikes.then_some(*fault));
            stays
        });
        self.fired += u64::from(struck.is_some());
        struck
    }
}
