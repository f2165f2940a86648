//! Ethernet ports: their addresses, and the queue pair through which `neighbours` speaks.

use core::ptr::NonNull;

use super::Family;
use super::card::Card;
use super::management::Rings;
use super::plan::MAX_PORTS;
use crate::driver::neighbours::{self, Frame, Neighbours};
use crate::driver::roce::{Mac, RocePort};
use crate::mad::{BUFFER_BYTES, BUFFERS, MadCqe};
use crate::memory::copy_out;
use crate::queue::{Action, Payload, Work};
use crate::types::Sge;
use crate::{Gid, GidEntry, GidKind, Lkey, Path, Result};

/// The queue pair takes the place of QP0, with its buffers and its share of the CQ.
const RECEIVES: u32 = BUFFERS.div_ceil(2);
const SENDS: u32 = BUFFERS - RECEIVES;

pub struct EthernetPorts {
    /// `None` for one on InfiniBand.
    pub ports: [Option<RocePort>; MAX_PORTS],
    pub has_roce_v2: bool,
    pub longest_frame: u16,
}

impl EthernetPorts {
    /// An entry of a port's GID table, unless its version is one that the card lacks.
    pub fn gid(&self, port: &RocePort, index: u16) -> Option<GidEntry> {
        port.gid(index).filter(|it| self.has_roce_v2 || it.kind == GidKind::RoceV1)
    }

    pub fn port(&self, number: u8) -> Option<&RocePort> {
        self.ports.get(usize::from(number).wrapping_sub(1))?.as_ref()
    }
}

/// The frames of one port that are not RoCE.
pub struct Frames {
    neighbours: Neighbours,
    port: &'static RocePort,
    sending: u32,
    /// The start of the region, and where this queue pair's buffers start in it.
    region: NonNull<u8>,
    first: usize,
    /// Where the rest of every long frame goes. A frame that did not fit would fail the queue pair.
    sink: Sge,
}

// SAFETY: the pointer is to buffers that only this value uses.
unsafe impl Send for Frames {}

impl Frames {
    /// # Safety
    ///
    /// As for [`MadQueue::new`](crate::mad::MadQueue::new). Nobody reads the sink, which is in that region too.
    pub unsafe fn new(
        port: &'static RocePort,
        region: NonNull<u8>,
        first: usize,
        sink: Sge,
    ) -> Self {
        Self { neighbours: Neighbours::default(), port, sending: 0, region, first, sink }
    }

    /// Posts every buffer to a QP whose queues are empty.
    pub fn start<F>(&mut self, rings: &mut Rings<F>) {
        self.sending = 0;
        (0..RECEIVES).for_each(|_| self.offer(rings));
    }

    /// Where the buffer of the next receive lies. It is also that of the oldest, once all are posted.
    fn next_offset<F>(&self, rings: &Rings<F>) -> usize {
        self.first + (rings.offered % RECEIVES) as usize * BUFFER_BYTES
    }

    fn offer<F>(&self, rings: &mut Rings<F>) {
        let (address, lkey): (u64, Lkey) = (self.next_offset(rings) as u64, self.sink.lkey);
        let list = [Sge { address, len: BUFFER_BYTES as u32, lkey }, self.sink];
        // SAFETY: the ring has room for every buffer, and this is the card's until it completes.
        unsafe { rings.offer(Payload::List(&list)) }
    }

    /// Sends a frame, or drops it if too many are waiting.
    fn send<F>(&mut self, rings: &mut Rings<F>, frame: &Frame) {
        if self.sending < SENDS {
            self.sending += 1;
            // On a frame, that flag leaves the ICRC out (Linux, `mlx4_en_init_netdev`).
            let mut work = Work::new(0, Action::Send);
            work.set(Work::SOLICITED, true);
            // SAFETY: the ring has room, its entries hold two blocks, and this names no memory.
            unsafe { rings.send(&work, Payload::Inline(&frame.0)) }
        }
    }

    /// Learns from a frame that has come, and answers it if it asks for our address.
    pub fn complete<F>(&mut self, rings: &mut Rings<F>, cqe: &MadCqe) {
        if cqe.is_send {
            self.sending = self.sending.saturating_sub(1);
            return;
        }
        const { assert!(Frame::SIZE <= BUFFER_BYTES) };
        // SAFETY: it is one of the buffers, each of which holds more than the layout.
        let frame = unsafe { copy_out(self.region.add(self.next_offset(rings))) };
        self.offer(rings);
        self.neighbours
            .hear(self.port, &frame, cqe.len as usize)
            .iter()
            .for_each(|it| self.send(rings, it));
    }

    /// The station that has the second address. If `ask`, it is forgotten and asked for.
    pub fn station<F>(
        &mut self,
        rings: &mut Rings<F>,
        addresses: &[Gid; 2],
        ask: bool,
    ) -> Option<Mac> {
        if ask {
            let question = self.neighbours.ask(self.port, addresses);
            self.send(rings, &question);
        }
        self.neighbours.find(&addresses[1])
    }
}

impl<F: Family> Card<F> {
    /// The card's Ethernet ports and this one, if it is among them.
    pub fn roce(&self, port: u8) -> Option<(&EthernetPorts, &RocePort)> {
        let ports = self.plan.ethernet.as_deref().filter(|_| F::HAS_ETHERNET)?;
        Some((ports, ports.port(port)?))
    }

    /// As [`Frames::station`].
    pub fn station(&self, port: u8, addresses: &[Gid; 2], ask: bool) -> Option<Mac> {
        self.management.lock(self.function.clock()).as_mut()?.station(port, addresses, ask)
    }

    /// On Ethernet, the same path with its next station and its VLAN. That may take some seconds.
    pub fn resolve(&self, path: &Path) -> Result<Path> {
        let Some((_, roce)) = self.roce(path.port) else { return Ok(*path) };
        let hop = roce.hop(path, &|addresses| {
            let look = |ask| self.service().map(|()| self.station(path.port, addresses, ask));
            neighbours::resolve(self.function.clock(), &look)
        })?;
        Ok(Path { mac: Some(hop.mac), vlan: Some(roce.vlan).filter(|&it| it != 0), ..*path })
    }
}
