//! The guest's software: Debian's kernel and tools, and an initramfs that mounts them over 9p.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::kernel::{self, Kernel};
use crate::debian::{self, Packages, STABLE, Tree};
use crate::workspace;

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

/// What the initramfs loads to reach everything else.
const EARLY_MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p"];

/// The files that every boot of one kernel shares.
#[derive(Debug)]
pub struct Image {
    pub tools: Tree,
    /// Holds `vmlinuz`, `initramfs` and `lib/modules`.
    pub kernel: PathBuf,
}

impl Image {
    /// Fetches and builds whatever an earlier run did not.
    pub fn get(kernel: Kernel) -> Result<Self> {
        let (tools, package) = (TOOLS.unpack()?, kernel.unpack()?);
        let init = fs::read_to_string(scripts().join("init"))?;
        let key = (package.path().file_name(), TOOLS, kernel::MODULES, EARLY_MODULES, &init);
        let kernel = debian::cached("boot", &key, |sh, folder| {
            let release = kernel::copy(sh, &package, &tools, folder)?;
            let early = kernel::with_dependencies(&tools, folder, &release, EARLY_MODULES)?;
            pack_initramfs(sh, &tools, &early, folder)
        })?;
        Ok(Self { tools, kernel })
    }

    /// The kernel's release, as `uname -r` gives it.
    pub fn release(&self) -> Result<String> {
        let modules = fs::read_dir(self.kernel.join("lib/modules"))?.next().context("no kernel")?;
        Ok(modules?.file_name().to_string_lossy().into_owned())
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

fn pack_initramfs(sh: &Shell, tools: &Tree, modules: &[PathBuf], folder: &Path) -> Result<()> {
    let staging = sh.create_dir(folder.join("staging"))?;
    let _in_staging = sh.push_dir(&staging);
    let busybox = tools.path().join("usr/bin/busybox");
    sh.copy_file(scripts().join("init"), "init")?;
    sh.copy_file(&busybox, sh.create_dir("busybox")?)?;
    for applet in cmd!(sh, "{busybox} --list").read()?.lines().filter(|name| *name != "busybox") {
        symlink("busybox", staging.join("busybox").join(applet))?;
    }
    let early = sh.create_dir("early")?;
    for (order, module) in modules.iter().enumerate() {
        sh.copy_file(module, early.join(format!("{order:02}.ko")))?;
    }
    let files = cmd!(sh, "find .").read()?;
    let archive = cmd!(sh, "{busybox} cpio -o -H newc -R 0:0").stdin(files).output()?.stdout;
    sh.write_file(folder.join("initramfs"), archive)?;
    Ok(sh.remove_path(&staging)?)
}
