//! The boots with InfiniHost cards, the same for both variants.

use super::{
    ONE_CARD, WAIT_AT_DOORBELLS, brief, harsh, linux, managed, pyverbs, rules, srq, traffic, uc,
    verbs,
};
use crate::rig::plan::{Boot, Check, check, group};

/// Tables that are small enough for their numbers to be used again, and other sizes of entries.
const OTHER_PROFILE: &str =
    "num_qp=8192 num_cq=4096 num_mpt=4096 num_mcg=1024 rdb_per_qp=16 log_mtts_per_seg=1 tune_pci=1";

/// The driver warns if a queue pair is failed and destroyed before its interrupt comes.
const LATE_EVENT: &str = "for bogus QP";

pub fn boots() -> Vec<Boot> {
    let mut tavor = variant(
        "mthca-tavor",
        ["model:mthca-tavor", "model:mthca-tavor,ports=2", "model:mthca-tavor,harsh"],
    );
    let mut arbel = variant(
        "mthca-arbel",
        ["model:mthca-arbel", "model:mthca-arbel,ports=2", "model:infinihost-iii,harsh"],
    );
    // As `serve` advises: a message must not overtake the doorbell of its receive.
    tavor.iter_mut().for_each(|boot| boot.qemu_flags = WAIT_AT_DOORBELLS.into());
    // Linux holds Arbel's sends to the size of its receives, which is 512 bytes.
    arbel[0].checks.iter_mut().for_each(|check| check.variables.push(("MOST_INLINE", "448")));
    [tavor, arbel].concat()
}

fn variant(name: &str, [card, two_ports, harsh_card]: [&'static str; 3]) -> Vec<Boot> {
    let boot = |suffix: &str, checks: &[Vec<Check>]| Boot {
        name: format!("{name}{suffix}"),
        family: "mthca",
        cards: vec![card; 2],
        checks: checks.concat(),
        ..Boot::default()
    };
    let with = |name, parameters, checks| group(name, &[("PARAMETERS", parameters)], checks);
    let reload = |interrupt| vec![check("reload", &format!("reload {interrupt}"))];
    // The provider splits a list at 256 receives on Tavor, and at 255 sends on Arbel.
    let lists = "both_ends 18515 ib_send_bw --CPU-freq --size 64 --iters 1200 \
        --tx-depth 600 --rx-depth 600 --post_list 300 --recv_post_list 300";
    let checked =
        |transport| check(&format!("payload-{transport}"), &format!("payload {transport}"));
    // An address vector counts its GID through the tables of both ports.
    let across =
        [vec![checked("rc"), check("ud-grh", "pingpong ud -e -g 0")], rules("multicast")].concat();
    let mixed =
        vec![check("rc-events", "pingpong rc -e"), checked("rc"), checked("uc"), checked("ud")];
    let mut under_opensm = managed(boot("", &[]));
    // These are the ones that send on QP0 and QP1.
    under_opensm.checks.retain(|check| ["ports", "discover", "ipoib"].contains(&&*check.name));
    let mut under_pyverbs = pyverbs(boot("", &[]), "");
    under_pyverbs.checks[0].expected.push(LATE_EVENT);
    let mut through_uverbs = linux::uverbs(boot("", &[]), &["rc", "uc", "ud"], Vec::new());
    through_uverbs.checks.iter_mut().for_each(|check| check.expected.push(LATE_EVENT));
    let [harsh_stock, harsh_ours] = harsh(boot("", &[]), harsh_card);
    vec![
        boot(
            "",
            &[
                vec![check("active", "active")],
                group("two-cards", &[], [traffic(), uc(), srq()].concat()),
                vec![check("long-lists", lists)],
                rules("inline huge-pages many-queues multicast resize overrun flush chains"),
                rules("qp-events srq-events migration"),
                vec![
                    check("flap", "flap"),
                    check("killed", "killed"),
                    check("reset", "reset_card"),
                    check("replug", "replug"),
                ],
                group("msix", &[], reload("MSI")),
                with("intx", "msi_x=0", [brief(), reload("IO-APIC")].concat()),
                with("other-profile", OTHER_PROFILE, [brief(), rules("multicast")].concat()),
            ],
        ),
        Boot {
            cards: vec![two_ports; 2],
            ..boot("-two-ports", &[group("across", &[ONE_CARD, ("PORT_A", "2")], across)])
        },
        Boot { iommu: true, ..boot("-iommu", &[brief()]) },
        Boot {
            family: "mthca-mlx4",
            cards: vec![card, "model:mlx4"],
            ..boot("-with-mlx4", &[mixed])
        },
        harsh_stock,
        harsh_ours,
        under_pyverbs,
        under_opensm,
        through_uverbs,
        verbs::uverbs(boot("", &[]), &[LATE_EVENT, "CQ overrun"]),
        verbs::vfio(boot("", &[])),
    ]
}
