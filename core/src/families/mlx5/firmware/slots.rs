//! The command queue's memory: two of its slots, each with its chains of mailbox blocks.

use core::ptr::NonNull;

use super::call::Call;
use super::function::Function;
use crate::backend::DmaBuffer;
use crate::families::mlx5::layout::{
    BLOCK_ALIGNMENT, BLOCK_DATA_BYTES, CAPABILITY_BYTES, COMMAND_DOORBELL, COMMAND_QUEUE,
    CommandHead, CommandQueue, CommandSlot, Delivery, HEAD_BYTES, MailboxBlock, PAGE_BYTES,
    PAGE_SHIFT, ReplyHead, SLOT_TYPE, Status,
};
use crate::hal::barrier;
use crate::memory::{copy_out, load};
use crate::{Error, Result};

/// The blocks that are kept for a command, and for its reply: enough for a page of capabilities.
const KEPT_BLOCKS: usize = CAPABILITY_BYTES / BLOCK_DATA_BYTES;
const KEPT_BYTES: usize = KEPT_BLOCKS * BLOCK_ALIGNMENT;
/// The most bytes in a reply.
pub const MAX_REPLY: usize = HEAD_BYTES + CAPABILITY_BYTES;
/// How many pages one block lists.
pub const PAGES_AT_ONCE: u32 = (BLOCK_DATA_BYTES / size_of::<u64>()) as u32;

/// A slot, and where its blocks lie in the memory.
#[derive(Clone, Copy)]
pub struct Slot {
    index: u32,
    input: usize,
    output: usize,
}

pub struct Slots {
    memory: DmaBuffer,
    log_slots: u8,
    log_stride: u8,
    token: u8,
}

impl Slots {
    /// The slots' page, the kept blocks, and one block for `MANAGE_PAGES`.
    pub const BYTES: usize = PAGE_BYTES + 2 * KEPT_BYTES + BLOCK_ALIGNMENT;
    pub const MAIN: Slot = Slot { index: 0, input: PAGE_BYTES, output: PAGE_BYTES + KEPT_BYTES };

    pub fn new(function: &'static Function) -> Result<Self> {
        Ok(Self {
            memory: function.dma().pages(Self::BYTES)?,
            log_slots: 0,
            log_stride: 0,
            token: 0,
        })
    }

    /// The slot for `MANAGE_PAGES`, whose list goes only one way.
    pub fn for_pages(&self) -> Slot {
        let block = PAGE_BYTES + 2 * KEPT_BYTES;
        Slot { index: (1 << self.log_slots) - 1, input: block, output: block }
    }

    /// Tells a card that has just started where the slots are.
    ///
    /// # Safety
    ///
    /// The value is dropped only once the card has been stopped.
    pub unsafe fn start(&mut self, function: &Function) -> Result<()> {
        let offered: CommandQueue = function.read(COMMAND_QUEUE, 0);
        let (slots, stride) =
            (offered.get(CommandQueue::LOG_SLOTS), offered.get(CommandQueue::LOG_STRIDE));
        let fits = u32::from(slots + stride) <= PAGE_SHIFT && 1 << stride >= CommandSlot::SIZE;
        if !fits || !(1..=u32::BITS.ilog2()).contains(&slots.into()) {
            return Err(Error::bad_card(
                "an impossible command queue",
                (slots << 4 | stride).into(),
            ));
        }
        (self.log_slots, self.log_stride) = (slots, stride);
        let queue = CommandQueue::ZERO.with(CommandQueue::PAGE, self.memory.bus().0 >> PAGE_SHIFT);
        for (offset, &word) in (COMMAND_QUEUE..).step_by(4).zip(queue.0.as_chunks().0) {
            // SAFETY: the caller keeps the memory, in which no slot is the card's.
            unsafe { function.write(offset, word) };
        }
        Ok(())
    }

    fn at(&self, slot: Slot) -> NonNull<u8> {
        // SAFETY: `start` has checked that all slots lie in the first page.
        unsafe { self.memory.cpu().add((slot.index as usize) << self.log_stride) }
    }

    /// How much more memory the blocks of a command take, beyond those that are kept.
    pub fn extra_bytes(call: &Call<'_>) -> usize {
        (blocks(call.bytes()) * BLOCK_ALIGNMENT).saturating_sub(KEPT_BYTES)
    }

    /// Links and clears `count` blocks: those from `first` on, and after the kept ones those of
    /// `extra`. `fill` gets each one's index and data.
    unsafe fn chain(
        &self,
        first: usize,
        extra: Option<&DmaBuffer>,
        count: usize,
        fill: &dyn Fn(usize, &mut [u8; BLOCK_DATA_BYTES]),
    ) -> u64 {
        let mut next = 0;
        for index in (0..count).rev() {
            let (memory, offset) = match extra.zip(index.checked_sub(KEPT_BLOCKS)) {
                Some((extra, index)) => (extra, index * BLOCK_ALIGNMENT),
                None => (&self.memory, first + index * BLOCK_ALIGNMENT),
            };
            let block = MailboxBlock::ZERO
                .with(MailboxBlock::NEXT, next)
                .with(MailboxBlock::NUMBER, index as u32)
                .with(MailboxBlock::TOKEN, self.token);
            // SAFETY: the caller has room for that many blocks, and the card is not using them.
            unsafe {
                let data = memory.cpu().add(offset);
                data.write_bytes(0, BLOCK_DATA_BYTES);
                fill(index, data.cast().as_mut());
                data.add(BLOCK_DATA_BYTES).cast().write(block);
            }
            next = memory.bus().offset(offset).0;
        }
        next
    }

    /// Hands a command to the card.
    ///
    /// # Safety
    ///
    /// The slot is free, and has room for the reply. With `extra`, it has room for the command, and
    /// that memory lives until the command has ended or the card has been stopped. What the command
    /// makes the card do is sound.
    #[inline(never)]
    pub unsafe fn post(
        &mut self,
        function: &Function,
        slot: Slot,
        call: &Call<'_>,
        extra: Option<&DmaBuffer>,
    ) {
        use CommandSlot as S;
        // Linux never uses a token of zero.
        self.token = self.token % u8::MAX + 1;
        let fill = |index: usize, data: &mut [u8; BLOCK_DATA_BYTES]| {
            let (start, (count, page)) = (index * BLOCK_DATA_BYTES, call.list);
            data.iter_mut().zip(call.body.iter().skip(start)).for_each(|(to, from)| *to = *from);
            for (at, word) in (start..).step_by(size_of::<u64>()).zip(data.as_chunks_mut().0) {
                let entry =
                    at.checked_sub(call.body.len()).map(|at| (at / size_of::<u64>()) as u32);
                if let Some(entry) = entry.filter(|&entry| entry < count) {
                    *word = page(entry).to_be_bytes();
                }
            }
        };
        // SAFETY: the caller vouches for the room.
        let (output, input) = unsafe {
            let output = self.chain(slot.output, None, blocks(call.reply_bytes), &|_, _| {});
            (output, self.chain(slot.input, extra, blocks(call.bytes()), &fill))
        };
        let mut entry = S::ZERO
            .with(S::TYPE, SLOT_TYPE)
            .with(S::INPUT_BYTES, call.bytes() as u32)
            .with(S::INPUT_BLOCKS, input)
            .with(S::INPUT, call.head)
            .with(S::OUTPUT_BLOCKS, output)
            .with(S::OUTPUT_BYTES, call.reply_bytes as u32)
            .with(S::TOKEN, self.token)
            .with(S::OWNER, true);
        entry.set(S::SIGNATURE, entry.0.iter().fold(u8::MAX, |sum, byte| sum ^ byte));
        // SAFETY: the card looks at the slot only after its doorbell. The caller vouches for the rest.
        unsafe {
            self.at(slot).cast().write(entry);
            barrier::before_handover();
            function.write(COMMAND_DOORBELL, (1u32 << slot.index).to_be_bytes());
        }
    }

    /// How the slot's command has ended, if it has.
    pub fn outcome(&self, slot: Slot, head: &CommandHead) -> Option<Result<ReplyHead>> {
        // SAFETY: it is a slot, whose fields are aligned.
        let (delivery, reply) = unsafe {
            (!load(self.at(slot), CommandSlot::OWNER)).then(barrier::after_ownership)?;
            let reply = self.at(slot).add(CommandSlot::OUTPUT.offset());
            (load(self.at(slot), CommandSlot::DELIVERY), copy_out::<ReplyHead>(reply))
        };
        Some(match (delivery, reply.get(ReplyHead::STATUS)) {
            (Delivery::OK, Status::OK) => Ok(reply),
            (Delivery::OK, status) => {
                Err(status.refusal(head.get(CommandHead::OPCODE), reply.get(ReplyHead::SYNDROME)))
            }
            (Delivery(code), _) => {
                Err(Error::bad_card("that it cannot read a command", code.into()))
            }
        })
    }

    /// Copies the last reply of a slot, from its byte `first` on.
    pub fn copy_reply(&self, slot: Slot, first: usize, into: &mut [u8]) {
        for (at, byte) in (first..MAX_REPLY).zip(into) {
            // SAFETY: a reply's head is in its slot, and the rest is in its kept blocks.
            *byte = unsafe {
                match at.checked_sub(HEAD_BYTES) {
                    None => self.at(slot).add(CommandSlot::OUTPUT.offset() + at),
                    Some(at) => {
                        let offset =
                            at / BLOCK_DATA_BYTES * BLOCK_ALIGNMENT + at % BLOCK_DATA_BYTES;
                        self.memory.cpu().add((slot.output + offset).min(Self::BYTES - 1))
                    }
                }
                .read_volatile()
            };
        }
    }
}

fn blocks(bytes: usize) -> usize {
    bytes.saturating_sub(HEAD_BYTES).div_ceil(BLOCK_DATA_BYTES)
}
