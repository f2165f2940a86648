//! The command queue, and one command's chains of blocks.

use alloc::vec;
use alloc::vec::Vec;

use bareverbs::layout::Layout;

use super::layout::*;
use super::{Card, Outcome, Refusal};
use crate::function::{FrontEnd, Function, require, violation};
use crate::{Command, Rule};

const LOG_SLOTS: u8 = 5;
const LOG_STRIDE: u8 = 6;
const LAST_SLOT: u32 = (1 << LOG_SLOTS) - 1;
/// The longest command or reply. It lists the pages of 16 GiB.
const MAX_BYTES: usize = PAGE_LIST + (32 << 20);
/// How much of either is logged.
const LOGGED_BYTES: usize = 2 * CAPABILITY_BYTES;
/// A real firmware's syndrome names a line of its code. Ours is this, plus a code for the cause.
const SYNDROMES: u32 = 0xba_0000;

#[derive(Default)]
pub(super) struct Queue {
    /// What the driver has written.
    pub(super) place: CommandQueue,
    /// The commands that have been started, oldest first.
    started: Vec<Started>,
}

struct Started {
    index: u32,
    slot: CommandSlot,
    /// The status that an injected fault has chosen.
    injected: Option<Status>,
    needs_pages: bool,
}

impl Queue {
    pub(super) fn register(&self) -> CommandQueue {
        self.place
            .with(CommandQueue::LOG_SLOTS, LOG_SLOTS)
            .with(CommandQueue::LOG_STRIDE, LOG_STRIDE)
    }

    pub(super) fn is_due(&self, function: &Function) -> bool {
        !function.faults.hanging && self.started.iter().any(|it| !it.needs_pages)
    }

    /// Lets the commands that wait for pages try again, or fail.
    pub(super) fn resume(&mut self, failure: Option<Status>) {
        for command in self.started.iter_mut().filter(|it| it.needs_pages) {
            (command.needs_pages, command.injected) = (false, failure);
        }
    }

    fn address(&self, index: u32) -> u64 {
        self.place.get(CommandQueue::PAGE) << PAGE_SHIFT | u64::from(index) << LOG_STRIDE
    }
}

/// A command that is running.
pub(super) struct Call {
    pub(super) opcode: Opcode,
    pub(super) modifier: u16,
    pub(super) number: u32,
    pub(super) head: CommandHead,
    /// All of it, from its head on.
    pub(super) input: Vec<u8>,
    pub(super) output: Vec<u8>,
}

impl Call {
    /// The layout that starts at byte `first` of the command.
    pub(super) fn part<L: Layout>(&self, function: &mut Function, first: usize) -> Result<L, Rule> {
        let (opcode, length) = (self.opcode, self.input.len());
        let value = self.input.get(first..).and_then(L::read_from);
        value.ok_or_else(|| {
            violation!(function, CommandProtocol, "{opcode:?} has only {length} bytes")
        })
    }

    pub(super) fn load<L: Layout>(&self, function: &mut Function) -> Result<L, Rule> {
        self.part(function, 0)
    }

    /// The bus addresses from byte `first` on.
    pub(super) fn list(&self, first: usize) -> impl ExactSizeIterator<Item = u64> {
        self.input
            .get(first..)
            .unwrap_or_default()
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_be_bytes)
    }

    /// Answers from byte `first` of the reply on, as far as that has room.
    pub(super) fn reply_at(&mut self, first: usize, bytes: impl AsRef<[u8]>) -> Outcome {
        self.output.iter_mut().skip(first).zip(bytes.as_ref()).for_each(|(to, from)| *to = *from);
        Ok(())
    }

    pub(super) fn reply(&mut self, whole: impl AsRef<[u8]>) -> Outcome {
        self.reply_at(0, whole)
    }

    /// Answers with the number of a new object.
    pub(super) fn created(&mut self, number: u32) -> Outcome {
        self.reply(ReplyHead::ZERO.with(ReplyHead::NUMBER, number))
    }

    pub(super) fn unknown(&self, function: &mut Function) -> Outcome {
        let (opcode, modifier) = (self.opcode, self.modifier);
        Err(violation!(function, UnknownCommand, "{opcode:?} with modifier {modifier}").into())
    }
}

/// Why a command could not be read or answered.
enum Trouble {
    Protocol(Delivery),
    Dma(Rule),
}

impl From<Rule> for Trouble {
    fn from(rule: Rule) -> Self {
        Self::Dma(rule)
    }
}

/// Checks the chain of blocks at `next`, and hands each one's address and share of `bytes` to `visit`.
fn walk(
    function: &mut Function,
    (mut next, token): (u64, u8),
    bytes: &mut [u8],
    misaligned: Delivery,
    visit: fn(&mut Function, u64, &mut [u8]) -> Result<(), Rule>,
) -> Result<(), Trouble> {
    for (number, part) in (0..).zip(bytes[HEAD_BYTES..].chunks_mut(BLOCK_DATA_BYTES)) {
        if !next.is_multiple_of(BLOCK_ALIGNMENT as u64) {
            return Err(Trouble::Protocol(misaligned));
        }
        let block: MailboxBlock = function.load(next + BLOCK_DATA_BYTES as u64)?;
        if block.get(MailboxBlock::NUMBER) != number {
            return Err(Trouble::Protocol(Delivery::BAD_BLOCK_NUMBER));
        }
        if block.get(MailboxBlock::TOKEN) != token {
            return Err(Trouble::Protocol(Delivery::BAD_TOKEN));
        }
        visit(function, next, part)?;
        next = block.get(MailboxBlock::NEXT);
    }
    Ok(())
}

fn read(function: &mut Function, slot: &CommandSlot) -> Result<Call, Trouble> {
    use CommandSlot as S;
    let [input, output] = [S::INPUT_BYTES, S::OUTPUT_BYTES].map(|it| slot.get(it) as usize);
    let checks = [
        (slot.get(S::TYPE) == SLOT_TYPE, Delivery::BAD_TYPE),
        ((HEAD_BYTES / 2..=MAX_BYTES).contains(&input), Delivery::BAD_INPUT_LENGTH),
        ((HEAD_BYTES / 2..=MAX_BYTES).contains(&output), Delivery::BAD_OUTPUT_LENGTH),
    ];
    if let Some((_, delivery)) = checks.into_iter().find(|(holds, _)| !holds) {
        return Err(Trouble::Protocol(delivery));
    }
    let (head, [mut input, mut output]) =
        (slot.get(S::INPUT), [input, output].map(|it| vec![0; it.max(HEAD_BYTES)]));
    input[..HEAD_BYTES].copy_from_slice(&head.0);
    let [from, to] =
        [S::INPUT_BLOCKS, S::OUTPUT_BLOCKS].map(|it| (slot.get(it), slot.get(S::TOKEN)));
    walk(function, from, &mut input, Delivery::BAD_INPUT_POINTER, Function::read)?;
    walk(function, to, &mut output, Delivery::BAD_OUTPUT_POINTER, |_, _, _| Ok(()))?;
    let (opcode, modifier) = (head.get(CommandHead::OPCODE), head.get(CommandHead::MODIFIER));
    Ok(Call { opcode, modifier, number: head.get(CommandHead::NUMBER), head, input, output })
}

/// The status and the syndrome of a failure.
fn failure(refusal: Refusal) -> ReplyHead {
    let (status, cause) = match refusal {
        Refusal::Mistake(rule) => {
            let status = match rule {
                Rule::UnknownCommand => Status::BAD_OPCODE,
                Rule::CommandOrder | Rule::FirmwareMemory => Status::BAD_SYSTEM_STATE,
                Rule::CommandProtocol => Status::BAD_INPUT_LENGTH,
                Rule::ObjectState => Status::BAD_RESOURCE,
                Rule::ObjectInUse => Status::BAD_RESOURCE_STATE,
                Rule::DmaUnmapped | Rule::DmaReadOnly | Rule::BusMasterOff => {
                    Status::INTERNAL_ERROR
                }
                _ => Status::BAD_PARAMETER,
            };
            (status, 0x100 + rule as u32)
        }
        Refusal::Status(status) => (status, status.0.into()),
        Refusal::NeedsPages => (Status::NO_RESOURCES, 0),
    };
    ReplyHead::ZERO.with(ReplyHead::STATUS, status).with(ReplyHead::SYNDROME, SYNDROMES | cause)
}

impl Card {
    /// Takes the command doorbell.
    pub(super) fn start_commands(&mut self, slots: u32) {
        self.chip.function.start_command();
        for index in (0..=LAST_SLOT).filter(|index| slots >> index & 1 != 0) {
            // A card that cannot read its slots has no way to say so but this.
            let Ok(slot) = self.chip.function.load(self.commands.address(index)) else {
                return self.fail();
            };
            _ = self.start_command(index, slot);
        }
    }

    fn start_command(&mut self, index: u32, slot: CommandSlot) -> Result<(), Rule> {
        let (function, started) = (&mut self.chip.function, &mut self.commands.started);
        let opcode = slot.get(CommandSlot::INPUT).get(CommandHead::OPCODE);
        let is_free = started.iter().all(|it| it.index != index);
        require!(
            function,
            is_free,
            CommandProtocol,
            "{opcode:?} came in slot {index}, which is busy"
        );
        require!(
            function,
            slot.get(CommandSlot::OWNER),
            CommandProtocol,
            "{opcode:?} was not handed over"
        );
        if (opcode == Opcode::MANAGE_PAGES) != (index == LAST_SLOT) {
            violation!(function, CommandProtocol, "{opcode:?} came in slot {index}");
        }
        let injected = function.faults.command(opcode.0).map(Status);
        started.push(Started { index, slot, injected, needs_pages: false });
        Ok(())
    }

    /// Runs the commands that can run, and tells whether there were any.
    pub(super) fn run_commands(&mut self) -> bool {
        let is_due = self.commands.is_due(&self.chip.function);
        while let Some(next) = self.commands.started.iter().position(|it| is_due && !it.needs_pages)
        {
            let command = self.commands.started.remove(next);
            // The commands that create and destroy this queue have no event (Linux, `create_async_eqs`).
            let listener = self.chip.listener(EventType::COMMAND);
            match self.answer(&command) {
                None => {
                    self.commands.started.insert(next, Started { needs_pages: true, ..command })
                }
                Some(slot) => {
                    // The driver may use the slot as soon as its last word has been written.
                    let (address, first) =
                        (self.commands.address(command.index), CommandSlot::OUTPUT.offset());
                    if self.chip.function.publish(address + first as u64, &slot.0[first..]).is_err()
                    {
                        self.fail();
                    } else if let Some(eqn) = listener {
                        let event = Eqe::ZERO.with(Eqe::TYPE, EventType::COMMAND);
                        self.chip.post_to(eqn, event.with(Eqe::SLOTS, 1 << command.index));
                    }
                }
            }
            self.chip.balance_pages();
        }
        is_due
    }

    /// Runs a command and returns its slot, unless it has to wait for pages.
    fn answer(&mut self, command: &Started) -> Option<CommandSlot> {
        let slot = command.slot.with(CommandSlot::OWNER, false);
        let ended = read(&mut self.chip.function, &slot).and_then(|mut call| {
            match command
                .injected
                .map_or_else(|| self.dispatch(&mut call), |status| Err(Refusal::Status(status)))
            {
                Ok(()) => {}
                Err(Refusal::NeedsPages) => return Ok(None),
                Err(refusal) => call.output = failure(refusal).0.into(),
            }
            self.finish(&slot, call).map(Some)
        });
        Some(match ended {
            Ok(head) => slot.with(CommandSlot::OUTPUT, head?),
            Err(Trouble::Dma(rule)) => slot.with(CommandSlot::OUTPUT, failure(rule.into())),
            Err(Trouble::Protocol(delivery)) => {
                violation!(
                    self.chip.function,
                    CommandProtocol,
                    "slot {} has {delivery:?}",
                    command.index
                );
                slot.with(CommandSlot::DELIVERY, delivery)
            }
        })
    }

    /// Writes a reply's blocks, logs its command, and returns its head.
    fn finish(&mut self, slot: &CommandSlot, mut call: Call) -> Result<ReplyHead, Trouble> {
        let (function, head) = (&mut self.chip.function, ReplyHead::read_padded(&call.output));
        let chain = (slot.get(CommandSlot::OUTPUT_BLOCKS), slot.get(CommandSlot::TOKEN));
        walk(function, chain, &mut call.output, Delivery::BAD_OUTPUT_POINTER, |it, bus, part| {
            it.write(bus, part)
        })?;
        let [inbox, outbox] =
            [call.input, call.output].map(|bytes| bytes[..bytes.len().min(LOGGED_BYTES)].to_vec());
        function.log.command(Command {
            opcode: call.opcode.0,
            name: call.opcode.name(),
            op_modifier: call.modifier as u8,
            input_modifier: call.number,
            input: slot.get(CommandSlot::INPUT_BLOCKS),
            inbox,
            output: head.get(ReplyHead::NUMBER).into(),
            outbox,
            status: head.get(ReplyHead::STATUS).0,
        });
        Ok(head)
    }
}
