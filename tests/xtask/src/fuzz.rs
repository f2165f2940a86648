//! Runs the targets of `tests/fuzz` under `cargo fuzz`.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::workspace;

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";
/// A new corpus starts with this many random inputs, each long enough to get deep.
const SEEDS: u32 = 256;
const SEED_WORDS: u32 = 64;
/// What random bytes would not hit upon.
const TEXTS: [&str; 6] = [
    "00000000: 0000 000a 6162 2030  ....ab 0\n*\n00000040: 0102 63  ..c\n",
    "00000000  00 00 00 0a 61 62  |....ab|\n00000006\n",
    "[   71.042311] ib_mthca 0000:ff:1f.7: CQE contents 00000048 deadbeef\n  [ 8] 0x00000001\n",
    "link-flap=5ms,rate=5%",
    "send-status=remote-access,nth=3,card=2",
    "fe80::1/0x48",
];
/// An input takes milliseconds and a few megabytes. One that is far past that has found something.
const LIMITS: [&str; 2] = ["-timeout=60", "-malloc_limit_mb=128"];
/// Short inputs get nowhere, and with this many edges the default schedule takes most of the time.
const SEARCH: [&str; 2] = ["-len_control=0", "-entropic=0"];
/// Both of these would double the time that an input takes.
const SANITIZER: &str = "detect_stack_use_after_return=0:malloc_context_size=2";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The target [default: each in turn]
    #[arg(ignore_case = true)]
    target: Option<Target>,
    /// How long each runs
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Passed on to libFuzzer
    #[arg(last = true)]
    flags: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Target {
    /// Our driver, with a card that lies
    #[value(alias = "lying-card")]
    LyingCard,
    /// The software cards, with a hostile driver and hostile packets
    #[value(alias = "hostile-driver")]
    HostileDriver,
    /// Our connection manager, with hostile packets
    #[value(alias = "cm-packets")]
    CmPackets,
    /// Whatever reads bytes or text from users and peers
    Decoders,
}

pub fn run(Args { target, seconds, flags }: &Args) -> Result<()> {
    let sh = workspace::shell()?;
    let (program, folder) = (install(&sh)?, workspace::target().join("fuzz"));
    for target in target.as_ref().map_or(Target::value_variants(), std::slice::from_ref) {
        let value = target.to_possible_value().context("a target has no name")?;
        let name = value.get_name();
        let (corpus, findings) = (folder.join("corpus").join(name), folder.join("findings"));
        seed(&sh, *target, &corpus)?;
        sh.create_dir(&findings)?;
        let seconds = seconds.to_string();
        cmd!(sh, "{program} run --fuzz-dir tests/fuzz --target-dir {folder} --codegen-units 16 --no-trace-compares {name} {corpus}")
            .args(["--", &format!("-max_total_time={seconds}"), "-print_final_stats=1"])
            .arg(format!("-artifact_prefix={}/{name}-", findings.display()))
            .args(LIMITS)
            .args(SEARCH)
            .args(flags)
            // The sanitizer is not stable yet.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
            .env("ASAN_OPTIONS", SANITIZER)
            .quiet()
            .run()
            .ok()
            .with_context(|| format!("{name} failed; an input that it found is in {}", findings.display()))?;
    }
    Ok(())
}

fn install(sh: &Shell) -> Result<PathBuf> {
    let (cargo, root) = (env!("CARGO"), workspace::target().join("downloads/cargo-fuzz"));
    cmd!(sh, "{cargo} install --quiet --locked --debug --root {root} {CARGO_FUZZ}")
        .quiet()
        .run()?;
    Ok(root.join("bin/cargo-fuzz"))
}

fn seed(sh: &Shell, target: Target, corpus: &Path) -> Result<()> {
    if corpus.exists() {
        return Ok(());
    }
    if let Target::Decoders = target {
        sh.create_dir(corpus)?;
        sh.copy_file("cli/tests/decode/version-1.jsonl", corpus)?;
        for (index, text) in TEXTS.iter().enumerate() {
            sh.write_file(corpus.join(format!("text-{index}")), text)?;
        }
    }
    let mut random = DefaultHasher::new();
    for seed in 0..SEEDS {
        let words = (0..SEED_WORDS).flat_map(|word| {
            random.write_u32(word);
            random.finish().to_le_bytes()
        });
        sh.write_file(corpus.join(format!("seed-{seed}")), Vec::from_iter(words))?;
    }
    Ok(())
}
