//! Event queue entries.

use super::Status;
use crate::{codes, layouts};

codes! {
    /// What an event reports. `MAP_EQ`'s mask has one bit for each, by number.
    pub struct EventType(u8) {
        /// An armed completion queue has an entry.
        COMPLETION = 0x00;
        /// A queue pair moved to its alternate path.
        PATH_MIGRATED = 0x01;
        /// A queue pair got its first packet before it was ready to send.
        ESTABLISHED = 0x02;
        /// A send queue has drained.
        SQ_DRAINED = 0x03;
        /// A completion queue overran, or could not be written.
        CQ_ERROR = 0x04;
        /// A queue pair failed in a way that no completion can report.
        QP_FATAL = 0x05;
        /// A queue pair could not move to its alternate path.
        PATH_MIGRATION_FAILED = 0x07;
        /// The card failed.
        DEVICE_FATAL = 0x08;
        /// A port went down or became active.
        PORT_CHANGE = 0x09;
        /// A firmware command ended.
        COMMAND = 0x0a;
        /// The card's memory had an error.
        ECC_DETECTED = 0x0e;
        /// An event queue overran.
        EQ_OVERFLOW = 0x0f;
        /// A peer sent a queue pair an invalid request.
        QP_INVALID_REQUEST = 0x10;
        /// A peer broke a queue pair's access rules.
        QP_ACCESS_ERROR = 0x11;
        /// A shared receive queue failed.
        SRQ_FATAL = 0x12;
        /// A failed queue pair will take nothing more from its shared receive queue.
        LAST_WQE = 0x13;
        /// A shared receive queue fell below its limit.
        SRQ_LIMIT = 0x14;
    }

    /// What happened to a port.
    pub struct PortChange(u8) {
        /// It is no longer active.
        DOWN = 1;
        /// It is active.
        ACTIVE = 4;
    }

    /// What happened to a completion queue.
    pub struct CqErrorSyndrome(u8) {
        /// It was full.
        OVERRUN = 1;
        /// Its memory could not be reached.
        ACCESS = 2;
    }
}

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
