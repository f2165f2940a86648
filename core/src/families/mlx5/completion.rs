//! The CQEs. They are of version 0, which names a queue by its number.

use core::ptr::NonNull;

use super::layout::{CqDoorbell, CqRecord, Cqe, CqeOpcode};
use crate::families::mellanox::completion::CqFormat;
use crate::layout::{Field, Value};
use crate::memory::{copy_out, load};
use crate::queue::{self, Failure, Role, Side, WorkQueue, likely};
use crate::types::{Completion, Extra};
use crate::{Notify, Opcode, Qpn, Rkey, Source, Ticks};

/// A CQE's last word. Its last byte says who owns the CQE, and what it reports.
const LAST_WORD: usize = Cqe::SIZE - size_of::<u32>();
const OWNER: u8 = Cqe::OWNER.mask() as u8;
const SOLICITED: u8 = Cqe::SOLICITED.mask() as u8;
/// That byte, for a message that has arrived.
const MESSAGE: u8 = CqeOpcode::SEND.0 << Cqe::OPCODE.shift();
/// What a new ring is filled with. The card never writes that opcode.
pub(super) const UNWRITTEN: u8 = CqeOpcode::INVALID.0 << Cqe::OPCODE.shift() | OWNER;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The cursor's word.
    word: NonNull<u32>,
    /// Its last byte, with the owner bit clear if that is this pass's.
    owner_opcode: u8,
}

impl Entry {
    #[inline]
    fn at(self) -> NonNull<u8> {
        // SAFETY: the word lies that far into its CQE.
        unsafe { self.word.cast().sub(LAST_WORD) }
    }

    #[inline(always)]
    fn get<T: Value>(self, field: Field<Cqe, T>) -> T {
        // SAFETY: it is a CQE of a live ring, and its fields are aligned.
        unsafe { load(self.at(), field) }
    }

    /// All of its fields.
    pub(super) fn copy(self) -> Cqe {
        // SAFETY: it is a CQE of a live ring.
        unsafe { copy_out(self.at()) }
    }

    #[inline]
    fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.owner_opcode >> Cqe::OPCODE.shift())
    }

    /// [`Cqe::WQE_INDEX`] with its bytes swapped, which is how a send is marked.
    #[inline]
    fn raw_index(self) -> u16 {
        // SAFETY: it is a CQE of a live ring, whose last word starts with that field.
        u16::from_le(unsafe { self.word.cast().read_volatile() })
    }
}

impl queue::Cqe for Entry {
    const XRC_LOOKS_PLAIN: bool = true;

    #[inline]
    fn is_valid(self) -> bool {
        self.owner_opcode & OWNER == 0 && self.opcode() != CqeOpcode::INVALID
    }

    #[inline]
    fn is_good_send(self) -> bool {
        self.owner_opcode == 0
    }

    /// With the opcode turned to the low bits, any other bit that is set makes the number too large.
    #[inline]
    fn is_good_recv(self) -> bool {
        let opcode =
            || CqeOpcode((self.owner_opcode & !SOLICITED).rotate_right(Cqe::OPCODE.shift()));
        likely(self.owner_opcode == MESSAGE)
            || (CqeOpcode::WRITE_IMMEDIATE..=CqeOpcode::SEND_INVALIDATE).contains(&opcode())
    }

    fn role(self) -> Role {
        match self.opcode() {
            // We never ask for data in a CQE, so it would be missing from its buffer.
            _ if self.owner_opcode & Cqe::FORMAT.mask() as u8 != 0 => {
                Role::Nonsense(self.owner_opcode.into())
            }
            CqeOpcode::SENT | CqeOpcode::SEND_ERROR => Role::Request(Side::Send),
            CqeOpcode::RECEIVE_ERROR => Role::Request(Side::Recv),
            _ if self.is_good_recv() => Role::Request(Side::Recv),
            _ => Role::Nonsense(self.owner_opcode.into()),
        }
    }

    #[inline]
    fn key(self, _: Side) -> u32 {
        self.get(Cqe::QPN).0
    }

    #[inline]
    fn tag(self, _: Side) -> u32 {
        // SAFETY: it is a CQE of a live ring, and its words are aligned.
        let word: u32 = unsafe { self.at().add(Cqe::QPN.offset()).cast().read_volatile() };
        word & (Cqe::QPN.mask() as u32).to_be()
    }

    /// As in rdma-core's `get_cur_rsc`, zero is no SRQ.
    #[inline]
    fn xrc(self) -> Option<(u32, Qpn)> {
        let is_send = matches!(self.opcode(), CqeOpcode::SENT | CqeOpcode::SEND_ERROR);
        let srqn = Some(self.get(Cqe::SRQN)).filter(|&srqn| srqn != 0 && !is_send)?;
        Some((srqn, self.get(Cqe::QPN)))
    }

    fn failure(self) -> Option<Failure> {
        matches!(self.opcode(), CqeOpcode::SEND_ERROR | CqeOpcode::RECEIVE_ERROR).then(|| Failure {
            status: self.get(Cqe::SYNDROME).status(),
            vendor_code: self.get(Cqe::VENDOR_SYNDROME).into(),
        })
    }

    /// The CQE names its request's first block. Most requests have just one.
    #[inline]
    fn ahead(self, oldest: u32, queue: &WorkQueue) -> u32 {
        let (index, first) = (self.raw_index(), queue.mark(oldest).unwrap_or(0));
        let blocks = index.swap_bytes().wrapping_sub((first as u16).swap_bytes());
        match queue.mark(oldest.wrapping_add(blocks.into())) {
            Some(mark) if likely(mark as u16 == index) => blocks.into(),
            _ => search(queue, oldest, (first as u16).swap_bytes(), blocks),
        }
    }

    #[inline]
    fn is_for(self, _: u32, mark: impl FnOnce() -> u32) -> bool {
        self.raw_index() == mark() as u16
    }

    #[inline]
    fn shared_index(self, _: &WorkQueue) -> u32 {
        self.get(Cqe::WQE_INDEX).into()
    }

    #[inline(always)]
    fn arrival(self) -> Option<Completion> {
        let len = self.get(Cqe::BYTE_COUNT);
        if likely(self.owner_opcode == MESSAGE) {
            return Some(Completion::arrived(Opcode::Recv, len, Extra::None));
        }
        let word = self.get(Cqe::IMMEDIATE);
        let (opcode, extra) = match self.opcode() {
            CqeOpcode::WRITE_IMMEDIATE => (Opcode::RecvWrite, Extra::Immediate(word)),
            CqeOpcode::SEND_IMMEDIATE => (Opcode::Recv, Extra::Immediate(word)),
            CqeOpcode::SEND_INVALIDATE => (Opcode::Recv, Extra::Invalidated(Rkey(word))),
            _ => (Opcode::Recv, Extra::None),
        };
        Some(Completion::arrived(opcode, len, extra))
    }

    #[inline]
    fn source(self) -> Source {
        Source {
            qpn: self.get(Cqe::SOURCE_QPN),
            lid: self.get(Cqe::SLID),
            service_level: self.get(Cqe::SL),
            path_bits: self.get(Cqe::PATH_BITS),
            has_route_header: self.get(Cqe::GRH) != 0,
        }
    }

    fn timestamp(self) -> Option<Ticks> {
        Some(Ticks(self.get(Cqe::TIME)))
    }
}

/// How far after request `oldest`, whose block is `first`, lies the one that starts that many
/// `blocks` later. If none does, the answer names a request that cannot have been posted.
#[inline(never)]
fn search(queue: &WorkQueue, oldest: u32, first: u16, blocks: u16) -> u32 {
    let (mut low, mut high) = (0, queue.mask.min(blocks.into()) + 1);
    while low < high {
        let middle = low.midpoint(high);
        let mark = queue.mark(oldest.wrapping_add(middle));
        match mark.map(|mark| (mark as u16).swap_bytes().wrapping_sub(first)) {
            Some(found) if found == blocks => return middle,
            Some(found) if found < blocks => low = middle + 1,
            _ => high = middle,
        }
    }
    queue.mask + 1
}

#[derive(Debug)]
pub struct Format;

impl CqFormat for Format {
    type Entry = Entry;

    const OWNER: u8 = OWNER;
    const FIRST_SEND: u8 = 0;
    const UNWRITTEN: Option<u8> = Some(UNWRITTEN);
    const FIRST_ARM: u8 = 0;

    #[inline]
    fn entry(word: NonNull<u32>, owner_opcode: u8) -> Entry {
        Entry { word, owner_opcode }
    }

    fn ends_ring(entry: Entry) -> bool {
        entry.opcode() == CqeOpcode::RESIZE
    }

    fn arming(cqn: u32, sequence: u8, notify: Notify, consumer: u32) -> [[u8; 8]; 2] {
        let doorbell = CqDoorbell::ZERO
            .with(CqDoorbell::SEQUENCE, sequence)
            .with(CqDoorbell::SOLICITED, notify == Notify::Solicited)
            .with(CqDoorbell::CONSUMER, consumer)
            .with(CqDoorbell::CQN, cqn);
        let CqDoorbell([a, b, c, d, ..]) = doorbell;
        [CqRecord::ZERO.with(CqRecord::ARMING, u32::from_be_bytes([a, b, c, d])).0, doorbell.0]
    }
}
