//! Every boot and every check. A new family is a function here and a script in
//! `tests/guest/families`.

mod bnxt_re;
mod linux;
mod mthca;
mod verbs;

use std::time::Duration;

use clap::ValueEnum;

use super::kernel::Kernel;
use super::plan::{Boot, Check, check, group};

/// All boots on all kernels, in the order in which they start.
pub fn boots() -> Vec<Boot> {
    let rxe = vec![rxe(), linux::rxe(rxe()), verbs::rxe(rxe())];
    let boots = [mlx4(), mthca::boots(), bnxt_re::boots(), rxe].concat();
    let on = |&kernel| {
        boots.iter().cloned().map(move |mut boot| {
            boot.checks.retain(|check| check.kernels.contains(&kernel));
            Boot { kernel, ..boot }
        })
    };
    Kernel::value_variants().iter().flat_map(on).filter(can_run).collect()
}

/// Whether Debian has what `boot` needs on its kernel.
fn can_run(boot: &Boot) -> bool {
    // Debian's pyverbs runs only with Debian's libibverbs, and conda-forge has none.
    let lacks_pyverbs = boot.needs_newer_rdma_core() && boot.name.ends_with("-pyverbs");
    // The oldest kernel is built without CONFIG_INFINIBAND_BNXT_RE.
    let lacks_driver = boot.kernel == Kernel::Oldest
        && boot.family.starts_with("bnxt_re")
        && boot.checks.iter().any(|check| check.needs_drivers);
    !lacks_pyverbs && !lacks_driver
}

/// What `--quick` runs: each model under its stock driver, each adapter, and the wire. Most of it is
/// on the newest kernel, which is the one that changes.
pub const QUICK: &[&str] = &[
    "newest/mlx4/two-cards/rc-events",
    "newest/mlx4/two-cards/payload-rc",
    "newest/mlx4/two-cards/payload-ud",
    "newest/mlx4/two-cards/payload-xrc",
    "newest/mlx4/corruption",
    "newest/mlx4-uverbs/pingpong-events",
    "newest/mlx4-uverbs/payload-rc",
    "newest/mlx4-uverbs/no-system-calls",
    "newest/mlx4-uverbs/unplug",
    "newest/mthca-tavor-uverbs/pingpong-events",
    "newest/mthca-arbel-uverbs/pingpong-events",
    "newest/mthca-arbel-uverbs/payload-rc",
    "newest/bnxt_re-uverbs/pingpong-events",
    "newest/bnxt_re-uverbs/payload-rc",
    "newest/bnxt_re-vfio/payload-rc",
    "newest/rxe-uverbs/pingpong-events",
    "newest/rxe-uverbs/on-demand",
    "newest/rxe-verbs/transfers",
    "newest/rxe-verbs/others",
    "stable/mlx4-uverbs/payload-rc",
    "stable/mthca-tavor/two-cards/payload-rc",
    "stable/mthca-tavor/rules/chains",
    "stable/bnxt_re-uverbs/payload-rc",
    "stable/bnxt_re-loss/payload-rc",
    "stable/rxe-verbs/transfers",
];

/// Makes both ends of an exchange use the first card.
const ONE_CARD: (&str, &str) = ("ONE_CARD", "1");

/// The QEMU flags that make the guest's CPU wait at each doorbell until the server has acted on it.
const WAIT_AT_DOORBELLS: [&str; 2] = ["-global", "vfio-user-pci.x-no-posted-writes=on"];

/// Sends, writes, reads and atomics on RC, and sends on UD: with stock tools, then byte by byte.
fn traffic() -> Vec<Check> {
    vec![
        check("rc", "pingpong rc"),
        check("rc-events", "pingpong rc -e"),
        check("ud", "pingpong ud -e"),
        check("send-bw", "perftest ib_send_bw"),
        check("write-bw", "perftest ib_write_bw"),
        check("read-bw", "perftest ib_read_bw"),
        check("atomic-bw", "perftest ib_atomic_bw"),
        check("payload-rc", "payload rc"),
        check("payload-ud", "payload ud"),
    ]
}

/// Enough to show that commands, interrupts and data work in one more configuration.
fn brief() -> Vec<Check> {
    vec![
        check("active", "active"),
        check("rc-events", "pingpong rc -e"),
        check("payload-rc", "payload rc"),
    ]
}

fn uc() -> Vec<Check> {
    vec![check("uc", "pingpong uc -e"), check("payload-uc", "payload uc")]
}

fn srq() -> Vec<Check> {
    vec![check("srq", "pingpong srq -e -q 4 -r 16")]
}

fn xrc() -> Vec<Check> {
    vec![check("xsrq", "pingpong xsrq -e"), check("payload-xrc", "payload xrc")]
}

/// The groups of rdma-core's own tests that apply to every card, but for `rdmacm`, which needs IP.
const PYVERBS: &str = "addr atomic cq cq_events device fork mr pd qp relaxed_ordering srq";

/// The cards of `boot` under rdma-core's own tests: the common groups, and those in `more`.
/// `tests/guest/pyverbs` says which tests do not pass, and why.
fn pyverbs(boot: Boot, more: &str) -> Boot {
    let tests = check("tests", &format!("pyverbs {PYVERBS} {more}"));
    let checks = vec![Check { timeout: Duration::from_secs(1200), ..tests }];
    // `test_resize_cq` expects sends to have completed as soon as they are posted.
    let qemu_flags = [&boot.qemu_flags[..], &WAIT_AT_DOORBELLS].concat();
    Boot { name: format!("{}-pyverbs", boot.name), qemu_flags, checks, ..boot }
}

/// The InfiniBand cards of `boot`, with opensm in place of the server's own subnet manager.
fn managed(boot: Boot) -> Boot {
    let mut checks = vec![
        check("ports", "managed"),
        check("discover", "discover"),
        check("counters", "counters"),
        check("payload-rc", "payload rc"),
        // A packet may wait for its multicast group while the check moves its interface.
        Check { expected: vec!["failed to re-queue packet"], ..check("ipoib", "ipoib") },
        check("storage", "storage"),
        check("rping", "ipoib_up; cm_ping"),
        check("pyverbs", "ipoib_up; pyverbs rdmacm"),
    ];
    checks.iter_mut().for_each(|check| check.variables.push(("OPENSM", "1")));
    Boot { name: format!("{}-opensm", boot.name), serve_flags: vec!["--no-sm"], checks, ..boot }
}

/// The kernel's Soft-RoCE needs no model, so this boot checks the rig and `verbs-check` themselves.
fn rxe() -> Boot {
    let checks = [
        vec![check("active", "active"), check("corruption", "corruption")],
        [traffic(), uc(), srq()].concat(),
    ];
    Boot { name: "rxe".into(), family: "rxe", checks: checks.concat(), ..Boot::default() }
}

/// What no stock tool does: one check for each of these rules of `verbs-rules`.
fn rules(names: &str) -> Vec<Check> {
    let one = |name| Check {
        expected: if name == "overrun" { vec!["CQ overrun"] } else { Vec::new() },
        ..check(&format!("rules/{name}"), &format!("rules {name}"))
    };
    names.split(' ').map(one).collect()
}

/// Every parameter of `mlx4_core` that changes what it asks of an InfiniBand card.
const OTHER_PROFILE: &str =
    "msi_x=2 log_num_mgm_entry_size=7 log_mtts_per_seg=3 enable_4k_uar=1 enable_qos=1";

fn mlx4() -> Vec<Boot> {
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
    vec![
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
        pyverbs(boot("mlx4", &[]), "cqex"),
        managed(boot("mlx4", &[])),
        linux::vfio_managed(boot("mlx4", &[])),
        verbs::uverbs(boot("mlx4", &[]), &["CQ overrun", "fw status = 0x21", "has MWs bound"]),
        verbs::vfio(boot("mlx4", &[])),
        linux::vfio(boot("mlx4", &[]), TRANSPORTS),
        linux::uverbs(
            boot("mlx4", &[]),
            TRANSPORTS,
            [vec![linux::failed_mapping(2)], abi_3, vec![linux::unplug()]].concat(),
        ),
    ]
}
