//! The boots with NetXtreme cards: two on one switch, or one at the end of a wire from Soft-RoCE.

use super::{ONE_CARD, WAIT_AT_DOORBELLS, brief, linux, pyverbs, rules, srq, traffic, verbs};
use crate::rig::plan::{Boot, Check, check, group};

/// The two ends' GIDs are link-local, for RoCE v1, or IPv6 ones.
const ROCE_V1: (&str, &str) = ("GID", "0");
const IPV6: (&str, &str) = ("GID", "5");

const WIRE: [&str; 4] = [
    "-netdev",
    r#"{"type":"stream","id":"wire","addr":{"type":"unix","path":"wire.sock"}}"#,
    "-device",
    "virtio-net-pci,netdev=wire,romfile=",
];

fn boot(name: &str, checks: &[Vec<Check>]) -> Boot {
    Boot {
        name: name.into(),
        family: "bnxt_re",
        cards: vec!["model:bnxt_re"; 2],
        // As `serve` advises: a message must not overtake the doorbell of its receive.
        qemu_flags: WAIT_AT_DOORBELLS.into(),
        checks: checks.concat(),
        ..Boot::default()
    }
}

fn wire(name: &str, flags: &[&'static str], checks: &[Vec<Check>]) -> Boot {
    Boot {
        family: "bnxt_re_wire",
        cards: vec!["model:bnxt_re"],
        serve_flags: [&["--wire", "wire.sock"], flags].concat(),
        qemu_flags: [&WAIT_AT_DOORBELLS[..], &WIRE].concat(),
        ..boot(name, checks)
    }
}

pub fn boots() -> Vec<Boot> {
    let everything = || [traffic(), srq()].concat();
    let payloads = || vec![check("payload-rc", "payload rc"), check("payload-ud", "payload ud")];
    let ethernet = || vec![check("ethernet", "ethernet"), check("jumbo", "ethernet 9000")];
    let rping = || check("rping", "cm_ping far");
    let lossy = || check("payload-rc", "lossy payload rc --ack-timeout 17 -n 12");
    let mut tests = pyverbs(Boot { qemu_flags: Vec::new(), ..boot("bnxt_re", &[]) }, "rdmacm");
    tests.checks[0].variables.push(("QP_SEED", "10"));
    // The driver logs each request for a type of queue pair that it lacks.
    tests.checks[0].expected.push("QP type 0xb not supported");
    let mut uverbs =
        linux::uverbs(boot("bnxt_re", &[]), &["rc", "ud"], linux::failed_queue_pairs());
    // It also logs each ring that it may not pin.
    for check in uverbs.checks.iter_mut().filter(|check| check.name == "memlock-steps") {
        check.expected.extend(["ib_umem_get failed", "ib_umem_get_va failed"]);
    }
    vec![
        boot(
            "bnxt_re",
            &[
                brief(),
                vec![rping()],
                ethernet(),
                rules("huge-pages many-queues resize flush"),
                vec![check("corruption", "corruption"), check("reload", "reload MSI")],
                group("ipv6", &[IPV6], payloads()),
                group("v1", &[ROCE_V1], payloads()),
                group("two-cards", &[], everything()),
                group("one-card", &[ONE_CARD], everything()),
            ],
        ),
        Boot { iommu: true, ..boot("bnxt_re-iommu", &[brief()]) },
        uverbs,
        linux::vfio(boot("bnxt_re", &[]), &["rc"]),
        verbs::uverbs(boot("bnxt_re", &[]), &[]),
        verbs::vfio(boot("bnxt_re", &[])),
        tests,
        // The stock ping-pongs give up after half a second, for which a guest can stall Soft-RoCE.
        wire(
            "bnxt_re-wire",
            &[],
            &[payloads(), group("ipv6", &[IPV6], payloads()), vec![rping()], ethernet()],
        ),
        wire(
            "bnxt_re-loss",
            &["--fault", "packet-loss,rate=5%"],
            &[vec![lossy()], group("ipv6", &[IPV6], vec![lossy()])],
        ),
    ]
}
