//! What we lack. Each fails with `EOPNOTSUPP`, in the way of its manual page.
//!
//! None looks at its arguments, and C lets a function be called with more than it takes.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;

use crate::abi::Opaque;
use crate::call::LACKING;

macro_rules! lacking {
    ($type:ty = $value:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            LACKING.report(stringify!($name));
            $value
        }
    )*};
}

lacking! { Opaque = Opaque::default();
    ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_alloc_dmah
    ibv_create_comp_cntr _verbs_init_and_alloc_context verbs_open_device
}

lacking! { c_int = libc::EOPNOTSUPP;
    ibv_query_ece ibv_set_ece ibv_dealloc_dmah ibv_resolve_eth_l2_from_gid _ibv_query_comp_cntr_caps
    ibv_destroy_comp_cntr ibv_inc_comp_cntr ibv_inc_err_comp_cntr ibv_qp_attach_comp_cntr ibv_read_comp_cntr
    ibv_read_err_comp_cntr ibv_set_comp_cntr ibv_set_err_comp_cntr
}

lacking! { isize = -1;
    ibv_read_ibdev_sysfs_file
    ibv_dm_export_dmabuf_fd ibv_export_buf_dmabuf_fd rdma_resolve_addrinfo rdma_query_addrinfo raccept rbind
    rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite rlisten rread rreadv
    rrecv rrecvfrom rrecvmsg rsend rsendmsg rsendto rsetsockopt rshutdown rsocket rwrite rwritev repoll_create
    repoll_ctl repoll_wait
}

// These undo, or convert for, what cannot have succeeded.
lacking! { () = ();
    ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm ibv_copy_ah_attr_from_kern
    ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern
}

// Vendors' libraries, such as libmlx5, import these. They find no device of theirs to use them on.
lacking! { c_int = libc::EOPNOTSUPP;
    __ioctl_final_num_attrs __verbs_log execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_dmah
    ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd ibv_cmd_create_ah
    ibv_cmd_create_comp_cntr ibv_cmd_create_counters ibv_cmd_create_cq ibv_cmd_create_cq_ex
    ibv_cmd_create_cq_ex2 ibv_cmd_create_flow ibv_cmd_create_flow_action_esp ibv_cmd_create_qp
    ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq
    ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd ibv_cmd_dereg_mr
    ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters ibv_cmd_destroy_cq
    ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp ibv_cmd_destroy_rwq_ind_table
    ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast ibv_cmd_export_dmabuf_fd ibv_cmd_free_dm
    ibv_cmd_free_dmah ibv_cmd_get_context ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq
    ibv_cmd_modify_flow_action_esp ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq
    ibv_cmd_open_qp ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
    ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context ibv_cmd_query_device_any
    ibv_cmd_query_mr ibv_cmd_query_port ibv_cmd_query_port_speed ibv_cmd_query_qp ibv_cmd_query_srq
    ibv_cmd_read_comp_cntr ibv_cmd_read_counters ibv_cmd_read_err_comp_cntr ibv_cmd_reg_dm_mr
    ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq ibv_cmd_rereg_mr
    ibv_cmd_resize_cq ibv_cmd_set_comp_cntr ibv_cmd_set_err_comp_cntr ibv_dmabuf_heap_alloc
    ibv_dmabuf_heap_cc_shared_init ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free
    verbs_init_cq verbs_set_ops verbs_uninit_context
}

/// They call one of these as they are loaded, and it must leave `errno` alone.
macro_rules! ignored {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )*};
}

ignored! {
    verbs_register_driver_34 verbs_register_driver_57 verbs_register_driver_58 verbs_register_driver_59
    verbs_register_driver_60 verbs_register_driver_61 verbs_register_driver_62 verbs_register_driver_63
    verbs_register_driver_64 verbs_register_driver_65
}

#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: AtomicBool = AtomicBool::new(false);
