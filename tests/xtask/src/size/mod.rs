//! The driver's size on Cortex-M, and the proof that posting and polling cannot panic.

mod image;

use anyhow::{Result, ensure};
use image::{Goal, Image};

const FAMILIES: [&str; 3] = ["mlx4", "mthca", "bnxt_re"];
/// The most bytes of code that one family may take.
const LIMIT: u64 = 64 << 10;

/// For each family, what it may not grow beyond while it misses the limit.
const CEILINGS: [u64; 3] = [80 << 10, 87 << 10, 82 << 10];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Report a family that is over 64 KiB, but fail only if it has grown past its ceiling
    #[arg(long)]
    pub allow_known_misses: bool,
}

/// Builds the images of `tests/size` and reports on them. It fails if a family is over the limit,
/// if one brings in part of another, or if a post or a poll can panic.
pub fn run(args: &Args) -> Result<()> {
    let mut over = Vec::new();
    println!("{:8} {:>8} {:>10}  bytes, of {LIMIT} for code", "", "code", "constants");
    for (family, ceiling) in FAMILIES.into_iter().zip(CEILINGS) {
        let image = Image::build("driver", &[family], Goal::Size)?;
        let verdict = if image.code > LIMIT { "MISSED" } else { "met" };
        println!("{family:8} {:8} {:10}  {verdict}", image.code, image.constants);
        for other in FAMILIES {
            let sources = image.sources_of(other);
            if other == family {
                ensure!(!sources.is_empty(), "the image for {family} lacks that family");
            } else {
                ensure!(
                    sources.is_empty(),
                    "the image for {family} alone is built from {sources:?}"
                );
            }
        }
        let most = if args.allow_known_misses { ceiling } else { LIMIT };
        over.extend((image.code > most).then(|| format!("{family} has more than {most}")));
    }
    // Each goal has its own paths: a build for size leaves the quick ones out.
    for goal in [Goal::Size, Goal::Speed] {
        Image::build("paths", &FAMILIES, goal)?;
    }
    println!("No post or poll of any family can panic, built for size or for speed.");
    ensure!(over.is_empty(), "too many bytes of code: {}", over.join(", "));
    Ok(())
}
