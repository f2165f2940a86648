//! `bareverbs run`: one fabric of software cards, or one real card, for a program and all its children.

use std::ffi::OsString;
use std::fs::File;
use std::net::IpAddr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use bareverbs_capi::variables::{ADDRESS, DEVICE, QUIET};
use bareverbs_model::Model;
use bareverbs_model::shared::{Hub, HubOptions, VARIABLE};
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::{cards, lab, libraries, output};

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
    /// The kind of software card that each process gets, or a real card for C programs to use
    #[arg(short, long, value_name = "NAME", default_value = Model::ALL[0].name())]
    device: String,
    /// The IP address of a RoCE card under VFIO
    #[arg(long, value_name = "ADDRESS")]
    address: Option<IpAddr>,
    /// Do not explain on standard error why a C program's calls and requests fail
    #[arg(short, long)]
    quiet: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    lab: lab::Args,
}

impl Args {
    fn hub(&self, model: Model) -> Result<Hub> {
        let options = HubOptions::new(model).seed(self.lab.seed.unwrap_or(0));
        let mut options = self.lab.fault.iter().copied().fold(options, HubOptions::fault);
        if let Some(path) = &self.lab.pcap {
            options = options
                .capture(File::create(path).with_context(|| format!("cannot write {path:?}"))?);
        }
        Ok(Hub::new(options)?)
    }

    /// Tells a program of its card, in place of any that this process has been told of.
    fn choose_card(&self, command: &mut Command) -> Result<Option<Hub>> {
        let spec = cards::model(&self.device)?;
        ensure!(
            spec.is_none_or(|it| it == it.model().into()),
            "a shared fabric takes a plain model, with no options and no real card's figures"
        );
        let hub = spec.map(|it| self.hub(it.model())).transpose()?;
        let real = hub
            .is_none()
            .then(|| self.lab.refuse(&self.device).and_then(|()| cards::real_name(&self.device)));
        let real = real.transpose()?;
        let is_vfio = real.as_ref().is_some_and(|name| name.starts_with("vfio:"));
        ensure!(self.address.is_none() || is_vfio, "--address is only for a card under VFIO");
        let variables = [
            (VARIABLE, hub.as_ref().map(|it| it.place().into())),
            (DEVICE, real),
            (ADDRESS, self.address.map(|it| it.to_string())),
            (QUIET, self.quiet.then(|| "1".into())),
        ];
        for (name, value) in variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        Ok(hub)
    }
}

/// Gives the program's own status, or 128 and the number of the signal that ended it.
pub fn run(args: &Args) -> Result<ExitCode> {
    let (name, arguments) = args.program.split_first().context("there is no program")?;
    let mut command = Command::new(name);
    let hub = args.choose_card(command.args(arguments))?;
    let _libraries = match libraries::give_to(&mut command, hub.is_some()) {
        Err(error) if hub.is_none() => return Err(error),
        // Programs in Rust need none.
        given => given
            .inspect_err(|it| {
                output::complain(&format!("warning: C programs will find no card: {it:#}"))
            })
            .ok(),
    };

    let (signals, before) =
        (SigSet::from_iter(SIGNALS) | Signal::SIGCHLD, SigSet::thread_get_mask()?);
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
