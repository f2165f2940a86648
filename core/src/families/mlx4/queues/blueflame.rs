//! BlueFlame registers, each leased to one send queue so that using it takes no lock.

use super::BlueFlamePage;
use crate::backend::{Counted, Doorbell};
use crate::families::mellanox::push::Register;
use crate::families::mlx4::layout::WQE_BLOCK;
use crate::sync::{AcqRel, Acquire, AtomicU32, Release};

#[derive(Debug)]
pub(super) struct BlueFlame {
    first: Doorbell,
    register_bytes: usize,
    /// One bit for each register that is not leased.
    free: AtomicU32,
}

impl BlueFlame {
    /// `None` if the figures describe no registers that fit the page's window.
    pub fn new(page: BlueFlamePage) -> Option<Self> {
        let (register_bytes, registers) =
            (page.register_bytes as usize, page.registers.min(u32::BITS));
        if !register_bytes.is_power_of_two() || register_bytes < 2 * WQE_BLOCK || registers == 0 {
            return None;
        }
        let first = Doorbell::new(
            page.page.window,
            page.page.offset,
            register_bytes.checked_mul(registers as usize)?,
        )?;
        Some(Self {
            first,
            register_bytes,
            free: AtomicU32::new(u32::MAX >> (u32::BITS - registers)),
        })
    }
}

#[derive(Debug)]
pub(super) struct Lease {
    page: Counted<BlueFlame>,
    index: u32,
}

impl Lease {
    /// The lowest free register, if there is one.
    pub fn take(page: &Counted<BlueFlame>) -> Option<Self> {
        let free = page
            .free
            .fetch_update(AcqRel, Acquire, |free| Some(free & free.checked_sub(1)?))
            .ok()?;
        Some(Self { page: page.clone(), index: free.trailing_zeros() })
    }

    pub fn register(&self) -> Register {
        let bytes = self.page.register_bytes;
        // SAFETY: `BlueFlame::new` checked the size, and that the window holds every register.
        unsafe { Register::new(self.page.first.add(self.index as usize * bytes), bytes / 2) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.page.free.fetch_or(1 << self.index, Release);
    }
}
