//! Each board: how its image is built, and how QEMU boots it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::debian::{BACKPORTS, Packages};
use crate::rig::server;
use crate::{qemu, toolchain, workspace};

const OTHER_CPUS: Packages = Packages {
    name: "qemu-boards",
    suite: BACKPORTS,
    packages: &["qemu-system-arm", "qemu-system-riscv"],
};

/// A folder of `boards/`.
#[derive(Debug)]
pub struct Board {
    pub name: &'static str,
    pub target: &'static str,
    /// Without it, the software cards are inside the image.
    pub has_pci: bool,
    /// The emulator's packages, and its architecture.
    emulator: (&'static Packages, &'static str),
    flags: &'static str,
    /// What QEMU exits with when the image has passed.
    success: i32,
}

pub const X86: Board = Board {
    name: "x86_64",
    target: "x86_64-unknown-none",
    has_pci: true,
    emulator: (&qemu::X86, "x86_64"),
    flags: "-machine q35,sata=off,smbus=off -cpu qemu64,+pdpe1gb -serial stdio \
        -device isa-debug-exit,iobase=0xf4",
    success: 3,
};

pub const RISCV: Board = Board {
    name: "riscv64",
    target: "riscv64gc-unknown-none-elf",
    has_pci: true,
    emulator: (&OTHER_CPUS, "riscv64"),
    flags: "-machine virt -bios none -semihosting",
    success: 0,
};

pub const ARM: Board = Board {
    name: "aarch64",
    target: "aarch64-unknown-none",
    has_pci: true,
    emulator: (&OTHER_CPUS, "aarch64"),
    flags: "-machine virt,gic-version=2 -cpu cortex-a57 -semihosting",
    success: 0,
};

const CORTEX_M: Board = Board {
    name: "cortex-m",
    target: "thumbv7em-none-eabihf",
    has_pci: false,
    emulator: (&OTHER_CPUS, "arm"),
    flags: "-machine mps2-an386 -semihosting",
    success: 0,
};

impl Board {
    pub const ALL: &[Self] = &[X86, RISCV, ARM, CORTEX_M];

    /// Builds the image, and the program that decodes its log.
    pub fn build(&'static self) -> Result<Image> {
        self.build_with(&[])
    }

    pub(super) fn build_with(&'static self, settings: &[(&str, &str)]) -> Result<Image> {
        let (sh, cargo) = (shell(settings)?, env!("CARGO"));
        cmd!(sh, "{cargo} build --quiet --package board-log").quiet().run()?;
        self.cargo("build", settings)?;
        let (built, program) = (output().join(self.target), format!("board-{}", self.name));
        Ok(Image { board: self, path: built.join("release").join(program) })
    }

    pub(super) fn cargo(&self, subcommand: &str, settings: &[(&str, &str)]) -> Result<()> {
        let sh = shell(settings)?;
        sh.change_dir(self.name);
        let crates = if self.has_pci { "core" } else { "core,alloc" };
        Ok(toolchain::cargo(&sh, subcommand, self.target, crates)?.arg("--release").run()?)
    }

    /// Succeeds only if the image said that it passed, and then ended QEMU as it does after a pass.
    pub fn verdict(&self, log: &str, status: ExitStatus) -> Result<()> {
        if let Some((_, reason)) = log.split_once("failed: ") {
            bail!("{}", reason.trim_end());
        }
        ensure!(log.lines().last() == Some("passed"), "the image gave no result ({status})");
        ensure!(status.code() == Some(self.success), "the image passed, but then came {status}");
        Ok(())
    }
}

/// A shell in the boards' workspace, with these environment variables.
fn shell(settings: &[(&str, &str)]) -> Result<Shell> {
    let sh = workspace::shell()?;
    sh.set_var("CARGO_TARGET_DIR", output());
    settings.iter().for_each(|(name, value)| sh.set_var(name, value));
    sh.change_dir("boards");
    Ok(sh)
}

pub(super) fn output() -> PathBuf {
    workspace::target().join("boards")
}

/// A board's program, ready to boot.
#[derive(Debug)]
pub struct Image {
    pub board: &'static Board,
    path: PathBuf,
}

impl Image {
    /// QEMU, with the first `cards` cards of a server in `folder`. It prints the undecoded log.
    pub fn qemu(&self, folder: &Path, cards: usize, command_line: &str) -> Result<Command> {
        let (packages, architecture) = self.board.emulator;
        let mut qemu = qemu::command(packages, architecture)?;
        qemu.current_dir(folder).args(self.board.flags.split_whitespace());
        qemu.arg("-kernel").arg(&self.path).args(["-append", command_line]);
        if self.board.has_pci {
            qemu.args(["-object", "memory-backend-memfd,id=ram,size=128M,share=on"]);
            qemu.args(["-machine", "memory-backend=ram", "-m", "128M"]);
            // A receive's doorbell must not be overtaken by the message of another card.
            qemu.args(["-global", "vfio-user-pci.x-no-posted-writes=on"]);
        }
        for number in 1..=cards {
            qemu.args(["-device", &server::device(number, "pcie.0")]);
        }
        Ok(qemu)
    }

    /// The text of what QEMU has printed to the file `log` so far.
    pub fn decode(&self, log: &Path) -> Result<String> {
        let decoder = Command::new(output().join("debug/board-log"))
            .arg(&self.path)
            .stdin(File::open(log)?)
            .output()
            .context("cannot run the log's decoder")?;
        ensure!(decoder.status.success(), "{}", String::from_utf8_lossy(&decoder.stderr));
        Ok(String::from_utf8(decoder.stdout)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_pass_needs_both_the_word_and_the_status() {
        let passes = |board: &Board, log, code: i32| {
            board.verdict(log, ExitStatus::from_raw(code << 8)).is_ok()
        };
        assert!(passes(&X86, "opened\npassed\n", 3) && passes(&RISCV, "passed\n", 0));
        assert!(!passes(&X86, "passed\n", 0), "a triple fault");
        assert!(!passes(&RISCV, "opened\n", 0) && !passes(&RISCV, "", 0));
        assert!(!passes(&RISCV, "failed: why\npassed\n", 0));
    }
}
