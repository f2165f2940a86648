//! The driver's size on Cortex-M, and the proof that posting and polling cannot panic.

mod image;

use anyhow::{Result, ensure};
use bareverbs::Family;
use bareverbs_model::Model;
use image::{Goal, Image};

/// The most bytes of code that one family may take.
const LIMIT: u64 = 96 << 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The families to measure. The search for panics covers them all [default: all]
    #[arg(value_name = "FAMILY")]
    measured: Vec<Family>,
}

/// Builds the images of `tests/size` and reports on them. It fails if a family is over the limit,
/// if one brings in part of another, or if a post or a poll can panic.
pub fn run(Args { measured }: &Args) -> Result<()> {
    // A family that has no card, such as Soft-RoCE, runs only under Linux.
    let has_card = |family: &&Family| Model::ALL.iter().any(|model| model.family() == **family);
    let families: Vec<_> = Family::ALL.iter().filter(has_card).map(|it| it.name()).collect();
    let mut measured: Vec<_> = measured.iter().map(|it| it.name()).collect();
    ensure!(measured.iter().all(|it| families.contains(it)), "choose from {}", families.join(", "));
    if measured.is_empty() {
        measured.clone_from(&families);
    }
    let mut over = Vec::new();
    println!("{:8} {:>8} {:>10}  bytes, of {LIMIT} for code", "", "code", "constants");
    for family in measured {
        let image = Image::build("driver", &[family], Goal::Size)?;
        let verdict = if image.code > LIMIT { "MISSED" } else { "met" };
        println!("{family:8} {:8} {:10}  {verdict}", image.code, image.constants);
        for &other in &families {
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
        over.extend((image.code > LIMIT).then_some(family));
    }
    // Which checks the compiler can prove needless depends on its goal.
    for goal in [Goal::Size, Goal::Speed] {
        Image::build("paths", &families, goal)?;
    }
    println!("No post or poll of any family can panic, built for size or for speed.");
    ensure!(over.is_empty(), "more than {LIMIT} bytes of code: {}", over.join(", "));
    Ok(())
}
