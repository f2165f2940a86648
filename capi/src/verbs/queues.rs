//! A QP's three parts, whose transport is a type for us and a number for C.

use bareverbs::raw::{self, QueuePair, RecvQueue, SendQueue};
use bareverbs::{Datagram, QpControl, Reliable, Transport, Unreliable, Xrc, XrcReceiver};

use crate::call::Result;

macro_rules! parts {
    ($($(#[$doc:meta])* $name:ident: $type:ident $(, $more:ident($extra:ty))?;)*) => {$(
        $(#[$doc])*
        #[derive(Default)]
        #[repr(u8)]
        pub enum $name {
            Rc($type<Reliable>),
            Uc($type<Unreliable>),
            Ud($type<Datagram>),
            Xrc($type<Xrc>),
            $($more($extra),)?
            /// The QP has been destroyed, or has no such part.
            #[default]
            None,
        }
    )*};
}

parts! {
    Sends: SendQueue;
    Receives: RecvQueue;
    Control: QpControl, XrcReceiver(XrcReceiver);
}

/// Evaluates an expression with the `QpControl`, of whichever transport.
macro_rules! with_control {
    ($control:expr, $it:ident => $work:expr) => {
        match $control {
            Control::Rc($it) => Ok($work),
            Control::Uc($it) => Ok($work),
            Control::Ud($it) => Ok($work),
            Control::Xrc($it) => Ok($work),
            Control::XrcReceiver($it) => Ok($work),
            Control::None => Err($crate::object::destroyed("QP")),
        }
    };
}
pub(super) use with_control;

pub type Parts = (Sends, Receives, Control);

/// A transport, and the variants that it has.
pub trait Variant: Transport {
    fn split(qp: QueuePair<Self>) -> Parts;
}

macro_rules! variants {
    ($($type:ident: $variant:ident),*) => {
        $(impl Variant for $type {
            fn split(qp: QueuePair<Self>) -> Parts {
                let (sends, receives, control) = qp.split();
                (Sends::$variant(sends), Receives::$variant(receives), Control::$variant(control))
            }
        })*

        /// Resets a QP that has queues, and with `destroys` also destroys it. What is left comes back.
        pub fn stop(parts: Parts, cqs: bareverbs::Cqs<'_, raw::Raw>, destroys: bool) -> (Parts, Result<()>) {
            match parts {
                $((Sends::$variant(sends), Receives::$variant(receives), Control::$variant(control)) => {
                    let mut qp = QueuePair::join(sends, receives, control).expect("they were split from one QP");
                    let (left, outcome) = match destroys {
                        true => qp.close(cqs).map_or_else(|it| (Some(it.handle), Err(it.error)), |()| (None, Ok(()))),
                        false => {
                            let outcome = qp.reset(cqs);
                            (Some(qp), outcome)
                        }
                    };
                    (left.map(Variant::split).unwrap_or_default(), outcome.map_err(Into::into))
                })*
                parts => (parts, Ok(())),
            }
        }
    };
}

variants!(Reliable: Rc, Unreliable: Uc, Datagram: Ud, Xrc: Xrc);
