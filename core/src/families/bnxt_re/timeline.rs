//! The registers, doorbells and firmware messages of bnxt_re.

use super::BnxtRe;
use super::decode::{answer, command, event, reply, request};
use super::layout::*;
use crate::decode::walk::names;
use crate::layout::Layout;
use crate::trace::timeline::{Explainer, Register, Step};
use crate::trace::{Channel, Event, Space};

const REGISTERS: &[Register] = &[
    (REQUEST_WINDOW, REQUEST_WINDOW_SIZE, "REQUEST_WINDOW"),
    (REQUEST_TRIGGER, 4, "REQUEST_TRIGGER"),
    (WINDOW_BASES, 0x40, "WINDOW_BASES"),
    (HEALTH_REGISTER, 4, "HEALTH_REGISTER"),
    (COMMAND_PRODUCER, CommandProducer::SIZE, "COMMAND_PRODUCER"),
    (COMMAND_QUEUE_SETUP, CommandQueueSetup::SIZE, "COMMAND_QUEUE_SETUP"),
    (COMMAND_TRIGGER, 4, "COMMAND_TRIGGER"),
];

impl Explainer for BnxtRe {
    fn explain<'a>(&'a mut self, step: &mut Step<'a>, mailbox: &'a [u8]) {
        match step.record.event {
            Event::Read { space: Space::Bar(REGISTER_BAR), offset, .. }
            | Event::Write { space: Space::Bar(REGISTER_BAR), offset, .. } => {
                step.locate(offset, REGISTERS);
            }
            Event::Doorbell { data, .. } if data.len() == Doorbell::SIZE => {
                let hidden = match Doorbell::read_padded(data).get(Doorbell::KIND) {
                    DoorbellKind::PUSH_START | DoorbellKind::PUSH_END => {
                        names!(Doorbell: EPOCH, TOGGLE)
                    }
                    _ => names!(Doorbell: PUSH_PAGE_LOW, PUSH_PAGE_HIGH),
                };
                step.call(Some(Doorbell::NAME));
                step.add(data, |walk| walk.take_without::<Doorbell>(hidden));
            }
            Event::Doorbell { data, .. } => step.doorbell(data, Doorbell::SCHEMA),
            Event::Command { channel: Channel::Window, message, .. } => step.add(message, request),
            Event::Command { channel: Channel::Queue, message, .. } => step.add(message, command),
            Event::Reply { channel: Channel::Window, status, message, .. } => {
                step.status = RequestStatus(status).name();
                step.add(message, reply);
            }
            Event::Reply { channel: Channel::Queue, status, message, .. } => {
                step.status = u8::try_from(status).ok().and_then(|it| CommandStatus(it).name());
                step.add(message, event);
                step.add(mailbox, answer);
            }
            _ => {}
        }
    }
}
