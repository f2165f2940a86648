//! Doorbell pacing. A card whose queue of doorbells overflows loses some, so the kernel may ask every
//! process to hold back a share of its doorbells until that queue has room.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bareverbs::Result;
use bareverbs::hal::Mmio;

use super::pages::{self, PacingPage};
use crate::sys::{self, Mapping, Registers};
use crate::uverbs::Session;

/// The longest wait between two looks at the card, and for one doorbell. A card that has gone looks full.
const LONGEST_PAUSE: Duration = Duration::from_micros(128);
const PATIENCE: Duration = Duration::from_millis(100);

/// `bnxt_qplib_db_pacing_data`, which the kernel changes as the load does.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Settings {
    /// How many of 65,536 doorbells look at the card's queue first.
    share: u32,
    /// How full that may be without a wait, and without an alarm unless that is zero.
    wait_above: u32,
    alarm_above: u32,
    depth: u32,
    /// Where the card's register has the room that is left.
    room_mask: u32,
    room_shift: u32,
    register: u32,
}

impl Settings {
    /// Waits while the card's queue is too full. `read` reads its register.
    fn hold_back(&self, mut read: impl FnMut() -> u32, mut raise_alarm: impl FnMut()) {
        let (start, mut pause) = (Instant::now(), Duration::from_micros(1));
        loop {
            let room = (read() & self.room_mask).checked_shr(self.room_shift).unwrap_or(0);
            let (used, now) = (self.depth.saturating_sub(room), Instant::now());
            if used <= self.wait_above || now - start > PATIENCE {
                return;
            }
            if self.alarm_above != 0 && used > self.alarm_above {
                raise_alarm();
            }
            // A sleep would last far longer than the queue takes to drain.
            while now.elapsed() < pause {
                std::hint::spin_loop();
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

/// A doorbell page that has no direct pointer, so that each doorbell comes through here.
pub struct Paced {
    doorbells: Registers,
    settings: Mapping,
    card: Registers,
    /// Spreads the doorbells that look evenly over all.
    turn: AtomicU32,
    session: Arc<Session>,
}

impl Paced {
    pub fn new(session: &Arc<Session>, doorbells: Registers) -> Result<Self> {
        let settings = session
            .map_read_only(pages::offer(session, PacingPage::Settings)?, sys::page_size())?;
        let card = session.map_registers(pages::offer(session, PacingPage::Registers)?)?;
        Ok(Self { doorbells, settings, card, turn: AtomicU32::new(0), session: session.clone() })
    }

    #[cold]
    fn pace(&self) {
        // SAFETY: the page is mapped, and holds the settings.
        let settings = unsafe { self.settings.start().cast::<Settings>().read_volatile() };
        if u32::from((self.turn.fetch_add(1, Relaxed) as u16).reverse_bits()) < settings.share {
            let register = settings.register as usize % self.card.window.size();
            settings.hold_back(
                || self.card.window.read32(register),
                || pages::raise_alarm(&self.session),
            );
        }
    }
}

// SAFETY: every access goes on to the doorbell page, at most later.
unsafe impl Mmio for Paced {
    fn size(&self) -> usize {
        self.doorbells.window.size()
    }

    fn read32(&self, offset: usize) -> u32 {
        self.doorbells.window.read32(offset)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.doorbells.window.write32(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the page is mapped and starts with the share, and the caller answers for the write.
        unsafe {
            if self.settings.start().cast::<u32>().read_volatile() != 0 {
                self.pace();
            }
            self.doorbells.window.write64(offset, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: Settings = Settings {
        share: 1,
        wait_above: 100,
        alarm_above: 900,
        depth: 1000,
        room_mask: 0x3fff_8000,
        room_shift: 15,
        register: 0,
    };

    #[test]
    fn a_doorbell_waits_until_the_cards_queue_has_room_and_a_nearly_full_one_raises_the_alarm() {
        let (mut rooms, mut alarms) = ([50, 899, 900, 0].into_iter(), 0);
        SETTINGS.hold_back(|| rooms.next().unwrap() << 15 | 0xc000_7fff, || alarms += 1);
        assert_eq!((rooms.next(), alarms), (Some(0), 1));
    }

    #[test]
    fn a_queue_that_stays_full_does_not_hold_a_doorbell_for_ever() {
        let mut alarms = 0;
        SETTINGS.hold_back(|| 0, || alarms += 1);
        assert_ne!(alarms, 0);
    }
}
