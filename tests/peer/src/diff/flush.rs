//! What is done differently on a card that leaves flushing to software.

use anyhow::{Result, ensure};

use super::{EVERYTHING, Run};
use crate::cards::{FIRST_QPN, Habits, Outcome};
use crate::libibverbs::Work;

impl Run {
    /// The part of a batch that C is given, of which we took `ours`. Its queues may hold more than
    /// ours, or longer requests, and then it is not asked to refuse such a one.
    pub(super) fn offered_to_c<'a>(
        &self,
        works: &'a [Work],
        ours: usize,
        oversized: Option<usize>,
    ) -> Option<&'a [Work]> {
        let Habits { flushes_in_software, has_other_lengths, .. } = self.row.habits;
        let may_take_more =
            if oversized == Some(ours) { has_other_lengths } else { flushes_in_software };
        if may_take_more { (ours != 0).then(|| &works[..ours]) } else { Some(works) }
    }

    /// Polls all that waits. That also takes C past the holes that its reset leaves in the ring.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        if self.row.habits.flushes_in_software { self.poll_up_to(EVERYTHING) } else { Ok(()) }
    }

    /// Fails a queue pair's oldest send or a receive, compares what is flushed, and resets it.
    pub(super) fn fail_and_flush(&mut self, index: usize) -> Result<()> {
        self.catch_up()?;
        // The oldest send fails, whether or not it asked for a completion.
        self.qps[index].sends.iter_mut().for_each(|(_, signaled)| *signaled = true);
        let finished = self.finish(index);
        let qp = &self.qps[index];
        let expected = usize::from(finished.is_some()) + qp.sends.len() + qp.receives.len();
        let Some(finished) = finished else { return self.reset(index) };
        let outcome = Outcome {
            qpn: FIRST_QPN + index as u32,
            finished,
            failure: Some(self.random.rng.u32(..)),
        };
        for opening in &self.cards {
            opening.card(|card| card.complete(&outcome))?;
        }

        let [mut c, mut ours] = self.reports(EVERYTHING)?;
        ensure!(
            c.len() == expected && c.first() == ours.first(),
            "C fails\n  {c:x?}\nand we fail\n  {ours:x?}"
        );
        [&mut c, &mut ours].into_iter().for_each(|reports| reports.sort_by_key(|report| report.id));
        ensure!(c == ours, "C flushes\n  {c:x?}\nand we flush\n  {ours:x?}");
        self.count("failures", 1);
        self.count("flushes", expected - 1);
        self.reset(index)
    }
}
