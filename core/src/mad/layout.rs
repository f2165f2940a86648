//! The layouts of a MAD and of its attributes (IBTA volume 1, chapters 13 and 14).

use crate::{Guid, Lid, codes, layouts};

/// The size of every MAD.
pub const MAD_SIZE: usize = 256;
/// The size of the attribute in a subnet management packet.
pub const DATA_BYTES: usize = 64;
/// The capability that says that [`SmpPortInfo::EXTENDED_SPEED`] is valid.
pub const EXTENDED_SPEEDS: u32 = 1 << 14;

codes! {
    /// Which agent a datagram is for.
    pub struct Class(u8) {
        /// Subnet management, routed by LID.
        SUBNET = 0x01;
        /// The subnet administrator.
        ADMINISTRATION = 0x03;
        /// Performance counters.
        PERFORMANCE = 0x04;
        /// The connection manager.
        CONNECTION = 0x07;
        /// The first of a vendor's own.
        VENDOR_1 = 0x09;
        /// The second.
        VENDOR_2 = 0x0a;
        /// Congestion control.
        CONGESTION = 0x21;
        /// Subnet management, routed port by port.
        DIRECTED = 0x81;
    }

    /// What a datagram asks for.
    pub struct Method(u8) {
        /// Reads an attribute.
        GET = 0x01;
        /// Writes one.
        SET = 0x02;
        /// Needs no answer from the agent itself.
        SEND = 0x03;
        /// Tells the manager something.
        TRAP = 0x05;
        /// Acknowledges that.
        TRAP_REPRESS = 0x07;
        /// Removes a record.
        DELETE = 0x15;
        /// Answers `GET` and `SET`.
        RESPONSE = 0x81;
    }

    /// What a subnet management packet is about.
    pub struct AttributeId(u16) {
        /// [`NodeInfo`].
        NODE = 0x11;
        /// Eight GUIDs of a port.
        GUIDS = 0x14;
        /// [`SmpPortInfo`].
        PORT = 0x15;
        /// 32 partition keys of a port.
        PKEYS = 0x16;
        /// The virtual lane of each service level.
        LANES = 0x17;
        /// A subnet manager, which the firmware knows nothing of.
        MANAGER = 0x20;
    }
}

layouts! {
    /// A management datagram, with the fields of subnet management.
    pub struct Mad[MAD_SIZE, Big] {
        /// Always 1.
        BASE_VERSION: u8 = byte(0);
        /// The agent.
        CLASS: Class = byte(1);
        /// The version of its protocol.
        CLASS_VERSION: u8 = byte(2);
        /// The request.
        METHOD: Method = byte(3);
        /// On a directed route, set on the way back.
        RETURNING: bool = half(4)[15];
        /// Zero for success.
        STATUS: u16 = half(4)[14:0];
        /// On a directed route, the hop that the packet is at.
        HOP: u8 = byte(6);
        /// How many hops it has.
        HOPS: u8 = byte(7);
        /// The attribute.
        ATTRIBUTE: AttributeId = half(16);
        /// Which port or block of it.
        MODIFIER: u32 = word(20);
        /// Where a directed route goes on by LID. Permissive if it ends here.
        FINAL_LID: Lid = half(34);
        /// The attribute's value.
        DATA: [u8; DATA_BYTES] = bytes(64);
        /// The port that each hop came in by.
        RETURN_PATH: [u8; 64] = bytes(192);
    }

    /// InfiniBand's NodeInfo.
    pub struct NodeInfo[DATA_BYTES, Big] {
        /// The system that the card is part of.
        SYSTEM_GUID: Guid = quad(4);
        /// The card.
        GUID: Guid = quad(12);
        /// The hardware's revision.
        REVISION: u32 = word(32);
        /// The vendor's IEEE number.
        VENDOR: u32 = word(36)[23:0];
    }

    /// InfiniBand's PortInfo.
    pub struct SmpPortInfo[DATA_BYTES, Big] {
        /// The upper half of each GID.
        GID_PREFIX: [u8; 8] = bytes(8);
        /// The first LID.
        LID: Lid = half(16);
        /// The subnet manager's.
        SM_LID: Lid = half(18);
        /// The capability mask.
        CAPABILITIES: u32 = word(20);
        /// The link's width.
        WIDTH: u8 = byte(31);
        /// How far the port has come up.
        STATE: u8 = byte(32)[3:0];
        /// How many low bits of a LID choose a path.
        LMC: u8 = byte(34)[2:0];
        /// The link's speed.
        SPEED: u8 = byte(35)[7:4];
        /// The link's MTU.
        MTU: u8 = byte(36)[7:4];
        /// The service level that reaches the subnet manager.
        SM_SL: u8 = byte(36)[3:0];
        /// The largest MTU.
        MAX_MTU: u8 = byte(41)[3:0];
        /// The subnet manager asks that groups be joined again.
        REREGISTER: bool = byte(51)[7];
        /// If not zero, the speed: 1 for FDR, 2 for EDR.
        EXTENDED_SPEED: u8 = byte(62)[7:4];
    }
}
