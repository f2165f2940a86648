//! What a row of the table is made of.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;

use super::kernel::Kernel;

/// One start of the guest.
#[derive(Clone, Debug, Default)]
pub struct Boot {
    pub name: String,
    pub kernel: Kernel,
    /// The script in `tests/guest/families` that loads the drivers and names the devices.
    pub family: &'static str,
    /// A `--device` of `bareverbs serve` for each card. Card N is at PCI address `0000:0N:00.0`
    /// and has the QEMU id `cardN`, counting from 1.
    pub cards: Vec<&'static str>,
    pub iommu: bool,
    /// More flags for the server and for QEMU. Both run in one folder, so sockets need no path.
    pub serve_flags: Vec<&'static str>,
    pub qemu_flags: Vec<&'static str>,
    pub kernel_flags: Vec<&'static str>,
    /// Text of the kernel warnings that its cards cause, in any check.
    pub expected: Vec<&'static str>,
    pub checks: Vec<Check>,
}

impl Boot {
    /// The name by which the command line knows a check.
    pub fn name_of(&self, check: &Check) -> String {
        format!("{}/{}/{}", self.kernel, self.name, check.name)
    }

    /// Where its sockets and logs are. No other boot uses it.
    pub fn folder(&self) -> PathBuf {
        crate::workspace::target().join(format!("rig/{}/{}", self.kernel, self.name))
    }

    /// Whether Debian's libibverbs is too old for this boot. Before release 64 its bnxt_re provider
    /// leaves a mask in its commands unset, which the newest kernel checks (rdma-core cfba7251f).
    pub fn needs_newer_rdma_core(&self) -> bool {
        self.kernel == Kernel::Newest && self.family.starts_with("bnxt_re")
    }
}

/// A bash command that passes by exiting 0, with no kernel warning and no model violation.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    /// It can call `tests/guest/checks/*`, and what `lib.sh` and the family define.
    pub command: String,
    /// Variables for the command and the family. A new value of `PARAMETERS` reloads the drivers.
    pub variables: Vec<(&'static str, &'static str)>,
    pub programs: Vec<Program>,
    /// Text of the kernel warnings and violations that the check provokes on purpose.
    pub expected: Vec<&'static str>,
    pub timeout: Duration,
    pub needs_drivers: bool,
    /// The kernels that can run it.
    pub kernels: &'static [Kernel],
}

/// A program of ours, built on the host and put on the guest's `PATH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub name: &'static str,
    /// The arguments that make cargo build it.
    pub cargo: &'static [&'static str],
}

/// The `bareverbs` command.
pub const CLI: Program = Program {
    name: "bareverbs",
    cargo: &["build", "--workspace", crate::workspace::AS_FOR_TESTS, "--bin=bareverbs"],
};
/// What `bareverbs run` looks for beside itself.
pub const LIBRARY: Program = Program {
    name: "libbareverbs",
    cargo: &["build", "--workspace", crate::workspace::AS_FOR_TESTS, "--bin=libbareverbs"],
};

/// A check with time to spare on a busy machine.
pub fn check(name: &str, command: &str) -> Check {
    Check {
        name: name.into(),
        command: command.into(),
        variables: Vec::new(),
        programs: Vec::new(),
        expected: Vec::new(),
        timeout: Duration::from_secs(240),
        needs_drivers: true,
        kernels: Kernel::value_variants(),
    }
}

impl Check {
    /// The file in the boot's folder that takes its output.
    pub fn log(&self) -> String {
        format!("{}.log", self.name.replace('/', "."))
    }
}

/// Puts `checks` under `name`, and gives each of them `variables`.
pub fn group(
    name: &str,
    variables: &[(&'static str, &'static str)],
    checks: impl IntoIterator<Item = Check>,
) -> Vec<Check> {
    let member = |check: Check| Check {
        name: format!("{name}/{}", check.name),
        variables: [variables, &check.variables].concat(),
        ..check
    };
    checks.into_iter().map(member).collect()
}
