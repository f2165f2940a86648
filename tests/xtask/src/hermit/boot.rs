//! One boot of a Hermit application.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Images;
use crate::qemu::{self, Running};
use crate::rig::server;

/// What QEMU exits with when Hermit's `main` has succeeded. After an early crash it exits with 0.
const SUCCESS: i32 = 3;

/// A running application.
#[derive(Debug)]
pub struct Boot {
    qemu: Running,
    console: PathBuf,
}

impl Images {
    /// Boots `application` with the first `cards` cards of a server in `folder`.
    pub fn boot(
        &self,
        application: &str,
        argument: &str,
        folder: &Path,
        cards: usize,
    ) -> Result<Boot> {
        let mut qemu = qemu::command(&qemu::X86, "x86_64")?;
        // Most of the memory is above 4 GiB, so that the heap is not contiguous.
        qemu.args(["-machine", "q35,memory-backend=ram,max-ram-below-4g=64M,sata=off,smbus=off"]);
        qemu.args(["-object", "memory-backend-memfd,id=ram,size=192M,share=on", "-m", "192M"]);
        qemu.args(["-cpu", "max", "-serial", "stdio", "-device", "isa-debug-exit,iobase=0xf4"]);
        qemu.args(["-smp", &self.cores.to_string()]);
        qemu.args(["-global", "vfio-user-pci.x-no-posted-writes=on"]);
        // The first card is on the root bus, and the others are behind bridges.
        for number in 1..=cards {
            let mut bus = "pcie.0".into();
            if number > 1 {
                bus = format!("slot{number}");
                qemu.args(["-device", &format!("pcie-root-port,id={bus},chassis={number}")]);
            }
            qemu.args(["-device", &server::device(number, &bus)]);
        }
        qemu.arg("-kernel").arg(&self.loader);
        qemu.arg("-initrd").arg(self.applications.join(application));
        // Left to itself Hermit times its CPU against a timer, which a busy host makes go wrong.
        qemu.args(["-append", &format!("-freq 2500 -- {argument}")]);
        let console = folder.join("console.log");
        let log = File::create(&console)?;
        qemu.current_dir(folder).stdin(Stdio::null()).stderr(log.try_clone()?).stdout(log);
        Ok(Boot { qemu: Running::start(&mut qemu)?, console })
    }
}

impl Boot {
    /// What it has printed so far.
    pub fn console(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.console)?).into())
    }

    /// Waits for its end, and returns its summary if it passed.
    pub fn finish(&mut self, patience: Duration) -> Result<String> {
        let status = self.qemu.wait(patience)?;
        verdict(&self.console()?, status.code())
    }
}

fn verdict(console: &str, code: Option<i32>) -> Result<String> {
    ensure!(console.lines().any(|line| line == "passed"), "the application did not pass");
    ensure!(code == Some(SUCCESS), "the application passed, but then QEMU exited with {code:?}");
    Ok(console.lines().find_map(|line| line.strip_prefix("summary: ")).unwrap_or("").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_needs_the_applications_word_and_a_clean_end() {
        assert_eq!(verdict("summary: fine\r\npassed\r\n", Some(3)).unwrap(), "fine");
        for (console, code) in [("", Some(3)), ("not passed\n", Some(3)), ("passed\n", Some(0))] {
            assert!(verdict(console, code).is_err());
        }
    }
}
