//! The records of `rdma/mlx5-abi.h`.

use crate::abi::records;

records! {
    GetContext = "mlx5_ib_alloc_ucontext_req_v2", 32 {
        total_num_bfregs: u32, num_low_latency_bfregs: u32, flags: u32, comp_mask: u32,
        max_cqe_version: u8, reserved0: u8, reserved1: u16, reserved2: u32, lib_caps: u64,
    }
    Context = "mlx5_ib_alloc_ucontext_resp", 72 {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, flow_action_flags: u16, comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, eth_min_inline: u8,
        clock_info_versions: u8, hca_core_clock_offset: u64, log_uar_size: u32,
        num_uars_per_page: u32, num_dyn_bfregs: u32, dump_fill_mkey: u32,
    }
    PdReply = "mlx5_ib_alloc_pd_resp", 4 { pdn: u32, }
    CreateCq = "mlx5_ib_create_cq", 32 {
        buf_addr: u64, db_addr: u64, cqe_size: u32, cqe_comp_en: u8, cqe_comp_res_format: u8,
        flags: u16, uar_page_index: u16, reserved0: u16, reserved1: u32,
    }
    CqReply = "mlx5_ib_create_cq_resp", 8 { cqn: u32, reserved: u32, }
    ResizeCq = "mlx5_ib_resize_cq", 16 { buf_addr: u64, cqe_size: u16, reserved0: u16, reserved1: u32, }
    CreateSrq = "mlx5_ib_create_srq", 32 {
        buf_addr: u64, db_addr: u64, flags: u32, reserved0: u32, uidx: u32, reserved1: u32,
    }
    SrqReply = "mlx5_ib_create_srq_resp", 8 { srqn: u32, reserved: u32, }
    CreateQp = "mlx5_ib_create_qp", 56 {
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32, bfreg_index: u32, sq_buf_addr: u64, ece_options: u32,
        dci_streams: [u8; 2], reserved: u16,
    }
    QpReply = "mlx5_ib_create_qp_resp", 40 {
        bfreg_index: u32, ece_options: u32, comp_mask: u32, tirn: u32, tisn: u32, rqn: u32, sqn: u32,
        reserved1: u32, tir_icm_addr: u64,
    }
    AhReply = "mlx5_ib_create_ah_resp", 16 { response_length: u32, dmac: [u8; 6], reserved: [u8; 6], }
}

impl GetContext {
    /// It asks for one page of UARs, of which a large page may hold several, and for CQEs of version 0.
    pub fn new() -> Self {
        const SMALL_UARS: u64 = 1;
        Self { total_num_bfregs: 1, lib_caps: SMALL_UARS, ..Self::default() }
    }
}

impl Context {
    /// Where the clock lies in its page. The kernel shows none on pages larger than 4 KiB.
    pub fn clock_offset(&self) -> Option<u64> {
        const HAS_CLOCK: u32 = 1;
        (self.comp_mask & HAS_CLOCK != 0).then_some(self.hca_core_clock_offset)
    }

    /// A CQE fills a cache line, so that the card never writes part of one.
    pub fn cqe_bytes(&self) -> u32 {
        if self.cache_line_size >= 128 { 128 } else { 64 }
    }
}

impl CreateQp {
    /// `bfreg_index` names a register in one of the further pages.
    pub const OWN_REGISTER: u32 = 1 << 3;
}
