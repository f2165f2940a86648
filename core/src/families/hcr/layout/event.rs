//! Event queue entries.

use super::{CqErrorSyndrome, EventType, PortChange, Status};
use crate::layouts;

layouts! {
    /// An event queue entry. A 64-byte entry holds this in its second half.
    pub struct Eqe[32, Big] {
        /// What is reported.
        TYPE: EventType = byte(0x01);
        /// For a port change, which.
        PORT_CHANGE: PortChange = byte(0x03);
        /// The number of the queue that the event is about.
        QUEUE: u32 = word(0x04)[23:0];
        /// For a command, its token.
        TOKEN: u16 = half(0x06);
        /// For a port change, the port.
        PORT: u8 = word(0x0c)[31:28];
        /// For a command, how it ended.
        STATUS: Status = byte(0x0f);
        /// For a completion queue's error, which.
        CQ_SYNDROME: CqErrorSyndrome = byte(0x0f);
        /// For a command, its immediate result.
        OUTPUT: u64 = quad(0x10);
        /// On mlx4 the parity of the pass that wrote the entry; on mthca set while the card owns it.
        OWNER: bool = byte(0x1f)[7];
    }
}
