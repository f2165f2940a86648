//! The parts of the verbs' objects that programs see.

use std::ffi::{c_char, c_int};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{Function, Opaque};
use crate::object::Handle;
use crate::verbs::{Channel, Context, Cq, Pd, Srq};

records! {
    struct ibv_device {
        _ops: [Function; 2], node_type: u32, transport_type: u32,
        name: [c_char; 64], dev_name: [c_char; 64], dev_path: [c_char; 256], ibdev_path: [c_char; 256],
    }
    struct ibv_context_ops {
        _0: [Function; 7], alloc_mw: Function, bind_mw: Function, dealloc_mw: Function,
        _1: Function, poll_cq: Function, req_notify_cq: Function,
        _2: [Function; 7], post_srq_recv: Function,
        _3: [Function; 4], post_send: Function, post_recv: Function, _4: [Function; 5],
    }
    struct ibv_context {
        device: *const ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int,
        num_comp_vectors: c_int, mutex: pthread_mutex_t, abi_compat: usize,
    }
    struct verbs_context {
        _0: [Function; 6], query_port: Function,
        _1: [Function; 23], query_rt_values: Function, create_cq_ex: Function,
        _2: Function, query_device_ex: Function,
        _3: [Function; 4], open_qp: Function, create_qp_ex: Function, get_srq_num: Function,
        create_srq_ex: Function, open_xrcd: Function, close_xrcd: Function,
        _4: u64, sz: usize, context: ibv_context,
    }
    struct ibv_pd { context: Handle<Context>, handle: u32 }
    struct ibv_xrcd { context: Handle<Context> }
    struct ibv_mr {
        context: Handle<Context>, pd: Handle<Pd>, addr: Opaque, length: usize, handle: u32, lkey: u32, rkey: u32,
    }
    struct ibv_mw { context: Handle<Context>, pd: Handle<Pd>, rkey: u32, handle: u32, kind as "type": u32 }
    struct ibv_ah { context: Handle<Context>, pd: Handle<Pd>, handle: u32 }
    struct ibv_comp_channel { context: Handle<Context>, fd: c_int, refcnt: c_int }
    struct ibv_cq_ex {
        context: Handle<Context>, channel: Handle<Channel>, cq_context: Opaque, handle: u32, cqe: c_int,
        mutex: pthread_mutex_t, cond: pthread_cond_t, comp_events_completed: u32, async_events_completed: u32,
        comp_mask: u32, status: u32, wr_id: u64,
        start_poll: Function, next_poll: Function, end_poll: Function, read_opcode: Function,
        read_vendor_err: Function, read_byte_len: Function, read_imm_data: Function, read_qp_num: Function,
        read_src_qp: Function, read_wc_flags: Function, read_slid: Function, read_sl: Function,
        read_dlid_path_bits: Function, read_completion_ts: Function, _0: [Function; 4],
    }
    struct ibv_srq {
        context: Handle<Context>, srq_context: Opaque, pd: Handle<Pd>, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    struct ibv_qp {
        context: Handle<Context>, qp_context: Opaque, pd: Handle<Pd>, send_cq: Handle<Cq>, recv_cq: Handle<Cq>,
        srq: Handle<Srq>, handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    struct ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32,
        wr_atomic_cmp_swp: Function, wr_atomic_fetch_add: Function, wr_bind_mw: Function, wr_local_inv: Function,
        wr_rdma_read: Function, wr_rdma_write: Function, wr_rdma_write_imm: Function,
        wr_send: Function, wr_send_imm: Function, wr_send_inv: Function, _0: Function,
        wr_set_ud_addr: Function, wr_set_xrc_srqn: Function, wr_set_inline_data: Function,
        wr_set_inline_data_list: Function, wr_set_sge: Function, wr_set_sge_list: Function,
        wr_start: Function, wr_complete: Function, wr_abort: Function, _1: [Function; 2],
    }
    struct ibv_async_event { element: usize, event_type: u32 }
}
