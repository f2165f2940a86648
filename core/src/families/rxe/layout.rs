//! The entries of `rdma/rdma_user_rxe.h`, in the CPU's own byte order.

use core::sync::atomic::AtomicU32;

use crate::Status;
use crate::types::Sge;

/// Set in the tag of a receive. A completion that failed has nothing else to tell its side by.
pub const RECEIVE_TAG: u64 = 1 << 32;

/// What comes before a ring's entries. Each index has cache lines of its own.
#[repr(C)]
pub struct RingHeader {
    pub log_stride: u32,
    pub index_mask: u32,
    _before_producer: [u32; 30],
    pub producer: AtomicU32,
    _before_consumer: [u32; 31],
    pub consumer: AtomicU32,
    _before_entries: [u32; 31],
}

/// A gather or scatter entry.
#[repr(C)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

impl From<&Sge> for Segment {
    fn from(sge: &Sge) -> Self {
        Self { address: sge.address, len: sge.len, lkey: sge.lkey.0 }
    }
}

/// Ends a request. Its segments or its inline bytes follow.
#[repr(C)]
pub struct Transfer {
    bytes: u32,
    bytes_left: u32,
    current_segment: u32,
    segments: u32,
    segment_offset: u32,
    _reserved: u32,
}

impl Transfer {
    /// A transfer that has not begun.
    pub fn new(bytes: u32, segments: usize) -> Self {
        let segments = segments as u32;
        Self {
            bytes,
            bytes_left: bytes,
            current_segment: 0,
            segments,
            segment_offset: 0,
            _reserved: 0,
        }
    }
}

#[repr(C)]
pub struct Receive {
    pub tag: u64,
    pub reserved: u64,
    pub transfer: Transfer,
}

#[repr(C)]
pub struct Request {
    pub tag: u64,
    pub reserved: u32,
    pub opcode: RequestCode,
    pub flags: u32,
    /// A big-endian immediate, or a key to invalidate.
    pub word: u32,
    pub operands: Operands,
    /// The kernel's own notes, which start as zeros.
    pub status_and_state: u64,
    pub remote_address: u64,
    pub progress: [u32; 6],
    pub transfer: Transfer,
}

impl Request {
    pub const FENCED: u32 = 1;
    pub const SIGNALED: u32 = 1 << 1;
    pub const SOLICITED: u32 = 1 << 2;
    pub const INLINE: u32 = 1 << 3;
}

#[repr(u32)]
pub enum RequestCode {
    Write,
    WriteImmediate,
    Send,
    SendImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    Invalidate,
    Bind,
    SendInvalidate,
}

#[repr(C)]
pub union Operands {
    pub none: [u64; 15],
    pub remote: RemoteOperands,
    pub atomic: AtomicOperands,
    pub datagram: DatagramOperands,
}

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct RemoteOperands {
    pub address: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct AtomicOperands {
    pub address: u64,
    pub compare_or_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramOperands {
    pub qpn: u32,
    pub qkey: u32,
    pub pkey_index: u32,
    pub address_number: u32,
}

/// `ib_uverbs_wc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Completion {
    pub tag: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_code: u32,
    pub bytes: u32,
    /// As in [`Request`].
    pub word: u32,
    pub qpn: u32,
    pub source_qpn: u32,
    pub flags: u32,
    _unused_on_ethernet: [u8; 8],
}

impl Completion {
    pub const RECEIVED: u32 = 1 << 7;
    pub const RECEIVED_WRITE: u32 = Self::RECEIVED + 1;

    pub const HAS_GRH: u32 = 1;
    pub const HAS_IMMEDIATE: u32 = 1 << 1;
    pub const HAS_INVALIDATED: u32 = 1 << 2;

    /// Decodes `ib_wc_status`.
    pub fn status(&self) -> Status {
        match self.status {
            0 => Status::Success,
            1 => Status::LocalLength,
            2 => Status::LocalOperation,
            4 => Status::LocalProtection,
            5 => Status::Flushed,
            6 => Status::WindowBind,
            7 => Status::BadResponse,
            8 => Status::LocalAccess,
            9 => Status::RemoteInvalidRequest,
            10 => Status::RemoteAccess,
            11 => Status::RemoteOperation,
            12 => Status::RetryExceeded,
            13 => Status::RnrRetryExceeded,
            16 => Status::RemoteAborted,
            _ => Status::General,
        }
    }
}

const _: () = assert!(size_of::<RingHeader>() == 384 && size_of::<Completion>() == 48);
const _: () = assert!(size_of::<Request>() == 208 && size_of::<Receive>() == 40);
