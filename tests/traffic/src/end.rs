//! One end of the traffic. Both ends do the same.

use core::time::Duration;

use bareverbs::{
    Access, Buf, Completion, Cq, Exposed, Pd, Pool, QpConfig, QueuePair, Remote, Request,
};

use crate::script::{ADDEND, INBOX, LONGEST, REGION_BYTES, ROUNDS, SHELF, Side, Way, range};
use crate::{Failure, Tally};

/// It allows for a peer with an emulated CPU on a busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct End {
    pub qp: QueuePair,
    pub region: Exposed,
    pub tally: Tally,
    sends: Cq,
    receives: Cq,
    pool: Pool,
    side: Side,
}

impl End {
    /// An end that has all its receives posted, and is not yet connected.
    pub fn new(pd: &Pd, side: Side) -> Result<Self, Failure> {
        let (sends, receives) = (pd.device().create_cq(31)?, pd.device().create_cq(31)?);
        let mut qp = pd.create_qp(&sends, &receives, QpConfig::reliable().depth(8))?;
        let mut pool = pd.create_pool(ROUNDS + 1, LONGEST)?;
        let mut region = pd.expose(REGION_BYTES, Access::REMOTE)?;
        for round in 0..ROUNDS {
            qp.post_recv(round as u64, pool.take()?)?;
            region.store_u64(8 * round, side.word(round))?;
            for index in range(round) {
                region.write(SHELF + index, &[side.byte(Way::Read, index)])?;
            }
        }
        Ok(Self { qp, region, tally: Tally::default(), sends, receives, pool, side })
    }

    /// Does a round's requests on the peer's region. The send comes last, so that the peer knows
    /// the others to be done.
    pub fn drive(&mut self, round: usize, peer: Remote) -> Result<(), Failure> {
        let (side, other) = (self.side, self.side.other());
        let at = |area: usize| peer.offset((area + range(round).start) as u64);

        let data = self.buffer(round, |index| side.byte(Way::Write, index))?;
        self.perform(Request::write(data, at(INBOX)))?;

        // Every byte starts out wrong, and so must be replaced.
        let room = self.buffer(round, |index| !other.byte(Way::Read, index))?;
        let done = self.perform(Request::read(room, at(SHELF)))?;
        self.compare("a read", Way::Read, round, done.data())?;
        drop(done);

        let (word, first) = (peer.offset(8 * round as u64), other.word(round));
        let sum = first + ADDEND;
        self.atomic("a fetch-and-add", round, first, |old| Request::fetch_add(old, word, ADDEND))?;
        let swap = |compare, new| move |old| Request::compare_swap(old, word, compare, new);
        self.atomic("a compare-and-swap that misses", round, sum, swap(first, 0))?;
        self.atomic("a compare-and-swap", round, sum, swap(sum, !first))?;

        let data = self.buffer(round, |index| side.byte(Way::Send, index))?;
        self.perform(Request::send(data)).map(drop)
    }

    /// Waits for the peer's send of a round, and checks all that the peer did in it.
    pub fn check(&mut self, round: usize) -> Result<(), Failure> {
        let message = self.receives.wait(PATIENCE)?.success()?;
        expect("a receive's number", round, message.id(), round as u64)?;
        self.compare("a send", Way::Send, round, message.data())?;

        let range = range(round);
        let mut copy = self.buffer(round, |_| 0)?;
        self.region.read(INBOX + range.start, &mut copy)?;
        self.compare("a write", Way::Write, round, &copy)?;
        for beside in [range.start - 1, range.end] {
            let mut byte = [0];
            self.region.read(INBOX + beside, &mut byte)?;
            expect("the byte beside a write", round, byte[0].into(), 0)?;
        }
        let word = self.region.load_u64(8 * round)?;
        expect("the word after the atomics", round, word, !self.side.word(round))
    }

    /// A buffer of the round's length.
    fn buffer(&mut self, round: usize, byte: impl Fn(usize) -> u8) -> Result<Buf, Failure> {
        let mut buf = self.pool.take()?;
        buf.set_len(range(round).len())?;
        buf.iter_mut().zip(range(round)).for_each(|(place, index)| *place = byte(index));
        Ok(buf)
    }

    fn perform(&mut self, request: Request<'_>) -> Result<Completion, Failure> {
        self.qp.post_send(request)?;
        Ok(self.sends.wait(PATIENCE)?.success()?)
    }

    fn atomic(
        &mut self,
        what: &'static str,
        round: usize,
        expected: u64,
        request: impl FnOnce(Buf) -> Request<'static>,
    ) -> Result<(), Failure> {
        let old = self.pool.take_with(&[0; 8])?;
        let done = self.perform(request(old))?;
        expect(what, round, done.data().try_into().map_or(0, u64::from_ne_bytes), expected)?;
        self.tally += Tally { operations: 1, bytes: 8 };
        Ok(())
    }

    /// Checks the bytes that came from the peer in a round.
    fn compare(
        &mut self,
        what: &'static str,
        way: Way,
        round: usize,
        found: &[u8],
    ) -> Result<(), Failure> {
        expect("a length", round, found.len() as u64, range(round).len() as u64)?;
        for (&byte, index) in found.iter().zip(range(round)) {
            expect(what, round, byte.into(), self.side.other().byte(way, index).into())?;
        }
        self.tally += Tally { operations: 1, bytes: found.len() as u32 };
        Ok(())
    }
}

fn expect(what: &'static str, round: usize, found: u64, expected: u64) -> Result<(), Failure> {
    if found == expected { Ok(()) } else { Err(Failure::Mismatch { what, round, found, expected }) }
}
