//! What only mlx4 has: its doorbells, BlueFlame, and its own mailboxes.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::decode::{connected, datagram, special};
use super::layout::*;
use crate::Qpn;
use crate::families::hcr::timeline::{self, PAGE, contexts};
use crate::layout::{Layout, Schema};
use crate::trace::timeline::{Register, Step};

#[derive(Debug, Default)]
pub(super) struct ConnectX {
    /// Where the BlueFlame pages start, and the size of half a register.
    blueflame: Option<(u64, u64)>,
    /// What has been pushed so far, and the offset that comes next.
    burst: Vec<u8>,
    next: u64,
    /// A request's segments depend on its queue pair's transport.
    services: BTreeMap<Qpn, ServiceType>,
}

impl timeline::Chip for ConnectX {
    fn registers(&self) -> &'static [Register] {
        &[
            (OWNERSHIP_REGISTER, 4, "OWNERSHIP_REGISTER"),
            (SEMAPHORE_REGISTER, 4, "SEMAPHORE_REGISTER"),
        ]
    }

    fn answered(&mut self, opcode: Opcode, answer: &[u8]) {
        use QueryDevice as Q;
        if opcode != Opcode::QUERY_DEV_CAP {
            return;
        }
        let limits = Q::read_padded(answer);
        let start = (1u64 << 20).checked_shl(limits.get(Q::LOG_UAR_AREA).into());
        let half = 1 << limits.get(Q::LOG_BLUEFLAME_SIZE).saturating_sub(1);
        self.blueflame = start.zip(Some(half)).filter(|_| limits.get(Q::BLUEFLAME));
    }

    fn commanded(&mut self, opcode: Opcode, qpn: u32, mailbox: &[u8]) {
        if opcode != Opcode::RST2INIT_QP {
            return;
        }
        let context = QpMailbox::read_padded(mailbox).get(QpMailbox::CONTEXT);
        self.services
            .insert(Qpn(qpn & QpContext::QPN.max() as u32), context.get(QpContext::SERVICE));
    }

    fn doorbell<'a>(&'a mut self, step: &mut Step<'a>, offset: u64, data: &'a [u8]) {
        const LAST_EQ: usize = EQ_DOORBELL + (EQS_PER_UAR as usize - 1) * EQ_DOORBELL_STRIDE;
        if let Some((_, half)) = self.blueflame.filter(|&(start, _)| offset >= start) {
            step.call(Some("BlueFlame"));
            return self.push(step, offset.is_multiple_of(half), offset, data);
        }
        match (offset % PAGE) as usize {
            SEND_DOORBELL => step.doorbell(data, SendDoorbell::SCHEMA),
            at if at & !4 == CQ_DOORBELL => step.doorbell(data, CqDoorbell::SCHEMA),
            EQ_DOORBELL..=LAST_EQ => step.doorbell(data, EqDoorbell::SCHEMA),
            _ => {}
        }
    }

    fn named(&self, answer: &[u8]) -> Vec<Register> {
        use QueryFirmware as Q;
        let answer = Q::read_padded(answer);
        let error_bytes = (answer.get(Q::ERROR_BUFFER_WORDS) as usize).saturating_mul(4);
        [
            (
                Q::CLEAR_INTERRUPT_BAR,
                (answer.get(Q::CLEAR_INTERRUPT) as usize, 8, "CLEAR_INTERRUPT"),
            ),
            (
                Q::ERROR_BUFFER_BAR,
                (answer.get(Q::ERROR_BUFFER) as usize, error_bytes, "ERROR_BUFFER"),
            ),
        ]
        .into_iter()
        .filter_map(|(bar, register)| (answer.get(bar) == REGISTER_BAR).then_some(register))
        .collect()
    }

    fn mailbox(&self, opcode: Opcode) -> Option<&'static Schema> {
        match opcode {
            Opcode::QUERY_PORT => Some(QueryPort::SCHEMA),
            Opcode::MODIFY_CQ => Some(CqContext::SCHEMA),
            _ => contexts!(opcode, SrqContext::SCHEMA),
        }
    }
}

impl ConnectX {
    /// Collects the stores of a BlueFlame burst. If another thread's stores come in between, the
    /// burst is named but not decoded.
    fn push<'a>(&'a mut self, step: &mut Step<'a>, is_first: bool, offset: u64, data: &[u8]) {
        if is_first {
            self.burst.clear();
        } else if offset != self.next || self.burst.is_empty() {
            return;
        }
        self.burst.extend(data);
        self.next = offset.wrapping_add(data.len() as u64);
        let Some(control) = ControlSegment::read_from(&self.burst) else { return };
        let size = usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
        if self.burst.len() >= size.next_multiple_of(WQE_BLOCK) {
            self.next = 0;
            let recipe = match self.services.get(&control.get(ControlSegment::BLUEFLAME_QPN)) {
                Some(&ServiceType::UD) => datagram,
                Some(&ServiceType::MLX) => special,
                _ => connected,
            };
            step.add(&self.burst[..size], recipe);
        }
    }
}
