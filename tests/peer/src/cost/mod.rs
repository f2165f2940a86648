//! What posting and polling cost the CPU, in each stack.
//!
//! A round posts a burst, has the card's stand-in complete it, and polls it. Only the calls of one
//! case, with the loop around them, are measured.

mod c;
mod case;
mod meter;
mod ours;

use anyhow::Result;
use bareverbs::Safe;
use bareverbs::raw::Raw;
pub use case::Case;
use meter::{Meter, Rounds};

use crate::kernel::{Kernel, Opening};
use crate::libibverbs::Way;

pub const BURST: usize = 256;
const BATCH: usize = 16;
const PAYLOAD_BYTES: usize = 8;
const INLINE_BYTES: usize = 32;
/// Enough to go once round a CQ's ring. Counts differ between bursts only where a ring wraps.
const COUNTED_BURSTS: usize = 4;
/// The stacks are timed in this many turns, so that all meet the same machine.
const TURNS: usize = 10;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Level {
    C,
    Extended,
    Unlocked,
    Raw,
    Safe,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    #[arg(long, value_delimiter = ',', required = true)]
    levels: Vec<Level>,
    /// Time this many bursts, and print the nanoseconds of one operation. Without it, run a few for
    /// callgrind to count, and print how many operations they had
    #[arg(long)]
    time: Option<usize>,
}

/// Each method that is measured handles a burst, and returns how many requests it handled.
trait Stack: Sized {
    const NAME: &str;

    fn open(kernel: &Kernel, case: Case) -> Result<(Self, Opening)>;

    /// Gets the next burst's buffers ready.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    fn write(&mut self) -> usize;
    /// Posts a single write. It is never measured.
    fn write_one(&mut self, qp: usize, id: u64) -> bool;
    fn inline(&mut self) -> usize;
    fn write16(&mut self) -> usize;
    fn recv(&mut self) -> usize;
    fn srq16(&mut self) -> usize;
    fn poll1(&mut self) -> usize;
    fn poll16(&mut self) -> usize;
    fn idle(&mut self) -> usize;

    // The parts of `Case::Reply`, which take their buffers from the pool and drop them.
    fn take_and_recv(&mut self) -> usize;
    fn take_and_send(&mut self) -> usize;
    fn poll_and_drop(&mut self) -> usize;

    /// The identifier of each completion of the last burst, or `None` for a failure.
    fn take_ids(&mut self) -> Vec<Option<u64>>;
}

fn open(kernel: &Kernel, level: Level, case: Case) -> Result<Box<dyn Rounds>> {
    Ok(match level {
        Level::C => Box::new(Meter::<c::C<{ Way::Classic as _ }>>::open(kernel, case)?),
        Level::Extended => Box::new(Meter::<c::C<{ Way::Extended as _ }>>::open(kernel, case)?),
        Level::Unlocked => Box::new(Meter::<c::C<{ Way::Unlocked as _ }>>::open(kernel, case)?),
        Level::Raw => Box::new(Meter::<ours::Ours<Raw>>::open(kernel, case)?),
        Level::Safe => Box::new(Meter::<ours::Ours<Safe>>::open(kernel, case)?),
    })
}

/// Callgrind writes out its count after this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn case_ended(case: Case) {
    std::hint::black_box(case);
}

fn time(kernel: &Kernel, levels: &[Level], case: Case, bursts: usize) -> Result<()> {
    let meters = levels.iter().map(|&level| open(kernel, level, case));
    let mut meters = meters.collect::<Result<Vec<_>>>()?;
    let mut times = vec![Vec::new(); meters.len()];
    for _ in 0..TURNS.min(bursts) {
        for (meter, times) in meters.iter_mut().zip(&mut times) {
            times.extend(meter.measure(bursts.div_ceil(TURNS))?);
        }
    }
    for mut times in times {
        times.sort();
        // Among many QPs, the fastest burst would be the one that was luckiest with the caches.
        let time = times[if let Case::Among(_) = case { times.len() / 2 } else { 0 }];
        println!("{:.2}", time.as_nanos() as f64 / BURST as f64);
    }
    Ok(())
}

/// Prints a line for each level of each case.
pub fn run(kernel: &Kernel, args: &Args) -> Result<()> {
    for &case in &args.cases {
        if let Some(bursts) = args.time {
            time(kernel, &args.levels, case, bursts)?;
            continue;
        }
        for &level in &args.levels {
            println!("{}", open(kernel, level, case)?.measure(COUNTED_BURSTS)?.len() * BURST);
            case_ended(case);
        }
    }
    Ok(())
}
