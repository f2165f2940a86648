//! Send queues: their doorbells, and parsing their requests.

use alloc::boxed::Box;

use bareverbs::mthca::layout::*;

use super::chain::{Chain, Kind, Link, Tag};
use super::context::{Kept, SEND_ATOMICS, SEND_READS};
use super::memory::{Buffer, RecordPlace};
use super::receive::Geometry;
use super::{Hca, limits};
use crate::Rule;
use crate::families::hcr::datagram::datagram;
use crate::families::hcr::keys::Asker;
use crate::families::hcr::layout::{DatagramSegment, Path as KeptPath};
use crate::families::mellanox::segments::{Malformed, Segments};
use crate::function::{require, violation};
use crate::transport::{Access, Operation, SendWqe, Status};

/// No inline piece is too long for a block of this size.
const NO_BLOCKS: usize = 2 * MAX_WQE;

pub(super) struct SendQueue {
    /// The queue pair's context as it was created, for what the kept one has no place for.
    pub(super) given: Box<QpContext>,
    pub(super) chain: Chain,
    /// On Arbel, which knows where its requests must lie.
    ring: Option<(Geometry, RecordPlace)>,
    /// How many requests have ended.
    pub(super) completed: u64,
}

impl SendQueue {
    pub(super) fn new(hca: &mut Hca, given: &QpContext, buffer: Buffer) -> Result<Self, Rule> {
        use QpContext as C;
        let (qpn, mut ring, mut kind) = (given.get(C::QPN).0, None, Kind::Batches);
        if hca.profile.variant() == Variant::Arbel {
            let logs = (given.get(C::LOG_SQ_SIZE), given.get(C::LOG_SQ_STRIDE));
            let most = (limits::LOG_MAX_QUEUE, MAX_WQE.next_power_of_two());
            let geometry = Geometry::new(hca, buffer, given.get(C::SEND_OFFSET), logs, most)?;
            let place = (given.get(C::UAR), given.get(C::SEND_RECORD));
            ring = Some((geometry, RecordPlace::new(hca, place, RecordKind::SEND, qpn)?));
            kind = Kind::Counted;
        }
        Ok(Self {
            given: Box::new(*given),
            chain: Chain::new(buffer, kind, qpn),
            ring,
            completed: 0,
        })
    }

    /// The 16-bit index of the request that comes after `count` others.
    pub(super) fn index(&self, count: u64) -> u16 {
        self.given.get(QpContext::SQ_COUNTER).wrapping_add(count as u16)
    }

    pub(super) fn announce(&mut self, hca: &mut Hca, doorbell: [u8; 8]) -> Result<(), Rule> {
        use {ArbelSendDoorbell as A, TavorSendDoorbell as T};
        let (tavor, arbel) = (T(doorbell), A(doorbell));
        let mut first = Link {
            block: tavor.get(T::BLOCK),
            opcode: tavor.get(T::OPCODE),
            units: tavor.get(T::SIZE_UNITS),
            fence: tavor.get(T::FENCE),
        };
        let Some((ring, record)) = self.ring else { return self.chain.announce(hca, first, 1) };
        let (chip, count, due) =
            (&mut hca.chip, arbel.get(A::COUNT), self.index(self.chain.issued));
        require!(
            chip,
            count != 0 && arbel.get(A::INDEX) == due,
            BadIndex,
            "{arbel:?} when {due} was next"
        );
        let outstanding = self.chain.issued + u64::from(count) - self.completed;
        require!(
            chip,
            outstanding <= ring.size().into(),
            BadIndex,
            "{arbel:?} overfills a ring of {}",
            ring.size()
        );
        // A busy card drops doorbells, and recovers them from the record, which so must be ahead.
        // One that cannot be read does not undo a doorbell that has come.
        let end = due.wrapping_add(count.into());
        let posted = record.load(chip).map_or(end, |record| record.get(Record::COUNT));
        let lead = posted.wrapping_sub(end);
        require!(
            chip,
            lead <= ring.size(),
            BadIndex,
            "{arbel:?} came while its record held {posted}"
        );
        first.block = ring.offset(due) / WQE_BLOCK as u32;
        self.chain.announce(hca, first, count.into())
    }

    /// Takes the next request into `wqe`, if there is one.
    #[inline]
    pub(super) fn next(
        &mut self,
        hca: &mut Hca,
        context: &Kept,
        wqe: &mut SendWqe,
    ) -> Result<bool, Rule> {
        let (qpn, mut bytes) = (context.get(Kept::QPN), [0; MAX_WQE]);
        let Some((link, ticket, bytes)) = self.chain.fetch(hca, &mut bytes)? else {
            return Ok(false);
        };
        let mut tag = Tag {
            offset: link.offset() | u32::from(link.units),
            opcode: link.opcode,
            ticket: ticket as u32,
        };
        let mut fits = Ok(());
        if let Some((ring, _)) = self.ring {
            tag.offset = ring.offset(self.index(ticket - 1));
            if tag.offset != link.offset() {
                fits = Err("it is not in the ring's next place");
            } else if bytes.len() > ring.stride() {
                fits = Err("it is larger than the stride");
            }
        }
        (wqe.tag, wqe.fence) = (tag.into(), link.fence);
        let allowed = fits.and_then(|()| self.parse(hca, context, link.opcode, bytes, wqe));
        if let Err(why) = allowed {
            violation!(
                hca.chip,
                MalformedWqe,
                "the WQE at {:#x} of QP {qpn}: {why}",
                link.offset()
            );
        }
        if allowed != Ok(true) {
            wqe.fault = Some(Status::LocalOperation);
        }
        Ok(true)
    }

    /// Fills in `wqe`, and tells whether it is allowed. The error is for a request that no driver
    /// should have built.
    #[inline]
    fn parse(
        &self,
        hca: &mut Hca,
        context: &Kept,
        opcode: SendOpcode,
        bytes: &[u8],
        wqe: &mut SendWqe,
    ) -> Result<bool, Malformed> {
        use SendOpcode as O;
        let (mut segments, service) = (Segments::new(bytes), context.get(Kept::SERVICE));
        let header: NextSegment = segments.take()?;
        let given = |flag| self.given.get::<bool>(flag);
        wqe.signaled = header.get(NextSegment::SIGNALED) || given(QpContext::SIGNAL_SENDS);
        let allowed = match (opcode, service) {
            (O::SEND | O::SEND_IMMEDIATE, _) => true,
            (O::WRITE | O::WRITE_IMMEDIATE, ServiceType::RC | ServiceType::UC) => {
                given(QpContext::SEND_WRITES)
            }
            (O::READ, ServiceType::RC) => context.get(SEND_READS),
            (O::COMPARE_SWAP | O::FETCH_ADD, ServiceType::RC) => context.get(SEND_ATOMICS),
            _ => false,
        };
        if !allowed {
            return Ok(false);
        }
        if service == ServiceType::MLX {
            let is_qp0 = hca.is_qp0(context.get(Kept::QPN));
            if MlxSegment(header.0).get(MlxSegment::VL15) != is_qp0 {
                return Err("the management lane is for QP0, and QP0 for it");
            }
            wqe.operation = Operation::Raw { loopback: false };
        } else {
            if !header.get(NextSegment::ALWAYS_SET) {
                return Err("the lowest bit of its flags is clear");
            }
            if service == ServiceType::UD && !address(hca, context, segments.take()?, wqe)? {
                return Ok(false);
            }
            wqe.solicited = header.get(NextSegment::SOLICITED);
            let operation = segments.operation(opcode, header.get(NextSegment::IMMEDIATE))?;
            wqe.operation = operation.unwrap_or_default();
        }
        segments.gather(NO_BLOCKS, wqe).map(|()| true)
    }
}

/// Fills in where a datagram goes, and tells whether its address vector is allowed.
fn address(
    hca: &mut Hca,
    context: &Kept,
    mut segment: ArbelDatagramSegment,
    wqe: &mut SendWqe,
) -> Result<bool, Malformed> {
    use AddressVector as A;
    let (pd, mut vector) = (context.get(Kept::PD), segment.get(ArbelDatagramSegment::ADDRESS));
    if hca.profile.variant() == Variant::Tavor {
        let pointer = TavorDatagramSegment(segment.0);
        let (key, address) =
            (pointer.get(TavorDatagramSegment::LKEY), pointer.get(TavorDatagramSegment::ADDRESS));
        if !address.is_multiple_of(A::SIZE as u64) {
            return Err("its address vector is not aligned");
        }
        let asker = Asker { pd, qpn: context.get(Kept::QPN) };
        if hca.read_memory(asker, key.0, address, Access::LocalRead, &mut vector.0).is_err() {
            return Ok(false);
        }
    } else if !vector.get(A::HAS_GRH) && vector.get(A::DGID_LAST_WORD) != NO_GRH_LAST_WORD {
        return Err("its address vector has no GRH, and its GID does not end in 2");
    }
    if vector.get(A::MAX_MESSAGE) != MESSAGE_2048 {
        return Err("its address vector does not allow 2048 bytes");
    }
    let port = context.get(Kept::PRIMARY_PATH).get(KeptPath::PORT_INDEX);
    let index = vector.get(A::GID_INDEX).wrapping_sub(port * limits::GIDS);
    segment.set(ArbelDatagramSegment::ADDRESS, vector.with(A::GID_INDEX, index));
    wqe.datagram = datagram(&DatagramSegment(segment.0));
    Ok(vector.get(A::PD) == pd && (!hca.profile.check_av_port || vector.get(A::PORT) == port + 1))
}
