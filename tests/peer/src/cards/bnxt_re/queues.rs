//! Work queues as a NetXtreme reads them: from where it had got to, up to a doorbell's index.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use bareverbs::backend::Service;
use bareverbs::bnxt_re::layout::*;

use super::Generation;
use crate::cards::{Ring, view};

type See<'a> = &'a mut dyn FnMut(&'static str, Vec<u8>);

/// How far a ring has been fetched.
#[derive(Default)]
struct Cursor {
    /// In the doorbell's units, since the last reset.
    fetched: u32,
    /// The epoch of the first pass. After a reset it is taken from the next doorbell.
    is_epoch_unknown: bool,
    first_epoch: bool,
}

impl Cursor {
    fn reset(&mut self) {
        *self = Self {
            is_epoch_unknown: self.is_epoch_unknown || self.fetched != 0,
            ..Self::default()
        };
    }

    /// Gives a doorbell, up to which has been fetched, the epoch that it would have from zero.
    fn unmask(&mut self, bell: &mut Doorbell, entries: u32) {
        let (epoch, is_odd) = (bell.get(Doorbell::EPOCH), self.fetched / entries % 2 == 1);
        if std::mem::take(&mut self.is_epoch_unknown) {
            self.first_epoch = epoch != is_odd;
        }
        bell.set(Doorbell::EPOCH, epoch != self.first_epoch);
    }

    /// Where a doorbell says that the ring is filled to.
    fn end(&self, bell: &Doorbell, entries: u32) -> u32 {
        self.fetched + (bell.get(Doorbell::INDEX) + entries - self.fetched % entries) % entries
    }
}

pub struct Qp {
    pub handle: u64,
    pub send: SendRing,
    pub recv: Option<ReceiveRing>,
}

impl Qp {
    pub fn reset(&mut self) {
        let send = &mut self.send;
        send.cursor.reset();
        (send.outstanding, send.ended) = (VecDeque::new(), 0);
        send.search.memory.put(0, vec![0; send.search.memory.bytes().len()]);
        if let Some(recv) = &mut self.recv {
            recv.cursor.reset();
            recv.tags.clear();
        }
    }
}

pub struct SendRing {
    pub is_datagram: bool,
    generation: Generation,
    /// Its entries are the doorbell's units.
    ring: Ring,
    search: Ring,
    /// The next entry of the MSN table.
    msn: u32,
    cursor: Cursor,
    /// Where each request starts that has been fetched and has not ended, and what it was.
    outstanding: VecDeque<(u32, Vec<u8>)>,
    ended: u32,
}

impl SendRing {
    /// # Safety
    ///
    /// The stack has given the card such a ring, and the search area after a reliable one.
    pub unsafe fn new(
        address: u64,
        entries: u32,
        generation: Generation,
        service: Service,
    ) -> Self {
        let stride = SLOT_SIZE * if generation.variable { 1 } else { FIXED_WQE_SLOTS };
        let (searched, size) = match generation {
            _ if service == Service::Datagram => (0, 0),
            Generation { msn_table: true, variable, .. } => {
                (entries.next_power_of_two() >> u8::from(variable), MsnEntry::SIZE)
            }
            Generation { chip, .. } if chip.name().is_none() => (entries, PsnEntry::SIZE),
            _ => (entries, LongPsnEntry::SIZE),
        };
        let after = address + u64::from(entries) * stride as u64;
        // SAFETY: the caller's duty is the same.
        let (ring, search) =
            unsafe { (Ring::at(address, entries, stride), Ring::at(after, searched, size)) };
        let (is_datagram, cursor, outstanding) =
            (searched == 0, Cursor::default(), VecDeque::new());
        Self { is_datagram, generation, ring, search, msn: 0, cursor, outstanding, ended: 0 }
    }

    /// The request at `index`, with zeros where the card reads nothing.
    fn fetch(&self, index: u32) -> Vec<u8> {
        let control = self.ring.entry(index).get::<WqeControl>(0);
        let size = usize::from(control.get(WqeControl::SIZE_SLOTS)).max(HEADER_SLOTS) * SLOT_SIZE;
        let mut bytes: Vec<u8> =
            (index..).flat_map(|index| self.ring.entry(index).bytes()).take(size).collect();
        if control.get(WqeControl::INLINE) {
            let len = view::<SendWqe>(&bytes).get(SendWqe::LENGTH) as usize;
            bytes.iter_mut().skip(SendWqe::SIZE + len).for_each(|byte| *byte = 0);
        }
        let immediate = SendWqe::IMMEDIATE.offset()..SendWqe::LENGTH.offset();
        let after_send = if self.is_datagram {
            SendWqe::AH.offset() + 4
        } else {
            SendWqe::DESTINATION_QPN.offset()
        };
        let after_rdma = RdmaWqe::RKEY.offset() + 4;
        let (unused, end) = match control.get(WqeControl::OPCODE) {
            WqeOpcode::SEND => (immediate, after_send),
            WqeOpcode::SEND_IMMEDIATE => (0..0, after_send),
            WqeOpcode::WRITE | WqeOpcode::READ => (immediate, after_rdma),
            WqeOpcode::WRITE_IMMEDIATE => (0..0, after_rdma),
            WqeOpcode::FETCH_ADD => (0..0, AtomicWqe::COMPARE.offset()),
            _ => (0..0, SendWqe::SIZE),
        };
        bytes[unused].fill(0);
        bytes[end..SendWqe::SIZE].fill(0);
        bytes
    }

    fn search_entry(&mut self, index: u32) -> Vec<u8> {
        if !self.generation.msn_table {
            let mut bytes = self.search.entry(index).bytes();
            let psns = view::<PsnEntry>(&bytes).with(PsnEntry::OPCODE, 0);
            bytes[..PsnEntry::SIZE].copy_from_slice(&psns.0);
            return bytes;
        }
        // A reset has cleared the table. The first request after it is in C's next entry, or our first.
        let next = self.search.entry(self.msn).get::<MsnEntry>(0);
        if index == 0 && (next == MsnEntry::ZERO || next.get(MsnEntry::START) != 0) {
            self.msn = 0;
        }
        self.msn += 1;
        self.search.entry(self.msn - 1).bytes()
    }

    pub fn hear(&mut self, bell: &mut Doorbell, see: See<'_>) {
        let end = self.cursor.end(bell, self.ring.entries);
        while self.cursor.fetched < end {
            let index = self.cursor.fetched;
            let request = self.fetch(index);
            self.cursor.fetched +=
                if self.generation.variable { (request.len() / SLOT_SIZE) as u32 } else { 1 };
            see("a send descriptor", request.clone());
            if !self.is_datagram {
                see("a search entry", self.search_entry(index));
            }
            self.outstanding.push_back((index, request));
        }
        self.cursor.unmask(bell, self.ring.entries);
    }

    /// How many requests have ended, as a completion says it.
    pub fn consumer(&self) -> u16 {
        (self.ended % self.ring.entries) as u16
    }

    /// Ends the oldest requests, and returns what their completion says of the last.
    pub fn finish(&mut self, count: u32, fails: bool) -> Result<u16> {
        let mut start = 0;
        // There is one register, so a doorbell is missed if another follows it before a look.
        for _ in 0..(count as usize).min(self.outstanding.len()) {
            let Some((index, request)) = self.outstanding.pop_front() else { break };
            ensure!(
                self.fetch(index) == request,
                "the send at {index} changed while it was outstanding"
            );
            start = index % self.ring.entries;
        }
        self.ended += count;
        Ok(if fails && self.generation.variable { start as u16 } else { self.consumer() })
    }

    pub fn flip(&self) {
        let entry = self.ring.entry(self.cursor.fetched);
        let control = entry.get::<WqeControl>(0);
        entry.put(0, control.with(WqeControl::SOLICITED, !control.get(WqeControl::SOLICITED)));
    }
}

/// A queue pair's own receive queue, or a shared one.
pub struct ReceiveRing {
    ring: Ring,
    cursor: Cursor,
    /// Those of the receives that are outstanding, oldest first.
    pub tags: VecDeque<u32>,
}

impl ReceiveRing {
    pub fn new(ring: Ring) -> Self {
        Self { ring, cursor: Cursor::default(), tags: VecDeque::new() }
    }

    pub fn hear(&mut self, bell: &mut Doorbell, see: See<'_>) {
        let end = self.cursor.end(bell, self.ring.entries);
        for index in std::mem::replace(&mut self.cursor.fetched, end)..end {
            let mut bytes = self.ring.entry(index).bytes();
            let header = view::<ReceiveWqe>(&bytes);
            self.tags.push_back(header.get(ReceiveWqe::TAG));
            bytes.truncate(
                usize::from(header.get(ReceiveWqe::CONTROL).get(WqeControl::SIZE_SLOTS))
                    * SLOT_SIZE,
            );
            // Each stack hands out a shared queue's tags in its own order.
            if bell.get(Doorbell::KIND) == DoorbellKind::SRQ {
                bytes[..ReceiveWqe::SIZE].copy_from_slice(&header.with(ReceiveWqe::TAG, 0).0);
            }
            let entries = bytes.chunks_mut(Sge::SIZE).skip(HEADER_SLOTS);
            entries
                .filter(|entry| view::<Sge>(entry).get(Sge::LENGTH) == 0)
                .for_each(|entry| entry.fill(0));
            see("a receive descriptor", bytes);
        }
        self.cursor.unmask(bell, self.ring.entries);
    }
}
