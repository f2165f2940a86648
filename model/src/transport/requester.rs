//! The sending half of a queue pair: takes requests in order and cuts them into packets.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use bareverbs::Psn;

use super::memory::gather;
use super::qp::{Context, Qp};
use super::{
    ATOMIC_SIZE, BURST, HALF_PSN_SPACE, Host, Operation, PSN_MASK, Remote, SendWqe, State, Status,
    packet_count,
};
use crate::switch::Fare;
use crate::wire::{AtomicEth, Bth, Family, Headers, Opcode, Position, Reth};

/// The most requests that are under way, and so kept for retransmission.
const MAX_REQUESTS: usize = 32;
/// The most packets that are sent ahead of their acknowledgement.
const WINDOW: u64 = 128;
const MAX_SPARE_WQES: usize = 2 * MAX_REQUESTS;

/// A request that has its sequence numbers.
#[derive(Debug)]
pub(super) struct Request {
    pub wqe: Box<SendWqe>,
    pub length: u32,
    pub first: u64,
    /// For a read, those of its response.
    pub packets: u32,
}

impl Request {
    pub(super) fn end(&self) -> u64 {
        self.first + u64::from(self.packets)
    }
}

/// Sequence numbers here have 64 bits and never wrap; the wire carries the low 24.
#[derive(Debug, Default)]
pub(super) struct Requester {
    /// The front end may have more requests.
    pub doorbell: bool,
    /// The request after `requests`: taken from the front end, and waiting to start.
    waiting: Option<Box<SendWqe>>,
    pub requests: VecDeque<Request>,
    /// Which of `requests` holds `next`.
    pub cursor: usize,
    /// The oldest packet that is not acknowledged.
    pub unacknowledged: u64,
    /// The packet to send next, which goes back on a retry.
    pub next: u64,
    /// The first packet that has never been sent.
    pub unsent: u64,
    /// How many of `requests` are reads or atomics.
    fetching: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    /// A retry is under way, so further signs of the same loss are old news.
    pub retrying: bool,
    /// `deadline` ends a wait for the responder to post a receive, rather than for its answer.
    pub paused: bool,
    pub deadline: Option<u64>,
}

impl Requester {
    pub(super) fn start_at(&mut self, psn: Psn) {
        let psn = u64::from(psn.0 & PSN_MASK);
        (self.unacknowledged, self.next, self.unsent) = (psn, psn, psn);
    }

    pub(super) fn psn(&self) -> Psn {
        Psn(self.unsent as u32 & PSN_MASK)
    }

    pub(super) fn is_drained(&self) -> bool {
        self.requests.is_empty()
    }

    /// Whether a turn could find anything to do.
    pub(super) fn has_work(&self) -> bool {
        self.doorbell
            || self.waiting.is_some()
            || self.cursor < self.requests.len()
            || self.failed_head().is_some()
    }

    fn failed_head(&self) -> Option<Status> {
        self.requests.front()?.wqe.fault
    }

    /// Gives up on what is under way, ready for a flush.
    pub(super) fn stop(&mut self) {
        (self.deadline, self.paused, self.doorbell) = (None, false, true);
        (self.unacknowledged, self.next) = (self.unsent, self.unsent);
    }

    /// Whether `wqe`, of `packets` packets, must let earlier requests finish first.
    fn holds_back(&self, wqe: &SendWqe, packets: u32, max_reads: u8) -> bool {
        let fetches = wqe.operation.fetches();
        // More than half the sequence numbers outstanding would make old packets look new.
        let too_far =
            fetches && self.next + u64::from(packets) - self.unacknowledged > HALF_PSN_SPACE.into();
        too_far || (fetches && self.fetching >= max_reads) || (wqe.fence && self.fetching > 0)
    }
}

impl<Q> Qp<Q> {
    /// Sends what may be sent in one turn. Returns whether there is more.
    pub(super) fn request<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        let mut left = BURST;
        while left != 0 {
            let requester = &self.requester;
            if let Some(status) = requester.failed_head() {
                self.fail_request(cx, status);
                return false;
            }
            if requester.paused
                || !requester.has_work()
                || requester.next - requester.unacknowledged >= WINDOW
            {
                return false;
            }
            let credit = self.credit(cx);
            if credit == 0 {
                return true;
            }
            if requester.cursor == requester.requests.len() && !self.start_request(cx) {
                return false;
            }
            left -= match self.requester.requests.get(self.requester.cursor) {
                None => 1,
                // A failed request waits until it is the oldest.
                Some(request) if request.wqe.fault.is_some() => return false,
                Some(_) => self.send_packets(cx, left.min(credit) as u32) as usize,
            };
        }
        true
    }

    fn fetch<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> Option<Box<SendWqe>> {
        if self.requester.waiting.is_some() || !self.requester.doorbell {
            return self.requester.waiting.take();
        }
        let mut wqe = cx.spare.pop().unwrap_or_default();
        wqe.clear();
        self.requester.doorbell = cx.host.next_send(&mut self.front, &mut wqe);
        if self.requester.doorbell {
            if self.state == State::Rts {
                wqe.fault = cx.host.faults().send().or(wqe.fault);
            }
            return Some(wqe);
        }
        cx.spare.push(wqe);
        None
    }

    /// Starts the next request if it may, or carries it out if it needs no answer and one packet at most.
    fn start_request<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        if self.state != State::Rts || self.requester.requests.len() == MAX_REQUESTS {
            return false;
        }
        let Some(wqe) = self.fetch(cx) else { return false };
        let checked = self.check_request(&wqe);
        let requester = &mut self.requester;
        if let (Ok(length), false) =
            (checked, wqe.operation.is_local() || self.service.is_datagram())
        {
            let packets = packet_count(length, self.attributes.mtu);
            if !requester.holds_back(&wqe, packets, self.attributes.max_reads_out) {
                requester.fetching += u8::from(wqe.operation.fetches());
                requester.requests.push_back(Request {
                    wqe,
                    length,
                    first: requester.next,
                    packets,
                });
                return true;
            }
        } else if requester.is_drained() {
            // Only now is it safe to change a key: no earlier request can need it for a retry.
            let result = checked.and_then(|length| match wqe.operation {
                Operation::Local => cx.host.execute_local(&mut self.front, &wqe),
                Operation::LocalInvalidate(key) => {
                    cx.host.invalidate(&mut self.front, key, false).or(Err(Status::LocalProtection))
                }
                _ => self.send_datagram(cx, &wqe, length),
            });
            self.complete(cx, wqe, result.err().unwrap_or(Status::Success));
            return result.inspect_err(|_| self.fail_send_queue()).is_ok();
        }
        requester.waiting = Some(wqe);
        false
    }

    /// The request's length, if the queue pair can carry it out.
    fn check_request(&self, wqe: &SendWqe) -> Result<u32, Status> {
        wqe.fault.map_or(Ok(()), Err)?;
        let service = self.service;
        let possible = match wqe.operation {
            Operation::Local | Operation::LocalInvalidate(_) => return Ok(0),
            Operation::Send | Operation::SendWithImmediate(_) => true,
            Operation::SendWithInvalidate(_) => service.is_reliable(),
            Operation::Write { .. } => !service.is_datagram(),
            Operation::Read(_) | Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => {
                service.is_reliable() && wqe.inline.is_empty() && self.attributes.max_reads_out > 0
            }
            Operation::Raw { .. } | Operation::Frame { .. } => service.is_datagram(),
        };
        if !possible {
            return Err(Status::LocalOperation);
        }
        let most = self.attributes.max_message;
        let lengths = if wqe.operation.is_atomic() { ATOMIC_SIZE..=ATOMIC_SIZE } else { 0..=most };
        wqe.length()
            .try_into()
            .ok()
            .filter(|length| lengths.contains(length))
            .ok_or(Status::LocalLength)
    }

    /// Sends packet `next`, or a train from there, and returns how many packets that took.
    ///
    /// A pause comes after `room` packets. The last before it asks for an acknowledgement, so the
    /// timer never runs in vain.
    fn send_packets<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, room: u32) -> u32 {
        let (cursor, next, mtu) =
            (self.requester.cursor, self.requester.next, self.attributes.mtu.bytes());
        let request = &self.requester.requests[cursor];
        let index = (next - request.first) as u32;
        let offset = index.saturating_mul(mtu).min(request.length);
        let (position, length, after) = match request.wqe.operation.fetches() {
            true => (Position::Only, 0, request.end()),
            false => {
                (Position::of(index, request.packets), (request.length - offset).min(mtu), next + 1)
            }
        };
        let packets = if position == Position::Middle && cx.switch.takes_trains() {
            let window = (WINDOW - (next - self.requester.unacknowledged)) as u32;
            (request.packets - 1 - index).min(room).min(window)
        } else {
            1
        };
        let (after, pausing) = (after + u64::from(packets - 1), packets == room);
        let reliable = self.service.is_reliable();
        let window_full = after - self.requester.unacknowledged >= WINDOW;
        let mut headers = self.headers(cx, Opcode::SEND_ONLY, next as u32);
        describe(&mut headers, request, position, offset);
        headers.bth.set(Bth::ACK_REQUEST, reliable && (position.ends() || pausing || window_full));

        let sent =
            self.send_to_peer(cx, headers, (length, packets), Fare::Credit, |qp, host, payload| {
                gather(host, &mut qp.front, &qp.requester.requests[cursor].wqe, offset, payload)
            });
        let requester = &mut self.requester;
        if sent.is_err() {
            requester.requests[cursor].wqe.fault = Some(Status::LocalProtection);
            return 1;
        }
        (requester.next, requester.unsent) = (after, requester.unsent.max(after));
        requester.cursor += usize::from(position.ends());
        if reliable {
            requester.deadline = requester.deadline.or(self.attributes.path.ack_deadline(cx.now));
        } else {
            requester.unacknowledged = after;
            if position.ends() {
                self.complete_oldest(cx, Status::Success);
            }
        }
        packets
    }

    fn complete<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        wqe: Box<SendWqe>,
        status: Status,
    ) {
        cx.host.complete_send(&mut self.front, &wqe, status);
        if cx.spare.len() < MAX_SPARE_WQES {
            cx.spare.push(wqe);
        }
    }

    pub(super) fn complete_oldest<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        status: Status,
    ) {
        let requester = &mut self.requester;
        if let Some(request) = requester.requests.pop_front() {
            requester.cursor = requester.cursor.saturating_sub(1);
            requester.fetching -= u8::from(request.wqe.operation.fetches());
            self.complete(cx, request.wqe, status);
        }
    }

    /// Fails the oldest request, and with it the queue.
    pub(super) fn fail_request<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        status: Status,
    ) {
        self.complete_oldest(cx, status);
        self.fail_send_queue();
    }

    /// An unreliable queue pair goes on receiving.
    fn fail_send_queue(&mut self) {
        if self.service.is_reliable() {
            self.fail();
        } else {
            self.state = State::Sqe;
            self.requester.stop();
        }
    }

    /// Flushes a turn's worth of requests, oldest first. Returns whether there may be more.
    pub(super) fn flush_sends<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        while !self.requester.is_drained() {
            self.complete_oldest(cx, Status::Flushed);
        }
        (0..BURST)
            .all(|_| self.fetch(cx).map(|wqe| self.complete(cx, wqe, Status::Flushed)).is_some())
    }
}

/// Fills in the opcode and the extended headers for the packet of `request` that starts at `offset`.
fn describe(headers: &mut Headers, request: &Request, position: Position, offset: u32) {
    use Opcode as O;
    let send = |last, only| position.pick([O::SEND_FIRST, O::SEND_MIDDLE, last, only]);
    let write = |last, only| position.pick([O::WRITE_FIRST, O::WRITE_MIDDLE, last, only]);
    // A read that is retried asks only for what is missing.
    let reth = |remote: Remote| {
        let reth = Reth::ZERO.with(Reth::ADDRESS, remote.address.wrapping_add(offset.into()));
        reth.with(Reth::KEY, remote.key).with(Reth::LENGTH, request.length - offset)
    };
    let atomic = |remote: Remote, operand| {
        let header = AtomicEth::ZERO
            .with(AtomicEth::ADDRESS, remote.address)
            .with(AtomicEth::KEY, remote.key);
        header.with(AtomicEth::OPERAND, operand)
    };
    let (opcode, immediate) = match request.wqe.operation {
        Operation::SendWithImmediate(value) => {
            (send(O::SEND_LAST_IMMEDIATE, O::SEND_ONLY_IMMEDIATE), value)
        }
        Operation::SendWithInvalidate(key) => {
            (send(O::SEND_LAST_INVALIDATE, O::SEND_ONLY_INVALIDATE), key)
        }
        Operation::Write { remote, immediate } => {
            headers.reth = reth(remote);
            match immediate {
                Some(value) => (write(O::WRITE_LAST_IMMEDIATE, O::WRITE_ONLY_IMMEDIATE), value),
                None => (write(O::WRITE_LAST, O::WRITE_ONLY), 0),
            }
        }
        Operation::Read(remote) => {
            headers.reth = reth(remote);
            (O::READ_REQUEST, 0)
        }
        Operation::CompareSwap { remote, compare, swap } => {
            headers.atomic = atomic(remote, swap).with(AtomicEth::COMPARE, compare);
            (O::COMPARE_SWAP, 0)
        }
        Operation::FetchAdd { remote, add } => {
            headers.atomic = atomic(remote, add);
            (O::FETCH_ADD, 0)
        }
        _ => (send(O::SEND_LAST, O::SEND_ONLY), 0),
    };
    let takes_receive = opcode.has_immediate() || opcode.family() == Family::Send;
    headers.bth.set(Bth::OPCODE, opcode);
    headers.bth.set(Bth::SOLICITED, request.wqe.solicited && position.ends() && takes_receive);
    headers.immediate = immediate.to_be_bytes();
    headers.set_srqn(request.wqe.srqn);
}
