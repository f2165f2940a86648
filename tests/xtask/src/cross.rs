//! Runs the tests of the core and the model on other CPUs, under `qemu-user`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::debian::{Packages, STABLE, Tree};
use crate::{toolchain, workspace};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The CPU [default: each in turn]
    #[arg(ignore_case = true)]
    target: Option<Cpu>,
    /// Passed on to `cargo test`: which test programs to build, or a part of a test's name
    #[arg(last = true)]
    tests: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Cpu {
    /// 64 bits, big-endian
    Powerpc64,
    /// 64 bits, little-endian
    Aarch64,
    /// 32 bits, little-endian
    Armv7,
}

/// What Rust, Debian and QEMU each call a CPU.
struct Row {
    rust: &'static str,
    debian: &'static str,
    qemu: &'static str,
    /// Where a program looks for its loader.
    loader: &'static str,
    /// The linker, the C library and the compiler's run-time library.
    packages: &'static [&'static str],
}

const QEMU: Packages = Packages { name: "qemu-user", suite: STABLE, packages: &["qemu-user"] };
/// The version of GCC in that release.
const GCC: &str = "14";

/// Tests that start the compiler or their own program, which `qemu-user` does not follow.
const STARTS_PROGRAMS: [&str; 2] = ["misuse_does_not_compile", "a_tap_that_panics"];

impl Cpu {
    fn row(self) -> Row {
        match self {
            Self::Powerpc64 => Row {
                rust: "powerpc64-unknown-linux-gnu",
                debian: "powerpc64-linux-gnu",
                qemu: "ppc64",
                loader: "/lib64/ld64.so.1",
                packages: &[
                    "binutils-powerpc64-linux-gnu",
                    "libc6-dev-ppc64-cross",
                    "libgcc-14-dev-ppc64-cross",
                ],
            },
            Self::Aarch64 => Row {
                rust: "aarch64-unknown-linux-gnu",
                debian: "aarch64-linux-gnu",
                qemu: "aarch64",
                loader: "/lib/ld-linux-aarch64.so.1",
                packages: &[
                    "binutils-aarch64-linux-gnu",
                    "libc6-dev-arm64-cross",
                    "libgcc-14-dev-arm64-cross",
                ],
            },
            Self::Armv7 => Row {
                rust: "armv7-unknown-linux-gnueabihf",
                debian: "arm-linux-gnueabihf",
                qemu: "arm",
                loader: "/lib/ld-linux-armhf.so.3",
                packages: &[
                    "binutils-arm-linux-gnueabihf",
                    "libc6-dev-armhf-cross",
                    "libgcc-14-dev-armhf-cross",
                ],
            },
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let cpus = args.target.as_ref().map_or(Cpu::value_variants(), std::slice::from_ref);
    cpus.iter().map(|cpu| cpu.row()).try_for_each(|row| {
        test(&row, &args.tests).with_context(|| format!("the tests failed on {}", row.rust))?;
        println!("{}: passed", row.rust);
        Ok(())
    })
}

fn test(row: &Row, tests: &[String]) -> Result<()> {
    let tree = Packages { name: row.debian, suite: STABLE, packages: row.packages }.unpack()?;
    let qemu = QEMU.unpack()?.path().join(format!("usr/bin/qemu-{}", row.qemu));
    let folder = workspace::target().join("cross");
    let setting = |name: &str, value: &Path| format!("target.{}.{name}=[{value:?}]", row.rust);
    let sh = workspace::shell()?;
    let command = toolchain::cargo(&sh, "test", row.rust, "std")?
        .args(["-p", "bareverbs", "-p", "bareverbs-model", "-p", "bareverbs-tests"])
        .args(["--no-fail-fast", "--config", &setting("runner", &qemu)])
        .args(tests)
        .arg("--")
        .args(STARTS_PROGRAMS.iter().flat_map(|test| ["--skip", test]))
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        // The standard library takes this profile too. Debug assertions stay on.
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "1")
        .env("QEMU_LD_PREFIX", tree.path().join("usr").join(row.debian));
    let flags = format!("-Clinker={}", linker(row, &tree, &folder)?.display());
    let flags = ["CARGO_ENCODED_RUSTFLAGS", "CARGO_ENCODED_RUSTDOCFLAGS"].map(|it| (it, &flags));
    Ok(command.envs(flags).run()?)
}

/// Writes a script that links as the C compiler would, and whose name tells `rustc` that it is
/// an `ld`. The C compiler cannot be used: what it starts would run on this machine's libraries.
fn linker(row: &Row, tree: &Tree, folder: &Path) -> Result<PathBuf> {
    let Row { debian, loader, .. } = row;
    let ld = tree.command(&format!("usr/bin/{debian}-ld"));
    let words = [ld.get_program()].into_iter().chain(ld.get_args());
    let ld: Vec<_> = words.map(|word| format!("'{}'", word.display())).collect();
    let (ld, root) = (ld.join(" "), format!("'{}'", tree.path().display()));
    let libc = format!("{root}/usr/{debian}/lib");
    let gcc = format!("{root}/usr/lib/gcc-cross/{debian}/{GCC}");
    let text = format!(
        "#!/bin/sh\n\
         exec {ld} --sysroot={root} --dynamic-linker={loader} -L{gcc} -L{libc} -rpath-link={libc} \
         {libc}/Scrt1.o {libc}/crti.o {gcc}/crtbeginS.o \"$@\" {gcc}/crtendS.o {libc}/crtn.o\n"
    );
    let script = folder.join(format!("{debian}-ld"));
    fs::create_dir_all(folder)?;
    fs::write(&script, text)?;
    fs::set_permissions(&script, Permissions::from_mode(0o755))?;
    Ok(script)
}
