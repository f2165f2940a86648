//! The records of `rdma/mthca-abi.h`.

use crate::abi::records;

records! {
    Context = "mthca_alloc_ucontext_resp", 8 { qp_tab_size: u32, uarc_size: u32, }
    PdReply = "mthca_alloc_pd_resp", 8 { pdn: u32, reserved: u32, }
    RegMr = "mthca_reg_mr", 8 { mr_attrs: u32, reserved: u32, }
    CreateCq = "mthca_create_cq", 32 {
        lkey: u32, pdn: u32, arm_db_page: u64, set_db_page: u64, arm_db_index: u32, set_db_index: u32,
    }
    CqReply = "mthca_create_cq_resp", 8 { cqn: u32, reserved: u32, }
    ResizeCq = "mthca_resize_cq", 8 { lkey: u32, reserved: u32, }
    CreateSrq = "mthca_create_srq", 16 { lkey: u32, db_index: u32, db_page: u64, }
    SrqReply = "mthca_create_srq_resp", 8 { srqn: u32, reserved: u32, }
    CreateQp = "mthca_create_qp", 32 {
        lkey: u32, reserved: u32, sq_db_page: u64, rq_db_page: u64, sq_db_index: u32, rq_db_index: u32,
    }
}

impl RegMr {
    /// A write to the region flushes the writes before it, as a completion must.
    pub const ORDERED: u32 = 1;
}
