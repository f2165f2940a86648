//! The C side of the measurement. Its loops are in `c/verbs.c`.

use std::ptr::NonNull;

use anyhow::Result;
use bareverbs::backend::Service;

use super::{BATCH, BURST, Case, INLINE_BYTES, PAYLOAD_BYTES, Stack};
use crate::kernel::{DEVICE, Kernel, Opening};
use crate::libibverbs::{Peer, Sge, Verb, Wc, Work};

pub struct C {
    peer: Peer,
    write: Work,
    inline: Work,
    polled: Box<[Wc; BURST]>,
}

impl Stack for C {
    const NAME: &str = "c";

    fn open(kernel: &Kernel, case: Case) -> Result<(Self, Opening)> {
        let memory = NonNull::from(Vec::leak(vec![0; INLINE_BYTES]));
        let peer = Peer::open(DEVICE, case.capacity(), memory)?;
        for qp in 0..case.qps() {
            peer.create_qp(qp, Service::Reliable, None, (kernel.row.ask)(case.sizes()))?;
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
            work
        };
        let (write, inline) =
            (work(Verb::Write, 0, PAYLOAD_BYTES), work(Verb::Send, Work::INLINE, INLINE_BYTES));
        Ok((Self { peer, write, inline, polled: Box::new([Wc::default(); _]) }, kernel.latest()))
    }

    fn write(&mut self, qp: usize) -> usize {
        self.peer.burst_sends(qp, &self.write, 1)
    }

    fn write_one(&mut self, qp: usize, id: u64) -> bool {
        self.write.id = id;
        self.peer.post_sends(qp, std::slice::from_ref(&self.write)) == 1
    }

    fn inline(&mut self) -> usize {
        self.peer.burst_sends(0, &self.inline, 1)
    }

    fn write16(&mut self) -> usize {
        self.peer.burst_sends(0, &self.write, BATCH)
    }

    fn recv(&mut self) -> usize {
        self.peer.burst_receives(&self.write)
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

    fn take_ids(&mut self) -> Vec<Option<u64>> {
        self.polled.iter().map(|wc| (wc.status == 0).then_some(wc.id)).collect()
    }
}
