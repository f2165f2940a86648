//! The commands and firmware registers that are about a port.

use super::CommandHead;
use crate::{Gid, Guid, Lid, codes, layouts};

/// The modifier of `ACCESS_REG` that reads. Zero writes. The register's layout follows the head.
pub const READ_REGISTER: u16 = 1;
/// The modifier of `MAD_IFC` for the driver's own queries, which need no M_Key or B_Key.
pub const IGNORE_KEYS: u16 = 3;
/// The first byte of the register `HOST_ENDIANNESS`, on such a CPU.
pub const BIG_ENDIAN_HOST: u8 = 0x80;

codes! {
    /// A firmware register: the number of `ACCESS_REG`.
    pub struct Register(u16) {
        /// [`PortMtu`].
        PMTU = 0x5003;
        /// [`PortSpeed`].
        PTYS = 0x5004;
        /// [`PortStatus`].
        PAOS = 0x5006;
        /// Flow control.
        PFCC = 0x5007;
        /// A port's counters.
        PPCNT = 0x5008;
        /// Its virtual lanes.
        PVLC = 0x500f;
        /// The 64 bytes that name the node.
        NODE_DESCRIPTION = 0x6001;
        /// The CPU's byte order, for atomics.
        HOST_ENDIANNESS = 0x7004;
    }

    /// Whether a port is switched on, or has a link.
    pub struct LinkStatus(u8) {
        /// It is, or has.
        UP = 1;
        /// It is not, or has none.
        DOWN = 2;
    }
}

layouts! {
    /// The register that switches a port on and off.
    pub struct PortStatus[0x10, Big] {
        /// The port, from 1.
        PORT: u8 = byte(0x01);
        /// Whether it is switched on.
        WANTED: LinkStatus = word(0x00)[11:8];
        /// Whether it has a link.
        LINK: LinkStatus = word(0x00)[3:0];
        /// A write switches it.
        SET_WANTED: bool = word(0x04)[31];
    }

    /// The register with a port's MTU, in bytes. On Ethernet that is of a whole frame, with a tag
    /// and its checksum.
    pub struct PortMtu[0x10, Big] {
        /// The port, from 1.
        PORT: u8 = byte(0x01);
        /// The most that it can have.
        MAX: u16 = half(0x04);
        /// What has been asked for.
        WANTED: u16 = half(0x08);
        /// What it has.
        ACTIVE: u16 = half(0x0c);
    }

    /// The register with a link's speed. Each mask has a bit for each mode.
    pub struct PortSpeed[0x40, Big] {
        /// The port, from 1.
        PORT: u8 = byte(0x01);
        /// It is asked about Ethernet.
        ETHERNET: bool = word(0x00)[2];
        /// It is asked about InfiniBand.
        INFINIBAND: bool = word(0x00)[0];
        /// The Ethernet modes that it has, on cards that number them the newer way.
        NEWER_MODES: u32 = word(0x08);
        /// The same, the older way.
        MODES: u32 = word(0x0c);
        /// Those of them that it may use.
        WANTED_MODES: u32 = word(0x18);
        /// The Ethernet mode that it is in, the newer way.
        NEWER_MODE: u32 = word(0x20);
        /// The same, the older way.
        MODE: u32 = word(0x24);
        /// On InfiniBand, a bit for 1, 2, 4, 8 or 12 lanes.
        WIDTH: u16 = half(0x28);
        /// On InfiniBand, a bit for each lane speed from SDR on.
        SPEED: u16 = half(0x2a);
    }

    /// `MAD_IFC`, whose number is the port, and its reply.
    pub struct MadCommand[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// The request, or the answer.
        MAD: [u8; 256] = bytes(0x10);
    }

    /// What `QUERY_HCA_VPORT_CONTEXT` returns, and `MODIFY_HCA_VPORT_CONTEXT`.
    pub struct InfinibandPort[0x210, Big] {
        /// The function takes part in subnet management.
        HAS_QP0: bool = word(0x30)[30];
        /// It shares its LID, so every packet needs a global route header.
        NEEDS_GRH: bool = word(0x30)[28];
        /// InfiniBand's code for the link's state.
        PHYSICAL_STATE: u8 = word(0x30)[15:12];
        /// InfiniBand's code for how far the port has come up.
        LINK_STATE: u8 = word(0x30)[7:4];
        /// The same, for this function's share of it.
        STATE: u8 = word(0x30)[3:0];
        /// The system that the card is part of.
        SYSTEM_GUID: Guid = quad(0x38);
        /// The port.
        PORT_GUID: Guid = quad(0x40);
        /// The card.
        NODE_GUID: Guid = quad(0x48);
        /// InfiniBand's capability mask.
        CAPABILITIES: u32 = word(0x50);
        /// Which of those bits may be changed, or are to be.
        CHANGED_CAPABILITIES: u32 = word(0x54);
        /// The first LID.
        LID: Lid = half(0x70);
        /// How many low bits of a LID choose a path.
        LMC: u8 = word(0x70)[7:5];
        /// InfiniBand's code for a packet's longest time in the subnet.
        SUBNET_TIMEOUT: u8 = word(0x70)[4:0];
        /// The subnet manager's LID.
        SM_LID: Lid = half(0x74);
        /// The service level that reaches it.
        SM_SL: u8 = word(0x74)[15:12];
        /// How many wrong Q_Keys have come.
        QKEY_VIOLATIONS: u16 = half(0x78);
        /// How many wrong P_Keys have come.
        PKEY_VIOLATIONS: u16 = half(0x7a);
    }

    /// What `QUERY_HCA_VPORT_GID` returns for the index in its argument.
    pub struct GidReply[0x20, Big] {
        /// How many GIDs follow.
        COUNT: u16 = half(0x0c);
        /// The first.
        GID: Gid = bytes(0x10);
    }

    /// What `QUERY_HCA_VPORT_PKEY` returns for the index in its argument.
    pub struct PkeyReply[0x14, Big] {
        /// The key.
        PKEY: u16 = half(0x12);
    }

    /// An Ethernet port's addresses and settings.
    pub struct EthernetPort[0x100, Big] {
        /// It carries RoCE.
        ROCE: bool = word(0x00)[0];
        /// The most bytes in a frame.
        MTU: u16 = half(0x26);
        /// The system that the card is part of.
        SYSTEM_GUID: Guid = quad(0x28);
        /// The port.
        PORT_GUID: Guid = quad(0x30);
        /// The card.
        NODE_GUID: Guid = quad(0x38);
        /// Its own station address.
        MAC: [u8; 6] = bytes(0xf6);
    }

    /// What `QUERY_NIC_VPORT_CONTEXT` returns.
    pub struct EthernetPortReply[0x110, Big] {
        /// The port.
        PORT: EthernetPort = bytes(0x10);
    }

    /// `MODIFY_NIC_VPORT_CONTEXT`.
    pub struct ModifyEthernetPort[0x200, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// The MTU is given.
        SET_MTU: bool = word(0x0c)[6];
        /// Whether it carries RoCE is given.
        SET_ROCE: bool = word(0x0c)[1];
        /// The settings.
        PORT: EthernetPort = bytes(0x100);
    }

    /// `SET_ROCE_ADDRESS`. A GID of zero empties the entry.
    pub struct SetRoceAddress[0x30, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// The entry.
        INDEX: u16 = half(0x08);
        /// The port, on a card that can join several.
        PORT: u8 = word(0x08)[3:0];
        /// The address.
        GID: Gid = bytes(0x10);
        /// Its frames have a tag.
        HAS_VLAN: bool = word(0x20)[28];
        /// That VLAN.
        VLAN: u16 = word(0x20)[27:16];
        /// The station address that they come from.
        MAC: [u8; 6] = bytes(0x22);
        /// On RoCE v2, its packets are not IPv4.
        IS_IPV6: bool = word(0x28)[8];
        /// 0 for RoCE v1, and 2 for v2.
        VERSION: u8 = byte(0x2b);
    }
}
