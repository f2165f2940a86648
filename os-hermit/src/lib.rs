//! RDMA verbs for an ordinary application on the [Hermit](https://hermit-os.org) unikernel.
//!
//! The application owns the card and runs its driver. The kernel needs no change and no feature.
//! [`open`] gives a plain [`bareverbs::Device`], so the rest of a program is the same as on Linux
//! or a software card.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! let device = bareverbs_hermit::open()?;
//! let port = device.wait_until_active(1, Duration::from_secs(60))?;
//! println!("port 1 has LID {}", port.lid);
//! # Ok::<(), bareverbs_hermit::Error>(())
//! ```
//!
//! From then on, call [`Device::service`] at least every 100 ms, or wait on the device.
//!
//! The crate builds for any target that has `std`. Except on Hermit for x86-64, every call returns
//! [`Error::Unsupported`].
//!
//! # How it works
//!
//! Hermit has no calls for PCI or for physical addresses, but an application runs in ring 0.
//!
//! | Need | How |
//! |---|---|
//! | Configuration space | Ports `0xcf8` and `0xcfc`. The scan tries every bus and function of PCI segment 0. |
//! | Registers | Uncached pages in the upper half of the address space, which Hermit does not use. They stay mapped for the next open. |
//! | DMA memory | The kernel's heap, whatever the global allocator is. Each block is looked up in the page tables, page by page. One that spans a break, is misaligned on the bus or lies too high is set aside and another tried, 16 at most. |
//! | Your own memory, for `Pd::register` | Any mapped memory, contiguous or not. Hermit never moves a page. |
//! | Clock | `Instant`. A pause over 50 µs blocks the thread, where Hermit's `sleep` would spin for up to 10 ms. |
//!
//! So it relies on two things that Hermit does not promise: RAM is mapped at its physical address,
//! and the upper half is free.

mod card;
mod clock;
mod error;
mod function;
mod machine;
mod memory;
mod open;

use bareverbs::{Device, Profile};

pub use card::Card;
pub use error::Error;
pub use function::Function;
pub use open::cards;

/// Resets the first card that is free and can be driven, and brings it up with the default
/// [`Profile`]. A second call opens the next card.
pub fn open() -> Result<Device, Error> {
    open_with(&Profile::new())
}

/// As [`open`], for as many objects as `profile` says.
pub fn open_with(profile: &Profile) -> Result<Device, Error> {
    use bareverbs::Error::UndrivableCard;
    let mut first_refusal = None;
    for card in cards()? {
        match card.open_with(profile) {
            Err(refusal @ (Error::Busy { .. } | Error::Verbs(UndrivableCard { .. }))) => {
                first_refusal.get_or_insert(refusal);
            }
            result => return result,
        }
    }
    Err(first_refusal.unwrap_or(Error::NoCard))
}
