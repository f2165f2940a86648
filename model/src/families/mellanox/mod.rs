//! What all Mellanox cards share: the segments of a WQE, receive rings, the arming of CQs, and the
//! states of a QP.

pub(crate) mod completions;
pub(crate) mod halves;
pub(crate) mod receive;
pub(crate) mod segments;
pub(crate) mod states;

use bareverbs::mlx4::layout;

/// Ring indices in doorbells and contexts have 24 bits.
pub(crate) const INDEX_MASK: u32 = 0xff_ffff;
/// Mellanox's IEEE number.
pub(crate) const OUI: u32 = 0x02c9;
