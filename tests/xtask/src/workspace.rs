//! The workspace's folders, and programs built from it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// The top folder of the workspace.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("xtask is two folders down")
}

/// Where rigs keep what they fetch and build.
pub fn target() -> PathBuf {
    root().join("target")
}

/// A shell whose working folder is the top of the workspace.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    Ok(sh)
}

/// With `--workspace`, this makes cargo choose the features that `cargo test --workspace` has, so
/// that no crate is built twice. Any example would do, and this one is small.
pub const AS_FOR_TESTS: &str = "--example=table";

/// Runs `cargo ARGS`, which must build one program beside that example, and returns its path.
pub fn build(args: &[&str]) -> Result<PathBuf> {
    let sh = shell()?;
    let cargo = env!("CARGO");
    let messages =
        cmd!(sh, "{cargo} {args...} --quiet --message-format=json-render-diagnostics").read()?;
    messages
        .lines()
        .rev()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .filter(|message| message["target"]["name"] != "table")
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("`cargo {}` built no program", args.join(" ")))
}
