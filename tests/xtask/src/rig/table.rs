//! Every boot and every check. A family is a file beside this one, a row in [`FAMILIES`], and a
//! script in `tests/guest/families`.

mod bnxt_re;
mod linux;
mod manager;
mod mlx4;
mod mlx5;
mod mthca;
mod roce;
mod rxe;
mod verbs;

use std::time::Duration;

use bareverbs::Family;
use clap::ValueEnum;

use super::kernel::Kernel;
use super::plan::{Boot, Check, check};

/// Each family's boots. The length makes a family without a row an error.
const FAMILIES: [fn() -> Vec<Boot>; Family::ALL.len()] =
    [mlx4::boots, mlx5::boots, mthca::boots, bnxt_re::boots, rxe::boots];

/// All boots on all kernels, in the order in which they start.
pub fn boots() -> Vec<Boot> {
    let mut boots = FAMILIES.map(|boots| boots()).concat();
    boots.extend(boots.iter().flat_map(manager::boots).collect::<Vec<_>>());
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
    "newest/mlx5-uverbs/pingpong-events",
    "newest/mlx5-uverbs/payload-rc",
    "newest/mlx5-uverbs/dmabuf",
    "stable/mlx5-roce-vfio/payload-rc",
    "newest/mlx4/two-cards/rc-events",
    "newest/mlx4/two-cards/payload-rc",
    "newest/mlx4/two-cards/payload-ud",
    "newest/mlx4/two-cards/payload-xrc",
    "newest/mlx4/corruption",
    "newest/mlx4-uverbs/pingpong-events",
    "newest/mlx4-uverbs/payload-rc",
    "newest/mlx4-uverbs/no-system-calls",
    "newest/mlx4-uverbs/unplug",
    "newest/mlx4-roce-uverbs/payload-rc",
    "newest/mthca-arbel-uverbs/pingpong-events",
    "newest/mthca-arbel-uverbs/payload-rc",
    "newest/bnxt_re-uverbs/pingpong-events",
    "newest/bnxt_re-uverbs/payload-rc",
    "newest/bnxt_re-vfio/payload-rc",
    "newest/rxe-uverbs/pingpong-events",
    "newest/rxe-uverbs/on-demand",
    "newest/rxe-cm/loopback/rping",
    "newest/rxe-verbs/transfers",
    "stable/mthca-tavor/two-cards/payload-rc",
    "stable/mthca-tavor/rules/chains",
    "stable/bnxt_re-loss/payload-rc",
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

/// Two cards like `card`, which spoil all that Linux does not rely on. The stock driver shows that
/// this is fair, and then ours meets it.
fn harsh(boot: Boot, card: &'static str) -> [Boot; 2] {
    let boot = Boot { name: format!("{}-harsh", boot.name), cards: vec![card; 2], ..boot };
    let stock = [brief(), vec![check("payload-ud", "payload ud"), check("reload", "reload MSI")]];
    let ours = linux::second_card_under_vfio(boot.clone(), "vfio", linux::peers(&["rc"]));
    [Boot { checks: stock.concat(), ..boot }, ours]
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

/// What no stock tool does: one check for each of these rules of `verbs-rules`.
fn rules(names: &str) -> Vec<Check> {
    let one = |name| Check {
        expected: if name == "overrun" { vec!["CQ overrun"] } else { Vec::new() },
        ..check(&format!("rules/{name}"), &format!("rules {name}"))
    };
    names.split(' ').map(one).collect()
}

#[cfg(test)]
mod tests {
    use bareverbs_model::Model;

    use super::*;

    #[test]
    fn each_model_boots_under_its_stock_driver_and_both_adapters() {
        let boots = boots();
        for model in Model::ALL {
            let name = model.name().trim_start_matches("model:");
            for wanted in ["", "-uverbs", "-verbs", "-verbs-vfio"].map(|way| format!("{name}{way}"))
            {
                let found = boots.iter().find(|boot| boot.name == wanted);
                let boot = found.unwrap_or_else(|| panic!("there is no boot {wanted}"));
                assert!(boot.cards.iter().any(|card| card.starts_with(model.name())), "{wanted}");
            }
        }
    }
}
