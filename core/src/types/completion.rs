//! What a card reports about a finished request.

use core::fmt;
use core::mem::{MaybeUninit, transmute};

use crate::layout::{Field, Value};
use crate::{Error, Lid, Qpn, Result, Rkey, Ticks};

/// What a work queue keeps of a request. A send that succeeds is reported by copying it whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Summary {
    pub id: u64,
    /// [`Facts`], as a plain number: the compiler then moves it whole, and hides no tag in it.
    facts: u64,
}

impl Summary {
    /// A request that sends, has room for or has moved `len` bytes, and has not failed.
    #[inline]
    pub fn new(id: u64, len: u32, opcode: Opcode) -> Self {
        Self { id, facts: 0 }.with(Facts::LEN, len).with(Facts::OPCODE, opcode as u8)
    }

    #[inline(always)]
    fn with<T: Value>(self, field: Field<Facts, T>, value: T) -> Self {
        Self {
            facts: u64::from_le_bytes(Facts(self.facts.to_le_bytes()).with(field, value).0),
            ..self
        }
    }

    #[inline(always)]
    fn get<T: Value>(self, field: Field<Facts, T>) -> T {
        Facts(self.facts.to_le_bytes()).get(field)
    }

    /// Copies it to `place`. A send's size and kind go apart: joining them would take a register.
    #[inline]
    pub fn store(self, place: &mut Self) {
        if self.get(Facts::OPCODE) == Opcode::Recv as u8 {
            return *place = self;
        }
        place.id = self.id;
        for (index, &half) in self.facts.to_ne_bytes().as_chunks().0.iter().enumerate() {
            // SAFETY: the number has two aligned halves.
            unsafe {
                (&raw mut place.facts)
                    .cast::<u32>()
                    .add(index)
                    .write_volatile(u32::from_ne_bytes(half))
            }
        }
    }

    #[inline]
    pub fn bytes(self) -> u32 {
        self.get(Facts::LEN)
    }

    #[inline]
    pub fn with_bytes(self, len: u32) -> Self {
        self.with(Facts::LEN, len)
    }

    #[inline]
    pub fn failed(self, status: Status) -> Self {
        self.with_bytes(0).with(Facts::STATUS, status as u8)
    }
}

/// The word that may come with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extra {
    None,
    Immediate(u32),
    Invalidated(Rkey),
    /// On a failed completion, the card's own code for the error.
    VendorCode(u32),
}

/// What a completion's spare word holds.
#[derive(Clone, Copy)]
enum ExtraKind {
    None,
    Immediate,
    Invalidated,
    VendorCode,
}

/// A finished request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Completion {
    pub(crate) summary: Summary,
    details: Details,
}

/// All of a completion but its [`Summary`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Details {
    /// The queue pair, and above it the spare word. Whole numbers take a send the fewest stores.
    numbers: u64,
    /// A [`Source`].
    source: u64,
    /// It is set if the summary says so. Otherwise it costs a poll no store.
    ticks: MaybeUninit<Ticks>,
}

impl Details {
    #[inline]
    pub fn of(qpn: Qpn) -> Self {
        Self { numbers: qpn.0.into(), source: 0, ticks: MaybeUninit::uninit() }
    }
}

impl Completion {
    #[inline]
    pub(crate) fn new(summary: Summary, qpn: Qpn) -> Self {
        Self { summary, details: Details::of(qpn) }
    }

    /// What a CQE tells of a message, before its receive is known. The opcode is `Recv` or `RecvWrite`.
    #[inline]
    pub(crate) fn arrived(opcode: Opcode, len: u32, extra: Extra) -> Self {
        Self::new(Summary::new(0, len, opcode), Qpn(0)).with(extra)
    }

    /// The same, once it is.
    #[inline]
    pub(crate) fn of(mut self, id: u64, qpn: Qpn) -> Self {
        (self.summary.id, self.details.numbers) = (id, self.details.numbers | u64::from(qpn.0));
        self
    }

    pub(crate) fn split(self) -> (Summary, Details) {
        (self.summary, self.details)
    }

    #[inline]
    pub(crate) fn join(summary: Summary, details: Details) -> Self {
        Self { summary, details }
    }

    #[inline]
    pub(crate) fn with(mut self, extra: Extra) -> Self {
        let (kind, word) = match extra {
            Extra::None => (ExtraKind::None, 0),
            Extra::Immediate(value) => (ExtraKind::Immediate, value),
            Extra::Invalidated(rkey) => (ExtraKind::Invalidated, rkey.0),
            Extra::VendorCode(code) => (ExtraKind::VendorCode, code),
        };
        self.summary = self.summary.with(Facts::EXTRA, kind as u8);
        self.details.numbers = u64::from(word) << u32::BITS | u64::from(self.qpn().0);
        self
    }

    #[inline]
    pub(crate) fn with_source(mut self, source: Source) -> Self {
        let packed = Packed::ZERO
            .with(Packed::QPN, source.qpn)
            .with(Packed::PATH_BITS, source.path_bits)
            .with(Packed::HAS_ROUTE_HEADER, source.has_route_header)
            .with(Packed::LID, source.lid)
            .with(Packed::SERVICE_LEVEL, source.service_level);
        self.details.source = u64::from_le_bytes(packed.0);
        self
    }

    pub(crate) fn at(mut self, ticks: Option<Ticks>) -> Self {
        if let Some(ticks) = ticks {
            self.summary = self.summary.with(Facts::HAS_TICKS, true);
            self.details.ticks.write(ticks);
        }
        self
    }

    #[inline]
    fn word(&self, kind: ExtraKind) -> Option<u32> {
        (self.summary.get(Facts::EXTRA) == kind as u8)
            .then_some((self.details.numbers >> u32::BITS) as u32)
    }
}

crate::layouts! {
    /// All of a [`Summary`] but its identifier.
    struct Facts[8, Little] {
        LEN: u32 = quad(0)[31:0];
        OPCODE: u8 = quad(0)[39:32];
        STATUS: u8 = quad(0)[47:40];
        EXTRA: u8 = quad(0)[55:48];
        HAS_TICKS: bool = quad(0)[56];
    }
    /// A [`Source`] in a completion.
    struct Packed[8, Little] {
        QPN: Qpn = quad(0)[23:0];
        PATH_BITS: u8 = quad(0)[30:24];
        HAS_ROUTE_HEADER: bool = quad(0)[31];
        LID: Lid = quad(0)[47:32];
        SERVICE_LEVEL: u8 = quad(0)[55:48];
    }
}

impl PartialEq for Completion {
    fn eq(&self, other: &Self) -> bool {
        let parts = |it: &Self| (it.summary, it.details.numbers, it.details.source, it.timestamp());
        parts(self) == parts(other)
    }
}

impl Eq for Completion {}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id())
            .field("qpn", &self.qpn())
            .field("opcode", &self.opcode())
            .field("status", &self.status())
            .field("bytes", &self.bytes())
            .finish_non_exhaustive()
    }
}

impl Completion {
    /// The number that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.summary.id
    }

    /// The local queue pair.
    #[inline]
    pub fn qpn(&self) -> Qpn {
        Qpn(self.details.numbers as u32)
    }

    /// What the request was. Unlike in C, this holds for a failed one too.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        // SAFETY: only an `Opcode` is ever put there.
        unsafe { transmute(self.summary.get(Facts::OPCODE)) }
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        // SAFETY: only a `Status` is ever put there, and zero is one too.
        unsafe { transmute(self.summary.get(Facts::STATUS)) }
    }

    /// Turns a failure into an error.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.status() {
            Status::Success => Ok(()),
            status => {
                let vendor_code = self.vendor_code().unwrap_or(0);
                let (qpn, id, opcode) = (self.qpn(), self.id(), self.opcode());
                Err(Error::Failed { qpn, vendor_code, status, opcode, id })
            }
        }
    }

    /// How many bytes it moved, which is none if it failed. At the raw level, a datagram's count
    /// includes the [`GRH_BYTES`](crate::GRH_BYTES) before its payload.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.summary.bytes()
    }

    /// The immediate value that came with a message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.word(ExtraKind::Immediate)
    }

    /// The key that a message invalidated as it arrived.
    #[inline]
    pub fn invalidated(&self) -> Option<Rkey> {
        self.word(ExtraKind::Invalidated).map(Rkey)
    }

    /// The card's own code for a failure.
    #[inline]
    pub fn vendor_code(&self) -> Option<u32> {
        self.word(ExtraKind::VendorCode)
    }

    /// When the card completed it, on a CQ with [timestamps](crate::CqConfig::timestamps). A request
    /// that failed has none, nor has a send that asked for no completion.
    #[inline]
    pub fn timestamp(&self) -> Option<Ticks> {
        // SAFETY: only `at` sets that flag, and with it the time.
        self.summary.get(Facts::HAS_TICKS).then(|| unsafe { self.details.ticks.assume_init() })
    }

    /// Whether it has succeeded, and has no immediate, no key, no time and no source.
    #[doc(hidden)]
    #[inline]
    pub fn is_plain(&self) -> bool {
        // `Facts` has all those above its opcode.
        self.summary.facts >> 40 | self.details.source == 0
    }

    /// Where a datagram came from. For any other completion it means nothing.
    #[inline]
    pub fn source(&self) -> Source {
        let packed = Packed(self.details.source.to_le_bytes());
        Source {
            qpn: packed.get(Packed::QPN),
            lid: packed.get(Packed::LID),
            service_level: packed.get(Packed::SERVICE_LEVEL),
            path_bits: packed.get(Packed::PATH_BITS),
            has_route_header: packed.get(Packed::HAS_ROUTE_HEADER),
        }
    }
}

impl AsRef<Self> for Completion {
    #[inline]
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The sender of a datagram. [`Device::reply_path`](crate::Device::reply_path) leads back to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Source {
    /// Its queue pair.
    pub qpn: Qpn,
    /// Its port's LID.
    pub lid: Lid,
    /// The service level that it came on; on Ethernet, twice its priority, which mlx5 does not report.
    pub service_level: u8,
    /// The low bits of the local LID that it was sent to.
    pub path_bits: u8,
    /// Whether the bytes before the payload hold a global route header.
    pub has_route_header: bool,
}

impl Source {
    /// A sender in the same subnet, at service level zero.
    pub fn new(qpn: Qpn, lid: Lid) -> Self {
        Self { qpn, lid, ..Self::NONE }
    }

    pub(crate) const NONE: Self =
        Self { qpn: Qpn(0), lid: Lid(0), service_level: 0, path_bits: 0, has_route_header: false };
}

/// Which completion an armed queue raises its event for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Notify {
    /// The next one.
    Any,
    /// The next that failed, or that received a [solicited](crate::Request::solicited) message.
    Solicited,
}

/// The kind of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[repr(u8)]
pub enum Opcode {
    /// A receive.
    Recv,
    /// A send of any kind.
    Send,
    /// An RDMA write, with or without an immediate.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// The binding of a window.
    Bind,
    /// A local invalidation.
    Invalidate,
    /// A receive that a peer's write with an immediate used up. Its memory is untouched.
    RecvWrite,
}

macro_rules! statuses {
    ($($name:ident: $text:literal,)*) => {
        /// How a request ended.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Status {
            $(#[doc = concat!("Shown as \"", $text, "\".")] $name,)*
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$name => $text,)* })
            }
        }
    };
}

statuses! {
    Success: "success",
    LocalLength: "the message is too long for the receive's memory or for the port",
    LocalOperation: "the card refused the descriptor",
    LocalProtection: "a local key does not cover the memory, or does not allow that use",
    Flushed: "flushed, because the queue pair has stopped",
    WindowBind: "the window could not be bound",
    BadResponse: "the peer's response made no sense",
    LocalAccess: "a peer's write with an immediate broke an access rule",
    RemoteInvalidRequest: "the peer refused the request as invalid",
    RemoteAccess: "the remote key does not cover the memory, or does not allow that use",
    RemoteOperation: "the peer could not carry the request out",
    RetryExceeded: "the peer did not answer",
    RnrRetryExceeded: "the peer had no receive posted",
    RemoteAborted: "the peer gave the message up",
    General: "the card reported an error of its own",
    Malformed: "the card's report cannot be true",
}
