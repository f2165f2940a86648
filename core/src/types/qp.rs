//! A queue pair's transport, sizes, states and attributes.

use core::mem::offset_of;
use core::{fmt, ptr};

use crate::{Access, Mtu, Path, Psn, Qpn};

/// A transport service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// RC.
    Reliable,
    /// UC.
    Unreliable,
    /// UD.
    Datagram,
    /// The sending end of XRC.
    XrcSend,
    /// The receiving end of XRC.
    XrcReceive,
}

/// The sizes of a queue pair's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpSizes {
    /// How many sends may be outstanding.
    pub send_depth: u32,
    /// How many receives may be outstanding. Zero when there is no receive queue.
    pub recv_depth: u32,
    /// How many gather entries a send may have.
    pub send_sges: u32,
    /// How many scatter entries a receive may have.
    pub recv_sges: u32,
    /// How many bytes an inline send may have.
    pub inline_bytes: u32,
}

impl QpSizes {
    /// Those of a queue pair with no queues.
    pub(crate) const NONE: Self =
        Self { send_depth: 0, recv_depth: 0, send_sges: 0, recv_sges: 0, inline_bytes: 0 };
}

/// A state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum QpState {
    /// It takes no requests.
    Reset,
    /// Receives may be posted, but nothing arrives yet.
    Init,
    /// It receives, and answers a peer's reads and writes.
    ReadyToReceive,
    /// It also sends.
    ReadyToSend,
    /// Sends that have begun finish, and later ones wait.
    SendDrained,
    /// A send failed on an unreliable transport. Later ones are flushed; receives go on.
    SendError,
    /// Every request is flushed.
    Error,
}

impl QpState {
    /// Every state, in the order of InfiniBand's verbs, and of `as u8`.
    pub const ALL: [Self; 7] = [
        Self::Reset,
        Self::Init,
        Self::ReadyToReceive,
        Self::ReadyToSend,
        Self::SendDrained,
        Self::SendError,
        Self::Error,
    ];
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// Where a connection stands with its alternate path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Migration {
    /// It has none in reserve. Setting this moves it to the one that it had.
    Migrated,
    /// It has been given one, and waits for the peer to have one too.
    Rearm,
    /// It moves to it when the first path fails.
    Armed,
}

/// A second path for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AlternatePath {
    /// The path.
    pub path: Path,
    /// The P_Key index to use on it.
    pub pkey_index: u16,
    /// The acknowledgement timeout to use on it, encoded as [`QpAttributes::timeout`] is.
    pub timeout: u8,
}

impl AlternatePath {
    /// A second path, with its own P_Key index and timeout.
    pub fn new(path: Path, pkey_index: u16, timeout: u8) -> Self {
        Self { path, pkey_index, timeout }
    }
}

macro_rules! attributes {
    ($($(#[$doc:meta])* $name:ident, $field:ident: $type:ty;)*) => {
        /// Attributes of a queue pair: those to set in a step of its state machine, or those that
        /// a query found.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpAttributes {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl QpAttributes {
            /// No attributes.
            pub fn new() -> Self {
                const NONE: QpAttributes = QpAttributes { $($field: None,)* };
                NONE
            }

            $(
                $(#[$doc])*
                #[must_use]
                pub fn $field(mut self, value: $type) -> Self {
                    self.$field = Some(value);
                    self
                }
            )*

            /// One bit for each attribute that is set.
            pub(crate) fn given(&self) -> u32 {
                0 $(| if self.$field.is_some() { Attribute::$name.bit() } else { 0 })*
            }

            /// Makes the attributes whose bits are in `set` the same as `other`'s. A loop over a
            /// table takes a tenth of the code of one assignment for each.
            pub(crate) fn copy(&mut self, other: &Self, set: u32) {
                const PLACES: &[(u16, u16)] = &[$(
                    (offset_of!(QpAttributes, $field) as u16, size_of::<Option<$type>>() as u16),
                )*];
                let (to, from) = (ptr::from_mut(self).cast::<u8>(), ptr::from_ref(other).cast::<u8>());
                for (index, &(offset, size)) in PLACES.iter().enumerate() {
                    if set >> index & 1 != 0 {
                        // SAFETY: it copies one whole field, which is `Copy`, between two values.
                        unsafe { to.add(offset.into()).copy_from_nonoverlapping(from.add(offset.into()), size.into()) }
                    }
                }
            }

            /// Takes over the attributes that `changes` sets.
            pub(crate) fn update(&mut self, changes: &Self) {
                self.copy(changes, changes.given());
            }
        }

        /// Names one of the [`QpAttributes`] in an error.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        pub enum Attribute {
            $($(#[$doc])* $name,)*
        }

        impl Attribute {
            /// The first attribute whose bit is in `set`.
            pub(crate) fn first_of(set: u32) -> Option<Self> {
                [$(Self::$name),*].get(set.trailing_zeros() as usize).copied()
            }

            pub(crate) const fn bit(self) -> u32 {
                1 << self as u32
            }
        }

        impl fmt::Display for Attribute {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad([$(stringify!($field)),*][*self as usize])
            }
        }
    };
}

attributes! {
    /// The local port, from 1.
    Port, port: u8;
    /// The partition, as an index into the port's P_Key table.
    PkeyIndex, pkey_index: u16;
    /// What peers may do through this queue pair. Each region has its own rights as well.
    Access, access: Access;
    /// The key that datagrams must carry to be received.
    Qkey, qkey: u32;
    /// The way to the peer.
    Path, path: Path;
    /// The largest packet payload. Both ends must agree.
    Mtu, mtu: Mtu;
    /// The peer's queue pair.
    RemoteQpn, remote_qpn: Qpn;
    /// The first sequence number that the peer sends.
    RecvPsn, recv_psn: Psn;
    /// The first sequence number to send.
    SendPsn, send_psn: Psn;
    /// How many of the peer's reads and atomics are answered at a time.
    ReadsIn, reads_in: u8;
    /// How many reads and atomics are outstanding at a time.
    ReadsOut, reads_out: u8;
    /// How long a peer that finds no receive should wait, in InfiniBand's code from 0 to 31:
    /// 1 is 0.01 ms, 12 is 0.64 ms, 31 is 492 ms and 0 is 655 ms.
    RnrTimer, rnr_timer: u8;
    /// How long to wait for an acknowledgement: 4.096 µs times two to this power, up to 31.
    /// Zero waits for ever.
    Timeout, timeout: u8;
    /// How often to send again after a timeout, up to 7.
    Retries, retries: u8;
    /// How often to send again to a peer that has no receive. 7, the most, never gives up.
    RnrRetries, rnr_retries: u8;
    /// A second way to the peer.
    AlternatePath, alternate_path: AlternatePath;
    /// Where the connection stands with its alternate path.
    Migration, migration: Migration;
    /// Whether draining the send queue ends with an event.
    NotifyDrained, notify_drained: bool;
}
