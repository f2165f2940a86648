//! A context's doorbell pages (UARs), and the BlueFlame registers in them.
//!
//! The first page is uncached, and has the doorbells that all queues share. A low-latency QP gets a
//! register of its own in a further page, which combines writes. The kernel keeps those pages until
//! the context ends (`uar_mmap`), so their registers are used again.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use bareverbs::Result;
use bareverbs::backend::mlx5::SendRegister;
use bareverbs::hal::Mmio;
use bareverbs::mlx5::layout::PAGE_BYTES;

use super::abi;
use crate::sys::{self, Registers};
use crate::uverbs::Session;

/// What to map: a page's number has this above its low eight bits, and its higher bits above that.
const UNCACHED_PAGE: u64 = 3;
const FURTHER_PAGE: u64 = 6;
/// A UAR has four registers, of which the kernel counts two for a QP to ask for.
const REGISTERS: usize = 4;
const USABLE_REGISTERS: usize = 2;

fn map(session: &Session, command: u64, index: usize) -> Result<Arc<Registers>> {
    let page = (index as u64 >> 8) << 16 | command << 8 | index as u64 & 0xff;
    session.map_registers(page * sys::page_size() as u64).map(Arc::new)
}

fn window(page: &Registers) -> &'static dyn Mmio {
    // SAFETY: `Uars` keeps its pages in place, and outlives the context and every ring.
    unsafe { &*ptr::from_ref(&page.window) }
}

/// Where register `index` of the further pages lies: its page, its UAR's offset there, and its place
/// in that UAR (Linux, `bfregn_to_uar_index`).
fn locate(index: usize, uars_per_page: usize) -> (usize, usize, usize) {
    let uar = index / USABLE_REGISTERS;
    (uar / uars_per_page, uar % uars_per_page * PAGE_BYTES, index % USABLE_REGISTERS)
}

pub struct Uars {
    first: Arc<Registers>,
    context: abi::Context,
    further: Mutex<Further>,
}

#[derive(Default)]
struct Further {
    pages: Vec<Arc<Registers>>,
    /// How many registers have ever been lent, and those that have come back.
    lent: usize,
    free: Vec<usize>,
}

/// A BlueFlame register, for as long as one QP has it.
pub struct Lease {
    pub index: usize,
    pub register: SendRegister,
    uars: Arc<Uars>,
}

impl Uars {
    pub fn new(session: &Session, context: abi::Context) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            first: map(session, UNCACHED_PAGE, 0)?,
            context,
            further: Mutex::default(),
        }))
    }

    /// The window whose first UAR is that of every CQ.
    pub fn first(&self) -> &'static dyn Mmio {
        window(&self.first)
    }

    /// The doorbell of a QP to which the kernel has given that register (Linux, `adjust_bfregn`).
    pub fn shared(&self, bfreg_index: u32) -> Result<SendRegister> {
        SendRegister::shared(
            self.first(),
            (bfreg_index as usize / REGISTERS).saturating_mul(PAGE_BYTES),
        )
    }

    /// A register for one QP alone, unless there is no BlueFlame or none is left.
    pub fn lease(self: &Arc<Self>, session: &Session) -> Option<Lease> {
        let abi::Context { bf_reg_size, num_dyn_bfregs, num_uars_per_page, .. } = self.context;
        let further = &mut *self.further.lock().unwrap_or_else(PoisonError::into_inner);
        let index = further.free.last().copied().unwrap_or(further.lent);
        (bf_reg_size != 0 && index < num_dyn_bfregs as usize).then_some(())?;
        let (page, uar, place) = locate(index, num_uars_per_page.max(1) as usize);
        if page == further.pages.len() {
            further.pages.push(map(session, FURTHER_PAGE, page).ok()?);
        }
        let register =
            SendRegister::own(window(&further.pages[page]), uar, place, bf_reg_size as usize)?;
        further.lent += usize::from(further.free.pop().is_none());
        Some(Lease { index, register, uars: self.clone() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.uars.further.lock().unwrap_or_else(PoisonError::into_inner).free.push(self.index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_of_64_kib_holds_sixteen_uars_of_two_registers() {
        assert_eq!(
            [0, 3, 31, 32].map(|index| locate(index, 16)),
            [(0, 0, 0), (0, 0x1000, 1), (0, 0xf000, 1), (1, 0, 0)]
        );
        assert_eq!([1, 2].map(|index| locate(index, 1)), [(0, 0, 1), (1, 0, 0)]);
    }
}
