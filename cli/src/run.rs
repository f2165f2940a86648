//! `bareverbs run`: one fabric of software cards for a program and all its children.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use bareverbs_model::Model;
use bareverbs_model::shared::{Hub, HubOptions, VARIABLE};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::{lab, output};

/// The signals that are passed on.
const SIGNALS: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

/// The statuses that a shell gives for a program that cannot be run, and for one that is not found.
const NOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The kind of card that each process gets
    #[arg(short, long, value_name = "MODEL", default_value_t = Model::ALL[0])]
    device: Model,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    lab: lab::Args,
}

/// Gives the program's own status, or 128 and the number of the signal that ended it.
pub fn run(Args { device, program, lab }: &Args) -> Result<ExitCode> {
    let options = HubOptions::new(*device).seed(lab.seed.unwrap_or(0));
    let mut options = lab.fault.iter().copied().fold(options, HubOptions::fault);
    if let Some(path) = &lab.pcap {
        options =
            options.capture(File::create(path).with_context(|| format!("cannot write {path:?}"))?);
    }
    let hub = Hub::new(options)?;

    let (signals, before) =
        (SigSet::from_iter(SIGNALS) | Signal::SIGCHLD, SigSet::thread_get_mask()?);
    let (name, arguments) = program.split_first().context("there is no program")?;
    let mut command = Command::new(name);
    command.args(arguments).env(VARIABLE, hub.place());
    // SAFETY: setting the mask is one system call, which a forked child may make.
    unsafe { command.pre_exec(move || Ok(before.thread_set_mask()?)) };
    signals.thread_block()?;
    let arrivals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            output::complain(&format!("error: cannot run {name:?}: {error}"));
            let is_missing = error.kind() == std::io::ErrorKind::NotFound;
            return Ok(if is_missing { NOT_FOUND } else { NOT_RUN }.into());
        }
    };
    loop {
        if let Some(status) = child.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok((code.unwrap_or(1) as u8).into());
        }
        let Some(arrival) = arrivals.read_signal()? else { continue };
        let signal = Signal::try_from(arrival.ssi_signo as i32)?;
        // What a terminal's keys send has reached the program already.
        let is_typed = arrival.ssi_code == nix::libc::SI_KERNEL && signal != Signal::SIGHUP;
        if signal != Signal::SIGCHLD && !is_typed {
            signal::kill(Pid::from_raw(child.id() as i32), signal)?;
        }
    }
}
