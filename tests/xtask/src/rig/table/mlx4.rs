//! The boots with ConnectX cards.

use super::{
    ONE_CARD, brief, harsh, linux, managed, pyverbs, roce, rules, srq, traffic, uc, verbs, xrc,
};
use crate::rig::plan::{Boot, Check, check, group};

/// Every parameter of `mlx4_core` that changes what it asks of an InfiniBand card.
const OTHER_PROFILE: &str =
    "msi_x=2 log_num_mgm_entry_size=7 log_mtts_per_seg=3 enable_4k_uar=1 enable_qos=1";

/// What `mlx4_en_init_netdev` says of every port, as warnings.
const EN_NOTICES: &[&str] = &[" TX rings", " RX rings", ": Initializing port"];

pub fn boots() -> Vec<Boot> {
    let boot = |name: &str, checks: &[Vec<Check>]| Boot {
        name: name.into(),
        family: "mlx4",
        cards: vec!["model:mlx4"; 2],
        checks: checks.concat(),
        ..Boot::default()
    };
    let with = |name, parameters, checks| group(name, &[("PARAMETERS", parameters)], checks);
    let everything = || [traffic(), uc(), srq(), xrc()].concat();
    let reload = |interrupt| vec![check("reload", &format!("reload {interrupt}"))];
    let mut small_entries = [brief(), rules("resize")].concat();
    small_entries.iter_mut().for_each(|check| check.expected.push("but not enabled"));
    const TRANSPORTS: linux::Transports = &["rc", "uc", "ud", "xrc"];
    let is_abi_3 = check("version", "grep -x 3 /sys/class/infiniband_verbs/uverbs1/abi_version");
    let mut abi_3 =
        with("abi-3", "enable_64b_cqe_eqe=0", [vec![is_abi_3], linux::peers(TRANSPORTS)].concat());
    abi_3.iter_mut().for_each(|check| check.expected.push("but not enabled"));
    let across = [traffic(), rules("multicast")].concat();
    let ethernet = |checks: &[Vec<Check>]| Boot {
        family: "mlx4-roce",
        cards: vec!["model:mlx4-roce"; 2],
        expected: EN_NOTICES.into(),
        ..boot("mlx4-roce", checks)
    };
    const FAILURES: &[&str] = &["CQ overrun", "fw status = 0x21", "has MWs bound"];
    let mut boots = vec![
        ethernet(&[
            brief(),
            roce::addresses(),
            group("two-cards", &[], everything()),
            reload("MSI"),
        ]),
        linux::vfio(ethernet(&[]), &["rc"]),
        linux::uverbs(ethernet(&[]), TRANSPORTS, Vec::new()),
        verbs::uverbs(ethernet(&[]), FAILURES),
        verbs::vfio(ethernet(&[])),
        boot(
            "mlx4",
            &[
                vec![check("active", "active")],
                group("two-cards", &[], everything()),
                group("one-card", &[ONE_CARD], everything()),
                vec![check("timestamps", "pingpong rc -t; grep 'Average.* = [1-9]' pingpong.out")],
                rules("inline huge-pages many-queues multicast resize overrun flush chains"),
                rules("qp-events srq-events migration"),
                vec![
                    check("corruption", "corruption"),
                    check("flap", "flap"),
                    check("killed", "killed"),
                    check("reset", "reset_card"),
                    check("replug", "replug"),
                ],
                group("msix", &[], reload("MSI")),
                with("intx", "msi_x=0", [brief(), reload("IO-APIC")].concat()),
                with("small-entries", "enable_64b_cqe_eqe=0", small_entries),
                with("other-profile", OTHER_PROFILE, [brief(), rules("multicast")].concat()),
            ],
        ),
        Boot {
            cards: vec!["model:mlx4,ports=2,cqe=32,blueflame=off"; 2],
            ..boot(
                "mlx4-two-ports",
                &[
                    group("second", &[("PORT_A", "2"), ("PORT_B", "2")], brief()),
                    group("across", &[ONE_CARD, ("PORT_B", "2")], across),
                ],
            )
        },
        Boot { iommu: true, ..boot("mlx4-iommu", &[brief()]) },
        // The same groups as `cargo xtask programs` runs on our libibverbs.
        pyverbs(boot("mlx4", &[]), "cqex odp parent_domain qpex shared_pd"),
        managed(boot("mlx4", &[])),
        linux::vfio_managed(boot("mlx4", &[])),
        verbs::uverbs(boot("mlx4", &[]), FAILURES),
        verbs::vfio(boot("mlx4", &[])),
        linux::vfio(boot("mlx4", &[]), TRANSPORTS),
        linux::uverbs(
            boot("mlx4", &[]),
            TRANSPORTS,
            [vec![linux::failed_mapping(2)], abi_3, vec![linux::unplug()]].concat(),
        ),
    ];
    boots.extend(harsh(boot("mlx4", &[]), "model:mlx4,harsh"));
    boots.extend(harsh(ethernet(&[]), "model:connectx-3-pro,harsh"));
    boots.push(Boot {
        cards: vec!["model:connectx-3", "model:connectx"],
        ..boot("mlx4-real", &[brief()])
    });
    boots.extend(roce::wires(ethernet(&[]), "mlx4-roce_wire"));
    boots
}
