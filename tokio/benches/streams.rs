//! What streams cost, on two software cards in one process.
//!
//!     cargo bench -p bareverbs-tokio [-- MODEL]
//!
//! `cargo xtask streams` runs it with `--instructions` under callgrind.

#[cfg(target_os = "linux")]
#[path = "streams/linux.rs"]
mod linux;

fn main() {
    #[cfg(target_os = "linux")]
    linux::main().unwrap();
}
