//! What a reliable responder owes its requester: fetched data in order, then one acknowledgement.

use alloc::collections::VecDeque;
use core::convert::Infallible;

use bareverbs::{Mtu, Srqn};

use super::qp::{Context, Qp};
use super::responder::{Fault, range_of};
use super::{Access, BURST, Host, MemoryFault, Service, Sge, packet_count, psn_distance};
use crate::switch::Fare;
use crate::wire::{AckKind, Aeth, Bth, Family, Headers, Nak, Opcode, Packet, Position};

/// The credit count which says that the responder does not count its receives.
const NO_CREDIT_COUNT: u8 = 0x1f;

#[derive(Clone, Copy, Debug)]
enum Content {
    /// Read as it is sent, so that no response is ever held whole.
    Read { range: Sge, srqn: Srqn },
    /// What the atomic found. A duplicate gets this again rather than run twice.
    Atomic(u64),
}

/// A run of sequence numbers.
#[derive(Clone, Copy, Debug)]
struct Span {
    first: u32,
    packets: u32,
}

/// The response to a read or an atomic, kept in case it is asked for again.
#[derive(Clone, Copy, Debug)]
struct Reply {
    /// What the first request asked for.
    whole: Span,
    /// What the latest request asked for, which `content` describes.
    asked: Span,
    sent: u32,
    /// Its last packet has gone out once, so the requester may have finished with it.
    answered: bool,
    msn: u32,
    content: Content,
}

impl Reply {
    fn is_owed(&self) -> bool {
        self.sent < self.asked.packets
    }
}

#[derive(Clone, Copy, Debug)]
struct Acknowledgement {
    psn: u32,
    kind: AckKind,
    detail: u8,
}

#[derive(Debug, Default)]
pub(super) struct Replies {
    history: VecDeque<Reply>,
    /// How many replies of `history` are owed.
    owed: usize,
    /// Each acknowledgement replaces the one before, which coalesces them.
    acknowledgement: Option<Acknowledgement>,
    /// The expected packet has been asked for, and later ones are dropped in silence.
    gap_reported: bool,
    /// The queue pair fails once the requester has been told.
    closing: Option<Fault>,
}

impl Replies {
    pub(super) fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub(super) fn has_work(&self) -> bool {
        self.owed > 0 || self.acknowledgement.is_some()
    }

    fn acknowledge(&mut self, psn: u32, kind: AckKind, detail: u8) {
        self.acknowledgement = Some(Acknowledgement { psn, kind, detail });
    }

    /// The expected packet has been carried out.
    pub(super) fn accept(&mut self, psn: u32, bth: Bth) {
        self.gap_reported = false;
        if matches!(bth.get(Bth::OPCODE).family(), Family::Read | Family::Atomic) {
            self.acknowledgement = None;
        } else if bth.get(Bth::ACK_REQUEST) || self.acknowledgement.is_some() {
            self.acknowledge(psn, AckKind::ACK, NO_CREDIT_COUNT);
        }
    }

    pub(super) fn not_ready(&mut self, psn: u32, timer: u8) {
        self.gap_reported = true;
        self.acknowledge(psn, AckKind::RECEIVER_NOT_READY, timer);
    }

    pub(super) fn report_gap(&mut self, expected: u32) {
        if !core::mem::replace(&mut self.gap_reported, true) {
            self.acknowledge(expected, AckKind::NAK, Nak::SEQUENCE.0);
        }
    }

    pub(super) fn close(&mut self, psn: u32, fault: Fault) {
        self.closing = Some(fault);
        self.acknowledge(psn, AckKind::NAK, fault.nak.0);
    }

    /// Forgets old replies until one more fits. Returns false if the requester has too many outstanding.
    pub(super) fn make_room(&mut self, limit: u8) -> bool {
        while self.history.len() >= limit.into() {
            let Some(reply) = self.history.pop_front_if(|reply| reply.answered) else {
                return false;
            };
            self.owed -= usize::from(reply.is_owed());
        }
        true
    }

    pub(super) fn add_read(&mut self, request: &Headers, msn: u32, range: Sge, packets: u32) {
        self.add(request, msn, packets, Content::Read { range, srqn: request.srqn() });
    }

    pub(super) fn add_atomic(&mut self, request: &Headers, msn: u32, original: u64) {
        self.add(request, msn, 1, Content::Atomic(original));
    }

    fn add(&mut self, request: &Headers, msn: u32, packets: u32, content: Content) {
        let whole = Span { first: request.bth.get(Bth::PSN).0, packets };
        self.history.push_back(Reply {
            whole,
            asked: whole,
            sent: 0,
            answered: false,
            msn,
            content,
        });
        self.owed += 1;
    }

    /// Answers a request that has been carried out before.
    pub(super) fn repeat(&mut self, packet: &Packet<'_>, expected: u32, mtu: Mtu) {
        let (psn, family) =
            (packet.headers.bth.get(Bth::PSN).0, packet.headers.bth.get(Bth::OPCODE).family());
        if matches!(family, Family::Send | Family::Write) {
            if self.acknowledgement.is_none() {
                self.acknowledge(expected.wrapping_sub(1), AckKind::ACK, NO_CREDIT_COUNT);
            }
            return;
        }
        let holds = |reply: &&mut Reply| psn_distance(reply.whole.first, psn) < reply.whole.packets;
        let Some(reply) = self.history.iter_mut().rev().find(holds) else { return };
        let was_owed = reply.is_owed();
        match (&mut reply.content, family) {
            (Content::Atomic(_), Family::Atomic) => {}
            (Content::Read { range, .. }, Family::Read) => {
                let again = range_of(packet.headers.reth);
                let packets = packet_count(again.length, mtu);
                if psn_distance(reply.whole.first, psn) + packets > reply.whole.packets {
                    return;
                }
                (*range, reply.asked) = (again, Span { first: psn, packets });
            }
            _ => return,
        }
        reply.sent = 0;
        self.owed += usize::from(!was_owed);
    }
}

impl<Q> Qp<Q> {
    /// Sends a turn's worth of what is owed. Returns whether there is more.
    pub(super) fn respond<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        for _ in 0..BURST {
            let replies = &self.responder.replies;
            if replies.owed == 0 || self.credit(cx) == 0 {
                break;
            }
            // Unless a duplicate has revived one, the replies that are owed are the newest.
            let owed =
                replies.history.iter().enumerate().rev().filter(|(_, reply)| reply.is_owed());
            if let Some((index, _)) = owed.take(replies.owed).last() {
                self.send_reply(cx, index);
            }
        }
        self.send_acknowledgement(cx);
        self.responder.replies.has_work()
    }

    /// Sends the acknowledgement, unless fetched data must go first.
    pub(super) fn send_acknowledgement<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) {
        let replies = &mut self.responder.replies;
        let Some(Acknowledgement { psn, kind, detail }) =
            replies.acknowledgement.take_if(|_| replies.owed == 0)
        else {
            return;
        };
        let mut headers = self.headers(cx, Opcode::ACKNOWLEDGE, psn);
        headers.aeth = aeth(kind, detail, self.responder.msn);
        let Ok(()) =
            self.send_to_peer(cx, headers, (0, 1), Fare::Free, |_, _, _| Ok::<_, Infallible>(()));
        if let Some(fault) = self.responder.replies.closing {
            if !self.abandon_receive(cx, fault.status) {
                cx.host.qp_event(&mut self.front, fault.event);
            }
            self.fail();
        }
    }

    fn send_reply<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, index: usize) {
        use Opcode as O;
        let reply = self.responder.replies.history[index];
        let (psn, mtu) = (reply.asked.first + reply.sent, self.attributes.mtu.bytes());
        let position = Position::of(reply.sent, reply.asked.packets);
        let opcodes = [
            O::READ_RESPONSE_FIRST,
            O::READ_RESPONSE_MIDDLE,
            O::READ_RESPONSE_LAST,
            O::READ_RESPONSE_ONLY,
        ];
        let mut headers = self.headers(cx, position.pick(opcodes), psn);
        headers.aeth = aeth(AckKind::ACK, NO_CREDIT_COUNT, reply.msn);
        let sent = match reply.content {
            Content::Atomic(original) => {
                headers.bth.set(Bth::OPCODE, O::ATOMIC_ACKNOWLEDGE);
                headers.original = original.to_be_bytes();
                self.send_to_peer(cx, headers, (0, 1), Fare::Credit, |_, _, _| Ok(()))
            }
            Content::Read { range, srqn } => {
                let offset = reply.sent.saturating_mul(mtu).min(range.length);
                let address = range.address.wrapping_add(offset.into());
                self.send_to_peer(
                    cx,
                    headers,
                    ((range.length - offset).min(mtu), 1),
                    Fare::Credit,
                    |qp, host, payload| {
                        if payload.is_empty() {
                            Ok(())
                        } else if qp.service == Service::Xrc
                            && !host.select_srq(&mut qp.front, srqn)
                        {
                            Err(MemoryFault)
                        } else {
                            host.read(
                                &mut qp.front,
                                range.key,
                                address,
                                Access::RemoteRead,
                                payload,
                            )
                        }
                    },
                )
            }
        };

        let replies = &mut self.responder.replies;
        let reply = &mut replies.history[index];
        if sent.is_ok() {
            reply.sent += 1;
            reply.answered |= position.ends();
            replies.owed -= usize::from(position.ends());
        } else if reply.answered {
            // The duplicate may be a stray, whose memory has since been freed with every right.
            (reply.sent, replies.owed) = (reply.asked.packets, replies.owed - 1);
            headers.bth.set(Bth::OPCODE, O::ACKNOWLEDGE);
            headers.aeth = aeth(AckKind::NAK, Nak::ACCESS.0, reply.msn);
            let Ok(()) = self
                .send_to_peer(cx, headers, (0, 1), Fare::Credit, |_, _, _| Ok::<_, Infallible>(()));
        } else {
            *replies = Replies::default();
            replies.close(psn, Fault::ACCESS);
        }
    }
}

fn aeth(kind: AckKind, detail: u8, msn: u32) -> Aeth {
    Aeth::ZERO.with(Aeth::KIND, kind).with(Aeth::DETAIL, detail).with(Aeth::MSN, msn)
}
