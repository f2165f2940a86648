//! What can go wrong, and the limit that was met.

mod advice;
mod kind;

use core::fmt;
use core::time::Duration;

pub use kind::ErrorKind;
pub(crate) use kind::errno;

use crate::hal::DmaError;
use crate::types::connection::Refusal;
use crate::{Access, Attribute, Features, Opcode, QpState, Qpn, Status};

/// The result of a verb.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why a verb failed.
///
/// To decide what to do next, ask for its [`kind`](Self::kind). To read the figures, match the
/// variant, with `..` after named fields: a later version may add more. A variant without names for
/// its fields keeps its shape, and you may build it. The messages are for people, and may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
// A whole word for the tag lets a small CPU pass an error on in fewer instructions.
#[cfg_attr(target_pointer_width = "32", repr(u32))]
pub enum Error {
    /// Every entry of the work queue is in use. Polling its completion queue frees them.
    #[error("the work queue is full: all {depth} requests are outstanding")]
    #[non_exhaustive]
    QueueFull { depth: u32 },
    /// A number is past a limit of the card, of the queue or of the protocol.
    #[error("{what} is {asked}, but the most allowed is {limit}")]
    #[non_exhaustive]
    TooLarge { what: Quantity, asked: u64, limit: u64 },
    /// A number is under its least useful value.
    #[error("{what} is {asked}, but the least allowed is {limit}")]
    #[non_exhaustive]
    TooSmall { what: Quantity, asked: u64, limit: u64 },
    /// The card, or the profile that it was opened with, has no more of something.
    #[error("no more {what}: all {limit} are in use")]
    #[non_exhaustive]
    Exhausted { what: &'static str, limit: u32 },
    /// The card, or the way it was opened, lacks a feature.
    #[error("this device does not support {0}")]
    Unsupported(Features),
    /// The arguments contradict each other, or the object that they were given to.
    #[error("{0}")]
    Invalid(&'static str),
    /// The object cannot be closed or changed while others depend on it.
    #[error("the {0} is still in use")]
    InUse(&'static str),

    /// A safe completion queue keeps room for every request that may complete on it.
    #[error("the completion queue has room for {free} more requests, but {needed} are needed")]
    #[non_exhaustive]
    NoRoom { needed: u32, free: u32 },
    /// The queue pair's state does not allow that call.
    #[error("that is not possible while the queue pair is in state {0}")]
    WrongState(QpState),
    /// The state machine has no such step.
    #[error("a queue pair cannot go from {from} to {to}")]
    #[non_exhaustive]
    IllegalTransition { from: QpState, to: QpState },
    /// The step needs an attribute that was not given.
    #[error("going from {from} to {to} needs the attribute `{attribute}`")]
    #[non_exhaustive]
    MissingAttribute { attribute: Attribute, from: QpState, to: QpState },
    /// The step cannot change an attribute that was given.
    #[error("going from {from} to {to} cannot set the attribute `{attribute}`")]
    #[non_exhaustive]
    UnexpectedAttribute { attribute: Attribute, from: QpState, to: QpState },
    /// An attribute's value is out of range.
    #[error("the attribute `{attribute}` is {asked}, but the most allowed is {limit}")]
    #[non_exhaustive]
    AttributeTooLarge { attribute: Attribute, asked: u32, limit: u32 },
    /// An attribute's value is more than the peer's [`Endpoint`](crate::Endpoint) offers.
    #[error(
        "the attribute `{attribute}` is {asked}, but the peer's endpoint allows at most {limit}"
    )]
    #[non_exhaustive]
    BeyondPeer { attribute: Attribute, asked: u32, limit: u32 },
    /// The kernel's driver gives a queue pair's peers more rights than were asked for.
    #[error(
        "this kernel's driver cannot limit a queue pair's access, and peers would keep {}; limit \
         each region's instead", rights(*kept)
    )]
    #[non_exhaustive]
    AccessNotLimited { kept: Access },
    /// A work request completed with an error.
    #[error("request {id} ({opcode:?}) on queue pair {qpn} failed: {status}{}", aside("vendor code", *vendor_code))]
    #[non_exhaustive]
    Failed {
        qpn: Qpn,
        /// The card's own code for the error, or zero.
        vendor_code: u32,
        status: Status,
        opcode: Opcode,
        /// The number that the request was posted with.
        id: u64,
    },
    /// The server of an [exchange](crate::exchange) does not take the request.
    #[error("the server refused {0}")]
    Refused(&'static str),
    /// The [connection manager](crate::connect) has not reached a peer, or the peer has refused.
    #[error("{0}")]
    NotConnected(Refusal),

    /// The port has no link.
    #[error("port {port} is down; check its cable and its peer")]
    #[non_exhaustive]
    PortDown { port: u8 },
    /// The port has a link, but has not been given an address.
    #[error("port {port} has a link but is not active; start a subnet manager such as opensm")]
    #[non_exhaustive]
    NoSubnetManager { port: u8 },
    /// The GID table has a hole there.
    #[error(
        "port {port} has no GID at index {index}; on Ethernet, give its interface an IP address"
    )]
    #[non_exhaustive]
    NoGid { port: u8, index: u16 },

    /// No selected family has a driver for the PCI function.
    #[error("there is no driver here for the PCI device {vendor:04x}:{device:04x}")]
    #[non_exhaustive]
    UnknownCard { vendor: u16, device: u16 },
    /// The card is of a known family, but our own bring-up does not cover its kind.
    #[error("the card is {what}, which only a kernel's driver can bring up")]
    #[non_exhaustive]
    UndrivableCard { what: &'static str },
    /// The platform has not mapped a BAR that the card needs.
    #[error("the card's BAR {index} is not mapped, or has less than {bytes} bytes")]
    #[non_exhaustive]
    MissingBar { index: u8, bytes: usize },
    /// The card has several PCI functions, and its ownership word is taken.
    #[error(
        "another function's driver holds the card, or ended without giving it back; reset the PCI function"
    )]
    OwnedElsewhere,
    /// The card is in configuration space, but nothing answers at its BARs.
    #[error("the card's registers read as all ones")]
    NoRegisters,
    /// The card has run a command, and its answer has not reached memory.
    #[error("the card answered its first command, but its DMA did not reach the mailbox")]
    NoDma,
    /// The firmware failed during bring-up. Later, a failure is [`DeviceGone`](Self::DeviceGone).
    #[error("the firmware has failed, and its error buffer starts with {words:08x?}")]
    #[non_exhaustive]
    FirmwareFailed { words: [u32; 4] },
    /// A figure of a [`Profile`](crate::Profile) is past the card's limit.
    #[error("the profile's `{what}` is {asked}, but the most that this card allows is {limit}")]
    #[non_exhaustive]
    ProfileTooLarge { what: &'static str, asked: u32, limit: u32 },
    /// The card's translation table has no run of entries that long left.
    #[error("no room for {needed} more pages among the profile's {limit}")]
    #[non_exhaustive]
    NoPages { needed: u64, limit: u32 },
    /// The firmware refused a command. The status is the family's own code.
    #[error("the firmware refused {name} with status {status:#04x}{}", aside("syndrome", *syndrome))]
    #[non_exhaustive]
    Command {
        name: &'static str,
        status: u8,
        /// On mlx5, the number by which the card's maker tells the reasons apart. Otherwise zero.
        syndrome: u32,
        /// What the family's Linux driver makes of the status. [`Error::errno`] gives it.
        #[doc(hidden)]
        errno: u8,
    },
    /// The card failed, and its DMA could not be switched off. The memory that it had is leaked.
    #[error("the card has failed and cannot be stopped")]
    Unstoppable,

    /// The platform could not supply DMA memory.
    #[error("cannot get {bytes} bytes of DMA memory: {cause}")]
    #[non_exhaustive]
    Dma { bytes: usize, cause: DmaError },
    /// The platform could not supply private memory.
    #[error("cannot get {bytes} bytes of private memory")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize },
    /// The kernel that drives the card refused a command, with that `errno`.
    #[error("the kernel refused {what}: {advice} (errno {errno})")]
    #[non_exhaustive]
    Kernel {
        what: &'static str,
        errno: i32,
        /// What that kernel means by the number. The second reference keeps `Error` small.
        #[doc(hidden)]
        advice: &'static &'static str,
    },
    /// A deadline passed.
    #[error("gave up waiting for {what} after {millis} ms")]
    #[non_exhaustive]
    Timeout { what: &'static str, millis: u32 },
    /// The card wrote something that cannot be true.
    #[error("the card reported {what}: {value:#x}")]
    #[non_exhaustive]
    BadCard { what: &'static str, value: u32 },
    /// The card wrote more completions than the queue holds, and has stopped using it.
    #[error("the completion queue overran")]
    CqOverrun,
    /// The card was removed, or failed and was stopped. It no longer touches memory.
    #[error("the device has been removed or has failed")]
    DeviceGone,
}

// Every fallible call returns one, on the data path too.
const _: () = assert!(size_of::<Error>() <= if size_of::<usize>() == 8 { 32 } else { 24 });

impl Error {
    /// An [`Error::Timeout`] for a wait of your own. `what` ends the words "gave up waiting for".
    pub fn timeout(what: &'static str, waited: Duration) -> Self {
        Self::Timeout { what, millis: waited.as_millis().try_into().unwrap_or(u32::MAX) }
    }
}

impl Error {
    /// Logs a command's refusal, and returns it.
    #[inline]
    pub(crate) fn refused(name: &'static str, status: u8, syndrome: u32, errno: u8) -> Self {
        let error = Self::Command { name, status, syndrome, errno };
        crate::logging::note!("{}", error);
        error
    }
}

/// For back ends in our other crates, which cannot build a `#[non_exhaustive]` variant.
#[doc(hidden)]
impl Error {
    pub const fn access_not_limited(kept: Access) -> Self {
        Self::AccessNotLimited { kept }
    }

    pub const fn bad_card(what: &'static str, value: u32) -> Self {
        Self::BadCard { what, value }
    }

    pub const fn dma(bytes: usize, cause: DmaError) -> Self {
        Self::Dma { bytes, cause }
    }

    pub const fn kernel(what: &'static str, errno: i32, advice: &'static &'static str) -> Self {
        Self::Kernel { what, errno, advice }
    }

    pub const fn no_gid(port: u8, index: u16) -> Self {
        Self::NoGid { port, index }
    }
}

fn aside(what: &str, code: u32) -> impl fmt::Display {
    fmt::from_fn(move |f| if code == 0 { Ok(()) } else { write!(f, " ({what} {code:#x})") })
}

fn rights(access: Access) -> impl fmt::Display {
    fmt::from_fn(move |f| bitflags::parser::to_writer(&access, f))
}

/// Declares an enum in which each variant has a phrase: its documentation, and what `Display` shows.
macro_rules! phrases {
    ($(#[$attribute:meta])* $name:ident { $($variant:ident: $text:literal,)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = $text] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str([$($text),*][*self as usize])
            }
        }
    };
}
pub(crate) use phrases;

phrases! {
    /// A number that has a limit.
    Quantity {
        Port: "the port number",
        GidIndex: "the GID index",
        PkeyIndex: "the P_Key index",
        CompletionVector: "the completion vector",
        CqCapacity: "the completion queue's capacity",
        QpsPerCq: "the number of queue pairs on a completion queue of that capacity",
        SendDepth: "the send queue's depth",
        RecvDepth: "the receive queue's depth",
        SrqDepth: "the shared receive queue's depth",
        SrqLimit: "the shared receive queue's limit",
        SendSges: "the number of gather entries",
        RecvSges: "the number of scatter entries",
        InlineBytes: "the inline size in bytes",
        MessageBytes: "the message size in bytes",
        AtomicBytes: "the size of an atomic's result buffer",
        RegionBytes: "the region's size in bytes",
        RangeStart: "the start of the range",
        RangeEnd: "the end of the range",
        BufferBytes: "the buffer's size in bytes",
        BufferCount: "the number of buffers",
        ServiceLevel: "the service level",
        PathBits: "the source path bits",
        FlowLabel: "the flow label",
        Vlan: "the VLAN",
        QueueNumber: "the queue number",
        WindowBytes: "the window's size in bytes",
        Backlog: "the backlog",
        PrivateData: "the private data's size in bytes",
    }
}

impl Quantity {
    /// Refuses a value over `limit`.
    #[doc(hidden)]
    #[inline]
    pub fn at_most(self, asked: impl Into<u64>, limit: impl Into<u64>) -> Result<()> {
        let (asked, limit) = (asked.into(), limit.into());
        if asked > limit {
            core::hint::cold_path();
            return Err(Error::TooLarge { what: self, asked, limit });
        }
        Ok(())
    }

    /// Refuses a value outside `least..=most`.
    #[doc(hidden)]
    #[inline]
    pub fn within(self, asked: impl Into<u64>, least: u64, most: impl Into<u64>) -> Result<()> {
        let asked = asked.into();
        if asked < least {
            return Err(Error::TooSmall { what: self, asked, limit: least });
        }
        self.at_most(asked, most)
    }
}

/// A `close` that failed, with the handle that is still open.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct CloseError<T> {
    /// Why it failed.
    pub error: Error,
    /// The handle, to use, close again or drop.
    pub handle: T,
}

impl<T> CloseError<T> {
    /// Drops `handle` if `finish` succeeds, and hands it back if not.
    pub(crate) fn unless(
        mut handle: T,
        finish: impl FnOnce(&mut T) -> Result<()>,
    ) -> Result<(), Self> {
        finish(&mut handle).map_err(|error| Self { error, handle })
    }
}

impl<T> fmt::Debug for CloseError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CloseError").field("error", &self.error).finish_non_exhaustive()
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::NotConnected(refusal)
    }
}

impl<T> From<CloseError<T>> for Error {
    fn from(failure: CloseError<T>) -> Self {
        failure.error
    }
}
