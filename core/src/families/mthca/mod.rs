//! Mellanox InfiniHost: Tavor, which has its own memory, and the mem-free Arbel and Sinai.
//!
//! Each ring is written once, with the variant as a constant: a queue has its variant's code from
//! the moment that it is created.

mod completion;
pub(crate) mod firmware;
pub mod layout;
pub(crate) mod queues;
mod recv;
mod send;
mod shared;

pub use crate::families::hcr::firmware::raw::Command;

macro_rules! variants {
    ($($module:ident = $arbel:literal),*) => {$(
        pub(crate) mod $module {
            pub type SendRing = super::send::SendRing<$arbel>;
            pub type RecvRing = super::recv::RecvRing<$arbel>;
            pub type SharedRing = super::shared::SharedRing<$arbel>;
            pub type CompletionRing = super::completion::CompletionRing<$arbel>;
        }
    )*};
}
variants!(tavor = false, arbel = true);
