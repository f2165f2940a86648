//! What an ordinary program does with one connection, here from a queue pair to itself. It sets the
//! figure for the stack, and checks that the card's interrupt wakes the CPU.

use core::sync::atomic::Ordering::Relaxed;

use bareverbs::{
    Access, Completion, Cq, Device, Exposed, Family, Notify, Pool, QpAttributes, QpConfig,
    QueuePair, Request, Result,
};
use defmt::{assert_eq, println};

use crate::card::WAKES;
use crate::{PATIENCE, Wiring};

/// 20 ms before a send is tried again on a peer that had no receive.
pub const RNR_TIMER: u8 = 22;
pub const WAKES_WANTED: u32 = 5;
/// On a busy host, a send may complete before the CPU has gone to sleep.
pub const TRIES: u32 = 50;

#[inline(never)]
pub fn check(device: &Device, wiring: Wiring) -> Result<()> {
    let (pd, mut sends, mut receives) =
        (device.create_pd()?, device.create_cq(31)?, device.create_cq(31)?);
    let mut qp = pd.create_qp(&sends, &receives, QpConfig::reliable())?;
    connect(&qp)?;
    let mut pool = pd.create_pool(2, 8)?;
    reach(&mut qp, &mut sends, &mut pool, &pd.expose(8, Access::REMOTE)?)?;

    let mut woken = 0;
    for _ in 0..TRIES {
        woken += u32::from(send_late(&mut qp, &mut sends, &mut pool)?);
        assert_eq!(receives.wait(PATIENCE)?.success()?.data(), &b"wake"[..]);
        if !interrupts(device, wiring) {
            return Ok(());
        } else if woken == WAKES_WANTED {
            println!("woken: {} times", woken);
            return Ok(());
        }
    }
    defmt::panic!("an interrupt ended only {} of {} waits", woken, TRIES);
}

/// Whether the card's interrupt reaches the CPU. Some cards have no pin.
pub fn interrupts(device: &Device, wiring: Wiring) -> bool {
    let has_pin = !matches!(device.info().family, Family::BnxtRe | Family::Mlx5);
    wiring != Wiring::None && (wiring != Wiring::Pin || has_pin)
}

#[inline(never)]
fn connect(qp: &QueuePair) -> Result<()> {
    qp.connect_with(&qp.endpoint()?, &QpAttributes::new().rnr_timer(RNR_TIMER))
}

/// Writes a number, adds to it, and reads it back.
#[inline(never)]
fn reach(qp: &mut QueuePair, cq: &mut Cq, pool: &mut Pool, word: &Exposed) -> Result<()> {
    let mut perform = |request| -> Result<Completion> {
        qp.post_send(request)?;
        cq.wait(PATIENCE)?.success()
    };
    perform(Request::write(pool.take_with(&40u64.to_ne_bytes())?, word.remote()))?;
    perform(Request::fetch_add(pool.take_with(&[0; 8])?, word.remote(), 2))?;
    let read = perform(Request::read(pool.take_with(&[0; 8])?, word.remote()))?;
    assert_eq!(read.data(), &42u64.to_ne_bytes()[..]);
    Ok(())
}

/// Sends before there is a receive, so that the completion comes when the CPU is asleep. A lost
/// interrupt would only slow that wait, so this tells whether an interrupt ended the sleep.
#[inline(never)]
fn send_late(qp: &mut QueuePair, cq: &mut Cq, pool: &mut Pool) -> Result<bool> {
    cq.take_event()?;
    cq.arm(Notify::Any)?;
    qp.post_send(Request::send(pool.take_with(b"wake")?))?;
    qp.post_recv(0, pool.take()?)?;
    let before = WAKES.load(Relaxed);
    cq.wait_for_event(PATIENCE)?;
    let woken = WAKES.load(Relaxed) != before;
    cq.wait(PATIENCE)?.check().map(|()| woken)
}
