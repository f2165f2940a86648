//! The queue pair state machine as the firmware presents it.

use super::layout::{EventType, OptionalMask as Mask, QpState};
use crate::transport::{QpEvent, State};

/// What a command does to a queue pair's state.
pub(crate) struct Transition {
    /// `None` for any state.
    pub(crate) from: Option<State>,
    pub(crate) to: State,
}

impl Transition {
    /// Whether it takes the peer's number, the MTU and the receive PSN.
    pub(crate) fn connects(&self) -> bool {
        self.to == State::Rtr
    }

    /// Whether it takes the send PSN.
    pub(crate) fn starts_sending(&self) -> bool {
        self.from == Some(State::Rtr)
    }

    /// The attributes that it takes: those it always does, and those that the driver names.
    /// Drivers leave the rest of the context zero.
    pub(crate) fn takes(&self, mut named: Mask) -> Mask {
        let always: &[_] = if self.connects() {
            &[Mask::PRIMARY_PATH, Mask::SCHEDULE_QUEUE, Mask::RNR_TIMER, Mask::RESPONDER_DEPTH]
        } else if self.starts_sending() {
            &[Mask::ACK_TIMEOUT, Mask::RETRY_COUNT, Mask::RNR_RETRY, Mask::INITIATOR_DEPTH]
        } else {
            &[]
        };
        always.iter().for_each(|&attribute| named.set(attribute, true));
        named
    }
}

pub(crate) fn state_code(state: State) -> QpState {
    match state {
        State::Reset => QpState::RESET,
        State::Init => QpState::INIT,
        State::Rtr => QpState::RTR,
        State::Rts => QpState::RTS,
        State::Draining => QpState::SQ_DRAINING,
        State::Sqd => QpState::SQ_DRAINED,
        State::Sqe => QpState::SQ_ERROR,
        State::Error => QpState::ERROR,
    }
}

pub(crate) fn qp_event_type(event: QpEvent) -> EventType {
    match event {
        QpEvent::Established => EventType::ESTABLISHED,
        QpEvent::Drained => EventType::SQ_DRAINED,
        QpEvent::LastWqe => EventType::LAST_WQE,
        QpEvent::Fatal => EventType::QP_FATAL,
        QpEvent::InvalidRequest => EventType::QP_INVALID_REQUEST,
        QpEvent::AccessViolation => EventType::QP_ACCESS_ERROR,
        QpEvent::PathMigrated => EventType::PATH_MIGRATED,
        QpEvent::MigrationFailed => EventType::PATH_MIGRATION_FAILED,
    }
}
