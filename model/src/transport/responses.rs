//! What a reliable requester does with acknowledgements, refusals, fetched data and silence.

use super::attributes::rnr_delay;
use super::memory::scatter;
use super::qp::{Context, Qp};
use super::{Host, Status, psn_distance};
use crate::wire::{AckKind, Aeth, Bth, Family, Nak, Packet};

const RNR_RETRY_FOR_EVER: u8 = 7;

impl<Q> Qp<Q> {
    pub(super) fn receive_response<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) {
        let (bth, aeth) = (packet.headers.bth, packet.headers.aeth);
        let oldest = self.requester.unacknowledged;
        let psn = oldest + u64::from(psn_distance(oldest as u32, bth.get(Bth::PSN).0));
        if psn >= self.requester.unsent {
            return;
        }
        let (family, kind) = (bth.get(Bth::OPCODE).family(), aeth.get(Aeth::KIND));
        let plain_ack = family == Family::Acknowledge && kind == AckKind::ACK;
        // Every response acknowledges all that came before it.
        if !self.acknowledge(cx, psn + u64::from(plain_ack)) {
            return self.retry_once(cx);
        }
        match (family, kind, Nak(aeth.get(Aeth::DETAIL))) {
            (Family::ReadResponse | Family::AtomicAcknowledge, ..) => {
                if let Err(status) = self.take_fetched(cx, packet) {
                    self.fail_request(cx, status);
                }
            }
            (_, AckKind::RECEIVER_NOT_READY, _) => self.pause(cx, aeth.get(Aeth::DETAIL)),
            (_, AckKind::NAK, Nak::SEQUENCE) => self.retry_once(cx),
            (_, AckKind::NAK, Nak::INVALID_REQUEST) => {
                self.fail_request(cx, Status::RemoteInvalidRequest)
            }
            (_, AckKind::NAK, Nak::ACCESS) => self.fail_request(cx, Status::RemoteAccess),
            (_, AckKind::NAK, Nak::OPERATION) => self.fail_request(cx, Status::RemoteOperation),
            _ => {}
        }
    }

    /// Counts the packets before `end` as delivered. Returns false if one is a read's or an atomic's:
    /// then its response was lost.
    fn acknowledge<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, end: u64) -> bool {
        while self.requester.unacknowledged < end {
            match self.requester.requests.front() {
                Some(request) if !request.wqe.operation.fetches() => {
                    self.advance(cx, end.min(request.end()))
                }
                _ => return false,
            }
        }
        true
    }

    /// Records progress up to `end`, which lies within the oldest request or just past it.
    fn advance<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, end: u64) {
        let requester = &mut self.requester;
        (requester.unacknowledged, requester.next) = (end, requester.next.max(end));
        (requester.retries, requester.rnr_retries, requester.retrying, requester.paused) =
            (0, 0, false, false);
        requester.deadline =
            self.attributes.path.ack_deadline(cx.now).filter(|_| end < requester.next);
        if requester.requests.front().is_some_and(|request| request.end() == end) {
            self.complete_oldest(cx, Status::Success);
        }
    }

    /// Stores what a response brings for the oldest packet of the oldest request.
    fn take_fetched<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) -> Result<(), Status> {
        let request = self.requester.requests.front().ok_or(Status::BadResponse)?;
        let (psn, mtu, opcode) = (
            self.requester.unacknowledged,
            self.attributes.mtu.bytes(),
            packet.headers.bth.get(Bth::OPCODE),
        );
        let offset = ((psn - request.first) as u32).saturating_mul(mtu).min(request.length);
        let original = u64::from_be_bytes(packet.headers.original).to_ne_bytes();
        let atomic = opcode.family() == Family::AtomicAcknowledge;
        let data = if atomic { &original } else { packet.payload };
        // A retry starts a new response in mid-message, so only its end can be checked.
        let fits = request.wqe.operation.fetches()
            && request.wqe.operation.is_atomic() == atomic
            && opcode.position().ends() == (psn + 1 == request.end())
            && data.len() == (request.length - offset).min(mtu) as usize;
        if !fits {
            return Err(Status::BadResponse);
        }
        scatter(cx.host, &mut self.front, &request.wqe.sges, offset, data)
            .or(Err(Status::LocalProtection))?;
        self.advance(cx, psn + 1);
        Ok(())
    }

    fn rewind(&mut self) {
        let requester = &mut self.requester;
        (requester.next, requester.cursor, requester.deadline) =
            (requester.unacknowledged, 0, None);
    }

    fn pause<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, timer: u8) {
        // With nothing sent since the last rewind, this refusal repeats one that has been counted.
        if self.requester.next == self.requester.unacknowledged {
            return;
        }
        if self.attributes.rnr_retry != RNR_RETRY_FOR_EVER {
            if self.requester.rnr_retries >= self.attributes.rnr_retry {
                return self.fail_request(cx, Status::RnrRetryExceeded);
            }
            self.requester.rnr_retries += 1;
        }
        self.rewind();
        let requester = &mut self.requester;
        (requester.retries, requester.retrying, requester.paused) = (0, true, true);
        requester.deadline = Some(cx.now.saturating_add(rnr_delay(timer)));
    }

    /// Retries for a loss, however many packets show it.
    fn retry_once<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) {
        if !self.requester.retrying {
            self.retry(cx);
        }
    }

    fn retry<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) {
        if self.requester.retries < self.attributes.retry_count {
            self.requester.retries += 1;
        } else if self.migrate(cx) {
            self.requester.retries = 0;
        } else {
            return self.fail_request(cx, Status::RetryExceeded);
        }
        self.requester.retrying = true;
        self.rewind();
    }

    /// Acts on the requester's deadline if it has passed.
    pub(super) fn check_deadline<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) {
        let requester = &mut self.requester;
        if requester.deadline.take_if(|deadline| *deadline <= cx.now).is_some()
            && !core::mem::take(&mut requester.paused)
        {
            // A process that is stopped stops its card, which a real one's would not be.
            let path = &self.attributes.path;
            if cx.switch.is_stalled(path.address.dlid, path.address.mac) {
                return requester.deadline = path.ack_deadline(cx.now);
            }
            self.retry(cx);
        }
    }
}
