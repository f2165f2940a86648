//! Records what a driver does to its card: register accesses, doorbells, firmware commands and DMA
//! memory, in order.
//!
//! [`Traced`] wraps any [`Platform`](crate::hal::Platform), needs no heap, and hands each
//! [`Record`] to a closure. [`Record::json`] is a line of a trace file. With the cargo feature
//! `json`, a `Reader` reads such a file back, and a `Timeline` names what is in it.
//!
//! ```
//! use std::sync::mpsc;
//!
//! use bareverbs::Device;
//! use bareverbs::trace::{Event, Traced};
//! use bareverbs_model::{Fabric, Model};
//!
//! let (log, lines) = mpsc::channel();
//! let platform = Traced::new(Fabric::new().add(Model::Mlx4)?.host()?, move |record| {
//!     if let Event::Command { .. } = record.event {
//!         log.send(record.json().to_string()).unwrap();
//!     }
//! });
//! let device = Device::open(platform)?;
//! assert!(lines.recv()?.contains(r#""name":"QUERY_FW""#));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # The file
//!
//! Each line is a JSON object with `ns` (the platform's clock, which is virtual on a model), `card`
//! (from 1) and `event`. Bytes are strings of hex digits in the order of their addresses, and bus
//! addresses are strings such as `"0x1000"`.
//!
//! | `event` | Other keys |
//! |---|---|
//! | `start` | `format` (`"bareverbs-trace"`) and `version` (1). It is each card's first line. |
//! | `identity` | `vendor`, `device`, and `family` if it is known. |
//! | `config_read`, `config_write` | `offset`, `data`. |
//! | `read`, `write`, `doorbell` | `bar`, `offset`, `data`. |
//! | `command` | `channel`, `opcode`, `name` if it has one, `message`, and `mailbox` less its trailing zeros. |
//! | `reply` | The same, and `status`, which is 0 for success. |
//! | `alloc`, `map` | `size`, and `address` unless it failed. |
//! | `free`, `unmap` | `size`, `address`. |
//! | `end` | None. It is each card's last line. |
//!
//! | `channel` | A command's `message` and `mailbox` | A reply's |
//! |---|---|---|
//! | `register` (mlx4, mthca) | The command register; the input mailbox | Empty; the output mailbox |
//! | `window` (bnxt_re) | The request; empty | The reply; empty |
//! | `queue` (bnxt_re) | The command; empty | The event; the answer |
//!
//! Every later release reads version 1. It may add events, channels and keys without a new version,
//! so a reader must pass over those that it does not know. A newer version is refused by its
//! number. A file that lacks an `end`, or whose last line is torn, is read up to there, and
//! `bareverbs decode` says so. A line may have 64 KiB. The command gives up after 64 KiB with no
//! first record, and after 16 MiB of zeros or blanks.

mod platform;
#[cfg(feature = "json")]
mod reader;
mod record;
pub(crate) mod recorder;
#[cfg(feature = "json")]
pub(crate) mod timeline;

pub use platform::Traced;
pub use record::{Channel, Event, Record, Space};
#[cfg(feature = "json")]
pub use {
    reader::{Ending, ReadError, Reader},
    timeline::{Step, Timeline},
};

/// The version of the file format that is written, and the newest that is read.
///
/// New events and new keys do not change it, because readers pass over those. Every later release
/// reads every earlier version.
pub const VERSION: u32 = 1;

/// The value of `format` in a file's first line.
const FORMAT: &str = "bareverbs-trace";
