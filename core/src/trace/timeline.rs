//! A trace as people read it.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::time::Duration;

use super::recorder::MAX_MESSAGE;
use super::{Channel, Event, Record, Space};
use crate::decode::Part;
use crate::decode::walk::{Walk, Walked};
use crate::families::{Driver, with_driver};
use crate::layout::Hex;

/// A register's offset, size and name.
pub type Register = (usize, usize, &'static str);

/// Names the registers, doorbells and commands in records, and decodes what they carry.
///
/// It must see every record, in order: a card's identity and limits say what its later accesses
/// mean. [`Reader`](super::Reader)'s example uses it.
#[derive(Debug, Default)]
pub struct Timeline {
    start: Option<Duration>,
    cards: BTreeMap<u32, AnyExplainer>,
    /// The last mailbox, with its zeros back.
    mailbox: Vec<u8>,
}

pub type AnyExplainer = Box<dyn Explainer>;

/// Explains the records of one card of a family, and remembers what later ones depend on.
pub trait Explainer: fmt::Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Adds names and parts to `step`. `mailbox` is its record's, with the trailing zeros back.
    fn explain<'a>(&'a mut self, step: &mut Step<'a>, mailbox: &'a [u8]);
}

/// A record and what it means. `Display` shows a line, and under a command one for each part.
#[derive(Clone, Debug)]
pub struct Step<'a> {
    pub(crate) record: Record<'a>,
    elapsed: Duration,
    name: Option<String>,
    pub(crate) status: Option<&'static str>,
    parts: Vec<Part<'a>>,
}

impl Timeline {
    /// A timeline that has seen no record.
    pub fn new() -> Self {
        Self::default()
    }

    /// Explains the next record.
    pub fn explain<'a>(&'a mut self, record: &Record<'a>) -> Step<'a> {
        let elapsed = record.time.saturating_sub(*self.start.get_or_insert(record.time));
        let mut step =
            Step { record: *record, elapsed, name: None, status: None, parts: Vec::new() };
        self.mailbox.clear();
        match record.event {
            Event::Start => _ = self.cards.remove(&record.card),
            Event::Identity { family, vendor, device } => {
                match family.and_then(|it| with_driver!(it, D => D::explainer(vendor, device))?) {
                    Some(explainer) => self.cards.insert(record.card, explainer),
                    None => self.cards.remove(&record.card),
                };
            }
            Event::Read { space: Space::Config, offset, .. }
            | Event::Write { space: Space::Config, offset, .. } => step.call(config_name(offset)),
            Event::Command { channel, opcode, mailbox, .. }
            | Event::Reply { channel, opcode, mailbox, .. } => {
                step.call(channel.command_name(opcode));
                self.mailbox.extend(mailbox);
                self.mailbox.resize(mailbox.len().next_multiple_of(MAX_MESSAGE), 0);
            }
            _ => {}
        }
        if let Some(card) = self.cards.get_mut(&record.card) {
            card.explain(&mut step, &self.mailbox);
        }
        step
    }
}

fn config_name(offset: u64) -> Option<&'static str> {
    Some(match offset {
        0x00 => "vendor and device",
        0x04 => "command and status",
        0x08 => "class and revision",
        0x0c => "header type",
        0x10..0x28 => {
            ["BAR 0", "BAR 1", "BAR 2", "BAR 3", "BAR 4", "BAR 5"][(offset as usize - 0x10) / 4]
        }
        0x2c => "subsystem",
        0x30 => "expansion ROM",
        0x34 => "first capability",
        0x3c => "interrupt line and pin",
        _ => return None,
    })
}

impl<'a> Step<'a> {
    /// The time since the first record.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The name of the register, doorbell or command, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The name of a reply's status, if it has one.
    pub fn status(&self) -> Option<&'static str> {
        self.status
    }

    /// What the record carries: a doorbell's fields, a command and its mailbox, or, at its last
    /// store, the request that BlueFlame has pushed.
    pub fn parts(&self) -> &[Part<'a>] {
        &self.parts
    }

    pub(crate) fn call(&mut self, name: Option<&str>) {
        self.name = name.map(String::from);
    }

    /// Names an access by the one of `registers` that it lies in.
    pub(crate) fn locate(&mut self, offset: u64, registers: &[Register]) {
        self.name = registers.iter().find_map(|&(start, size, name)| {
            let within = offset.checked_sub(start as u64).filter(|&within| within < size as u64)?;
            Some(if within == 0 { name.into() } else { format!("{name}+{within:#x}") })
        });
    }

    /// Adds the parts of `bytes`. What no layout describes is one more, less its trailing zeros.
    pub(crate) fn add(
        &mut self,
        bytes: &'a [u8],
        recipe: impl FnOnce(&mut Walk<'_, '_>) -> Walked,
    ) {
        let mut visit = |part| self.parts.push(part);
        let mut walk = Walk::new(bytes, 0, &mut visit);
        let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        _ = recipe(&mut walk);
        _ = walk.raw("bytes", end.saturating_sub(walk.at()));
    }

    /// Names a doorbell by its layout, and adds that.
    pub(crate) fn doorbell(&mut self, data: &'a [u8], layout: &'static crate::layout::Schema) {
        self.call(Some(layout.name));
        if data.len() == layout.size {
            self.add(data, |walk| walk.part(layout, &[]));
        }
    }

    fn access(
        &self,
        f: &mut fmt::Formatter<'_>,
        space: Space,
        offset: u64,
        data: &[u8],
    ) -> fmt::Result {
        if let Space::Bar(bar) = space {
            write!(f, " BAR{bar}")?;
        }
        write!(f, " {offset:#07x} {}", Hex(data))?;
        match (&self.name, &self.parts[..]) {
            (Some(name), [part]) if part.name() == name => return write!(f, "  {part}"),
            (Some(name), _) => write!(f, "  {name}")?,
            _ => {}
        }
        self.details(f)
    }

    fn command(&self, f: &mut fmt::Formatter<'_>, channel: Channel, opcode: u16) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, " {name}"),
            None => write!(f, " unknown ({opcode:#x}, through the {})", channel.name()),
        }
    }

    fn details(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts.iter().try_for_each(|part| write!(f, "\n{:22}{part}", ""))
    }
}

impl fmt::Display for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Record { card, event, .. } = self.record;
        let (seconds, nanos) = (self.elapsed.as_secs(), self.elapsed.subsec_nanos());
        write!(f, "{seconds:3}.{nanos:09} #{card} {}", event.name())?;
        match event {
            Event::Start | Event::End => Ok(()),
            Event::Unknown { .. } => f.write_str(" (of a kind that this release does not know)"),
            Event::Identity { family, vendor, device } => {
                write!(f, " {vendor:04x}:{device:04x}")?;
                family.map_or(Ok(()), |family| write!(f, " {family}"))
            }
            Event::Read { space, offset, data } | Event::Write { space, offset, data } => {
                self.access(f, space, offset, data)
            }
            Event::Doorbell { bar, offset, data } => self.access(f, Space::Bar(bar), offset, data),
            Event::Command { channel, opcode, .. } => {
                self.command(f, channel, opcode).and_then(|()| self.details(f))
            }
            Event::Reply { channel, opcode, status, .. } => {
                self.command(f, channel, opcode)?;
                match self.status {
                    Some(name) => write!(f, ": {name}")?,
                    None => write!(f, ": status {status:#x}")?,
                }
                self.details(f)
            }
            Event::Alloc { address: None, size } | Event::Map { address: None, size } => {
                write!(f, " {size} bytes: failed")
            }
            Event::Alloc { address: Some(address), size }
            | Event::Map { address: Some(address), size }
            | Event::Free { address, size }
            | Event::Unmap { address, size } => write!(f, " {size} bytes at {address:?}"),
        }
    }
}
