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
