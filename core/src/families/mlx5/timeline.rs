//! The registers, doorbells and commands of mlx5.

use alloc::vec::Vec;

use super::decode::{command, reply, request};
use super::layout::*;
use crate::layout::Layout;
use crate::trace::timeline::{Explainer, Register, Step};
use crate::trace::{Event, Space};

const REGISTERS: &[Register] = &[
    (VERSIONS, Versions::SIZE, "VERSIONS"),
    (COMMAND_QUEUE, CommandQueue::SIZE, "COMMAND_QUEUE"),
    (COMMAND_DOORBELL, 4, "COMMAND_DOORBELL"),
    (STARTING, 4, "STARTING"),
    (HEALTH, Health::SIZE, "HEALTH"),
    (CLOCK, 8, "CLOCK"),
    (HEALTH_COUNTER, 4, "HEALTH_COUNTER"),
];

#[derive(Debug, Default)]
pub struct ConnectX {
    /// The stores to a BlueFlame register so far, and where the next would go.
    pushed: Vec<u8>,
    next: u64,
}

impl ConnectX {
    /// A doorbell is the start of a WQE, which further stores may complete.
    fn send<'a>(&'a mut self, step: &mut Step<'a>, offset: u64, data: &[u8]) {
        let size = |pushed: &[u8]| {
            let units = ControlSegment::read_padded(pushed).get(ControlSegment::SIZE_UNITS);
            (usize::from(units) * SEGMENT_SIZE).next_multiple_of(WQE_BLOCK)
        };
        if offset != self.next || self.pushed.len() >= size(&self.pushed) {
            self.pushed.clear();
        }
        let is_first = self.pushed.is_empty();
        self.pushed.extend(data);
        self.next = offset.saturating_add(data.len() as u64);
        step.call(Some("BlueFlame"));
        if is_first {
            let start = ControlSegment::read_padded(&self.pushed);
            step.call(Some(&alloc::format!(
                "SEND_DOORBELL QPN={} INDEX={}",
                start.get(ControlSegment::QPN),
                start.get(ControlSegment::INDEX)
            )));
        } else if self.pushed.len() == size(&self.pushed) {
            // Only a datagram's second segment has that bit there.
            let address = self.pushed.get(ControlSegment::SIZE..).map(DatagramSegment::read_padded);
            let opcode = ControlSegment::read_padded(&self.pushed).get(ControlSegment::OPCODE);
            let is_send = matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE);
            let is_datagram = is_send
                && self.pushed.len() > WQE_BLOCK
                && address.is_some_and(|it| it.0[4..9] == [0, 0, 0, 0, 0x80]);
            let address: fn(&mut crate::decode::walk::Walk<'_, '_>) -> _ =
                if is_datagram { |walk| walk.take::<DatagramSegment>() } else { |_| Ok(()) };
            step.add(&self.pushed, |walk| request(walk, address));
        }
    }
}

impl Explainer for ConnectX {
    fn explain<'a>(&'a mut self, step: &mut Step<'a>, mailbox: &'a [u8]) {
        match step.record.event {
            Event::Read { space: Space::Bar(0), offset, .. }
            | Event::Write { space: Space::Bar(0), offset, .. } => step.locate(offset, REGISTERS),
            Event::Doorbell { offset, data, .. } => match offset as usize % PAGE_BYTES {
                CQ_DOORBELL => step.doorbell(data, CqDoorbell::SCHEMA),
                EQ_DOORBELL | EQ_ARM_DOORBELL => step.doorbell(data, EqDoorbell::SCHEMA),
                SEND_DOORBELL.. => self.send(step, offset, data),
                _ => {}
            },
            Event::Command { .. } => step.add(mailbox, command),
            Event::Reply { status, message, .. } => {
                step.status = u8::try_from(status).ok().and_then(|it| Status(it).name());
                let head = CommandSlot::read_padded(message).get(CommandSlot::INPUT);
                match status {
                    0 => step.add(mailbox, |walk| reply(walk, &head)),
                    _ => step.add(mailbox, |walk| walk.take::<ReplyHead>()),
                }
            }
            _ => {}
        }
    }
}
