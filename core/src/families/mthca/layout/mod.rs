//! The byte layouts of mthca: registers, firmware mailboxes, contexts and ring entries.
//!
//! Every number is big-endian. A name that starts with `Tavor` or `Arbel` belongs to that
//! [`Variant`] alone. Every ring lies in a region that starts at address zero, so contexts name a
//! ring by its key, and links and completions name a request by its byte offset.
//!
//! ```
//! use bareverbs::mthca::layout::{NextSegment, SendOpcode};
//!
//! let link = NextSegment([0, 0, 0x10, 0x4a, 0, 0, 0, 0x82, 0, 0, 0, 0x09, 0, 0, 0, 0]);
//! assert_eq!(link.get(NextSegment::NEXT_OPCODE), SendOpcode::SEND);
//! assert_eq!(link.get(NextSegment::NEXT_BLOCK), 0x1040 / 64);
//! assert_eq!(link.get(NextSegment::NEXT_SIZE_UNITS), 2);
//! ```

mod completion;
mod context;
mod firmware;
mod qp_context;
mod registers;
mod variant;
mod wqe;

pub use crate::families::hcr::layout::*;
pub use completion::*;
pub use context::*;
pub use firmware::*;
pub use qp_context::*;
pub use registers::*;
pub use variant::*;
pub use wqe::*;
