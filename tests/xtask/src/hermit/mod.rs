//! `cargo xtask hermit`: Hermit applications on served cards. They are in `tests/hermit`.

mod boot;
mod build;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bareverbs_model::Model;
pub use build::Images;

use crate::rig::console::Event;
use crate::rig::plan::CLI;
use crate::rig::server;
use crate::workspace;

/// A boot takes a few seconds on an idle machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// The command line of `cargo xtask hermit`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Checks to run: a card such as mlx4, memory or no-card [default: all]
    #[arg(value_name = "NAME", value_parser = Check::named)]
    checks: Vec<Check>,
    /// Use this checkout of hermit-os/kernel, on four cores. It needs rustup's llvm-tools
    #[arg(long, value_name = "FOLDER")]
    kernel: Option<PathBuf>,
    /// Print each application's console
    #[arg(long, short)]
    verbose: bool,
}

#[derive(Clone, Debug)]
struct Check {
    name: &'static str,
    /// What the application is told to do.
    argument: &'static str,
    cards: Vec<&'static str>,
}

/// Does what the command line asks.
pub fn run(args: &Args) -> Result<()> {
    let (images, server) = (Images::build(args.kernel.as_deref())?, workspace::build(CLI.cargo)?);
    let checks = if args.checks.is_empty() { &Check::all() } else { &args.checks };
    let mut failed = Vec::new();
    for check in checks {
        let started = Instant::now();
        let result = check.run(&images, &server, args.verbose);
        let (name, seconds) = (check.name, started.elapsed().as_secs_f32());
        match result {
            Ok(summary) => println!("ok   {name:12} {seconds:5.1} s {summary}"),
            Err(error) => {
                println!("FAIL {name:12} {seconds:5.1} s {error:#}");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these did not pass: {}", failed.join(" "));
    Ok(())
}

impl Check {
    fn all() -> Vec<Self> {
        let traffic = |model: &Model| Self {
            name: model.name().trim_start_matches("model:"),
            argument: "traffic",
            cards: vec![model.name(); 2],
        };
        let other = |name, cards| Self { name, argument: name, cards };
        let others = [other("memory", vec![Model::Mlx4.name()]), other("no-card", Vec::new())];
        Model::ALL.iter().map(traffic).chain(others).collect()
    }

    fn named(name: &str) -> Result<Self> {
        let model = name.parse::<Model>().ok().map(Model::name);
        let is_it = |check: &Self| {
            check.name.eq_ignore_ascii_case(name)
                || model.is_some_and(|it| it.strip_prefix("model:") == Some(check.name))
        };
        Self::all().into_iter().find(is_it).with_context(|| {
            let names: Vec<_> = Self::all().iter().map(|check| check.name).collect();
            format!("the checks are {}", names.join(", "))
        })
    }

    fn run(&self, images: &Images, server: &Path, verbose: bool) -> Result<String> {
        let (sh, folder) = (workspace::shell()?, build::folder().join("runs").join(self.name));
        sh.remove_path(&folder)?;
        sh.create_dir(&folder)?;
        let (sender, events) = mpsc::channel();
        let serve = || server::start(server, &folder, &self.cards, &[], sender);
        let served = (!self.cards.is_empty()).then(serve).transpose()?;
        let mut boot = images.boot("checks", self.argument, &folder, self.cards.len())?;
        let result = boot.finish(PATIENCE);
        if verbose || result.is_err() {
            print!("{}", boot.console()?);
        }
        drop((boot, served));
        for event in events {
            if let Event::Complaint(complaint) = event {
                bail!("the server said {complaint}");
            }
        }
        result
    }
}
