//! Puts our libibverbs and librdmacm in front of the system's, for a program and its children.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// The library's file, which is built and installed beside the command.
const FILE: &str = "libbareverbs";
/// The loader finds that all these are one file, and so loads one copy.
const NAMES: [&str; 4] = ["libibverbs.so.1", "libibverbs.so", "librdmacm.so.1", "librdmacm.so"];

fn prepend(command: &mut Command, variable: &str, value: impl Into<OsString>) {
    let mut value = value.into();
    value.extend(
        env::var_os(variable)
            .filter(|it| !it.is_empty())
            .iter()
            .flat_map(|it| [":".as_ref(), it.as_os_str()]),
    );
    command.env(variable, value);
}

/// Returns the folder that has the names, which must stay while programs start.
pub fn give_to(command: &mut Command, is_software: bool) -> Result<TempDir> {
    let library = env::current_exe()?.with_file_name(FILE);
    ensure!(cfg!(shared_library), "this build is not linked with glibc as a shared library");
    ensure!(library.exists(), "{library:?} is missing; `cargo build` makes it beside the command");
    let folder = TempDir::with_prefix("bareverbs-").context("cannot make a temporary folder")?;
    let is_plain =
        |path: &Path| !path.as_os_str().as_encoded_bytes().iter().any(|it| b": ".contains(it));
    ensure!(
        is_plain(folder.path()),
        "the loader takes no space or colon in {:?}; set TMPDIR",
        folder.path()
    );
    NAMES.iter().try_for_each(|name| symlink(&library, folder.path().join(name)))?;
    prepend(command, "LD_LIBRARY_PATH", folder.path());
    // That alone would lose to a program's own RPATH, and could not answer for the device node.
    prepend(command, "LD_PRELOAD", folder.path().join(NAMES[0]));
    // AddressSanitizer refuses to follow a preloaded library, though ours replaces no allocator.
    prepend(command, "ASAN_OPTIONS", "verify_asan_link_order=0");
    if is_software {
        let mut script = File::options()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(folder.path().join("rdma"))?;
        script.write_all(include_bytes!("rdma.sh"))?;
        env::var_os("PATH").inspect(|_| prepend(command, "PATH", folder.path()));
    }
    Ok(folder)
}
