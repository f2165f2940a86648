//! The commands that steer Ethernet frames. The queues are made by [`CreateQueue`](super::CreateQueue).

use super::CommandHead;
use crate::layouts;

/// The [`FlowEntry::ACTION`] that sends a frame on to a destination.
pub const FORWARD: u16 = 4;
/// The [`FlowEntry::DESTINATION_KIND`] of a TIR.
pub const TO_TIR: u8 = 2;

layouts! {
    /// `CREATE_TIS`.
    pub struct CreateTis[0xc0, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// Its transport domain.
        DOMAIN: u32 = word(0x44)[23:0];
    }

    /// `CREATE_TIR`.
    pub struct CreateTir[0x110, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// It spreads frames over a table of queues.
        IS_INDIRECT: bool = word(0x24)[28];
        /// Otherwise, its one queue.
        RQN: u32 = word(0x3c)[23:0];
        /// That table.
        TABLE: u32 = word(0x40)[23:0];
        /// Its transport domain.
        DOMAIN: u32 = word(0x44)[23:0];
    }

    /// `CREATE_RQT` and `MODIFY_RQT`, up to the first queue.
    pub struct QueueTable[0x114, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// How many queues follow.
        COUNT: u16 = half(0x3a);
        /// The first.
        FIRST: u32 = word(0x110)[23:0];
    }

    /// The commands that create and destroy a flow table, make it the root, or empty a part of it.
    pub struct FlowCommand[0x40, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// Zero for a table of received frames.
        KIND: u8 = byte(0x10);
        /// The table.
        TABLE: u32 = word(0x14)[23:0];
        /// For a new table: it can send frames on only to higher levels.
        LEVEL: u8 = byte(0x19);
        /// For a new table, log2 of its entries.
        LOG_SIZE: u8 = byte(0x1b);
        /// For a new table, 1 if a frame that fits no entry goes on to another.
        MISS_ACTION: u8 = byte(0x18)[3:0];
        /// That other table.
        MISS_TABLE: u32 = word(0x1c)[23:0];
        /// In their place, the group to destroy.
        GROUP: u32 = word(0x18);
        /// The entry to empty.
        INDEX: u32 = word(0x20);
    }

    /// `CREATE_FLOW_GROUP`.
    pub struct FlowGroup[0x400, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// The table.
        TABLE: u32 = word(0x14)[23:0];
        /// The group's first entry.
        FIRST: u32 = word(0x1c);
        /// Its last.
        LAST: u32 = word(0x24);
        /// Its entries look at a frame's outer headers.
        MATCHES_HEADERS: bool = word(0x3c)[0];
        /// The bits of the EtherType that they compare.
        ETHERTYPE: u16 = half(0x46);
    }

    /// `SET_FLOW_TABLE_ENTRY`, with one destination.
    pub struct FlowEntry[0x348, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// The table.
        TABLE: u32 = word(0x14)[23:0];
        /// The entry.
        INDEX: u32 = word(0x20);
        /// The group that it lies in.
        GROUP: u32 = word(0x44);
        /// What becomes of a frame that matches.
        ACTION: u16 = half(0x4e);
        /// How many destinations follow.
        DESTINATIONS: u32 = word(0x50)[23:0];
        /// The EtherType that matches.
        ETHERTYPE: u16 = half(0x86);
        /// What the first destination is.
        DESTINATION_KIND: u8 = byte(0x340);
        /// Its number.
        DESTINATION: u32 = word(0x340)[23:0];
    }

    /// `SET_L2_TABLE_ENTRY` and `DELETE_L2_TABLE_ENTRY`.
    pub struct StationEntry[0x40, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// The entry.
        INDEX: u32 = word(0x14)[23:0];
        /// The station address.
        MAC: [u8; 6] = bytes(0x22);
    }
}
