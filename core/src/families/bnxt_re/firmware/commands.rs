//! The firmware's second channel: commands about RoCE objects, one at a time.

use super::events::Events;
use super::pages::PAGE;
use super::ring::Ring;
use crate::backend::{Dma, DmaBuffer};
use crate::driver::events::{Backlog, Queue};
use crate::error::errno;
use crate::families::bnxt_re::layout::{
    COMMAND_PRODUCER, COMMAND_QUEUE_SETUP, COMMAND_TRIGGER, CommandEvent, CommandHeader,
    CommandProducer, CommandQueueSetup, CommandStatus, DoorbellKind, EntryKind, IdCommand, Opcode,
    SLOT_SIZE,
};
use crate::hal::barrier;
use crate::layout::Layout;
use crate::memory::copy_out;
use crate::{Error, Result};

/// The queue is one page. The page after it takes answers.
const SLOTS: usize = PAGE / SLOT_SIZE;
/// A cookie's top bit has a meaning of its own.
const COOKIES: u16 = 0x7fff;

pub struct Commands {
    pub events: Events,
    /// The ring of the commands' ends, and of queues' failures. It never interrupts.
    pub replies: Ring,
    producer: u16,
    /// That of the last command, if there has been one.
    cookie: Option<u16>,
    buffer: DmaBuffer,
}

impl Commands {
    pub const BYTES: usize = 2 * PAGE;

    pub fn new(dma: Dma, events: Events, replies: Ring) -> Result<Self> {
        Ok(Self { events, replies, producer: 0, cookie: None, buffer: dma.pages(Self::BYTES)? })
    }

    /// Tells the firmware where the queue is. The ring of replies has been started.
    pub fn start(&mut self) {
        let setup = CommandQueueSetup::ZERO
            .with(CommandQueueSetup::ADDRESS, self.buffer.bus().0)
            .with(CommandQueueSetup::SLOTS, SLOTS as u16)
            .with(CommandQueueSetup::EVENT_RING, self.replies.id);
        for (offset, &word) in (COMMAND_QUEUE_SETUP..).step_by(4).zip(setup.0.as_chunks().0) {
            // SAFETY: the queue outlives the card's DMA.
            unsafe { self.events.function.registers.write32(offset, u32::from_le_bytes(word)) };
        }
    }

    /// Sorts all that the card has reported.
    pub fn drain(&mut self) {
        self.drained(|_| ());
    }

    /// The same, and lets `look` take what it wants before the next interrupt is asked for.
    pub fn drained<T>(&mut self, look: impl FnOnce(&mut Backlog) -> T) -> T {
        let before = self.events.ring.cursor;
        if self.events.function.running().is_ok() {
            self.take_reply();
            self.events.read();
        }
        let seen = look(&mut self.events.backlog);
        self.events.rearm(self.events.ring.cursor != before);
        seen
    }

    /// Runs a command, whose header is filled in here but for its flags. It returns the number or
    /// key of what it made.
    pub fn run(&mut self, opcode: Opcode, mut command: impl Layout) -> Result<u32> {
        self.exchange(opcode, command.as_mut(), 0).map(|event| event.get(CommandEvent::ID))
    }

    /// Runs a command that is answered in memory.
    pub fn query<A: Layout>(&mut self, opcode: Opcode, mut command: impl Layout) -> Result<A> {
        const { assert!(A::SIZE <= PAGE) };
        self.exchange(opcode, command.as_mut(), A::SIZE)?;
        // SAFETY: the firmware has finished with the page, which holds the layout.
        Ok(unsafe { copy_out(self.buffer.cpu().add(PAGE)) })
    }

    /// The same in bytes, of which `command` and `answer` each have less than a page.
    pub fn ask(
        &mut self,
        opcode: Opcode,
        command: &mut [u8],
        answer: &mut [u8],
    ) -> Result<CommandEvent> {
        let len = answer.len().min(PAGE);
        let event = self.exchange(opcode, command, len)?;
        // SAFETY: the firmware has finished with the page, which holds that many bytes.
        unsafe { self.buffer.cpu().add(PAGE).as_ptr().copy_to(answer.as_mut_ptr(), len) };
        Ok(event)
    }

    /// Takes an object from the card. One that had to be stopped on the way has let go of it too.
    pub fn take_back(&mut self, opcode: Opcode, command: impl Layout) -> Result<()> {
        self.events.function.let_go(self.run(opcode, command).map(drop))
    }

    /// Discards the events of a queue that has just been destroyed: the card may give its number to
    /// the very next one. The rings, too, have room only for the events of live queues.
    pub fn forget_events(&mut self, queue: Queue) {
        self.drain();
        self.events.backlog.forget(queue);
    }

    fn exchange(
        &mut self,
        opcode: Opcode,
        command: &mut [u8],
        answer: usize,
    ) -> Result<CommandEvent> {
        let function = self.events.function;
        function.running()?;
        let (is_first, cookie) =
            (self.cookie.is_none(), self.cookie.map_or(0, |last| (last + 1) & COOKIES));
        self.cookie = Some(cookie);
        let header = CommandHeader::read_from(command)
            .unwrap_or(CommandHeader::ZERO)
            .with(CommandHeader::OPCODE, opcode)
            .with(CommandHeader::SIZE_SLOTS, command.len().div_ceil(SLOT_SIZE) as u8)
            .with(CommandHeader::COOKIE, cookie)
            .with(CommandHeader::ANSWER_SLOTS, answer.div_ceil(SLOT_SIZE) as u8)
            .with(
                CommandHeader::ANSWER_ADDRESS,
                if answer == 0 { 0 } else { self.buffer.bus().offset(PAGE).0 },
            );
        command.iter_mut().zip(header.0).for_each(|(to, from)| *to = from);
        // SAFETY: no other command is outstanding, so both pages are ours until the trigger. Every
        // address in a command is of memory that outlives the card's use of it.
        unsafe {
            self.buffer.cpu().add(PAGE).write_bytes(0, answer);
            for part in command.chunks(SLOT_SIZE) {
                let slot = self.buffer.cpu().add(usize::from(self.producer) % SLOTS * SLOT_SIZE);
                slot.write_bytes(0, SLOT_SIZE);
                slot.as_ptr().copy_from_nonoverlapping(part.as_ptr(), part.len());
                self.producer = self.producer.wrapping_add(1);
            }
            let producer = CommandProducer::ZERO
                .with(CommandProducer::SLOTS, self.producer)
                .with(CommandProducer::FIRST, is_first);
            barrier::before_handover();
            function.registers.write32(COMMAND_PRODUCER, u32::from_le_bytes(producer.0));
            function.registers.write32(COMMAND_TRIGGER, 1);
        }
        let name = opcode.name().unwrap_or("a command");
        let is_ours = |event: &CommandEvent| {
            (event.get(CommandEvent::OPCODE), event.get(CommandEvent::COOKIE)) == (opcode, cookie)
        };
        let event = function.wait_for(name, || self.take_reply().filter(is_ours))?;
        match event.get(CommandEvent::STATUS) {
            CommandStatus::OK => Ok(event),
            // Linux's `__bnxt_qplib_rcfw_send_message` has one number for every status.
            CommandStatus(status) => Err(Error::refused(name, status, 0, errno::EIO)),
        }
    }

    /// Sorts at most one ring of replies, and returns the last that ended a command.
    fn take_reply(&mut self) -> Option<CommandEvent> {
        let (before, mut ended) = (self.replies.cursor, None);
        for _ in 0..self.replies.entries {
            let Some(entry) = self.replies.take() else { break };
            let event = CommandEvent(entry.0);
            if event.get(CommandEvent::KIND) == EntryKind::COMMAND
                && event.get(CommandEvent::OPCODE) < Opcode::QP_ERROR
            {
                ended = Some(event);
            } else {
                self.events.sort(entry);
            }
        }
        if self.replies.cursor != before {
            self.replies.publish(self.events.function, DoorbellKind::NQ);
        }
        ended
    }
}

/// A command that names one object.
pub fn naming(id: u32) -> IdCommand {
    IdCommand::ZERO.with(IdCommand::ID, id)
}
