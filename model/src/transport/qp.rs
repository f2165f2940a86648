//! A queue pair: its state machine, and what its requester and its responder share.

use alloc::boxed::Box;
use alloc::vec::Vec;

use bareverbs::{Psn, Qpn};

use super::output::{envelope, transmit};
use super::requester::Requester;
use super::responder::Responder;
use super::schedule::Ticket;
use super::{Attributes, BURST, Host, PSN_MASK, QpEvent, SendWqe, Service, State, Status};
use crate::subnet::Port;
use crate::switch::{Fare, Switch};
use crate::wire::{Bth, Grh, Headers, Link, Lrh, Opcode, Packet};

/// Requests that are kept for their vectors. They are boxed so that queues move only a pointer.
pub(super) type SpareWqes = Vec<Box<SendWqe>>;

/// What a queue pair works with during a step.
pub(super) struct Context<'a, H> {
    pub host: &'a mut H,
    pub switch: &'a mut Switch,
    pub ports: &'a mut [Port],
    pub spare: &'a mut SpareWqes,
    pub now: u64,
}

#[derive(Debug)]
pub(super) struct Qp<Q> {
    pub qpn: Qpn,
    pub service: Service,
    pub state: State,
    /// Its ports exist: they are checked before they are stored.
    pub attributes: Attributes,
    pub front: Q,
    pub requester: Requester,
    pub responder: Responder,
    pub ticket: Ticket,
    /// The peer has been seen to have an alternate path too.
    migration_armed: bool,
    /// The driver has been told that this alternate path is not the peer's.
    migration_failed: bool,
    established: bool,
    last_wqe_reported: bool,
}

impl<Q> Qp<Q> {
    pub(super) fn new(qpn: Qpn, service: Service, front: Q) -> Self {
        let mut attributes = Attributes::default();
        attributes.path.port = service.fixed_port().unwrap_or(1);
        Self {
            qpn,
            service,
            state: State::Reset,
            attributes,
            front,
            requester: Requester::default(),
            responder: Responder::default(),
            ticket: Ticket::default(),
            migration_armed: false,
            migration_failed: false,
            established: false,
            last_wqe_reported: false,
        }
    }

    /// Makes a transition that has been checked.
    pub(super) fn enter(&mut self, to: State, attributes: Attributes) {
        self.migration_armed &= attributes.alternate == self.attributes.alternate;
        self.migration_failed &= self.migration_armed && to != State::Reset;
        self.attributes = attributes;
        let from = core::mem::replace(&mut self.state, to);
        match (from, to) {
            (_, State::Reset) => {
                (self.requester, self.responder) = Default::default();
                (self.migration_armed, self.established, self.last_wqe_reported) =
                    (false, false, false);
            }
            (_, State::Error) => self.fail(),
            (State::Init, State::Rtr) => self.responder.expected = attributes.recv_psn.0 & PSN_MASK,
            (State::Rtr, State::Rts) => self.requester.start_at(attributes.send_psn),
            (State::Rts, State::Sqd) => self.state = State::Draining,
            // Requests that were posted while the queue stood still have had their doorbell.
            (State::Draining | State::Sqd | State::Sqe, State::Rts) => {
                self.requester.doorbell = true
            }
            _ => {}
        }
    }

    /// Moves to the error state. The queues are flushed in their next turn.
    pub(super) fn fail(&mut self) {
        self.state = State::Error;
        self.requester.stop();
        self.responder.stop();
    }

    /// Whether the queue pair has a receive queue of its own to flush.
    pub(super) fn flushes_receives(&self) -> bool {
        self.state == State::Error
            && !self.attributes.shared_receives
            && self.service != Service::Xrc
    }

    pub(super) fn port_index(&self) -> usize {
        usize::from(self.attributes.path.port) - 1
    }

    /// Whether a turn could find anything to do.
    pub(super) fn has_work(&self) -> bool {
        self.responder.replies.has_work()
            || match self.state {
                State::Reset | State::Init | State::Rtr | State::Sqd => false,
                State::Rts | State::Sqe => self.requester.has_work(),
                State::Draining | State::Error => true,
            }
    }

    /// Takes a turn of bounded length. Returns whether there is more to do at once.
    pub(super) fn run<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        let mut more = self.state.receives() && self.respond(cx);
        if matches!(self.state, State::Rts | State::Draining) {
            more |= self.request(cx);
        }
        match self.state {
            State::Draining if self.requester.is_drained() => {
                self.state = State::Sqd;
                if self.attributes.notify_drained {
                    cx.host.qp_event(&mut self.front, QpEvent::Drained);
                }
                more
            }
            State::Sqe => more | self.flush_sends(cx),
            State::Error => self.flush_sends(cx) | self.flush_receives(cx),
            _ => more,
        }
    }

    fn flush_receives<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        self.abandon_receive(cx, Status::Flushed);
        if self.flushes_receives() {
            return (0..BURST)
                .all(|_| self.take_receive(cx) && self.abandon_receive(cx, Status::Flushed));
        }
        if self.attributes.shared_receives && !core::mem::replace(&mut self.last_wqe_reported, true)
        {
            cx.host.qp_event(&mut self.front, QpEvent::LastWqe);
        }
        false
    }

    /// Takes a packet that port `port` has accepted.
    pub(super) fn receive<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        port: u8,
        packet: &Packet<'_>,
    ) {
        let bth = packet.headers.bth;
        if !self.state.receives() || bth.get(Bth::TRANSPORT) != self.service.transport() {
            return;
        }
        if self.service.is_datagram() {
            if port == self.attributes.path.port && self.service != Service::Frames {
                self.receive_datagram(cx, packet);
            }
            return;
        }
        if !self.is_from_peer(cx, port, packet) {
            return;
        }
        if bth.get(Bth::OPCODE).is_response() {
            return self.receive_response(cx, packet);
        }
        if self.state == State::Rtr && !core::mem::replace(&mut self.established, true) {
            cx.host.qp_event(&mut self.front, QpEvent::Established);
        }
        self.receive_request(cx, packet);
    }

    /// Checks the packet's port, source and partition, and follows a peer that has changed paths.
    fn is_from_peer<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        port: u8,
        packet: &Packet<'_>,
    ) -> bool {
        let migrated = packet.headers.bth.get(Bth::MIGRATED);
        let alternate = self.attributes.alternate.filter(|_| migrated && self.migration_armed);
        let path = alternate.as_ref().unwrap_or(&self.attributes.path);
        let source_matches = match packet.envelope.link {
            Link::InfiniBand(lrh) => lrh.get(Lrh::SOURCE) == path.address.dlid,
            Link::Ethernet { .. } => path
                .address
                .global
                .is_some_and(|global| global.dgid == packet.envelope.global.get(Grh::SOURCE)),
        };
        if port != path.port || !source_matches {
            if alternate.is_some() && !core::mem::replace(&mut self.migration_failed, true) {
                cx.host.qp_event(&mut self.front, QpEvent::MigrationFailed);
            }
            return false;
        }
        let port = &mut cx.ports[usize::from(port) - 1];
        if !port.pkey_admits(path.pkey_index, packet.headers.bth.get(Bth::PKEY)) {
            port.count_pkey_violation();
            return false;
        }
        if alternate.is_some() {
            self.migrate(cx);
        }
        self.migration_armed |= !migrated && self.attributes.alternate.is_some();
        true
    }

    /// Moves to the alternate path, if both ends have one.
    pub(super) fn migrate<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        let Some(path) = self.attributes.alternate.take_if(|_| self.migration_armed) else {
            return false;
        };
        (self.attributes.path, self.migration_armed) = (path, false);
        cx.host.qp_event(&mut self.front, QpEvent::PathMigrated);
        true
    }

    /// How many frames the queue pair's port may send now.
    pub(super) fn credit<H>(&self, cx: &Context<'_, H>) -> usize {
        cx.switch.credit(cx.ports[self.port_index()].jack())
    }

    pub(super) fn headers<H>(&self, cx: &Context<'_, H>, opcode: Opcode, psn: u32) -> Headers {
        let pkey = cx.ports[self.port_index()].pkey(self.attributes.path.pkey_index);
        let bth = Bth::ZERO
            .with(Bth::TRANSPORT, self.service.transport())
            .with(Bth::OPCODE, opcode)
            .with(Bth::MIGRATED, self.attributes.alternate.is_none())
            .with(Bth::PKEY, pkey.unwrap_or(0))
            .with(Bth::DESTINATION, self.attributes.remote_qpn)
            .with(Bth::PSN, Psn(psn));
        Headers::new(bth)
    }

    /// Sends the peer a packet whose `length` bytes of payload `fill` supplies, unless that fails;
    /// or a train of as many `packets`.
    pub(super) fn send_to_peer<H, E>(
        &mut self,
        cx: &mut Context<'_, H>,
        headers: Headers,
        (length, packets): (u32, u32),
        fare: Fare,
        fill: impl FnOnce(&mut Self, &mut H, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let port = &mut cx.ports[self.port_index()];
        // A source GID that has been deleted is as good as a cut cable.
        let Some(envelope) = envelope(port, &self.attributes.path.address, self.qpn) else {
            return Ok(());
        };
        let mut frame = cx.switch.frame();
        fill(self, cx.host, frame.build_train(&envelope, headers, length as usize, packets))?;
        transmit(cx.switch, port, &envelope, frame, false, fare);
        Ok(())
    }
}
