//! The fabric of a command's software cards: its faults, its seed and its capture.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bareverbs_model::{Capture, Fabric, FabricOptions, FaultSpec, Model};
use serde::Serialize;

use crate::numbers::count;

/// The flags that only software cards take.
#[derive(Debug, clap::Args)]
#[group(id = "lab")]
#[command(next_help_heading = "Software cards")]
pub struct Args {
    /// Make something go wrong, such as packet-loss,rate=5% or dma,nth=100. Repeat it for more
    ///
    /// SPEC is a fault, then nth=N, rate=R or always, and perhaps card=N, all between commas.
    /// The faults are command-status[=CODE] and command-hang (both take opcode=N), allocation, dma,
    /// removal, fatal, send-status[=STATUS], receive-status[=STATUS], malformed-cqe, cq-overrun,
    /// lost-interrupt, spurious-interrupt, link-flap[=TIME], packet-loss, packet-duplication,
    /// packet-reordering and packet-corruption.
    #[arg(long, value_name = "SPEC")]
    pub fault: Vec<FaultSpec>,
    /// The seed of the faults that have a rate [default: 0]
    #[arg(long, value_name = "N", value_parser = count::<u64>(0..=u64::MAX))]
    pub seed: Option<u64>,
    /// Write every packet to this file, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,
}

impl Args {
    /// Runs `test` on a fabric for that many `cards`, which have these names.
    pub fn run<R>(
        &self,
        names: &[&str],
        cards: usize,
        test: impl FnOnce(&Fabric) -> Result<R>,
    ) -> Result<WithStrikes<R>> {
        let mut real = names.iter().filter(|name| matches!(crate::cards::model(name), Ok(None)));
        real.try_for_each(|name| self.refuse(name))?;
        let mut lab = Lab::new(self, FabricOptions::new(), cards)?;
        lab.start_capture()?;
        let outcome = test(&lab.fabric);
        lab.finish(outcome).map(|(report, faults)| WithStrikes { report, faults })
    }

    /// Fails if any of the flags was given for a card that is no model.
    pub fn refuse(&self, card: &str) -> Result<()> {
        let flag = match self {
            Self { fault, .. } if !fault.is_empty() => "--fault",
            Self { seed: Some(_), .. } => "--seed",
            Self { pcap: Some(_), .. } => "--pcap",
            _ => return Ok(()),
        };
        if card.eq_ignore_ascii_case(crate::cards::SHARED) {
            bail!("{flag} is for the whole of a shared fabric; give it to `bareverbs run`");
        }
        bail!(
            "{flag} needs a software card, such as --device {}, and {card:?} is none",
            Model::ALL[0]
        )
    }
}

/// A fabric as the flags ask for it.
#[derive(Debug)]
pub struct Lab<'a> {
    pub fabric: Fabric,
    args: &'a Args,
    capture: Option<Capture>,
}

impl<'a> Lab<'a> {
    /// Arms the faults, for the number of `cards` that will be added.
    pub fn new(args: &'a Args, options: FabricOptions, cards: usize) -> Result<Self> {
        if let Some(spec) = args.fault.iter().find(|spec| spec.card > Some(cards)) {
            bail!("--fault {spec} is for a card that is not there; the last is card={cards}");
        }
        let fabric = Fabric::with(options.seed(args.seed.unwrap_or(0)));
        args.fault.iter().for_each(|&spec| fabric.arm(spec));
        Ok(Self { fabric, args, capture: None })
    }

    /// Creates the capture file, if one was asked for.
    pub fn start_capture(&mut self) -> Result<()> {
        if let Some(path) = &self.args.pcap {
            let capture = File::create(path).and_then(|file| self.fabric.capture(file));
            self.capture = Some(capture.with_context(|| format!("cannot write {path:?}"))?);
        }
        Ok(())
    }

    /// What has struck so far.
    fn strikes(&self) -> Strikes {
        let (all, mut strikes) = (self.fabric.strikes(), Vec::<Strike>::new());
        for spec in &self.args.fault {
            let fault = spec.fault.to_string();
            if strikes.iter().all(|known| known.fault != fault) {
                let times = all.iter().find(|it| it.0 == spec.fault).map_or(0, |it| it.1);
                strikes.push(Strike { fault, times });
            }
        }
        Strikes(strikes)
    }

    /// Ends the capture, and gives a run's `outcome` with what struck: beside it, or in its error.
    pub fn finish<T>(self, outcome: Result<T>) -> Result<(T, Strikes)> {
        let strikes = self.strikes();
        let value = match outcome {
            Err(error) if !strikes.is_empty() => bail!("{error:#}. {strikes}"),
            outcome => outcome?,
        };
        if let Some((capture, path)) = self.capture.zip(self.args.pcap.as_ref()) {
            capture.finish().with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok((value, strikes))
    }
}

/// Each fault that was asked for, and how often it struck.
#[derive(Debug, Default, Serialize)]
pub struct Strikes(Vec<Strike>);

#[derive(Debug, Serialize)]
struct Strike {
    fault: String,
    times: u64,
}

impl Strikes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Strikes {
    /// Nothing, if no fault was asked for.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Strike { fault, times }) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "Faults: " } else { "; " })?;
            match times {
                0 => write!(f, "{fault} never struck"),
                1 => write!(f, "{fault} struck once"),
                _ => write!(f, "{fault} struck {times} times"),
            }?;
        }
        Ok(())
    }
}

/// A command's report, with the faults that it was made under.
#[derive(Debug, Serialize)]
pub struct WithStrikes<R> {
    #[serde(flatten)]
    pub report: R,
    pub faults: Strikes,
}

impl<R: fmt::Display> fmt::Display for WithStrikes<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.report.to_string().trim_end(), self.faults)
    }
}
