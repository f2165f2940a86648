//! The byte layouts that mlx4 and mthca share. Each family's own `layout` module re-exports them.

mod command;
mod event;
mod queue;

pub use crate::families::mellanox::layout::*;
pub use command::*;
pub use event::*;
pub use queue::*;
