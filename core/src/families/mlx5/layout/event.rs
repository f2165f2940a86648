//! Event queue entries.

use super::{CqErrorSyndrome, EventType, PortChange};
use crate::layouts;

layouts! {
    /// An event queue entry.
    pub struct Eqe[64, Big] {
        /// What is reported.
        TYPE: EventType = byte(0x01);
        /// For a port change, which.
        PORT_CHANGE: PortChange = byte(0x03);
        /// For commands, a bit for each slot that has ended.
        SLOTS: u32 = word(0x20);
        /// For a completion queue's error, that queue.
        FAILED_CQ: u32 = word(0x20)[23:0];
        /// For pages, the function that they are for.
        FUNCTION: u16 = half(0x22);
        /// How many the firmware wants. A negative count is of those that it can spare.
        PAGES: u32 = word(0x24);
        /// For a port change, the port.
        PORT: u8 = byte(0x28)[7:4];
        /// For a completion queue's error, which.
        CQ_SYNDROME: CqErrorSyndrome = byte(0x2b);
        /// Zero for a queue pair, 1 for an RQ and 2 for an SQ.
        QUEUE_KIND: u8 = byte(0x34);
        /// The number of the queue that the event is about.
        QUEUE: u32 = word(0x38)[23:0];
        /// The parity of the pass that wrote the entry, clear on the first.
        OWNER: bool = byte(0x3f)[0];
    }
}
