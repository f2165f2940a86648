//! What only mlx4 and mthca say of a queue pair.

use crate::codes;

/// The bit of `RTS2SQD_QP`'s input modifier that asks for the drained event.
pub const NOTIFY_DRAINED: u32 = 1 << 31;

codes! {
    /// A queue pair's transport.
    pub struct ServiceType(u8) {
        /// Reliable connection.
        RC = 0;
        /// Unreliable connection.
        UC = 1;
        /// Unreliable datagram.
        UD = 3;
        /// Extended reliable connection, on mlx4 only.
        XRC = 6;
        /// Software builds the headers, as QP0 and QP1 need.
        MLX = 7;
    }
}
