//! The queue pair state machine, in the codes that all Mellanox families use.

use super::layout::{self, MigrationState};
use crate::backend::Transition;
use crate::{Access, Error, Migration, QpState, Result};

pub fn encode(state: QpState) -> layout::QpState {
    match state {
        QpState::Reset => layout::QpState::RESET,
        QpState::Init => layout::QpState::INIT,
        QpState::ReadyToReceive => layout::QpState::RTR,
        QpState::ReadyToSend => layout::QpState::RTS,
        QpState::SendDrained => layout::QpState::SQ_DRAINED,
        QpState::SendError => layout::QpState::SQ_ERROR,
        QpState::Error => layout::QpState::ERROR,
    }
}

pub fn decode(code: layout::QpState) -> Result<QpState> {
    let settled =
        if code == layout::QpState::SQ_DRAINING { layout::QpState::SQ_DRAINED } else { code };
    let state = QpState::ALL.into_iter().find(|&state| encode(state) == settled);
    state.ok_or(Error::bad_card("an unknown queue pair state", code.0.into()))
}

pub fn encode_migration(migration: Migration) -> MigrationState {
    match migration {
        Migration::Migrated => MigrationState::MIGRATED,
        Migration::Rearm => MigrationState::REARM,
        Migration::Armed => MigrationState::ARMED,
    }
}

pub fn decode_migration(code: MigrationState) -> Migration {
    match code {
        MigrationState::ARMED => Migration::Armed,
        MigrationState::REARM => Migration::Rearm,
        _ => Migration::Migrated,
    }
}

/// A read depth as a context holds it: log2, rounded up.
pub fn log_depth(depth: u8) -> u8 {
    u32::from(depth).next_power_of_two().trailing_zeros() as u8
}

/// What peers may do after a step, if the step bears on that. A context cannot hold a depth of
/// zero, so a queue pair that answers no reads or atomics loses the right to them instead.
pub fn remote_access(step: &Transition<'_>) -> Option<Access> {
    let possible = if step.all.reads_in == Some(0) { Access::REMOTE_WRITE } else { Access::all() };
    step.all
        .access
        .filter(|_| step.changes.access.is_some() || step.changes.reads_in.is_some())
        .map(|access| access & possible)
}
