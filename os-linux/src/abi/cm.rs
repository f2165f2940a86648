//! The commands of `rdma/rdma_user_cm.h`, their replies, and the socket addresses in them.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use bareverbs::Gid;
use bareverbs::backend::manager::Purpose;
use bareverbs::connect::Address;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::records;
use super::verbs::AhPath;

/// A command. One that has a reply starts with room for the reply's address.
pub trait Command: IntoBytes + Immutable {
    const NUMBER: u32;
    const NAME: &'static str;
    type Reply: FromBytes + IntoBytes;
    /// Where that address goes.
    const RESPONSE_AT: usize = 0;
}

macro_rules! commands {
    ($($name:ident = $number:literal: $request:ident -> $reply:ty $(, at $offset:literal)?;)*) => {
        $(impl Command for $request {
            const NUMBER: u32 = $number;
            const NAME: &'static str = concat!("the connection manager's ", stringify!($name));
            type Reply = $reply;
            $(const RESPONSE_AT: usize = $offset;)?
        })*

        #[cfg(test)]
        pub const NUMBERS: &[(&str, u32)] = &[$((stringify!($name), $number)),*];
    };
}

commands! {
    CREATE_ID = 0: CreateId -> u32, at 8;
    DESTROY_ID = 1: DestroyId -> u32;
    RESOLVE_ROUTE = 4: ResolveRoute -> ();
    CONNECT = 6: Connect -> ();
    LISTEN = 7: Listen -> ();
    ACCEPT = 8: Accept -> ();
    REJECT = 9: Reject -> ();
    DISCONNECT = 10: Disconnect -> ();
    INIT_QP_ATTR = 11: InitQpAttr -> QpAttr;
    GET_EVENT = 12: GetEvent -> Event;
    SET_OPTION = 14: SetOption -> ();
    MIGRATE_ID = 18: MigrateId -> u32;
    QUERY = 19: Query -> Addresses;
    BIND = 20: Bind -> ();
    RESOLVE_ADDR = 21: ResolveAddr -> ();
    JOIN_MCAST = 22: JoinGroup -> u32;
}

/// The events of `rdma_cm_event_type` that we act on.
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const MULTICAST_ERROR: u32 = 13;
}

/// The option that is an ID's type of service.
pub const OPTION_TOS: u32 = 0;

type Storage = [u64; 16];
type Data = [u64; 32];

records! {
    Header = "rdma_ucm_cmd_hdr", 8 { cmd: u32, r#in: u16, out: u16, }
    CreateId = "rdma_ucm_create_id", 24 {
        uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5],
    }
    DestroyId = "rdma_ucm_destroy_id", 16 { response: u64, id: u32, reserved: u32, }
    Bind = "rdma_ucm_bind", 136 { id: u32, addr_size: u16, reserved: u16, addr: Storage, }
    ResolveAddr = "rdma_ucm_resolve_addr", 272 {
        id: u32, timeout_ms: u32, src_size: u16, dst_size: u16, reserved: u32, src_addr: Storage,
        dst_addr: Storage,
    }
    ResolveRoute = "rdma_ucm_resolve_route", 8 { id: u32, timeout_ms: u32, }
    Query = "rdma_ucm_query", 16 { response: u64, id: u32, option: u32, }
    Addresses = "rdma_ucm_query_addr_resp", 280 {
        node_guid: u64, port_num: u8, reserved: u8, pkey: u16, src_size: u16, dst_size: u16,
        src_addr: Storage, dst_addr: Storage, ibdev_index: u32, reserved1: u32,
    }
    Parameters = "rdma_ucm_conn_param", 272 {
        qp_num: u32, qkey: u32, private_data: Data, private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    Datagram = "rdma_ucm_ud_param", 304 {
        qp_num: u32, qkey: u32, ah_attr: AhPath, private_data: Data, private_data_len: u8,
        reserved: [u8; 7],
    }
    Connect = "rdma_ucm_connect", 288 {
        conn_param: Parameters, id: u32, reserved: u32, ece: [u32; 2],
    }
    Listen = "rdma_ucm_listen", 8 { id: u32, backlog: u32, }
    Accept = "rdma_ucm_accept", 296 {
        uid: u64, conn_param: Parameters, id: u32, reserved: u32, ece: [u32; 2],
    }
    Reject = "rdma_ucm_reject", 264 {
        id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: Data,
    }
    Disconnect = "rdma_ucm_disconnect", 4 { id: u32, }
    InitQpAttr = "rdma_ucm_init_qp_attr", 16 { response: u64, id: u32, qp_state: u32, }
    QpAttr = "ib_uverbs_qp_attr", 144 {
        qp_attr_mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: AhPath, alt_ah_attr: AhPath, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, pkey_index: u16,
        alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5],
    }
    JoinGroup = "rdma_ucm_join_mcast", 152 {
        response: u64, uid: u64, id: u32, addr_size: u16, join_flags: u16, addr: Storage,
    }
    GetEvent = "rdma_ucm_get_event", 8 { response: u64, }
    Event = "rdma_ucm_event_resp", 336 {
        uid: u64, id: u32, event: u32, status: i32, param: [[u32; 19]; 4], reserved: u32,
        ece: [u32; 2],
    }
    SetOption = "rdma_ucm_set_option", 24 {
        optval: u64, id: u32, level: u32, optname: u32, optlen: u32,
    }
    MigrateId = "rdma_ucm_migrate_id", 16 { response: u64, id: u32, fd: u32, }
}

/// Private data as a command has it, and its length.
pub fn data(bytes: &[u8]) -> (Data, u8) {
    let mut data = Data::default();
    data.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    (data, bytes.len() as u8)
}

impl Event {
    /// Its parameters, if it is a connection's.
    pub fn connection(&self) -> Parameters {
        Parameters::read_from_prefix(self.param.as_bytes()).map(|it| it.0).unwrap_or_default()
    }

    /// Its parameters, if it is a datagram service's or a group's.
    pub fn datagram(&self) -> Datagram {
        zerocopy::transmute!(self.param)
    }

    /// Its private data.
    pub fn data(&self, purpose: Purpose) -> Vec<u8> {
        let (data, len) = match (purpose, self.connection(), self.datagram()) {
            (Purpose::Connection, it, _) => (it.private_data, it.private_data_len),
            (_, _, it) => (it.private_data, it.private_data_len),
        };
        data.as_bytes()[..len.into()].into()
    }
}

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_IB: u16 = 27;

/// An address as `sockaddr_in`, `sockaddr_in6` or `sockaddr_ib`, and its size.
pub fn encode(address: &Address, purpose: Purpose, pkey: u16) -> (Storage, u16) {
    let port = address.port().to_be_bytes();
    let bytes = match address {
        Address::Ip(SocketAddr::V4(it)) => {
            [&AF_INET.to_ne_bytes()[..], &port, &it.ip().octets(), &[0; 8]].concat()
        }
        Address::Ip(SocketAddr::V6(it)) => {
            let scope = it.scope_id().to_ne_bytes();
            [&AF_INET6.to_ne_bytes()[..], &port, &[0; 4], &it.ip().octets(), &scope].concat()
        }
        Address::Gid(gid, port) => {
            // The mask says which bits of the service ID count. Linux chooses the others.
            let mask = if *port == 0 { !0xffff } else { u64::MAX };
            let [id, mask] = [purpose.service_id(address), mask].map(u64::to_be_bytes);
            let (family, pkey) = (AF_IB.to_ne_bytes(), pkey.to_be_bytes());
            [&family[..], &pkey, &[0; 4], &gid.0, &id, &mask, &[0; 8]].concat()
        }
    };
    let mut storage = Storage::default();
    storage.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
    (storage, bytes.len() as u16)
}

/// Undoes [`encode`]. An address of no family is the unspecified one.
pub fn decode(storage: &Storage) -> Address {
    fn at<const N: usize>(storage: &Storage, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| storage.as_bytes()[offset + index])
    }
    let port = u16::from_be_bytes(at(storage, 2));
    match u16::from_ne_bytes(at(storage, 0)) {
        AF_INET => (at::<4>(storage, 4), port).into(),
        AF_IB => Address::Gid(Gid(at(storage, 8)), u16::from_be_bytes(at(storage, 30))),
        _ => {
            let (ip, scope) = (Ipv6Addr::from(at::<16>(storage, 8)), at(storage, 24));
            SocketAddrV6::new(ip, port, 0, u32::from_ne_bytes(scope)).into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sort_of_address_has_its_size_and_comes_back() {
        for (text, size) in
            [("192.0.2.1:7471", 16), ("[fe80::1%3]:1", 28), ("gid:[fe80::2]:258", 48)]
        {
            let address: Address = text.parse().unwrap();
            let (storage, len) = encode(&address, Purpose::Connection, 0xffff);
            assert_eq!((decode(&storage), len), (address, size));
        }
        let (storage, _) = encode(&Address::Gid(Gid::default(), 258), Purpose::Connection, 0xffff);
        assert_eq!(storage.as_bytes()[24..32], [0, 0, 0, 0, 0x01, 0x3f, 1, 2]);
    }
}
