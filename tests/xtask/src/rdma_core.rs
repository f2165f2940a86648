//! A newer rdma-core than Debian's, from conda-forge.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::debian;

/// The release that the figures in the docs are measured against.
const RDMA_CORE: &str = "rdma-core=65";

/// Returns its prefix. An installation knows its own path, so it is made in place, and marked once
/// it is whole.
pub fn fetch() -> Result<PathBuf> {
    let prefix = debian::downloads()?.join(RDMA_CORE.replace('=', "-"));
    let mark = prefix.join("fetched");
    let _lock = (!mark.exists()).then(debian::lock).transpose()?;
    if !mark.exists() {
        eprintln!("Fetching {RDMA_CORE} from conda-forge");
        let sh = Shell::new()?;
        sh.remove_path(&prefix)?;
        cmd!(sh, "micromamba create --yes --quiet --prefix {prefix} --override-channels --channel conda-forge {RDMA_CORE}")
            .quiet()
            .read()
            .context("fetching rdma-core needs micromamba")?;
        sh.write_file(mark, "")?;
    }
    Ok(prefix)
}
