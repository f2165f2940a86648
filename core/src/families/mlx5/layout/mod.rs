//! The byte layouts of mlx5: registers, firmware commands, contexts and ring entries.
//!
//! Every number is big-endian. The facts are those of Linux's `mlx5_ifc.h` and rdma-core's
//! `mlx5dv.h`. A command's layout is its whole input or output, so it starts with a
//! [`CommandHead`] or a [`ReplyHead`].
//!
//! ```
//! use bareverbs::mlx5::layout::{ControlSegment, SendOpcode};
//!
//! let control = ControlSegment([0, 0, 7, 0x0a, 0, 0, 0x48, 2, 0, 0, 0, 8, 0, 0, 0, 0]);
//! assert_eq!(control.get(ControlSegment::OPCODE), SendOpcode::SEND);
//! assert_eq!(control.get(ControlSegment::INDEX), 7);
//! ```

mod capabilities;
mod command;
mod completion;
mod context;
mod ethernet;
mod event;
mod port;
mod qp_context;
mod registers;
mod wqe;

pub use crate::families::mellanox::layout::*;
pub use crate::families::mellanox::shared::SrqLinkSegment;
pub use capabilities::*;
pub use command::*;
pub use completion::*;
pub use context::*;
pub use ethernet::*;
pub use event::*;
pub use port::*;
pub use qp_context::*;
pub use registers::*;
pub use wqe::*;
