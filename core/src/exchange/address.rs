//! Where a server is.

use core::fmt;
use core::net::{Ipv4Addr, Ipv6Addr};
use core::ops::RangeInclusive;
use core::str::FromStr;

use crate::{Endpoint, Error, Gid, Lid, LinkLayer, Psn, Qpn, Quantity, Result};

/// The queue pairs that a client tries if it is told of none. 0 and 1 are for management.
const SEARCHED: RangeInclusive<u32> = 2..=2047;
/// Those above are multicast groups.
const UNICAST_LIDS: RangeInclusive<u32> = 1..=0xbfff;
/// The one above stands for a multicast group.
const MAX_QPN: u32 = 0xff_fffe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
enum Port {
    Lid(Lid),
    Gid(Gid),
}

/// A server's port, and perhaps the number of its [`Exchange`](super::Exchange)'s queue pair.
///
/// Without the number, a client tries each up to 2047. That finds a server whose card this crate
/// brought up, because a datagram queue pair there gets the lowest free number. A kernel may give
/// any, so a server on top of one must tell its clients.
///
/// As text it is a LID, a GID or an IPv4 address, and then perhaps a slash and the number. Numbers
/// are decimal, or hexadecimal after `0x`.
///
/// ```
/// use bareverbs::{Lid, Qpn, exchange::Address};
///
/// assert_eq!("5".parse(), Ok(Address::lid(Lid(5))));
/// assert_eq!("0x5/72".parse(), Ok(Address::lid(Lid(5)).qpn(Qpn(72))));
/// assert_eq!("192.0.2.1/2".parse::<Address>()?.to_string(), "::ffff:192.0.2.1/0x000002");
/// # Ok::<(), bareverbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Address {
    port: Port,
    qpn: Option<Qpn>,
    mac: Option<[u8; 6]>,
}

impl Address {
    /// A server on InfiniBand.
    pub const fn lid(lid: Lid) -> Self {
        Self { port: Port::Lid(lid), qpn: None, mac: None }
    }

    /// A server on Ethernet.
    pub const fn gid(gid: Gid) -> Self {
        Self { port: Port::Gid(gid), qpn: None, mac: None }
    }

    /// Names the queue pair, which saves the search for it.
    #[must_use]
    pub const fn qpn(self, qpn: Qpn) -> Self {
        Self { qpn: Some(qpn), ..self }
    }

    /// Names the next hop's Ethernet address, as [`Path::mac`](crate::Path::mac) does. The text
    /// form leaves it out.
    #[must_use]
    pub const fn mac(self, mac: [u8; 6]) -> Self {
        Self { mac: Some(mac), ..self }
    }

    pub(super) fn of(endpoint: &Endpoint, link: LinkLayer) -> Self {
        let port = match link {
            LinkLayer::InfiniBand => Port::Lid(endpoint.lid),
            LinkLayer::Ethernet => Port::Gid(endpoint.gid),
        };
        Self { port, qpn: Some(endpoint.qpn), mac: endpoint.mac }
    }

    /// As much of an endpoint as a path is made from.
    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        let (lid, gid) = match self.port {
            Port::Lid(lid) => (unicast(lid.0.into())?, Gid::default()),
            Port::Gid(gid) if gid.is_multicast() => {
                return Err(Error::Invalid("a server's GID cannot be a multicast group's"));
            }
            Port::Gid(gid) => (Lid(0), gid),
        };
        Ok(Endpoint { mac: self.mac, ..Endpoint::new(lid, gid, Qpn(0), Psn(0)) })
    }

    /// The queue pairs that may be the server's.
    pub(super) fn candidates(&self) -> Result<RangeInclusive<u32>> {
        let Some(Qpn(qpn)) = self.qpn else { return Ok(SEARCHED) };
        Quantity::QueueNumber.within(qpn, (*SEARCHED.start()).into(), MAX_QPN).map(|()| qpn..=qpn)
    }
}

fn unicast(lid: u32) -> Result<Lid> {
    let error = Error::Invalid("a server's LID lies from 1 to 0xbfff");
    UNICAST_LIDS.contains(&lid).then_some(Lid(lid as u16)).ok_or(error)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Port::Lid(lid) => write!(f, "{lid}")?,
            Port::Gid(gid) => write!(f, "{gid}")?,
        }
        self.qpn.map_or(Ok(()), |qpn| write!(f, "/{qpn}"))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        fn number(text: &str) -> Result<u32> {
            let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
            hex.map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16)).or(Err(
                Error::Invalid("an address is a LID, a GID or an IPv4 address, and perhaps /QPN"),
            ))
        }
        let (port, qpn) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let port = port.trim();
        let ip = port.parse::<Ipv6Addr>().or(port.parse().map(|v4: Ipv4Addr| v4.to_ipv6_mapped()));
        let mut address = match ip {
            Ok(ip) => Self::gid(ip.into()),
            Err(_) => Self::lid(unicast(number(port)?)?),
        };
        address.qpn = qpn.map(|qpn| number(qpn.trim()).map(Qpn)).transpose()?;
        address.endpoint().and(address.candidates()).map(|_| address)
    }
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn what_is_shown_is_read_back_however_it_is_typed() {
        for text in ["7", " 0XA / 0xAb \r\n", "FE80::1/2", "192.0.2.1", "49151/16777214"] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string().parse(), Ok(address));
        }
        assert_eq!(" 0XA / 0xAb \r\n".parse(), Ok(Address::lid(Lid(10)).qpn(Qpn(0xab))));
    }

    #[test]
    fn a_refusal_says_what_an_address_is() {
        for (text, cause) in [
            ("", "a LID, a GID or"),
            ("host", "a LID, a GID or"),
            ("5/", "a LID, a GID or"),
            ("5/6/7", "a LID, a GID or"),
            ("0", "from 1 to 0xbfff"),
            ("0xc000", "from 1 to 0xbfff"),
            ("65541", "from 1 to 0xbfff"),
            ("ff12::1", "multicast"),
            ("5/1", "least allowed is 2"),
            ("5/0xffffff", "most allowed is 16777214"),
        ] {
            let refusal = text.parse::<Address>().unwrap_err().to_string();
            assert!(refusal.contains(cause), "{text}: {refusal}");
        }
    }
}
