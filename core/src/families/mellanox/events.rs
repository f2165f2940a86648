//! What the entries of an event queue mean.

use super::layout::{Eqe, EventType, PortChange};
use crate::{Cqn, Event, Features, PortEvent, QpEvent, Qpn, Srqn};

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

/// The mask for `MAP_EQ`: every type that [`translate`] knows and that has to be asked for, and
/// the card's own failure where that `fatal` event has to be asked for too.
pub fn wanted(features: Features, fatal: bool) -> u64 {
    let bit = |kind: EventType| 1u64 << kind.0;
    let shared = bit(EventType::SRQ_FATAL) | bit(EventType::SRQ_LIMIT) | bit(EventType::LAST_WQE);
    let others = bit(EventType::CQ_ERROR) | bit(EventType::PORT_CHANGE) | shared;
    let others = if fatal { others | bit(EventType::DEVICE_FATAL) } else { others };
    let all = QP_EVENTS.iter().fold(others, |mask, &(kind, _)| mask | bit(kind));
    if features.contains(Features::SHARED_RECEIVE) { all } else { all & !shared }
}

/// What an entry means to a user of a card with that many ports, if anything.
pub fn translate(entry: &Eqe, ports: u8) -> Option<Event> {
    let queue = entry.get(Eqe::QUEUE);
    Some(match entry.get(Eqe::TYPE) {
        EventType::CQ_ERROR => Event::CqError(Cqn(queue)),
        EventType::SRQ_FATAL => Event::SrqError(Srqn(queue)),
        EventType::SRQ_LIMIT => Event::SrqLimit(Srqn(queue)),
        EventType::EQ_OVERFLOW => Event::Overflow,
        EventType::PORT_CHANGE => {
            let port = Some(entry.get(Eqe::PORT)).filter(|port| (1..=ports).contains(port))?;
            let down = entry.get(Eqe::PORT_CHANGE) == PortChange::DOWN;
            Event::Port(port, if down { PortEvent::Down } else { PortEvent::Active })
        }
        kind => Event::Qp(Qpn(queue), QP_EVENTS.iter().find(|(known, _)| *known == kind)?.1),
    })
}
