//! Registering another device's memory.

use std::os::fd::{AsFd, AsRawFd};

use bareverbs::raw::Mr;
use bareverbs::{Access, Pd, Result};

/// Registers `len` bytes of a dma-buf, from `offset` on. A GPU's driver exports its memory as one.
///
/// It needs [`Features::DMA_BUF`](bareverbs::Features::DMA_BUF). The region's addresses are offsets
/// in the buffer, so its first is `offset`. The kernel keeps the buffer for as long as the region
/// lives, and the descriptor may be closed at once.
///
/// ```no_run
/// # let (pd, buffer) = (bareverbs_linux::open("mlx5_0")?.create_pd()?, std::fs::File::open("")?);
/// let region = bareverbs_linux::register_dmabuf(&pd, &buffer, 0, 1 << 20, bareverbs::Access::REMOTE)?;
/// println!("a peer reaches it at {:?}", region.remote());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn register_dmabuf(
    pd: &Pd,
    buffer: impl AsFd,
    offset: u64,
    len: usize,
    access: Access,
) -> Result<Mr> {
    pd.register_dmabuf(buffer.as_fd().as_raw_fd(), offset, len, access)
}
