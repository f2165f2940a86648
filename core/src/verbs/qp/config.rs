//! What a queue pair is created with.

use core::marker::PhantomData;

use crate::types::{QpSizes, Service};
use crate::verbs::memory::buf::MAX_SGES;
use crate::{
    Access, Connected, Datagram, DeviceInfo, Features, QpAttributes, Quantity, Reliable, Result,
    Transport, Unreliable, Xrc,
};

/// What a queue pair is created with.
///
/// Unless told otherwise, it has 16 sends and 16 receives of one entry each, uses port 1 and the
/// first partition, and lets peers do whatever each region allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct QpConfig<T: Transport = Reliable> {
    pub(super) sizes: QpSizes,
    pub(super) low_latency: bool,
    pub(crate) is_qp1: bool,
    pub(in crate::verbs) starts_in_reset: bool,
    pub(in crate::verbs) home: Home,
    transport: PhantomData<T>,
}

/// Where a queue pair lives: what it needs to leave the reset state, and to be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::verbs) struct Home {
    pub port: u8,
    pub pkey_index: u16,
    pub gid_index: Option<u16>,
    access: Option<Access>,
    pub qkey: u32,
}

impl Home {
    /// The attributes of the step from reset.
    pub fn attributes(&self, service: Service, features: Features) -> QpAttributes {
        let attributes = QpAttributes::new().port(self.port).pkey_index(self.pkey_index);
        let possible = match service {
            Service::Datagram => return attributes.qkey(self.qkey),
            Service::Unreliable => Access::REMOTE_WRITE,
            _ if features.contains(Features::ATOMICS) => Access::REMOTE,
            _ => Access::REMOTE - Access::REMOTE_ATOMIC,
        };
        attributes.access(self.access.unwrap_or(possible))
    }
}

impl QpConfig<Reliable> {
    /// A reliable connection.
    pub fn reliable() -> Self {
        Self::default()
    }
}

impl QpConfig<Unreliable> {
    /// An unreliable connection.
    pub fn unreliable() -> Self {
        Self::default()
    }
}

impl QpConfig<Datagram> {
    /// A queue pair that receives the datagrams that carry `qkey`.
    pub fn datagram(qkey: u32) -> Self {
        let mut config = Self::default();
        config.home.qkey = qkey;
        config
    }
}

impl QpConfig<Xrc> {
    /// One end of an XRC connection. Neither end has receives, and the receiving end has no sends.
    pub fn xrc() -> Self {
        Self::default()
    }
}

impl<T: Transport> Default for QpConfig<T> {
    fn default() -> Self {
        Self {
            sizes: QpSizes {
                send_depth: 16,
                recv_depth: 16,
                send_sges: 1,
                recv_sges: 1,
                inline_bytes: 0,
            },
            low_latency: false,
            is_qp1: false,
            starts_in_reset: false,
            home: Home { port: 1, pkey_index: 0, gid_index: None, access: None, qkey: 0 },
            transport: PhantomData,
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty => $($place:ident).+;)*) => {
        impl<T: Transport> QpConfig<T> {$(
            $(#[$doc])*
            pub fn $name(mut self, value: $type) -> Self {
                self.$($place).+ = value.into();
                self
            }
        )*}
    };
}

setters! {
    /// How many sends may be outstanding.
    send_depth: u32 => sizes.send_depth;
    /// How many receives may be outstanding. It is unused with a shared receive queue.
    recv_depth: u32 => sizes.recv_depth;
    /// How many gather entries a send may have, at least.
    send_sges: u32 => sizes.send_sges;
    /// How many scatter entries a receive may have, at least.
    recv_sges: u32 => sizes.recv_sges;
    /// How many bytes an inline send may have, at least.
    inline_bytes: u32 => sizes.inline_bytes;
    /// Pushes small requests to the card with their doorbell, if it has a register to spare for
    /// that (BlueFlame). It saves the card a read, and costs the CPU more.
    low_latency: bool => low_latency;
    /// The local port, from 1.
    port: u8 => home.port;
    /// The partition, as an index into the port's P_Key table.
    pkey_index: u16 => home.pkey_index;
    /// The local GID. On Ethernet the default is the most routable one. On InfiniBand, choosing
    /// one makes a connection use a global route.
    gid_index: u16 => home.gid_index;
}

impl<T: Connected> QpConfig<T> {
    /// Limits what peers may do through this queue pair, whatever a region allows.
    pub fn access(mut self, access: Access) -> Self {
        self.home.access = Some(access);
        self
    }
}

impl<T: Transport> QpConfig<T> {
    /// How many sends, and how many receives, may be outstanding.
    pub fn depth(self, depth: u32) -> Self {
        self.send_depth(depth).recv_depth(depth)
    }

    /// Leaves it in the reset state, as C does, for a program that takes each
    /// [step](crate::QpControl::modify) itself.
    pub fn start_in_reset(self) -> Self {
        Self { starts_in_reset: true, ..self }
    }

    /// The sizes to ask the backend for, if the device allows them.
    pub(super) fn checked_sizes(
        &self,
        info: &DeviceInfo,
        shares_receives: bool,
    ) -> Result<QpSizes> {
        info.features.require(T::NEEDS)?;
        Quantity::Port.within(self.home.port, 1, info.ports)?;
        let mut sizes = self.sizes;
        (sizes.send_sges, sizes.recv_sges) = (sizes.send_sges.max(1), sizes.recv_sges.max(1));
        if shares_receives || T::SERVICE == Service::XrcSend || sizes.recv_depth == 0 {
            (sizes.recv_depth, sizes.recv_sges) = (0, 0);
        }
        Quantity::SendDepth.at_most(sizes.send_depth, info.limits.queue_depth)?;
        Quantity::RecvDepth.at_most(sizes.recv_depth, info.limits.queue_depth)?;
        Quantity::SendSges.at_most(sizes.send_sges, info.limits.send_sges.min(MAX_SGES as u32))?;
        Quantity::RecvSges.at_most(sizes.recv_sges, info.limits.recv_sges.min(MAX_SGES as u32))?;
        Ok(sizes)
    }
}
