//! The commands that change a queue pair's state.

use super::layout::Opcode;
use crate::families::mellanox::states::Transition;
use crate::transport::State;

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
}
