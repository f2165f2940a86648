//! Checks that a card's interrupt wakes the CPU.

use core::sync::atomic::Ordering::Relaxed;

use bareverbs::{Device, Family, Notify, QpAttributes, QpConfig, Request, Result};

use crate::card::WAKES;
use crate::{PATIENCE, Wiring};

/// 20 ms before a send is tried again on a peer that had no receive.
const RNR_TIMER: u8 = 22;
const WANTED: u32 = 5;
/// On a busy host, a send may complete before the CPU has gone to sleep.
const TRIES: u32 = 50;

/// A send that finds no receive completes 20 ms later, when the CPU is asleep. A lost interrupt
/// would only slow that wait, so this counts the sleeps that an interrupt ended.
#[inline(never)]
pub fn check(wiring: Wiring, from: &Device, to: &Device) -> Result<()> {
    // A Broadcom card has no pin.
    if wiring == Wiring::None || wiring == Wiring::Pin && from.info().family == Family::BnxtRe {
        return Ok(());
    }
    let (from_pd, to_pd) = (from.create_pd()?, to.create_pd()?);
    let (mut sends, mut receives) = (from.create_cq(32)?, to.create_cq(32)?);
    let mut sender = from_pd.create_qp(&sends, &sends, QpConfig::reliable().inline_bytes(4))?;
    let mut receiver = to_pd.create_qp(&receives, &receives, QpConfig::reliable())?;
    let mut pool = to_pd.create_pool(1, 4)?;
    sender.connect(&receiver.endpoint()?)?;
    receiver.connect_with(&sender.endpoint()?, &QpAttributes::new().rnr_timer(RNR_TIMER))?;

    let mut woken = 0;
    for _ in 0..TRIES {
        sends.arm(Notify::Any)?;
        sender.post_send(Request::send(b"wake"))?;
        // This reads a register, so the card has seen the send before there is a receive.
        from.service()?;
        receiver.post_recv(0, pool.take()?)?;
        let before = WAKES.load(Relaxed);
        sends.wait_for_event(PATIENCE)?;
        woken += u32::from(WAKES.load(Relaxed) != before);
        defmt::expect!(sends.poll()?, "an event came with no completion").check()?;
        defmt::assert_eq!(receives.wait(PATIENCE)?.success()?.data(), &b"wake"[..]);
        if woken == WANTED {
            defmt::println!("woken: {} times", woken);
            return Ok(());
        }
    }
    defmt::panic!("an interrupt ended only {} of {} waits", woken, TRIES);
}
