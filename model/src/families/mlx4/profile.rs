//! The tables that `INIT_HCA` places in context memory, and the checks that every object shares.

use alloc::vec;
use core::ops::RangeInclusive;

use super::Profile;
use super::limits::*;
use crate::families::hcr::Chip;
use crate::families::hcr::icm::Table;
use crate::families::hcr::layout::*;
use crate::families::hcr::multicast::Multicast;
use crate::families::hcr::pages::Pages;
use crate::families::hcr::profile::{COUNT_BITS, check_init_hca};
use crate::function::require;
use crate::{CardSpec, Rule};

const LOG_MULTICAST_ENTRY: RangeInclusive<u8> = 6..=12;
/// A hash is returned in 16 bits.
const LOG_MAX_HASH: u8 = 16;

#[derive(Default)]
pub(super) struct Settings {
    pub(super) cqe_size: usize,
    pub(super) eqe_size: usize,
    pub(super) log_responder_depth: u8,
    pub(super) windows: bool,
    pub(super) mailbox: Option<InitHca>,
}

fn check_parameters(chip: &mut Chip, init: &InitHca, spec: &CardSpec) -> Result<(), Rule> {
    use InitHca as I;
    let log_groups = init.get(I::LOG_MULTICAST_TABLE);
    let limits = [
        ("version", init.get(I::VERSION), INIT_HCA_VERSION..=INIT_HCA_VERSION),
        ("log of QPs", init.get(I::LOG_QPS), 0..=LOG_MAX_OBJECTS),
        ("log of SRQs", init.get(I::LOG_SRQS), 0..=LOG_MAX_OBJECTS),
        ("log of CQs", init.get(I::LOG_CQS), 0..=LOG_MAX_OBJECTS),
        ("log of MPTs", init.get(I::LOG_MPTS), 0..=LOG_MAX_OBJECTS),
        ("log of EQs", init.get(I::LOG_EQS), 0..=LOG_MAX_EQS),
        ("log of groups", log_groups, 0..=LOG_MAX_GROUPS),
        ("log of hashes", init.get(I::LOG_MULTICAST_HASH), 0..=log_groups.min(LOG_MAX_HASH)),
        ("log of a group's size", init.get(I::LOG_MULTICAST_ENTRY), LOG_MULTICAST_ENTRY),
        (
            "log of the doorbell pages' area",
            init.get(I::LOG_UARS).saturating_add(init.get(I::LOG_UAR_PAGE)),
            0..=LOG_UAR_AREA - ICM_PAGE_SHIFT as u8,
        ),
    ];
    let large = init.get(I::CQE_64) || init.get(I::EQE_64);
    require!(chip, spec.large_entries || !large, BadParameter, "this card has no 64-byte entries");
    check_init_hca(chip, limits, init.get(I::BIG_ENDIAN_HOST))
}

impl Profile {
    pub(super) fn new(chip: &mut Chip, init: InitHca, spec: &CardSpec) -> Result<Self, Rule> {
        use InitHca as I;
        check_parameters(chip, &init, spec)?;
        let table = |name, base, entry: u16, log, reserved| Table {
            name,
            base: init.get(base) & !COUNT_BITS,
            entry: entry.into(),
            count: 1u32 << init.get::<u8>(log),
            reserved,
        };
        let cmpt = |name, kind: CmptKind, table: Table| {
            let quarter = (u64::from(kind.0) * u64::from(KEY_ENTRY)) << CMPT_SHIFT;
            let base = init.get(I::CMPT_BASE).saturating_add(quarter);
            Table { name, base, entry: KEY_ENTRY.into(), ..table }
        };
        let per_qp = |name, base, entry| table(name, base, entry, I::LOG_QPS, RESERVED_QPS);
        let log_responder_depth = init.get(I::LOG_RDMARC_PER_QP);
        let qps = per_qp("QPC", I::QPC_BASE, QPC_ENTRY);
        let srqs = table("SRQC", I::SRQC_BASE, QUEUE_ENTRY, I::LOG_SRQS, RESERVED_SRQS);
        let cqs = table("CQC", I::CQC_BASE, QUEUE_ENTRY, I::LOG_CQS, RESERVED_CQS);
        let eqs = table("EQC", I::EQC_BASE, QUEUE_ENTRY, I::LOG_EQS, RESERVED_EQS);
        let group_size = 1 << init.get(I::LOG_MULTICAST_ENTRY);
        let groups = table("multicast", I::MULTICAST_BASE, group_size, I::LOG_MULTICAST_TABLE, 0);
        let entry_size = |large| if init.get(large) { 64 } else { 32 };
        let profile = Self {
            qps: vec![
                qps,
                per_qp("AUXC", I::AUXC_BASE, AUXC_ENTRY),
                per_qp("ALTC", I::ALTC_BASE, ALTC_ENTRY),
                per_qp("RDMARC", I::RDMARC_BASE, RDMARC_ENTRY << log_responder_depth),
                cmpt("QP cMPT", CmptKind::QP, qps),
            ],
            srqs: vec![srqs, cmpt("SRQ cMPT", CmptKind::SRQ, srqs)],
            cqs: vec![cqs, cmpt("CQ cMPT", CmptKind::CQ, cqs)],
            eqs: vec![eqs, cmpt("EQ cMPT", CmptKind::EQ, eqs)],
            keys: table("MPT", I::MPT_BASE, KEY_ENTRY, I::LOG_MPTS, RESERVED_MPTS),
            mtts: Table {
                name: "MTT",
                base: init.get(I::MTT_BASE),
                entry: MttEntry::SIZE as u64,
                count: RESERVED_MTTS,
                reserved: RESERVED_MTTS,
            },
            multicast: Multicast {
                table: Table { reserved: groups.count, ..groups },
                log_hash: init.get(I::LOG_MULTICAST_HASH),
            },
            key_rotation: KEY_ROTATION,
            uar_shift: ICM_PAGE_SHIFT + u32::from(init.get(I::LOG_UAR_PAGE)),
            uars: FIRST_QUEUE_UAR..1 << init.get(I::LOG_UARS),
            check_av_port: init.get(I::CHECK_AV_PORT),
            own: Settings {
                cqe_size: entry_size(I::CQE_64),
                eqe_size: entry_size(I::EQE_64),
                log_responder_depth,
                windows: init.get(I::WINDOWS),
                mailbox: Some(init),
            },
        };
        profile.install(chip, &[])?;
        Ok(profile)
    }

    /// The page list at `offset` in the translation table, with pages of two to the `shift`.
    pub(super) fn pages(&self, chip: &mut Chip, offset: u64, shift: u32) -> Result<Pages, Rule> {
        let valid = (ICM_PAGE_SHIFT..=LOG_MAX_PAGE).contains(&shift);
        require!(chip, valid, BadParameter, "pages of 2^{shift} bytes");
        require!(
            chip,
            offset.is_multiple_of(self.mtts.entry),
            Misaligned,
            "a page list at offset {offset:#x}"
        );
        let list = self.mtts.base.saturating_add(offset);
        require!(
            chip,
            list >= self.mtts.range().end,
            BadNumber,
            "the page list at offset {offset:#x} is reserved"
        );
        Ok(Pages::new(list, shift))
    }

    /// The pages of a queue's buffer of `size` bytes, whose two ends must be there.
    pub(super) fn buffer(
        &self,
        chip: &mut Chip,
        offset: u64,
        log_page: u8,
        size: u64,
    ) -> Result<Pages, Rule> {
        let mut pages = self.pages(chip, offset, ICM_PAGE_SHIFT + u32::from(log_page))?;
        for end in [size - 4, 0] {
            let bus = pages.locate(chip, end)?;
            chip.function.read(bus, &mut [0; 4])?;
        }
        Ok(pages)
    }
}

pub(super) fn check_pd(chip: &mut Chip, pd: u32) -> Result<(), Rule> {
    let valid = RESERVED_PDS..1 << LOG_MAX_PDS;
    require!(chip, valid.contains(&pd), BadNumber, "protection domain {pd} is outside {valid:?}");
    Ok(())
}
