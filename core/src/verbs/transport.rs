//! The transports, as types: what one cannot do does not compile.

use core::fmt::Debug;

use crate::Features;
use crate::backend::Service;

mod sealed {
    pub trait Sealed {
        const SERVICE: super::Service;
        const NEEDS: super::Features;
    }
}

/// A transport service.
pub trait Transport: sealed::Sealed + Copy + Debug + Send + Sync + 'static {}
/// A transport with one peer, whose memory it can write.
pub trait Connected: Transport {}
/// A transport whose peer answers, so that it also has reads and atomics.
pub trait Acknowledged: Connected {}
/// A transport whose queue pairs take receives.
pub trait Receiving: Transport {}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident = $service:ident, $needs:expr => $($ability:ident),*;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {}

        impl sealed::Sealed for $name {
            const SERVICE: Service = Service::$service;
            const NEEDS: Features = $needs;
        }
        impl Transport for $name {}
        $(impl $ability for $name {})*
    )*};
}

transports! {
    /// A reliable connection (RC).
    Reliable = Reliable, Features::empty() => Connected, Acknowledged, Receiving;
    /// An unreliable connection (UC): a message arrives whole or not at all.
    Unreliable = Unreliable, Features::UNRELIABLE => Connected, Receiving;
    /// Unreliable datagrams (UD), each of one packet and with its own destination.
    Datagram = Datagram, Features::DATAGRAM => Receiving;
    /// An extended reliable connection, on which each request names the peer's shared receive queue.
    Xrc = XrcSend, Features::XRC => Connected, Acknowledged;
}
