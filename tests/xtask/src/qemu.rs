//! A QEMU that can plug in a served card.

use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::debian::{BACKPORTS, Packages};

/// The x86 system emulator.
pub const X86: Packages =
    Packages { name: "qemu-x86", suite: BACKPORTS, packages: &["qemu-system-x86"] };

/// `qemu-system-ARCHITECTURE` from `packages`, in software emulation, with no device yet.
pub fn command(packages: &Packages, architecture: &str) -> Result<Command> {
    let tree = packages.unpack()?;
    let mut qemu = tree.command(&format!("usr/bin/qemu-system-{architecture}"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.path().join(firmware));
    }
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    qemu.args(["-accel", "tcg", "-nic", "none"]);
    Ok(qemu)
}

/// A child process that ends when this is dropped, so that no failure leaves one running.
#[derive(Debug)]
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| format!("cannot start {command:?}"))
    }

    /// Waits for it to end by itself.
    pub fn wait(&mut self, patience: Duration) -> Result<ExitStatus> {
        let started = Instant::now();
        loop {
            if let Some(status) = self.0.try_wait()? {
                return Ok(status);
            }
            ensure!(started.elapsed() < patience, "it had not ended after {patience:?}");
            thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
