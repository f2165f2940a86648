//! Soft-RoCE's side of a context: the rings are the kernel's, and we map them.

use std::sync::Arc;

use bareverbs::backend::rxe::{self, Doorbells, Queue};
use bareverbs::backend::{CqSpec, Id, NewAddress, NewRing, Owned, QpSpec, SrqSpec, Transition};
use bareverbs::{
    Access, Device, DeviceInfo, Error, Features, Gid, Notify, Path, QpAttributes, QpState,
    Quantity, Result,
};

use super::abi::{self, RingPlace};
use super::groups::Groups;
use crate::abi::attributes::mask;
use crate::abi::verbs::{
    AllocPd, CreateAh, CreateCq, CreateQp, ModifyQp, ModifySrq, NotifyCq, PostSend, QpPath,
    ResizeCq,
};
use crate::sys::{self, Mapping};
use crate::uverbs::{
    self, CqRings, Handle, Kind, Node, Provider, QpParts, Quirks, Session, SrqCommand, SrqParts,
};

/// The kernel's limit, which it does not report.
const MAX_INLINE: u32 = 512;

/// The most reads and atomics that the kernel answers at a time (`RXE_MAX_QP_RD_ATOM`).
const READ_SLOTS: u8 = 128;

pub fn open(node: Node) -> Result<Device> {
    let (session, ()) = node.into_session(&())?;
    uverbs::device(session.clone(), Rxe(session, Groups::default()))
}

impl Doorbells for Session {
    fn send(&self, qp_handle: u32) {
        /// The size of `ib_uverbs_send_wr`, which is checked even though none is sent.
        const REQUEST_BYTES: u32 = 56;
        self.ring(&PostSend { qp_handle, wqe_size: REQUEST_BYTES, ..Default::default() });
    }

    fn arm(&self, cq_handle: u32, notify: Notify) {
        self.ring(&NotifyCq { cq_handle, solicited_only: (notify == Notify::Solicited).into() });
    }
}

/// The doorbells of an object, for its rings.
///
/// # Safety
///
/// They are not used once the handle has been dropped.
unsafe fn doorbells(owner: &Handle) -> &'static dyn Doorbells {
    // SAFETY: the handle keeps the session in place.
    unsafe { &*Arc::as_ptr(&owner.session) }
}

/// Maps one of an object's rings.
///
/// # Safety
///
/// The queue is not used once the mapping has been dropped.
unsafe fn map(owner: &Handle, place: RingPlace) -> Result<(Mapping, Queue)> {
    let mapping = owner.session.map(place.offset, place.size as usize)?;
    // SAFETY: the mapping is new and starts on a page, and the caller keeps it.
    unsafe { Queue::new(mapping.memory()) }.map(|queue| (mapping, queue))
}

/// Gives the kernel the same `reads_in` every time. If that ever grows, Linux 6.1 writes past the end
/// of the old array (`free_rd_atomic_resources`), and no program can ask whether its kernel does so.
/// A `reads_in` of zero takes away the rights to read instead, as it does on mlx4.
fn keep_read_slots(step: &Transition<'_>, command: &mut ModifyQp) {
    if command.attr_mask & (mask::READS_IN | mask::ACCESS) == 0 {
        return;
    }
    command.max_dest_rd_atomic = READ_SLOTS;
    if let Some(mut access) = step.all.access {
        if step.all.reads_in == Some(0) {
            access -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        }
        command.attr_mask |= mask::ACCESS;
        command.qp_access_flags = access.bits();
    }
}

struct Rxe(Arc<Session>, Groups);

// SAFETY: each ring is the one that the kernel named, and is returned with its mapping.
unsafe impl Provider for Rxe {
    fn quirks(&self) -> Quirks {
        Quirks {
            flushes_late: false,
            repeats_last_receive: false,
            flushes_in_software: false,
            // A reset notes where the next send will be before it discards the outstanding ones.
            needs_second_reset: true,
            chooses_pages_by_cpu_address: false,
            has_timestamps: false,
        }
    }

    fn describe(&self, info: &mut DeviceInfo) {
        info.features |=
            Features::UNRELIABLE | Features::DATAGRAM | Features::CQ_RESIZE | Features::SEND_DRAIN;
        // It has the flag, and stores an alternate path, but never moves to it.
        info.features -= Features::PATH_MIGRATION;
        // It checks only the region's bounds, so a window's key would open the whole region.
        info.features -= Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
        // In such a region, Linux 7.3 writes each packet to the start of its page, and reports success.
        info.features -= Features::ON_DEMAND;
        info.limits.queue_depth = info.limits.queue_depth.saturating_sub(rxe::entries_for(0));
    }

    fn key_bits(&self) -> (u32, u32) {
        (24, 0)
    }

    fn create_pd(&self) -> Result<Handle> {
        self.0
            .call(&AllocPd::default())
            .map(|handle| Handle::new(&self.0, Kind::Pd, handle, handle))
    }

    fn create_cq(
        &self,
        command: CreateCq,
        _: &CqSpec,
    ) -> Result<(Handle, Box<dyn CqRings>, NewRing)> {
        let (reply, place) = self.0.call_driver(&command, &())?;
        let handle =
            Handle::new(&self.0, Kind::Cq(command.user_handle), reply.cq_handle, reply.cq_handle);
        let mut memory = CqMemory(Vec::new());
        let ring = memory.add(&handle, place)?;
        Ok((handle, Box::new(memory), ring))
    }

    fn create_qp(&self, mut command: CreateQp, spec: &QpSpec) -> Result<QpParts> {
        let mut sizes = spec.sizes;
        Quantity::InlineBytes.at_most(sizes.inline_bytes, MAX_INLINE)?;
        command.max_send_wr = rxe::entries_for(sizes.send_depth);
        command.max_recv_wr = rxe::entries_for(sizes.recv_depth);
        let (reply, places): (_, abi::QpReply) = self.0.call_driver(&command, &())?;
        let handle =
            Handle::new(&self.0, Kind::Qp(command.user_handle), reply.qp_handle, reply.qpn);
        (sizes.send_sges, sizes.inline_bytes) = (reply.max_send_sge, reply.max_inline_data);
        // SAFETY: the queue pair's object keeps the handle and the mappings, and outlives its rings.
        unsafe {
            let (send_memory, send) = map(&handle, places.sq_mi)?;
            let (recv_memory, recv) =
                spec.srq.is_none().then(|| map(&handle, places.rq_mi)).transpose()?.unzip();
            let rings = rxe::qp_rings(send, recv, sizes, doorbells(&handle), reply.qp_handle)?;
            Ok(QpParts {
                handle,
                memory: Box::new((send_memory, recv_memory)),
                key: reply.qpn,
                rings,
            })
        }
    }

    fn modify_qp(&self, qp: &Handle, step: &Transition<'_>, mut command: ModifyQp) -> Result<()> {
        // The driver takes 7 retries for "never give up" (`rxe_completer`), which InfiniBand says
        // only of RNR retries. So the most that it can count is 6.
        command.retry_cnt = command.retry_cnt.min(6);
        keep_read_slots(step, &mut command);
        self.0.call(&command)?;
        // Linux 6.1 sends what was posted to a drained queue only at the next doorbell.
        if (step.from, step.to) == (QpState::SendDrained, QpState::ReadyToSend) {
            Doorbells::send(&*self.0, qp.id.handle);
        }
        Ok(())
    }

    /// The kernel's figure is always [`READ_SLOTS`].
    fn correct_query(&self, attributes: &mut QpAttributes) {
        attributes.reads_in = None;
    }

    fn join(&self, qp: Id, group: Gid) -> Result<()> {
        // From another network namespace the interface cannot be seen, and its owner must join.
        let interface = sys::interface_index(&self.0.attribute("parent")?);
        interface.map_or(Ok(()), |interface| self.1.join(qp.handle, group, interface))
    }

    fn leave(&self, qp: Id, group: Gid) {
        self.1.leave(qp.handle, group);
    }

    fn create_srq(&self, command: SrqCommand, spec: &SrqSpec) -> Result<SrqParts> {
        let (reply, abi::SrqReply { mi, srq_num, .. }) = command.send(&self.0, &(), 0)?;
        let handle =
            Handle::new(&self.0, Kind::Srq(command.plain.user_handle), reply.srq_handle, srq_num);
        // SAFETY: the queue's object keeps the mapping, and outlives its ring.
        let (memory, queue) = unsafe { map(&handle, mi) }?;
        let ring = rxe::srq_ring(queue, spec.depth, reply.max_sge)?;
        Ok(SrqParts { handle, memory: Box::new(memory), ring, sges: reply.max_sge })
    }

    fn modify_srq(&self, _: &Handle, command: &ModifySrq) -> Result<()> {
        self.0.call_driver(command, &abi::ModifySrq::default()).map(|((), ())| ())
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        let command = CreateAh {
            pd_handle: pd.handle,
            attr: QpPath::encode(path)?.into(),
            ..Default::default()
        };
        let (handle, abi::AddressReply { ah_num, .. }) = self.0.call_driver(&command, &())?;
        let handle = Handle::new(&self.0, Kind::Address, handle, ah_num);
        if ah_num == 0 {
            return Err(Error::Invalid("datagrams on Soft-RoCE need Linux 5.16 or later"));
        }
        let object = Owned::new(self.0.services().private, handle)?;
        Ok(NewAddress { object: Some(object.into()), vector: rxe::address_vector(ah_num) })
    }
}

/// A completion queue's rings, the one in use last.
struct CqMemory(Vec<Mapping>);

impl CqMemory {
    fn add(&mut self, cq: &Handle, place: RingPlace) -> Result<NewRing> {
        // SAFETY: the queue's object keeps the handle and this value, and outlives its ring.
        let ((memory, queue), doorbells) = unsafe { (map(cq, place)?, doorbells(cq)) };
        self.0.push(memory);
        rxe::cq_ring(queue, doorbells, cq.id.handle)
    }
}

impl CqRings for CqMemory {
    fn resize(&mut self, cq: &Handle, cqe: u32) -> Result<NewRing> {
        let (_, place) = cq
            .session
            .call_driver(&ResizeCq { cq_handle: cq.id.handle, cqe, ..Default::default() }, &())?;
        self.add(cq, place)
    }

    fn resized(&mut self, _: &Handle) {
        self.0.drain(..self.0.len() - 1);
    }
}
