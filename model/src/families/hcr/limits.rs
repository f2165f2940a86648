//! What the cards of both families say about themselves.

use super::layout::QueryAdapter;

const BOARD_ID: &[u8; 16] = b"BAREVERBS_MODEL\0";
pub(crate) const CLEAR_INTERRUPT: usize = 0xf_0058;
pub(crate) const INTERRUPT_PIN: u8 = 0x23;
pub(crate) const MAX_ICM: u64 = 1 << 44;
pub(crate) const ERROR_BUFFER: usize = 0x1_f020;
pub(crate) const ERROR_BUFFER_WORDS: usize = 16;

/// However large the tables, no more queues of one kind, or keys, are live at once.
pub(crate) const MAX_LIVE_QUEUES: usize = 1 << 16;
pub(crate) const MAX_LIVE_KEYS: usize = 1 << 19;

pub(crate) fn adapter() -> QueryAdapter {
    let mut name = *BOARD_ID;
    name.chunks_exact_mut(4).for_each(<[u8]>::reverse);
    QueryAdapter::ZERO
        .with(QueryAdapter::INTERRUPT_PIN, INTERRUPT_PIN)
        .with(QueryAdapter::BOARD_ID, name)
}
