//! The commands of `rdma/ib_user_verbs.h`, and their replies.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::records;

/// The version of these commands.
pub const VERSION: u32 = 6;

/// The flag in the number of an extended command.
pub const EXTENDED: u32 = 1 << 31;

/// A request. One that has a reply starts with room for the reply's address, unless it is extended.
pub trait Command: IntoBytes + Immutable {
    const NUMBER: u32;
    /// Its name in errors.
    const NAME: &'static str;
    type Reply: FromBytes + IntoBytes;
}

macro_rules! commands {
    ($($name:ident = $number:literal: $request:ident -> $reply:ty;)*) => {
        $(impl Command for $request {
            const NUMBER: u32 = $number;
            const NAME: &'static str = stringify!($name);
            type Reply = $reply;
        })*

        #[cfg(test)]
        pub const NUMBERS: &[(&str, u32)] = &[$((stringify!($name), $number)),*];
    };
}

commands! {
    GET_CONTEXT = 0: GetContext -> ContextReply;
    QUERY_DEVICE = 1: QueryDevice -> DeviceReply;
    QUERY_PORT = 2: QueryPort -> PortReply;
    ALLOC_PD = 3: AllocPd -> u32;
    DEALLOC_PD = 4: DeallocPd -> ();
    CREATE_AH = 5: CreateAh -> u32;
    DESTROY_AH = 8: DestroyAh -> ();
    REG_MR = 9: RegMr -> MrReply;
    REREG_MR = 11: ReregMr -> ReregReply;
    DEREG_MR = 13: DeregMr -> ();
    ALLOC_MW = 14: AllocMw -> MwReply;
    DEALLOC_MW = 16: DeallocMw -> ();
    CREATE_COMP_CHANNEL = 17: CreateChannel -> u32;
    CREATE_CQ = 18: CreateCq -> CqReply;
    RESIZE_CQ = 19: ResizeCq -> ResizeReply;
    DESTROY_CQ = 20: DestroyCq -> [u32; 2];
    POLL_CQ = 21: PollCq -> [u32; 2];
    REQ_NOTIFY_CQ = 23: NotifyCq -> ();
    CREATE_QP = 24: CreateQp -> QpReply;
    QUERY_QP = 25: QueryQp -> QpQueryReply;
    MODIFY_QP = 26: ModifyQp -> ();
    DESTROY_QP = 27: DestroyQp -> u32;
    POST_SEND = 28: PostSend -> u32;
    ATTACH_MCAST = 30: AttachGroup -> ();
    DETACH_MCAST = 31: DetachGroup -> ();
    CREATE_SRQ = 32: CreateSrq -> SrqReply;
    MODIFY_SRQ = 33: ModifySrq -> ();
    QUERY_SRQ = 34: QuerySrq -> SrqQueryReply;
    DESTROY_SRQ = 35: DestroySrq -> u32;
    OPEN_XRCD = 37: OpenXrcd -> u32;
    CLOSE_XRCD = 38: CloseXrcd -> ();
    CREATE_XSRQ = 39: CreateXrcSrq -> SrqReply;
    OPEN_QP = 40: OpenQp -> QpReply;
}

/// An extended command has the number and the name of the one that it extends.
macro_rules! extended {
    ($($plain:ident: $request:ident -> $reply:ty;)*) => {
        $(impl Command for $request {
            const NUMBER: u32 = $plain::NUMBER | EXTENDED;
            const NAME: &'static str = $plain::NAME;
            type Reply = $reply;
        })*
    };
}

extended! {
    QueryDevice: QueryDeviceEx -> DeviceReplyEx;
    CreateCq: CreateCqEx -> CqReplyEx;
}

records! {
    AsyncEvent = "ib_uverbs_async_event_desc", 16 { element: u64, event_type: u32, reserved: u32, }

    GetContext = "ib_uverbs_get_context", 8 { response: u64, }
    ContextReply = "ib_uverbs_get_context_resp", 8 { async_fd: u32, num_comp_vectors: u32, }

    QueryDevice = "ib_uverbs_query_device", 8 { response: u64, }
    DeviceReply = "ib_uverbs_query_device_resp", 176 {
        fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        max_ee: u32, max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32,
        max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32,
        max_fmr: u32, max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8, reserved: [u8; 4],
    }

    QueryDeviceEx = "ib_uverbs_ex_query_device", 8 { comp_mask: u32, reserved: u32, }
    OdpCaps = "ib_uverbs_odp_caps", 24 { general_caps: u64, per_transport_caps: [u32; 3], reserved: u32, }
    DeviceReplyEx = "ib_uverbs_ex_query_device_resp", 304 {
        base: DeviceReply, comp_mask: u32, response_length: u32, odp_caps: OdpCaps,
        timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64, rss_caps: [u32; 4],
        max_wq_type_rq: u32, raw_packet_caps: u32, tm_caps: [u32; 6], cq_moderation_caps: [u32; 2],
        max_dm_size: u64, xrc_odp_caps: u32, reserved: u32,
    }

    QueryPort = "ib_uverbs_query_port", 16 { response: u64, port_num: u8, reserved: [u8; 7], }
    PortReply = "ib_uverbs_query_port_resp", 40 {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8,
        init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, reserved: u8,
    }

    AllocPd = "ib_uverbs_alloc_pd", 8 { response: u64, }
    DeallocPd = "ib_uverbs_dealloc_pd", 4 { pd_handle: u32, }

    OpenXrcd = "ib_uverbs_open_xrcd", 16 { response: u64, fd: i32, oflags: i32, }
    CloseXrcd = "ib_uverbs_close_xrcd", 4 { xrcd_handle: u32, }

    RegMr = "ib_uverbs_reg_mr", 40 {
        response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32,
    }
    MrReply = "ib_uverbs_reg_mr_resp", 12 { mr_handle: u32, lkey: u32, rkey: u32, }
    ReregMr = "ib_uverbs_rereg_mr", 48 {
        response: u64, mr_handle: u32, flags: u32, start: u64, length: u64, hca_va: u64,
        pd_handle: u32, access_flags: u32,
    }
    ReregReply = "ib_uverbs_rereg_mr_resp", 8 { lkey: u32, rkey: u32, }
    DeregMr = "ib_uverbs_dereg_mr", 4 { mr_handle: u32, }

    AllocMw = "ib_uverbs_alloc_mw", 16 {
        response: u64, pd_handle: u32, mw_type: u8, reserved: [u8; 3],
    }
    MwReply = "ib_uverbs_alloc_mw_resp", 8 { mw_handle: u32, rkey: u32, }
    DeallocMw = "ib_uverbs_dealloc_mw", 4 { mw_handle: u32, }

    CreateChannel = "ib_uverbs_create_comp_channel", 8 { response: u64, }
    CreateCq = "ib_uverbs_create_cq", 32 {
        response: u64, user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32,
        reserved: u32,
    }
    CqReply = "ib_uverbs_create_cq_resp", 8 { cq_handle: u32, cqe: u32, }
    CreateCqEx = "ib_uverbs_ex_create_cq", 32 {
        user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, comp_mask: u32, flags: u32,
        reserved: u32,
    }
    CqReplyEx = "ib_uverbs_ex_create_cq_resp", 16 { base: CqReply, comp_mask: u32, response_length: u32, }
    ResizeCq = "ib_uverbs_resize_cq", 16 { response: u64, cq_handle: u32, cqe: u32, }
    ResizeReply = "ib_uverbs_resize_cq_resp", 8 { cqe: u32, reserved: u32, }
    PollCq = "ib_uverbs_poll_cq", 16 { response: u64, cq_handle: u32, ne: u32, }
    NotifyCq = "ib_uverbs_req_notify_cq", 8 { cq_handle: u32, solicited_only: u32, }
    DestroyCq = "ib_uverbs_destroy_cq", 16 { response: u64, cq_handle: u32, reserved: u32, }

    CreateQp = "ib_uverbs_create_qp", 56 {
        response: u64, user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, sq_sig_all: u8, qp_type: u8, is_srq: u8, reserved: u8,
    }
    OpenQp = "ib_uverbs_open_qp", 32 {
        response: u64, user_handle: u64, pd_handle: u32, qpn: u32, qp_type: u8, reserved: [u8; 7],
    }
    QpReply = "ib_uverbs_create_qp_resp", 32 {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, reserved: u32,
    }
    QpPath = "ib_uverbs_qp_dest", 32 {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    QueryQp = "ib_uverbs_query_qp", 16 { response: u64, qp_handle: u32, attr_mask: u32, }
    QpQueryReply = "ib_uverbs_query_qp_resp", 128 {
        dest: QpPath, alt_dest: QpPath, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16, qp_state: u8,
        cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, sq_sig_all: u8, reserved: [u8; 5],
    }
    ModifyQp = "ib_uverbs_modify_qp", 112 {
        dest: QpPath, alt_dest: QpPath, qp_handle: u32, attr_mask: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16,
        qp_state: u8, cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, en_sqd_async_notify: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, reserved: [u8; 2],
    }
    DestroyQp = "ib_uverbs_destroy_qp", 16 { response: u64, qp_handle: u32, reserved: u32, }
    PostSend = "ib_uverbs_post_send", 24 {
        response: u64, qp_handle: u32, wr_count: u32, sge_count: u32, wqe_size: u32,
    }

    GlobalRoute = "ib_uverbs_global_route", 24 {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8,
    }
    AhPath = "ib_uverbs_ah_attr", 32 {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8, reserved: u8,
    }
    CreateAh = "ib_uverbs_create_ah", 56 {
        response: u64, user_handle: u64, pd_handle: u32, reserved: u32, attr: AhPath,
    }
    DestroyAh = "ib_uverbs_destroy_ah", 4 { ah_handle: u32, }

    AttachGroup = "ib_uverbs_attach_mcast", 24 {
        gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16,
    }
    DetachGroup = "ib_uverbs_detach_mcast", 24 {
        gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16,
    }

    CreateSrq = "ib_uverbs_create_srq", 32 {
        response: u64, user_handle: u64, pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32,
    }
    CreateXrcSrq = "ib_uverbs_create_xsrq", 48 {
        response: u64, user_handle: u64, srq_type: u32, pd_handle: u32, max_wr: u32, max_sge: u32,
        srq_limit: u32, max_num_tags: u32, xrcd_handle: u32, cq_handle: u32,
    }
    SrqReply = "ib_uverbs_create_srq_resp", 16 {
        srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32,
    }
    ModifySrq = "ib_uverbs_modify_srq", 16 {
        srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32,
    }
    QuerySrq = "ib_uverbs_query_srq", 16 { response: u64, srq_handle: u32, reserved: u32, }
    SrqQueryReply = "ib_uverbs_query_srq_resp", 16 {
        max_wr: u32, max_sge: u32, srq_limit: u32, reserved: u32,
    }
    DestroySrq = "ib_uverbs_destroy_srq", 16 { response: u64, srq_handle: u32, reserved: u32, }
}

impl RegMr {
    pub const ON_DEMAND: u32 = 1 << 6;
}

impl CreateCqEx {
    pub const TIMESTAMPS: u32 = 1;
}

impl ReregMr {
    pub const MEMORY: u32 = 1;
    pub const PD: u32 = 1 << 1;
    pub const ACCESS: u32 = 1 << 2;
}

impl CreateXrcSrq {
    pub const TYPE_XRC: u32 = 1;
}

impl ModifySrq {
    pub const LIMIT: u32 = 1 << 1;
}
