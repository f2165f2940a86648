//! The queue pair state machine as the firmware presents it.

use super::layout::{Opcode, OptionalMask as Mask, QpState};
use crate::transport::State;

/// What a command does to a queue pair's state.
pub(crate) struct Transition {
    /// `None` for any state.
    pub(crate) from: Option<State>,
    pub(crate) to: State,
}

impl Transition {
    pub(crate) fn of(opcode: Opcode) -> Option<Self> {
        let (from, to) = match opcode {
            Opcode::RST2INIT_QP => (Some(State::Reset), State::Init),
            Opcode::INIT2INIT_QP => (Some(State::Init), State::Init),
            Opcode::INIT2RTR_QP => (Some(State::Init), State::Rtr),
            Opcode::RTR2RTS_QP => (Some(State::Rtr), State::Rts),
            Opcode::RTS2RTS_QP => (Some(State::Rts), State::Rts),
            Opcode::SQERR2RTS_QP => (Some(State::Sqe), State::Rts),
            Opcode::RTS2SQD_QP => (Some(State::Rts), State::Sqd),
            Opcode::SQD2SQD_QP => (Some(State::Sqd), State::Sqd),
            Opcode::SQD2RTS_QP => (Some(State::Sqd), State::Rts),
            Opcode::TO_ERR_QP => (None, State::Error),
            Opcode::TO_RST_QP => (None, State::Reset),
            _ => return None,
        };
        Some(Self { from, to })
    }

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
