//! Finds the requests and commands of bnxt_re. Only their triggers are registers, so it follows
//! the addresses that the driver has given the card.

use super::layout::*;
use crate::layout::Layout;
use crate::trace::recorder::{MAX_MESSAGE, Scene, Watcher, shadow};
use crate::trace::{Channel, Event};

const PAGE: u64 = 4096;
const RINGS: usize = 4;

crate::layouts! {
    /// What has been written to the request window.
    struct Window[REQUEST_WINDOW_SIZE, Little] {}
}

/// A ring of 16-byte entries, and how far it has been recorded.
#[derive(Clone, Copy, Debug)]
struct Ring {
    address: u64,
    levels: u8,
    entries: u32,
    cursor: u32,
}

impl Ring {
    /// Takes the next entry, if its memory can be read.
    fn next(&mut self, scene: &Scene<'_>) -> Option<[u8; SLOT_SIZE]> {
        let offset = u64::from(self.cursor.checked_rem(self.entries)?) * SLOT_SIZE as u64;
        self.cursor = self.cursor.wrapping_add(1);
        let address = match self.levels {
            0 => self.address.wrapping_add(offset),
            1 => {
                let entry = self.address.wrapping_add(offset / PAGE * PageEntry::SIZE as u64);
                read::<PageEntry>(scene, entry)?.get(PageEntry::FRAME) * PAGE + offset % PAGE
            }
            _ => return None,
        };
        read::<RingEntry>(scene, address).map(<[u8; SLOT_SIZE]>::from)
    }

    /// How many entries lie before `index`.
    fn before(&self, index: u32) -> u32 {
        index.wrapping_sub(self.cursor).checked_rem(self.entries).unwrap_or(0)
    }
}

fn read<L: Layout>(scene: &Scene<'_>, address: u64) -> Option<L> {
    let mut value = L::ZERO;
    scene.memory.read(address, value.as_mut()).then_some(value)
}

#[derive(Debug, Default)]
pub struct CommandWatcher {
    window: Window,
    /// The request whose reply has not been seen.
    request: Option<RequestHeader>,
    /// The notification ring that it asks for, if it does.
    asked: Option<Ring>,
    /// The latest such rings, with their numbers. One of them gets the commands' events.
    rings: [Option<(u16, Ring)>; RINGS],
    setup: CommandQueueSetup,
    commands: Option<Ring>,
    events: Option<Ring>,
    /// The last command, whose answer's address is needed at its end.
    command: CommandHeader,
}

impl Watcher for CommandWatcher {
    fn command_name(channel: Channel, opcode: u16) -> Option<&'static str> {
        match channel {
            Channel::Window => RequestKind(opcode).name(),
            Channel::Queue => Opcode(opcode.try_into().ok()?).name(),
            _ => None,
        }
    }

    fn write(&mut self, scene: &mut Scene<'_>, offset: u64, data: &[u8]) {
        use CommandQueueSetup as S;
        shadow(&mut self.window.0, REQUEST_WINDOW, offset, data);
        shadow(&mut self.setup.0, COMMAND_QUEUE_SETUP, offset, data);
        match usize::try_from(offset) {
            Ok(REQUEST_TRIGGER) => self.request(scene),
            Ok(COMMAND_QUEUE_SETUP) => (self.commands, self.events) = (None, None),
            Ok(COMMAND_TRIGGER) => {
                let (address, levels) = (self.setup.get(S::ADDRESS), self.setup.get(S::LEVELS));
                let entries = self.setup.get(S::SLOTS).into();
                if self.commands.is_none() {
                    let mut rings = self.rings.iter().flatten();
                    self.events =
                        rings.find(|it| it.0 == self.setup.get(S::EVENT_RING)).map(|it| it.1);
                    self.commands = Some(Ring { address, levels, entries, cursor: 0 });
                }
                self.commands(scene);
            }
            _ => {}
        }
    }

    /// Records the reply to the last request, if it is whole.
    fn look(&mut self, scene: &mut Scene<'_>) {
        let Some(request) = self.request else { return };
        let address = request.get(RequestHeader::REPLY_ADDRESS);
        let Some(header) = read::<ReplyHeader>(scene, address) else { return };
        let (length, mut last) = (usize::from(header.get(ReplyHeader::LENGTH)), [0]);
        if header.get(ReplyHeader::SEQUENCE) == request.get(RequestHeader::SEQUENCE)
            && (ReplyHeader::SIZE + 1..=MAX_MESSAGE).contains(&length)
            && scene.memory.read(address.wrapping_add(length as u64 - 1), &mut last)
            && last != [0]
        {
            self.request = None;
            if let Some((made, ring)) = read::<IdReply>(scene, address).zip(self.asked.take()) {
                self.rings.rotate_right(1);
                self.rings[0] = Some((made.get(IdReply::SHORT_ID), ring));
            }
            reply(scene, request, length);
        }
    }

    /// Records the ends of commands, when the driver says that it has taken their events.
    fn doorbell(&mut self, scene: &mut Scene<'_>, data: &[u8]) {
        let Some((bell, ring)) = Doorbell::read_from(data).zip(self.events.as_mut()) else {
            return;
        };
        if !matches!(bell.get(Doorbell::KIND), DoorbellKind::NQ | DoorbellKind::NQ_ARM)
            || bell.get(Doorbell::ID) != u32::from(self.setup.get(CommandQueueSetup::EVENT_RING))
        {
            return;
        }
        for _ in 0..ring.before(bell.get(Doorbell::INDEX)) {
            let Some(event) = ring.next(scene).map(CommandEvent) else { return };
            if event.get(CommandEvent::KIND) == EntryKind::COMMAND
                && event.get(CommandEvent::OPCODE) < Opcode::QP_ERROR
            {
                end(scene, self.command, event);
            }
        }
    }
}

impl CommandWatcher {
    #[inline(never)]
    fn request(&mut self, scene: &mut Scene<'_>) {
        let (short, mut room) = (ShortRequest::read_padded(&self.window.0), [0; MAX_MESSAGE]);
        let long = &mut room[..usize::from(short.get(ShortRequest::LENGTH)).min(MAX_MESSAGE)];
        let is_short = short.get(ShortRequest::SIGNATURE) == SHORT_SIGNATURE;
        let is_found = is_short && scene.memory.read(short.get(ShortRequest::ADDRESS), long);
        let message = if is_found { &*long } else { &self.window.0 };
        let header = RequestHeader::read_padded(message);
        self.request = Some(header).filter(|_| is_found || !is_short);
        let ring = AllocateRing::read_padded(message);
        let is_ring = header.get(RequestHeader::KIND) == RequestKind::RING_ALLOC;
        self.asked =
            (is_ring && ring.get(AllocateRing::KIND) == RingKind::NOTIFICATION).then(|| Ring {
                address: ring.get(AllocateRing::ADDRESS),
                levels: ring.get(AllocateRing::LEVELS),
                entries: ring.get(AllocateRing::ENTRIES),
                cursor: 0,
            });
        let (channel, opcode) = (Channel::Window, header.get(RequestHeader::KIND).0);
        (scene.emit)(Event::Command { channel, opcode, message, mailbox: &[] });
    }

    /// Records the commands up to the producer.
    #[inline(never)]
    fn commands(&mut self, scene: &mut Scene<'_>) {
        let Some(ring) = &mut self.commands else { return };
        let producer = self.setup.get(CommandQueueSetup::PRODUCER).get(CommandProducer::SLOTS);
        let (mut left, mut room) = (ring.before(producer.into()) as usize, [0; MAX_MESSAGE]);
        while left != 0 {
            let Some(first) = ring.next(scene) else { return };
            let wrapper = CommandWrapper(first);
            let is_wrapped = wrapper.get(CommandWrapper::SIGNATURE) == WRAPPER_SIGNATURE;
            let slots = match is_wrapped {
                true => wrapper.get(CommandWrapper::SIZE_SLOTS),
                false => CommandHeader(first).get(CommandHeader::SIZE_SLOTS),
            };
            let slots = usize::from(slots).clamp(1, left);
            let (message, mut first) = (&mut room[..slots * SLOT_SIZE], Some(first));
            for slot in message.as_chunks_mut().0 {
                *slot = first.take().or_else(|| ring.next(scene)).unwrap_or_default();
            }
            left -= slots;
            self.command =
                CommandHeader::read_padded(&message[usize::from(is_wrapped) * SLOT_SIZE..]);
            let opcode = self.command.get(CommandHeader::OPCODE).0.into();
            (scene.emit)(Event::Command { channel: Channel::Queue, opcode, message, mailbox: &[] });
        }
    }
}

#[inline(never)]
fn reply(scene: &mut Scene<'_>, request: RequestHeader, length: usize) {
    let message = &mut [0; MAX_MESSAGE][..length];
    scene.memory.read(request.get(RequestHeader::REPLY_ADDRESS), message);
    let status = ReplyHeader::read_padded(message).get(ReplyHeader::STATUS).0;
    let (channel, opcode) = (Channel::Window, request.get(RequestHeader::KIND).0);
    (scene.emit)(Event::Reply { channel, opcode, status, message, mailbox: &[] });
}

#[inline(never)]
fn end(scene: &mut Scene<'_>, command: CommandHeader, event: CommandEvent) {
    let is_last = command.get(CommandHeader::COOKIE) == event.get(CommandEvent::COOKIE);
    let slots = if is_last { command.get(CommandHeader::ANSWER_SLOTS).into() } else { 0 };
    let room = &mut [0; MAX_MESSAGE][..slots * SLOT_SIZE];
    let mailbox = scene.mailbox(command.get(CommandHeader::ANSWER_ADDRESS), room);
    let opcode = event.get(CommandEvent::OPCODE).0.into();
    let (channel, status) = (Channel::Queue, event.get(CommandEvent::STATUS).0.into());
    (scene.emit)(Event::Reply { channel, opcode, status, message: &event.0, mailbox });
}
