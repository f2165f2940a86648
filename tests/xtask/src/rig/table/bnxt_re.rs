//! The boots with NetXtreme cards: two on one switch, or one at the end of a wire from Soft-RoCE.

use super::{
    ONE_CARD, WAIT_AT_DOORBELLS, brief, harsh, linux, pyverbs, roce, rules, srq, traffic, verbs,
};
use crate::rig::plan::{Boot, Check, check, group};

/// Linux logs each function event, and does nothing else about it.
const HARMLESS_EVENT: &str = "aeqe:0x3a Not handled";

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

pub fn boots() -> Vec<Boot> {
    let everything = || [traffic(), srq()].concat();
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
    let mut p7 = [
        boot(
            "bnxt_re-p7",
            &[
                brief(),
                roce::addresses(),
                rules("many-queues resize flush"),
                group("two-cards", &[], everything()),
            ],
        ),
        linux::uverbs(boot("bnxt_re-p7", &[]), &["rc", "ud"], linux::failed_queue_pairs()),
        verbs::uverbs(boot("bnxt_re-p7", &[]), &[]),
    ];
    for boot in &mut p7 {
        boot.cards = vec!["model:bnxt_re-p7"; 2];
        boot.expected.extend(["ib_umem_get failed", "ib_umem_get_va failed"]);
        // A kernel that knows the chip has the newer interface, through which its toggles are mapped.
        boot.checks.retain(|check| check.name != "old-kernel");
    }
    [
        boot(
            "bnxt_re",
            &[
                brief(),
                roce::addresses(),
                rules("huge-pages many-queues resize flush"),
                vec![check("corruption", "corruption"), check("reload", "reload MSI")],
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
    ]
    .into_iter()
    .chain(p7)
    .chain(harsh(
        Boot { expected: vec![HARMLESS_EVENT], ..boot("bnxt_re", &[]) },
        "model:bnxt_re,harsh",
    ))
    .chain(roce::wires(boot("bnxt_re", &[]), "bnxt_re_wire"))
    .collect()
}
