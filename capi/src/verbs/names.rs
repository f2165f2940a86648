//! Words for C's numbers, and the rates of paths.

use std::ffi::{CStr, c_char, c_int};

fn name(names: &[&'static CStr], number: u32) -> &'static CStr {
    names.get(number as usize).unwrap_or(&c"unknown")
}

pub fn opcode(number: u32) -> &'static CStr {
    const NAMES: [&CStr; 10] = [
        c"RDMA write",
        c"RDMA write with immediate",
        c"send",
        c"send with immediate",
        c"RDMA read",
        c"compare-and-swap",
        c"fetch-and-add",
        c"local invalidate",
        c"bind",
        c"send with invalidate",
    ];
    name(&NAMES, number)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_wr_opcode_str(number: u32) -> *const c_char {
    opcode(number).as_ptr()
}

/// Scripts look for these words in a program's output, so they are libibverbs' own.
macro_rules! names {
    ($($function:ident: [$($name:literal),* $(,)?])*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(number: u32) -> *const c_char {
            name(&[$($name),*], number).as_ptr()
        }
    )*};
}

names! {
    ibv_node_type_str: [
        c"unknown", c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router", c"iWARP NIC",
        c"usNIC", c"usNIC UDP", c"unspecified",
    ]
    ibv_port_state_str: [c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"]
    ibv_event_type_str: [
        c"CQ error", c"local work queue catastrophic error", c"invalid request local work queue error",
        c"local access violation work queue error", c"communication established", c"send queue drained",
        c"path migrated", c"path migration request error", c"local catastrophic error", c"port active",
        c"port error", c"LID change", c"P_Key change", c"SM change", c"SRQ catastrophic error",
        c"SRQ limit reached", c"last WQE reached", c"client reregistration", c"GID table change", c"WQ fatal",
    ]
    ibv_wc_status_str: [
        c"success", c"local length error", c"local QP operation error", c"local EE context operation error",
        c"local protection error", c"Work Request Flushed Error", c"memory management operation error",
        c"bad response error", c"local access error", c"remote invalid request error", c"remote access error",
        c"remote operation error", c"transport retry counter exceeded", c"RNR retry counter exceeded",
        c"local RDD violation error", c"remote invalid RD request", c"aborted error", c"invalid EE context number",
        c"invalid EE context state", c"fatal error", c"response timeout error", c"general error", c"TM error",
        c"TM software rendezvous",
    ]
    rdma_event_str: [
        c"RDMA_CM_EVENT_ADDR_RESOLVED", c"RDMA_CM_EVENT_ADDR_ERROR", c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR", c"RDMA_CM_EVENT_CONNECT_REQUEST", c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR", c"RDMA_CM_EVENT_UNREACHABLE", c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED", c"RDMA_CM_EVENT_DISCONNECTED", c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN", c"RDMA_CM_EVENT_MULTICAST_ERROR", c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT", c"RDMA_CM_EVENT_ADDRINFO_RESOLVED", c"RDMA_CM_EVENT_ADDRINFO_ERROR",
        c"RDMA_CM_EVENT_USER",
    ]
}

/// For each code from 2 on: its Mb/s, and how many times 2.5 Gb/s it is, where libibverbs says.
const RATES: [(c_int, c_int); 23] = [
    (2500, 1),
    (10000, 4),
    (30000, 12),
    (5000, 2),
    (20000, 8),
    (40000, 16),
    (60000, 24),
    (80000, 32),
    (120000, 48),
    (14062, -1),
    (56250, -1),
    (112500, -1),
    (168750, -1),
    (25781, -1),
    (103125, -1),
    (206250, -1),
    (309375, -1),
    (28125, 11),
    (53125, 20),
    (425000, 160),
    (637500, 240),
    (850000, 320),
    (1275000, 480),
];

fn rate(code: c_int) -> (c_int, c_int) {
    *usize::try_from(code.wrapping_sub(2)).ok().and_then(|it| RATES.get(it)).unwrap_or(&(-1, -1))
}

fn code(is_it: impl Fn(&(c_int, c_int)) -> bool) -> c_int {
    RATES.iter().position(is_it).map_or(0, |it| it as c_int + 2)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mbps(code: c_int) -> c_int {
    rate(code).0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mult(code: c_int) -> c_int {
    rate(code).1
}

#[unsafe(no_mangle)]
extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    code(|it| it.0 == mbps)
}

#[unsafe(no_mangle)]
extern "C" fn mult_to_ibv_rate(times: c_int) -> c_int {
    code(|it| it.1 == times && times > 0)
}
