//! Builds for targets whose standard library is not installed, from that library's sources.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::debian;

/// The sources must be those of the compiler in `rust-toolchain.toml`.
const SOURCES: &str = concat!("rust-src=", env!("CARGO_PKG_RUST_VERSION"), ".0");

/// `cargo SUBCOMMAND --target TARGET`, which first builds the standard library's `crates`.
pub fn cargo<'a>(sh: &'a Shell, subcommand: &str, target: &str, crates: &str) -> Result<Cmd<'a>> {
    let cargo = env!("CARGO");
    Ok(cmd!(sh, "{cargo} {subcommand} --quiet --target {target} -Zbuild-std={crates}")
        .quiet()
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library()?))
}

fn library() -> Result<PathBuf> {
    let folder = debian::cached("rust-src", &SOURCES, |sh, folder| {
        eprintln!("Fetching {SOURCES} from conda-forge");
        cmd!(sh, "micromamba create --yes --quiet --no-deps --always-copy --prefix {folder}/env --override-channels --channel conda-forge {SOURCES}")
            .quiet()
            .read()
            .context("fetching the standard library's sources needs micromamba")?;
        Ok(())
    })?;
    Ok(folder.join("env/lib/rustlib/src/rust/library"))
}
