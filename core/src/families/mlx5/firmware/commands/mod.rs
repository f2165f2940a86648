//! Running firmware commands, and giving the firmware the pages that it asks for meanwhile.
//!
//! Commands run one at a time, and are polled. One may stall until the firmware has more pages, so
//! requests for those have an event queue and a slot of their own (Linux, `cmd_work_handler`).

mod pages;

use core::time::Duration;

use super::call::Call;
use super::event_ring::EventRing;
use super::function::Function;
use super::pool::Pool;
use super::slots::{MAX_REPLY, Slot, Slots};
use crate::backend::{DmaBuffer, Private, stopped};
use crate::driver::pages::Pages;
use crate::families::mlx5::layout::{
    CommandHead, Eqe, HEAD_BYTES, INTERFACE_REVISION, Opcode, PAGE_BYTES, PAGE_SHIFT,
    READ_REGISTER, Register, ReplyHead, VERSIONS, Versions,
};
use crate::hal::Interrupt;
use crate::layout::Layout;
use crate::{Error, Result};

/// The longest that a command may take (Linux, `MLX5_TO_CMD_MS`).
const TIMEOUT: Duration = Duration::from_secs(60);
/// The entries of the queue of page requests.
const PAGE_EVENTS: u32 = (PAGE_BYTES / Eqe::SIZE) as u32;

/// Dropping it stops and resets the card, before any memory is freed.
pub struct Commands {
    pub function: &'static Function,
    /// Whether the card's interrupt reaches the platform. The card has no pin.
    pub interrupt: Interrupt,
    is_claimed: bool,
    slots: Slots,
    pool: Pool,
    page_events: EventRing,
    /// Why the firmware was last refused pages during the present command.
    shortage: Option<Error>,
}

impl Commands {
    /// The sizes of its blocks of DMA memory.
    pub const BLOCKS: [usize; 2] = [Slots::BYTES, PAGE_BYTES];

    /// Resets the card, and opens the way to its firmware.
    #[inline(never)]
    pub fn open(function: &'static Function) -> Result<Private<Self>> {
        let mut this = function.private().boxed(Self {
            function,
            interrupt: Interrupt::None,
            is_claimed: false,
            slots: Slots::new(function)?,
            pool: Pool::default(),
            page_events: EventRing::new(function, PAGE_EVENTS, 0)?,
            shortage: None,
        })?;
        function.claim()?;
        this.is_claimed = true;
        if function.read::<Versions>(VERSIONS, 0).get(Versions::INTERFACE) != INTERFACE_REVISION {
            return Err(Error::UndrivableCard {
                what: "a ConnectX whose firmware has another command interface than 5",
            });
        }
        // SAFETY: dropping this value stops the card first.
        unsafe { this.slots.start(function) }.map(|()| this)
    }

    /// Stops the card. Unless its firmware has been `closed` step by step, it is also reset.
    pub fn release(&mut self, closed: bool) -> Result<()> {
        if core::mem::take(&mut self.is_claimed) {
            return self.function.stop_or_reset(closed);
        }
        stopped(self.function.running())
    }

    /// Runs a command, and returns the start of its reply.
    pub fn run(&mut self, call: Call<'_>) -> Result<ReplyHead> {
        let function = self.function;
        function.running()?;
        let extra = Some(Slots::extra_bytes(&call)).filter(|&bytes| bytes != 0);
        let extra = extra.map(|bytes| function.dma().pages(bytes)).transpose()?;
        self.shortage = None;
        let outcome = self.exchange(Slots::MAIN, &call, extra.as_ref(), Self::serve_pages);
        // A refusal for lack of memory is better explained by the allocation that failed.
        outcome.map_err(|error| {
            self.shortage.filter(|_| matches!(error, Error::Command { .. })).unwrap_or(error)
        })
    }

    /// A command that does not end in time stops the card, so none outlasts this call.
    fn exchange(
        &mut self,
        slot: Slot,
        call: &Call<'_>,
        extra: Option<&DmaBuffer>,
        meanwhile: fn(&mut Self),
    ) -> Result<ReplyHead> {
        let function = self.function;
        let call = &Call { reply_bytes: call.reply_bytes.min(MAX_REPLY), ..*call };
        // SAFETY: each command has ended before its slot is used again, and `extra` is as large as
        // this one needs. The memory that a command names belongs to the object that runs it.
        unsafe { self.slots.post(function, slot, call, extra) };
        let what = call.head.get(CommandHead::OPCODE).name().unwrap_or("a command");
        function.await_firmware(what, TIMEOUT, || {
            if let Some(outcome) = self.slots.outcome(slot, &call.head) {
                return Ok(Some(outcome));
            }
            function.check()?;
            meanwhile(self);
            Ok(None)
        })?
    }

    /// Runs a command whose reply says only whether it has worked.
    pub fn order(&mut self, call: Call<'_>) -> Result<()> {
        self.run(call).map(drop)
    }

    /// Runs a command that creates something, and returns that thing's number.
    pub fn create(&mut self, call: Call<'_>) -> Result<u32> {
        self.run(call).map(|reply| reply.get(ReplyHead::NUMBER))
    }

    /// Runs a command that takes something from the card. See [`let_go`](crate::driver::guard::Guard::let_go).
    pub fn take_back(&mut self, call: Call<'_>) -> Result<()> {
        self.function.let_go(self.order(call))
    }

    /// The same, where nobody is left to tell of a failure. The thing's memory is about to be freed,
    /// so a card that insists on keeping it is stopped.
    pub fn discard(&mut self, call: Call<'_>) {
        if self.order(call).or_else(|_| self.order(call)).is_err()
            && self.function.running().is_ok()
        {
            self.function.halt();
        }
    }

    /// Runs a command, and fills `into` from byte `first` of its reply.
    pub fn fetch(&mut self, call: Call<'_>, first: usize, into: &mut [u8]) -> Result<()> {
        self.run(Call { reply_bytes: call.reply_bytes.max(first + into.len()), ..call })?;
        self.slots.copy_reply(Slots::MAIN, first, into);
        Ok(())
    }

    /// Runs a command whose whole reply is an `L`.
    pub fn query<L: Layout>(&mut self, call: Call<'_>) -> Result<L> {
        let mut reply = L::ZERO;
        self.fetch(call, 0, reply.as_mut()).map(|()| reply)
    }

    /// Reads the part of a firmware register that `asked` selects.
    pub fn read_register<L: Layout>(&mut self, register: Register, asked: L) -> Result<L> {
        let (call, mut found) = (Opcode::ACCESS_REG.on(register.0.into()), L::ZERO);
        let call = call.modifier(READ_REGISTER).body(asked.as_ref());
        self.fetch(call, HEAD_BYTES, found.as_mut()).map(|()| found)
    }

    pub fn write_register(&mut self, register: Register, value: &[u8]) -> Result<()> {
        let call = Opcode::ACCESS_REG.on(register.0.into()).body(value);
        self.order(Call { reply_bytes: HEAD_BYTES + value.len(), ..call })
    }

    /// Hands an event queue to the card, with the UAR that it names, and arms it.
    pub fn start_events(&mut self, ring: &mut EventRing, events: u64) -> Result<()> {
        let eqn = Pages::of_start(&ring.buffer, ring.entries as usize * Eqe::SIZE, |pages| {
            let command = ring.command(events, (pages.shift - PAGE_SHIFT) as u8);
            Opcode::CREATE_EQ.with(&command).with_pages(pages, |call| self.create(call))
        })?;
        ring.eqn = Some(eqn as u8);
        ring.publish(self.function, ring.consumer, self.interrupt == Interrupt::MsiX);
        Ok(())
    }

    pub fn stop_events(&mut self, eqn: Option<u8>) -> Result<()> {
        eqn.map_or(Ok(()), |eqn| self.order(Opcode::DESTROY_EQ.on(eqn.into())))
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // If the card will not stop, `Guard` leaks all that it was given.
        _ = self.release(false);
    }
}
