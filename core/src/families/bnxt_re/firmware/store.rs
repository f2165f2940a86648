//! The backing store: host memory in which the card keeps its own tables.

use super::pages::{PageList, Use};
use super::quarantine::SPARE_KEYS;
use crate::backend::{Allocator, Dma, DmaBuffer, Private};
use crate::families::bnxt_re::layout::{
    BackingStoreNeeds as Needs, BackingTable, ConfigureBackingStore as Configure,
};
use crate::layout::Field;
use crate::{Error, Profile, Result};

/// Seven tables, the scheduler's slow ring, and its others.
const MOST_TABLES: usize = 8 + BackingTable::FAST_RINGS.len();
/// No table can be larger than one directory reaches.
const MOST_BYTES: u64 = 1 << 30;

/// Spare entries in each table. Linux's are far larger than it needs, so firmware may count on some.
const SLACK: u32 = 16;
/// The entries that Linux adds for address handles, where the firmware alone divides the region
/// table (`bnxt_alloc_ctx_mem`).
const UNSPLIT_HANDLES: u32 = 128 << 10;

/// For the first tables, in order: whether each entry needs a mark, and in which word.
const MARKS: [(Field<Needs, bool>, Field<Needs, u8>); 6] = [
    (Needs::FILL_QP, Needs::QP_FILL_WORD),
    (Needs::FILL_SRQ, Needs::SRQ_FILL_WORD),
    (Needs::FILL_CQ, Needs::CQ_FILL_WORD),
    (Needs::FILL_VNIC, Needs::VNIC_FILL_WORD),
    (Needs::FILL_STATISTICS, Needs::STATISTICS_FILL_WORD),
    (Needs::FILL_REGION, Needs::REGION_FILL_WORD),
];

struct Table {
    fields: &'static BackingTable,
    entries: u32,
    entry_bytes: u16,
    /// Where each entry is marked as unused, if it has to be.
    mark: Option<usize>,
}

impl Table {
    fn bytes(&self) -> usize {
        self.entries as usize * usize::from(self.entry_bytes)
    }
}

/// The tables that a profile needs.
pub struct Plan {
    tables: heapless::Vec<Table, MOST_TABLES>,
    /// The request that hands them over, without their addresses.
    request: Configure,
    fill: u8,
    /// How many keys the region table holds.
    pub keys: u32,
}

impl Plan {
    /// `queues` is how many the port has.
    #[inline(never)]
    pub fn new(
        private: Allocator,
        needs: &Needs,
        queues: u8,
        profile: &Profile,
    ) -> Result<Private<Self>> {
        let number = |field: Field<Needs, u16>| u32::from(needs.get(field));
        let (for_ethernet, for_qp1) = (number(Needs::QP_FOR_ETHERNET), number(Needs::QP_FOR_QP1));
        let total = |what, asked, kept: u32, most: u32| {
            Profile::within(what, asked, most.saturating_sub(kept))
                .map(|()| (kept + asked).saturating_add(SLACK).min(most))
        };
        let most_qps = needs.get(Needs::QP_MAX).min(needs.get(Needs::TIMER_MAX));
        let qps = total("qps", profile.qps, for_ethernet + for_qp1, most_qps)?;
        let srqs = total(
            "srqs",
            profile.srqs,
            number(Needs::SRQ_FOR_ETHERNET),
            needs.get(Needs::SRQ_MAX),
        )?;
        let cqs =
            total("cqs", profile.cqs, number(Needs::CQ_FOR_ETHERNET), needs.get(Needs::CQ_MAX))?;
        // Where we divide the table, address handles get as many entries as regions do.
        let unit = number(Needs::REGION_UNIT);
        let most_units = (needs.get(Needs::REGION_MAX) / 2 / unit.max(1)).min(if unit == 0 {
            u32::MAX
        } else {
            u16::MAX.into()
        });
        Profile::within("regions", profile.regions, most_units * unit.max(1))?;
        let keys = (profile.regions + SPARE_KEYS).min(most_units * unit.max(1));
        let units = keys.div_ceil(unit.max(1)).max(1);

        let handles = if unit == 0 { UNSPLIT_HANDLES.min(most_units) } else { units * unit };
        let vnics = number(Needs::VNIC_MAX);
        let least = needs.get(Needs::SCHEDULER_MIN);
        let fast = for_ethernet.saturating_add(qps.saturating_sub(for_ethernet).saturating_mul(2));
        let ring = |entries: u32| {
            let multiple = needs.get(Needs::SCHEDULER_MULTIPLE).max(1).into();
            let entries = entries.checked_next_multiple_of(multiple).unwrap_or(u32::MAX);
            entries.max(least).min(needs.get(Needs::SCHEDULER_MAX))
        };
        let rings =
            Some(needs.get(Needs::FAST_RINGS)).filter(|&rings| rings != 0).unwrap_or(queues);

        let slow = ring(fast.saturating_add(vnics).saturating_add(least));
        let sized = [
            (&BackingTable::QP, qps, Needs::QP_SIZE),
            (&BackingTable::SRQ, srqs, Needs::SRQ_SIZE),
            (&BackingTable::CQ, cqs, Needs::CQ_SIZE),
            (&BackingTable::VNIC, vnics + number(Needs::RING_TABLE_MAX), Needs::VNIC_SIZE),
            (&BackingTable::STATISTICS, needs.get(Needs::STATISTICS_MAX), Needs::STATISTICS_SIZE),
            (&BackingTable::REGION, units * unit.max(1) + handles, Needs::REGION_SIZE),
            (&BackingTable::TIMER, qps, Needs::TIMER_SIZE),
            (&BackingTable::SLOW_RING, slow, Needs::SCHEDULER_SIZE),
        ];
        let fast_rings = BackingTable::FAST_RINGS.iter().take(rings.into());
        let fast_rings = fast_rings.map(|fields| (fields, ring(fast), Needs::SCHEDULER_SIZE));

        let request = Configure::ZERO
            .with(Configure::REGIONS_SPLIT, unit != 0)
            .with(Configure::QP_FOR_QP1, needs.get(Needs::QP_FOR_QP1))
            .with(Configure::QP_FOR_ETHERNET, needs.get(Needs::QP_FOR_ETHERNET))
            .with(Configure::SRQ_FOR_ETHERNET, needs.get(Needs::SRQ_FOR_ETHERNET))
            .with(Configure::CQ_FOR_ETHERNET, needs.get(Needs::CQ_FOR_ETHERNET))
            .with(Configure::VNICS, needs.get(Needs::VNIC_MAX))
            .with(Configure::RING_TABLES, needs.get(Needs::RING_TABLE_MAX));
        let fill = needs.get(Needs::FILL_BYTE);
        let mut plan = private.boxed(Self { tables: heapless::Vec::new(), request, fill, keys })?;
        let Self { tables, request, .. } = &mut *plan;
        for (index, (fields, entries, size)) in sized.into_iter().chain(fast_rings).enumerate() {
            let entry_bytes = needs.get(size);
            let mark = MARKS.get(index).filter(|&&(wanted, _)| needs.get(wanted));
            let mark = mark.map(|&(_, word)| 4 * usize::from(needs.get(word)));
            if u64::from(entries) * u64::from(entry_bytes) > MOST_BYTES
                || mark.is_some_and(|at| at >= entry_bytes.into())
            {
                return Err(Error::bad_card(
                    "an impossible table, with entries of size",
                    entry_bytes.into(),
                ));
            }
            request.set(fields.present, true);
            request.set(fields.entry_size, entry_bytes);
            fields.entries.inspect(|&field| request.set(field, entries));
            _ = tables.push(Table { fields, entries, entry_bytes, mark });
        }
        if let Some(field) = BackingTable::REGION.entries.filter(|_| unit != 0) {
            request.set(field, units << u16::BITS | units);
        }
        Ok(plan)
    }

    /// The size of each allocation of private memory that it and its store make.
    pub fn allocations(&self) -> [usize; 2] {
        [size_of::<Self>(), self.tables.len() * size_of::<Lent>()]
    }

    /// The size of each block of DMA memory that the store takes.
    pub fn blocks(&self) -> impl Iterator<Item = usize> {
        self.tables.iter().flat_map(|table| [table.bytes(), PageList::bytes(table.bytes().max(1))])
    }
}

/// A table and its page list, once they have been allocated.
type Lent = Option<(DmaBuffer, PageList)>;

/// The tables. They must outlive the card's DMA.
pub struct Store {
    /// What hands them over.
    pub request: Configure,
    _tables: Private<[Lent]>,
}

impl Store {
    #[inline(never)]
    pub fn new(private: Allocator, dma: Dma, plan: &Plan) -> Result<Self> {
        let (mut request, mut tables) = (plan.request, private.slice(plan.tables.len(), |_| None)?);
        for (table, lent) in plan.tables.iter().zip(tables.iter_mut()) {
            let buffer = dma.pages(table.bytes())?;
            // SAFETY: the buffer is new, and the plan has checked that a mark is inside its entry.
            let fill = |at: usize| unsafe { buffer.cpu().add(at).write(plan.fill) };
            if let Some(mark) = table.mark {
                (mark..table.bytes()).step_by(table.entry_bytes.into()).for_each(fill);
            }
            let list = PageList::of(dma, &buffer, table.bytes(), Use::Table)?;
            request.set(table.fields.paging, list.paging());
            request.set(table.fields.address, list.address);
            *lent = Some((buffer, list));
        }
        Ok(Self { request, _tables: tables })
    }
}
