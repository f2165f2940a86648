//! A card's queue pairs and ports, and the step that moves them on.

use alloc::vec;
use alloc::vec::Vec;

use bareverbs::{Psn, Qpn};

use super::directory::Directory;
use super::output::envelope;
use super::qp::{Context, Qp, SpareWqes};
use super::schedule::{Recheck, Schedule};
use super::{Attributes, Host, Path, QpError, Service, State};
use crate::subnet::{Port, PortState};
use crate::switch::Switch;
use crate::wire::{
    Bth, Frame, GSI_QPN, Grh, Link, Lrh, MULTICAST_QPN, Network, PERMISSIVE_LID, Packet, SMI_QPN,
    Transport, Unreadable, is_group_mac, is_multicast_lid,
};

/// The most turns that a port gives, and the most timers that fire, in one step.
const TURNS_PER_STEP: usize = 64;

/// The transport of one card. `Q` is what its front end keeps for each queue pair.
#[derive(Debug)]
pub(crate) struct Engine<Q> {
    ports: Vec<Port>,
    spare: SpareWqes,
    table: Table<Q>,
}

#[derive(Debug)]
struct Table<Q> {
    qps: Directory<Qp<Q>>,
    /// For each port, the card's numbers for queue pairs 0 and 1.
    management: Vec<[Option<Qpn>; 2]>,
    schedule: Schedule,
    /// Those that have had a packet in this step.
    touched: Vec<Qpn>,
    members: Vec<Qpn>,
}

impl<Q> Engine<Q> {
    /// `ports` are numbered from 1, in order.
    pub(crate) fn new(ports: Vec<Port>) -> Self {
        Self { table: Table::new(ports.len()), ports, spare: Vec::new() }
    }

    pub(crate) fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }

    pub(crate) fn port_mut(&mut self, number: u8) -> Option<&mut Port> {
        self.ports.get_mut(usize::from(number).checked_sub(1)?)
    }

    /// Sets the ports' counts of traffic, and each queue pair's count of messages.
    pub(crate) fn preset_counters(&mut self, value: u64) {
        self.ports.iter_mut().for_each(|port| port.counters().preset(value));
        self.table.qps.values_mut().for_each(|qp| qp.responder.msn = value as u32);
    }

    /// Drops every queue pair, and resets and disables the ports.
    pub(crate) fn reset(&mut self) {
        self.table = Table::new(self.ports.len());
        self.ports.iter_mut().for_each(Port::reset);
    }

    pub(crate) fn create(&mut self, qpn: Qpn, service: Service, front: Q) -> Result<(), QpError> {
        self.port(service.fixed_port().unwrap_or(1)).ok_or(QpError::Port)?;
        self.table.qps.get(qpn).map_or(Ok(()), |_| Err(QpError::Exists))?;
        if let Some(place) = management_place(&mut self.table.management, service) {
            place.map_or(Ok(()), |_| Err(QpError::Exists))?;
            *place = Some(qpn);
        }
        self.table.qps.insert(qpn, Qp::new(qpn, service, front));
        Ok(())
    }

    /// Drops a queue pair at once, with no completions.
    pub(crate) fn destroy(&mut self, qpn: Qpn) -> Option<Q> {
        let qp = self.table.qps.remove(qpn)?;
        self.table.schedule.remove(&qp);
        management_place(&mut self.table.management, qp.service).map(Option::take);
        Some(qp.front)
    }

    pub(crate) fn front(&self, qpn: Qpn) -> Option<&Q> {
        self.table.qps.get(qpn).map(|qp| &qp.front)
    }

    pub(crate) fn front_mut(&mut self, qpn: Qpn) -> Option<&mut Q> {
        self.table.qps.get_mut(qpn).map(|qp| &mut qp.front)
    }

    pub(crate) fn qps(&self) -> impl Iterator<Item = (Qpn, &Q)> {
        self.table.qps.iter().map(|(qpn, qp)| (qpn, &qp.front))
    }

    pub(crate) fn state(&self, qpn: Qpn) -> Option<State> {
        self.table.qps.get(qpn).map(|qp| qp.state)
    }

    /// The attributes, with the sequence numbers as they are now.
    pub(crate) fn attributes(&self, qpn: Qpn) -> Option<Attributes> {
        let qp = self.table.qps.get(qpn)?;
        Some(Attributes {
            send_psn: qp.requester.psn(),
            recv_psn: Psn(qp.responder.expected),
            ..qp.attributes
        })
    }

    /// Changes state. The receive PSN counts only on the way to RTR, and the send PSN from there to RTS.
    pub(crate) fn modify(
        &mut self,
        qpn: Qpn,
        to: State,
        attributes: &Attributes,
    ) -> Result<(), QpError> {
        let qp = self.table.qps.get_mut(qpn).ok_or(QpError::Missing)?;
        if !qp.state.leads_to(to) {
            return Err(QpError::Transition { from: qp.state, to });
        }
        let mut attributes =
            if matches!(to, State::Reset | State::Error) { qp.attributes } else { *attributes };
        attributes.path.port = qp.service.fixed_port().unwrap_or(attributes.path.port);
        if !matches!(to, State::Reset | State::Error) {
            let addressed = to != State::Init && !qp.service.is_datagram();
            let mut paths = [attributes.path].into_iter().chain(attributes.alternate);
            paths.try_for_each(|path| check_path(&self.ports, &path, addressed))?;
        }
        qp.enter(to, attributes);
        self.table.schedule.update(qp, qp.has_work());
        Ok(())
    }

    /// Moves a queue pair to the error state, for a cause that the front end reports.
    pub(crate) fn fail(&mut self, qpn: Qpn) {
        if let Some(qp) = self.table.qps.get_mut(qpn) {
            qp.fail();
            self.table.schedule.update(qp, true);
        }
    }

    pub(crate) fn set_block_multicast_loopback(&mut self, qpn: Qpn, block: bool) {
        if let Some(qp) = self.table.qps.get_mut(qpn) {
            qp.attributes.block_multicast_loopback = block;
        }
    }

    /// Has the next step look at a queue pair's queues. Returns false if there is no such queue pair.
    pub(crate) fn doorbell(&mut self, qpn: Qpn) -> bool {
        let Some(qp) = self.table.qps.get_mut(qpn) else { return false };
        qp.requester.doorbell = true;
        self.table.schedule.update(qp, true);
        true
    }

    /// Whether a queue pair in the error state has a receive queue of its own.
    pub(crate) fn any_failed(&self) -> bool {
        self.table.schedule.any_failed()
    }

    /// Looks again at those receive queues, for cards whose receives have no doorbell.
    pub(crate) fn recheck_failed(&mut self, which: Recheck) -> usize {
        let failed = self.table.schedule.take_rechecks(which);
        for &qpn in &failed {
            self.doorbell(qpn);
        }
        failed.len()
    }

    /// Sends a plain Ethernet frame. Returns false if there is no room for it now.
    pub(crate) fn send_ethernet(&mut self, switch: &mut Switch, port: u8, frame: &[u8]) -> bool {
        self.port(port).is_some_and(|port| switch.inject(port.jack(), frame))
    }

    /// Does a bounded amount of what is due at `now`. Returns whether there was anything.
    #[inline]
    pub(crate) fn step<H: Host<Qp = Q>>(
        &mut self,
        host: &mut H,
        switch: &mut Switch,
        now: u64,
    ) -> bool {
        let is_quiet = |port: &Port| port.is_settled(switch) && !switch.has_frames(port.jack());
        if self.table.schedule.is_idle(now) && self.ports.iter().all(is_quiet) {
            return false;
        }
        self.work(host, switch, now)
    }

    #[inline(never)]
    fn work<H: Host<Qp = Q>>(&mut self, host: &mut H, switch: &mut Switch, now: u64) -> bool {
        let mut busy = false;
        let cx = &mut Context { host, switch, ports: &mut self.ports, spare: &mut self.spare, now };
        for index in 0..cx.ports.len() {
            let port = &mut cx.ports[index];
            busy |= !port.is_settled(cx.switch) && port.follow_link(cx.switch);
            while let Some(event) = port.take_event() {
                cx.host.port_event(port.number(), event);
                busy = true;
            }
            busy |= self.table.receive(cx, index);
        }
        // After the packets, so that an acknowledgement which has arrived is never late.
        busy |= self.table.schedule.has_due(now) && self.table.fire_timers(cx);
        (0..cx.ports.len()).fold(busy, |busy, index| self.table.give_turns(cx, index) | busy)
    }

    /// Gives a turn to each waiting queue pair that is in the error state, and to no other.
    pub(crate) fn flush_failed<H: Host<Qp = Q>>(
        &mut self,
        host: &mut H,
        switch: &mut Switch,
        now: u64,
    ) {
        let cx = &mut Context { host, switch, ports: &mut self.ports, spare: &mut self.spare, now };
        for qpn in self.table.schedule.all_ready() {
            if let Some(qp) = self.table.qps.get_mut(qpn).filter(|qp| qp.state == State::Error) {
                qp.run(cx);
            }
        }
    }

    /// When there is next something to do, unless a packet or the driver comes first.
    pub(crate) fn next_deadline(&self) -> Option<u64> {
        self.table.schedule.next_deadline()
    }
}

fn management_place(
    management: &mut [[Option<Qpn>; 2]],
    service: Service,
) -> Option<&mut Option<Qpn>> {
    let [smi, gsi] = &mut management[usize::from(service.fixed_port()?) - 1];
    Some(if matches!(service, Service::Smi { .. }) { smi } else { gsi })
}

fn check_path(ports: &[Port], path: &Path, addressed: bool) -> Result<(), QpError> {
    let port = ports.iter().find(|port| port.number() == path.port).ok_or(QpError::Port)?;
    port.pkey(path.pkey_index).ok_or(QpError::PkeyIndex)?;
    if addressed && envelope(port, &path.address, Qpn(0)).is_none() {
        Err(QpError::GidIndex)
    } else {
        Ok(())
    }
}

impl<Q> Table<Q> {
    fn new(ports: usize) -> Self {
        let (management, schedule) = (vec![[None; 2]; ports], Schedule::new(ports));
        Self {
            qps: Directory::new(),
            management,
            schedule,
            touched: Vec::new(),
            members: Vec::new(),
        }
    }

    /// Takes in all that waits for a port, and only then acknowledges it.
    fn receive<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, index: usize) -> bool {
        let jack = cx.ports[index].jack();
        let mut busy = false;
        while let Some(frame) = cx.switch.receive(jack) {
            self.dispatch(cx, index, &frame);
            cx.switch.recycle(frame);
            busy = true;
        }
        for qpn in self.touched.drain(..) {
            if let Some(qp) = self.qps.get_mut(qpn) {
                qp.send_acknowledgement(cx);
                self.schedule.update(qp, qp.has_work());
            }
        }
        busy
    }

    fn dispatch<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, index: usize, frame: &Frame) {
        let port = &mut cx.ports[index];
        let number = port.number();
        let packet = match frame.parse(port.jack().layer()) {
            Ok(packet) if is_for(port, &packet) => packet,
            Ok(_) => return,
            Err(Unreadable::NotRdma) => return self.deliver_frame(cx, number, frame.bytes()),
            Err(Unreadable::Malformed | Unreadable::BadCrc) => {
                return port.counters().receive_errors += 1;
            }
        };
        if let Link::Ethernet { destination, .. } = packet.envelope.link
            && !cx.host.admits(number, destination)
        {
            return;
        }
        let destination = packet.headers.bth.get(Bth::DESTINATION);
        port.counters().received.count(frame, destination == MULTICAST_QPN);
        let [smi, gsi] = self.management[index];
        match destination {
            SMI_QPN => smi.into_iter().for_each(|qpn| self.deliver(cx, number, qpn, &packet)),
            GSI_QPN => gsi.into_iter().for_each(|qpn| self.deliver(cx, number, qpn, &packet)),
            MULTICAST_QPN => {
                let mut members = core::mem::take(&mut self.members);
                cx.host.multicast_members(
                    number,
                    packet.envelope.global.get(Grh::DESTINATION),
                    &mut members,
                );
                members.drain(..).for_each(|qpn| self.deliver(cx, number, qpn, &packet));
                self.members = members;
            }
            // The card's own numbers for its management queue pairs mean nothing on the wire.
            qpn if [smi, gsi].contains(&Some(qpn)) => {}
            qpn => self.deliver(cx, number, qpn, &packet),
        }
    }

    fn deliver<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        port: u8,
        qpn: Qpn,
        packet: &Packet<'_>,
    ) {
        if let Some(qp) = self.qps.get_mut(qpn) {
            qp.receive(cx, port, packet);
            if self.touched.last() != Some(&qpn) {
                self.touched.push(qpn);
            }
        }
    }

    fn deliver_frame<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, port: u8, frame: &[u8]) {
        match cx.host.steer(port, frame).and_then(|qpn| self.qps.get_mut(qpn)) {
            Some(qp) => {
                qp.receive_frame(cx, frame);
                self.schedule.update(qp, qp.has_work());
            }
            None => cx.host.ethernet(port, frame),
        }
    }

    fn fire_timers<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        for fired in 0..TURNS_PER_STEP {
            let Some(qp) = self.schedule.next_due(cx.now).and_then(|qpn| self.qps.get_mut(qpn))
            else {
                return fired > 0;
            };
            qp.ticket.take_timer();
            qp.check_deadline(cx);
            self.schedule.update(qp, qp.has_work());
        }
        true
    }

    /// Returns true also while queue pairs wait for credit, which the next round of steps brings.
    fn give_turns<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, index: usize) -> bool {
        let (jack, ready) = (cx.ports[index].jack(), self.schedule.ready_count(index));
        for _ in 0..ready.min(TURNS_PER_STEP) {
            if cx.switch.credit(jack) == 0 {
                break;
            }
            if let Some(qp) = self.schedule.next_ready(index).and_then(|qpn| self.qps.get_mut(qpn))
            {
                qp.ticket.take_turn();
                let more = qp.run(cx);
                self.schedule.update(qp, more);
            }
        }
        ready > 0
    }
}

/// Whether a port in its present state takes a packet with these addresses.
fn is_for(port: &Port, packet: &Packet<'_>) -> bool {
    let (envelope, bth) = (&packet.envelope, packet.headers.bth);
    let (management, multicast) =
        (envelope.is_management(), bth.get(Bth::DESTINATION) == MULTICAST_QPN);
    let link_matches = match envelope.link {
        Link::InfiniBand(lrh) => match lrh.get(Lrh::DESTINATION) {
            PERMISSIVE_LID => management,
            lid if multicast => is_multicast_lid(lid),
            lid => port.path_bits(lid).is_some(),
        },
        Link::Ethernet { destination, .. } if multicast => is_group_mac(destination),
        Link::Ethernet { destination, .. } => destination == port.mac(),
    };
    let network_matches = match envelope.network {
        Network::Local => !multicast,
        _ if multicast => envelope.is_for_group() && bth.get(Bth::TRANSPORT) == Transport::UD,
        _ => port.has_gid(envelope.global.get(Grh::DESTINATION)),
    };
    link_matches
        && network_matches
        && management == (bth.get(Bth::DESTINATION) == SMI_QPN)
        && port.state() >= if management { PortState::Init } else { PortState::Armed }
}
