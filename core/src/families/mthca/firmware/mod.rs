//! mthca's part of the control path when we own the card. The rest is `hcr::firmware`.

mod addresses;
mod events;
mod plan;
mod qp_context;
mod queues;
mod start;

use super::layout::{
    Cqe, CqeOpcode, MODIFY_CQ_RESIZE, MPT_SOFTWARE, MlxSegment, Mpt, Opcode, QpContext, QpMailbox,
    RESET_WITHOUT_MAILBOX, SPECIAL_QP0, SPECIAL_QP1, TavorEqCommand, Variant,
};
use super::queues::{Context, CqBuffer, CqRecords, QpMemory, SrqMemory};
use crate::backend::{
    AnyMr, AnyQp, CompletionRing, CqSpec, Id, NewAddress, NewRing, Object, Owned, Private, QpRings,
    QpSpec, Records, SendRing, SharedRing, SrqSpec, Transition,
};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::card::{self, Number, Started};
use crate::families::hcr::firmware::events::Wiring;
use crate::families::hcr::firmware::keys::{self, RegionSpec};
use crate::families::hcr::firmware::plan::{MAX_PORTS, Plan};
use crate::families::hcr::firmware::{Family, cq, qp};
use crate::families::hcr::function::Locks;
use crate::families::hcr::pages::PageList;
use crate::mad::{BUFFERS, MadCqe, PERMISSIVE, Packet};
use crate::queue::Completes;
use crate::{Access, Path, Profile, QpAttributes, QpSizes, QpState, Qpn, Result};

type Card = card::Card<Mthca>;
type Mapped = card::Mapped<Mthca>;
type Qp = qp::Qp<Mthca>;
type Ring = cq::Ring<Mthca>;

/// What only mthca keeps for an open card.
pub(crate) struct Mthca {
    context: Context,
    /// Where Tavor's address vectors lie.
    vectors: Records,
    events: events::Registers,
    figures: plan::Figures,
    /// Whether an Arbel has memory of its own, which has been switched on.
    attached_memory: bool,
}

impl Mthca {
    fn variant(&self) -> Variant {
        self.figures.variant
    }

    /// The [`Mpt::KEY`] for a tagged number.
    fn entry_key(&self, tagged: u32) -> u32 {
        /// Sinai is quicker if the second of these bits repeats the first, and is the key's highest
        /// (Linux, `adjust_key`).
        const ECHO: (u32, u32) = (3, 23);
        let echoed = tagged & ((1 << ECHO.1) - 1) | (tagged >> ECHO.0 & 1) << ECHO.1;
        if self.figures.sinai { echoed } else { tagged }
    }

    /// An entry that the card may read through, with no addresses yet.
    fn entry(&self, tagged: u32, pd: u32) -> Mpt {
        Mpt::ZERO
            .with(Mpt::STATUS, MPT_SOFTWARE)
            .with(Mpt::MEMORY_IO, true)
            .with(Mpt::REGION, true)
            .with(Mpt::LOCAL_READ, true)
            .with(Mpt::KEY, self.entry_key(tagged))
            .with(Mpt::PD, pd)
    }
}

impl Family for Mthca {
    const NAME: crate::Family = crate::Family::Mthca;
    const ANY_QP: fn(Owned<Qp>) -> AnyQp = AnyQp::Mthca;
    const ANY_MR: fn(Owned<keys::Region<Self>>) -> AnyMr = AnyMr::Mthca;
    const LOCKS: Locks = Locks { ownership: None, semaphore: None };
    const TOGGLES: bool = false;
    const QUIET_TAKE_BACK: bool = false;
    const EVENT_PARITY: bool = false;
    const ASKS_FOR_FATAL: bool = true;
    const RING_KEYS: bool = true;
    const RESET_QP: u8 = RESET_WITHOUT_MAILBOX;
    /// A send has its headers, its datagram and the place of its CRC.
    const SPECIAL_SIZES: QpSizes = QpSizes {
        send_depth: BUFFERS,
        recv_depth: BUFFERS,
        send_sges: 3,
        recv_sges: 1,
        inline_bytes: 0,
    };

    type Mpt = Mpt;
    type CqRecords = CqRecords;
    type QpMemory = QpMemory;
    type SrqMemory = SrqMemory;

    fn start(started: &mut Started, profile: &Profile) -> Result<(Private<Plan>, Self)> {
        start::start(started, profile)
    }

    fn stop(&self, commands: &mut Commands) -> Result<()> {
        if self.variant() == Variant::Tavor {
            return commands.order(Opcode::SYS_DIS.plain());
        }
        commands.order(Opcode::UNMAP_FA.plain())?;
        if self.attached_memory { commands.order(Opcode::DISABLE_LAM.plain()) } else { Ok(()) }
    }

    fn own_bytes(&self, plan: &Plan, page: usize) -> (usize, usize) {
        queues::own_bytes(self, plan, page)
    }

    fn open(&self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        commands.send(Opcode::INIT_HCA.plain(), &self.figures.init_hca(plan).0)
    }

    fn start_special(&self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        let first = plan.special_qps();
        commands.order(Opcode::CONF_SPECIAL_QP.on(first).variant(SPECIAL_QP0))?;
        commands.order(Opcode::CONF_SPECIAL_QP.on(first + MAX_PORTS as u32).variant(SPECIAL_QP1))
    }

    fn stop_special(&self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        commands.order(Opcode::CONF_SPECIAL_QP.on(0).variant(SPECIAL_QP0))?;
        commands.order(Opcode::CONF_SPECIAL_QP.on(0).variant(SPECIAL_QP1))?;
        self.context.lent_pages(|index| {
            commands.order_with(Opcode::UNMAP_ICM.on(1), self.figures.record_page(plan, index))
        })
    }

    fn enable_port(&self, commands: &mut Commands, plan: &Plan, port: u8) -> Result<()> {
        let request = self.figures.init_port(plan.port(port)?);
        commands.send(Opcode::INIT_PORT.on(port.into()), &request.0)
    }

    fn start_events(ring: &Mapped, wiring: Wiring) -> Result<()> {
        events::start(ring, wiring)
    }

    fn pin_lowered(&self) {
        self.events.clear_cause();
    }

    fn acknowledge(&self, cqn: u32) {
        self.events.tell_tavor(TavorEqCommand::DISARM_CQ, cqn);
    }

    fn consume_events(&self, plan: &Plan, consumer: u32, arm: bool) {
        self.events.consume(plan, consumer);
        if arm {
            self.events.arm(plan.eqn);
        }
    }

    fn key(&self, tagged: u32) -> u32 {
        self.entry_key(tagged).rotate_left(self.variant().key_rotation())
    }

    fn region(number: &Number<Self>, spec: &RegionSpec, list: &PageList) -> Mpt {
        let card = number.card;
        card.family
            .entry(number.tagged, spec.pd)
            .with(Mpt::LOCAL_WRITE, spec.access.contains(Access::LOCAL_WRITE))
            .with(Mpt::REMOTE_READ, spec.access.contains(Access::REMOTE_READ))
            .with(Mpt::REMOTE_WRITE, spec.access.contains(Access::REMOTE_WRITE))
            .with(Mpt::REMOTE_ATOMIC, spec.access.contains(Access::REMOTE_ATOMIC))
            .with(Mpt::LOG_PAGE_SIZE, list.log_page_size())
            .with(Mpt::START, spec.start)
            .with(Mpt::LENGTH, spec.len)
            .with(Mpt::MTT_ADDRESS, card.plan.pages_base() + list.offset())
    }

    fn create_pd(card: &'static Card) -> Result<Owned<dyn Object>> {
        addresses::create_pd(card)
    }

    fn create_address(card: &'static Card, pd: Id, path: &Path) -> Result<NewAddress> {
        addresses::create(card, pd, path)
    }

    fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer> {
        self.context.cq_buffer(capacity)
    }

    unsafe fn start_cq(cqn: u32, ring: &Ring, _: &CqSpec) -> Result<(CqRecords, NewRing)> {
        let card = ring.mapped.card();
        let records =
            card.family.context.cq_records(card.plan.first_index, &queues::lender(card))?;
        // SAFETY: the card owns the context, and the caller vouches for the rest.
        let new = unsafe { card.family.context.cq_ring(cqn, &ring.buffer, &records) };
        queues::start_cq(cqn, ring, &records).map(|()| (records, new))
    }

    unsafe fn move_cq(cqn: u32, ring: &Ring, records: &CqRecords) -> Result<NewRing> {
        let (card, context) = (ring.mapped.card(), queues::ring_context(ring));
        card.send(Opcode::MODIFY_CQ.on(cqn).variant(MODIFY_CQ_RESIZE), &context.0)?;
        // SAFETY: as in `start_cq`.
        Ok(unsafe { card.family.context.resized_cq_ring(cqn, &ring.buffer, records) })
    }

    unsafe fn qp_memory(
        card: &'static Card,
        qpn: Qpn,
        spec: &QpSpec,
    ) -> Result<(Mapped, QpMemory, QpRings)> {
        let memory = queues::qp_memory(card, spec)?;
        let mapped = card.map_ring(&memory.buffer, spec.pd.number, Access::empty())?;
        // SAFETY: the card owns the context, and the caller vouches for the memory.
        let rings = unsafe { card.family.context.qp_rings(qpn, &memory) };
        Ok((mapped, memory, rings))
    }

    fn stage(qp: &Qp, commands: &mut Commands, port: u8, step: &Transition<'_>) -> Result<()> {
        qp_context::stage(qp, commands, port, step)
    }

    fn qp_state(commands: &Commands) -> crate::families::hcr::layout::QpState {
        commands.answer::<QpContext>(QpMailbox::CONTEXT.offset()).get(QpContext::STATE)
    }

    fn read_qp(qp: &Qp, commands: &mut Commands) -> Result<(QpState, QpAttributes)> {
        qp_context::read(qp, commands)
    }

    unsafe fn start_srq(
        card: &'static Card,
        srqn: u32,
        spec: &SrqSpec,
    ) -> Result<(Mapped, SrqMemory, SharedRing, u32)> {
        let context = &card.family.context;
        let memory = context.srq_memory(spec.depth, spec.sges, &queues::lender(card))?;
        let mapped = card.map_ring(&memory.buffer, spec.pd.number, Access::empty())?;
        // SAFETY: the card owns the context, and the caller vouches for the memory.
        let ring = unsafe { context.srq_ring(srqn, &memory) };
        queues::start_srq(srqn, spec.pd.number, &memory, &mapped)?;
        let sges = memory.geometry.receive_sges().min(card.plan.limits.srq_sges);
        Ok((mapped, memory, ring, sges))
    }

    fn srq_limit(&self, commands: &Commands) -> u16 {
        queues::srq_limit(self.variant(), commands)
    }

    fn next_mad_cqe(ring: &mut CompletionRing) -> Option<MadCqe> {
        let entry = match ring {
            CompletionRing::Tavor(ring) => ring.pop(|cqe| cqe.copy())?,
            CompletionRing::Arbel(ring) => ring.pop(|cqe| cqe.copy())?,
            #[allow(unreachable_patterns, reason = "it is reachable with a second family")]
            _ => return None,
        };
        let opcode = entry.get(Cqe::OPCODE);
        let failed = opcode >= CqeOpcode::RECEIVE_ERROR;
        Some(MadCqe {
            qpn: entry.get(Cqe::QPN),
            is_send: if failed { opcode == CqeOpcode::SEND_ERROR } else { entry.get(Cqe::IS_SEND) },
            failed,
            len: entry.get(Cqe::BYTE_COUNT),
            from: (entry.get(Cqe::SLID), entry.get(Cqe::SOURCE_QPN)),
            service_level: entry.get(Cqe::SL),
            path_bits: entry.get(Cqe::PATH_BITS),
            pkey_index: entry.get(Cqe::PKEY_INDEX),
            has_grh: entry.get(Cqe::HAS_GRH),
        })
    }

    unsafe fn post_packet(ring: &mut SendRing, sequence: u32, packet: &Packet<'_>) {
        let (peer, sges) = (packet.peer, [packet.registered_headers, packet.payload]);
        let segment = MlxSegment::ZERO
            .with(MlxSegment::SIGNALED, true)
            .with(MlxSegment::VL15, peer.on_qp0())
            .with(MlxSegment::KEEP_SOURCE_LID, peer.lid == PERMISSIVE)
            .with(MlxSegment::SL, peer.service_level)
            .with(MlxSegment::DLID, peer.lid);
        // SAFETY: the caller's duty is the same.
        unsafe {
            match ring {
                SendRing::Tavor(ring) => ring.post_packet(sequence, segment, sges),
                SendRing::Arbel(ring) => ring.post_packet(sequence, segment, sges),
                #[allow(unreachable_patterns, reason = "it is reachable with a second family")]
                _ => {}
            }
        }
    }
}
