//! RDMA verbs on Linux, with no libibverbs, headers or C compiler.
//!
//! There are two ways to a card. Through **uverbs** the kernel's driver owns it, and any number of
//! programs share it. Through **VFIO** this program owns it, and runs its own driver. Either way
//! [`open`] gives a plain [`bareverbs::Device`], so the rest of a program is the same as on a
//! software card or a board.
//!
//! ```no_run
//! for card in bareverbs_linux::devices()? {
//!     match card.problem() {
//!         None => println!("{} can be opened", card.name()),
//!         Some(problem) => println!("{problem}"),
//!     }
//! }
//! # #[cfg(feature = "libc")] {
//! let device = bareverbs_linux::open("mlx4_0")?;
//! println!("port 1 is {:?}", device.port(1)?.state);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![cfg(target_os = "linux")]
// The encoders are built and tested in every configuration, and only some have a use for them all.
#![cfg_attr(not(feature = "default"), allow(dead_code, unused_imports))]

mod abi;
mod discovery;
mod error;
mod families;
mod selector;

pub use discovery::{Card, Via, devices};
pub use error::Error;
pub use selector::{PciAddress, Selector};

#[cfg(feature = "libc")]
mod background;
#[cfg(feature = "libc")]
mod channel;
#[cfg(feature = "libc")]
mod cm;
#[cfg(feature = "libc")]
mod dmabuf;
#[cfg(feature = "libc")]
mod fork;
#[cfg(feature = "libc")]
mod mirror;
#[cfg(feature = "libc")]
mod options;
#[cfg(feature = "libc")]
mod sys;
#[cfg(feature = "libc")]
mod uverbs;
#[cfg(feature = "libc")]
mod vfio;

#[cfg(feature = "libc")]
pub use {
    background::Background,
    channel::{Channel, shared_xrc_domain},
    dmabuf::register_dmabuf,
    options::{ForkProtection, Options, card_for, open, open_for},
};
