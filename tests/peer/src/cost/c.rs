//! The C side of the measurement. Its loops are in `c/verbs.c`.

use std::ptr::NonNull;

use anyhow::Result;
use bareverbs::backend::Service;

use super::{BATCH, BURST, Case, INLINE_BYTES, PAYLOAD_BYTES, Stack};
use crate::kernel::{DEVICE, Kernel, Opening};
use crate::libibverbs::{Peer, Sge, Verb, Way, Wc, Work};

/// `WAY` is a [`Way`].
pub struct C<const WAY: usize> {
    peer: Peer,
    // C keeps pointers to these between bursts, so they must not move.
    write: Box<Work>,
    inline: Box<Work>,
    send: Box<Work>,
    polled: Box<[Wc; BURST]>,
}

impl<const WAY: usize> Stack for C<WAY> {
    const NAME: &str = "c";

    fn open(kernel: &Kernel, case: Case) -> Result<(Self, Opening)> {
        let memory = NonNull::from(Vec::leak(vec![0; INLINE_BYTES]));
        let way = [Way::Classic, Way::Extended, Way::Unlocked][WAY];
        let peer = Peer::open(DEVICE, way, case.capacity(false), memory)?;
        let srq = case.srq_depth().map(|depth| peer.create_srq(0, false, depth, 1).map(|()| 0));
        let srq = srq.transpose()?;
        for qp in 0..case.qps() {
            peer.create_qp(qp, Service::Reliable, srq, (kernel.row.ask)(case.sizes()))?;
            peer.restart(qp, 0)?;
        }
        let work = |verb, flags, len: usize| {
            let mut work = Work {
                verb,
                flags: Work::SIGNALED | flags,
                remote: 0x1000,
                rkey: 2,
                count: 1,
                ..Work::default()
            };
            work.sges[0] = Sge {
                address: memory.cast::<u8>().as_ptr().expose_provenance() as u64,
                len: len as u32,
                lkey: 1,
            };
            Box::new(work)
        };
        let (write, inline) =
            (work(Verb::Write, 0, PAYLOAD_BYTES), work(Verb::Send, Work::INLINE, INLINE_BYTES));
        let (send, polled) = (work(Verb::Send, 0, PAYLOAD_BYTES), Box::new([Wc::default(); _]));
        Ok((Self { peer, write, inline, send, polled }, kernel.latest()))
    }

    fn write(&mut self) -> usize {
        self.peer.burst_sends(&self.write, 1)
    }

    fn write_one(&mut self, qp: usize, id: u64) -> bool {
        self.write.id = id;
        self.peer.post_sends(qp, std::slice::from_ref(&self.write)) == 1
    }

    fn inline(&mut self) -> usize {
        self.peer.burst_sends(&self.inline, 1)
    }

    fn write16(&mut self) -> usize {
        self.peer.burst_sends(&self.write, BATCH)
    }

    fn recv(&mut self) -> usize {
        self.peer.burst_receives(&self.write)
    }

    fn srq16(&mut self) -> usize {
        self.peer.burst_shared(&self.write)
    }

    fn poll1(&mut self) -> usize {
        self.peer.burst_polls(1, &mut self.polled)
    }

    fn poll16(&mut self) -> usize {
        self.peer.burst_polls(BATCH, &mut self.polled)
    }

    fn idle(&mut self) -> usize {
        self.peer.burst_idle(&mut self.polled)
    }

    fn take_and_recv(&mut self) -> usize {
        self.recv()
    }

    fn take_and_send(&mut self) -> usize {
        self.peer.burst_sends(&self.send, 1)
    }

    fn poll_and_drop(&mut self) -> usize {
        self.peer.burst_successes()
    }

    fn take_ids(&mut self) -> Vec<Option<u64>> {
        self.polled.iter().map(|wc| (wc.status == 0).then_some(wc.id)).collect()
    }
}
