//! Starts one guest. [`judge`](super::judge) follows its checks.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::{Result, ensure};

use super::console::{self, Event};
use super::image::{self, Image};
use super::judge::Judge;
use super::plan::{Boot, CLI};
use super::programs::Programs;
use super::server;
use crate::qemu::{self, Running};
use crate::{rdma_core, workspace};

/// Warnings show their level, and the guest's reports are never rate-limited. The rest saves time
/// on an emulated CPU, or keeps a busy host from looking like a fault in the guest.
const KERNEL_FLAGS: &str = "console=ttyS0 console_msg_format=syslog printk.devkmsg=on quiet \
    panic=-1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable nowatchdog \
    rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1 workqueue.cpu_intensive_thresh_us=0";

/// A guest that is ready to boot, with its cards already served.
#[derive(Debug)]
pub struct Guest<'a> {
    boot: &'a Boot,
    /// Holds the sockets and logs, and is `/rig/out` in the guest.
    folder: PathBuf,
    qemu: Command,
    events: (Sender<Event>, Receiver<Event>),
    _server: Option<Running>,
}

impl<'a> Guest<'a> {
    /// Fetches and builds what `boot` needs, and starts its server.
    pub fn prepare(boot: &'a Boot, programs: &Programs) -> Result<Self> {
        let image = Image::get(boot.kernel)?;
        let rdma_core = boot.needs_newer_rdma_core().then(rdma_core::fetch).transpose()?;
        let sh = workspace::shell()?;
        let folder = boot.folder();
        sh.remove_path(&folder)?;
        let bin = sh.create_dir(folder.join("bin"))?;
        sh.write_file(folder.join("plan.sh"), plan(boot, rdma_core.as_deref()))?;
        for name in ["verbs-check", "verbs-peer", "verbs-rules"] {
            sh.copy_file(image.c_program(name)?, &bin)?;
        }
        for (name, file) in programs.of(boot) {
            sh.hard_link(file, bin.join(name))?;
        }

        let qemu = qemu_command(boot, &image, rdma_core.as_deref(), &folder)?;
        let events = mpsc::channel();
        let (program, log) = (bin.join(CLI.name), events.0.clone());
        let start = || server::start(&program, &folder, &boot.cards, &boot.serve_flags, log);
        let _server = (!boot.cards.is_empty()).then(start).transpose()?;
        Ok(Self { boot, folder, qemu, events, _server })
    }

    /// Runs the checks and prints how each went. Returns the names of those that did not pass.
    pub fn check(self, show: Show) -> Result<Vec<String>> {
        self.check_and(show, || ()).map(|(failed, ())| failed)
    }

    /// The same, and then runs `after` while the cards are still served.
    pub fn check_and<T>(
        mut self,
        show: Show,
        after: impl FnOnce() -> T,
    ) -> Result<(Vec<String>, T)> {
        self.qemu.args(["-serial", "stdio"]).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut qemu = Running::start(&mut self.qemu)?;
        let output = BufReader::new(qemu.0.stdout.take().expect("it is piped"));
        let log = File::create(self.folder.join("console.log"))?;
        let (sender, events) = self.events;
        console::follow(output, log, sender, Event::GuestEnded, console::parse);
        Ok((Judge { boot: self.boot, folder: &self.folder, events, show }.follow(), after()))
    }

    /// Hands the terminal to the guest until it powers off.
    pub fn interact(mut self) -> Result<()> {
        let events = self.events.1;
        thread::spawn(move || {
            for event in events {
                if let Event::Complaint(violation) = event {
                    eprint!("{violation}\r\n");
                }
            }
        });
        self.qemu.args(["-chardev", "stdio,id=terminal,signal=off", "-serial", "chardev:terminal"]);
        let status = self.qemu.status()?;
        ensure!(status.success(), "QEMU ended with {status}");
        Ok(())
    }
}

/// What to print of a check that passes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Show {
    pub console: bool,
    pub output: bool,
}

/// The script that `tests/guest/run.sh` follows.
fn plan(boot: &Boot, rdma_core: Option<&Path>) -> String {
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let mut plan = format!("export FAMILY={} CARDS={}\n", boot.family, boot.cards.len());
    if let Some(prefix) = rdma_core {
        writeln!(plan, "use_rdma_core {}", quote(&prefix.to_string_lossy()))
            .expect("a string grows");
    }
    for check in &boot.checks {
        for (name, value) in &check.variables {
            write!(plan, "{name}={} ", quote(value)).expect("a string grows");
        }
        let prelude = if check.needs_drivers { "up; " } else { "" };
        let command = quote(&format!("{prelude}{}", check.command));
        writeln!(plan, "run_check {} {command}", check.log()).expect("a string grows");
    }
    plan
}

fn qemu_command(
    boot: &Boot,
    image: &Image,
    rdma_core: Option<&Path>,
    folder: &Path,
) -> Result<Command> {
    let mut qemu = qemu::command(&qemu::X86, "x86_64")?;
    qemu.current_dir(folder);
    // Two CPUs, since both ends of a stock ping-pong spin. Cards reach memory only if it is shared.
    qemu.args(["-machine", "q35,memory-backend=ram,kernel-irqchip=split,sata=off,smbus=off"]);
    qemu.args(["-object", "memory-backend-memfd,id=ram,size=3G,share=on"]);
    qemu.args(["-m", "3G", "-smp", "2", "-cpu", "Nehalem"]);
    let mut kernel_flags = [&[KERNEL_FLAGS], &boot.kernel_flags[..]].concat();
    if boot.iommu {
        qemu.args(["-device", "intel-iommu,caching-mode=on,intremap=on"]);
        kernel_flags.push("intel_iommu=on");
    }
    // A root port of its own puts a card alone in its IOMMU group.
    for number in 1..=boot.cards.len() {
        qemu.args(["-device", &format!("pcie-root-port,id=slot{number},chassis={number}")]);
        qemu.args(["-device", &server::device(number, &format!("slot{number}"))]);
    }
    let shares = [
        ("debian", image.tools.path(), "on"),
        ("modules", &image.kernel.join("lib/modules"), "on"),
        ("scripts", &image::scripts(), "on"),
        ("bin", &folder.join("bin"), "on"),
        ("out", folder, "off"),
    ];
    let newer = rdma_core.map(|prefix| ("rdma-core", prefix, "on"));
    for (tag, path, readonly) in shares.into_iter().chain(newer) {
        let path = fs::canonicalize(path)?.to_string_lossy().replace(',', ",,");
        let options = format!("mount_tag={tag},security_model=none,readonly={readonly}");
        qemu.args(["-virtfs", &format!("local,path={path},{options}")]);
    }
    qemu.arg("-kernel").arg(image.kernel.join("vmlinuz"));
    qemu.arg("-initrd").arg(image.kernel.join("initramfs"));
    qemu.args(["-append", &kernel_flags.join(" ")]).args(&boot.qemu_flags);
    Ok(qemu)
}
