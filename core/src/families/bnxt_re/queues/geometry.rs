//! The sizes of rings. The kernel is not told them: it works them out too, and pins that much.

use crate::backend::Service;
use crate::families::bnxt_re::layout::{
    Chip, FIXED_MAX_SGES, FIXED_WQE_SLOTS, HEADER_SLOTS, LongPsnEntry, PsnEntry, RESERVED_SENDS,
    SLOT_SIZE, VARIABLE_MAX_SGES, VARIABLE_RING_MULTIPLE,
};
use crate::{Limits, QpSizes, Quantity, Result};

/// A completion counts sends in 16 bits, of which one value means none.
const MAX_FIXED_ENTRIES: u32 = u16::MAX as u32;
const MAX_VARIABLE_SLOTS: u32 = 1 << 16;
/// What a send ring has beyond its depth.
const SPARE_SENDS: u32 = RESERVED_SENDS as u32 + 1;
/// A doorbell's index has 24 bits.
const MAX_CQ_CAPACITY: u32 = (1 << 24) - 2;
/// With the entry that stays empty, these fill a page of 4 KiB.
const LEAST_CQ_DEPTH: u32 = 127;

/// What follows a reliable send queue's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SearchFormat {
    /// A short entry for each request, as on P4.
    Psn,
    /// A long one, as on P5 and P7.
    LongPsn,
    /// A table with a cursor of its own.
    Msn,
}

/// How a card, or the kernel that drives it, wants its rings.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// The chip, from which its generation follows.
    pub chip: Chip,
    /// Whether it searches a table, and not an entry for each request.
    pub has_msn_table: bool,
    /// Whether requests take only the slots that they fill.
    pub is_variable: bool,
    /// Whether rings are not rounded up to a power of two.
    pub has_exact_depths: bool,
    /// The most that it offers of each thing.
    pub limits: Limits,
}

/// A receive ring, whose entries are all of one size.
#[derive(Clone, Copy, Debug)]
pub struct RingGeometry {
    /// How many entries it has. One stays free.
    pub entries: u32,
    /// The size of one.
    pub slots: u32,
}

impl RingGeometry {
    /// The size of the ring.
    pub fn bytes(&self) -> usize {
        self.entries as usize * self.slots as usize * SLOT_SIZE
    }

    /// How many scatter entries a receive has room for.
    pub fn sges(&self) -> u32 {
        self.slots - HEADER_SLOTS as u32
    }
}

/// A send ring, and the search area after it.
#[derive(Clone, Copy, Debug)]
pub struct SendGeometry {
    /// Its size as doorbells and completions count it: in requests, or in slots if they vary.
    pub entries: u32,
    /// The size of its longest request.
    pub most_slots: u32,
    /// Whether requests take only the slots that they fill.
    pub is_variable: bool,
    /// What the search area holds.
    pub search: SearchFormat,
    /// The size of that area. Only a reliable queue pair has one.
    pub search_bytes: usize,
}

impl SendGeometry {
    /// The size of the ring alone.
    pub fn ring_bytes(&self) -> usize {
        self.entries as usize * SLOT_SIZE * if self.is_variable { 1 } else { FIXED_WQE_SLOTS }
    }

    /// The size of the ring and the search area.
    pub fn bytes(&self) -> usize {
        self.ring_bytes() + self.search_bytes
    }

    /// The size of the table, if there is one. No request has less than two slots.
    pub(in crate::families::bnxt_re) fn table_entries(&self) -> u32 {
        self.entries.next_power_of_two() / if self.is_variable { 2 } else { 1 }
    }
}

impl Dialect {
    /// Whether the chip is older than P5.
    pub fn is_p4(&self) -> bool {
        self.chip.name().is_none()
    }

    /// The limits, less what a ring cannot count.
    pub fn usable_limits(&self) -> Limits {
        let (sges, entries) = match self.is_variable {
            true => {
                (VARIABLE_MAX_SGES, MAX_VARIABLE_SLOTS / (HEADER_SLOTS + VARIABLE_MAX_SGES) as u32)
            }
            false if self.has_exact_depths => (FIXED_MAX_SGES, MAX_FIXED_ENTRIES),
            false if self.limits.queue_depth <= MAX_FIXED_ENTRIES - SPARE_SENDS => {
                (FIXED_MAX_SGES, MAX_FIXED_ENTRIES)
            }
            false => (FIXED_MAX_SGES, 1 << MAX_FIXED_ENTRIES.ilog2()),
        };
        let limits = self.limits;
        Limits {
            queue_depth: limits.queue_depth.min(entries - SPARE_SENDS),
            send_sges: limits.send_sges.min(sges as u32),
            recv_sges: limits.recv_sges.min(sges as u32),
            srq_sges: limits.srq_sges.min(FIXED_MAX_SGES as u32),
            cq_capacity: limits.cq_capacity.min(MAX_CQ_CAPACITY) / 2,
            // Linux refuses the very depth that it reports.
            srq_depth: limits.srq_depth.min(u16::MAX.into()).saturating_sub(1),
            ..limits
        }
    }

    /// The entries of a ring that has `spare` more than `depth`, which is at most `limit`.
    fn entries(&self, depth: u32, spare: u32, limit: u32) -> u32 {
        let entries = depth + spare;
        let rounded = if self.has_exact_depths { entries } else { entries.next_power_of_two() };
        rounded.min(limit.saturating_add(spare))
    }

    /// The depth to ask for, and the entries that it gives, for a completion queue of `capacity`.
    /// The ring is twice that, and a page at least: it needs a doorbell only now and then, and has
    /// room for the last entries of as many queue pairs as the verbs let use it.
    pub fn cq_entries(&self, capacity: u32) -> (u32, u32) {
        let depth = (2 * capacity).max(LEAST_CQ_DEPTH).min(self.limits.cq_capacity);
        (depth, self.entries(depth, 1, self.limits.cq_capacity))
    }

    /// The send ring for sizes that are within the [usable limits](Self::usable_limits).
    pub fn send_ring(&self, service: Service, sizes: &QpSizes) -> Result<SendGeometry> {
        let most_data = self.usable_limits().send_sges;
        Quantity::InlineBytes.at_most(sizes.inline_bytes, most_data * SLOT_SIZE as u32)?;
        let (entries, most_slots) = if self.is_variable {
            let data = sizes.send_sges.max(sizes.inline_bytes.div_ceil(SLOT_SIZE as u32));
            let most_slots = HEADER_SLOTS as u32 + data;
            let slots = (sizes.send_depth + SPARE_SENDS) * most_slots;
            (slots.next_multiple_of(VARIABLE_RING_MULTIPLE as u32), most_slots)
        } else {
            (
                self.entries(sizes.send_depth, SPARE_SENDS, self.limits.queue_depth),
                FIXED_WQE_SLOTS as u32,
            )
        };
        let (plain, entry_bytes) = match self.is_p4() {
            true => (SearchFormat::Psn, PsnEntry::SIZE),
            false => (SearchFormat::LongPsn, LongPsnEntry::SIZE),
        };
        // Linux pins room for entries of the chip's own size, even for a table of shorter ones.
        let (search, searched) = match self.has_msn_table {
            true => (SearchFormat::Msn, entries.next_power_of_two()),
            false => (plain, entries),
        };
        let search_bytes =
            if service == Service::Reliable { searched as usize * entry_bytes } else { 0 };
        Ok(SendGeometry {
            entries,
            most_slots,
            is_variable: self.is_variable,
            search,
            search_bytes,
        })
    }

    /// A queue pair's own receive ring. It has one even if it takes no receives.
    pub fn recv_ring(&self, sizes: &QpSizes) -> RingGeometry {
        let sges = if self.is_variable { sizes.recv_sges.max(1) } else { FIXED_MAX_SGES as u32 };
        let entries = self.entries(sizes.recv_depth, 1, self.limits.queue_depth);
        RingGeometry { entries, slots: HEADER_SLOTS as u32 + sges }
    }

    /// The ring of a shared receive queue, whose WQEs have 128 bytes however many scatter entries
    /// the firmware reports (rdma-core, `bnxt_re_get_srqe_sz`).
    pub fn shared_ring(&self, depth: u32) -> RingGeometry {
        let entries = self.entries(depth, 1, self.limits.srq_depth);
        RingGeometry { entries, slots: FIXED_WQE_SLOTS as u32 }
    }

    /// The memory behind such a ring. Linux pins as much as if each WQE had all the scatter entries
    /// that it reports (`bnxt_re_init_user_srq`), and 6.12 does not clamp that figure.
    pub fn shared_bytes(&self, ring: RingGeometry) -> usize {
        let pinned = self.limits.srq_sges.saturating_add(HEADER_SLOTS as u32);
        RingGeometry { slots: ring.slots.max(pinned), ..ring }.bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dialect(chip: Chip, has_exact_depths: bool, is_variable: bool) -> Dialect {
        let limits =
            Limits { queue_depth: 4351, send_sges: 13, recv_sges: 13, ..Limits::default() };
        Dialect { chip, has_msn_table: is_variable, is_variable, has_exact_depths, limits }
    }

    fn ring(dialect: &Dialect, send_depth: u32, send_sges: u32) -> (u32, usize) {
        let sizes = QpSizes { send_depth, recv_depth: 0, send_sges, recv_sges: 0, inline_bytes: 0 };
        let ring = dialect.send_ring(Service::Reliable, &sizes).unwrap();
        (ring.entries, ring.bytes())
    }

    #[test]
    fn a_send_ring_is_as_large_as_the_kernel_takes_it_to_be() {
        let old = dialect(Chip(0x16d7), false, false);
        assert_eq!(ring(&old, 127, 1), (256, 256 * (128 + 8)));
        assert_eq!(ring(&old, 128, 1), (512, 512 * (128 + 8)));
        assert_eq!(ring(&old, 4000, 1), (4480, 4480 * (128 + 8)));
        assert_eq!(ring(&dialect(Chip::BCM57508, true, false), 16, 1), (145, 145 * (128 + 16)));
        assert_eq!(ring(&dialect(Chip::BCM57608, true, true), 100, 1), (768, (768 + 1024) * 16));
    }

    #[test]
    fn the_deepest_ring_of_variable_requests_is_one_that_the_kernel_accepts() {
        let newest = dialect(Chip::BCM57608, true, true);
        assert_eq!(ring(&newest, newest.usable_limits().queue_depth, 13).0, MAX_VARIABLE_SLOTS);
    }

    #[test]
    fn an_srq_has_wqes_of_128_bytes_whatever_the_card_reports() {
        for (reported, usable, pinned) in [(2, 2, 128), (6, 6, 128), (13, 6, 240), (30, 6, 512)] {
            let mut card = dialect(Chip::BCM57508, true, false);
            (card.limits.srq_depth, card.limits.srq_sges) = (1000, reported);
            assert_eq!(card.shared_ring(99).bytes(), 100 * 128, "{reported}");
            assert_eq!(card.shared_bytes(card.shared_ring(99)), 100 * pinned);
            assert_eq!(card.usable_limits().srq_sges, usable);
        }
    }
}
