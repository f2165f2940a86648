//! The Debian kernels that a guest can boot, and their modules.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::debian::{self, Tree};

/// A kernel, by its place among Debian's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, ValueEnum)]
pub enum Kernel {
    /// Whatever the stable release's backports have today
    Newest,
    /// The stable release's
    #[default]
    Stable,
    /// That of the release before
    Oldest,
}

/// The modules that a guest can load, as files or folders. Each kernel has only some of them, and
/// has the others built in or does without. They are decompressed here, once, because an emulated
/// CPU is slow at it.
pub const MODULES: &[&str] = &[
    "crypto/crc32_generic.ko",
    "crypto/crc32c_generic.ko",
    "crypto/crc64_rocksoft_generic.ko",
    "crypto/crct10dif_common.ko",
    "crypto/crct10dif_generic.ko",
    "block",
    "drivers/dma-buf",
    "drivers/infiniband",
    "drivers/iommu",
    "drivers/net/dummy.ko",
    "drivers/net/ethernet/broadcom/bnxt",
    "drivers/net/ethernet/mellanox/mlx4",
    "drivers/net/ethernet/mellanox/mlx5",
    "drivers/net/ethernet/mellanox/mlxfw",
    "drivers/net/net_failover.ko",
    "drivers/net/veth.ko",
    "drivers/net/virtio_net.ko",
    "drivers/nvme",
    "drivers/pci/controller/pci-hyperv-intf.ko",
    "drivers/vfio",
    "drivers/virtio",
    "fs/9p",
    "fs/configfs",
    "fs/fscache",
    "fs/netfs",
    "lib",
    "net/802",
    "net/8021q",
    "net/9p",
    "net/core",
    "net/ipv4/udp_tunnel.ko",
    "net/ipv6/ip6_udp_tunnel.ko",
    "net/llc",
    "net/psample",
    "net/sched/sch_netem.ko",
    "net/tls",
    "virt",
];

impl Kernel {
    /// Fetches today's packages of this kernel, unless an earlier run did.
    pub fn unpack(self) -> Result<Tree> {
        let suite = match self {
            Self::Newest => debian::BACKPORTS,
            Self::Stable => debian::STABLE,
            Self::Oldest => debian::OLD_STABLE,
        };
        // How the image and the modules are split among packages changes from release to release.
        debian::unpack_current("kernel", suite, "linux-image-amd64", "linux-")
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("none is hidden").get_name())
    }
}

/// Puts `vmlinuz` and `lib/modules` into `folder`, and returns the kernel's release.
pub fn copy(sh: &Shell, package: &Tree, tools: &Tree, folder: &Path) -> Result<String> {
    let existing = |places: [PathBuf; 2]| places.into_iter().find(|place| place.exists());
    let modules = existing(["usr/lib/modules", "lib/modules"].map(|at| package.path().join(at)));
    let from = sh.read_dir(modules.context("no modules")?)?.pop().context("no kernel")?;
    let release = from.file_name().context("no kernel")?.to_string_lossy().into_owned();
    let to = sh.create_dir(folder.join("lib/modules").join(&release))?;
    let image = [package.path().join(format!("boot/vmlinuz-{release}")), from.join("vmlinuz")];
    sh.copy_file(existing(image).context("no kernel image")?, folder.join("vmlinuz"))?;

    let _in_package = sh.push_dir(&from);
    let lists = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];
    let modules = (MODULES.iter())
        .flat_map(|module| [format!("kernel/{module}"), format!("kernel/{module}.xz")])
        .filter(|module| sh.path_exists(module));
    cmd!(sh, "cp -r --parents {lists...} {modules...} {to}").quiet().run()?;
    let busybox = tools.path().join("usr/bin/busybox");
    cmd!(sh, "find {to} -name *.xz -exec {busybox} unxz '{}' +").quiet().run()?;
    let depmod = tools.command("usr/sbin/depmod").arg("-b").arg(folder).arg(&release).status()?;
    ensure!(depmod.success(), "depmod failed");
    Ok(release)
}

/// The files of `modules` and of all that they need, in the order in which they load.
pub fn with_dependencies(
    tools: &Tree,
    folder: &Path,
    release: &str,
    modules: &[&str],
) -> Result<Vec<PathBuf>> {
    let mut modprobe = tools.command("usr/sbin/modprobe");
    modprobe.args(["--config=/dev/null", "--show-depends", "--set-version", release, "--dirname"]);
    let output = modprobe.arg(folder).arg("--all").args(modules).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut files = Vec::new();
    for line in String::from_utf8(output.stdout)?.lines() {
        let file = line.strip_prefix("insmod ").map(|file| PathBuf::from(file.trim()));
        files.extend(file.filter(|file| !files.contains(file)));
    }
    Ok(files)
}
