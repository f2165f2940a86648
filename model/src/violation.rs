//! The rules that a driver can break.

use alloc::string::String;
use core::fmt;

macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident = $name:literal,)*) => {
        /// A rule that a card holds its driver to.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[$doc])* $rule,)*
        }

        impl Rule {
            /// Every rule.
            pub const ALL: &[Self] = &[$(Self::$rule),*];

            /// The rule's name in logs, which never changes.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$rule => $name,)*
                }
            }
        }
    };
}

rules! {
    /// The card was pointed at memory that is not, or no longer, mapped for it.
    DmaUnmapped = "dma-unmapped",
    /// The card was made to write a read-only mapping.
    DmaReadOnly = "dma-read-only",
    /// The card was given a command that needed memory while bus mastering was off.
    BusMasterOff = "bus-master-off",
    /// A BAR was used while it had no address, or memory decoding was off.
    BarDisabled = "bar-disabled",
    /// An access hit no register, or had the wrong width.
    RegisterAccess = "register-access",
    /// Memory was freed or unmapped twice, or not as it was handed out.
    BadFree = "bad-free",
    /// The card was driven without its ownership word, or reset without its semaphore.
    NotOwner = "not-owner",
    /// The card was touched while it was still resetting.
    ResetTooSoon = "reset-too-soon",
    /// The command register was written during a command, or with the wrong toggle.
    CommandProtocol = "command-protocol",
    /// The card has no such command or operation modifier.
    UnknownCommand = "unknown-command",
    /// A command came at the wrong stage of bring-up or teardown.
    CommandOrder = "command-order",
    /// A parameter lies outside what the card advertised.
    BadParameter = "bad-parameter",
    /// A mailbox, table, page or doorbell record is not aligned.
    Misaligned = "misaligned",
    /// The firmware has less memory than it asked for, or was not asked to give it back.
    FirmwareMemory = "firmware-memory",
    /// Context memory was mapped twice or out of range, or its tables overlap.
    IcmLayout = "icm-layout",
    /// Context memory that the card needs is not mapped.
    IcmUnmapped = "icm-unmapped",
    /// Context memory was taken back while it held a live or reserved entry.
    IcmInUse = "icm-in-use",
    /// An object's number is reserved for the firmware, or lies outside its table.
    BadNumber = "bad-number",
    /// An object was created twice, or used when it did not exist.
    ObjectState = "object-state",
    /// An object was destroyed while another still used it.
    ObjectInUse = "object-in-use",
    /// A page-list entry is not present.
    PageAbsent = "page-absent",
    /// A queue was rung through a doorbell page that is not its own.
    WrongDoorbellPage = "wrong-doorbell-page",
    /// A send queue was handed over without its owner bits set.
    SendOwnership = "send-ownership",
    /// A send queue was filled into the room that the card reads ahead in.
    SendHeadroom = "send-headroom",
    /// The card had read ahead into a block that was not stamped, and used its old bytes.
    StaleBlock = "stale-block",
    /// A work request's size or segments make no sense.
    MalformedWqe = "malformed-wqe",
    /// A BlueFlame burst was out of order, or differed from the request in memory.
    BlueFlame = "blueflame",
    /// A doorbell or its record names an index that the ring cannot have reached.
    BadIndex = "bad-index",
    /// A completion queue's arm doorbell and its record differ.
    ArmRecord = "arm-record",
    /// An event was lost because its queue was full.
    EventOverrun = "event-overrun",
    /// The backing store is missing, too small or not marked, or something else has written to it.
    BackingStore = "backing-store",
    /// More rings, vectors or contexts were allocated than had been reserved.
    Unreserved = "unreserved",
    /// A request's entry in the search area does not hold its sequence numbers.
    PsnSearch = "psn-search",
    /// The card had to serve an atomic while PCI Express atomic requests were off.
    AtomicsOff = "atomics-off",
    /// The card needed memory while its payload size was not the one that the host had set.
    PayloadSize = "payload-size",
    /// A ring lies outside its region, or the region's key, domain or rights are wrong.
    RingKey = "ring-key",
    /// A completion or event entry had not been handed to the card when the card needed it.
    EntryOwnership = "entry-ownership",
    /// A request is not linked from the one before it, or its link and its doorbell differ.
    BrokenLink = "broken-link",
    /// A doorbell record is marked as another queue's, or as of another kind.
    WrongRecord = "wrong-record",
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One mistake of a driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub(crate) rule: Rule,
    pub(crate) detail: String,
}

impl Violation {
    /// The rule that was broken.
    pub fn rule(&self) -> Rule {
        self.rule
    }

    /// What happened, for a person to read. It holds only numbers and the card's own words.
    pub fn detail(&self) -> &str {
        &self.detail
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.rule, self.detail)
    }
}
