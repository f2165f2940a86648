//! Work requests and completions.

use std::ffi::c_int;

use bareverbs::raw::Sge;

use crate::object::Handle;
use crate::verbs::{Ah, Mr, Mw};

records! {
    struct ibv_send_wr {
        wr_id: u64, next: *const ibv_send_wr, sg_list: *const Sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, wr: Target, remote_srqn as "qp_type.xrc.remote_srqn": u32, bind_mw: Bind,
    }
    union Target as "__typeof__(((struct ibv_send_wr *)0)->wr)" { rdma: Rdma, atomic: Atomic, ud: Ud }
    struct Rdma as "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" { remote_addr: u64, rkey: u32 }
    struct Atomic as "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64, compare_add: u64, swap: u64, rkey: u32,
    }
    struct Ud as "__typeof__(((struct ibv_send_wr *)0)->wr.ud)" { ah: Handle<Ah>, remote_qpn: u32, remote_qkey: u32 }
    struct Bind as "__typeof__(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: Handle<Mw>, rkey: u32, bind_info: ibv_mw_bind_info,
    }
    struct ibv_mw_bind_info { mr: Handle<Mr>, addr: u64, length: u64, mw_access_flags: u32 }
    struct ibv_mw_bind { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info }
    struct ibv_recv_wr { wr_id: u64, next: *const ibv_recv_wr, sg_list: *const Sge, num_sge: c_int }
    struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    struct ibv_data_buf { addr: *const u8, length: usize }
    struct ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

// So a program's lists are posted as they are.
const _: () = {
    use std::mem::offset_of;
    assert!(
        size_of::<Sge>() == size_of::<ibv_sge>()
            && offset_of!(Sge, address) == offset_of!(ibv_sge, addr)
    );
    assert!(
        offset_of!(Sge, len) == offset_of!(ibv_sge, length)
            && offset_of!(Sge, lkey) == offset_of!(ibv_sge, lkey)
    );
};
