//! The command records of `rdma/rdma_user_rxe.h`. Its rings are in `bareverbs`.

use crate::abi::records;

records! {
    RingPlace = "mminfo", 16 { offset: u64, size: u32, pad: u32, }
    AddressReply = "rxe_create_ah_resp", 8 { ah_num: u32, reserved: u32, }
    QpReply = "rxe_create_qp_resp", 32 { rq_mi: RingPlace, sq_mi: RingPlace, }
    SrqReply = "rxe_create_srq_resp", 24 { mi: RingPlace, srq_num: u32, reserved: u32, }
    ModifySrq = "rxe_modify_srq_cmd", 8 { mmap_info_addr: u64, }
}
