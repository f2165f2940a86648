//! The records and numbers of `rdma/bnxt_re-abi.h`.

use crate::abi::records;

/// Where the shared page holds the number of the latest address handle.
pub const ADDRESS_NUMBER: usize = 0x10;
/// In the reply that creates a completion queue: it has a toggle page.
pub const HAS_TOGGLE_PAGE: u64 = 1;

records! {
    OpenContext = "bnxt_re_uctx_req", 8 { comp_mask: u64, }
    Context = "bnxt_re_uctx_resp", 48 {
        dev_id: u32, max_qp: u32, pg_size: u32, cqe_sz: u32, max_cqd: u32, rsvd: u32,
        comp_mask: u64, chip_id0: u32, chip_id1: u32, mode: u32, rsvd1: u32,
    }
    PdReply = "bnxt_re_pd_resp", 16 { pdid: u32, dpi: u32, dbr: u64, }
    CreateCq = "bnxt_re_cq_req", 16 { cq_va: u64, cq_handle: u64, }
    CqReply = "bnxt_re_cq_resp", 24 { cqid: u32, tail: u32, phase: u32, rsvd: u32, comp_mask: u64, }
    ResizeCq = "bnxt_re_resize_cq_req", 8 { cq_va: u64, }
    QpReply = "bnxt_re_qp_resp", 8 { qpid: u32, rsvd: u32, }
    CreateSrq = "bnxt_re_srq_req", 16 { srqva: u64, srq_handle: u64, }
    SrqReply = "bnxt_re_srq_resp", 16 { srqid: u32, rsvd: u32, comp_mask: u64, }
}

/// `bnxt_re_qp_req`, whose last word is padding in one kernel and a field in the next.
#[derive(Clone, Copy, Debug, Default, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(C)]
pub struct CreateQp {
    pub qpsva: u64,
    pub qprva: u64,
    pub qp_handle: u64,
    pub comp_mask: u64,
    pub sq_slots: u32,
    pub unused: u32,
}

impl OpenContext {
    /// Rings of any depth, and requests of any size where the card has those.
    pub const EVERYTHING: Self = Self { comp_mask: 1 | 2 };
}

impl Context {
    pub const HAS_CHIP: u64 = 1;
    pub const HAS_MODE: u64 = 2;
    pub const PACING: u64 = 8;
    pub const EXACT_DEPTHS: u64 = 0x10;
    pub const MSN_TABLE: u64 = 0x40;
    pub const VARIABLE_MODE: u32 = 1;

    pub fn has(&self, flag: u64) -> bool {
        self.comp_mask & flag != 0
    }
}
