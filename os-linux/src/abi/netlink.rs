//! The few netlink messages that uverbs needs beside it: whether the kernel copies pinned pages on
//! fork, the interfaces and their addresses, and the route and the neighbour that lead to a peer.

use std::iter;
use std::mem::offset_of;
use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::records;

records! {
    Header = "nlmsghdr", 16 {
        nlmsg_len: u32, nlmsg_type: u16, nlmsg_flags: u16, nlmsg_seq: u32, nlmsg_pid: u32,
    }
    Attribute = "nlattr", 4 { nla_len: u16, nla_type: u16, }
    RouteMessage = "rtmsg", 12 {
        rtm_family: u8, rtm_dst_len: u8, rtm_src_len: u8, rtm_tos: u8, rtm_table: u8,
        rtm_protocol: u8, rtm_scope: u8, rtm_type: u8, rtm_flags: u32,
    }
    NeighbourMessage = "ndmsg", 12 {
        ndm_family: u8, ndm_pad1: u8, ndm_pad2: u16, ndm_ifindex: u32, ndm_state: u16,
        ndm_flags: u8, ndm_type: u8,
    }
    LinkMessage = "ifinfomsg", 16 {
        ifi_family: u8, __ifi_pad: u8, ifi_type: u16, ifi_index: u32, ifi_flags: u32,
        ifi_change: u32,
    }
    AddressMessage = "ifaddrmsg", 8 {
        ifa_family: u8, ifa_prefixlen: u8, ifa_flags: u8, ifa_scope: u8, ifa_index: u32,
    }
}

const ALIGN: usize = 4;
/// The flag of every request.
const REQUEST: u16 = 1;
/// The type of the message that ends a list.
const DONE: u16 = 3;

fn request(
    nlmsg_type: u16,
    body: impl IntoBytes + Immutable,
    attributes: &[(u16, &[u8])],
) -> Vec<u8> {
    let mut rest = body.as_bytes().to_vec();
    for &(nla_type, value) in attributes {
        let nla_len = (size_of::<Attribute>() + value.len()) as u16;
        rest.extend(Attribute { nla_len, nla_type }.as_bytes().iter().chain(value));
        rest.resize(rest.len().next_multiple_of(ALIGN), 0);
    }
    let nlmsg_len = (size_of::<Header>() + rest.len()) as u32;
    let header = Header { nlmsg_len, nlmsg_type, nlmsg_flags: REQUEST, ..Default::default() };
    [header.as_bytes(), &rest].concat()
}

/// A request for every object of a kind.
fn list_request(nlmsg_type: u16, body: impl IntoBytes + Immutable) -> Vec<u8> {
    const DUMP: u16 = 0x300;
    let mut message = request(nlmsg_type, body, &[]);
    let flags = &mut message[offset_of!(Header, nlmsg_flags)..][..size_of::<u16>()];
    flags.copy_from_slice((REQUEST | DUMP).as_bytes());
    message
}

/// Each message of an answer, with its header.
fn messages(mut answer: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(answer).ok()?;
        let end = (header.nlmsg_len as usize).max(size_of::<Header>());
        let message = answer.get(..end)?;
        answer = answer.get(end.next_multiple_of(ALIGN)..).unwrap_or_default();
        Some((header, message))
    })
}

/// Whether a list has its end, and did not change while the kernel made it.
pub fn is_whole_list(answer: &[u8]) -> bool {
    const INTERRUPTED: u16 = 0x10;
    messages(answer).all(|(header, _)| header.nlmsg_flags & INTERRUPTED == 0)
        && messages(answer).any(|(header, _)| header.nlmsg_type == DONE)
}

/// The body and the attributes of each object in a list.
fn listed<Body: FromBytes>(answer: &[u8]) -> impl Iterator<Item = (Body, &[u8])> {
    messages(answer).take_while(|(it, _)| it.nlmsg_type != DONE).filter_map(|(_, it)| reply(it))
}

/// The body and the attributes of a reply, unless it is a refusal or is cut short.
fn reply<Body: FromBytes>(bytes: &[u8]) -> Option<(Body, &[u8])> {
    const ERROR: u16 = 2;
    let (header, _) = Header::read_from_prefix(bytes).ok()?;
    let payload = bytes.get(size_of::<Header>()..header.nlmsg_len as usize)?;
    Body::read_from_prefix(payload).ok().filter(|_| header.nlmsg_type != ERROR)
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    /// The top two bits of a type are flags.
    const TYPE: u16 = 0x3fff;
    iter::from_fn(|| {
        let (header, _) = Attribute::read_from_prefix(attributes).ok()?;
        let end = usize::from(header.nla_len);
        let value = attributes.get(size_of::<Attribute>()..end)?;
        attributes = attributes.get(end.next_multiple_of(ALIGN)..).unwrap_or_default();
        Some((header.nla_type & TYPE, value))
    })
    .find_map(|(kind, value)| (kind == wanted).then_some(value))
}

fn value<T: FromBytes>(attributes: &[u8], wanted: u16) -> Option<T> {
    T::read_from_bytes(find(attributes, wanted)?).ok()
}

/// An address's family and bytes.
fn encode(address: IpAddr) -> (u8, Vec<u8>) {
    const INET: u8 = 2;
    const INET6: u8 = 10;
    match address {
        IpAddr::V4(address) => (INET, address.octets().into()),
        IpAddr::V6(address) => (INET6, address.octets().into()),
    }
}

fn decode(address: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(address).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(address).map(IpAddr::from)).ok()
}

/// The RDMA subsystem's family of requests.
const NLDEV: u16 = 5 << 10;

/// Asks for the character device of uverbs. The kernel first loads `ib_uverbs` if it has to
/// (`ib_get_client_nl_info`), for any user.
pub fn ask_uverbs() -> Vec<u8> {
    const GET_CHARDEV: u16 = 15;
    const CHARDEV_TYPE: u16 = 69;
    request(NLDEV | GET_CHARDEV, (), &[(CHARDEV_TYPE, b"uverbs\0")])
}

/// Asks the RDMA subsystem about itself.
pub fn ask_system() -> Vec<u8> {
    const SYS_GET: u16 = 6;
    request(NLDEV | SYS_GET, (), &[])
}

/// Whether the answer to [`ask_system`] promises that fork copies pinned pages for the child.
pub fn copies_on_fork(answer: &[u8]) -> bool {
    const COPY_ON_FORK: u16 = 93;
    reply::<()>(answer).and_then(|((), all)| value::<u8>(all, COPY_ON_FORK)) == Some(1)
}

/// Where the first hop to an address ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// On this machine.
    Local,
    /// At the address itself.
    Direct,
    Gateway(IpAddr),
}

/// Asks for the route that leaves by `interface`.
pub fn ask_route(from: IpAddr, to: IpAddr, interface: u32) -> Vec<u8> {
    const GET_ROUTE: u16 = 26;
    const DESTINATION: u16 = 1;
    const SOURCE: u16 = 2;
    const INTERFACE: u16 = 4;
    let ((rtm_family, to), (_, from)) = (encode(to), encode(from));
    let bits = 8 * to.len() as u8;
    let body =
        RouteMessage { rtm_family, rtm_dst_len: bits, rtm_src_len: bits, ..Default::default() };
    request(
        GET_ROUTE,
        body,
        &[(DESTINATION, &to), (SOURCE, &from), (INTERFACE, interface.as_bytes())],
    )
}

pub fn hop(answer: &[u8]) -> Option<Hop> {
    const LOCAL: u8 = 2;
    const GATEWAY: u16 = 5;
    /// A gateway of the other IP version, after its family.
    const VIA: u16 = 18;
    let (route, all) = reply::<RouteMessage>(answer)?;
    let via = || find(all, VIA)?.get(size_of::<u16>()..);
    let gateway = find(all, GATEWAY).or_else(via).and_then(decode);
    Some(if route.rtm_type == LOCAL {
        Hop::Local
    } else {
        gateway.map_or(Hop::Direct, Hop::Gateway)
    })
}

/// Asks for an entry of the neighbour table.
pub fn ask_neighbour(address: IpAddr, ndm_ifindex: u32) -> Vec<u8> {
    const GET_NEIGHBOUR: u16 = 30;
    const DESTINATION: u16 = 1;
    let (ndm_family, address) = encode(address);
    let body = NeighbourMessage { ndm_family, ndm_ifindex, ..Default::default() };
    request(GET_NEIGHBOUR, body, &[(DESTINATION, &address)])
}

/// The neighbour's address, which the kernel gives only while it is valid.
pub fn neighbour(answer: &[u8]) -> Option<[u8; 6]> {
    const LINK_ADDRESS: u16 = 2;
    value(reply::<NeighbourMessage>(answer)?.1, LINK_ADDRESS)
}

/// A network interface.
#[derive(Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mac: Option<[u8; 6]>,
    /// Its VLAN, if it is a VLAN interface.
    pub vlan: Option<u16>,
    /// The interface that it was made on, if that is in the same namespace.
    pub parent: Option<u32>,
    /// The bond or the bridge that it is part of.
    pub master: Option<u32>,
}

/// Asks for every network interface.
pub fn ask_links() -> Vec<u8> {
    const GET_LINK: u16 = 18;
    list_request(GET_LINK, LinkMessage::default())
}

pub fn links(answer: &[u8]) -> Vec<Link> {
    const ADDRESS: u16 = 1;
    const NAME: u16 = 3;
    const PARENT: u16 = 5;
    const MASTER: u16 = 10;
    const LINK_INFO: u16 = 18;
    const PARENT_NAMESPACE: u16 = 37;
    const KIND: u16 = 1;
    const KIND_DATA: u16 = 2;
    const VLAN_ID: u16 = 1;
    let link = |(link, all): (LinkMessage, _)| {
        let info = find(all, LINK_INFO).filter(|info| find(info, KIND) == Some(b"vlan\0"));
        Some(Link {
            index: link.ifi_index,
            name: String::from_utf8_lossy(find(all, NAME)?.strip_suffix(b"\0")?).into(),
            mac: value(all, ADDRESS),
            vlan: info.and_then(|info| value(find(info, KIND_DATA)?, VLAN_ID)),
            parent: value(all, PARENT).filter(|_| find(all, PARENT_NAMESPACE).is_none()),
            master: value(all, MASTER),
        })
    };
    listed(answer).filter_map(link).collect()
}

/// Asks for every IP address.
pub fn ask_addresses() -> Vec<u8> {
    const GET_ADDRESS: u16 = 22;
    list_request(GET_ADDRESS, AddressMessage::default())
}

/// Each address, after the index of its interface.
pub fn addresses(answer: &[u8]) -> Vec<(u32, IpAddr)> {
    /// On a point-to-point link this is the other end, and only `LOCAL` is ours.
    const ADDRESS: u16 = 1;
    const LOCAL: u16 = 2;
    let address = |(message, all): (AddressMessage, _)| {
        Some((message.ifa_index, decode(find(all, LOCAL).or(find(all, ADDRESS))?)?))
    };
    listed(answer).filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_answer_that_says_so_means_that_fork_copies() {
        let answer = request(5126, (), &[(66, &[1]), (93, &[1])]);
        assert!(copies_on_fork(&answer));
        assert!((0..answer.len()).all(|end| !copies_on_fork(&answer[..end])));
        assert!(!copies_on_fork(&request(5126, (), &[(66, &[1])])));
        assert!(!copies_on_fork(&request(5126, (), &[(93, &[0])])));
        assert!(!copies_on_fork(&request(2, (), &[(93, &[1])])));
    }

    #[test]
    fn an_attribute_of_no_length_ends_the_search() {
        assert_eq!(find(&[0; 64], 1), None);
    }

    #[test]
    fn only_a_vlan_interface_has_a_vlan() {
        let nest = |attributes: &[(u16, &[u8])]| request(0, (), attributes).split_off(16);
        let interface = |kind: &[u8]| {
            let info = nest(&[(1, kind), (0x8002, &nest(&[(1, 77u16.as_bytes())]))]);
            let all = [(1, &[2; 6][..]), (3, b"eth0\0"), (18, &info)];
            let link = links(&request(16, LinkMessage::default(), &all)).pop()?;
            Some((link.mac?, link.vlan))
        };
        assert_eq!(interface(b"vlan\0"), Some(([2; 6], Some(77))));
        assert_eq!(interface(b"bond\0"), Some(([2; 6], None)));
    }
}
