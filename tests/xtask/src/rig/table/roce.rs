//! What any card on Ethernet is checked for.

use crate::rig::plan::{Boot, Check, check, group};

/// The two ends' GIDs are link-local, for RoCE v1, or IPv6 ones.
const ROCE_V1: (&str, &str) = ("GID", "0");
const IPV6: (&str, &str) = ("GID", "5");

const WIRE: [&str; 4] = [
    "-netdev",
    r#"{"type":"stream","id":"wire","addr":{"type":"unix","path":"wire.sock"}}"#,
    "-device",
    "virtio-net-pci,netdev=wire,romfile=,speed=1000,duplex=full",
];

fn payloads() -> Vec<Check> {
    vec![check("payload-rc", "payload rc"), check("payload-ud", "payload ud")]
}

/// The connection manager, plain Ethernet, and RoCE v2 over IPv6.
fn network() -> Vec<Check> {
    let checks = [
        check("rping", "cm_ping far"),
        check("ethernet", "ethernet"),
        check("jumbo", "ethernet 9000"),
    ];
    [checks.into(), group("ipv6", &[IPV6], payloads())].concat()
}

/// The same and RoCE v1, between two cards.
pub fn addresses() -> Vec<Check> {
    [network(), group("v1", &[ROCE_V1], payloads())].concat()
}

/// One card of `boot` at the end of a wire from Soft-RoCE, which `family` sets up: with a good wire,
/// and with one that loses packets.
pub fn wires(boot: Boot, family: &'static str) -> [Boot; 2] {
    let wire = |name, flags: &[&'static str], checks: &[Vec<Check>]| Boot {
        name: format!("{}-{name}", boot.name),
        family,
        cards: boot.cards[..1].into(),
        serve_flags: [&["--wire", "wire.sock"], flags].concat(),
        qemu_flags: [&boot.qemu_flags[..], &WIRE].concat(),
        checks: checks.concat(),
        ..boot.clone()
    };
    let lossy = || vec![check("payload-rc", "lossy payload rc --ack-timeout 17 -n 12")];
    [
        // The stock ping-pongs give up after half a second, for which a guest can stall Soft-RoCE.
        wire("wire", &[], &[payloads(), network()]),
        wire(
            "loss",
            &["--fault", "packet-loss,rate=5%"],
            &[lossy(), group("ipv6", &[IPV6], lossy())],
        ),
    ]
}
