//! mlx4's part of the control path when we own the card. The rest is `hcr::firmware`.

mod ethernet;
mod plan;
mod ports;
mod qp_context;
mod start;
mod windows;
mod xrc;

use super::layout::{
    CqContext, CqRecord, Cqe, CqeOpcode, EQ_DOORBELL, EQ_DOORBELL_STRIDE, EQS_PER_UAR, EqContext,
    EqDoorbell, EqState, FIRST_QUEUE_UAR, InitHca, KEY_ROTATION, MODIFY_CQ_RESIZE, MlxSegment, Mpt,
    MptStatus, OWNERSHIP_REGISTER, Opcode, QpContext, QpMailbox, RESET_WITHOUT_MAILBOX,
    SEGMENT_SIZE, SEMAPHORE_REGISTER, SIGNALED, SrqContext,
};
use super::queues::{
    CLOCK_BITS, Context, CqBuffer, QpGeometry, QpMemory, SrqMemory, address_vector,
};
use crate::backend::read_clock;
use crate::backend::{
    AnyMr, AnyQp, CompletionRing, CqSpec, Id, NewAddress, NewRing, NewWindow, Object, Owned,
    Private, QpObject, QpRings, QpSpec, Record, SendRing, Service, SharedRing, SrqSpec, Transition,
};
use crate::driver::receivers::Receivers;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::card::{self, Number, Started};
use crate::families::hcr::firmware::events::{Register, Wiring};
use crate::families::hcr::firmware::keys::{self, RegionSpec};
use crate::families::hcr::firmware::management;
use crate::families::hcr::firmware::plan::{Kind, Plan};
use crate::families::hcr::firmware::{Family, cq, qp};
use crate::families::hcr::function::Locks;
use crate::families::hcr::pages::PageList;
use crate::hal::{Mmio, Region};
use crate::mad::{BUFFERS, HEADER_BYTES, MadCqe, PERMISSIVE, Packet};
use crate::memory::store;
use crate::queue::Completes;
use crate::{
    Access, CardClock, Error, Features, LinkLayer, Path, PortInfo, Profile, QpAttributes, QpSizes,
    QpState, Qpn, Result, Srqn, Ticks, WindowKind,
};

type Card = card::Card<Mlx4>;
type Mapped = card::Mapped<Mlx4>;
type Qp = qp::Qp<Mlx4>;
type Ring = cq::Ring<Mlx4>;

/// What only mlx4 keeps for an open card.
pub(crate) struct Mlx4 {
    receivers: Receivers<Qp>,
    /// Where the clock is read, on a card that stamps CQEs.
    clock: Option<(&'static dyn Mmio, usize)>,
    context: Context,
    uars: &'static dyn Mmio,
    /// Log2 of the number of doorbell pages.
    log_uars: u8,
    cqe_bytes: u32,
    static_rates: u16,
}

/// The part of a CQ's context that describes its ring, which is all that a resize takes.
fn ring_context(Ring { buffer, mapped }: &Ring) -> CqContext {
    CqContext::ZERO
        .with(CqContext::LOG_SIZE, buffer.entries.trailing_zeros() as u8)
        .with(CqContext::LOG_PAGE_SIZE, mapped.pages.list.log_page_size())
        .with(CqContext::MTT_OFFSET, mapped.pages.list.offset())
}

#[allow(irrefutable_let_patterns, reason = "they are refutable with a second family")]
impl Family for Mlx4 {
    const NAME: crate::Family = crate::Family::Mlx4;
    const ANY_QP: fn(Owned<Qp>) -> AnyQp = AnyQp::Mlx4;
    const ANY_MR: fn(Owned<keys::Region<Self>>) -> AnyMr = AnyMr::Mlx4;
    const LOCKS: Locks =
        Locks { ownership: Some(OWNERSHIP_REGISTER), semaphore: Some(SEMAPHORE_REGISTER) };
    const TOGGLES: bool = true;
    const QUIET_TAKE_BACK: bool = true;
    const EVENT_PARITY: bool = true;
    const ASKS_FOR_FATAL: bool = false;
    const RING_KEYS: bool = false;
    const HAS_ETHERNET: bool = true;
    const RESET_QP: u8 = RESET_WITHOUT_MAILBOX;
    /// Room for the headers makes a send entry large enough for the two segments after them too.
    const SPECIAL_SIZES: QpSizes = QpSizes {
        send_depth: BUFFERS,
        recv_depth: BUFFERS,
        send_sges: 1,
        recv_sges: 1,
        inline_bytes: HEADER_BYTES as u32,
    };

    type Mpt = Mpt;
    type CqRecords = Record;
    type QpMemory = QpMemory;
    type SrqMemory = SrqMemory;

    fn start(started: &mut Started, profile: &Profile) -> Result<(Private<Plan>, Self)> {
        start::start(started, profile)
    }

    fn stop(&self, commands: &mut Commands) -> Result<()> {
        commands.order(Opcode::UNMAP_FA.plain())
    }

    fn own_bytes(&self, plan: &Plan, page: usize) -> (usize, usize) {
        /// The context's list of doorbell records and its BlueFlame leases.
        const CONTEXT: usize = 3 * Region::footprint(12 * size_of::<usize>());
        let pages = |bytes: usize| bytes.next_multiple_of(page);
        let rings = QpGeometry::new(Service::Reliable, Self::SPECIAL_SIZES);
        let rings = rings.map_or(0, |geometry| geometry.bytes());
        let cq = management::completions(plan).next_power_of_two() * self.cqe_bytes;
        // The doorbell records lie between two rings, and so take a page.
        (management::count(plan) * pages(rings) + pages(cq as usize) + page, CONTEXT)
    }

    fn open(&self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        commands.send(Opcode::INIT_HCA.plain(), &self.init_hca(plan).0)
    }

    fn start_special(&self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        commands.order(Opcode::CONF_SPECIAL_QP.on(plan.special_qps()))?;
        (1..)
            .zip(&plan.ports)
            .filter(|(_, port)| !port.is_ethernet)
            .try_for_each(|(number, port)| ports::set_infiniband(commands, number, port))
    }

    fn stop_special(&self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        ethernet::stop(commands, plan)?;
        commands.order(Opcode::CONF_SPECIAL_QP.on(0))
    }

    fn enable_port(&self, commands: &mut Commands, plan: &Plan, port: u8) -> Result<()> {
        match plan.ethernet.as_deref().and_then(|ports| Some((ports, ports.port(port)?))) {
            Some((ports, roce)) => {
                ethernet::enable(commands, (ports, roce), port, Qpn(plan.frames_qp(port)))
            }
            None => commands.order(Opcode::INIT_PORT.on(port.into())),
        }
    }

    fn read_link(commands: &mut Commands, port: u8, info: PortInfo) -> Result<PortInfo> {
        ethernet::read_link(commands, port, info)
    }

    fn start_events(ring: &Mapped, _: Wiring) -> Result<()> {
        let (plan, list) = (&*ring.card().plan, &ring.pages.list);
        let context = EqContext::ZERO
            .with(EqContext::STATE, EqState::ARMED)
            .with(EqContext::LOG_SIZE, plan.eq_entries.trailing_zeros() as u8)
            .with(EqContext::CONSUMER, plan.first_index)
            .with(EqContext::PRODUCER, plan.first_index)
            .with(EqContext::LOG_PAGE_SIZE, list.log_page_size())
            .with(EqContext::MTT_OFFSET, list.offset());
        ring.card().send(Opcode::SW2HW_EQ.on(plan.eqn), &context.0)
    }

    fn consume_events(&self, plan: &Plan, consumer: u32, arm: bool) {
        let (page, place) = ((plan.eqn / EQS_PER_UAR) as usize, (plan.eqn % EQS_PER_UAR) as usize);
        let offset = page * start::UAR_BYTES + EQ_DOORBELL + place * EQ_DOORBELL_STRIDE;
        let doorbell = EqDoorbell::ZERO.with(EqDoorbell::CONSUMER, consumer);
        Register(self.uars, offset).write(doorbell.with(EqDoorbell::ARM, arm).0);
    }

    fn key(&self, tagged: u32) -> u32 {
        tagged.rotate_left(KEY_ROTATION)
    }

    /// Linux's `mlx4_mr_enable` also sets [`Mpt::INVALIDATE`], which only its fast registrations
    /// need. With that, any peer that knows a region's key can end it for all the others.
    fn region(number: &Number<Self>, spec: &RegionSpec, list: &PageList) -> Mpt {
        Mpt::ZERO
            .with(Mpt::STATUS, MptStatus::SOFTWARE)
            .with(Mpt::MEMORY_IO, true)
            .with(Mpt::REGION, true)
            .with(Mpt::LOCAL_READ, true)
            .with(Mpt::LOCAL_WRITE, spec.access.contains(Access::LOCAL_WRITE))
            .with(Mpt::REMOTE_READ, spec.access.contains(Access::REMOTE_READ))
            .with(Mpt::REMOTE_WRITE, spec.access.contains(Access::REMOTE_WRITE))
            .with(Mpt::REMOTE_ATOMIC, spec.access.contains(Access::REMOTE_ATOMIC))
            .with(Mpt::BIND, spec.access.contains(Access::BIND))
            .with(Mpt::KEY, number.tagged)
            .with(Mpt::PD, spec.pd)
            .with(Mpt::START, spec.start)
            .with(Mpt::LENGTH, spec.len)
            .with(Mpt::MTT_OFFSET, list.offset())
            .with(Mpt::PAGE_SHIFT, list.shift)
    }

    fn create_pd(card: &'static Card) -> Result<Owned<dyn Object>> {
        Ok(card.own(card.number(Kind::Pd)?)?.into())
    }

    fn create_address(card: &'static Card, pd: Id, path: &Path) -> Result<NewAddress> {
        let path = Path { rate: card.family.rate(path.rate), ..*path };
        let link_layer =
            card.roce(path.port).map_or(LinkLayer::InfiniBand, |_| LinkLayer::Ethernet);
        let vector = address_vector(pd.number, &path, link_layer)?;
        Ok(NewAddress { object: None, vector })
    }

    fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer> {
        self.context.cq_buffer(capacity)
    }

    unsafe fn start_cq(cqn: u32, ring: &Ring, spec: &CqSpec) -> Result<(Record, NewRing)> {
        let card = ring.mapped.card();
        let (record, first) = (card.family.context.record()?, card.plan.first_index);
        let value = CqRecord::ZERO.with(CqRecord::CONSUMER, first);
        // SAFETY: the record is this queue's, and the card does not know of it yet.
        unsafe { store(record.cpu(), value, CqRecord::CONSUMER) };
        let context = ring_context(ring)
            .with(CqContext::CONSUMER, first)
            .with(CqContext::PRODUCER, first)
            .with(CqContext::TIMESTAMPS, spec.timestamps)
            .with(CqContext::UAR, FIRST_QUEUE_UAR)
            .with(CqContext::EQN, card.plan.eqn as u8)
            .with(CqContext::RECORD, record.bus().0);
        card.send(Opcode::SW2HW_CQ.on(cqn), &context.0)?;
        // SAFETY: the card owns the context, and the caller vouches for the rest.
        let new = unsafe { card.family.context.cq_ring(cqn, &ring.buffer, &record, first) };
        Ok((record, new))
    }

    unsafe fn move_cq(cqn: u32, ring: &Ring, record: &Record) -> Result<NewRing> {
        let card = ring.mapped.card();
        card.send(Opcode::MODIFY_CQ.on(cqn).variant(MODIFY_CQ_RESIZE), &ring_context(ring).0)?;
        // SAFETY: as in `start_cq`.
        Ok(unsafe { card.family.context.cq_ring(cqn, &ring.buffer, record, 0) })
    }

    unsafe fn qp_memory(
        card: &'static Card,
        qpn: Qpn,
        spec: &QpSpec,
    ) -> Result<(Mapped, QpMemory, QpRings)> {
        let mut least = *spec;
        // The card looks for a receive whenever a message comes, so there has to be a queue.
        if spec.srq.is_none() && !matches!(spec.service, Service::XrcSend | Service::XrcReceive) {
            least.sizes.recv_depth = spec.sizes.recv_depth.max(1);
        }
        let memory = card.family.context.qp_memory(&least)?;
        let mapped = card.map_ring(&memory.buffer, spec.pd.number, Access::empty())?;
        // SAFETY: the card owns the context, and the caller vouches for the memory.
        let mut rings = unsafe { card.family.context.qp_rings(qpn, &memory) };
        rings.sizes.recv_depth = spec.sizes.recv_depth;
        Ok((mapped, memory, rings))
    }

    fn stage(qp: &Qp, commands: &mut Commands, port: u8, step: &Transition<'_>) -> Result<()> {
        qp_context::stage(qp, commands, port, step);
        Ok(())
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
        let memory = card.family.context.srq_memory(spec.depth, spec.sges)?;
        let mapped = card.map_ring(&memory.buffer, spec.pd.number, Access::empty())?;
        // SAFETY: the caller vouches for the memory.
        let (ring, sges) = (unsafe { card.family.context.srq_ring(&memory) }, memory.sges());
        let plain = (card.plan.own(Kind::XrcDomain), 0);
        let (domain, cq) = spec.xrc.map_or(plain, |(domain, cq)| (domain.number, cq.number));
        let context = SrqContext::ZERO
            .with(SrqContext::LOG_SIZE, memory.geometry.log_entries)
            .with(SrqContext::SRQN, Srqn(srqn))
            .with(SrqContext::LOG_STRIDE, memory.geometry.log_stride - SEGMENT_SIZE.ilog2() as u8)
            .with(SrqContext::XRCD, domain as u16)
            .with(SrqContext::CQN, cq)
            .with(SrqContext::LOG_PAGE_SIZE, mapped.pages.list.log_page_size())
            .with(SrqContext::MTT_OFFSET, mapped.pages.list.offset())
            .with(SrqContext::PD, spec.pd.number)
            .with(SrqContext::RECORD, memory.record.bus().0);
        card.send(Opcode::SW2HW_SRQ.on(srqn), &context.0)?;
        Ok((mapped, memory, ring, sges))
    }

    fn srq_limit(&self, commands: &Commands) -> u16 {
        commands.answer::<SrqContext>(0).get(SrqContext::LIMIT)
    }

    fn next_mad_cqe(ring: &mut CompletionRing) -> Option<MadCqe> {
        let CompletionRing::Mlx4(ring) = ring else { return None };
        let entry = ring.pop(|cqe| cqe.copy())?;
        Some(MadCqe {
            qpn: entry.get(Cqe::QPN),
            is_send: entry.get(Cqe::IS_SEND),
            failed: entry.get(Cqe::OPCODE) == CqeOpcode::ERROR,
            len: entry.get(Cqe::BYTE_COUNT),
            from: (entry.get(Cqe::SLID), entry.get(Cqe::SOURCE_QPN)),
            service_level: entry.get(Cqe::SL),
            path_bits: entry.get(Cqe::PATH_BITS),
            pkey_index: entry.get(Cqe::PKEY_INDEX).into(),
            has_grh: entry.get(Cqe::HAS_GRH),
        })
    }

    unsafe fn post_packet(ring: &mut SendRing, sequence: u32, packet: &Packet<'_>) {
        let (SendRing::Mlx4(ring), peer) = (ring, packet.peer) else { return };
        let segment = MlxSegment::ZERO
            .with(MlxSegment::COMPLETION, SIGNALED)
            .with(MlxSegment::VL15, peer.on_qp0())
            .with(MlxSegment::KEEP_SOURCE_LID, peer.lid == PERMISSIVE)
            .with(MlxSegment::SL, peer.service_level)
            .with(MlxSegment::DLID, peer.lid);
        // SAFETY: the caller's duty is the same.
        unsafe { ring.post_packet(sequence, segment, packet.headers, packet.payload) }
    }

    fn clock(card: &Card) -> Result<Option<CardClock>> {
        if card.family.clock.is_none() {
            return Ok(None);
        }
        let hca: InitHca = card.state().commands.query(Opcode::QUERY_HCA.plain())?;
        Ok(CardClock::new(1000 * u32::from(hca.get(InitHca::CLOCK_MHZ)), CLOCK_BITS))
    }

    fn read_clock(card: &Card) -> Result<Ticks> {
        let (window, offset) = card.family.clock.ok_or(Error::Unsupported(Features::TIMESTAMPS))?;
        card.function.running().and_then(|()| read_clock(window, offset))
    }

    fn create_window(card: &'static Card, pd: Id, kind: WindowKind) -> Result<NewWindow> {
        windows::create(card, pd, kind)
    }

    fn open_xrc_domain(card: &'static Card, shared: Option<i32>) -> Result<Owned<dyn Object>> {
        xrc::open_domain(card, shared)
    }

    fn open_xrc_receiver(
        card: &'static Card,
        domain: Id,
        existing: Option<Qpn>,
    ) -> Result<Owned<dyn QpObject>> {
        xrc::open_receiver(card, domain, existing)
    }
}
