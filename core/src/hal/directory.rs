//! How the processes of a shared fabric find each other's listeners.

use core::net::IpAddr;

use crate::Gid;

/// What has come of [`Directory::publish`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    /// Others find it now.
    Yes,
    /// Another card has that service.
    InUse,
    /// This card has as many as it may, which is this number.
    Full(u32),
}

/// The listeners of the cards that share one host's IP addresses, by their service IDs. Only our own
/// software cards have one, and it may change in any release.
pub trait Directory: Send + Sync {
    /// Whether the host has that address.
    fn is_local(&self, address: IpAddr) -> bool;
    /// Says that the port with that GID has a listener.
    fn publish(&self, service: u32, gid: Gid) -> Published;
    /// Undoes that.
    fn withdraw(&self, service: u32);
    /// The GID of a listener's port.
    fn find(&self, service: u32) -> Option<Gid>;
}
