//! Page lists, by which the card finds rings, regions and its own tables.
//!
//! With no level, the address is that of the memory itself. With one, it is that of a list of
//! [`PageEntry`]s. With two, it is that of a directory of entries that each name such a list.

use crate::{codes, layouts};

codes! {
    /// The size of the pages of a ring or a table, and of its lists.
    pub struct PageSize(u8) {
        /// 4 KiB.
        KIB_4 = 0;
        /// 8 KiB.
        KIB_8 = 1;
        /// 64 KiB.
        KIB_64 = 2;
        /// 2 MiB.
        MIB_2 = 3;
        /// 8 MiB.
        MIB_8 = 4;
        /// 1 GiB.
        GIB_1 = 5;
    }
}

impl PageSize {
    const SHIFTS: [u8; 6] = [12, 13, 16, 21, 23, 30];

    /// The code for pages of `1 << shift` bytes, if there is one.
    pub fn from_shift(shift: u8) -> Option<Self> {
        Self::SHIFTS.iter().position(|&known| known == shift).map(|code| Self(code as u8))
    }

    /// The logarithm of the size, if the code is known.
    pub fn shift(self) -> Option<u8> {
        Self::SHIFTS.get(usize::from(self.0)).copied()
    }
}

layouts! {
    /// An entry of a page list or directory.
    pub struct PageEntry[8, Little] {
        /// Set in every entry in use, except in the lists of Ethernet rings.
        VALID: bool = quad(0x00)[0];
        /// The last page of a RoCE ring.
        LAST: bool = quad(0x00)[1];
        /// The page before it.
        NEXT_TO_LAST: bool = quad(0x00)[2];
        /// The page's bus address, over 4096.
        FRAME: u64 = quad(0x00)[63:12];
    }

    /// How a work queue or a backing store table is paged.
    pub struct Paging[1, Little] {
        /// How many levels of page list there are.
        LEVELS: u8 = byte(0x00)[3:0];
        /// The size of a page.
        PAGE_SIZE: PageSize = byte(0x00)[7:4];
    }

    /// How a completion queue or a shared receive queue is paged.
    pub struct CompactPaging[1, Little] {
        /// How many levels of page list there are.
        LEVELS: u8 = byte(0x00)[1:0];
        /// The size of a page.
        PAGE_SIZE: PageSize = byte(0x00)[4:2];
    }
}
