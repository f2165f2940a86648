//! A refusal, a connection and its end, and what the connection manager's messages must say of them.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bareverbs::connect::{Config, State};
use bareverbs::{Device, LinkLayer, QpConfig};

const PORT: u16 = 7471;

pub const FIELDS: [&str; 12] = [
    "infiniband.mad.attributeid",
    "_ws.expert.message",
    "infiniband.pathrecord.dlid",
    "infiniband.cm.req.serviceid.dport",
    "infiniband.cm.req.ip_cm.ipv",
    "infiniband.cm.req.localqpn",
    "infiniband.cm.req.startpsn",
    "infiniband.cm.req.pppmtu",
    "infiniband.cm.rej.reason",
    "infiniband.cm.rep.localqpn",
    "infiniband.cm.rep.startpsn",
    "infiniband.cm.rep.rnrretrcount",
];

/// A message's attribute, and some of its fields by the last words of their names.
pub type Message = (u32, Vec<(&'static str, u32)>);

/// Services both cards until `ready` has a value.
fn drive<T>(
    devices: &[Device; 2],
    mut ready: impl FnMut() -> bareverbs::Result<Option<T>>,
) -> Result<T> {
    for _ in 0..100 {
        devices.iter().try_for_each(Device::service)?;
        if let Some(value) = ready()? {
            return Ok(value);
        }
        devices[0].clock().pause(Duration::from_micros(100));
    }
    bail!("the connection manager is stuck")
}

pub fn run(devices @ [client, server]: &[Device; 2]) -> Result<Vec<Message>> {
    let qp = |device: &Device| {
        let cq = device.create_cq(32)?;
        device.create_pd()?.create_qp(&cq, &cq, QpConfig::reliable())
    };
    // So that the two QPs' numbers differ.
    let (ours, _spare, theirs) = (qp(client)?, qp(server)?, qp(server)?);
    let (ip, port): (IpAddr, _) =
        (Ipv6Addr::from(server.routable_gid(1)?.gid).to_canonical(), server.port(1)?);
    let mut listener = server.listen((ip, PORT), Config::new().rnr_retries(5))?;

    let mut refused = client.connect(&ours, (ip, PORT + 1), b"")?;
    drive(devices, || Ok(refused.poll().err()))?;
    let mut connecting = client.connect(&ours, (ip, PORT), b"")?;
    let mut accepting = drive(devices, || listener.poll())?.accept(&theirs, b"")?;
    let (connection, _served) =
        (drive(devices, || connecting.poll())?, drive(devices, || accepting.poll())?);
    let psn = |qp: &bareverbs::QueuePair| {
        Ok::<_, bareverbs::Error>(qp.query()?.1.recv_psn.unwrap_or_default().0)
    };
    let (our_psn, their_psn) = (psn(&ours)?, psn(&theirs)?);
    connection.disconnect()?;
    drive(devices, || Ok((connection.state()? == State::Closed).then_some(())))?;

    let path = match port.link_layer {
        LinkLayer::InfiniBand => {
            vec![(0x35, vec![("dlid", 0)]), (0x35, vec![("dlid", port.lid.0.into())])]
        }
        _ => Vec::new(),
    };
    let req = vec![
        ("dport", PORT.into()),
        ("ipv", if ip.is_ipv4() { 4 } else { 6 }),
        ("req.localqpn", ours.qpn().0),
        ("req.startpsn", our_psn),
        ("pppmtu", port.active_mtu.code().into()),
    ];
    let rep =
        vec![("rep.localqpn", theirs.qpn().0), ("rep.startpsn", their_psn), ("rnrretrcount", 5)];
    let refusal = vec![(0x10, vec![("dport", u32::from(PORT) + 1)]), (0x12, vec![("reason", 8)])];
    let rest = vec![(0x10, req), (0x13, rep), (0x14, vec![]), (0x15, vec![]), (0x16, vec![])];
    Ok([path.clone(), refusal, path, rest].concat())
}

pub fn compare(expected: &[Message], dissected: &str) -> Result<()> {
    // ARP has no attribute.
    let lines: Vec<_> = dissected.lines().filter(|line| !line.starts_with('\t')).collect();
    ensure!(
        lines.len() == expected.len(),
        "{expected:x?} was expected, but tshark read {lines:#?}"
    );
    for (line, (attribute, fields)) in lines.iter().zip(expected) {
        let read = |name| {
            FIELDS.iter().zip(line.split('\t')).find(|it| it.0.ends_with(name)).map(|it| it.1)
        };
        let agrees =
            |&(name, value): &(&'static str, u32)| read(name).and_then(super::parse) == Some(value);
        ensure!(
            fields.iter().chain([&("attributeid", *attribute)]).all(agrees)
                && read("message") == Some(""),
            "a message should be {attribute:#x} with {fields:x?}, but tshark read {line:?}"
        );
    }
    Ok(())
}
