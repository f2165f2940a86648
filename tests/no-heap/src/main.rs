//! Bring-up and traffic in a program that has no global allocator. If the core needed a heap, this
//! would not link.
//!
//! The compiler cannot see that its slot is empty, so all of the driver is kept. Run, it succeeds
//! if the driver says that there is no card.
#![no_std]
#![no_main]

use core::alloc::GlobalAlloc;
use core::ffi::c_int;
use core::hint::black_box;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use bareverbs::hal::{
    BusAddr, Clock, DmaAlloc, MappedRegisters, Mmio, PciConfig, Platform, Region,
};
use bareverbs::{Access, Device, Error, Profile, QpConfig, Request};

#[link(name = "c")]
unsafe extern "C" {
    safe fn abort() -> !;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    abort()
}

struct Board {
    bars: [Option<MappedRegisters>; 6],
    dma: Region,
    private: Region,
    micros: AtomicU32,
}

// SAFETY: the slot is empty, and the two regions are apart.
unsafe impl Platform for Board {
    fn config(&self) -> &dyn PciConfig {
        self
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.get(usize::from(index))?.as_ref()?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        &self.dma
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        &self.private
    }

    fn clock(&self) -> &dyn Clock {
        self
    }
}

// SAFETY: it reaches no function at all.
unsafe impl PciConfig for Board {
    fn read32(&self, _: u16) -> u32 {
        black_box(u32::MAX)
    }

    unsafe fn write32(&self, _: u16, _: u32) {}
}

impl Clock for Board {
    fn now(&self) -> Duration {
        Duration::from_micros(self.micros.load(Ordering::Relaxed).into())
    }

    fn pause(&self, _: Duration) {
        self.micros.fetch_add(1, Ordering::Relaxed);
    }
}

/// Writes through a queue pair that is connected to itself.
fn run(board: Board) -> Result<bool, Error> {
    const PATIENCE: Duration = Duration::from_secs(10);
    let device = Device::open_with(board, &Profile::small())?;
    device.wait_until_active(1, PATIENCE)?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(32)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
    qp.connect(&qp.endpoint()?)?;
    let (mut pool, target) = (pd.create_pool(2, 64)?, pd.expose(64, Access::REMOTE_WRITE)?);

    qp.post_recv(0, pool.take()?)?;
    qp.post_send(Request::write_with_immediate(pool.take_with(b"hello")?, target.remote(), 7))?;
    cq.wait(PATIENCE)?.check()?;
    cq.wait(PATIENCE)?.check()?;
    let mut written = [0; 5];
    target.read(0, &mut written)?;
    Ok(&written == b"hello")
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    static mut MEMORY: [[MaybeUninit<u8>; 65536]; 2] = [[MaybeUninit::uninit(); 65536]; 2];
    // SAFETY: `main` runs once, and nothing else names the memory.
    let [dma, private] = unsafe { &mut *black_box(&raw mut MEMORY) };
    let bus = BusAddr(dma.as_ptr().addr() as u64);
    // SAFETY: no card exists.
    let dma = unsafe { Region::for_dma(dma, bus, 4096) };
    let board = Board {
        bars: Default::default(),
        dma,
        private: Region::private(private),
        micros: AtomicU32::new(0),
    };
    (run(black_box(board)) != Err(Error::DeviceGone)).into()
}
