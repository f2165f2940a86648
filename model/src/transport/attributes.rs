//! What a driver sets on a queue pair, and the states that it moves it through.

use bareverbs::{Gid, Lid, Mtu, Psn, Qpn};

use super::MAX_MESSAGE;
use crate::wire::Transport;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Rc,
    Uc,
    Ud,
    Xrc,
    /// Ethernet frames that are not RoCE.
    Frames,
    /// Queue pair 0 of a port on the wire, whatever its number on the card.
    Smi {
        port: u8,
    },
    /// Queue pair 1 of a port on the wire.
    Gsi {
        port: u8,
    },
}

impl Service {
    pub(super) fn transport(self) -> Transport {
        match self {
            Self::Rc => Transport::RC,
            Self::Uc => Transport::UC,
            Self::Xrc => Transport::XRC,
            Self::Ud | Self::Frames | Self::Smi { .. } | Self::Gsi { .. } => Transport::UD,
        }
    }

    pub(super) fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }

    pub(super) fn is_datagram(self) -> bool {
        self.transport() == Transport::UD
    }

    /// The port of a management queue pair.
    pub(super) fn fixed_port(self) -> Option<u8> {
        match self {
            Self::Smi { port } | Self::Gsi { port } => Some(port),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reset,
    Init,
    Rtr,
    Rts,
    /// Asked to drain, with requests still under way.
    Draining,
    Sqd,
    Sqe,
    Error,
}

impl State {
    /// Whether a driver may ask for this change.
    pub(super) fn leads_to(self, to: Self) -> bool {
        use State::{Draining, Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        matches!(
            (self, to),
            (_, Reset | Error)
                | (Reset | Init, Init)
                | (Init, Rtr)
                | (Rtr | Rts | Draining | Sqd | Sqe, Rts)
                | (Rts | Sqd, Sqd)
        )
    }

    pub(super) fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QpError {
    Exists,
    Missing,
    Transition { from: State, to: State },
    Port,
    PkeyIndex,
    GidIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Attributes {
    pub path: Path,
    /// The path to move to when the first one fails.
    pub alternate: Option<Path>,
    /// For datagrams, the longest message.
    pub mtu: Mtu,
    /// For connections, the longest message in either direction.
    pub max_message: u32,
    pub remote_qpn: Qpn,
    pub send_psn: Psn,
    pub recv_psn: Psn,
    pub qkey: u32,
    pub remote_read: bool,
    pub remote_write: bool,
    pub remote_atomic: bool,
    /// How many reads and atomics may be outstanding as requester.
    pub max_reads_out: u8,
    /// How many the responder has room for.
    pub max_reads_in: u8,
    pub retry_count: u8,
    /// 7 means for ever.
    pub rnr_retry: u8,
    /// The code that tells a requester how long to wait for a receive.
    pub min_rnr_timer: u8,
    /// Receives come from a shared queue, which a failure does not flush.
    pub shared_receives: bool,
    pub notify_drained: bool,
    pub block_multicast_loopback: bool,
    /// Frames are received without their VLAN tags.
    pub strips_vlan: bool,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            path: Path::default(),
            alternate: None,
            mtu: Mtu::B256,
            max_message: MAX_MESSAGE,
            remote_qpn: Qpn(0),
            send_psn: Psn(0),
            recv_psn: Psn(0),
            qkey: 0,
            remote_read: false,
            remote_write: false,
            remote_atomic: false,
            max_reads_out: 0,
            max_reads_in: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            shared_receives: false,
            notify_drained: false,
            block_multicast_loopback: false,
            strips_vlan: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Path {
    pub port: u8,
    pub pkey_index: u16,
    /// A power of two of 4.096 µs, or 0 to wait for ever.
    pub ack_timeout: u8,
    pub address: Address,
}

impl Path {
    /// When a packet sent at `now` counts as lost.
    pub(super) fn ack_deadline(&self, now: u64) -> Option<u64> {
        let code = self.ack_timeout & 0x1f;
        (code != 0).then(|| now.saturating_add(4096 << code))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address {
    pub dlid: Lid,
    pub path_bits: u8,
    /// The service level, which on Ethernet is the VLAN priority.
    pub sl: u8,
    pub global: Option<Global>,
    pub mac: [u8; 6],
    pub vlan: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Global {
    pub dgid: Gid,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// The nanoseconds that a receiver-not-ready timer's code stands for.
///
/// From 10 µs the steps are 2, 3, 4, 6, 8, 12 times that and so on, and 0 is the longest.
pub(super) fn rnr_delay(code: u8) -> u64 {
    let tens_of_microseconds = match code & 0x1f {
        0 => 1 << 16,
        1 => 1,
        code => u64::from(2 + code % 2) << (code / 2 - 1),
    };
    10_000 * tens_of_microseconds
}
