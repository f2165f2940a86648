//! Futures under embassy's executor. The CPU sleeps whenever no task is ready, until the card interrupts.

use core::future::poll_fn;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::task::Poll;
use core::time::Duration;

use atomic_waker::AtomicWaker;
use bareverbs::{Device, QpAttributes, QpConfig, Reactor, Request, Result};
use defmt::{Display2Format, assert_eq, println, unwrap};
use embassy_executor::raw::Executor;

use crate::connection::{RNR_TIMER, TRIES, WAKES_WANTED, interrupts};
use crate::{Board, PATIENCE};

static IS_PENDED: AtomicBool = AtomicBool::new(false);
static IS_DONE: AtomicBool = AtomicBool::new(false);
/// How long the reactor wants to sleep, in microseconds, and its task.
static NAP: (AtomicU32, AtomicWaker) = (AtomicU32::new(0), AtomicWaker::new());
/// How many sleeps an interrupt has ended.
static WAKES: AtomicU32 = AtomicU32::new(0);

#[unsafe(export_name = "__pender")]
fn pend(_: *mut ()) {
    IS_PENDED.store(true, Relaxed);
}

/// # Safety
///
/// It is called once.
#[inline(never)]
pub unsafe fn check<B: Board>(device: &Device) -> Result<()> {
    static mut EXECUTOR: MaybeUninit<Executor> = MaybeUninit::uninit();
    if !interrupts(device, B::WIRING) {
        return Ok(());
    }
    let place = &raw mut EXECUTOR;
    // SAFETY: nothing else names the static.
    let executor = &*unsafe { (*place).write(Executor::new(core::ptr::null_mut())) };
    executor.spawner().spawn(unwrap!(react(device.reactor()?).ok()));
    executor.spawner().spawn(unwrap!(talk(device.clone()).ok()));
    let (end, mut sleeps) = (B::now() + PATIENCE, 0);
    loop {
        while IS_PENDED.swap(false, Relaxed) {
            // SAFETY: no task polls the executor.
            unsafe { executor.poll() };
        }
        defmt::assert!(B::now() < end, "the tasks have not ended");
        let Some(reactor) = NAP.1.take() else { break };
        let was_interrupted = B::sleep(Duration::from_micros(NAP.0.load(Relaxed).into()));
        WAKES.fetch_add(was_interrupted.into(), Relaxed);
        sleeps += 1;
        reactor.wake();
    }
    defmt::assert!(IS_DONE.load(Relaxed));
    println!("embassy: {} sleeps, {} ended by an interrupt", sleeps, WAKES.load(Relaxed));
    Ok(())
}

#[embassy_executor::task]
async fn react(mut reactor: Reactor) {
    while !IS_DONE.load(Relaxed) {
        let time =
            reactor.turn().unwrap_or_else(|error| defmt::panic!("{}", Display2Format(&error)));
        NAP.0.store(time.as_micros().max(1) as u32, Relaxed);
        let mut has_slept = false;
        poll_fn(|context| match core::mem::replace(&mut has_slept, true) {
            true => Poll::Ready(()),
            false => (NAP.1.register(context.waker()), Poll::Pending).1,
        })
        .await;
    }
}

#[embassy_executor::task]
async fn talk(device: Device) {
    send_late(&device).await.unwrap_or_else(|error| defmt::panic!("{}", Display2Format(&error)));
    IS_DONE.store(true, Relaxed);
}

/// Sends before there is a receive, so that the completions come when the CPU is asleep.
async fn send_late(device: &Device) -> Result<()> {
    let (pd, mut sends, mut receives) =
        (device.create_pd()?, device.create_cq(31)?, device.create_cq(31)?);
    let (mut qp, mut pool) =
        (pd.create_qp(&sends, &receives, QpConfig::reliable())?, pd.create_pool(2, 8)?);
    qp.connect_with(&qp.endpoint()?, &QpAttributes::new().rnr_timer(RNR_TIMER))?;
    let mut woken = 0;
    for _ in 0..TRIES {
        let before = WAKES.load(Relaxed);
        qp.post_send(Request::send(pool.take_with(b"wake")?))?;
        qp.post_recv(0, pool.next().await)?;
        assert_eq!(receives.next().await?.success()?.data(), &b"wake"[..]);
        sends.next().await?.check()?;
        woken += u32::from(WAKES.load(Relaxed) != before);
        if woken == WAKES_WANTED {
            return Ok(());
        }
    }
    defmt::panic!("an interrupt ended only {} of {} waits", woken, TRIES);
}
