//! The buffers of QP0 or QP1.
//!
//! A request is answered from the buffer that it came in, which is posted as a receive again once
//! the answer has left. So a QP never has more completions outstanding than it has buffers.

use core::ptr::NonNull;

use heapless::Deque;

use super::headers::Grh;
use super::{Agent, HEADER_BYTES, MAD_SIZE, Mad, Method, Peer, relay};
use crate::backend::manager::Inbox;
use crate::types::Sge;
use crate::{Error, GRH_BYTES, Lid, Lkey, PortEvent, Qpn, Result, Source};

/// The buffers of each queue pair: as many as its smallest send ring takes.
pub const BUFFERS: u32 = 15;
/// Where a buffer has its datagram. Before it lie the request's GRH, and then the answer's headers.
const MAD_AT: usize = HEADER_BYTES.next_multiple_of(8);
pub const BUFFER_BYTES: usize = MAD_AT + MAD_SIZE;

/// A CQE of QP0 or QP1.
pub struct MadCqe {
    /// The card's own number for the QP.
    pub qpn: Qpn,
    pub is_send: bool,
    pub failed: bool,
    pub len: u32,
    pub from: (Lid, Qpn),
    pub service_level: u8,
    pub path_bits: u8,
    pub pkey_index: u16,
    pub has_grh: bool,
}

/// An answer on its way out.
pub struct Packet<'a> {
    pub peer: &'a Peer,
    /// It is empty unless the rings [send them](MadRings::SENDS_HEADERS).
    pub headers: &'a [u8],
    /// Where the card finds the same bytes.
    pub registered_headers: Sge,
    pub payload: Sge,
}

/// A QP's two work queues, each with room for [`BUFFERS`] work requests.
pub trait MadRings {
    /// Whether the driver builds a packet's headers. Otherwise the card does, as for any datagram.
    const SENDS_HEADERS: bool;

    /// # Safety
    ///
    /// The queue has room, and the memory is the card's until the work request completes.
    unsafe fn post_recv(&mut self, sge: Sge);

    /// # Safety
    ///
    /// As for [`post_recv`](Self::post_recv).
    unsafe fn post_send(&mut self, packet: &Packet<'_>);
}

/// What came of a CQE.
pub enum Outcome {
    Handled,
    /// The firmware refused the MAD, as it does one with a wrong M_Key.
    Refused,
    /// The QP has failed. It must be reset and [started](MadQueue::start) again.
    Failed,
}

pub struct MadQueue {
    /// 0 or 1.
    qpn: Qpn,
    psn: u32,
    /// The buffers that the card has, oldest first.
    sending: Deque<u8, { BUFFERS as usize }>,
    receiving: Deque<u8, { BUFFERS as usize }>,
    region: NonNull<u8>,
    first: usize,
    key: Lkey,
    /// Where the connection manager's MADs go, once a program has started it.
    pub inbox: Option<&'static dyn Inbox>,
    /// Whether other MADs are answered. On Ethernet they are dropped.
    pub has_agent: bool,
}

// SAFETY: the pointer is to buffers that only this value uses.
unsafe impl Send for MadQueue {}

impl MadQueue {
    /// The buffers start `first` bytes into an MR whose addresses count from zero.
    ///
    /// # Safety
    ///
    /// There is room for [`BUFFERS`] of [`BUFFER_BYTES`], which outlives this value and serves no other.
    pub unsafe fn new(qpn: Qpn, region: NonNull<u8>, first: usize, key: Lkey) -> Self {
        let (sending, receiving) = (Deque::new(), Deque::new());
        Self { qpn, psn: 0, sending, receiving, region, first, key, inbox: None, has_agent: true }
    }

    /// Posts every buffer to a QP whose queues are empty.
    pub fn start(&mut self, rings: &mut impl MadRings) {
        self.psn = 0;
        self.sending.clear();
        self.receiving.clear();
        (0..BUFFERS as u8).for_each(|index| self.post_recv(rings, index));
    }

    /// Handles a CQE. `tell` hears what a request has done to the port.
    pub fn complete(
        &mut self,
        rings: &mut impl MadRings,
        agent: &mut impl Agent,
        cqe: &MadCqe,
        tell: &mut dyn FnMut(PortEvent),
    ) -> Result<Outcome> {
        // Both queues complete in order, so we need not trust the card to say which WQE this is.
        let queue = if cqe.is_send { &mut self.sending } else { &mut self.receiving };
        let Some(index) = queue.pop_front().filter(|_| !cqe.failed) else {
            return Ok(Outcome::Failed);
        };
        let is_request = !cqe.is_send && cqe.len as usize == GRH_BYTES + MAD_SIZE;
        let answered =
            if is_request { self.answer(rings, agent, cqe, index, tell) } else { Ok(false) };
        if !matches!(answered, Ok(true)) {
            self.post_recv(rings, index);
        }
        match answered {
            // As in Linux's `ib_process_mad`, a refusal costs only this datagram. The firmware
            // refuses with the command's status, or with the status of its answer to a query.
            Err(Error::Command { .. } | Error::BadCard { .. }) => Ok(Outcome::Refused),
            outcome => outcome.map(|_| Outcome::Handled),
        }
    }

    /// Tells whether an answer is on its way out of the buffer.
    fn answer<R: MadRings>(
        &mut self,
        rings: &mut R,
        agent: &mut impl Agent,
        cqe: &MadCqe,
        index: u8,
        tell: &mut dyn FnMut(PortEvent),
    ) -> Result<bool> {
        let (place, grh) =
            (self.at::<Mad>(index, MAD_AT), self.at::<Grh>(index, MAD_AT - GRH_BYTES));
        // SAFETY: the card has finished with the buffer, and any bytes are a valid layout.
        let (grh, mut mad) = unsafe { (grh.read(), place.read()) };
        let &MadCqe { from: (lid, qpn), service_level, path_bits, pkey_index, has_grh, .. } = cqe;
        if let Some(inbox) = self.inbox.filter(|_| mad.get(Mad::METHOD) == Method::SEND) {
            let from = Source { qpn, lid, service_level, path_bits, has_route_header: has_grh };
            inbox.deliver(agent.port(), from, &grh.0, &mad.0);
            return Ok(false);
        }
        let grh = has_grh.then_some(grh);
        let mut peer =
            Peer { lid, qpn, local_qpn: self.qpn, service_level, path_bits, pkey_index, grh };
        if R::SENDS_HEADERS && !self.has_agent || !relay::handle(agent, &mut peer, &mut mad, tell)?
        {
            return Ok(false);
        }
        let headers = if R::SENDS_HEADERS {
            peer.headers(agent, self.psn)?
        } else {
            Some(Default::default())
        };
        let Some(headers) = headers else { return Ok(false) };
        let registered_headers = self.sge(index, 0, headers.len());
        let payload = self.sge(index, MAD_AT, MAD_SIZE);
        // SAFETY: the buffer is ours until it is posted, and has room for the longest headers. The
        // send queue has room for every buffer.
        unsafe {
            place.write(mad);
            self.at::<u8>(index, 0)
                .as_ptr()
                .copy_from_nonoverlapping(headers.as_ptr(), headers.len());
            rings.post_send(&Packet {
                peer: &peer,
                headers: &headers,
                registered_headers,
                payload,
            });
        }
        self.psn = self.psn.wrapping_add(1);
        _ = self.sending.push_back(index);
        Ok(true)
    }

    fn post_recv(&mut self, rings: &mut impl MadRings, index: u8) {
        _ = self.receiving.push_back(index);
        // SAFETY: the queue has room for every buffer, and we leave this one alone until its CQE.
        unsafe { rings.post_recv(self.sge(index, MAD_AT - GRH_BYTES, GRH_BYTES + MAD_SIZE)) }
    }

    fn sge(&self, index: u8, skip: usize, len: usize) -> Sge {
        let address = (self.first + usize::from(index) * BUFFER_BYTES + skip) as u64;
        Sge { address, len: len as u32, lkey: self.key }
    }

    fn at<T>(&self, index: u8, skip: usize) -> NonNull<T> {
        // SAFETY: indices come from our own lists, and the MR holds every buffer.
        unsafe { self.region.add(self.sge(index, skip, 0).address as usize).cast() }
    }
}
