//! What the card reports by itself, and which of the driver's objects it means.

use super::function::Function;
use super::interrupt::SoftInterrupt;
use super::registry::Registry;
use super::ring::Ring;
use crate::backend::Private;
use crate::driver::events::{Backlog, EventCounts};
use crate::families::bnxt_re::layout::{
    AsyncEvent, AsyncEventKind, CqErrorEvent, Doorbell, DoorbellKind, EntryKind, FunctionEvent,
    FunctionFailure, Notification, Opcode, QpErrorEvent, RequesterFailure, ResponderFailure,
    RingEntry,
};
use crate::hal::Interrupt;
use crate::logging::warning;
use crate::{Cqn, Event, PortEvent, QpEvent, Srqn};

pub struct Events {
    pub function: &'static Function,
    pub backlog: Private<Backlog>,
    /// By each CQ's index in `cqs`.
    pub cq_events: &'static EventCounts,
    pub cqs: Registry,
    pub srqs: Registry,
    /// The QPs that take their receives from an SRQ.
    pub srq_users: Registry,
    /// How the platform hears the card's interrupt.
    pub interrupt: Interrupt,
    /// The card has not been told that the last entry is consumed, so that it interrupts again.
    pub is_behind: bool,
    /// The ring of notifications, and of the firmware's news.
    pub ring: Ring,
}

/// A doorbell for the RoCE queue `id`.
pub fn bell(kind: DoorbellKind, id: u32) -> Doorbell {
    Doorbell::ZERO.with(Doorbell::KIND, kind).with(Doorbell::ID, id).with(Doorbell::VALID, true)
}

impl Events {
    /// Sorts the notifications, at most one ring of them.
    pub fn read(&mut self) {
        for _ in 0..self.ring.entries {
            let Some(entry) = self.ring.take() else { break };
            self.sort(entry);
        }
    }

    /// Asks for the next interrupt, after a look at the ring that `has_read` entries or not.
    pub fn rearm(&mut self, has_read: bool) {
        if has_read || self.is_behind {
            self.is_behind = self.cq_events.need_interrupt(self.interrupt, has_read);
            self.publish();
        }
    }

    pub fn publish(&self) {
        let arms = self.interrupt == Interrupt::MsiX;
        let kind = if arms { DoorbellKind::NQ_ARM } else { DoorbellKind::NQ };
        self.ring.publish_at(
            self.function,
            kind,
            self.ring.cursor.wrapping_sub(self.is_behind.into()),
        );
    }

    /// Takes note of an entry of either ring, other than the end of a command.
    pub fn sort(&mut self, entry: RingEntry) {
        let notification = Notification(entry.0);
        let [index, generation] =
            [Notification::HANDLE_LOW, Notification::HANDLE_HIGH].map(|it| notification.get(it));
        match entry.get(RingEntry::KIND) {
            EntryKind::CQ if index == SoftInterrupt::HANDLE => {
                self.function.soft_interrupt.acknowledge();
            }
            EntryKind::CQ => {
                if let Some(cqn) = self.cqs.number(index, generation) {
                    self.function.ring(bell(DoorbellKind::CQ_ARM_ENABLE, cqn));
                    self.cq_events.count(index);
                }
            }
            EntryKind::SRQ => {
                if let Some(srqn) = self.srqs.number(index, generation) {
                    self.function.ring(bell(DoorbellKind::SRQ_ARM_ENABLE, srqn));
                    let is_limit = notification.get(Notification::SRQ_LIMIT);
                    self.backlog
                        .push(if is_limit { Event::SrqLimit } else { Event::SrqError }(Srqn(srqn)));
                }
            }
            EntryKind::ASYNC_EVENT => {
                let news = AsyncEvent(entry.0);
                if news.get(AsyncEvent::EVENT) == AsyncEventKind::LINK_STATUS {
                    let is_up = news.get(AsyncEvent::LINK_UP);
                    self.backlog.push(Event::Port(
                        1,
                        if is_up { PortEvent::Active } else { PortEvent::Down },
                    ));
                }
            }
            EntryKind::COMMAND => match QpErrorEvent(entry.0).get(QpErrorEvent::OPCODE) {
                Opcode::QP_ERROR => self.qp_failed(QpErrorEvent(entry.0)),
                Opcode::CQ_ERROR => {
                    let cqn = CqErrorEvent(entry.0).get(CqErrorEvent::CQ);
                    if let Some(index) = self.cqs.index(cqn) {
                        self.cq_events.fail(index);
                        self.backlog.push(Event::CqError(Cqn(cqn)));
                    }
                }
                _ => {}
            },
            EntryKind::FUNCTION => {
                // Linux acts on none of these. With its contexts or its scheduler the card loses every QP.
                let failure = FunctionEvent(entry.0).get(FunctionEvent::FAILURE);
                warning!("the card reports function event {:#04x}", failure.0);
                if (FunctionFailure::SCHEDULER..=FunctionFailure::TIMERS).contains(&failure) {
                    self.function.halt();
                }
            }
            _ => {}
        }
    }

    fn qp_failed(&mut self, report: QpErrorEvent) {
        let qpn = report.get(QpErrorEvent::QPN);
        let cause = cause(report.get(QpErrorEvent::REQUESTER), report.get(QpErrorEvent::RESPONDER));
        let is_first = self
            .srq_users
            .find(qpn.0)
            .is_some_and(|qp| !core::mem::replace(&mut qp.has_failed, true));
        let last = is_first.then_some(QpEvent::LastReceive);
        cause.into_iter().chain(last).for_each(|event| self.backlog.push(Event::Qp(qpn, event)));
    }
}

/// The event for a failure, unless a completion reports it.
fn cause(requester: RequesterFailure, responder: ResponderFailure) -> Option<QpEvent> {
    use ResponderFailure as Responder;
    match responder {
        _ if requester == RequesterFailure::COMPLETION => Some(QpEvent::Fatal),
        Responder::NONE
        | Responder::EXCEEDS_WQE
        | Responder::MEMORY
        | Responder::WQE_FORMAT
        | Responder::INVALIDATE => None,
        _ if (Responder::INVALID_KEY..=Responder::READ_RANGE).contains(&responder) => {
            Some(QpEvent::AccessViolation)
        }
        Responder::TOO_LONG
        | Responder::PAYLOAD_LENGTH
        | Responder::OPCODE
        | Responder::TOO_MANY_READS
        | Responder::UNSUPPORTED_OPCODE
        | Responder::UNALIGNED_ATOMIC => Some(QpEvent::InvalidRequest),
        _ => Some(QpEvent::Fatal),
    }
}
