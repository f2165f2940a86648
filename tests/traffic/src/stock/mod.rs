//! The other end of librdmacm's example programs. The rigs give those the counts and sizes here.

mod end;
mod programs;

use core::time::Duration;

use bareverbs::connect::{Address, Config, Listener};
use bareverbs::{Datagram, Device, Result};
pub use end::End;

/// Long enough for an emulated CPU on a busy host, and for Linux's 4 s between tries.
pub const PATIENCE: Duration = Duration::from_secs(100);

/// A stock program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[allow(missing_docs, reason = "each has the program's name")]
pub enum Program {
    Rping,
    Ucmatose,
    RdmaServer,
    Udaddy,
}

/// One end, before it has met the other.
#[derive(Debug)]
pub enum Role {
    /// It connects to that address, or looks for a datagram service there.
    Client(Address, Config),
    /// It takes connections.
    Server(Listener),
    /// It is a datagram service.
    Service(Listener<Datagram>),
}

impl Program {
    /// Starts to listen as the program's server.
    pub fn listen(self, device: &Device, address: Address, config: Config) -> Result<Role> {
        match self {
            Self::Udaddy => device.listen_datagram(address, config).map(Role::Service),
            _ => device.listen(address, config).map(Role::Server),
        }
    }

    /// Plays one end against the program, and returns the other end's address.
    pub fn play(self, device: &Device, role: &mut Role) -> Result<Address> {
        match self {
            Self::Rping => programs::rping(device, role),
            Self::Ucmatose => programs::ucmatose(device, role),
            Self::RdmaServer => programs::rdma_server(device, role),
            Self::Udaddy => programs::udaddy(device, role),
        }
    }
}
