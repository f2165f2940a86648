//! What the events about queues mean.

use super::layout::EventType;
use crate::{Cqn, Event, Features, QpEvent, Qpn, Srqn};

const QP_EVENTS: [(EventType, QpEvent); 8] = [
    (EventType::PATH_MIGRATED, QpEvent::PathMigrated),
    (EventType::ESTABLISHED, QpEvent::Established),
    (EventType::SQ_DRAINED, QpEvent::Drained),
    (EventType::QP_FATAL, QpEvent::Fatal),
    (EventType::PATH_MIGRATION_FAILED, QpEvent::MigrationFailed),
    (EventType::QP_INVALID_REQUEST, QpEvent::InvalidRequest),
    (EventType::QP_ACCESS_ERROR, QpEvent::AccessViolation),
    (EventType::LAST_WQE, QpEvent::LastReceive),
];

/// An event queue's mask: changes of a port, and every type that [`of_queue`] knows.
pub fn wanted(features: Features) -> u64 {
    let shared = bit(EventType::SRQ_FATAL) | bit(EventType::SRQ_LIMIT) | bit(EventType::LAST_WQE);
    let others = bit(EventType::CQ_ERROR) | bit(EventType::PORT_CHANGE) | shared;
    let all = QP_EVENTS.iter().fold(others, |mask, &(kind, _)| mask | bit(kind));
    if features.contains(Features::SHARED_RECEIVE) { all } else { all & !shared }
}

/// A type's bit in such a mask.
pub const fn bit(kind: EventType) -> u64 {
    1 << kind.0
}

/// What an event about the queue with that number means to a user, if anything.
pub fn of_queue(kind: EventType, queue: u32) -> Option<Event> {
    Some(match kind {
        EventType::CQ_ERROR => Event::CqError(Cqn(queue)),
        EventType::SRQ_FATAL => Event::SrqError(Srqn(queue)),
        EventType::SRQ_LIMIT => Event::SrqLimit(Srqn(queue)),
        EventType::EQ_OVERFLOW => Event::Overflow,
        kind => Event::Qp(Qpn(queue), QP_EVENTS.iter().find(|(known, _)| *known == kind)?.1),
    })
}
