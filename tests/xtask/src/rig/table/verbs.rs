//! The shared verbs tests, on the devices of a guest.

use std::time::Duration;

use crate::rig::plan::{Boot, CLI, Check, check};

/// Runs the tests that `filter` selects on `devices`.
fn run(name: &str, devices: &str, filter: &str) -> Check {
    let check = check(name, &format!("selftest {devices} {filter}"));
    Check { programs: vec![CLI], timeout: Duration::from_secs(1800), ..check }
}

/// Every test on `devices`. `expected` is what the kernel logs about the failures that they provoke.
fn all(devices: &str, expected: &[&'static str]) -> Vec<Check> {
    let checks = [
        run("transfers", devices, "transfers::"),
        run("others", devices, "--skip transfers::"),
        // Under emulation, all of the long tests would take hours.
        run("wrap", devices, "--long across_the_16_bit_wrap::raw"),
    ];
    checks.map(|check| Check { expected: expected.to_vec(), ..check }).into()
}

/// Between the two cards of `boot`, or on its one device, under the kernel's driver.
pub fn uverbs(boot: Boot, expected: &[&'static str]) -> Boot {
    let devices =
        if boot.cards.len() < 2 { "--device $DEV_A" } else { "--device $DEV_A --peer $DEV_B" };
    Boot { name: format!("{}-verbs", boot.name), checks: all(devices, expected), ..boot }
}

/// On the second card of `boot`, in loopback, under our own driver. No kernel driver is loaded.
pub fn vfio(boot: Boot) -> Boot {
    let mut checks = all("--device $OURS", &[]);
    for check in &mut checks {
        check.variables.push(("VFIO", "1"));
        check.command.insert_str(0, "bind_to_vfio $(card 2); ");
        check.needs_drivers = false;
    }
    Boot { name: format!("{}-verbs-vfio", boot.name), iommu: true, checks, ..boot }
}

/// On the Soft-RoCE device of `boot`, which logs every request that fails.
pub fn rxe(boot: Boot) -> Boot {
    let mut boot = uverbs(
        boot,
        &["queue full", "make_send_cqe", "do_complete", "rxe_dereg_mr", "rxe_modify_qp"],
    );
    // A dummy interface sends nothing back, so these datagrams arrive only through the IP stack.
    for (name, address) in [("dummy-ipv4", "192.0.2.1/24"), ("dummy-ipv6", "2001:db8::1/64")] {
        let check = run(name, "--device $DEV_A", "datagrams::");
        boot.checks.push(Check {
            variables: vec![("PARAMETERS", address)],
            expected: vec!["speed is unknown"],
            ..check
        });
    }
    boot
}
