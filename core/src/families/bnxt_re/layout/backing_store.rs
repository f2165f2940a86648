//! The backing store: host memory in which a P5 or P7 card keeps its own tables.
//!
//! The tables are those of queue pairs, shared receive queues, completion queues, VNICs, statistics
//! contexts, regions with address handles, timers, and the scheduler's rings: one for the slow
//! path, and one for each queue of the port. The first three also serve Ethernet rings.

use super::{Paging, ReplyHeader, RequestHeader};
use crate::layout::Field;
use crate::layouts;

layouts! {
    /// What the backing store's tables must look like.
    ///
    /// Where a table's `FILL` flag is set, the driver first writes `FILL_BYTE` into every entry, at
    /// four times the table's `FILL_WORD`.
    pub struct BackingStoreNeeds[104, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// The most queue pair entries.
        QP_MAX: u32 = word(0x08);
        /// How many of them are kept for QP1.
        QP_FOR_QP1: u16 = half(0x0c);
        /// How many are kept for Ethernet.
        QP_FOR_ETHERNET: u16 = half(0x0e);
        /// The size of one.
        QP_SIZE: u16 = half(0x10);
        /// How many shared receive queue entries are kept for Ethernet.
        SRQ_FOR_ETHERNET: u16 = half(0x12);
        /// The most in all.
        SRQ_MAX: u32 = word(0x14);
        /// The size of one.
        SRQ_SIZE: u16 = half(0x18);
        /// How many completion queue entries are kept for Ethernet.
        CQ_FOR_ETHERNET: u16 = half(0x1a);
        /// The most in all.
        CQ_MAX: u32 = word(0x1c);
        /// The size of one.
        CQ_SIZE: u16 = half(0x20);
        /// The most VNIC entries.
        VNIC_MAX: u16 = half(0x22);
        /// The most entries for spreading frames, which follow those.
        RING_TABLE_MAX: u16 = half(0x24);
        /// The size of either.
        VNIC_SIZE: u16 = half(0x26);
        /// The most statistics entries.
        STATISTICS_MAX: u32 = word(0x28);
        /// The size of one.
        STATISTICS_SIZE: u16 = half(0x2c);
        /// The size of an entry of a scheduler ring.
        SCHEDULER_SIZE: u16 = half(0x2e);
        /// The fewest entries in such a ring.
        SCHEDULER_MIN: u32 = word(0x30);
        /// The most.
        SCHEDULER_MAX: u32 = word(0x34);
        /// The most entries for regions and address handles together.
        REGION_MAX: u32 = word(0x38);
        /// The size of one.
        REGION_SIZE: u16 = half(0x3c);
        /// The size of a timer entry. Each queue pair entry needs one.
        TIMER_SIZE: u16 = half(0x3e);
        /// The most timer entries.
        TIMER_MAX: u32 = word(0x40);
        /// If not zero, regions and address handles are counted apart, in units of this many.
        REGION_UNIT: u16 = half(0x44);
        /// A scheduler ring's entries are a multiple of this. Zero means 1.
        SCHEDULER_MULTIPLE: u8 = byte(0x46);
        /// What marks an entry as unused.
        FILL_BYTE: u8 = byte(0x47);
        /// Whether queue pair entries must be marked.
        FILL_QP: bool = half(0x48)[0];
        /// The same for shared receive queues.
        FILL_SRQ: bool = half(0x48)[1];
        /// The same for completion queues.
        FILL_CQ: bool = half(0x48)[2];
        /// The same for VNICs.
        FILL_VNIC: bool = half(0x48)[3];
        /// The same for statistics.
        FILL_STATISTICS: bool = half(0x48)[4];
        /// The same for regions and address handles.
        FILL_REGION: bool = half(0x48)[5];
        /// Where the mark goes in a queue pair entry.
        QP_FILL_WORD: u8 = byte(0x4a);
        /// The same for shared receive queues.
        SRQ_FILL_WORD: u8 = byte(0x4b);
        /// The same for completion queues.
        CQ_FILL_WORD: u8 = byte(0x4c);
        /// The same for VNICs.
        VNIC_FILL_WORD: u8 = byte(0x4d);
        /// How many scheduler rings there are besides the slow one. Zero means one for each queue
        /// of the port.
        FAST_RINGS: u8 = byte(0x4e);
        /// Where the mark goes in a statistics entry.
        STATISTICS_FILL_WORD: u8 = byte(0x4f);
        /// The same for regions and address handles.
        REGION_FILL_WORD: u8 = byte(0x50);
    }

    /// Hands over the backing store, in a short request. Later firmware takes 80 more bytes.
    ///
    /// [`BackingTable`] names the fields of each table.
    pub struct ConfigureBackingStore[256, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Whether the count of regions has its units in the high half, and those of address
        /// handles in the low.
        REGIONS_SPLIT: bool = word(0x10)[1];
        /// How many queue pair entries are kept for QP1.
        QP_FOR_QP1: u16 = half(0xe4);
        /// How many are kept for Ethernet.
        QP_FOR_ETHERNET: u16 = half(0xe6);
        /// The same for shared receive queues.
        SRQ_FOR_ETHERNET: u16 = half(0xea);
        /// The same for completion queues.
        CQ_FOR_ETHERNET: u16 = half(0xee);
        /// How many VNIC entries there are.
        VNICS: u16 = half(0xf2);
        /// How many entries for spreading frames follow them.
        RING_TABLES: u16 = half(0xf4);
    }
}

/// The fields of [`ConfigureBackingStore`] that describe one table.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BackingTable {
    /// Whether the table is given.
    pub present: Field<ConfigureBackingStore, bool>,
    /// How it is paged.
    pub paging: Field<ConfigureBackingStore, Paging>,
    /// The table, or its page list.
    pub address: Field<ConfigureBackingStore, u64>,
    /// How many entries it has. The VNIC table has two counts of its own instead.
    pub entries: Option<Field<ConfigureBackingStore, u32>>,
    /// The size of an entry. The scheduler's rings share this field.
    pub entry_size: Field<ConfigureBackingStore, u16>,
}

impl BackingTable {
    /// Queue pairs.
    pub const QP: Self = Self::new(0, Some(0xa8), 0xe8);
    /// Shared receive queues.
    pub const SRQ: Self = Self::new(1, Some(0xac), 0xec);
    /// Completion queues.
    pub const CQ: Self = Self::new(2, Some(0xb0), 0xf0);
    /// VNICs.
    pub const VNIC: Self = Self::new(3, None, 0xf6);
    /// Statistics contexts.
    pub const STATISTICS: Self = Self::new(4, Some(0xb4), 0xf8);
    /// The scheduler's ring for the slow path.
    pub const SLOW_RING: Self = Self::new(5, Some(0xb8), 0xfa);
    /// The scheduler's other rings.
    pub const FAST_RINGS: [Self; 8] = {
        let (mut rings, mut ring) = ([Self::SLOW_RING; 8], 0);
        while ring < rings.len() {
            rings[ring] = Self::new(6 + ring, Some(0xbc + 4 * ring), 0xfa);
            ring += 1;
        }
        rings
    };
    /// Regions and address handles.
    pub const REGION: Self = Self::new(14, Some(0xdc), 0xfc);
    /// Timers.
    pub const TIMER: Self = Self::new(15, Some(0xe0), 0xfe);

    const fn new(index: usize, entries: Option<usize>, entry_size: usize) -> Self {
        Self {
            present: Field::new(layouts!(@word 0x14).bits(index as u32, index as u32)),
            paging: Field::new(layouts!(@bytes 0x18 + index)),
            address: Field::new(layouts!(@quad 0x28 + 8 * index)),
            entries: match entries {
                Some(offset) => Some(Field::new(layouts!(@word offset))),
                None => None,
            },
            entry_size: Field::new(layouts!(@half entry_size)),
        }
    }
}
