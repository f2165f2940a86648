//! The structures of librdmacm.

use std::ffi::{c_char, c_int};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::{Opaque, ibv_ah_attr, ibv_gid};
use crate::cm::{EventChannel, Id};
use crate::object::Handle;
use crate::verbs::{Channel, Context, Cq, Pd, Qp, Srq};

records! {
    struct rdma_event_channel { fd: c_int }
    struct rdma_ib_addr { sgid: ibv_gid, dgid: ibv_gid, pkey: u16 }
    struct rdma_route {
        source as "addr.src_storage": sockaddr_storage, destination as "addr.dst_storage": sockaddr_storage,
        ibaddr as "addr.addr.ibaddr": rdma_ib_addr, path_rec: *const ibv_sa_path_rec, num_paths: c_int,
    }
    struct rdma_cm_id {
        verbs: Handle<Context>, channel: Handle<EventChannel>, context: Opaque, qp: Handle<Qp>, route: rdma_route,
        ps: u32, port_num: u8, event: *mut rdma_cm_event,
        send_cq_channel: Handle<Channel>, send_cq: Handle<Cq>, recv_cq_channel: Handle<Channel>, recv_cq: Handle<Cq>,
        srq: Handle<Srq>, pd: Handle<Pd>, qp_type: u32,
    }
    struct ibv_sa_path_rec {
        dgid: ibv_gid, sgid: ibv_gid, dlid: u16, slid: u16, _0: [u32; 2], hop_limit: u8, traffic_class: u8,
        reversible: c_int, numb_path: u8, pkey: u16, sl: u8, mtu_selector: u8, mtu: u8, _1: [u8; 5],
    }
    struct rdma_conn_param {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32,
    }
    struct rdma_ud_param { private_data: *const u8, private_data_len: u8, ah_attr: ibv_ah_attr, qp_num: u32, qkey: u32 }
    union Parameters as "__typeof__(((struct rdma_cm_event *)0)->param)" {
        conn: rdma_conn_param, ud: rdma_ud_param, arg: u64,
    }
    struct rdma_cm_event { id: Handle<Id>, listen_id: Handle<Id>, event: u32, status: c_int, param: Parameters }
    struct rdma_addrinfo {
        ai_flags: u32, ai_family: c_int, ai_qp_type: u32, ai_port_space: u32,
        ai_src_len: socklen_t, ai_dst_len: socklen_t, ai_src_addr: *const sockaddr, ai_dst_addr: *const sockaddr,
        _0: [*const c_char; 2], _1: [usize; 4], ai_next: *mut rdma_addrinfo,
    }
    struct rdma_cm_join_mc_attr_ex { comp_mask: u32, join_flags: u32, addr: *const sockaddr }
    struct sockaddr_ib {
        sib_family: u16, sib_pkey: u16, sib_flowinfo: u32, sib_addr: ibv_gid, sib_sid: u64, sib_sid_mask: u64,
        sib_scope_id: u64,
    }
}
