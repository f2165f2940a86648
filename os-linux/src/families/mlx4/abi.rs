//! The records of `rdma/mlx4-abi.h`.

use crate::abi::records;

/// The version whose context has no capabilities, and whose completions always have 32 bytes.
pub const WITHOUT_CAPABILITIES: u32 = 3;
/// The capability that makes `cqe_size` valid.
const LARGE_CQE: u32 = 1;
const PLAIN_CQE_BYTES: u32 = 32;

records! {
    ContextV3 = "mlx4_ib_alloc_ucontext_resp_v3", 8 {
        qp_tab_size: u32, bf_reg_size: u16, bf_regs_per_page: u16,
    }
    Context = "mlx4_ib_alloc_ucontext_resp", 16 {
        dev_caps: u32, qp_tab_size: u32, bf_reg_size: u16, bf_regs_per_page: u16, cqe_size: u32,
    }
    DeviceReply = "mlx4_uverbs_ex_query_device_resp", 48 {
        comp_mask: u32, response_length: u32, hca_core_clock_offset: u64, max_inl_recv_sz: u32,
        reserved: u32, rss_caps: [u64; 2], tso_caps: [u32; 2],
    }
    PdReply = "mlx4_ib_alloc_pd_resp", 8 { pdn: u32, reserved: u32, }
    CreateCq = "mlx4_ib_create_cq", 16 { buf_addr: u64, db_addr: u64, }
    CqReply = "mlx4_ib_create_cq_resp", 8 { cqn: u32, reserved: u32, }
    ResizeCq = "mlx4_ib_resize_cq", 8 { buf_addr: u64, }
    CreateSrq = "mlx4_ib_create_srq", 16 { buf_addr: u64, db_addr: u64, }
    SrqReply = "mlx4_ib_create_srq_resp", 8 { srqn: u32, reserved: u32, }
    CreateQp = "mlx4_ib_create_qp", 24 {
        buf_addr: u64, db_addr: u64, log_sq_bb_count: u8, log_sq_stride: u8, sq_no_prefetch: u8,
        reserved: u8, inl_recv_sz: u32,
    }
}

impl DeviceReply {
    /// Where the clock lies in its page.
    pub fn clock_offset(&self) -> Option<u64> {
        const HAS_CLOCK: u32 = 1;
        (self.comp_mask & HAS_CLOCK != 0).then_some(self.hca_core_clock_offset)
    }
}

impl Context {
    /// Reads a reply of either version, from room for the larger.
    pub fn decode(version: u32, reply: [u8; size_of::<Self>()]) -> Self {
        let mut context = if version == WITHOUT_CAPABILITIES {
            let [old, _]: [ContextV3; 2] = zerocopy::transmute!(reply);
            let ContextV3 { qp_tab_size, bf_reg_size, bf_regs_per_page } = old;
            Self { qp_tab_size, bf_reg_size, bf_regs_per_page, ..Self::default() }
        } else {
            zerocopy::transmute!(reply)
        };
        if context.dev_caps & LARGE_CQE == 0 {
            context.cqe_size = PLAIN_CQE_BYTES;
        }
        context
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_of_the_context_is_read_in_its_own_layout() {
        let old = ContextV3 { qp_tab_size: 0x2_0001, bf_reg_size: 512, bf_regs_per_page: 8 };
        let read = Context::decode(3, zerocopy::transmute!([old, old]));
        assert_eq!((read.qp_tab_size, read.bf_reg_size, read.cqe_size), (0x2_0001, 512, 32));

        let new = Context { dev_caps: 1, cqe_size: 64, ..read };
        assert_eq!(Context::decode(4, zerocopy::transmute!(new)), new);
        let unflagged = Context { dev_caps: 0, ..new };
        assert_eq!(Context::decode(4, zerocopy::transmute!(unflagged)).cqe_size, 32);
    }
}
