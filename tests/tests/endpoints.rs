//! What two ends agree on through their endpoints, on RoCE, and the forms that an endpoint travels in.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bareverbs::{
    Cq, Device, Endpoint, Error, GidKind, Lid, Mtu, Pd, Profile, Psn, QpAttributes, QpConfig, Qpn,
    QueuePair, Request,
};
use bareverbs_model::{Fabric, Model};

const PATIENCE: Duration = Duration::from_secs(5);
/// Indices in the GID table of our own bnxt_re driver.
const LINK_LOCAL_V1: u16 = 0;
const LINK_LOCAL_V2: u16 = 1;
const IPV4_V1: u16 = 2;
const IPV4_V2: u16 = 3;

struct End {
    qp: QueuePair,
    cq: Cq,
    pd: Pd,
}

/// An end on each of two RoCE cards, with that GID index or the default.
fn ends(indices: [Option<u16>; 2]) -> [End; 2] {
    let fabric = Fabric::new();
    [0, 1].map(|n| {
        let profile = Profile::small().ipv4(Some(Ipv4Addr::new(192, 0, 2, 1 + n)));
        let host = fabric.add(Model::BnxtRe).unwrap().host().unwrap();
        let device = Device::open_with(host, &profile).unwrap();
        device.wait_until_active(1, PATIENCE).unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        let config = QpConfig::reliable();
        let config = indices[usize::from(n)].map_or(config, |index| config.gid_index(index));
        End { qp: pd.create_qp(&cq, &cq, config).unwrap(), cq, pd }
    })
}

impl End {
    fn connect(&self, peer: &Self) -> Result<(), Error> {
        self.qp.connect(&Endpoint::from_bytes(&peer.qp.endpoint()?.to_bytes())?)
    }

    fn version(&self) -> GidKind {
        let route = self.qp.query().unwrap().1.path.unwrap().route.unwrap();
        self.pd.device().gid(1, route.gid_index).unwrap().unwrap().kind
    }
}

#[test]
fn both_ends_use_the_latest_roce_version_that_both_have() {
    for (indices, version) in [
        ([None, None], GidKind::RoceV2),
        ([Some(IPV4_V2), None], GidKind::RoceV2),
        ([Some(IPV4_V1), None], GidKind::RoceV1),
        ([None, Some(IPV4_V1)], GidKind::RoceV1),
    ] {
        let [mut a, mut b] = ends(indices);
        assert_eq!((a.connect(&b), b.connect(&a)), (Ok(()), Ok(())));
        assert_eq!([a.version(), b.version()], [version; 2], "{indices:?}");
        b.qp.post_recv(0, b.pd.create_pool(1, 8).unwrap().take().unwrap()).unwrap();
        let message = a.pd.create_pool(1, 8).unwrap().take_with(b"hello").unwrap();
        a.qp.post_send(Request::send(message)).unwrap();
        a.cq.wait(PATIENCE).unwrap().check().unwrap();
        assert_eq!(b.cq.wait(PATIENCE).unwrap().success().unwrap().data(), b"hello");
    }
}

#[test]
fn ends_with_no_roce_version_in_common_both_refuse_by_name() {
    let [a, b] = ends([Some(IPV4_V1), Some(IPV4_V2)]);
    let refusal = |outcome: Result<(), Error>| outcome.unwrap_err().to_string();
    assert!(refusal(a.connect(&b)).contains("the peer's GID is RoCE v2 and ours is v1"));
    assert!(refusal(b.connect(&a)).contains("the peer's GID is RoCE v1 and ours is v2"));

    let [a, b] = ends([Some(IPV4_V1), None]);
    let peer = a.qp.endpoint().unwrap();
    let mut path = b.qp.path_to(&peer).unwrap();
    path.route.as_mut().unwrap().gid_index = IPV4_V2;
    let outcome = b.qp.connect_with(&peer, &QpAttributes::new().path(path));
    assert!(refusal(outcome).contains("the peer's GID is RoCE v1 and ours is v2"));
}

#[test]
fn a_link_local_end_refuses_an_ipv4_peer_by_name() {
    for index in [LINK_LOCAL_V1, LINK_LOCAL_V2] {
        let [a, b] = ends([Some(index), None]);
        let refusal = a.connect(&b).unwrap_err().to_string();
        assert!(refusal.contains("is an IPv4 address, and the other is not"), "{refusal}");
    }
}

#[test]
fn a_peer_that_names_no_roce_version_gets_the_latest() {
    let [a, b] = ends([None, None]);
    let mut bytes = b.qp.endpoint().unwrap().to_bytes();
    bytes[29] = 0;
    a.qp.connect(&Endpoint::from_bytes(&bytes).unwrap()).unwrap();
    assert_eq!(a.version(), GidKind::RoceV2);
}

/// The fields that the first release serialised.
type FirstForm = (u16, [u8; 16], u32, u32, Mtu, u8, Option<[u8; 6]>);

#[test]
fn the_serde_forms_of_the_first_release_still_decode() {
    let gid = Ipv6Addr::LOCALHOST;
    let mut expected = Endpoint::new(Lid(5), gid.into(), Qpn(72), Psn(9));
    (expected.mtu, expected.reads) = (Mtu::B2048, 16);
    let json = r#"{"lid":5,"gid":[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1],"qpn":72,"psn":9,
        "mtu":"B2048","reads":16,"mac":null}"#;
    assert_eq!(serde_json::from_str::<Endpoint>(json).unwrap(), expected);

    // This format has no field names, so one more field would swallow what follows the endpoint.
    let first: FirstForm = (5, gid.octets(), 72, 9, Mtu::B2048, 16, None);
    let mut room = [0; 64];
    let bytes = postcard::to_slice(&(first, 7u8), &mut room).unwrap();
    assert_eq!(postcard::from_bytes(bytes), Ok((expected, 7u8)));
}

#[test]
fn every_serde_form_carries_the_roce_versions() {
    for end in ends([Some(IPV4_V1), None]) {
        let endpoint = end.qp.endpoint().unwrap();
        let json = serde_json::to_string(&endpoint).unwrap();
        assert_eq!(serde_json::from_str::<Endpoint>(&json).unwrap(), endpoint);
        let mut room = [0; 64];
        let bytes = postcard::to_slice(&(endpoint, 7u8), &mut room).unwrap();
        assert_eq!(postcard::from_bytes(bytes), Ok((endpoint, 7u8)));
        let (first, after): (FirstForm, u8) = postcard::from_bytes(bytes).unwrap();
        assert_eq!((first.1, first.2, after), (endpoint.gid.0, endpoint.qpn.0, 7));
    }
}

#[test]
fn the_answer_to_a_multicast_leaves_from_a_gid_of_the_senders_ip_version() {
    let [a, b] = ends([None, None]);
    // Only a completion has a source, so a real datagram comes first.
    let datagram_qp = |end: &End| {
        let cq = end.pd.device().create_cq(32).unwrap();
        let config = QpConfig::datagram(1).gid_index(LINK_LOCAL_V2);
        let qp = end.pd.create_qp(&cq, &cq, config).unwrap();
        qp.activate().unwrap();
        (qp, cq)
    };
    let ((mut from, _sent), (mut to, mut cq)) = (datagram_qp(&a), datagram_qp(&b));
    to.post_recv(0, b.pd.create_pool(1, 8).unwrap().take().unwrap()).unwrap();
    let address = a.pd.create_address(&from.path_to(&to.endpoint().unwrap()).unwrap()).unwrap();
    let message = a.pd.create_pool(1, 8).unwrap().take_with(b"hello").unwrap();
    from.post_send(Request::datagram(message, address.to(to.qpn(), 1))).unwrap();
    let received = cq.wait(PATIENCE).unwrap().success().unwrap();
    let source = received.source();

    let mut header = *received.into_buf().unwrap().route_header();
    header[24..].copy_from_slice(&"ff0e::1".parse::<Ipv6Addr>().unwrap().octets());
    let path = b.pd.device().reply_path(1, source, &header).unwrap();
    assert_eq!(path.route.unwrap().gid_index, LINK_LOCAL_V2);
}
