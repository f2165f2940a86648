//! Finds the commands of mlx5. Only their doorbell is a register, so it follows the addresses that
//! the driver has given the card.

use super::layout::*;
use crate::layout::Layout;
use crate::trace::recorder::{MAX_MESSAGE, Scene, Watcher, shadow};
use crate::trace::{Channel, Event};

#[derive(Debug, Default)]
pub struct CommandWatcher {
    /// As the driver has written it.
    written: CommandQueue,
    /// Log2 of the distance between slots, as the card has said.
    log_stride: u8,
    /// One bit for each slot whose reply has not been seen.
    running: u32,
}

impl CommandWatcher {
    fn slot(&self, scene: &Scene<'_>, index: u32) -> Option<CommandSlot> {
        let page = self.written.get(CommandQueue::PAGE) << PAGE_SHIFT;
        let mut slot = CommandSlot::ZERO;
        let address = page.wrapping_add(u64::from(index) << self.log_stride);
        scene.memory.read(address, &mut slot.0).then_some(slot)
    }
}

fn indices(slots: u32) -> impl Iterator<Item = u32> {
    (0..u32::BITS).filter(move |index| slots >> index & 1 != 0)
}

impl Watcher for CommandWatcher {
    fn command_name(channel: Channel, opcode: u16) -> Option<&'static str> {
        Opcode(opcode).name().filter(|_| channel == Channel::Queue)
    }

    fn read(&mut self, _: &mut Scene<'_>, offset: u64, data: &[u8]) {
        let mut seen = CommandQueue::ZERO;
        // The driver reads it before it writes its address, which hides those bits.
        if shadow(&mut seen.0, COMMAND_QUEUE, offset, data) && self.log_stride == 0 {
            self.log_stride = seen.get(CommandQueue::LOG_STRIDE);
        }
    }

    fn write(&mut self, scene: &mut Scene<'_>, offset: u64, data: &[u8]) {
        let mut doorbell = [0; size_of::<u32>()];
        if shadow(&mut self.written.0, COMMAND_QUEUE, offset, data) {
            self.running = 0;
        } else if shadow(&mut doorbell, COMMAND_DOORBELL, offset, data) {
            self.running |= u32::from_be_bytes(doorbell);
            for index in indices(u32::from_be_bytes(doorbell)) {
                self.slot(scene, index).inspect(|slot| record(scene, slot, false));
            }
        }
    }

    /// A command has ended once the card has given its slot back.
    fn look(&mut self, scene: &mut Scene<'_>) {
        for index in indices(self.running) {
            if let Some(slot) = self.slot(scene, index).filter(|it| !it.get(CommandSlot::OWNER)) {
                self.running &= !(1 << index);
                record(scene, &slot, true);
            }
        }
    }
}

/// The record's message is the slot, and its mailbox the start of the whole command or reply.
#[inline(never)]
fn record(scene: &mut Scene<'_>, slot: &CommandSlot, is_reply: bool) {
    use CommandSlot as S;
    let (head, mut next, bytes) = match is_reply {
        true => (slot.get(S::OUTPUT).0, slot.get(S::OUTPUT_BLOCKS), slot.get(S::OUTPUT_BYTES)),
        false => (slot.get(S::INPUT).0, slot.get(S::INPUT_BLOCKS), slot.get(S::INPUT_BYTES)),
    };
    let status = slot.get(S::OUTPUT).get(ReplyHead::STATUS);
    let bytes = if is_reply && status != Status::OK { 0 } else { bytes as usize };
    let room = &mut [0; MAX_MESSAGE][..bytes.clamp(HEAD_BYTES, MAX_MESSAGE)];
    let (start, rest) = room.split_at_mut(HEAD_BYTES);
    start.copy_from_slice(&head);
    for data in rest.chunks_mut(BLOCK_DATA_BYTES) {
        let mut block = <MailboxBlock as Layout>::ZERO;
        if !scene.memory.read(next, data)
            || !scene.memory.read(next.wrapping_add(BLOCK_DATA_BYTES as u64), &mut block.0)
        {
            break;
        }
        next = block.get(MailboxBlock::NEXT);
    }
    let mailbox = &room[..room.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let (channel, opcode) = (Channel::Queue, slot.get(S::INPUT).get(CommandHead::OPCODE).0);
    (scene.emit)(match is_reply {
        true => {
            Event::Reply { channel, opcode, status: status.0.into(), message: &slot.0, mailbox }
        }
        false => Event::Command { channel, opcode, message: &slot.0, mailbox },
    });
}
