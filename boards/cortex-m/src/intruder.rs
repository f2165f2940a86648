//! An interrupt that comes at the worst moment: behind every store to a doorbell, first halves
//! included. Its handler rings doorbells itself, and makes every call that a handler may make.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use bareverbs::{Cq, Device, Notify, Result};
use bareverbs_traffic::Failure;
use cortex_m::peripheral::SCB;
use spin::mutex::SpinMutex;

static QUEUES: SpinMutex<Option<[Cq; 2]>> = SpinMutex::new(None);
static ACTIVE: AtomicBool = AtomicBool::new(false);
static VISITS: AtomicU32 = AtomicU32::new(0);

/// Runs the traffic under those interrupts.
pub fn check([a, b]: [&Device; 2]) -> Result<(), Failure> {
    install(a, b)?;
    ACTIVE.store(true, Relaxed);
    let result =
        arm_often(a).map_err(Failure::from).and_then(|()| bareverbs_traffic::between(a, b));
    ACTIVE.store(false, Relaxed);
    *QUEUES.lock() = None;
    result?;
    let visits = VISITS.load(Relaxed);
    defmt::assert!(visits != 0);
    defmt::println!("intruded: {} times", visits);
    Ok(())
}

#[inline(never)]
fn install(a: &Device, b: &Device) -> Result<()> {
    *QUEUES.lock() = Some([a.create_cq(1)?, b.create_cq(1)?]);
    Ok(())
}

/// Arming is the only doorbell of mlx4 that has 64 bits.
#[inline(never)]
fn arm_often(device: &Device) -> Result<()> {
    let mut cq = device.create_cq(1)?;
    (0..16).try_for_each(|_| cq.arm(Notify::Any))
}

/// Raises the interrupt, if the check is running.
pub fn provoke() -> bool {
    ACTIVE.load(Relaxed).then(SCB::set_pendsv).is_some()
}

#[cortex_m_rt::exception]
fn PendSV() {
    let visit = |cq: &mut Cq| {
        cq.device().next_event()?;
        cq.take_event()?;
        cq.arm(Notify::Any)
    };
    defmt::unwrap!(QUEUES.lock().iter_mut().flatten().try_for_each(visit));
    VISITS.fetch_add(1, Relaxed);
}
