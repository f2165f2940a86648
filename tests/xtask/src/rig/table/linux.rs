//! `bareverbs-linux` in the guest: the same checks for every family, through uverbs and VFIO.
//!
//! Our side uses the second card, which `lib.sh` names `OURS`. Stock programs use the first.

use std::time::Duration;

use crate::rig::kernel::Kernel;
use crate::rig::plan::{Boot, CLI, Check, LIBRARY, Program, check};

const TESTS: Program =
    Program { name: "linux-tests", cargo: &["test", "--no-run", "--workspace", "--test=guest"] };
const UNIT_TESTS: Program = Program {
    name: "linux-unit-tests",
    cargo: &["test", "--no-run", "-p", "bareverbs-linux", "--lib"],
};
const TOKIO: Program =
    Program { name: "tokio-example", cargo: &["build", "--workspace", "--example=tokio"] };

/// The transports that a family has, by the names that the tools give them.
pub type Transports = &'static [&'static str];

fn using(program: Program, name: &str, command: &str) -> Check {
    Check { programs: vec![program], ..check(name, command) }
}

/// The one test of `os-linux/tests/guest` whose name contains `words`.
fn test(name: &str, words: &str) -> Check {
    using(TESTS, name, &format!("rust_test linux-tests {words}"))
}

/// Our ping-pong against the stock one, as the client and as the server.
fn pingpongs() -> Vec<Check> {
    vec![using(CLI, "pingpong", "ours rc"), using(CLI, "pingpong-events", "ours rc -e")]
}

/// Our programs against libibverbs ones.
pub fn peers(transports: Transports) -> Vec<Check> {
    let mut checks = pingpongs();
    for kind in transports {
        if ["uc", "ud"].contains(kind) {
            checks.push(using(CLI, &format!("pingpong-{kind}"), &format!("ours {kind} -e")));
        }
        let ours = format!("rust_test linux-tests checker::{kind}");
        let stock = format!(
            "verbs-check -d $DEV_A ${{GID:+-g $GID}} ${{NO_ATOMICS:+--no-atomics}} -t {kind}"
        );
        let command = format!("pair 18516 {stock} -- {ours}");
        checks.push(using(TESTS, &format!("payload-{kind}"), &command));
    }
    checks
}

/// What holds whoever owns the card.
fn either_way(cycles: &'static str) -> Vec<Check> {
    let cycles = Check {
        variables: vec![("CYCLES", cycles)],
        timeout: Duration::from_secs(1800),
        ..test("cycles", "opening_and_closing")
    };
    vec![
        Check { programs: vec![CLI, LIBRARY], ..check("c-calls", "c_calls") },
        test("boards-traffic", "traffic_of_the_boards"),
        test("alignment", "may_start_and_end_anywhere"),
        test("huge-pages", "may_lie_in_huge_pages"),
        test("file", "may_be_a_file"),
        test("read-only", "sees_later_writes"),
        test("fork/traffic", "protected_traffic"),
        test("fork/marks", "pages_are_withheld"),
        test("wake-ups", "wake_each_other"),
        test("channels", "a_channel_is_readable"),
        Check { expected: vec!["RLIMIT_MEMLOCK"], ..test("memlock", "limit_is_given") },
        using(CLI, "advice", "advice"),
        test("permission", "may_not_be_opened"),
        cycles,
    ]
}

/// What holds for any device that the kernel drives.
fn through_uverbs(transports: Transports) -> Vec<Check> {
    let mut checks = [peers(transports), either_way("1000")].concat();
    checks.extend([
        test("tables", "what_libibverbs_sees"),
        test("access", "narrowed_access"),
        using(TOKIO, "tokio", "tokio-example $OURS | grep -x 'ROUND 10'"),
        test("fork/unprotected", "a_kernel_that_copies"),
        test("fork/child-drops", "a_child_that_drops"),
        test("descriptors", "running_out_of_descriptors"),
        using(TESTS, "old-kernel", "refusing ioctl:error=ENOTTY"),
    ]);
    if transports.contains(&"xrc") {
        checks.push(test("shared-xrc", "xrc::a_receiver"));
        checks.push(using(CLI, "pingpong-xrc", "ours_xrc"));
    }
    checks.push(using(CLI, "command", &format!("ourselves {}", transports.join(" "))));
    checks
}

/// What holds for a card, and not for Soft-RoCE.
fn on_hardware() -> Vec<Check> {
    vec![
        Check { programs: vec![TESTS, CLI], ..check("no-system-calls", "no_system_calls") },
        // Soft-RoCE of Linux 6.1 does not check a packet's length against the MTU.
        using(CLI, "pingpong-other-mtu", "ours_mtu"),
        Check { timeout: Duration::from_secs(1800), ..test("4-gib", "four_gibibytes") },
    ]
}

/// The cards of `boot` under their kernel driver. `more` runs before the last is unplugged.
pub fn uverbs(boot: Boot, transports: Transports, more: Vec<Check>) -> Boot {
    let checks = [
        through_uverbs(transports),
        on_hardware(),
        vec![test("memlock-steps", "running_out_of_locked_memory")],
        more,
    ];
    Boot { name: format!("{}-uverbs", boot.name), checks: checks.concat(), ..boot }
}

/// For a family that does without the `nth` page that it maps.
pub fn failed_mapping(nth: u32) -> Check {
    using(TESTS, "failed-mapping", &format!("refusing mmap:error=EINVAL:when={nth}+{nth}"))
}

/// For a family that leaves the flushing of a failed queue pair to software.
pub fn failed_queue_pairs() -> Vec<Check> {
    vec![
        test("failed-qps/channel", "a_channel_becomes_readable"),
        test("failed-qps/room", "that_fail_on_a_small_queue"),
    ]
}

/// For a family that can register a dma-buf. The kernel makes one of plain memory.
pub fn dmabuf() -> Check {
    // The oldest kernel is built without CONFIG_UDMABUF.
    Check { kernels: &[Kernel::Stable, Kernel::Newest], ..test("dmabuf", "a_dmabuf_is") }
}

/// For a family whose driver lets go of a card that is still open.
pub fn unplug() -> Check {
    using(TESTS, "unplug", "rust_test linux-tests is_unplugged; plug; down")
}

/// Soft-RoCE, and what needs no RDMA device at all.
pub fn rxe(boot: Boot) -> Boot {
    let mut checks = through_uverbs(&["rc", "uc", "ud"]);
    let refusals = ["rxe_reg_user_mr: returned err", "Unable to pin memory region"];
    checks.iter_mut().for_each(|check| check.expected.extend(refusals));
    checks.push(using(UNIT_TESTS, "neighbours", "neighbours"));
    for (name, words) in [
        ("namespace", "callers_network_namespace"),
        ("chosen-once", "keeps_the_gid"),
        ("cached", "read_again_only"),
        ("ip-versions", "different_ip_versions"),
    ] {
        checks.push(using(TESTS, &format!("gids/{name}"), &format!("addresses {words}")));
    }
    // Older kernels' drivers depend on the module, so it cannot be missing.
    checks.push(Check { kernels: &[Kernel::Newest], ..using(CLI, "on-demand", "on_demand") });
    // Soft-RoCE has offered on-demand paging since Linux 6.15.
    checks.push(Check { kernels: &[Kernel::Newest], ..test("paging", "paging_on_demand") });
    Boot { name: "rxe-uverbs".into(), checks, ..boot }
}

pub fn second_card_under_vfio(boot: Boot, name: &str, mut checks: Vec<Check>) -> Boot {
    checks.iter_mut().for_each(|check| check.variables.push(("VFIO", "1")));
    Boot { name: format!("{}-{name}", boot.name), iommu: true, checks, ..boot }
}

/// The second card of `boot` under `vfio-pci`, and the first under its kernel driver.
pub fn vfio(boot: Boot, transports: Transports) -> Boot {
    let own = vec![
        test("own-huge-pages", "own_memory_is_huge_pages"),
        using(CLI, "iommu-ranges", "iommu_ranges"),
        using(CLI, "killed", "killed"),
        using(CLI, "traced", "traced"),
    ];
    let checks = [peers(transports), either_way("100"), on_hardware(), own];
    second_card_under_vfio(boot, "vfio", checks.concat())
}

/// The same on InfiniBand, where only opensm, on the first card, can bring our port up.
pub fn vfio_managed(boot: Boot) -> Boot {
    let mut checks = pingpongs();
    checks.iter_mut().for_each(|check| check.variables.push(("OPENSM", "1")));
    checks
        .push(Check { variables: vec![("OPENSM", "1")], ..using(CLI, "managed", "ours_managed") });
    second_card_under_vfio(Boot { serve_flags: vec!["--no-sm"], ..boot }, "vfio-opensm", checks)
}
