//! The packets that software cards exchange: InfiniBand, and RoCE v1 and v2 over Ethernet.
//!
//! The headers are public so that a test can pick apart what it captures.
//!
//! ```
//! use bareverbs::layout::Layout;
//! use bareverbs_model::wire::{Bth, Opcode, Transport};
//!
//! let bth = Bth::read_from(&[0x0a, 0x40, 0xff, 0xff, 0, 0, 0, 0x48, 0x80, 0, 0, 7]).unwrap();
//! assert_eq!((bth.get(Bth::TRANSPORT), bth.get(Bth::OPCODE)), (Transport::RC, Opcode::WRITE_ONLY));
//! assert_eq!((bth.get(Bth::DESTINATION).0, bth.get(Bth::PSN).0), (0x48, 7));
//! ```

mod crc;
mod envelope;
mod frame;
mod headers;
pub(crate) mod offload;
mod opcode;
#[cfg(test)]
mod tests;

#[doc(inline)]
pub use bareverbs::headers::{Deth, Grh, Lrh};
pub(crate) use crc::variant_crc;
pub(crate) use envelope::{
    ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHER_TYPE_VLAN, Envelope, Link, Network, PROTOCOL_UDP,
    internet_checksum,
};
pub(crate) use frame::{Frame, Headers, Packet, Unreadable};
pub use headers::{Aeth, AtomicEth, Bth, Ethernet, Ipv4, Reth, Udp, VlanTag};
pub use opcode::{AckKind, Nak, Opcode, Transport};
pub(crate) use opcode::{Family, Position};

#[doc(no_inline)]
pub use bareverbs::LinkLayer;
use bareverbs::{Lid, Qpn};

/// The LID that any port accepts, so that a subnet can be explored before it has addresses.
pub(crate) const PERMISSIVE_LID: Lid = Lid(0xffff);
/// LIDs from here up to the permissive one name multicast groups.
pub(crate) const FIRST_MULTICAST_LID: Lid = Lid(0xc000);
/// The virtual lane of subnet management packets, which pass before a port is active.
pub(crate) const MANAGEMENT_LANE: u8 = 15;
/// The queue pair of the subnet management interface.
pub(crate) const SMI_QPN: Qpn = Qpn(0);
/// The queue pair of the general services interface.
pub(crate) const GSI_QPN: Qpn = Qpn(1);
/// The destination of a packet for every queue pair in a group.
pub(crate) const MULTICAST_QPN: Qpn = Qpn(0xff_ffff);
/// The Q_Key of the general services interface.
pub(crate) const GSI_QKEY: u32 = 0x8001_0000;
/// Full membership of the default partition.
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

pub(crate) fn is_multicast_lid(lid: Lid) -> bool {
    (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&lid)
}

/// Whether `mac` is a multicast or the broadcast address.
pub(crate) fn is_group_mac(mac: [u8; 6]) -> bool {
    mac[0] & 1 != 0
}
