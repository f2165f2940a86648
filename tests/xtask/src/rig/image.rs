//! The guest's software: Debian's kernel and tools, and an initramfs that mounts them over 9p.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::debian::{self, Packages, STABLE, Tree};
use crate::workspace;

const KERNEL: Packages =
    Packages { name: "kernel", suite: STABLE, packages: &["linux-image-amd64"] };

const TOOLS: Packages = Packages {
    name: "guest",
    suite: STABLE,
    packages: &[
        "bash",
        "busybox-static",
        "coreutils",
        "ethtool",
        "grep",
        "ibverbs-providers",
        "ibverbs-utils",
        "infiniband-diags",
        "iproute2",
        "kmod",
        "libc-bin",
        "libc6-dev",
        "libibverbs-dev",
        "opensm",
        "pciutils",
        "perftest",
        "python3-pyverbs",
        "rdma-core",
        "rdmacm-utils",
        "sed",
        "strace",
    ],
};

/// The modules that a guest can load, as files or folders. They are decompressed here, once,
/// because an emulated CPU is slow at it.
const MODULES: &[&str] = &[
    "crypto/crc32_generic.ko.xz",
    "crypto/crc32c_generic.ko.xz",
    "drivers/infiniband",
    "drivers/iommu",
    "drivers/net/ethernet/broadcom/bnxt",
    "drivers/net/ethernet/mellanox/mlx4",
    "drivers/net/net_failover.ko.xz",
    "drivers/net/veth.ko.xz",
    "drivers/net/virtio_net.ko.xz",
    "drivers/nvme",
    "drivers/vfio",
    "fs/9p",
    "fs/configfs",
    "fs/netfs",
    "lib",
    "net/802",
    "net/8021q",
    "net/9p",
    "net/core",
    "net/ipv4/udp_tunnel.ko.xz",
    "net/ipv6/ip6_udp_tunnel.ko.xz",
    "net/llc",
    "net/sched/sch_netem.ko.xz",
    "virt",
];

/// What the initramfs loads to reach everything else.
const EARLY_MODULES: [&str; 4] =
    ["fs/netfs/netfs.ko", "net/9p/9pnet.ko", "net/9p/9pnet_virtio.ko", "fs/9p/9p.ko"];

/// The files that every boot shares.
#[derive(Debug)]
pub struct Image {
    pub tools: Tree,
    /// Holds `vmlinuz`, `initramfs` and `lib/modules`.
    pub kernel: PathBuf,
}

impl Image {
    /// Fetches and builds whatever an earlier run did not.
    pub fn get() -> Result<Self> {
        let (tools, package) = (TOOLS.unpack()?, KERNEL.unpack()?);
        let init = fs::read_to_string(scripts().join("init"))?;
        let kernel = debian::cached("boot", &(KERNEL, TOOLS, MODULES, &init), |sh, folder| {
            let modules = copy_kernel(sh, &package, &tools, folder)?;
            pack_initramfs(sh, &tools, &modules, folder)
        })?;
        Ok(Self { tools, kernel })
    }

    /// Builds the C program in a folder of the scripts against the guest's headers and libraries.
    pub fn c_program(&self, name: &str) -> Result<PathBuf> {
        let mut files = Shell::new()?.read_dir(scripts().join(name))?;
        files.retain(|file| file.extension().is_some_and(|kind| kind == "c" || kind == "h"));
        let texts = files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
        files.retain(|file| file.extension().is_some_and(|kind| kind == "c"));
        let folder = debian::cached(name, &(TOOLS, texts), |sh, folder| {
            let (root, program) = (self.tools.path(), folder.join(name));
            let libraries = root.join("usr/lib/x86_64-linux-gnu");
            Ok(cmd!(sh, "cc --sysroot={root} -B{libraries} -O2 -Wall -Wextra -D_GNU_SOURCE")
                .args(files)
                .args(["-libverbs", "-o"])
                .arg(program)
                .quiet()
                .run()?)
        })?;
        Ok(folder.join(name))
    }
}

/// The guest's side of the rig.
pub fn scripts() -> PathBuf {
    workspace::root().join("tests/guest")
}

/// Returns the folder of the copied modules.
fn copy_kernel(sh: &Shell, package: &Tree, tools: &Tree, folder: &Path) -> Result<PathBuf> {
    let from = sh.read_dir(package.path().join("usr/lib/modules"))?.pop().context("no kernel")?;
    let release = from.file_name().context("no kernel")?.to_string_lossy();
    let to = sh.create_dir(folder.join(format!("lib/modules/{release}")))?;
    sh.copy_file(package.path().join(format!("boot/vmlinuz-{release}")), folder.join("vmlinuz"))?;

    let _in_package = sh.push_dir(&from);
    let lists = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];
    let modules = MODULES.iter().map(|module| format!("kernel/{module}"));
    cmd!(sh, "cp -r --parents {lists...} {modules...} {to}").quiet().run()?;
    let busybox = tools.path().join("usr/bin/busybox");
    cmd!(sh, "find {to} -name *.xz -exec {busybox} unxz '{}' +").quiet().run()?;
    let depmod = tools.command("usr/sbin/depmod").arg("-b").arg(folder).arg(&*release).status()?;
    ensure!(depmod.success(), "depmod failed");
    Ok(to.join("kernel"))
}

fn pack_initramfs(sh: &Shell, tools: &Tree, modules: &Path, folder: &Path) -> Result<()> {
    let staging = sh.create_dir(folder.join("staging"))?;
    let _in_staging = sh.push_dir(&staging);
    let busybox = tools.path().join("usr/bin/busybox");
    sh.copy_file(scripts().join("init"), "init")?;
    sh.copy_file(&busybox, sh.create_dir("busybox")?)?;
    for applet in cmd!(sh, "{busybox} --list").read()?.lines().filter(|name| *name != "busybox") {
        symlink("busybox", staging.join("busybox").join(applet))?;
    }
    let early = sh.create_dir("early")?;
    for (order, module) in EARLY_MODULES.iter().enumerate() {
        sh.copy_file(modules.join(module), early.join(format!("{order}.ko")))?;
    }
    let files = cmd!(sh, "find .").read()?;
    let archive = cmd!(sh, "{busybox} cpio -o -H newc -R 0:0").stdin(files).output()?.stdout;
    sh.write_file(folder.join("initramfs"), archive)?;
    Ok(sh.remove_path(&staging)?)
}
