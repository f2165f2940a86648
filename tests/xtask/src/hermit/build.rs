//! Builds Hermit's kernel, a loader for it, and our applications.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::{debian, toolchain, workspace};

/// The last version whose source is on crates.io.
const KERNEL: &str = "0.11.0";
/// It has no network drivers, which take long to build, and one core, since more need LLVM's tools.
const FEATURES: &str = "pci,acpi,fsgsbase";
/// For a checkout: the defaults of 0.13, less its network and file drivers.
const CHECKOUT_FEATURES: &str = "pci,acpi,fsgsbase,smp,kernel-stack";
const CHECKOUT_CORES: u8 = 4;
/// The kernel's compiler was a nightly one that still took this attribute without `unsafe`.
const RESPELLING: &str = r"s/^#\[naked\]/#[unsafe(naked)]/";

const BARE: &str = "x86_64-unknown-none";
const HERMIT: &str = "x86_64-unknown-hermit";

/// The built programs.
#[derive(Debug)]
pub struct Images {
    pub loader: PathBuf,
    /// The folder of the applications.
    pub applications: PathBuf,
    /// How many cores they are given.
    pub cores: u8,
}

impl Images {
    /// Fetches and builds whatever an earlier run did not. The kernel is that in `checkout`, if
    /// there is one.
    pub fn build(checkout: Option<&Path>) -> Result<Self> {
        let (sh, ours) = (workspace::shell()?, Path::new("tests/hermit/Cargo.toml"));
        let (kernel, cores) = match checkout {
            Some(source) => (kernel(&sh, source, CHECKOUT_FEATURES)?, CHECKOUT_CORES),
            None => (kernel(&sh, &source()?, FEATURES)?, 1),
        };
        cargo(&sh, "build", BARE, "core,alloc", ours)?.arg("--package=loader").run()?;
        cargo(&sh, "build", HERMIT, "std,panic_abort", ours)?
            .args(["--package=checks", "-Zbuild-std-features=compiler-builtins-mem"])
            .env("CARGO_ENCODED_RUSTFLAGS", format!("-Clink-arg={}", kernel.display()))
            .run()?;
        Ok(Self { loader: output(BARE).join("loader"), applications: output(HERMIT), cores })
    }
}

pub fn folder() -> PathBuf {
    workspace::target().join("hermit")
}

fn output(target: &str) -> PathBuf {
    folder().join(target).join("debug")
}

/// One folder and one profile, so that the kernel and the loader share their standard library.
/// Optimising would take longer than it saves.
fn cargo<'a>(
    sh: &'a Shell,
    subcommand: &str,
    target: &str,
    crates: &str,
    manifest: &Path,
) -> Result<Cmd<'a>> {
    let profile = ["debug=false", "debug-assertions=false", "incremental=false", "panic='abort'"];
    Ok(toolchain::cargo(sh, subcommand, target, crates)?
        .args(profile.map(|setting| format!("--config=profile.dev.{setting}")))
        .args(["--locked", "--manifest-path"])
        .arg(manifest)
        .arg("--target-dir")
        .arg(folder()))
}

/// The kernel as one object that exports only its entry and its system calls. It has a standard
/// library of its own, whose symbols must not meet the application's.
fn kernel(sh: &Shell, source: &Path, features: &str) -> Result<PathBuf> {
    cargo(sh, "rustc", BARE, "core,alloc", &source.join("Cargo.toml"))?
        .args(["--lib", "--crate-type=staticlib", "--no-default-features", "--features", features])
        .args(["--", "--cap-lints=allow"])
        .env("HERMIT_LOG_LEVEL_FILTER", "warn")
        .run()?;
    // The object is named by its contents, so that another kernel makes cargo link again.
    let archive = output(BARE).join("libhermit.a");
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::fs::read(&archive)?);
    let object = folder().join(format!("kernel-{digest:x}.o"));
    if !object.exists() {
        let partial = folder().join("kernel.partial");
        cmd!(sh, "ld --relocatable --whole-archive {archive} -o {partial}").quiet().run()?;
        cmd!(sh, "objcopy --wildcard -G sys_* -G _start {partial}").quiet().run()?;
        std::fs::rename(partial, &object)?;
    }
    Ok(object)
}

/// A copy of the kernel's crate that this compiler accepts.
fn source() -> Result<PathBuf> {
    let folder = debian::cached("hermit-kernel", &(KERNEL, RESPELLING), |sh, folder| {
        eprintln!("Fetching hermit-kernel {KERNEL} from crates.io");
        let (cargo, wish) = (env!("CARGO"), folder.join("Cargo.toml"));
        sh.write_file(folder.join("src/lib.rs"), "")?;
        let dependency = format!("{{ version = '={KERNEL}', default-features = false }}");
        let manifest = "workspace = {}\npackage.name = 'wish'\npackage.edition = '2024'\n";
        sh.write_file(&wish, format!("{manifest}dependencies.hermit-kernel = {dependency}\n"))?;
        let found =
            cmd!(sh, "{cargo} metadata --quiet --format-version=1 --filter-platform={BARE}");
        let found: Value = serde_json::from_str(&found.arg("--manifest-path").arg(wish).read()?)?;
        let mut packages = found["packages"].as_array().into_iter().flatten();
        let manifest = packages.find(|package| package["name"] == "hermit-kernel");
        let manifest = manifest.and_then(|package| package["manifest_path"].as_str());
        let original = manifest.and_then(|path| Path::new(path).parent()).context("no source")?;

        let copy = folder.join("kernel");
        cmd!(sh, "cp -r {original} {copy}").quiet().run()?;
        cmd!(sh, "find {copy}/src -name *.rs -exec sed -i {RESPELLING} '{}' +").quiet().run()?;
        sh.remove_path(copy.join("rust-toolchain.toml"))?;
        let manifest = sh.read_file(copy.join("Cargo.toml"))?;
        Ok(sh.write_file(copy.join("Cargo.toml"), manifest + "\n[workspace]\n")?)
    })?;
    Ok(folder.join("kernel"))
}
