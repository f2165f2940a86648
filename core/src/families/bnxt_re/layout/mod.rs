//! The byte layouts of bnxt_re: registers, firmware messages and ring entries.
//!
//! Every number is little-endian. The card has two firmware channels. *Requests* go through a
//! register window and set up the function and its Ethernet side; *commands* go through a ring and
//! manage RoCE objects.
//!
//! ```
//! use bareverbs::bnxt_re::layout::{WqeControl, WqeOpcode};
//!
//! let control = WqeControl([0x04, 0x01, 0x03, 0]);
//! assert_eq!(control.get(WqeControl::OPCODE), WqeOpcode::WRITE);
//! assert!(control.get(WqeControl::SIGNALED));
//! assert_eq!(control.get(WqeControl::SIZE_SLOTS), 3);
//! ```

mod backing_store;
mod command;
mod completion;
mod ethernet;
mod function;
mod notification;
mod objects;
mod pages;
mod port;
mod qp;
mod registers;
mod request;
mod rings;
mod wqe;

pub use backing_store::*;
pub use command::*;
pub use completion::*;
pub use ethernet::*;
pub use function::*;
pub use notification::*;
pub use objects::*;
pub use pages::*;
pub use port::*;
pub use qp::*;
pub use registers::*;
pub use request::*;
pub use rings::*;
pub use wqe::*;
