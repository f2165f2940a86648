//! Faults that wait for their occasion, and the count of those that have struck.

use alloc::vec::Vec;

use bareverbs::Status;

use super::{Fault, When};

/// The faults of one card, or of the packets from some ports.
#[derive(Debug)]
pub(crate) struct Faults {
    waiting: Vec<(Fault, When)>,
    pub(crate) strikes: Vec<(Fault, u64)>,
    /// Set by a hung command, and cleared with the faults.
    pub(crate) hanging: bool,
    /// A spurious interrupt or a fatal error that has struck, for the end of this step.
    pub(crate) sudden: Vec<Fault>,
    pub(crate) random: fastrand::Rng,
}

impl Default for Faults {
    fn default() -> Self {
        Self::new(0)
    }
}

impl Faults {
    pub(crate) fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            waiting: Vec::new(),
            strikes: Vec::new(),
            hanging: false,
            sudden: Vec::new(),
            random,
        }
    }

    pub(crate) fn add(&mut self, fault: Fault, when: When) {
        if when != When::Nth(0) {
            self.waiting.push((fault, when));
        }
    }

    pub(crate) fn clear(&mut self) {
        self.waiting.clear();
        self.hanging = false;
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Counts an occasion for each fault that `applies`, and returns the first that strikes.
    #[inline]
    pub(crate) fn strike(&mut self, applies: impl Fn(Fault) -> bool) -> Option<Fault> {
        if self.is_idle() { None } else { self.count(&applies).inspect(|&it| self.note(it)) }
    }

    /// Counts an occasion for `fault`, and tells whether it strikes.
    #[inline]
    pub(crate) fn strikes(&mut self, fault: Fault) -> bool {
        self.strike(|waiting| waiting == fault).is_some()
    }

    /// Counts a firmware command, which may hang. Returns the status that it must fail with.
    pub(crate) fn command(&mut self, opcode: u16) -> Option<u8> {
        let struck = self.strike(|fault| match fault {
            Fault::CommandStatus { opcode: only, .. } | Fault::CommandHang { opcode: only } => {
                only.is_none_or(|only| only == opcode)
            }
            _ => false,
        })?;
        let Fault::CommandStatus { status, .. } = struck else {
            self.hanging = true;
            return None;
        };
        Some(status)
    }

    /// Counts a send request, and returns the status that it must fail with.
    #[inline]
    pub(crate) fn send(&mut self) -> Option<Status> {
        if self.is_idle() { None } else { self.request(|it| matches!(it, Fault::SendStatus(_))) }
    }

    /// The same for a receive.
    #[inline]
    pub(crate) fn receive(&mut self) -> Option<Status> {
        if self.is_idle() { None } else { self.request(|it| matches!(it, Fault::ReceiveStatus(_))) }
    }

    #[cold]
    fn request(&mut self, applies: fn(Fault) -> bool) -> Option<Status> {
        for fault in [Fault::SpuriousInterrupt, Fault::Fatal] {
            if self.strikes(fault) {
                self.sudden.push(fault);
            }
        }
        match self.strike(applies)? {
            Fault::SendStatus(status) | Fault::ReceiveStatus(status) => Some(status),
            _ => None,
        }
        .filter(|&status| status != Status::Success)
    }

    /// Like [`strike`](Self::strike), but leaves it to the caller to [`note`](Self::note) it.
    #[cold]
    pub(crate) fn count(&mut self, applies: &dyn Fn(Fault) -> bool) -> Option<Fault> {
        let mut struck = None;
        self.waiting.retain_mut(|(fault, when)| {
            let (strikes, stays) = match when {
                _ if !applies(*fault) => (false, true),
                When::Nth(left) => {
                    *left -= 1;
                    (*left == 0, *left != 0)
                }
                When::Rate(rate) => (self.random.f64() < *rate, true),
                When::Always => (true, true),
            };
            struck = struck.or(strikes.then_some(*fault));
            stays
        });
        struck
    }

    #[cold]
    pub(crate) fn note(&mut self, fault: Fault) {
        tally(&mut self.strikes, &[(fault, 1)]);
    }
}

/// Adds `more` to the counts in `sum`.
pub(crate) fn tally(sum: &mut Vec<(Fault, u64)>, more: &[(Fault, u64)]) {
    for &(fault, times) in more {
        match sum.iter_mut().find(|(known, _)| *known == fault) {
            Some((_, count)) => *count += times,
            None => sum.push((fault, times)),
        }
    }
}
