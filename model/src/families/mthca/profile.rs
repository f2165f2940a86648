//! The tables that `INIT_HCA` places in context memory.

use alloc::vec;
use core::ops::Range;

use bareverbs::mthca::layout::{QueryDevice as D, *};

use super::Profile;
use super::limits::*;
use crate::families::hcr::Chip;
use crate::families::hcr::icm::Table;
use crate::families::hcr::multicast::Multicast;
use crate::families::hcr::profile::{COUNT_BITS, check_init_hca};
use crate::function::require;
use crate::{CardSpec, Rule};

/// Linux counts a segment's size from 64 bytes, and goes below zero for the two smaller sizes.
const LOG_SEGMENT_BIAS: u8 = 6;
const LOG_MAX_UAR_CONTEXT: u8 = 12;

#[derive(Default)]
pub(super) struct Settings {
    /// On Arbel, the doorbell pages' contexts.
    pub(super) records: Option<Table>,
    /// What a page list is aligned to.
    pub(super) segment: u64,
    /// Where the entries that remember reads and atomics start. The card is not told their end.
    pub(super) rdb_base: u64,
    pub(super) scratch: Table,
}

fn check_parameters(
    chip: &mut Chip,
    init: &InitHca,
    variant: Variant,
    caps: &D,
) -> Result<(), Rule> {
    use InitHca as I;
    let up_to = |field| {
        0..=Some(caps.get(field))
            .filter(|&log| log != 0)
            .map_or(LOG_MAX_OBJECTS, |log: u8| log.min(24))
    };
    let (log_groups, hashes) = (init.get(I::LOG_MULTICAST_TABLE), init.get(I::MULTICAST_HASH_SIZE));
    require!(chip, hashes.is_power_of_two(), BadParameter, "INIT_HCA has {hashes} hashes");
    require!(chip, !init.get(I::SINAI_KEYS), BadParameter, "this card is no Sinai");
    require!(chip, init.get(I::IPOIB_CHECKSUMS) == 0, BadParameter, "this card has no checksums");
    let log_uar_area = init.get(I::LOG_UAR_PAGE).saturating_add(init.get(I::LOG_UARS));
    let own = match variant {
        Variant::Tavor => (
            "log of a segment",
            init.get(I::LOG_MTT_SEGMENT).wrapping_add(LOG_SEGMENT_BIAS),
            4..=12,
        ),
        Variant::Arbel => {
            ("log of a page's context", init.get(I::LOG_UAR_CONTEXT), 0..=LOG_MAX_UAR_CONTEXT)
        }
    };
    let limits = [
        ("log of QPs", init.get(I::LOG_QPS), up_to(D::LOG_MAX_QPS)),
        ("log of SRQs", init.get(I::LOG_SRQS), up_to(D::LOG_MAX_SRQS)),
        ("log of CQs", init.get(I::LOG_CQS), up_to(D::LOG_MAX_CQS)),
        ("log of MPTs", init.get(I::LOG_MPTS), up_to(D::LOG_MAX_MPTS)),
        ("log of EQs", init.get(I::LOG_EQS), 0..=LOG_MAX_EQS),
        ("log of groups", log_groups, 0..=LOG_MAX_GROUPS),
        ("log of hashes", hashes.ilog2() as u8, 0..=log_groups),
        ("log of a group's size", init.get(I::LOG_MULTICAST_ENTRY), 6..=12),
        ("log of the doorbell pages' area", log_uar_area, 0..=LOG_UAR_AREA - ICM_PAGE_SHIFT as u8),
        own,
    ];
    check_init_hca(chip, limits, init.get(I::BIG_ENDIAN_HOST))
}

impl Profile {
    pub(super) fn from_mailbox(
        chip: &mut Chip,
        init: &InitHca,
        spec: &CardSpec,
    ) -> Result<Self, Rule> {
        use InitHca as I;
        let (variant, caps) = (super::variant(spec), device(spec));
        check_parameters(chip, init, variant, &caps)?;
        let (size, kept) =
            (|field| caps.get::<u16>(field).max(1), |field| 1u32 << caps.get::<u8>(field));
        let table = |name, base, entry: u16, log: u8, reserved| Table {
            name,
            base: init.get(base) & !COUNT_BITS,
            entry: entry.into(),
            count: 1 << log,
            reserved,
        };
        let uar_shift = ICM_PAGE_SHIFT + u32::from(init.get(I::LOG_UAR_PAGE));
        let (log_uars, segment) = match variant {
            Variant::Tavor => (
                LOG_UAR_AREA - uar_shift as u8,
                1 << init.get(I::LOG_MTT_SEGMENT).wrapping_add(LOG_SEGMENT_BIAS),
            ),
            Variant::Arbel => (init.get(I::LOG_UARS), MttEntry::SIZE as u16),
        };
        let records = (variant == Variant::Arbel).then(|| Table {
            entry: (ICM_PAGE_SIZE as u64) << init.get(I::LOG_UAR_CONTEXT),
            ..table("doorbell record", I::UAR_CONTEXT_BASE, 0, log_uars, 0)
        });
        let scratch = table("scratch", I::UAR_SCRATCH_BASE, SCRATCH_ENTRY, log_uars, 0);
        let (log_qps, log_groups) = (init.get(I::LOG_QPS), init.get(I::LOG_MULTICAST_TABLE));
        let group_size = 1 << init.get(I::LOG_MULTICAST_ENTRY);
        let profile = Self {
            qps: vec![
                table("QPC", I::QPC_BASE, size(D::QPC_ENTRY), log_qps, kept(D::LOG_RESERVED_QPS)),
                table(
                    "EQPC",
                    I::EQPC_BASE,
                    size(D::EQPC_ENTRY),
                    log_qps,
                    kept(D::LOG_RESERVED_QPS),
                ),
            ],
            srqs: vec![table(
                "SRQC",
                I::SRQC_BASE,
                size(D::SRQC_ENTRY),
                init.get(I::LOG_SRQS),
                kept(D::LOG_RESERVED_SRQS),
            )],
            cqs: vec![table(
                "CQC",
                I::CQC_BASE,
                size(D::CQC_ENTRY),
                init.get(I::LOG_CQS),
                kept(D::LOG_RESERVED_CQS),
            )],
            eqs: vec![table(
                "EQC",
                I::EQC_BASE,
                size(D::EQC_ENTRY),
                init.get(I::LOG_EQS),
                kept(D::LOG_RESERVED_EQS),
            )],
            keys: table(
                "MPT",
                I::MPT_BASE,
                Mpt::SIZE as u16,
                init.get(I::LOG_MPTS),
                kept(D::LOG_RESERVED_MPTS),
            ),
            mtts: table(
                "MTT",
                I::MTT_BASE,
                segment,
                caps.get(D::LOG_RESERVED_MTTS),
                kept(D::LOG_RESERVED_MTTS),
            ),
            multicast: Multicast {
                table: table(
                    "multicast",
                    I::MULTICAST_BASE,
                    group_size,
                    log_groups,
                    1 << log_groups,
                ),
                log_hash: init.get(I::MULTICAST_HASH_SIZE).ilog2() as u8,
            },
            key_rotation: variant.key_rotation(),
            uar_shift,
            uars: caps.get(D::RESERVED_UARS).into()..1 << log_uars,
            check_av_port: init.get(I::CHECK_AV_PORT),
            own: Settings {
                records,
                segment: segment.into(),
                rdb_base: init.get(I::RDB_BASE),
                scratch,
            },
        };
        profile.install(chip, &[&[scratch], records.as_slice()].concat())?;
        chip.icm.replaceable = records.map(|table| table.range()).unwrap_or_default();
        Ok(profile)
    }

    pub(super) fn variant(&self) -> Variant {
        if self.own.records.is_some() { Variant::Arbel } else { Variant::Tavor }
    }

    /// Checks entries of a table whose end the card does not know: they lie after its start, are
    /// mapped, and are no other table's.
    pub(super) fn check_open_ended(
        &self,
        chip: &mut Chip,
        (name, start): (&str, u64),
        entries: Range<u64>,
    ) -> Result<(), Rule> {
        require!(
            chip,
            entries.start >= start,
            BadNumber,
            "{name} entries at {:#x} are reserved or outside",
            entries.start
        );
        for other in self.tables().into_iter().chain([self.own.scratch]).chain(self.own.records) {
            let apart = other.indices(&entries).is_empty();
            require!(chip, apart, IcmLayout, "{name} entries lie in the {} table", other.name);
        }
        require!(
            chip,
            chip.icm.covers(entries.clone()),
            IcmUnmapped,
            "{name} entries at {entries:#x?}"
        );
        Ok(())
    }
}

/// The bits of a number above its table's size tell reuses apart, so no domain is too large.
pub(super) fn check_pd(chip: &mut Chip, pd: u32) -> Result<(), Rule> {
    require!(chip, pd >= RESERVED_PDS, BadNumber, "protection domain {pd} is reserved");
    Ok(())
}
