//! The host memory in which the card keeps its tables.
//!
//! The model keeps its objects itself. It stamps each one's entry here and checks the stamp later,
//! which catches a store that is too small, not marked, shared with something else or freed early.

use core::ops::Range;

use super::layout::{BackingStoreNeeds, BackingTable, ConfigureBackingStore, Paging};
use super::pages::{Description, Pages};
use super::{Chip, Outcome, limits};
use crate::function::{Function, require, violation};
use crate::{CardSpec, Rule};

const UNUSED: u8 = 0xff;
const STAMP: u8 = 0x5a;
const QP_FOR_QP1: u16 = 2;
const QP_FOR_ETHERNET: u16 = limits::TRANSMIT_RINGS;
const SRQ_FOR_ETHERNET: u16 = limits::RECEIVE_RINGS;
const CQ_FOR_ETHERNET: u16 = limits::COMPLETION_RINGS + limits::VECTORS;
const VNIC_ENTRIES: u16 = 2 * limits::VNICS;
const REGION_UNIT: u16 = 16;
/// The entries of each table that a harsh card keeps for itself.
const KEPT_BACK: u32 = 8;
const SCHEDULER_MIN: u32 = 64;
const SCHEDULER_MULTIPLE: u8 = 32;
const FAST_RINGS: u8 = 2;

/// What the card asks of one table.
struct Need {
    noun: &'static str,
    fields: BackingTable,
    entry_size: u16,
    max: u32,
    /// The word of each entry that the driver must mark as unused.
    fill_word: Option<u8>,
}

const fn need(noun: &'static str, fields: BackingTable, entry_size: u16, max: u32) -> Need {
    Need { noun, fields, entry_size, max, fill_word: None }
}

const QP: Need = Need { fill_word: Some(6), ..need("QP", BackingTable::QP, 512, 9216) };
const SRQ: Need = Need { fill_word: Some(1), ..need("SRQ", BackingTable::SRQ, 64, 4096) };
const CQ: Need = Need { fill_word: Some(2), ..need("CQ", BackingTable::CQ, 64, 16384) };
const REGION: Need = Need { fill_word: Some(3), ..need("region", BackingTable::REGION, 64, 65536) };
const VNIC: Need = need("VNIC", BackingTable::VNIC, 64, (VNIC_ENTRIES + limits::RSS_TABLES) as u32);
const STATISTICS: Need =
    need("statistics", BackingTable::STATISTICS, 128, limits::STATISTICS as u32 + 1);
const TIMER: Need = need("timer", BackingTable::TIMER, 32, QP.max);
const SCHEDULER: Need = need("scheduler", BackingTable::SLOW_RING, 16, 4 * QP.max);

pub(super) fn needs(spec: &CardSpec) -> BackingStoreNeeds {
    use BackingStoreNeeds as N;
    let mut needs = N::ZERO
        .with(N::QP_FOR_QP1, QP_FOR_QP1)
        .with(N::QP_FOR_ETHERNET, QP_FOR_ETHERNET)
        .with(N::SRQ_FOR_ETHERNET, SRQ_FOR_ETHERNET)
        .with(N::CQ_FOR_ETHERNET, CQ_FOR_ETHERNET)
        .with(N::VNIC_MAX, VNIC_ENTRIES)
        .with(N::RING_TABLE_MAX, limits::RSS_TABLES)
        .with(N::VNIC_SIZE, VNIC.entry_size)
        .with(N::SCHEDULER_MIN, SCHEDULER_MIN)
        .with(N::SCHEDULER_MULTIPLE, SCHEDULER_MULTIPLE)
        .with(N::FAST_RINGS, FAST_RINGS)
        .with(N::REGION_UNIT, if spec.harsh { 0 } else { REGION_UNIT })
        .with(N::FILL_BYTE, UNUSED);
    for (need, max, size, fill) in [
        (QP, N::QP_MAX, N::QP_SIZE, Some((N::FILL_QP, N::QP_FILL_WORD))),
        (SRQ, N::SRQ_MAX, N::SRQ_SIZE, Some((N::FILL_SRQ, N::SRQ_FILL_WORD))),
        (CQ, N::CQ_MAX, N::CQ_SIZE, Some((N::FILL_CQ, N::CQ_FILL_WORD))),
        (REGION, N::REGION_MAX, N::REGION_SIZE, Some((N::FILL_REGION, N::REGION_FILL_WORD))),
        (STATISTICS, N::STATISTICS_MAX, N::STATISTICS_SIZE, None),
        (TIMER, N::TIMER_MAX, N::TIMER_SIZE, None),
        (SCHEDULER, N::SCHEDULER_MAX, N::SCHEDULER_SIZE, None),
    ] {
        needs = needs.with(max, need.max).with(size, need.entry_size);
        if let Some(((flag, place), word)) = fill.zip(need.fill_word) {
            needs = needs.with(flag, true).with(place, word);
        }
    }
    spec.adjusted(needs)
}

/// The tables whose entries RoCE objects take. Regions and address handles share the last.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Qp,
    Srq,
    Cq,
    Region,
}

/// The numbers that RoCE objects can have, which are the indices of their entries.
#[derive(Clone, Default)]
pub(super) struct Numbers {
    pub(super) qps: Range<u32>,
    pub(super) srqs: Range<u32>,
    pub(super) cqs: Range<u32>,
    pub(super) keys: Range<u32>,
    pub(super) ahs: Range<u32>,
}

#[derive(Default)]
pub(super) struct Store {
    /// By [`Kind`]. A driver for Ethernet alone gives none for regions.
    tables: [Option<Pages>; 4],
    pub(super) numbers: Numbers,
}

/// The offset in its table of the byte that says whether an entry is used.
fn mark_of(need: &Need, entry: u32) -> u64 {
    u64::from(entry) * u64::from(need.entry_size) + 4 * u64::from(need.fill_word.unwrap_or(0))
}

impl Store {
    pub(super) fn is_given(&self) -> bool {
        self.tables[Kind::Qp as usize].is_some()
    }

    pub(super) fn serves_roce(&self) -> bool {
        self.tables[Kind::Region as usize].is_some()
    }

    fn change(
        &mut self,
        function: &mut Function,
        (kind, entry): (Kind, u32),
        expected: &[u8],
        mark: u8,
    ) -> Result<(), Rule> {
        let need = &[QP, SRQ, CQ, REGION][kind as usize];
        // The list is read anew, so that one which has been freed is noticed.
        let mut pages = self.tables[kind as usize].ok_or(Rule::BackingStore)?;
        let (bus, mut found) = (pages.locate(function, mark_of(need, entry))?, [0]);
        function.read(bus, &mut found)?;
        require!(
            function,
            expected.contains(&found[0]),
            BackingStore,
            "{} entry {entry} holds {:#x} where {:#x} belongs",
            need.noun,
            found[0],
            expected[0]
        );
        function.write(bus, &[mark])
    }

    /// An entry may keep its stamp when its object was dropped rather than destroyed.
    pub(super) fn claim(&mut self, function: &mut Function, kind: Kind, entry: u32) -> Outcome {
        Ok(self.change(function, (kind, entry), &[UNUSED, STAMP], STAMP)?)
    }

    /// The object goes even if its entry is spoiled, which has then been reported.
    pub(super) fn release(&mut self, function: &mut Function, kind: Kind, entry: u32) {
        let _ = self.change(function, (kind, entry), &[STAMP], UNUSED);
    }
}

/// Checks the `entries` of a table that the card will use, which must be at least `least`.
fn take(
    function: &mut Function,
    request: &ConfigureBackingStore,
    need: &Need,
    (entries, least): (u32, u32),
) -> Result<Pages, Rule> {
    let Need { noun, fields, entry_size, fill_word, .. } = *need;
    require!(function, request.get(fields.present), BackingStore, "the {noun} table is missing");
    let size = request.get(fields.entry_size);
    require!(
        function,
        size == entry_size && entries >= least,
        BackingStore,
        "the {noun} table has {entries} entries of {size} bytes, not {least} or more of {entry_size}"
    );
    let (address, paging) = (request.get(fields.address), request.get(fields.paging));
    let place =
        Description::coded(address, paging.get(Paging::LEVELS), paging.get(Paging::PAGE_SIZE));
    let pages = Pages::new(function, place, u64::from(entries) * u64::from(size))?;
    for entry in [0, entries - 1] {
        let (bus, mut mark) = ({ pages }.locate(function, mark_of(need, entry))?, [0]);
        function.read(bus, &mut mark)?;
        let marked = fill_word.is_none() || mark == [UNUSED];
        require!(function, marked, BackingStore, "{noun} entry {entry} is not marked as unused");
    }
    Ok(pages)
}

impl Chip {
    pub(super) fn configure_store(&mut self, request: &ConfigureBackingStore) -> Outcome {
        use ConfigureBackingStore as C;
        let (function, state) = (&mut self.function, &mut self.state);
        let fresh = state.setup.was_reset && !state.store.is_given();
        require!(function, fresh, CommandOrder, "a backing store must follow FUNC_RESET");
        let kept = [C::QP_FOR_QP1, C::QP_FOR_ETHERNET, C::SRQ_FOR_ETHERNET, C::CQ_FOR_ETHERNET];
        let (kept, asked) = (
            kept.map(|field| request.get(field)),
            [QP_FOR_QP1, QP_FOR_ETHERNET, SRQ_FOR_ETHERNET, CQ_FOR_ETHERNET],
        );
        require!(function, kept == asked, BackingStore, "{kept:?} entries are kept, not {asked:?}");

        let count = |need: &Need| need.fields.entries.map_or(0, |field| request.get(field));
        // Linux 6.1's `bnxt_alloc_ctx_mem` gives tables of fixed sizes, whatever the card reports.
        // So a surplus is no mistake, and goes unused.
        let used = |need: &Need| count(need).min(need.max);
        let mut numbers = Numbers {
            qps: (QP_FOR_QP1 + QP_FOR_ETHERNET).into()..used(&QP),
            srqs: SRQ_FOR_ETHERNET.into()..used(&SRQ),
            cqs: CQ_FOR_ETHERNET.into()..used(&CQ),
            ..Numbers::default()
        };
        let mut table =
            |need: &Need, entries, least| take(function, request, need, (entries, least));
        let mut tables = [
            Some(table(&QP, numbers.qps.end, numbers.qps.start)?),
            Some(table(&SRQ, numbers.srqs.end, numbers.srqs.start)?),
            Some(table(&CQ, numbers.cqs.end, numbers.cqs.start)?),
            None,
        ];
        let vnics = u32::from(request.get(C::VNICS)) + u32::from(request.get(C::RING_TABLES));
        table(&VNIC, vnics.min(VNIC.max), VNIC.max)?;
        table(&STATISTICS, used(&STATISTICS), STATISTICS.max)?;
        if request.get(REGION.fields.present) {
            let (total, unit) =
                (count(&REGION), u32::from(needs(&self.spec).get(BackingStoreNeeds::REGION_UNIT)));
            let (keys, ahs) = match request.get(C::REGIONS_SPLIT) {
                true => ((total >> 16) * unit, (total & 0xffff) * unit),
                // A card with no unit takes as many address handles as Linux leaves room for
                // (`bnxt_alloc_ctx_mem`).
                false if unit == 0 => {
                    (total.saturating_sub(REGION.max / 2), total.min(REGION.max / 2))
                }
                false => (total / 2, total / 2),
            };
            let (keys, ahs) = match keys + ahs > REGION.max {
                true => (keys.min(REGION.max / 2), ahs.min(REGION.max / 2)),
                false => (keys, ahs),
            };
            (numbers.keys, numbers.ahs) = (0..keys, keys..keys + ahs);
            tables[Kind::Region as usize] = Some(table(&REGION, keys + ahs, 1)?);
            table(&TIMER, used(&TIMER), numbers.qps.end)?;
        }

        // A RoCE queue pair can be on a scheduler ring twice: to send, and to respond.
        let fast = 2 * numbers.qps.end - u32::from(QP_FOR_ETHERNET);
        let slow = (BackingTable::SLOW_RING, fast + u32::from(VNIC_ENTRIES) + SCHEDULER_MIN);
        let rings = BackingTable::FAST_RINGS.map(|fields| (fields, fast.max(SCHEDULER_MIN)));
        for (fields, least) in rings.into_iter().take(FAST_RINGS.into()).chain([slow]) {
            let ring = Need { fields, ..SCHEDULER };
            take(function, request, &ring, (used(&ring), least))?;
            if !count(&ring).is_multiple_of(SCHEDULER_MULTIPLE.into()) {
                let entries = count(&ring);
                return Err(violation!(
                    function,
                    BackingStore,
                    "a scheduler ring of {entries} entries, no multiple of {SCHEDULER_MULTIPLE}"
                )
                .into());
            }
        }
        if self.spec.harsh {
            for range in [&mut numbers.qps, &mut numbers.srqs, &mut numbers.cqs] {
                range.end = range.end.saturating_sub(KEPT_BACK).max(range.start);
            }
        }
        state.store = Store { tables, numbers };
        Ok(())
    }
}
