//! Where MADs wait between the driver's QP1 and the state machine.

use super::messages::Bytes;
use crate::backend::{Lock, Private, Services, manager};
use crate::{GRH_BYTES, Result, Source};

/// Twice what a QP1 holds.
const CAPACITY: usize = 30;

/// A MAD as a port has received it.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub port: u8,
    pub from: Source,
    pub grh: [u8; GRH_BYTES],
    pub mad: Bytes,
}

struct Ring {
    places: Private<[Option<Arrival>]>,
    /// The places that are read and written next.
    next: [usize; 2],
    dropped: u64,
}

pub struct Inbox {
    ring: Lock<Ring>,
    services: Services,
}

impl Inbox {
    pub fn new(services: Services, is_needed: bool) -> Result<Self> {
        let places = services.private.slice(if is_needed { CAPACITY } else { 0 }, |_| None)?;
        Ok(Self { ring: Lock::new(Ring { places, next: [0; 2], dropped: 0 }), services })
    }

    pub fn take(&self) -> Option<Arrival> {
        let Ring { places, next: [read, _], .. } = &mut *self.ring.lock(self.services.clock);
        places.get_mut(*read)?.take().inspect(|_| *read = (*read + 1) % CAPACITY)
    }

    /// How many have found it full.
    pub fn dropped(&self) -> u64 {
        self.ring.lock(self.services.clock).dropped
    }
}

impl manager::Inbox for Inbox {
    fn deliver(&self, port: u8, from: Source, grh: &[u8; GRH_BYTES], mad: &Bytes) {
        let Ring { places, next: [_, write], dropped } = &mut *self.ring.lock(self.services.clock);
        match places.get_mut(*write) {
            Some(place @ None) => {
                *place = Some(Arrival { port, from, grh: *grh, mad: *mad });
                *write = (*write + 1) % CAPACITY;
            }
            _ => *dropped += 1,
        }
    }
}
