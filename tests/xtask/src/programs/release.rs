//! The programs of one release, ready to run by their names.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::debian::{self, OLD_STABLE, Packages, STABLE};
use crate::{rdma_core, workspace};

const SMALL: &[&str] = &["ibverbs-utils", "perftest", "rdmacm-utils"];
const LARGE: &[&str] = &[
    "fio",
    "ibverbs-utils",
    "iproute2",
    "libfabric-bin",
    "openmpi-bin",
    "python3-mpi4py",
    "python3-pyverbs",
    "qperf",
    "rdma-core",
    "ucx-utils",
];
/// Those that get a wrapper, by how their names start.
const WANTED: &[&str] = &[
    "fi_", "fio", "ib_", "ibv_", "ip", "mckey", "mpirun", "prte", "python3", "qperf", "rdma_",
    "rping", "ucmatose", "ucx_", "udaddy",
];
/// Ours, in C.
const SOURCES: [&str; 3] =
    ["tests/programs/promises", "tests/guest/verbs-check", "tests/guest/verbs-rules"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    /// Debian 12, with rdma-core 44.
    Bookworm,
    /// Debian 13, with rdma-core 56.
    Trixie,
    /// rdma-core 65 from conda-forge, whose programs have an RPATH, and ours built against it.
    Latest,
}

pub struct Prepared {
    pub tree: PathBuf,
    pub path: String,
}

impl Release {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bookworm => OLD_STABLE,
            Self::Trixie => STABLE,
            Self::Latest => "latest",
        }
    }

    pub fn prepare(self, is_large: bool) -> Result<Prepared> {
        let (tree, ours) = if self == Self::Latest { compile()? } else { self.wrap(is_large)? };
        let theirs = if self == Self::Latest { tree.join("bin") } else { ours.clone() };
        Ok(Prepared {
            path: format!("{}:{}:/usr/bin:/bin", ours.display(), theirs.display()),
            tree,
        })
    }

    /// Gives each program a script that starts it on its own release's loader. Our libraries come
    /// first there only by what `bareverbs run` has set.
    fn wrap(self, is_large: bool) -> Result<(PathBuf, PathBuf)> {
        let packages = if is_large { LARGE } else { SMALL };
        let tree =
            Packages { name: "programs", suite: self.name(), packages }.unpack()?.path().to_owned();
        let wrappers = debian::cached("wrappers", &(&tree, WANTED), |sh, folder| {
            let places = [
                "usr/lib/x86_64-linux-gnu",
                "lib/x86_64-linux-gnu",
                "usr/lib/x86_64-linux-gnu/ceph",
                "usr/lib",
            ]
            .map(|it| tree.join(it));
            let loader =
                places.iter().map(|it| it.join("ld-linux-x86-64.so.2")).find(|it| it.exists());
            let (loader, libraries) =
                (loader.context("the tree has no loader")?, std::env::join_paths(&places)?);
            // Its package would make this link as it is installed. libfabric needs it.
            symlink(
                tree.join("usr/lib/libpsm1/libpsm_infinipath.so.1.16"),
                folder.join("libpsm_infinipath.so.1"),
            )?;
            for program in sh.read_dir(tree.join("usr/bin"))? {
                let name = program
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .replace(".openmpi", "");
                if WANTED.iter().any(|it| name.starts_with(it)) {
                    let usual = program.with_file_name(&name);
                    let start = format!(
                        "{loader:?} --argv0 {usual:?} --library-path \"$LD_LIBRARY_PATH:${{0%/*}}\":{libraries:?} {program:?}"
                    );
                    sh.write_file(folder.join(&name), format!("#!/bin/sh\nexec {start} \"$@\"\n"))?;
                    fs::set_permissions(folder.join(&name), Permissions::from_mode(0o755))?;
                }
            }
            Ok(())
        })?;
        Ok((tree, wrappers))
    }
}

fn compile() -> Result<(PathBuf, PathBuf)> {
    let (sh, prefix) = (workspace::shell()?, rdma_core::fetch()?);
    let files = SOURCES.iter().map(|it| sh.read_dir(it)).collect::<Result<Vec<_>, _>>()?;
    let texts = files.iter().flatten().map(fs::read).collect::<Result<Vec<_>, _>>()?;
    let built = debian::cached("c-programs", &texts, |sh, folder| {
        for files in &files {
            let sources = files.iter().filter(|it| it.extension().is_some_and(|it| it == "c"));
            let program = folder
                .join(files[0].parent().and_then(|it| it.file_name()).context("it has no folder")?);
            cmd!(sh, "cc -O2 -Wall -pthread -D_GNU_SOURCE= -I{prefix}/include {sources...} -o {program} -L{prefix}/lib -Wl,-rpath-link,{prefix}/lib -libverbs -lrdmacm").quiet().run()?;
        }
        Ok(())
    })?;
    Ok((prefix, built))
}
