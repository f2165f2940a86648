//! The tables that `INIT_HCA` places in context memory, and the checks that every object shares.

use alloc::vec;
use core::ops::RangeInclusive;

use super::Profile;
use super::limits::*;
use crate::families::hcr::Chip;
use crate::families::hcr::icm::Table;
use crate::families::hcr::layout::{QueryDevice as D, *};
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
    pub(super) caps: QueryDevice,
    /// The multicast table also steers frames.
    pub(super) steers_frames: bool,
    pub(super) cqe_size: usize,
    pub(super) eqe_size: usize,
    pub(super) log_responder_depth: u8,
    pub(super) windows: bool,
    pub(super) mailbox: Option<InitHca>,
}

fn knows_system_eqs(init: &InitHca, caps: &QueryDevice) -> bool {
    caps.get(D::SYSTEM_EQS) != 0 && init.get(InitHca::SYSTEM_EQS) == caps.get(D::SYSTEM_EQS)
}

/// With the system's event queues, Linux keeps back only the pages that `QUERY_FUNC` names (`mlx4_init_hca`).
fn first_uar(init: &InitHca, caps: &QueryDevice) -> u32 {
    if knows_system_eqs(init, caps) { caps.get(D::RESERVED_UARS).into() } else { FIRST_QUEUE_UAR }
}

fn log_system_eqs(caps: &QueryDevice) -> u8 {
    caps.get(D::SYSTEM_EQS).next_power_of_two().ilog2() as u8
}

/// A driver that knows of the system's event queues gives their number in another field. Linux then
/// still leaves room for only `MAX_MSIX` of them (`mlx4_make_profile`), so firmware can need no more.
fn log_eqs(init: &InitHca, caps: &QueryDevice) -> u8 {
    const LOG_MAX_MSIX: u8 = 7;
    let knows = knows_system_eqs(init, caps);
    match init.get(InitHca::LOG_EQS) {
        log if knows && u64::from(log) == InitHca::LOG_EQS.max() => {
            log_system_eqs(caps).min(LOG_MAX_MSIX)
        }
        log => log,
    }
}

fn check_parameters(chip: &mut Chip, init: &InitHca, spec: &CardSpec) -> Result<(), Rule> {
    use InitHca as I;
    let (log_groups, caps) = (init.get(I::LOG_MULTICAST_TABLE), device(spec));
    let up_to = |field| {
        0..=Some(caps.get(field))
            .filter(|&log| log != 0)
            .map_or(LOG_MAX_OBJECTS, |log: u8| log.min(24))
    };
    let limits = [
        ("version", init.get(I::VERSION), INIT_HCA_VERSION..=INIT_HCA_VERSION),
        ("log of QPs", init.get(I::LOG_QPS), up_to(D::LOG_MAX_QPS)),
        ("log of SRQs", init.get(I::LOG_SRQS), up_to(D::LOG_MAX_SRQS)),
        ("log of CQs", init.get(I::LOG_CQS), up_to(D::LOG_MAX_CQS)),
        ("log of MPTs", init.get(I::LOG_MPTS), up_to(D::LOG_MAX_MPTS)),
        (
            "log of EQs",
            log_eqs(init, &caps),
            0..=caps.get(D::LOG_MAX_EQS).max(log_system_eqs(&caps)),
        ),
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
        let caps = device(spec);
        let init = init.with(I::LOG_EQS, log_eqs(&init, &caps));
        let (size, kept) = (
            |field| u64::from(caps.get::<u16>(field).max(1)),
            |field| 1u32 << caps.get::<u8>(field),
        );
        let table = |name, base, entry: u64, log, reserved| Table {
            name,
            base: init.get(base) & !COUNT_BITS,
            entry,
            count: 1u32 << init.get::<u8>(log),
            reserved,
        };
        let cmpt = |name, kind: CmptKind, table: Table| {
            let quarter = (u64::from(kind.0) * size(D::CMPT_ENTRY)) << CMPT_SHIFT;
            let base = init.get(I::CMPT_BASE).saturating_add(quarter);
            Table { name, base, entry: size(D::CMPT_ENTRY), ..table }
        };
        let per_qp =
            |name, base, entry| table(name, base, entry, I::LOG_QPS, kept(D::LOG_RESERVED_QPS));
        let log_responder_depth = init.get(I::LOG_RDMARC_PER_QP);
        let qps = per_qp("QPC", I::QPC_BASE, size(D::QPC_ENTRY));
        let srqs = table(
            "SRQC",
            I::SRQC_BASE,
            size(D::SRQC_ENTRY),
            I::LOG_SRQS,
            kept(D::LOG_RESERVED_SRQS),
        );
        let cqs =
            table("CQC", I::CQC_BASE, size(D::CQC_ENTRY), I::LOG_CQS, kept(D::LOG_RESERVED_CQS));
        let eqs =
            table("EQC", I::EQC_BASE, size(D::EQC_ENTRY), I::LOG_EQS, event_queues(&caps).start);
        let group_size = 1 << init.get(I::LOG_MULTICAST_ENTRY);
        let groups = table("multicast", I::MULTICAST_BASE, group_size, I::LOG_MULTICAST_TABLE, 0);
        let entry_size = |large| if init.get(large) { 64 } else { 32 };
        let profile = Self {
            qps: vec![
                qps,
                per_qp("AUXC", I::AUXC_BASE, size(D::AUXC_ENTRY)),
                per_qp("ALTC", I::ALTC_BASE, size(D::ALTC_ENTRY)),
                per_qp("RDMARC", I::RDMARC_BASE, size(D::RDMARC_ENTRY) << log_responder_depth),
                cmpt("QP cMPT", CmptKind::QP, qps),
            ],
            srqs: vec![srqs, cmpt("SRQ cMPT", CmptKind::SRQ, srqs)],
            cqs: vec![cqs, cmpt("CQ cMPT", CmptKind::CQ, cqs)],
            eqs: vec![eqs, cmpt("EQ cMPT", CmptKind::EQ, eqs)],
            keys: table(
                "MPT",
                I::MPT_BASE,
                size(D::MPT_ENTRY),
                I::LOG_MPTS,
                kept(D::LOG_RESERVED_MPTS),
            ),
            mtts: Table {
                name: "MTT",
                base: init.get(I::MTT_BASE),
                entry: MttEntry::SIZE as u64,
                count: kept(D::LOG_RESERVED_MTTS),
                reserved: kept(D::LOG_RESERVED_MTTS),
            },
            multicast: Multicast {
                table: Table { reserved: groups.count, ..groups },
                log_hash: init.get(I::LOG_MULTICAST_HASH),
            },
            key_rotation: KEY_ROTATION,
            uar_shift: ICM_PAGE_SHIFT + u32::from(init.get(I::LOG_UAR_PAGE)),
            uars: first_uar(&init, &device(spec))..1 << init.get(I::LOG_UARS),
            check_av_port: init.get(I::CHECK_AV_PORT),
            own: Settings {
                caps,
                steers_frames: init.get(I::STEERS_FRAMES),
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

    pub(super) fn check_pd(&self, chip: &mut Chip, pd: u32) -> Result<(), Rule> {
        let log = self.own.caps.get(D::LOG_MAX_PDS).clamp(LOG_MAX_PDS, 24);
        let valid = self.own.caps.get(D::RESERVED_PDS).into()..1 << log;
        require!(
            chip,
            valid.contains(&pd),
            BadNumber,
            "protection domain {pd} is outside {valid:?}"
        );
        Ok(())
    }

    pub(super) fn check_xrc_domain(&self, chip: &mut Chip, domain: u16) -> Result<(), Rule> {
        let is_free = domain >= self.own.caps.get(D::RESERVED_XRCDS).into();
        require!(chip, is_free, BadNumber, "XRC domain {domain} is reserved");
        Ok(())
    }
}
