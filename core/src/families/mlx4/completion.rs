//! The CQEs.

use core::ptr::NonNull;

use super::layout::{ArmCommand, CqDoorbell, CqRecord, Cqe, CqeOpcode, XRC_QPN_BIT};
use crate::families::mellanox::completion::CqFormat;
use crate::layout::{Field, Value};
use crate::memory::load;
use crate::queue::{self, Failure, Role, Side, WorkQueue, likely};
use crate::types::{Completion, Extra};
use crate::{Notify, Opcode, Qpn, Rkey, Source, Ticks};

/// A CQE's last word. Its last byte says who owns the CQE, which side it is for, and its opcode.
const LAST_WORD: usize = Cqe::SIZE - size_of::<u32>();
const OWNER: u8 = Cqe::OWNER.mask() as u8;
const IS_SEND: u8 = Cqe::IS_SEND.mask() as u8;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The cursor's word.
    word: NonNull<u32>,
    /// Its last byte, with the owner bit clear if it is valid, and the next bit clear for a send.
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
        unsafe { crate::memory::copy_out(self.at()) }
    }

    #[inline]
    fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.owner_opcode & Cqe::OPCODE.mask() as u8)
    }

    fn is_send(self) -> bool {
        self.owner_opcode & IS_SEND == 0
    }
}

impl queue::Cqe for Entry {
    #[inline]
    fn is_valid(self) -> bool {
        self.owner_opcode & OWNER == 0
    }

    /// Every send's opcode is below that of an error, so one comparison does.
    #[inline]
    fn is_good_send(self) -> bool {
        self.owner_opcode < CqeOpcode::ERROR.0
    }

    #[inline]
    fn is_good_recv(self) -> bool {
        self.owner_opcode.wrapping_sub(IS_SEND) <= CqeOpcode::SEND_INVALIDATE.0
    }

    fn role(self) -> Role {
        Role::Request(if self.is_send() { Side::Send } else { Side::Recv })
    }

    #[inline]
    fn key(self, _: Side) -> u32 {
        self.get(Cqe::QPN).0
    }

    #[inline]
    fn tag(self, _: Side) -> u32 {
        // SAFETY: it is a CQE of a live ring, and its words are aligned.
        unsafe { self.at().add(Cqe::QPN.offset()).cast().read_volatile() }
    }

    fn xrc(self) -> Option<(u32, Qpn)> {
        let qpn = self.get(Cqe::QPN);
        (qpn.0 & XRC_QPN_BIT != 0 && !self.is_send()).then(|| (self.get(Cqe::XRC_SRQN).0, qpn))
    }

    fn failure(self) -> Option<Failure> {
        (self.opcode() == CqeOpcode::ERROR).then(|| Failure {
            status: self.get(Cqe::SYNDROME).status(),
            vendor_code: self.get(Cqe::VENDOR_SYNDROME).into(),
        })
    }

    #[inline]
    fn ahead(self, oldest: u32, _: &WorkQueue) -> u32 {
        self.get(Cqe::WQE_INDEX).wrapping_sub(oldest as u16).into()
    }

    #[inline]
    fn is_for(self, sequence: u32, _: impl FnOnce() -> u32) -> bool {
        self.get(Cqe::WQE_INDEX) == sequence as u16
    }

    #[inline]
    fn shared_index(self, _: &WorkQueue) -> u32 {
        self.get(Cqe::WQE_INDEX).into()
    }

    #[inline(always)]
    fn arrival(self) -> Option<Completion> {
        let len = self.get(Cqe::BYTE_COUNT);
        if likely(self.owner_opcode == IS_SEND | CqeOpcode::SEND.0) {
            return Some(Completion::arrived(Opcode::Recv, len, Extra::None));
        }
        let word = self.get(Cqe::IMMEDIATE);
        let (opcode, extra) = match self.opcode() {
            CqeOpcode::SEND => (Opcode::Recv, Extra::None),
            CqeOpcode::SEND_IMMEDIATE => (Opcode::Recv, Extra::Immediate(word)),
            CqeOpcode::SEND_INVALIDATE => (Opcode::Recv, Extra::Invalidated(Rkey(word))),
            CqeOpcode::WRITE_IMMEDIATE => (Opcode::RecvWrite, Extra::Immediate(word)),
            _ => return None,
        };
        Some(Completion::arrived(opcode, len, extra))
    }

    fn timestamp(self) -> Option<Ticks> {
        let (high, low) = (self.get(Cqe::TIME_HIGH), self.get(Cqe::TIME_LOW));
        Some(Ticks(u64::from(high) << u16::BITS | u64::from(low)))
    }

    #[inline]
    fn source(self) -> Source {
        Source {
            qpn: self.get(Cqe::SOURCE_QPN),
            lid: self.get(Cqe::SLID),
            service_level: self.get(Cqe::SL),
            path_bits: self.get(Cqe::PATH_BITS),
            has_route_header: self.get(Cqe::HAS_GRH),
        }
    }
}

#[derive(Debug)]
pub struct Format;

impl CqFormat for Format {
    type Entry = Entry;

    const OWNER: u8 = OWNER;
    const FIRST_SEND: u8 = IS_SEND;
    /// The card sets the owner bits of a resized ring itself.
    const UNWRITTEN: Option<u8> = None;
    const FIRST_ARM: u8 = 1;

    #[inline]
    fn entry(word: NonNull<u32>, owner_opcode: u8) -> Entry {
        Entry { word, owner_opcode }
    }

    fn ends_ring(entry: Entry) -> bool {
        !entry.is_send() && entry.opcode() == CqeOpcode::RESIZE
    }

    fn arming(cqn: u32, sequence: u8, notify: Notify, consumer: u32) -> [[u8; 8]; 2] {
        let command = match notify {
            Notify::Any => ArmCommand::ANY,
            Notify::Solicited => ArmCommand::SOLICITED,
        };
        let record = CqRecord::ZERO
            .with(CqRecord::ARM_SEQUENCE, sequence)
            .with(CqRecord::ARM_COMMAND, command)
            .with(CqRecord::ARM_CONSUMER, consumer);
        let doorbell = CqDoorbell::ZERO
            .with(CqDoorbell::SEQUENCE, sequence)
            .with(CqDoorbell::COMMAND, command)
            .with(CqDoorbell::CQN, cqn)
            .with(CqDoorbell::CONSUMER, consumer);
        [record.0, doorbell.0]
    }
}
