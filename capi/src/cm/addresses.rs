//! Socket addresses, of IP and of InfiniBand.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, UdpSocket};

use bareverbs::connect::Address;
use libc::{AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

use crate::abi::*;
use crate::call::{Fault, Result};

pub const AF_IB: i32 = 27;

/// A program's pointer to a socket address. It is null, or has the size that its family says.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer(pub *const sockaddr);

impl Pointer {
    /// One with no family is no address.
    pub fn read(self) -> Result<Option<Address>> {
        // SAFETY: as the type says.
        unsafe {
            Ok(Some(match self.0.as_ref().map_or(0, |it| it.sa_family.into()) {
                0 => return Ok(None),
                AF_INET => {
                    let it = self.0.cast::<sockaddr_in>().read_unaligned();
                    SocketAddrV4::new(
                        u32::from_be(it.sin_addr.s_addr).into(),
                        u16::from_be(it.sin_port),
                    )
                    .into()
                }
                AF_INET6 => {
                    let it = self.0.cast::<sockaddr_in6>().read_unaligned();
                    SocketAddrV6::new(
                        it.sin6_addr.s6_addr.into(),
                        u16::from_be(it.sin6_port),
                        0,
                        it.sin6_scope_id,
                    )
                    .into()
                }
                AF_IB => {
                    let it = self.0.cast::<sockaddr_ib>().read_unaligned();
                    Address::Gid(it.sib_addr.into(), u64::from_be(it.sib_sid) as u16)
                }
                family => {
                    return Err(Fault::new(
                        libc::EAFNOSUPPORT,
                        format!("there is no address family {family} here"),
                    ));
                }
            }))
        }
    }

    pub fn required(self) -> Result<Address> {
        self.read()?.ok_or(Fault::invalid("the address is a null pointer, or has no family"))
    }
}

/// C's form of an address in that port space, and its size.
pub fn write(address: &Address, space: u32) -> (sockaddr_storage, socklen_t) {
    fn store<T>(value: T) -> (sockaddr_storage, socklen_t) {
        let mut storage = rdma_route::default().source;
        // SAFETY: it has the size and the alignment for any socket address.
        unsafe { (&raw mut storage).cast::<T>().write(value) };
        (storage, size_of::<T>() as socklen_t)
    }
    match *address {
        Address::Ip(SocketAddr::V4(it)) => store(sockaddr_in {
            sin_family: AF_INET as _,
            sin_port: it.port().to_be(),
            sin_addr: libc::in_addr { s_addr: it.ip().to_bits().to_be() },
            sin_zero: [0; 8],
        }),
        Address::Ip(SocketAddr::V6(it)) => store(sockaddr_in6 {
            sin6_family: AF_INET6 as _,
            sin6_port: it.port().to_be(),
            sin6_flowinfo: 0,
            sin6_addr: libc::in6_addr { s6_addr: it.ip().octets() },
            sin6_scope_id: it.scope_id(),
        }),
        Address::Gid(gid, port) => store(sockaddr_ib {
            sib_family: AF_IB as _,
            sib_pkey: 0xffff,
            sib_addr: gid.into(),
            sib_sid: (u64::from(space) << 16 | u64::from(port)).to_be(),
            sib_sid_mask: u64::MAX,
            ..Default::default()
        }),
    }
}

pub fn ip_of(address: &Address) -> Option<IpAddr> {
    if let Address::Ip(it) = address { Some(it.ip()) } else { None }
}

/// As Linux has it, a peer at no address is this machine (`cma_resolve_loopback`).
pub fn or_loopback(address: Address) -> Address {
    match ip_of(&address).filter(|_| address.is_unspecified()) {
        Some(IpAddr::V4(_)) => (IpAddr::from(Ipv4Addr::LOCALHOST), address.port()).into(),
        Some(IpAddr::V6(_)) => (IpAddr::from(Ipv6Addr::LOCALHOST), address.port()).into(),
        None => address,
    }
}

/// Whether an address is one of this machine's. Binding a socket tells, and sends nothing.
pub fn is_local(mut address: SocketAddr) -> bool {
    address.set_port(0);
    address.ip().is_loopback() || UdpSocket::bind(address).is_ok()
}

/// The local address that the route to a peer starts at. Connecting a UDP socket sends nothing either.
pub fn source_for(mut peer: SocketAddr) -> IpAddr {
    let any = if peer.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    peer.set_port(peer.port().max(1));
    let found =
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(peer).and(socket.local_addr()));
    found.map_or(any, |it| it.ip())
}
