//! Whether creating, failing, draining and dropping QPs grow in step with their number.
//!
//!     cargo bench -p bareverbs-model --bench growth [-- WORD...]
//!
//! Words choose among the rows and the models. Each row runs with 800 and with 8,000, so a ratio near
//! 10 is in step and one near 100 is quadratic. `healthy` does the same work at both sizes, so its
//! ratio should be 1. Every time is the CPU time of the one thread that runs the cards and their drivers.

use std::error::Error;
use std::time::{Duration, Instant};

use bareverbs::{
    Access, Cq, Device, Exposed, Features, Pd, Pool, QpAttributes, QpConfig, QpState, QueuePair,
    Request, Srq, Status,
};
use bareverbs_model::{Card, Fabric, Model};
use cpu_time::ThreadTime;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(5);
/// The larger is the most QPs that every card holds.
const SIZES: [usize; 2] = [800, 8000];
/// The requests that a QP has outstanding.
const DEPTH: usize = 4;
const BYTES: usize = 8;
/// A figure is the least of this many tries, or of as many as start within `BUDGET`.
const TRIES: usize = 3;
const BUDGET: Duration = Duration::from_secs(1);

struct Row {
    name: &'static str,
    what: &'static str,
    needs: Features,
    run: fn(&mut Bed, usize) -> Outcome<Duration>,
}

const ROWS: &[Row] = &[
    Row {
        name: "create",
        what: "create N QPs, and connect each to a new peer",
        needs: Features::empty(),
        run: create,
    },
    Row {
        name: "drop",
        what: "drop N QPs with 4 unpolled completions each, and poll once",
        needs: Features::empty(),
        run: drop_unpolled,
    },
    Row {
        name: "fail",
        what: "fail N QPs with 4 receives each, and poll their flushes",
        needs: Features::empty(),
        run: fail,
    },
    Row {
        name: "drain",
        what: "drain N QPs with 4 receives each",
        needs: Features::empty(),
        run: drain,
    },
    Row { name: "xrc", what: "drop N XRC receivers", needs: Features::XRC, run: drop_receivers },
    Row {
        name: "srq-one",
        what: "drop an SRQ's QP with N entries waiting, and poll the N of another QP between them",
        needs: Features::SHARED_RECEIVE,
        run: drop_one_sharer,
    },
    Row {
        name: "srq-many",
        what: "drop an SRQ's N QPs with an entry waiting for each, and poll once",
        needs: Features::SHARED_RECEIVE,
        run: drop_sharers,
    },
    Row {
        name: "healthy",
        what: "poll a healthy QP's 1,000 completions, and 1,000 times in vain, beside N failed QPs",
        needs: Features::empty(),
        run: healthy,
    },
];

/// One card, opened.
struct End {
    pool: Pool,
    cq: Cq,
    pd: Pd,
    card: Card,
}

impl End {
    fn new(fabric: &Fabric, model: Model, buffers: usize) -> Outcome<Self> {
        let card = fabric.add(model)?;
        let device = Device::open(card.host()?)?;
        device.wait_until_active(1, PATIENCE)?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(65_000)?);
        Ok(Self { pool: pd.create_pool(buffers, BYTES)?, cq, pd, card })
    }

    fn qp(&self, depth: usize) -> Outcome<QueuePair> {
        Ok(self.pd.create_qp(&self.cq, &self.cq, QpConfig::reliable().depth(depth as u32))?)
    }

    /// Takes that many completions, which must all have that status.
    fn expect(&mut self, count: usize, status: Status) -> Outcome {
        for _ in 0..count {
            assert_eq!(self.cq.wait(PATIENCE)?.status(), status);
        }
        Ok(())
    }

    fn expect_none(&mut self) -> Outcome {
        assert!(self.cq.poll()?.is_none());
        Ok(())
    }
}

/// The card whose QPs are measured, and the one that has their peers.
struct Bed {
    peers: Vec<QueuePair>,
    target: Exposed,
    near: End,
    far: End,
}

impl Bed {
    fn new(model: Model, size: usize) -> Outcome<Self> {
        let fabric = Fabric::new();
        let (near, far) = (End::new(&fabric, model, DEPTH * size)?, End::new(&fabric, model, 1)?);
        let target = far.pd.expose(BYTES * DEPTH * size, Access::REMOTE_WRITE)?;
        Ok(Self { peers: Vec::new(), target, near, far })
    }

    fn connect(&mut self, qp: QueuePair) -> Outcome<QueuePair> {
        let peer = self.far.qp(2)?;
        qp.connect(&peer.endpoint()?)?;
        peer.connect(&qp.endpoint()?)?;
        self.peers.push(peer);
        Ok(qp)
    }

    fn connected(&mut self, count: usize) -> Outcome<Vec<QueuePair>> {
        (0..count).map(|_| self.connect(self.near.qp(DEPTH)?)).collect()
    }

    fn receiving(&mut self, count: usize) -> Outcome<Vec<QueuePair>> {
        let mut qps = self.connected(count)?;
        for qp in &mut qps {
            for id in 0..DEPTH as u64 {
                qp.post_recv(id, self.near.pool.take()?)?;
            }
        }
        Ok(qps)
    }

    /// An SRQ, and its QPs, which have taken turns to receive that many messages each.
    fn sharing(&mut self, count: usize, each: usize) -> Outcome<(Srq, Vec<QueuePair>)> {
        let mut srq: Srq = self.near.pd.create_srq((count * each) as u32)?;
        let mut qps = Vec::new();
        for _ in 0..count {
            let (End { pd, cq, .. }, config) = (&self.near, QpConfig::reliable().depth(1));
            qps.push(self.connect(pd.create_qp_with_srq(cq, cq, &srq, config)?)?);
        }
        for id in 0..count * each {
            srq.post(id as u64, self.near.pool.take()?)?;
            self.peers[id % count].post_send(Request::send(self.far.pool.take()?))?;
            self.far.expect(1, Status::Success)?;
        }
        Ok((srq, qps))
    }

    /// Fills each QP with writes, and checks that all have arrived, so that their completions wait.
    fn write(&mut self, qps: &mut [QueuePair]) -> Outcome {
        let mut arrived = vec![0; qps.len() * DEPTH * BYTES];
        self.target.write(0, &arrived)?;
        for index in 0..qps.len() * DEPTH {
            let to = self.target.remote().offset((index * BYTES) as _);
            qps[index / DEPTH]
                .post_send(Request::write(self.near.pool.take_with(&[1; BYTES])?, to))?;
        }
        self.target.read(0, &mut arrived)?;
        assert!(arrived.iter().all(|&byte| byte == 1));
        Ok(())
    }

    fn fail(&mut self, qps: &[QueuePair]) -> Outcome {
        qps.iter().try_for_each(|qp| qp.modify(QpState::Error, &QpAttributes::new()))?;
        self.near.expect(qps.len() * DEPTH, Status::Flushed)
    }
}

fn timed(action: impl FnOnce() -> Outcome) -> Outcome<Duration> {
    let start = ThreadTime::now();
    action().map(|()| start.elapsed())
}

fn create(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let mut kept = Vec::new();
    timed(|| bed.connected(count).map(|qps| kept = qps))
}

fn drop_unpolled(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let mut qps = bed.connected(count)?;
    bed.write(&mut qps)?;
    timed(|| {
        drop(qps);
        bed.near.expect_none()
    })
}

fn fail(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let qps = bed.receiving(count)?;
    timed(|| bed.fail(&qps))
}

fn drain(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let mut qps = bed.receiving(count)?;
    timed(|| {
        for qp in &mut qps {
            assert_eq!(qp.drain(&mut bed.near.cq, drop)?.flushed, DEPTH as u32);
        }
        Ok(())
    })
}

fn drop_receivers(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let domain = bed.near.pd.device().create_xrc_domain()?;
    let receivers = (0..count).map(|_| domain.create_receiver(QpConfig::xrc()));
    let receivers = receivers.collect::<Result<Vec<_>, _>>()?;
    timed(|| {
        drop(receivers);
        Ok(())
    })
}

fn drop_one_sharer(bed: &mut Bed, entries: usize) -> Outcome<Duration> {
    let (_srq, mut qps) = bed.sharing(2, entries)?;
    timed(|| {
        qps.pop();
        bed.near.expect(entries, Status::Success)?;
        bed.near.expect_none()
    })
}

fn drop_sharers(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let (_srq, qps) = bed.sharing(count, 1)?;
    timed(|| {
        drop(qps);
        bed.near.expect_none()
    })
}

fn healthy(bed: &mut Bed, count: usize) -> Outcome<Duration> {
    let (failed, mut healthy) = (bed.receiving(count)?, bed.connected(1)?);
    bed.fail(&failed)?;
    let round = |_| {
        bed.write(&mut healthy)?;
        timed(|| {
            bed.near.expect(DEPTH, Status::Success)?;
            (0..DEPTH).try_for_each(|_| bed.near.expect_none())
        })
    };
    (0..1000 / DEPTH).map(round).sum()
}

/// The milliseconds that a row takes, or `None` if the card lacks what it needs.
fn measure(row: &Row, model: Model, size: usize) -> Outcome<Option<f64>> {
    let (start, mut least) = (Instant::now(), Duration::MAX);
    for _ in (0..TRIES).take_while(|&tries| tries == 0 || start.elapsed() < BUDGET) {
        let mut bed = Bed::new(model, size)?;
        if !bed.near.pd.device().info().features.contains(row.needs) {
            return Ok(None);
        }
        least = least.min((row.run)(&mut bed, size)?);
        assert_eq!([&bed.near, &bed.far].map(|end| end.card.take_violations()), [[], []]);
    }
    Ok(Some(least.as_secs_f64() * 1e3))
}

/// Prints what the driver allocates for a QP of depth 2, with its share of the card's tables.
fn memory(model: Model) -> Outcome {
    let (end, count) = (End::new(&Fabric::new(), model, 1)?, SIZES[0]);
    let before = end.card.resources();
    let _qps = (0..count).map(|_| end.qp(2)).collect::<Outcome<Vec<_>>>()?;
    let after = end.card.resources();
    let dma = (after.block_bytes - before.block_bytes) / count;
    let private = (after.private_bytes - before.private_bytes) / count;
    println!("  {model:<18} {dma:>6} bytes for DMA and {private:>5} private");
    Ok(())
}

fn main() -> Outcome {
    const MEMORY: &str = "memory";
    let names: Vec<_> = ROWS.iter().map(|row| row.name).chain([MEMORY]).collect();
    let words = std::env::args().skip(1).filter(|word| word != "--bench");
    let (chosen, others): (Vec<_>, Vec<_>) = words.partition(|word| names.contains(&&**word));
    let model = |word: &String| {
        word.parse().map_err(|error| format!("{word}: {error}. The rows are {}", names.join(", ")))
    };
    let models = others.iter().map(model).collect::<Result<Vec<Model>, _>>()?;
    let models = if models.is_empty() { Model::ALL } else { &models };
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|word| word == name);

    let [few, many] = SIZES;
    for row in ROWS.iter().filter(|row| is_chosen(row.name)) {
        println!("{}: {}", row.name, row.what);
        for &model in models {
            let Some((small, large)) = measure(row, model, few)?.zip(measure(row, model, many)?)
            else {
                println!("  {model:<18} lacks {}", row.needs);
                continue;
            };
            let ratio = large / small;
            println!(
                "  {model:<18} {small:>8.2} ms at {few}, {large:>9.2} ms at {many}: {ratio:>5.1}x"
            );
        }
    }
    if is_chosen(MEMORY) {
        println!("{MEMORY}: one QP of depth 2");
        models.iter().try_for_each(|&model| memory(model))?;
    }
    Ok(())
}
