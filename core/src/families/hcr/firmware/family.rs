//! What differs between the two families' firmware: the layout of each context, and the few
//! commands and registers that only one has.

use super::card::{Card, Mapped, Number, Started};
use super::cq::Ring;
use super::events::Wiring;
use super::keys::{Region, RegionSpec};
use super::plan::Plan;
use super::qp::Qp;
use crate::backend::{
    AnyMr, AnyQp, CompletionRing, CqSpec, Id, NewAddress, NewRing, NewWindow, Object, Owned,
    Private, QpObject, QpRings, QpSpec, SendRing, SharedRing, SrqSpec, Transition,
};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::function::Locks;
use crate::families::hcr::pages::PageList;
use crate::families::mellanox::cq_buffer::CqBuffer;
use crate::layout::Layout;
use crate::mad::{MadCqe, Packet};
use crate::{
    CardClock, Error, Features, Path, PortInfo, Profile, QpAttributes, QpSizes, QpState, Qpn,
    Result, Ticks, WindowKind,
};

/// A family, and what it keeps for an open card. Calls that are given [`Commands`] run under the
/// card's lock.
pub trait Family: Sized + Send + Sync + 'static {
    const NAME: crate::Family;
    /// Its variants of [`AnyQp`] and [`AnyMr`].
    const ANY_QP: fn(Owned<Qp<Self>>) -> AnyQp;
    const ANY_MR: fn(Owned<Region<Self>>) -> AnyMr;
    const LOCKS: Locks;
    /// Whether the command register has a toggle bit.
    const TOGGLES: bool;
    /// Whether a queue can be taken back without its context being written out.
    const QUIET_TAKE_BACK: bool;
    /// Whether an event's owner bit is the parity of its pass, and not a flag that we set again.
    const EVENT_PARITY: bool;
    /// Whether the card's own failure is an event that has to be asked for.
    const ASKS_FOR_FATAL: bool;
    /// Whether a ring is reached through a memory key, and not straight through its page list.
    const RING_KEYS: bool;
    /// Whether a port may be on Ethernet. If not, no code for that is linked.
    const HAS_ETHERNET: bool = false;
    /// The operation modifier of `TO_RST_QP` that takes no mailbox.
    const RESET_QP: u8;
    /// The sizes of QP0 and QP1.
    const SPECIAL_SIZES: QpSizes;

    /// A memory protection table's entry.
    type Mpt: Layout;
    /// What a completion queue keeps through a resize.
    type CqRecords: Send + Sync;
    type QpMemory: Send + Sync;
    type SrqMemory: Send + Sync;

    /// Starts the firmware of a card that has just been reset, and sizes everything.
    fn start(started: &mut Started, profile: &Profile) -> Result<(Private<Plan>, Self)>;

    /// Stops firmware that holds no tables.
    fn stop(&self, commands: &mut Commands) -> Result<()>;

    /// The DMA memory of the driver's own completion queue, queue pairs and records, and the
    /// private memory that the family adds for them.
    fn own_bytes(&self, plan: &Plan, page: usize) -> (usize, usize);

    /// Places the tables.
    fn open(&self, commands: &mut Commands, plan: &Plan) -> Result<()>;

    /// Names the special queue pairs, and gets each port ready to be enabled.
    fn start_special(&self, commands: &mut Commands, plan: &Plan) -> Result<()>;

    /// Undoes that, and takes back what the queues shared. None is left.
    fn stop_special(&self, commands: &mut Commands, plan: &Plan) -> Result<()>;

    fn enable_port(&self, commands: &mut Commands, plan: &Plan, port: u8) -> Result<()>;

    /// Adds the link of an Ethernet port to what is known of it.
    fn read_link(_: &mut Commands, _port: u8, info: PortInfo) -> Result<PortInfo> {
        Ok(info)
    }

    /// Hands the event queue to the card.
    fn start_events(ring: &Mapped<Self>, wiring: Wiring) -> Result<()>;

    /// Clears what else shows an interrupt, once the pin has been lowered.
    fn pin_lowered(&self) {}

    /// Lets a completion queue whose event has been read give another.
    fn acknowledge(&self, _cqn: u32) {}

    /// Frees the events before `consumer`, and may `arm` the queue for an interrupt.
    fn consume_events(&self, plan: &Plan, consumer: u32, arm: bool);

    /// The key that requests use for the entry with that tagged number.
    fn key(&self, tagged: u32) -> u32;

    /// The entry of the region with that number.
    fn region(number: &Number<Self>, spec: &RegionSpec, list: &PageList) -> Self::Mpt;

    fn create_pd(card: &'static Card<Self>) -> Result<Owned<dyn Object>>;

    fn create_address(card: &'static Card<Self>, pd: Id, path: &Path) -> Result<NewAddress>;

    /// A ring for at least `capacity` completions.
    fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer>;

    /// Hands a new completion queue to the card.
    ///
    /// # Safety
    ///
    /// The buffer and the records outlive the ring and the card's use of them.
    unsafe fn start_cq(
        cqn: u32,
        ring: &Ring<Self>,
        spec: &CqSpec,
    ) -> Result<(Self::CqRecords, NewRing)>;

    /// Moves a completion queue to another ring.
    ///
    /// # Safety
    ///
    /// As for [`start_cq`](Self::start_cq).
    unsafe fn move_cq(cqn: u32, ring: &Ring<Self>, records: &Self::CqRecords) -> Result<NewRing>;

    /// Allocates a queue pair's rings.
    ///
    /// # Safety
    ///
    /// The memory outlives the rings.
    unsafe fn qp_memory(
        card: &'static Card<Self>,
        qpn: Qpn,
        spec: &QpSpec,
    ) -> Result<(Mapped<Self>, Self::QpMemory, QpRings)>;

    /// Stages the mailbox of a step to any state but reset.
    fn stage(qp: &Qp<Self>, commands: &mut Commands, port: u8, step: &Transition<'_>)
    -> Result<()>;

    /// Reads the state in the answer to `QUERY_QP`.
    fn qp_state(commands: &Commands) -> crate::families::hcr::layout::QpState;

    /// Reads the answer to `QUERY_QP`.
    fn read_qp(qp: &Qp<Self>, commands: &mut Commands) -> Result<(QpState, QpAttributes)>;

    /// Hands a new shared receive queue to the card, and also tells how many scatter entries fit.
    ///
    /// # Safety
    ///
    /// The memory outlives the ring and the card's use of it.
    unsafe fn start_srq(
        card: &'static Card<Self>,
        srqn: u32,
        spec: &SrqSpec,
    ) -> Result<(Mapped<Self>, Self::SrqMemory, SharedRing, u32)>;

    /// Reads the limit in the answer to `QUERY_SRQ`.
    fn srq_limit(&self, commands: &Commands) -> u16;

    /// Takes the oldest completion of the special queue pairs.
    fn next_mad_cqe(ring: &mut CompletionRing) -> Option<MadCqe>;

    /// Sends request `sequence` of a special queue pair.
    ///
    /// # Safety
    ///
    /// The ring has [`SPECIAL_SIZES`](Self::SPECIAL_SIZES) and room. The packet's memory is the
    /// card's until the request completes.
    unsafe fn post_packet(ring: &mut SendRing, sequence: u32, packet: &Packet<'_>);

    /// The clock of an open card that can stamp CQEs.
    fn clock(_card: &Card<Self>) -> Result<Option<CardClock>> {
        Ok(None)
    }

    fn read_clock(_card: &Card<Self>) -> Result<Ticks> {
        Err(Error::Unsupported(Features::TIMESTAMPS))
    }

    fn create_window(_card: &'static Card<Self>, _pd: Id, kind: WindowKind) -> Result<NewWindow> {
        Err(Error::Unsupported(kind.feature()))
    }

    fn open_xrc_domain(_: &'static Card<Self>, _shared: Option<i32>) -> Result<Owned<dyn Object>> {
        Err(Error::Unsupported(Features::XRC))
    }

    fn open_xrc_receiver(
        _card: &'static Card<Self>,
        _domain: Id,
        _existing: Option<Qpn>,
    ) -> Result<Owned<dyn QpObject>> {
        Err(Error::Unsupported(Features::XRC))
    }
}
