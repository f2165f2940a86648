//! Keeps the verbs that few programs use out of the images of those that do not.
//!
//! A linker keeps every method that is in a vtable. So our own drivers hand out their objects
//! inside [`Lean`], which passes on only the common verbs, and the rare ones are called through
//! [`in_full`], which looks inside.

use core::time::Duration;

use crate::backend::{
    Control, CqObject, CqSpec, Id, MrObject, MrSpec, NewCq, NewMr, NewQp, Object, Owned, QpObject,
    QpSpec, Transition,
};
use crate::{Event, GidEntry, PortInfo, QpAttributes, QpState, Result};

/// An object, without its rare verbs. Each family names the types that it wraps in its module `lean`.
pub struct Lean<T>(pub T);

/// Runs an expression on what a `dyn Control`, `QpObject`, `CqObject` or `MrObject` really is.
macro_rules! in_full {
    ($kind:ident, $object:expr, $name:ident => $body:expr) => {
        $crate::driver::lean::in_full!($kind, $object, $name => $body; "mlx4" mlx4, "mthca" mthca, "bnxt_re" bnxt_re)
    };
    ($kind:ident, $object:expr, $name:ident => $body:expr; $($feature:literal $family:ident),*) => {
        'found: {
            let object: &dyn $crate::backend::$kind = $object;
            $(
                #[cfg(feature = $feature)]
                if let Some($crate::driver::lean::Lean::<$crate::$family::firmware::lean::$kind>($name)) =
                    (object as &dyn core::any::Any).downcast_ref()
                {
                    #[allow(unused_imports)]
                    use $crate::backend::$kind as _;
                    break 'found $body;
                }
            )*
            let $name = object;
            $body
        }
    };
}
pub(crate) use in_full;

macro_rules! passed_on {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $result {
            self.0.$name($($argument),*)
        }
    )*};
}

// SAFETY: each verb is the inner one's, or is refused.
unsafe impl<T: Control> Control for Lean<T> {
    passed_on! {
        fn port(port: u8) -> Result<PortInfo>;
        fn max_message_bytes() -> u32;
        fn gid(port: u8, index: u16) -> Result<Option<GidEntry>>;
        fn pkey(port: u8, index: u16) -> Result<u16>;
        fn create_pd() -> Result<Owned<dyn Object>>;
        fn create_cq(spec: &CqSpec) -> Result<NewCq>;
        fn create_qp(spec: &QpSpec) -> Result<NewQp>;
        fn service() -> Result<()>;
        fn next_event() -> Result<Option<Event>>;
        fn wait_for_event(timeout: Duration) -> Result<()>;
        fn shut_down() -> Result<()>;
    }

    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.0.register(spec) }
    }
}

impl<T: Object> Object for Lean<T> {
    passed_on! {
        fn id() -> Id;
        fn destroy() -> Result<()>;
    }
}

impl<T: MrObject> MrObject for Lean<T> {}

impl<T: CqObject> CqObject for Lean<T> {
    passed_on! {
        fn take_events() -> Result<u32>;
        fn watch(is_watched: bool) -> ();
        fn raise() -> ();
        fn wait(timeout: Duration) -> Result<()>;
    }
}

impl<T: QpObject> QpObject for Lean<T> {
    passed_on! {
        fn modify(step: &Transition<'_>) -> Result<()>;
        fn state() -> Result<QpState>;
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        Err(crate::Error::Invalid("a query must be made in full"))
    }
}
