//! Owners of memory that need no heap: each frees through the platform that allocated it.

mod counted;
mod dma;
mod doorbell;
mod list;
mod private;
mod records;

pub use counted::Counted;
pub(crate) use counted::Inner;
pub use dma::{Dma, DmaBuffer};
pub(crate) use dma::{copy_out, load, store};
pub use doorbell::Doorbell;
pub use list::List;
pub use private::{Allocator, Private};
pub use records::{Record, Records};
