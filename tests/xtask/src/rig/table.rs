//! Every boot and every check. A new family is a function here and a script in
//! `tests/guest/families`.

use std::time::Duration;

use super::plan::{Boot, Check, check, group, slow};

/// All boots, in the order in which they run.
pub fn boots() -> Vec<Boot> {
    [mlx4(), vec![rxe()]].concat()
}

/// Makes both ends of an exchange use the first card.
const ONE_CARD: (&str, &str) = ("ONE_CARD", "1");

/// Sends, writes, reads and atomics on RC, and sends on UD: with stock tools, then byte by byte.
fn traffic() -> Vec<Check> {
    vec![
        check("rc", "pingpong rc").quick(),
        check("rc-events", "pingpong rc -e").quick(),
        check("ud", "pingpong ud -e").quick(),
        check("send-bw", "perftest ib_send_bw").quick(),
        check("write-bw", "perftest ib_write_bw").quick(),
        check("read-bw", "perftest ib_read_bw").quick(),
        check("atomic-bw", "perftest ib_atomic_bw").quick(),
        check("payload-rc", "payload rc").quick(),
        check("payload-ud", "payload ud").quick(),
    ]
}

/// Enough to show that commands, interrupts and data work in one more configuration.
fn brief() -> Vec<Check> {
    vec![
        check("active", "active").quick(),
        check("rc-events", "pingpong rc -e").quick(),
        check("payload-rc", "payload rc").quick(),
    ]
}

fn uc() -> Vec<Check> {
    vec![check("uc", "pingpong uc -e").quick(), check("payload-uc", "payload uc").quick()]
}

fn srq() -> Vec<Check> {
    vec![check("srq", "pingpong srq -e -q 4 -r 16").quick()]
}

fn xrc() -> Vec<Check> {
    vec![check("xsrq", "pingpong xsrq -e").quick(), check("payload-xrc", "payload xrc").quick()]
}

/// The groups of rdma-core's own tests that apply to every card, but for `rdmacm`, which needs IP.
const PYVERBS: &str = "addr atomic cq cq_events device fork mr pd qp relaxed_ordering srq";

/// The cards of `boot` under rdma-core's own tests: the common groups, and those in `more`.
/// `tests/guest/pyverbs` says which tests do not pass, and why.
fn pyverbs(boot: Boot, more: &str) -> Boot {
    let tests = check("tests", &format!("pyverbs {PYVERBS} {more}")).quick();
    let checks = vec![Check { timeout: Duration::from_secs(1200), ..tests }];
    // `test_resize_cq` expects sends to have completed as soon as they are posted. So here the
    // guest's CPU waits at each doorbell until the server has acted on it.
    let wait = ["-global", "vfio-user-pci.x-no-posted-writes=on"];
    let qemu_flags = [&boot.qemu_flags[..], &wait].concat();
    Boot { name: format!("{}-pyverbs", boot.name), qemu_flags, checks, ..boot }
}

/// The InfiniBand cards of `boot`, with opensm in place of the server's own subnet manager.
fn managed(boot: Boot) -> Boot {
    let mut checks = vec![
        check("ports", "managed").quick(),
        check("discover", "discover").quick(),
        check("counters", "counters"),
        check("payload-rc", "payload rc"),
        check("ipoib", "ipoib").quick(),
        check("rping", "ipoib_up; cm_ping"),
        check("pyverbs", "ipoib_up; pyverbs rdmacm"),
    ];
    checks.iter_mut().for_each(|check| check.variables.push(("OPENSM", "1")));
    Boot { name: format!("{}-opensm", boot.name), serve_flags: vec!["--no-sm"], checks, ..boot }
}

/// The kernel's Soft-RoCE needs no model, so this boot checks the rig and `verbs-check` themselves.
fn rxe() -> Boot {
    let checks = [
        vec![check("active", "active").quick(), check("corruption", "corruption").quick()],
        slow([traffic(), uc(), srq()].concat()),
    ];
    Boot { name: "rxe".into(), family: "rxe", checks: checks.concat(), ..Boot::default() }
}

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
    vec![
        boot(
            "mlx4",
            &[
                vec![check("active", "active").quick()],
                group("two-cards", &[], everything()),
                group("one-card", &[ONE_CARD], slow(everything())),
                vec![check("timestamps", "pingpong rc -t; grep 'Average.* = [1-9]' pingpong.out")],
                vec![check("reset", "reset_card"), check("replug", "replug")],
                group("msix", &[], reload("MSI")),
                with("intx", "msi_x=0", [brief(), reload("IO-APIC")].concat()),
                with("small-entries", "enable_64b_cqe_eqe=0", slow(brief())),
            ],
        ),
        Boot { iommu: true, ..boot("mlx4-iommu", &[brief()]) },
        pyverbs(boot("mlx4", &[]), "cqex"),
        managed(boot("mlx4", &[])),
    ]
}
