//! `cargo xtask programs`: unmodified C programs on our libibverbs and librdmacm.

mod interface;
mod release;
mod table;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use table::Check;

use crate::workspace;

/// The user and the group that own nothing.
const NOBODY: u32 = 65534;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Checks to run, each by a part of its name, such as `trixie/perftest` [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Only the short form, which CI runs
    #[arg(long)]
    quick: bool,
    /// Only name the checks
    #[arg(long)]
    list: bool,
    /// Use an optimised build
    #[arg(long)]
    release: bool,
}

fn folder() -> PathBuf {
    workspace::target().join("programs")
}

/// Builds the command, and with it the library beside it.
fn build(is_optimised: bool) -> Result<PathBuf> {
    let choice = if is_optimised {
        ["--release", "--package=bareverbs-cli"]
    } else {
        ["--workspace", workspace::AS_FOR_TESTS]
    };
    let built = workspace::build(
        &[&["build", "--bin=bareverbs", "--bin=libbareverbs"][..], &choice].concat(),
    )?;
    Ok(built.with_file_name("bareverbs"))
}

/// Root gives way to `nobody`, if that user can reach the checkout.
fn user(command: &Path) -> Result<Option<u32>> {
    if fs::metadata("/proc/self")?.uid() != 0 {
        return Ok(None);
    }
    let can_reach = Command::new(command).arg("--version").uid(NOBODY).gid(NOBODY).output().is_ok();
    if !can_reach {
        println!("The programs run as root, because no other user can read this checkout.");
    }
    Ok(can_reach.then_some(NOBODY))
}

impl Check {
    /// Its output stays in its folder.
    fn run(&self, bareverbs: &Path, user: Option<u32>) -> Result<Result<()>> {
        let (sh, folder, prepared) =
            (workspace::shell()?, folder().join(self.name()), self.release.prepare(self.is_large)?);
        sh.remove_path(&folder)?;
        fs::set_permissions(sh.create_dir(&folder)?, Permissions::from_mode(0o777))?;
        let (log, capture) = (File::create(folder.join("log"))?, folder.join("packets.pcapng"));
        let mut command = Command::new("timeout");
        command
            .args(["--kill-after=5", &self.seconds.to_string()])
            .arg(bareverbs)
            .arg("run")
            .args(&self.flags);
        if self.least_bytes != 0 {
            command.arg("--pcap").arg(&capture);
        }
        command
            .arg("--")
            .arg(workspace::root().join("tests/programs/checks.sh"))
            .args(self.words.split(' '));
        command
            .env_clear()
            .env("HOME", &folder)
            .env("TREE", &prepared.tree)
            .env("PATH", prepared.path);
        user.inspect(|&user| _ = command.uid(user).gid(user));
        command.current_dir(&folder).stdin(Stdio::null()).stderr(log.try_clone()?).stdout(log);
        // `timeout` leads a process group, in which a server may outlive a client that has failed.
        let mut child = command.spawn()?;
        let (status, group) = (child.wait()?, format!("-{}", child.id()));
        Command::new("bash").args(["-c", "kill -KILL -- $0", &group]).output()?;
        let captured = fs::metadata(&capture).map_or(0, |it| it.len());
        sh.remove_path(&capture)?;
        let judge = || {
            ensure!(status.success(), "it ended with {status}");
            ensure!(
                captured >= self.least_bytes,
                "the fabric carried {captured} bytes, not {}",
                self.least_bytes
            );
            Ok(())
        };
        Ok(judge())
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut checks = table::all();
    let is_named = |check: &Check| {
        args.names.is_empty() || args.names.iter().any(|it| check.name().contains(it))
    };
    checks.retain(|it| is_named(it) && (it.is_quick || !args.quick));
    ensure!(!checks.is_empty(), "no check is called so: `cargo xtask programs --list` names them");
    if args.list {
        checks.iter().for_each(|it| println!("{}", it.name()));
        return Ok(());
    }
    let bareverbs = build(args.release)?;
    if args.names.is_empty() {
        interface::check(&bareverbs.with_file_name("libbareverbs"))?;
    }
    let (user, mut failed) = (user(&bareverbs)?, Vec::new());
    for check in &checks {
        check.release.prepare(check.is_large)?;
        let (start, name) = (Instant::now(), check.name());
        let outcome = check.run(&bareverbs, user)?;
        let log = fs::read(folder().join(&name).join("log"))?;
        let log = String::from_utf8_lossy(&log);
        let summary = log.lines().find(|it| it.starts_with("summary:")).unwrap_or_default();
        println!(
            "{} {name:55} {:5.1} s {summary}",
            if outcome.is_ok() { "ok  " } else { "FAIL" },
            start.elapsed().as_secs_f64()
        );
        if let Err(error) = outcome {
            log.lines()
                .skip(log.lines().count().saturating_sub(25))
                .for_each(|line| println!("  | {line}"));
            println!("  {error}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these did not pass: {}", failed.join(" "));
    println!("All {} checks passed.", checks.len());
    Ok(())
}
