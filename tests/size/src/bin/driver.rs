//! All that a program with one reliable connection links, and next to nothing else.
//!
//! It is measured and never run. The board and the peer come from outside, so the compiler can
//! leave out no part of the driver.
#![no_std]
#![no_main]

use core::alloc::GlobalAlloc;
use core::hint::black_box;
use core::time::Duration;

use bareverbs::hal::{
    Clock, DmaAlloc, Interrupt, MappedRegisters, Mmio, PciConfig, Platform, Region,
};
use bareverbs::{Access, Device, Endpoint, Profile, QpConfig, Remote, Request, Result};

const PATIENCE: Duration = Duration::from_secs(10);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

struct Board {
    config: &'static dyn PciConfig,
    clock: &'static dyn Clock,
    bars: &'static [Option<MappedRegisters>],
    dma: &'static Region,
    private: &'static Region,
    interrupt: Interrupt,
}

// SAFETY: the image is never run.
unsafe impl Platform for Board {
    fn config(&self) -> &dyn PciConfig {
        self.config
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.get(usize::from(index))?.as_ref()?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self.dma
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.private
    }

    fn clock(&self) -> &dyn Clock {
        self.clock
    }

    fn interrupt(&self) -> Interrupt {
        self.interrupt
    }
}

/// Gives a peer our endpoint and memory, and returns its own.
type Trade = fn(&Endpoint, Remote) -> (Endpoint, Remote);

#[unsafe(no_mangle)]
fn _start(board: Board, profile: &Profile, trade: Trade) -> Result<()> {
    let device = Device::open_with(board, profile)?;
    device.wait_until_active(1, PATIENCE)?;
    talk(&device, trade)?;
    Ok(device.close()?)
}

fn talk(device: &Device, trade: Trade) -> Result<()> {
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(32)?);
    let (mut pool, memory) = (pd.create_pool(8, 64)?, pd.expose(64, Access::REMOTE)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
    let (peer, remote) = trade(&qp.endpoint()?, memory.remote());
    qp.connect(&peer)?;

    qp.post_recv(0, pool.take()?)?;
    // The compiler has to allow for any kind of request.
    qp.post_send(black_box(Request::write(pool.take()?, remote)))?;
    cq.wait(PATIENCE)?.check()?;
    while cq.poll()?.is_none() {
        device.service()?;
        black_box(device.next_event()?);
    }
    Ok(qp.close(&mut cq)?)
}
