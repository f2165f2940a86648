//! The boots with ConnectX-4 cards, on InfiniBand and on Ethernet.

use super::{
    ONE_CARD, brief, harsh, linux, managed, pyverbs, roce, rules, srq, traffic, uc, verbs, xrc,
};
use crate::rig::plan::{Boot, Check, check, group};

const TRANSPORTS: linux::Transports = &["rc", "uc", "ud", "xrc"];
/// What the kernel logs about the failures that the verbs tests provoke.
const FAILURES: &[&str] = &["CQ error on CQN"];
/// What it logs about commands that a check expects it to refuse.
const REFUSALS: &[(&str, &str)] = &[
    ("memlock-steps", "Create QP type"),
    ("memlock-steps", "create srq user failed"),
    ("tests", "too many outstanding CQEs"),
];

/// What Linux 6.1 says of each Ethernet card that lacks `ignore_flow_level`, which serves only to
/// offload `tc` rules (`mlx5e_tc_post_act_init`).
const NO_TC_OFFLOAD: &str = "): firmware level support is missing";

fn infiniband(checks: &[Vec<Check>]) -> Boot {
    let (name, cards) = ("mlx5".into(), vec!["model:mlx5"; 2]);
    Boot { name, family: "mlx5", cards, checks: checks.concat(), ..Boot::default() }
}

fn ethernet(checks: &[Vec<Check>]) -> Boot {
    let (name, cards) = ("mlx5-roce".into(), vec!["model:mlx5-roce"; 2]);
    Boot { name, family: "mlx5-roce", cards, expected: vec![NO_TC_OFFLOAD], ..infiniband(checks) }
}

/// Every stock tool on every transport, with perftest's older way to post too.
fn stock() -> Vec<Check> {
    let old = |tool| {
        check(&format!("old-posting/{tool}"), &format!("perftest ib_{tool}_bw --use_old_post_send"))
    };
    let more = [
        check("new-posting/rc", "pingpong rc -N"),
        check("blueflame", "perftest ib_write_lat"),
        check("timestamps", "pingpong rc -t; grep 'Average.* = [1-9]' pingpong.out"),
    ];
    let old = ["send", "write", "read", "atomic"].map(old);
    [traffic(), uc(), srq(), xrc(), old.into(), more.into()].concat()
}

pub fn boots() -> Vec<Boot> {
    let upsets = || vec![check("corruption", "corruption"), check("reload", "reload MSI")];
    let mut overrun = rules("overrun");
    overrun[0].expected.extend(FAILURES);
    let mut boots = vec![
        infiniband(&[
            vec![check("active", "active")],
            group("two-cards", &[], stock()),
            group("one-card", &[ONE_CARD], brief()),
            // libmlx5 keeps room for a bind in each WQE, beside its inline data.
            group("long", &[("MOST_INLINE", "828")], rules("inline")),
            rules("huge-pages many-queues multicast resize flush chains srq-events migration"),
            overrun,
            upsets(),
            vec![
                check("flap", "flap"),
                check("killed", "killed"),
                check("reset", "reset_card"),
                check("replug", "replug"),
            ],
        ]),
        Boot {
            name: "mlx5-early".into(),
            cards: vec!["model:mlx5,firmware=early,blueflame=off"; 2],
            iommu: true,
            ..infiniband(&[brief(), xrc(), group("ours", &[], linux::peers(TRANSPORTS))])
        },
        managed(infiniband(&[])),
        linux::vfio_managed(infiniband(&[])),
        linux::vfio(infiniband(&[]), TRANSPORTS),
        linux::uverbs(infiniband(&[]), TRANSPORTS, vec![linux::dmabuf(), linux::unplug()]),
        pyverbs(infiniband(&[]), "cqex qpex"),
        ethernet(&[brief(), roce::addresses(), group("two-cards", &[], stock()), upsets()]),
        linux::vfio(ethernet(&[]), &["rc"]),
        linux::uverbs(ethernet(&[]), TRANSPORTS, Vec::new()),
        pyverbs(ethernet(&[]), "cqex qpex rdmacm"),
    ];
    for boot in [infiniband(&[]), ethernet(&[])] {
        boots.extend([verbs::uverbs(boot.clone(), FAILURES), verbs::vfio(boot)]);
    }
    for check in boots.iter_mut().flat_map(|boot| &mut boot.checks) {
        check.expected.extend(REFUSALS.iter().filter(|it| it.0 == check.name).map(|it| it.1));
    }
    boots.extend(harsh(infiniband(&[]), "model:connectx-5,harsh"));
    boots.extend(harsh(ethernet(&[]), "model:mlx5-roce,harsh"));
    boots.extend(roce::wires(ethernet(&[]), "mlx5-roce_wire"));
    boots
}
