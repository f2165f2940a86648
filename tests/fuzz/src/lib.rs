//! What the fuzz targets do with an input. `docs/dev/testing.md` says how to run them.
//!
//! Our driver runs a program of verbs on a software card, and the input also changes what passes
//! between the two. Changed one way, that is a card that lies; the other way, a hostile driver.
//!
//! The input picks a card, and up to 64 steps: traffic on every transport and on SRQs at both
//! levels, windows, multicast, resizing, state changes and teardown. Its changes strike single
//! accesses in between, so both sides are deep in their work when they meet one.

mod decoders;
mod machine;
mod manager;
mod program;
mod scene;
mod tamper;
mod traffic;

use program::Input;
use tamper::Victim;

/// Falsifies what a card tells our driver: completions, events, command replies and registers.
pub fn lying_card(bytes: &[u8]) {
    Input::run(bytes, Victim::Driver);
}

/// Falsifies what a software card is told: commands, descriptors, tables, doorbells and packets.
pub fn hostile_driver(bytes: &[u8]) {
    Input::run(bytes, Victim::Card);
}

/// Repeats and changes the packets of two connection managers, between the calls of a program.
pub fn cm_packets(bytes: &[u8]) {
    manager::run(bytes);
}

/// Reads descriptors, entries and contexts of every family, hex dumps, traces and names.
pub fn decoders(bytes: &[u8]) {
    decoders::run(bytes);
}

/// Makes a program of a target. Built without the fuzzer, it runs the files that it is given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| $crate::$name(bytes));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut files = std::env::args_os().skip(1);
            files.try_for_each(|file| std::fs::read(file).map(|bytes| $crate::$name(&bytes)))
        }
    };
}
