//! How fast the software cards are, and how that changes with the work.
//!
//!     cargo bench -p bareverbs-model --bench speed [-- WORD...]
//!
//! Words choose among the parts (`small`, `large`, `scale`) and the models. With `once`, each part
//! runs one short round, for a profiler. Two cards and both their drivers share one thread, and
//! every time is that thread's CPU time.

use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use bareverbs::{
    Access, Cq, Device, Exposed, Pd, Pool, Profile, QpConfig, QueuePair, Remote, Request,
};
use bareverbs_model::{Card, Fabric, Model};
use cpu_time::ThreadTime;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(5);
const LARGE: usize = 64 << 10;
const BATCH: usize = 16;
/// Ten times this is the most that every card holds.
const QUEUE_PAIRS: usize = 800;
const WRITES_EACH: usize = 50;

/// Two cards, of which the first writes to the second.
struct Pair {
    qps: Vec<(QueuePair, QueuePair)>,
    pool: Pool,
    target: Exposed,
    ends: [(Pd, Cq); 2],
    cards: [Card; 2],
}

impl Pair {
    fn new(model: Model, ethernet_mtu: u16, size: usize) -> Outcome<Self> {
        let fabric = Fabric::new();
        let cards = [fabric.add(model)?, fabric.add(model)?];
        let open = |card: &Card| -> Outcome<_> {
            let device =
                Device::open_with(card.host()?, &Profile::new().ethernet_mtu(ethernet_mtu))?;
            device.wait_until_active(1, PATIENCE)?;
            Ok((device.create_pd()?, device.create_cq(65_000)?))
        };
        let ends = [open(&cards[0])?, open(&cards[1])?];
        let pool = ends[0].0.create_pool(BATCH, size)?;
        let target = ends[1].0.expose(size, Access::REMOTE_WRITE)?;
        Ok(Self { qps: Vec::new(), pool, target, ends, cards })
    }

    fn connect(&mut self, count: usize, depth: u32) -> Outcome {
        let config = QpConfig::reliable().depth(depth);
        for _ in 0..count {
            let [a, b] = self.ends.each_ref().map(|(pd, cq)| pd.create_qp(cq, cq, config));
            let (a, b) = (a?, b?);
            a.connect(&b.endpoint()?)?;
            b.connect(&a.endpoint()?)?;
            self.qps.push((a, b));
        }
        Ok(())
    }

    /// Makes about `writes` writes, `batch` to a doorbell and on each queue pair in turn, and checks
    /// their completions and their bytes.
    fn write(&mut self, writes: usize, batch: usize) -> Outcome {
        let (to, size): (Remote, _) = (self.target.remote(), self.target.size());
        let bytes = vec![writes as u8 | 1; size];
        let mut spare =
            (0..batch).map(|_| self.pool.take_with(&bytes)).collect::<Result<Vec<_>, _>>()?;
        self.target.write(0, &vec![0; size])?;
        for index in (0..self.qps.len()).cycle().take(writes / batch) {
            self.qps[index].0.post_sends(spare.drain(..).map(|buf| Request::write(buf, to)))?;
            for _ in 0..batch {
                let done = self.ends[0].1.wait(PATIENCE)?;
                done.check()?;
                spare.extend(done.into_buf());
            }
        }
        let mut arrived = vec![0; size];
        self.target.read(0, &mut arrived)?;
        assert!(arrived == bytes && self.cards.iter().all(|it| it.take_violations().is_empty()));
        Ok(())
    }

    fn close(&mut self) -> Outcome {
        for (a, b) in self.qps.drain(..) {
            a.close(&mut self.ends[0].1)?;
            b.close(&mut self.ends[1].1)?;
        }
        Ok(())
    }

    /// The bytes on the heap that are not the drivers'.
    fn model_bytes(&self) -> usize {
        let held =
            self.cards.iter().map(Card::resources).map(|it| it.block_bytes + it.private_bytes);
        let handles = self.qps.capacity() * size_of::<(QueuePair, QueuePair)>();
        HEAP.current_usage() - held.sum::<usize>() - handles
    }
}

fn timed(action: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let start = ThreadTime::now();
    action().map(|()| start.elapsed().as_secs_f64())
}

/// The seconds for each of `count` things that `action` does: the median of `rounds` tries.
fn each(rounds: usize, count: usize, mut action: impl FnMut(usize) -> Outcome) -> Outcome<f64> {
    let times = (0..rounds).map(|_| timed(|| action(count)));
    Ok(median(times.collect::<Outcome<_>>()?) / count as f64)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn small(model: Model, rounds: usize) -> Outcome {
    let mut pair = Pair::new(model, 1500, 8)?;
    pair.connect(1, 2 * BATCH as u32)?;
    let mut rate =
        |batch| each(rounds, 32_000, |count| pair.write(count, batch)).map(|it| 1e-6 / it);
    let (single, batched) = (rate(1)?, rate(BATCH)?);
    println!("{model:<18} 8 B writes: {single:.2} M/s one at a time, {batched:.2} M/s in {BATCH}s");
    Ok(())
}

fn large(model: Model, rounds: usize) -> Outcome {
    let (from, mut to) = (vec![1u8; LARGE], vec![0; LARGE]);
    for ethernet_mtu in if model == Model::BnxtRe { &[1500, 9000][..] } else { &[1500] } {
        let mut pair = Pair::new(model, *ethernet_mtu, LARGE)?;
        pair.connect(1, 2)?;
        // In turns, so that both meet the same machine.
        let (mut writes, mut copies) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            writes.push(each(1, 1000, |count| pair.write(count, 1))?);
            copies.push(each(1, 1000, |count| {
                (0..count).for_each(|_| black_box(&mut to).copy_from_slice(black_box(&from)));
                Ok(())
            })?);
        }
        let [write, copy] = [writes, copies].map(|times| LARGE as f64 / median(times) / 1e9);
        let (mtu, share) = (pair.ends[0].0.device().port(1)?.active_mtu, write / copy);
        println!(
            "{model:<18} 64 KiB writes at MTU {mtu}: {write:.2} GB/s, {share:.3} of memcpy's {copy:.1}"
        );
    }
    Ok(())
}

/// The seconds to connect, to write and to close, and the model's and the whole heap's growth.
fn life(model: Model, qps: usize, writes: usize) -> Outcome<[f64; 5]> {
    let mut pair = Pair::new(model, 1500, 8)?;
    let before = [pair.model_bytes(), HEAP.current_usage()];
    HEAP.reset_peak_usage();
    let (connect, write) = (timed(|| pair.connect(qps, 2))?, timed(|| pair.write(writes, 1))?);
    let [own, peak] = [pair.model_bytes() - before[0], HEAP.peak_usage() - before[1]];
    Ok([connect, write, timed(|| pair.close())?, own as f64, peak as f64])
}

fn scale(model: Model, rounds: usize) -> Outcome {
    let writes = QUEUE_PAIRS * WRITES_EACH;
    for (qps, writes) in
        [(QUEUE_PAIRS, writes), (QUEUE_PAIRS, 10 * writes), (10 * QUEUE_PAIRS, 10 * writes)]
    {
        let lives =
            (0..rounds.min(3)).map(|_| life(model, qps, writes)).collect::<Outcome<Vec<_>>>()?;
        let [connect, write, close, own, peak] =
            std::array::from_fn(|index| median(lives.iter().map(|life| life[index]).collect()));
        let [connect, close] = [connect, close].map(|seconds| seconds * 1e6 / qps as f64);
        let (write, own, peak) = (write * 1e9 / writes as f64, own / 1e6, peak / 1e6);
        println!(
            "{model:<18} {qps:>4} connections, {writes:>6} writes: {connect:.1} us to connect, \
             {write:.0} ns to write, {close:.1} us to close; {own:.1} MB in the model, {peak:.1} MB in all"
        );
    }
    Ok(())
}

fn main() -> Outcome {
    type Part = fn(Model, usize) -> Outcome;
    let all: [(&str, Part); 3] = [("small", small), ("large", large), ("scale", scale)];
    let (mut parts, mut models, mut rounds) = (Vec::new(), Vec::new(), 15);
    for word in std::env::args().skip(1).filter(|word| word != "--bench") {
        match all.iter().find(|part| part.0 == word) {
            Some(part) => parts.push(*part),
            None if word == "once" => rounds = 1,
            None => models.push(word.parse::<Model>().map_err(|error| format!("{word}: {error}"))?),
        }
    }
    for (_, part) in if parts.is_empty() { &all[..] } else { &parts } {
        let models = if models.is_empty() { Model::ALL } else { &models };
        models.iter().try_for_each(|&model| part(model, rounds))?;
    }
    Ok(())
}
