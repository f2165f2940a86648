//! Work requests and their results, free of any card's layout.

use alloc::vec::Vec;

use bareverbs::{Lid, Qpn, Srqn, Status};

use super::Address;
use crate::wire::Network;

/// A range of registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sge {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Operation {
    #[default]
    Send,
    SendWithImmediate(u32),
    SendWithInvalidate(u32),
    Write {
        remote: Remote,
        immediate: Option<u32>,
    },
    Read(Remote),
    CompareSwap {
        remote: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        remote: Remote,
        add: u64,
    },
    LocalInvalidate(u32),
    /// Something that the front end does itself, in its turn, such as binding a window.
    Local,
    /// The message is an Ethernet frame that is not RoCE.
    Frame {
        ip_checksum: bool,
        transport_checksum: bool,
        /// To cut up a TCP segment: the size of its headers, and the most payload in each frame.
        segmentation: Option<(u16, u16)>,
        vlan: Option<u16>,
        loopback: bool,
    },
    /// The message is a whole packet, with or without room for its CRC.
    Raw {
        loopback: bool,
    },
}

impl Operation {
    pub(super) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap { .. } | Self::FetchAdd { .. })
    }

    /// Whether only a response with data completes it.
    pub(crate) fn fetches(self) -> bool {
        self.is_atomic() || matches!(self, Self::Read(_))
    }

    pub(super) fn is_local(self) -> bool {
        matches!(self, Self::LocalInvalidate(_) | Self::Local)
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Datagram {
    pub address: Address,
    pub qpn: Qpn,
    /// With the top bit set, the queue pair's own key is sent instead.
    pub qkey: u32,
}

/// A send request. Its message is `inline` followed by `sges`.
#[derive(Clone, Debug, Default)]
pub(crate) struct SendWqe {
    /// For the front end to know the request by.
    pub tag: u64,
    pub operation: Operation,
    pub signaled: bool,
    pub solicited: bool,
    pub fence: bool,
    pub inline: Vec<u8>,
    pub sges: Vec<Sge>,
    pub datagram: Datagram,
    pub srqn: Srqn,
    /// The request fails with this status when its turn comes.
    pub fault: Option<Status>,
}

impl SendWqe {
    pub(crate) fn length(&self) -> u64 {
        self.inline.len() as u64 + capacity(&self.sges)
    }

    /// Empties the request and keeps its vectors.
    pub(super) fn clear(&mut self) {
        self.inline.clear();
        self.sges.clear();
        *self = Self {
            inline: core::mem::take(&mut self.inline),
            sges: core::mem::take(&mut self.sges),
            ..Self::default()
        };
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RecvWqe {
    /// For the front end to know the request by.
    pub tag: u64,
    pub sges: Vec<Sge>,
    /// The request fails with this status when a message takes it.
    pub fault: Option<Status>,
}

impl RecvWqe {
    pub(super) fn clear(&mut self) {
        self.sges.clear();
        (self.tag, self.fault) = (0, None);
    }
}

pub(super) fn capacity(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceivedKind {
    Send,
    SendWithImmediate(u32),
    SendWithInvalidate(u32),
    WriteWithImmediate(u32),
}

/// What a successful receive took in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Received {
    pub kind: ReceivedKind,
    /// For a datagram, with the 40 bytes that are kept for a GRH.
    pub length: u32,
    pub solicited: bool,
    pub source_qpn: Qpn,
    pub slid: Lid,
    pub sl: u8,
    /// Which of the port's LIDs the message was sent to.
    pub path_bits: u8,
    pub pkey: u16,
    pub pkey_index: u16,
    pub grh: bool,
    pub network: Network,
    pub source_mac: [u8; 6],
    /// The whole tag, with its priority.
    pub vlan: Option<u16>,
}
