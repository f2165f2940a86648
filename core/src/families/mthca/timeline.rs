//! What only mthca has: the doorbells and registers of Tavor and Arbel, and its own mailboxes.

use alloc::vec;
use alloc::vec::Vec;

use super::layout::*;
use crate::families::hcr::timeline::{self, PAGE, contexts};
use crate::layout::{Layout, Schema};
use crate::trace::timeline::{Register, Step};

const TAVOR_REGISTERS: &[Register] = &[
    (TAVOR_EVENT_CAUSE, 8, "TAVOR_EVENT_CAUSE"),
    (TAVOR_EVENT_CAUSE_CLEAR, 8, "TAVOR_EVENT_CAUSE_CLEAR"),
    (TAVOR_CLEAR_INTERRUPT, 8, "TAVOR_CLEAR_INTERRUPT"),
];

/// The most event queues that a card has.
const MAX_EQS: usize = 64;

impl timeline::Chip for Variant {
    fn registers(&self) -> &'static [Register] {
        if *self == Self::Tavor { TAVOR_REGISTERS } else { &[] }
    }

    fn doorbell<'a>(&'a mut self, step: &mut Step<'a>, offset: u64, data: &'a [u8]) {
        // A 32-bit CPU writes a doorbell's second half on its own.
        let layout = match (*self, (offset % PAGE) as usize & !4) {
            (Self::Tavor, SEND_DOORBELL) => TavorSendDoorbell::SCHEMA,
            (Self::Tavor, RECEIVE_DOORBELL) => TavorReceiveDoorbell::SCHEMA,
            (Self::Tavor, CQ_DOORBELL) => TavorCqDoorbell::SCHEMA,
            (Self::Tavor, EQ_DOORBELL) => TavorEqDoorbell::SCHEMA,
            (Self::Arbel, SEND_DOORBELL) => ArbelSendDoorbell::SCHEMA,
            (Self::Arbel, CQ_DOORBELL) => ArbelCqDoorbell::SCHEMA,
            _ => return,
        };
        step.doorbell(data, layout);
    }

    fn named(&self, answer: &[u8]) -> Vec<Register> {
        use QueryFirmware as Q;
        let answer = Q::read_padded(answer);
        let at = |field| (answer.get::<u64>(field) % REGISTER_BAR_SIZE as u64) as usize;
        let error_bytes = (answer.get(Q::ERROR_BUFFER_WORDS) as usize).saturating_mul(4);
        let mut registers = vec![(at(Q::ERROR_BUFFER), error_bytes, "ERROR_BUFFER")];
        if *self == Self::Arbel {
            registers.extend([
                (at(Q::ARBEL_CLEAR_INTERRUPT), 8, "ARBEL_CLEAR_INTERRUPT"),
                (at(Q::ARBEL_EQ_ARM), 8, "ARBEL_EQ_ARM"),
                (at(Q::ARBEL_EQ_CONSUMER), MAX_EQS * ARBEL_EQ_CONSUMER_STRIDE, "ARBEL_EQ_CONSUMER"),
            ]);
        }
        registers
    }

    fn mailbox(&self, opcode: Opcode) -> Option<&'static Schema> {
        let srq = match *self {
            Self::Tavor => TavorSrqContext::SCHEMA,
            Self::Arbel => ArbelSrqContext::SCHEMA,
        };
        match opcode {
            Opcode::QUERY_DDR | Opcode::ENABLE_LAM => Some(QueryMemory::SCHEMA),
            Opcode::INIT_PORT => Some(InitPort::SCHEMA),
            _ => contexts!(opcode, srq),
        }
    }
}
