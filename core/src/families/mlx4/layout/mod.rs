//! The byte layouts of mlx4: registers, firmware mailboxes, contexts and ring entries.
//!
//! Every number is big-endian.
//!
//! ```
//! use bareverbs::mlx4::layout::{ControlSegment, SendOpcode};
//!
//! let control = ControlSegment([0, 0, 0, 0x0a, 0, 0, 0, 2, 0, 0, 0, 0x0c, 0, 0, 0, 0]);
//! assert_eq!(control.get(ControlSegment::OPCODE), SendOpcode::SEND);
//! assert_eq!(control.get(ControlSegment::SIZE_UNITS), 2);
//! ```

mod completion;
mod context;
mod ethernet;
mod firmware;
mod qp_context;
mod registers;
mod wqe;

pub use crate::families::hcr::layout::*;
pub use crate::families::mellanox::shared::SrqLinkSegment;
pub use completion::*;
pub use context::*;
pub use ethernet::*;
pub use firmware::*;
pub use qp_context::*;
pub use registers::*;
pub use wqe::*;
