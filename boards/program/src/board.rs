//! What differs from one board to the next.

use core::ops::Range;
use core::time::Duration;

use bareverbs::Device;
use bareverbs_traffic::Failure;

/// A machine with one CPU and a PCI Express bus.
///
/// # Safety
///
/// Configuration space and BARs are mapped as device memory at their own addresses, and nothing
/// else drives the network cards. DMA to the image's static memory is coherent.
pub unsafe trait Board: Sized + 'static {
    /// Where configuration space starts.
    const ECAM: usize;
    /// Free addresses for BARs, or `None` if firmware has placed them. Without firmware no bridge is
    /// set up, so cards must be on bus 0.
    const BAR_WINDOW: Option<Range<usize>>;
    /// How a card's interrupt ends a [`sleep`](Self::sleep).
    const WIRING: Wiring = Wiring::None;

    /// The time since the machine started.
    fn now() -> Duration;

    /// Sleeps for up to `duration`. Tells whether a card has interrupted since the last call.
    fn sleep(duration: Duration) -> bool;

    /// Lets the cards reach `memory`, and tells where they find it. It is called once.
    fn map_dma(memory: Range<usize>) -> u64 {
        memory.start as u64
    }

    /// Checks of the board's own, on two cards whose ports are active.
    fn check(_: [&Device; 2]) -> Result<(), Failure> {
        Ok(())
    }
}

/// How cards interrupt a board.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wiring {
    /// They do not, and waits poll.
    None,
    /// By INTx.
    Pin,
    /// By an MSI-X message.
    Message {
        /// Where the card writes.
        address: u64,
        /// What it writes.
        data: u32,
    },
}
