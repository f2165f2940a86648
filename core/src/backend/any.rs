//! The control path of any device, QP and MR, as enums.
//!
//! A linker keeps every method that is in a vtable. A `match` makes static calls instead, so a
//! program that creates no SRQ, say, does not link the code for one.

use core::any::Any;
use core::time::Duration;

use super::manager::{Inbox, Manager};
use super::*;
use crate::families::{Driver, families};
use crate::hal::{CpuFence, Platform};
use crate::{
    DeviceInfo, Error, Event, Family, Gid, GidEntry, Lid, Path, PortInfo, Profile, QpAttributes,
    QpState, Qpn, Result, Ticks, WindowKind,
};

macro_rules! objects {
    ($($(#[$doc:meta])* $name:ident: $kind:ident { $($feature:literal $family:ident $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        #[allow(missing_docs, private_interfaces, reason = "an adapter only uses `into`")]
        pub enum $name {
            $(#[cfg(feature = $feature)] $family(Owned<$type>),)*
            Foreign(Owned<dyn $kind>),
        }

        impl<T: $kind> From<Owned<T>> for $name {
            fn from(object: Owned<T>) -> Self {
                Self::Foreign(object.into())
            }
        }
    )*};
}

macro_rules! any_control {
    (() $($(#[$doc:meta])* $vis:vis $family:ident $feature:literal $module:ident $rings:tt;)*) => {
        /// A [`Control`]: one of our own drivers, or an adapter's.
        pub(crate) enum AnyControl {
            $(#[cfg(feature = $feature)] $family(Private<<crate::families::$module::$family as Driver>::Control>),)*
            Foreign(Private<dyn Control>),
        }

        objects! {
            /// A [`QpObject`]: one of our own drivers', or an adapter's.
            AnyQp: QpObject { $($feature $family <crate::families::$module::$family as Driver>::Qp,)* }
            /// An [`MrObject`], likewise.
            AnyMr: MrObject { $($feature $family <crate::families::$module::$family as Driver>::Mr,)* }
        }

        impl AnyControl {
            /// Runs that family's [`Driver::open`].
            pub fn open(family: Family, platform: &'static dyn Platform, profile: &Profile) -> Result<(Self, Setup)> {
                match family {
                    $(#[cfg(feature = $feature)] Family::$family => crate::families::$module::$family::open(platform, profile)
                        .map(|(control, setup)| (Self::$family(control), setup)),)*
                    #[allow(unreachable_patterns)]
                    _ => Err(Error::Invalid("this build lacks the card's family")),
                }
            }
        }

        macro_rules! each {
            ($any:expr, $inner:ident => $body:expr) => {
                match $any {
                    $(#[cfg(feature = $feature)] Self::$family($inner) => $body,)*
                    Self::Foreign($inner) => $body,
                }
            };
        }
    };
}

families!(any_control, ());

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        pub(crate) fn $name(&self $(, $argument: $type)*) -> $result {
            each!(self, inner => inner.$name($($argument),*))
        }
    )*};
}

impl AnyControl {
    forward! {
        fn port(port: u8) -> Result<PortInfo>;
        fn max_message_bytes() -> u32;
        fn gid(port: u8, index: u16) -> Result<Option<GidEntry>>;
        fn each_gid(port: u8, len: u16, visit: &mut dyn FnMut(GidEntry, bool)) -> Result<()>;
        fn pkey(port: u8, index: u16) -> Result<u16>;
        fn read_clock() -> Result<Ticks>;
        fn create_pd() -> Result<Owned<dyn Object>>;
        fn placement(spec: &MrSpec) -> Placement;
        fn create_cq(spec: &CqSpec) -> Result<NewCq>;
        fn create_qp(spec: &QpSpec) -> Result<NewQp>;
        fn create_srq(spec: &SrqSpec) -> Result<NewSrq>;
        fn create_address(pd: Id, path: &Path) -> Result<NewAddress>;
        fn create_window(pd: Id, kind: WindowKind) -> Result<NewWindow>;
        fn open_xrc_domain(shared: Option<i32>) -> Result<Owned<dyn Object>>;
        fn open_xrc_receiver(domain: Id, existing: Option<Qpn>) -> Result<Owned<dyn QpObject>>;
        fn service() -> Result<()>;
        fn manager(info: &DeviceInfo) -> Result<Option<Private<dyn Manager>>>;
        fn deliver_to(inbox: Option<&'static dyn Inbox>) -> ();
        fn neighbour(path: &Path, ask: bool) -> Result<Option<Path>>;
        fn next_event() -> Result<Option<Event>>;
        fn wait_for_event(timeout: Duration) -> Result<()>;
        fn has_event() -> bool;
        fn sleep(timeout: Duration) -> ();
        fn watch_interval() -> Duration;
        fn descriptor() -> Option<i32>;
        fn cpu_fence() -> Option<CpuFence>;
        fn firmware() -> Option<&dyn Any>;
        fn shut_down() -> Result<()>;
    }

    /// # Safety
    ///
    /// As for [`Control::register`].
    #[inline]
    pub unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        // SAFETY: the caller's duty is the same.
        unsafe { each!(self, control => control.register(spec)) }
    }
}

impl AnyQp {
    forward! {
        fn id() -> Id;
        fn close() -> Result<()>;
        fn modify(step: &Transition<'_>) -> Result<()>;
        fn query() -> Result<(QpState, QpAttributes)>;
        fn state() -> Result<QpState>;
        fn attach(group: Gid, lid: Lid) -> Result<()>;
        fn detach(group: Gid, lid: Lid) -> Result<()>;
    }
}

impl AnyMr {
    forward! {
        fn close() -> Result<()>;
    }

    /// # Safety
    ///
    /// As for [`MrObject::reregister`].
    pub(crate) unsafe fn reregister(&self, old: &MrSpec, new: &MrSpec) -> Result<Keys> {
        // SAFETY: the caller's duty is the same.
        unsafe { each!(self, region => region.reregister(old, new)) }
    }
}
