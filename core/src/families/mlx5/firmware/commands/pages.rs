//! Giving the firmware pages, and taking them back.

use core::time::Duration;

use super::{Commands, PAGE_EVENTS};
use crate::backend::Deadline;
use crate::families::mellanox::events::bit;
use crate::families::mlx5::firmware::call::Call;
use crate::families::mlx5::firmware::slots::PAGES_AT_ONCE;
use crate::families::mlx5::layout::{
    Eqe, EventType, HEAD_BYTES, Opcode, PAGE_BYTES, PageAction, PageStage, ReplyHead,
};
use crate::hal::Interrupt;
use crate::{Error, Result};

/// How long the firmware may keep its last pages (Linux, `MLX5_TO_RECLAIM_PAGES_MS`).
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);

impl Commands {
    /// How many pages the firmware wants for a stage of its start, and for which function.
    pub fn pages_wanted(&mut self, stage: PageStage) -> Result<(u32, i32)> {
        let reply = self.run(Opcode::QUERY_PAGES.plain().modifier(stage.0))?;
        Ok((reply.get(ReplyHead::NUMBER), reply.get(ReplyHead::RESULT).cast_signed()))
    }

    /// From now on, answers the firmware's requests for pages.
    pub fn start_page_events(&mut self, uar: u32) -> Result<()> {
        self.page_events.uar = uar;
        let command = self.page_events.command(bit(EventType::PAGE_REQUEST), 0);
        let ring = self.page_events.buffer.bus().0;
        let eqn = self.create(Call { list: (1, &|_| ring), ..Opcode::CREATE_EQ.with(&command) })?;
        self.page_events.eqn = Some(eqn as u8);
        self.page_events.publish(self.function, 0, self.interrupt == Interrupt::MsiX);
        Ok(())
    }

    pub fn stop_page_events(&mut self) -> Result<()> {
        self.serve_pages();
        let eqn = self.page_events.eqn.take();
        self.stop_events(eqn)
    }

    /// Answers the requests that have come, at most one ring of them.
    pub fn serve_pages(&mut self) {
        for _ in 0..PAGE_EVENTS {
            let Some(event) = self.page_events.next() else { return };
            let consumer = self.page_events.consumer;
            self.page_events.publish(self.function, consumer, self.interrupt == Interrupt::MsiX);
            let (function, pages) =
                (event.get(Eqe::FUNCTION).into(), event.get(Eqe::PAGES).cast_signed());
            if event.get(Eqe::TYPE) == EventType::PAGE_REQUEST
                && let Err(error) = self.balance((function, pages))
            {
                self.shortage = Some(error);
                if pages > 0 {
                    // If even this fails, whatever waits for the pages times out.
                    _ = self
                        .manage(Opcode::MANAGE_PAGES.on(function).modifier(PageAction::REFUSE.0));
                }
            }
        }
    }

    fn manage(&mut self, call: Call<'_>) -> Result<ReplyHead> {
        self.function.running()?;
        self.exchange(self.slots.for_pages(), &call, None, |_| {})
    }

    /// Gives the firmware that many pages, or asks for as many back if the count is negative.
    pub fn balance(&mut self, (function, pages): (u32, i32)) -> Result<()> {
        let outcome = match pages {
            1.. => self.give(function, pages.unsigned_abs()),
            _ => self.take(function, pages.unsigned_abs()),
        };
        self.pool.shrink();
        outcome
    }

    fn give(&mut self, function: u32, mut wanted: u32) -> Result<()> {
        self.pool.allow(wanted)?;
        while wanted != 0 {
            let (first, count) = self.pool.lend(self.function, wanted, PAGES_AT_ONCE)?;
            let page = |index| first + u64::from(index) * PAGE_BYTES as u64;
            let call =
                Opcode::MANAGE_PAGES.on(function).modifier(PageAction::GIVE.0).argument(count);
            // After any other failure, the card has been stopped or may have taken them.
            if let Err(error) = self.manage(Call { list: (count, &page), ..call }) {
                let refused = if matches!(error, Error::Command { .. }) { count } else { 0 };
                (0..refused).for_each(|index| self.pool.take_back(page(index)));
                return Err(error);
            }
            wanted -= count;
        }
        Ok(())
    }

    /// Takes back up to `most` pages: as many as the firmware can spare now.
    fn take(&mut self, function: u32, most: u32) -> Result<()> {
        let mut left = most.min(self.pool.lent);
        while left != 0 {
            let asked = left.min(PAGES_AT_ONCE);
            let call =
                Opcode::MANAGE_PAGES.on(function).modifier(PageAction::TAKE.0).argument(asked);
            let reply_bytes = HEAD_BYTES + asked as usize * size_of::<u64>();
            let count =
                self.manage(Call { reply_bytes, ..call })?.get(ReplyHead::NUMBER).min(asked);
            for index in 0..count as usize {
                let mut address = [0; size_of::<u64>()];
                self.slots.copy_reply(
                    self.slots.for_pages(),
                    HEAD_BYTES + index * address.len(),
                    &mut address,
                );
                self.pool.take_back(u64::from_be_bytes(address));
            }
            left = if count == 0 { 0 } else { left - count };
        }
        Ok(())
    }

    /// Takes back every page, from firmware that has been torn down.
    pub fn reclaim(&mut self) -> Result<()> {
        let deadline = Deadline::after(self.function.clock(), RECLAIM_TIMEOUT);
        deadline.wait_for("the firmware's last pages", Duration::from_millis(1), || {
            self.balance((0, i32::MIN)).map(|()| (self.pool.lent == 0).then_some(()))
        })
    }

    /// How many pages the firmware has.
    pub fn pages_lent(&self) -> u32 {
        self.pool.lent
    }
}
