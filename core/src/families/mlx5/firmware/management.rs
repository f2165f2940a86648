//! QP0 and QP1, through which managers reach the firmware's agents. They send as any datagram QP does.

use core::sync::atomic::Ordering::Relaxed;

use super::card::Card;
use super::commands::Commands;
use super::link::Buffers;
use super::qp::{Qp, Role};
use crate::backend::manager::Inbox;
use crate::backend::{Id, Private, QpSpec, Service, Transition};
use crate::driver::events::EventSource;
use crate::families::mlx5::layout::{Cqe, CqeOpcode, InfinibandPort};
use crate::families::mlx5::queues::address_vector;
use crate::families::mlx5::{RecvRing, SendRing};
use crate::mad::headers::Grh;
use crate::mad::{
    BUFFER_BYTES, BUFFERS, GENERAL_QKEY, MadCqe, MadQueue, MadRings, Outcome, Packet,
};
use crate::queue::{Action, Address, FIRST, Payload, Ring, Work};
use crate::types::{AddressVector, Sge};
use crate::{
    Error, Event, GidKind, Path, PortEvent, Psn, QpAttributes, QpSizes, QpState, Qpn, Result, Route,
};

const SIZES: QpSizes = QpSizes {
    send_depth: BUFFERS,
    recv_depth: BUFFERS,
    send_sges: 1,
    recv_sges: 1,
    inline_bytes: 0,
};

struct Rings {
    send: SendRing,
    recv: RecvRing,
    /// How many receives have been posted, as their ring counts.
    offered: u32,
}

struct SpecialQp {
    rings: Rings,
    queue: MadQueue,
    qkey: u32,
    /// Whether it is ready to send. If not, it waits to be started.
    is_running: bool,
    qp: Qp,
}

/// QP0, on a function that takes part in subnet management, and QP1.
pub struct Management([Option<SpecialQp>; 2]);

impl Management {
    pub const BUFFER_BYTES: usize = 2 * BUFFERS as usize * BUFFER_BYTES;

    /// Leaves the queue pairs in the reset state.
    ///
    /// # Safety
    ///
    /// The buffers have [`BUFFER_BYTES`](Self::BUFFER_BYTES), outlive the value and serve no other.
    #[inline(never)]
    pub unsafe fn new(card: &'static Card, buffers: Buffers<'_>) -> Result<Private<Self>> {
        let mut this = Self::empty(card)?;
        for (qpn, place) in (u32::from(!has_qp0(card)?)..2).zip(&mut this.0) {
            // SAFETY: the caller's duty is the same.
            unsafe { SpecialQp::create(card, qpn, buffers, place) }?;
        }
        Ok(this)
    }

    #[inline(never)]
    fn empty(card: &Card) -> Result<Private<Self>> {
        card.function.private().boxed(Self([None, None]))
    }

    /// Starts each queue pair that is not running.
    pub fn start(&mut self, commands: &mut Commands) -> Result<()> {
        self.0
            .iter_mut()
            .flatten()
            .filter(|it| !it.is_running)
            .try_for_each(|it| it.start(commands))
    }

    pub fn deliver_to(&mut self, inbox: Option<&'static dyn Inbox>) {
        let [_, general] = &mut self.0;
        general.iter_mut().for_each(|special| special.queue.inbox = inbox);
    }

    pub fn stop(&self, commands: &mut Commands) -> Result<()> {
        self.0
            .iter()
            .flatten()
            .try_for_each(|it| it.step(commands, [QpState::Error, QpState::Reset]))
    }

    pub fn serve(
        &mut self,
        card: &Card,
        commands: &mut Commands,
        next: &mut dyn FnMut() -> Option<Cqe>,
    ) -> Result<()> {
        while let Some(entry) = next() {
            let (cqe, mut running) =
                (read(&entry), self.0.iter_mut().flatten().filter(|it| it.is_running));
            let Some(special) = running.find(|it| it.qp.handle.number == cqe.qpn.0) else {
                continue;
            };
            // The firmware raises the port's other events itself.
            let tell = &mut |event| {
                if event == PortEvent::SmChanged {
                    card.drained(|queue| queue.backlog.push(Event::Port(1, event)));
                }
            };
            match special.queue.complete(&mut special.rings, commands, &cqe, tell)? {
                Outcome::Handled => {}
                Outcome::Refused => _ = card.refused_mads.fetch_add(1, Relaxed),
                Outcome::Failed => {
                    special.step(commands, [QpState::Error, QpState::Reset])?;
                    special.is_running = false;
                }
            }
        }
        // The CQ holds no more than `next` gives, so none of a failed QP's completions is left.
        self.start(commands)
    }
}

#[inline(never)]
fn has_qp0(card: &Card) -> Result<bool> {
    let mut port = InfinibandPort::ZERO;
    Ok(!card.state().commands.virtual_port(&card.survey, &mut port)?
        || port.get(InfinibandPort::HAS_QP0))
}

fn read(entry: &Cqe) -> MadCqe {
    let opcode = entry.get(Cqe::OPCODE);
    MadCqe {
        qpn: entry.get(Cqe::QPN),
        is_send: matches!(opcode, CqeOpcode::SENT | CqeOpcode::SEND_ERROR),
        failed: opcode > CqeOpcode::SEND_INVALIDATE,
        len: entry.get(Cqe::BYTE_COUNT),
        from: (entry.get(Cqe::SLID), entry.get(Cqe::SOURCE_QPN)),
        service_level: entry.get(Cqe::SL),
        path_bits: entry.get(Cqe::PATH_BITS),
        // A WQE names no partition, so each answer goes out in its QP's.
        pkey_index: 0,
        has_grh: entry.get(Cqe::GRH) != 0,
    }
}

impl SpecialQp {
    /// It is as unsafe as [`Management::new`]. The value is made in its place, to spare the stack.
    #[inline(never)]
    unsafe fn create(
        card: &'static Card,
        qpn: u32,
        buffers: Buffers<'_>,
        place: &mut Option<Self>,
    ) -> Result<()> {
        let own = card.state().own;
        let (pd, cq) = (Id { number: own.pd, handle: 0 }, Id { number: own.cq, handle: 0 });
        let spec = QpSpec {
            service: Service::Datagram,
            pd,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            sizes: SIZES,
            low_latency: false,
            is_qp1: false,
        };
        let (role, qkey) = if qpn == 0 { (Role::Subnet, 0) } else { (Role::General, GENERAL_QKEY) };
        let qp = Qp::new(card, role, &spec)?;
        let memory = qp.memory.as_ref().ok_or(Error::DeviceGone)?;
        let offset = (qpn * BUFFERS) as usize * BUFFER_BYTES;
        // SAFETY: the QP lives as long as its rings, and the caller vouches for the buffers.
        let ((send, recv), queue) = unsafe {
            let rings = memory.own_rings(Qpn(qp.handle.number), card.doorbell);
            (rings, MadQueue::new(Qpn(qpn), buffers.memory.cpu(), offset, buffers.key))
        };
        let rings = Rings { send, recv, offered: FIRST };
        *place = Some(Self { rings, queue, qkey, is_running: false, qp });
        Ok(())
    }

    fn step(&self, commands: &mut Commands, [from, to]: [QpState; 2]) -> Result<()> {
        let changes = &match to {
            QpState::Init => QpAttributes::new().port(1).pkey_index(0).qkey(self.qkey),
            QpState::ReadyToSend => QpAttributes::new().send_psn(Psn(0)),
            _ => QpAttributes::new(),
        };
        self.qp.step(commands, &Transition { from, to, changes, all: changes }, &[None; 2])
    }

    fn start(&mut self, commands: &mut Commands) -> Result<()> {
        use QpState::*;
        self.step(commands, [Error, Reset])?;
        self.rings.send.reset();
        self.rings.recv.reset();
        self.rings.offered = FIRST;
        let steps = [[Reset, Init], [Init, ReadyToReceive], [ReadyToReceive, ReadyToSend]];
        steps.iter().try_for_each(|&step| self.step(commands, step))?;
        self.is_running = true;
        self.queue.start(&mut self.rings);
        Ok(())
    }
}

impl MadRings for Rings {
    const SENDS_HEADERS: bool = false;

    unsafe fn post_recv(&mut self, sge: Sge) {
        self.recv.open(self.offered, 1);
        // SAFETY: the ring has room for every buffer, and this is the card's until it completes.
        unsafe { self.recv.post_receive(self.offered, sge) };
        self.offered = self.offered.wrapping_add(1);
    }

    unsafe fn post_send(&mut self, &Packet { peer, payload, .. }: &Packet<'_>) {
        let route = peer.grh.map(|grh| Route {
            hop_limit: u8::MAX,
            traffic_class: grh.get(Grh::TRAFFIC_CLASS),
            flow_label: grh.get(Grh::FLOW_LABEL),
            ..Route::new(grh.get(Grh::SOURCE), 0)
        });
        let (service_level, path_bits) = (peer.service_level, peer.path_bits);
        let path = Path { service_level, path_bits, route, ..Path::new(1, peer.lid) };
        // Only a path on Ethernet, or from a later GID, can be refused.
        let vector = address_vector(&path, GidKind::InfiniBand).unwrap_or(AddressVector([0; _]));
        let (to, qkey) =
            (&Address { vector, pd: 0, hold: None }, if peer.on_qp0() { 0 } else { GENERAL_QKEY });
        let work = Work::new(0, Action::Datagram { immediate: None, qpn: peer.qpn, qkey, to });
        // SAFETY: the ring is a datagram QP's, and the caller vouches for the rest.
        unsafe { self.send.write(0, &work, Payload::One(payload), true) }
    }
}
