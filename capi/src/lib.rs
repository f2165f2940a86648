//! The C interface of libibverbs and librdmacm, on bareverbs.
//!
//! `bareverbs-cli` links this into one shared object, which `bareverbs run` gives to a program under
//! both names. It has no Rust interface. The manual's `docs/c-programs.md` says what programs find.
//!
//! Each exported function does what its manual page in rdma-core says, and relies on its caller for
//! the same: that pointers are valid, and that no thread destroys what another is using.
#![cfg(target_os = "linux")]
#![allow(missing_debug_implementations, reason = "none of its types is public")]
#![allow(non_camel_case_types, reason = "C's names are kept, so that they can be searched for")]

mod abi;
mod call;
mod card;
mod cm;
mod lacking;

mod object;
mod process;
mod queue;
mod stand_ins;
mod verbs;
mod watcher;

/// The environment variables by which `bareverbs run` speaks to the library.
#[doc(hidden)]
pub mod variables {
    /// The name of a real card. Without it, each process gets a card on the shared fabric.
    pub const DEVICE: &str = "BAREVERBS_DEVICE";
    /// The IP address of a RoCE card under VFIO.
    pub const ADDRESS: &str = "BAREVERBS_ADDRESS";
    /// If it is set, failures are not explained.
    pub const QUIET: &str = "BAREVERBS_QUIET";
}
