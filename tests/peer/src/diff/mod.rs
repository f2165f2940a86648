//! Runs both stacks on the same seeded operations, and after each compares what their cards see.

mod flush;
pub mod ours;
mod random;
mod report;

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, bail, ensure};
use bareverbs::backend::Service;
use bareverbs::{Features, Notify, WindowKind};
use ours::Ours;
use random::{ADDRESSES, Random};
use report::Report;

use crate::cards::{FIRST_QPN, FIRST_SRQN, Finished, Outcome, Row};
use crate::kernel::{DEVICE, Kernel, Opening};
use crate::libibverbs::{Peer, Sizes, Way, Work};

const CAPACITIES: [u32; 4] = [63, 31, 255, 1023];
/// More than any queue holds.
const EVERYTHING: usize = 2048;
/// Whether it is for XRC, its depth, and its scatter entries.
const SRQS: [(bool, u32, u32); 2] = [(false, 31, 3), (true, 15, 1)];
/// The transport, whether it uses the plain shared queue, and the sizes in the order of [`Sizes`].
/// The first is never reset, so that its counters wrap.
const QPS: [(Service, bool, [u32; 5]); 8] = [
    (Service::Reliable, false, [300, 512, 1, 1, 0]),
    (Service::Reliable, false, [16, 8, 4, 2, 64]),
    (Service::Reliable, false, [8, 4, 14, 16, 200]),
    (Service::Reliable, true, [4, 0, 30, 0, 400]),
    (Service::Unreliable, false, [20, 16, 5, 4, 60]),
    (Service::Datagram, false, [10, 8, 1, 1, 0]),
    (Service::Datagram, false, [10, 32, 6, 8, 150]),
    (Service::XrcSend, false, [12, 0, 4, 0, 60]),
];

/// What a queue pair's card has been given and has not completed.
struct Qp {
    service: Service,
    shares: bool,
    /// What both stacks take, and what we take.
    sizes: Sizes,
    our_sizes: Sizes,
    /// Each send's size, and whether it is signalled.
    sends: VecDeque<(u32, bool)>,
    /// The room in each receive.
    receives: VecDeque<u32>,
}

struct Srq {
    xrc: bool,
    sges: u32,
    receives: Vec<u32>,
}

struct Run {
    row: &'static Row,
    random: Random,
    c: Peer,
    ours: Ours,
    /// C's, and ours.
    cards: [Opening; 2],
    qps: Vec<Qp>,
    srqs: Vec<Srq>,
    capacity: u32,
    /// The queue pair of each completion that has not been polled.
    unpolled: VecDeque<u32>,
    must_flip: bool,
    counts: BTreeMap<&'static str, u64>,
}

pub fn run(kernel: &Kernel, seed: u64, operations: u64, flip: bool) -> Result<()> {
    let mut run = Run::new(kernel, seed)?;
    run.compare().context("the stacks differ once they are set up")?;
    for step in 0..operations {
        run.must_flip |= flip && step == operations / 2;
        run.step()
            .and_then(|()| run.compare())
            .with_context(|| format!("the stacks differ at operation {step} of seed {seed}"))?;
    }
    let counts: Vec<_> = run.counts.iter().map(|(what, count)| format!("{count} {what}")).collect();
    eprintln!(
        "{}: the stacks agree on {operations} operations: {}",
        kernel.row.name,
        counts.join(", ")
    );
    Ok(())
}

impl Run {
    fn new(kernel: &Kernel, seed: u64) -> Result<Self> {
        let ((device, our_card), row) = (kernel.open()?, kernel.row);
        let capacity = CAPACITIES[0].max(row.habits.least_capacity);
        let features = device.info().features;
        let mut random = Random::new(seed, features, row.takes_odd_lists);
        let mut ours = Ours::new(&device, capacity, random.region)?;
        let c = Peer::open(DEVICE, Way::Classic, capacity, random.region)?;

        for index in 0..ADDRESSES {
            let port = 1 + index as u8 % 2;
            let (route, link) = random.route(port, row.is_ethernet(port));
            c.create_address(index as usize, &route)?;
            ours.create_address(&route, link)?;
        }
        if features.contains(Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2) {
            for (index, kind) in [WindowKind::Type1, WindowKind::Type2].into_iter().enumerate() {
                c.create_window(index, index as u8 + 1)?;
                ours.objects.windows.push(ours.pd.create_window(kind)?);
            }
        }
        let mut srqs = Vec::new();
        for (xrc, depth, sges) in
            SRQS.into_iter().filter(|srq| !srq.0 || features.contains(Features::XRC))
        {
            let sges = row.habits.srq_sges.unwrap_or(sges);
            c.create_srq(srqs.len(), xrc, depth, sges)?;
            ours.create_srq(xrc, depth, sges)?;
            srqs.push(Srq { xrc, sges, receives: Vec::new() });
        }
        let mut qps = Vec::new();
        for (service, shares, [send_depth, recv_depth, send_sges, recv_sges, inline_bytes]) in QPS {
            match service {
                Service::Unreliable if !features.contains(Features::UNRELIABLE) => continue,
                Service::XrcSend if !features.contains(Features::XRC) => continue,
                _ => {}
            }
            let (send_sges, recv_sges) = (send_sges.min(row.sges), recv_sges.min(row.sges));
            let inline_bytes = inline_bytes.min(row.habits.inline_bytes);
            let (asked, srq) = (
                Sizes { send_depth, recv_depth, send_sges, recv_sges, inline_bytes },
                shares.then_some(0),
            );
            let asked = (row.ask)(asked);
            let mut sizes = c.create_qp(qps.len(), service, srq, asked)?;
            if recv_depth == 0 {
                (sizes.recv_depth, sizes.recv_sges) = (0, 0);
            }
            let our_sizes = ours.create_qp(
                service,
                srq,
                Sizes { send_depth: sizes.send_depth, recv_depth: sizes.recv_depth, ..asked },
            )?;
            if row.habits.has_other_lengths {
                sizes.send_sges = sizes.send_sges.min(our_sizes.send_sges);
                sizes.inline_bytes = sizes.inline_bytes.min(our_sizes.inline_bytes);
            }
            let Sizes { send_sges, inline_bytes, .. } =
                if row.habits.has_other_lengths { sizes } else { our_sizes };
            ensure!(
                Sizes { send_sges, inline_bytes, ..our_sizes } == sizes,
                "for {asked:?}, C has {sizes:?} and we have {our_sizes:?}"
            );
            c.restart(qps.len(), 0)?;
            ours.restart(qps.len(), 0)?;
            qps.push(Qp {
                service,
                shares,
                sizes,
                our_sizes,
                sends: VecDeque::new(),
                receives: VecDeque::new(),
            });
        }
        let cards = [kernel.latest(), our_card];
        Ok(Self {
            row,
            random,
            c,
            ours,
            cards,
            qps,
            srqs,
            capacity,
            unpolled: VecDeque::new(),
            must_flip: false,
            counts: BTreeMap::new(),
        })
    }

    fn count(&mut self, what: &'static str, count: usize) {
        *self.counts.entry(what).or_default() += count as u64;
    }

    fn compare(&mut self) -> Result<()> {
        let [c, ours] = self.cards.map(|opening| opening.card(|card| card.look()));
        match (0..c.len().max(ours.len())).find(|&index| c.get(index) != ours.get(index)) {
            Some(index) => bail!(
                "C's card sees\n  {:02x?}\nand ours sees\n  {:02x?}",
                c.get(index),
                ours.get(index)
            ),
            None => Ok(()),
        }
    }

    fn step(&mut self) -> Result<()> {
        let qp = if self.random.rng.bool() { 0 } else { self.random.rng.usize(..self.qps.len()) };
        match self.random.rng.u32(..1000) {
            0..260 => self.post_sends(qp),
            260..400 => self.post_receives(qp, false),
            400..440 => self.post_receives(qp % self.srqs.len(), true),
            440..740 => (0..self.random.rng.u32(1..48)).try_for_each(|_| self.complete(qp)),
            740..950 => self.poll(),
            950..990 => self.arm(),
            990..995 => self.resize(),
            _ => self.reset(qp.max(1)),
        }
    }

    /// The size of a batch, and which of its requests is oversized.
    fn batch(&mut self) -> (usize, Option<usize>) {
        let most = if self.random.one_in(16) { self.row.batch } else { self.row.batch.min(40) };
        let len = if self.random.rng.bool() { 1 } else { self.random.rng.usize(2..=most) };
        let place = self.random.rng.usize(..len);
        (len, (self.row.takes_odd_lists && place != 1 && self.random.one_in(16)).then_some(place))
    }

    fn accepted(&mut self, what: &'static str, [c, ours]: [usize; 2], all: usize) -> Result<usize> {
        ensure!(c == ours, "of {all} {what}, C accepts {c} and we accept {ours}");
        self.count(what, c);
        self.count("refusals", (c < all).into());
        Ok(c)
    }

    fn post_sends(&mut self, index: usize) -> Result<()> {
        let (room, (len, oversized)) = (self.ours.send_room(index) as usize, self.batch());
        let Qp { service, sizes, our_sizes, .. } = self.qps[index];
        let mut works: Vec<_> = (0..if room == 1 { 1 } else { len })
            .map(|at| match oversized == Some(at) {
                true => self.random.send(service, &our_sizes, true),
                false => self.random.send(service, &sizes, false),
            })
            .collect();
        // A queue that is full of unsignalled sends would stay so.
        if let Some(last) = works.get_mut(room.wrapping_sub(1)) {
            last.flags |= Work::SIGNALED;
        }
        let ours = self.ours.post_sends(index, &works);
        let fitting = room.min(oversized.unwrap_or(len)).min(works.len());
        ensure!(ours == fitting, "we accept {ours} of {fitting} sends that fit");
        let offered = self.offered_to_c(&works, ours, oversized);
        let posted = [offered.map_or(0, |works| self.c.post_sends(index, works)), ours];
        let posted = self.accepted("sends", posted, works.len())?;
        self.qps[index]
            .sends
            .extend(works[..posted].iter().map(|work| (work.bytes(), work.has(Work::SIGNALED))));
        if posted != 0 && std::mem::take(&mut self.must_flip) {
            self.cards[1].card(|card| card.flip(FIRST_QPN + index as u32));
        }
        Ok(())
    }

    fn post_receives(&mut self, index: usize, shared: bool) -> Result<()> {
        let (sges, datagram) = match shared {
            true => (self.srqs[index].sges, false),
            false if self.qps[index].sizes.recv_depth == 0 => return self.post_receives(0, true),
            false => {
                (self.qps[index].sizes.recv_sges, self.qps[index].service == Service::Datagram)
            }
        };
        let (len, oversized) = self.batch();
        let works: Vec<_> =
            (0..len).map(|at| self.random.receive(sges, datagram, oversized == Some(at))).collect();
        let ours = self.ours.post_receives(index, shared, &works);
        let offered = self.offered_to_c(&works, ours, oversized);
        let posted = [offered.map_or(0, |works| self.c.post_receives(index, shared, works)), ours];
        let rooms = works
            [..self.accepted(if shared { "shared receives" } else { "receives" }, posted, len)?]
            .iter()
            .map(Work::bytes);
        if shared {
            self.srqs[index].receives.extend(rooms)
        } else {
            self.qps[index].receives.extend(rooms)
        }
        Ok(())
    }

    /// Chooses one of a queue pair's outstanding requests for the cards to finish.
    fn finish(&mut self, index: usize) -> Option<Finished> {
        let qp = &mut self.qps[index];
        if self.random.rng.bool() {
            let silent = qp.sends.iter().position(|&(.., signaled)| signaled)?;
            let (bytes, _) = qp.sends.drain(..=silent).next_back()?;
            return Some(Finished::Send { silent: silent as u32, bytes });
        }
        if !qp.shares && qp.service != Service::XrcSend {
            return Some(Finished::Receive(
                self.random.message(qp.service, qp.receives.pop_front()?),
            ));
        }
        let number = usize::from(!qp.shares);
        let srq = &mut self.srqs[number];
        let nth = self.random.rng.choice(0..srq.receives.len())?;
        let message = self.random.message(qp.service, srq.receives.remove(nth));
        Some(Finished::Shared { srqn: FIRST_SRQN + number as u32, nth, xrc: srq.xrc, message })
    }

    fn complete(&mut self, mut index: usize) -> Result<()> {
        if self.random.one_in(4) {
            index = self.random.rng.usize(..self.qps.len());
        }
        if self.unpolled.len() >= self.capacity as usize {
            return Ok(());
        }
        if index != 0 && self.row.habits.flushes_in_software && self.random.one_in(400) {
            return self.fail_and_flush(index);
        }
        let Some(finished) = self.finish(index) else { return Ok(()) };
        let fails = index != 0 && !self.row.habits.flushes_in_software && self.random.one_in(40);
        let outcome = Outcome {
            qpn: FIRST_QPN + index as u32,
            finished,
            failure: fails.then(|| self.random.rng.u32(..)),
        };
        // An XRC receive is not the sending queue pair's, so a reset leaves it.
        self.unpolled.push_back(if matches!(finished, Finished::Shared { xrc: true, .. }) {
            0
        } else {
            outcome.qpn
        });
        self.count("failures", fails.into());
        let [c, ours] = self.cards.map(|opening| opening.card(|card| card.complete(&outcome)));
        let (flushed, qp) = (c.and(ours)? as usize, &mut self.qps[index]);
        match finished {
            Finished::Send { .. } => drop(qp.sends.drain(..flushed)),
            _ => drop(qp.receives.drain(..flushed)),
        }
        self.unpolled.extend(std::iter::repeat_n(outcome.qpn, flushed));
        // C reports those flushes in the entry's place, and we after other queues' later entries.
        while flushed != 0 && !self.unpolled.is_empty() {
            self.poll()?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        let limit = if self.random.one_in(4) { 1 } else { self.random.rng.usize(1..64) };
        self.poll_up_to(limit)
    }

    /// What C and we poll.
    fn reports(&mut self, limit: usize) -> Result<[Vec<Report>; 2]> {
        let is_datagram = |qpn: u32| {
            self.qps
                .get(qpn.wrapping_sub(FIRST_QPN) as usize)
                .is_some_and(|qp| qp.service == Service::Datagram)
        };
        let c: Vec<_> =
            self.c.poll(limit)?.iter().map(|wc| Report::of_c(wc, is_datagram)).collect();
        let ours = self.ours.poll(limit)?;
        Ok([c, ours.iter().map(|completion| Report::of_ours(completion, is_datagram)).collect()])
    }

    fn poll_up_to(&mut self, limit: usize) -> Result<()> {
        let ([c, ours], expected) = (self.reports(limit)?, limit.min(self.unpolled.len()));
        ensure!(
            c.len() == expected && ours.len() == expected,
            "of {expected} completions, C finds {} and we find {}",
            c.len(),
            ours.len()
        );
        if let Some((c, ours)) = c.iter().zip(&ours).find(|(c, ours)| c != ours) {
            bail!("C polls\n  {c:x?}\nand we poll\n  {ours:x?}");
        }
        self.unpolled.drain(..expected);
        self.count("completions", expected);
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        if self.random.rng.bool() {
            self.cards.into_iter().try_for_each(Opening::notify)?;
            self.c.take_event()?;
            ensure!(self.ours.cq.take_event()?, "we miss an event");
        }
        let solicited = self.random.rng.bool();
        self.count("armings", 1);
        self.c.arm(solicited)?;
        Ok(self.ours.cq.arm(if solicited { Notify::Solicited } else { Notify::Any })?)
    }

    fn resize(&mut self) -> Result<()> {
        let capacity = CAPACITIES[self.random.rng.usize(..CAPACITIES.len())];
        let capacity = capacity.max(self.row.habits.least_capacity);
        if capacity != self.capacity && capacity as usize >= self.unpolled.len() {
            self.c.resize(capacity)?;
            self.ours.cq.resize(capacity)?;
            self.capacity = capacity;
            self.count("resizes", 1);
            // The next poll's doorbell would hide that one.
            if self.row.habits.acknowledges_resizes {
                self.compare()?;
            }
            self.add_and_poll_all()?;
        }
        Ok(())
    }

    fn reset(&mut self, index: usize) -> Result<()> {
        let psn = self.random.rng.u32(..1 << 24);
        if self.qps[index].shares {
            self.catch_up()?;
        }
        self.c.restart(index, psn)?;
        self.ours.restart(index, psn)?;
        self.unpolled.retain(|&qpn| qpn != FIRST_QPN + index as u32);
        self.qps[index].sends.clear();
        self.qps[index].receives.clear();
        self.count("resets", 1);
        self.add_and_poll_all()
    }

    /// A resize or reset moves what waits in our ring to private memory, while C leaves it in its
    /// ring. So the consumer indices agree again once that, and some more behind it, is polled.
    fn add_and_poll_all(&mut self) -> Result<()> {
        (0..self.random.rng.u32(..8)).try_for_each(|_| self.complete(0))?;
        self.poll_up_to(EVERYTHING)
    }
}
