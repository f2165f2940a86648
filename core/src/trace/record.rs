//! One thing that happened, and its line in a file.

use core::fmt::{self, Display, Formatter};
use core::time::Duration;

use super::recorder::Watcher;
use super::{FORMAT, VERSION};
use crate::Family;
use crate::families::{Driver, with_driver};
use crate::hal::BusAddr;
use crate::layout::Hex;

/// One thing that happened to a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record<'a> {
    /// When, by the platform's clock. A software card's time is virtual.
    pub time: Duration,
    /// Which card, where several share a file.
    pub card: u32,
    /// What.
    pub event: Event<'a>,
}

/// Where a register lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Space {
    /// In PCI configuration space.
    Config,
    /// In the BAR with that index.
    Bar(u8),
}

/// A way to a card's firmware. Each has its own opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Channel {
    /// The command register of mlx4 and mthca.
    Register,
    /// The request window of bnxt_re (HWRM).
    Window,
    /// The command queue of mlx5, or the one for RoCE of bnxt_re. Their opcodes differ.
    Queue,
}

/// What happened. Bytes are in the order of their addresses, whatever the card makes of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant says what its fields are")]
pub enum Event<'a> {
    /// A card's first record. Its line has the file's format and version.
    Start,
    /// The driver has read the card's PCI numbers. The family is `None` if it is not known.
    #[non_exhaustive]
    Identity { family: Option<Family>, vendor: u16, device: u16 },
    /// A register was read.
    #[non_exhaustive]
    Read { space: Space, offset: u64, data: &'a [u8] },
    /// A register was written.
    #[non_exhaustive]
    Write { space: Space, offset: u64, data: &'a [u8] },
    /// A doorbell page was written, or a BlueFlame register.
    #[non_exhaustive]
    Doorbell { bar: u8, offset: u64, data: &'a [u8] },
    /// The write before this record started a firmware command. `message` is the command register
    /// or the request. `mailbox` is the memory that the register names, less its trailing zeros.
    #[non_exhaustive]
    Command { channel: Channel, opcode: u16, message: &'a [u8], mailbox: &'a [u8] },
    /// The firmware has ended a command, and a `status` of zero is success. `message` is the reply
    /// or the event that says so. `mailbox` is the answer in memory, less its trailing zeros.
    #[non_exhaustive]
    Reply { channel: Channel, opcode: u16, status: u16, message: &'a [u8], mailbox: &'a [u8] },
    /// A block of DMA memory was asked for. The address is `None` if that failed.
    #[non_exhaustive]
    Alloc { address: Option<BusAddr>, size: u64 },
    /// A block was freed.
    #[non_exhaustive]
    Free { address: BusAddr, size: u64 },
    /// A caller's memory was mapped. The address is its first page's, or `None` if that failed.
    #[non_exhaustive]
    Map { address: Option<BusAddr>, size: u64 },
    /// A mapping was ended.
    #[non_exhaustive]
    Unmap { address: BusAddr, size: u64 },
    /// A card's last record: its platform has been dropped.
    End,
    /// Something that a later release has recorded, with the file's name for it.
    #[non_exhaustive]
    Unknown { name: &'a str },
}

impl<'a> Event<'a> {
    /// The file's name for this kind of event.
    pub fn name(&self) -> &'a str {
        match *self {
            Self::Start => "start",
            Self::Identity { .. } => "identity",
            Self::Read { space: Space::Config, .. } => "config_read",
            Self::Write { space: Space::Config, .. } => "config_write",
            Self::Read { .. } => "read",
            Self::Write { .. } => "write",
            Self::Doorbell { .. } => "doorbell",
            Self::Command { .. } => "command",
            Self::Reply { .. } => "reply",
            Self::Alloc { .. } => "alloc",
            Self::Free { .. } => "free",
            Self::Map { .. } => "map",
            Self::Unmap { .. } => "unmap",
            Self::End => "end",
            Self::Unknown { name } => name,
        }
    }
}

impl Channel {
    /// The file's name for it.
    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Register => "register",
            Self::Window => "window",
            Self::Queue => "queue",
        }
    }

    /// The name of one of its commands, if it has one.
    pub fn command_name(self, opcode: u16) -> Option<&'static str> {
        Family::ALL.iter().find_map(|&family| {
            with_driver!(family, D => <D as Driver>::Watcher::command_name(self, opcode))?
        })
    }
}

impl<'a> Record<'a> {
    /// Its line in a trace file, without the newline. Writing it needs no heap.
    pub fn json(&self) -> impl Display + use<'a> {
        let record = *self;
        fmt::from_fn(move |f| record.write_json(f))
    }

    /// Every string is a name of ours or a number, and the reader admits only plain names, so
    /// nothing needs escaping. Addresses are strings, because many readers round large numbers.
    fn write_json(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        if self.event == Event::Start {
            write!(f, r#""format":"{FORMAT}","version":{VERSION},"#)?;
        }
        let (ns, card) = (u64::try_from(self.time.as_nanos()).unwrap_or(u64::MAX), self.card);
        write!(f, r#""ns":{ns},"card":{card},"event":"{}""#, self.event.name())?;
        match self.event {
            Event::Start | Event::End | Event::Unknown { .. } => {}
            Event::Identity { family, vendor, device } => {
                family.map_or(Ok(()), |family| write!(f, r#","family":"{family}""#))?;
                write!(f, r#","vendor":{vendor},"device":{device}"#)?;
            }
            Event::Read { space, offset, data } | Event::Write { space, offset, data } => {
                access(f, space, offset, data)?;
            }
            Event::Doorbell { bar, offset, data } => access(f, Space::Bar(bar), offset, data)?,
            Event::Command { channel, opcode, message, mailbox } => {
                exchange(f, channel, opcode, [message, mailbox])?;
            }
            Event::Reply { channel, opcode, status, message, mailbox } => {
                exchange(f, channel, opcode, [message, mailbox])?;
                write!(f, r#","status":{status}"#)?;
            }
            Event::Alloc { address, size } | Event::Map { address, size } => {
                memory(f, address, size)?;
            }
            Event::Free { address, size } | Event::Unmap { address, size } => {
                memory(f, Some(address), size)?;
            }
        }
        f.write_str("}")
    }
}

fn access(f: &mut Formatter<'_>, space: Space, offset: u64, data: &[u8]) -> fmt::Result {
    if let Space::Bar(bar) = space {
        write!(f, r#","bar":{bar}"#)?;
    }
    write!(f, r#","offset":{offset},"data":"{}""#, Hex(data))
}

fn exchange(
    f: &mut Formatter<'_>,
    channel: Channel,
    opcode: u16,
    bytes: [&[u8]; 2],
) -> fmt::Result {
    write!(f, r#","channel":"{}","opcode":{opcode}"#, channel.name())?;
    if let Some(name) = channel.command_name(opcode) {
        write!(f, r#","name":"{name}""#)?;
    }
    let [message, mailbox] = bytes.map(Hex);
    write!(f, r#","message":"{message}","mailbox":"{mailbox}""#)
}

fn memory(f: &mut Formatter<'_>, address: Option<BusAddr>, size: u64) -> fmt::Result {
    address.map_or(Ok(()), |address| write!(f, r#","address":"{:#x}""#, address.0))?;
    write!(f, r#","size":{size}"#)
}
