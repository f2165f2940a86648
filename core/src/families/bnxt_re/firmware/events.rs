//! What the card reports by itself, and which of the driver's objects it means.

use core::cell::Cell;

use super::function::Function;
use super::interrupt::SoftInterrupt;
use super::ring::Ring;
use crate::backend::{Allocator, List, Private};
use crate::driver::events::{Backlog, EventCounts};
use crate::driver::numbers::Numbers;
use crate::families::bnxt_re::layout::{
    AsyncEvent, AsyncEventKind, CqErrorEvent, Doorbell, DoorbellKind, EntryKind, Notification,
    Opcode, QpErrorEvent, RequesterFailure, ResponderFailure, RingEntry,
};
use crate::hal::Interrupt;
use crate::{Cqn, Event, PortEvent, QpEvent, Qpn, Result, Srqn};

/// The queues of one kind that notify. The card numbers them as it likes, so a notification's
/// handle holds a place here, and a turn that keeps a stale one from matching that place's next holder.
pub struct Registry {
    places: Numbers,
    /// Each live queue's turn, and the card's number for it.
    queues: Private<[Option<(u32, u32)>]>,
}

impl Registry {
    /// The size of each allocation that one makes.
    pub fn allocations(count: u32) -> [usize; 2] {
        [Numbers::bytes(count), count as usize * size_of::<Option<(u32, u32)>>()]
    }

    pub fn new(private: Allocator, what: &'static str, count: u32) -> Result<Self> {
        Ok(Self {
            places: Numbers::new(private, what, 0, count)?,
            queues: private.slice(count as usize, |_| None)?,
        })
    }

    /// The handle for a new queue. Its low half is the place.
    pub fn reserve(&mut self) -> Result<u64> {
        let place = self.places.take()?;
        Ok(u64::from(self.places.turn()) << u32::BITS | u64::from(place))
    }

    /// Says which queue has the handle, or frees it.
    pub fn assign(&mut self, handle: u64, number: Option<u32>) {
        if let Some(queue) = self.queues.get_mut(handle as u32 as usize) {
            *queue = number.map(|number| ((handle >> u32::BITS) as u32, number));
        }
        if number.is_none() {
            self.places.give(handle as u32);
        }
    }

    fn number(&self, notification: &Notification) -> Option<u32> {
        let (turn, number) =
            (*self.queues.get(notification.get(Notification::HANDLE_LOW) as usize)?)?;
        (turn == notification.get(Notification::HANDLE_HIGH)).then_some(number)
    }

    fn place(&self, number: u32) -> Option<u32> {
        let place = self.queues.iter().position(|queue| queue.is_some_and(|(_, it)| it == number));
        place.map(|place| place as u32)
    }
}

/// A QP that takes from an SRQ.
pub struct Sharer {
    pub qpn: Qpn,
    /// It has had its last-receive event since its reset. The card may report one failure twice:
    /// with its cause, and without.
    pub has_failed: Cell<bool>,
}

pub struct Events {
    pub function: &'static Function,
    pub backlog: Private<Backlog>,
    /// By each completion queue's place.
    pub cq_events: &'static EventCounts,
    pub cqs: Registry,
    pub srqs: Registry,
    pub sharers: List<Sharer>,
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
        match entry.get(RingEntry::KIND) {
            EntryKind::CQ
                if notification.get(Notification::HANDLE_LOW) == SoftInterrupt::HANDLE =>
            {
                self.function.soft_interrupt.acknowledge();
            }
            EntryKind::CQ => {
                if let Some(cqn) = self.cqs.number(&notification) {
                    self.function.ring(bell(DoorbellKind::CQ_ARM_ENABLE, cqn));
                    self.cq_events.count(notification.get(Notification::HANDLE_LOW));
                }
            }
            EntryKind::SRQ => {
                if let Some(srqn) = self.srqs.number(&notification) {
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
                    if let Some(place) = self.cqs.place(cqn) {
                        self.cq_events.fail(place);
                        self.backlog.push(Event::CqError(Cqn(cqn)));
                    }
                }
                _ => {}
            },
            EntryKind::FUNCTION => _ = self.function.halt(),
            _ => {}
        }
    }

    pub fn sharer(&self, qpn: Qpn) -> Option<&Sharer> {
        self.sharers.iter().find(|sharer| sharer.qpn == qpn)
    }

    fn qp_failed(&mut self, report: QpErrorEvent) {
        let qpn = report.get(QpErrorEvent::QPN);
        let cause = cause(report.get(QpErrorEvent::REQUESTER), report.get(QpErrorEvent::RESPONDER));
        let is_first = self.sharer(qpn).is_some_and(|sharer| !sharer.has_failed.replace(true));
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
