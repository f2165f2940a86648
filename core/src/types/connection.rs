//! The plain values of the connection manager.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use core::str::FromStr;

use crate::{Error, Gid, Result};

/// Where a service listens, or where a peer is.
///
/// As text it is `192.0.2.1:7471`, `[2001:db8::1]:7471` or `gid:[fe80::2:c903:0:101]:7471`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// An IP address and a port. The ports are RDMA's own, apart from TCP's and UDP's.
    Ip(SocketAddr),
    /// A port's GID and a port number, which need no IP network. Linux calls this `AF_IB`. Its port
    /// numbers are apart from those of `Ip`, and a GID of zero listens on every port of the card.
    Gid(Gid, u16),
}

impl Address {
    /// The port number.
    pub fn port(&self) -> u16 {
        match *self {
            Self::Ip(address) => address.port(),
            Self::Gid(_, port) => port,
        }
    }

    /// The address without its port, as RoCE makes a GID of it.
    pub fn gid(&self) -> Gid {
        match *self {
            Self::Ip(SocketAddr::V4(address)) => address.ip().to_ipv6_mapped().into(),
            Self::Ip(SocketAddr::V6(address)) => (*address.ip()).into(),
            Self::Gid(gid, _) => gid,
        }
    }

    /// Whether it stands for any address of the card.
    pub fn is_unspecified(&self) -> bool {
        Ipv6Addr::from(self.gid()).to_canonical().is_unspecified()
    }

    /// An address of the same sort as this one.
    pub(crate) fn like(&self, gid: Gid, port: u16) -> Self {
        match self {
            Self::Ip(_) => Self::Ip((Ipv6Addr::from(gid).to_canonical(), port).into()),
            Self::Gid(..) => Self::Gid(gid, port),
        }
    }

    /// The same address, as IPv4 if it is an IPv6 address that stands for one.
    pub(crate) fn canonical(self) -> Self {
        if self.gid().is_ipv4() { self.like(self.gid(), self.port()) } else { self }
    }
}

macro_rules! from_socket_addresses {
    ($($type:ty),*) => {$(
        impl From<$type> for Address {
            fn from(address: $type) -> Self {
                Self::Ip(address.into())
            }
        }
    )*};
}

from_socket_addresses!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), ([u8; 4], u16));

impl From<(Gid, u16)> for Address {
    fn from((gid, port): (Gid, u16)) -> Self {
        Self::Gid(gid, port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ip(address) => address.fmt(f),
            Self::Gid(gid, port) => write!(f, "gid:[{}]:{port}", Ipv6Addr::from(gid)),
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let parsed = match text.split_once(':') {
            Some((sort, rest)) if sort.eq_ignore_ascii_case("gid") => {
                rest.parse().map(|it: SocketAddrV6| Self::Gid((*it.ip()).into(), it.port()))
            }
            _ => text.parse().map(Self::Ip),
        };
        parsed.or(Err(Error::Invalid(
            "an address is a number and a port, as in 192.0.2.1:7471, [2001:db8::1]:7471 or gid:[fe80::1]:7471",
        )))
    }
}

/// The choices for a listener and its connections, or for one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Config {
    /// How many requests may wait for a listener, from 1 to 1,024. The default is 128. More are
    /// dropped, and their senders try again.
    pub backlog: u32,
    /// The local address to connect from. By default the route decides.
    pub source: Option<IpAddr>,
    /// With our own driver, the GID of the port that has the peer's IP address. By default the address
    /// is taken for the GID. On InfiniBand an IPv4 address needs it, and a [`source`](Self::source)
    /// in the peer's subnet.
    pub via: Option<Gid>,
    /// The most reads and atomics in flight each way, as far as both cards allow. The default is 16.
    pub reads: u8,
    /// As [`QpAttributes::timeout`](crate::QpAttributes::timeout). The default is 14, or 67 ms.
    pub timeout: u8,
    /// As [`QpAttributes::retries`](crate::QpAttributes::retries). The default is 7.
    pub retries: u8,
    /// As [`QpAttributes::rnr_timer`](crate::QpAttributes::rnr_timer). The default is 12, or 0.64 ms.
    pub rnr_timer: u8,
    /// As [`QpAttributes::rnr_retries`](crate::QpAttributes::rnr_retries). The default is 7: no limit.
    pub rnr_retries: u8,
    /// The traffic class, or with IPv4 the type of service. The end that connects chooses it.
    pub traffic_class: u8,
}

macro_rules! setters {
    ($($name:ident: $type:ty),*) => {$(
        #[doc = concat!("Sets [`", stringify!($name), "`](#structfield.", stringify!($name), ").")]
        pub fn $name(self, $name: $type) -> Self {
            Self { $name: $name.into(), ..self }
        }
    )*};
}

impl Config {
    /// Linux's own limit, unless `net.rdma_ucm.max_backlog` has been changed.
    pub(crate) const MAX_BACKLOG: u32 = 1024;

    /// The defaults, which are those of [`QpControl::connect`](crate::QpControl::connect).
    pub const fn new() -> Self {
        Self {
            backlog: 128,
            source: None,
            via: None,
            reads: 16,
            timeout: 14,
            retries: 7,
            rnr_timer: 12,
            rnr_retries: 7,
            traffic_class: 0,
        }
    }

    setters!(backlog: u32, source: IpAddr, via: Gid, reads: u8, timeout: u8, retries: u8);
    setters!(rnr_timer: u8, rnr_retries: u8, traffic_class: u8);
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Why an attempt to connect, to find a service or to join a group has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Refusal {
    /// The peer's card has no listener for that address and port.
    #[error("nobody listens at that address and port")]
    NobodyListens,
    /// The address was not found on the network, or the subnet administrator has no path to it.
    #[error("there is no route to that address")]
    NoRoute,
    /// The peer has not answered.
    #[error("the peer did not answer")]
    NoAnswer,
    /// InfiniBand's subnet administrator has not answered.
    #[error("the subnet administrator did not answer; start a subnet manager such as opensm")]
    NoAdministrator,
    /// The peer's program has refused, and may have said why in its data.
    #[error("the peer's program refused")]
    Rejected,
    /// The peer stopped waiting.
    #[error("the peer gave up")]
    Abandoned,
    /// Any other reason of InfiniBand's REJ message, by its number.
    #[error("the peer refused: {} (reason {})", reason(*.0), .0)]
    Other(u16),
}

impl Refusal {
    /// What a REJ message means (IBTA volume 1, section 12.6.7.2).
    #[doc(hidden)]
    pub fn of_reason(reason: u16) -> Self {
        match reason {
            4 | 6 => Self::Abandoned,
            8 => Self::NobodyListens,
            28 => Self::Rejected,
            other => Self::Other(other),
        }
    }

    /// What the status of a SIDR_REP message means (section 12.11.2).
    #[doc(hidden)]
    pub fn of_status(status: u8) -> Self {
        match status {
            1 => Self::NobodyListens,
            2 => Self::Rejected,
            3 => Self::Other(1),
            _ => Self::Other(5),
        }
    }
}

fn reason(reason: u16) -> &'static str {
    match reason {
        1 | 3 | 27 => "it has run out of queue pairs or other resources",
        5 | 31 | 35 => "it does not support the request",
        9 => "its service has another transport",
        10 => "it still has an earlier connection with this queue pair",
        12..=17 | 32 => "it does not accept the path",
        24 | 25 => "its service is at another port",
        26 => "it does not accept the MTU",
        _ => "it does not accept the request",
    }
}

/// What our own connection manager has dropped or repeated since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets of a wrong size, version or kind, or with impossible contents.
    pub malformed: u64,
    /// Packets for a connection that does not exist, or that is another peer's.
    pub stray: u64,
    /// Requests that had come before.
    pub duplicates: u64,
    /// Requests that met a full backlog, or found no memory.
    pub overflows: u64,
    /// Our own messages that were sent again for want of an answer.
    pub retries: u64,
}
