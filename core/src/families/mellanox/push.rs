//! BlueFlame: writing a whole WQE to the card, which saves it a fetch and stands for the doorbell.

use core::ptr::NonNull;

use crate::hal::barrier;
use crate::memory::Doorbell;

/// The card assembles a WQE from ascending stores of one width, in whole blocks of this size.
const BLOCK: usize = 64;

/// The widest store that is sure to be one access.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
type Word = core::arch::x86_64::__m128i;
#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
type Word = u64;

/// A BlueFlame register. Its two halves are written in turn.
#[derive(Clone, Copy, Debug)]
pub struct Register {
    /// The half to write next, if plain stores of 64 bits reach it.
    direct: Option<NonNull<u8>>,
    /// The bits in which the other half's address differs.
    flip: usize,
    /// The size of a half. It is zero for a doorbell that takes no WQE.
    pub half: usize,
    start: Doorbell,
    /// Without `direct`, the offset of the half to write next.
    turn: usize,
}

impl Register {
    /// # Safety
    ///
    /// Both halves are in the doorbell's window, and are whole blocks.
    pub unsafe fn new(start: Doorbell, half: usize) -> Self {
        let direct = start.direct().filter(|_| cfg!(target_pointer_width = "64"));
        let first = direct.map_or(0, |first| first.addr().get());
        Self { direct, flip: first ^ (first + half), half, start, turn: 0 }
    }

    /// The half whose turn it is, if plain stores reach it.
    #[inline(always)]
    fn take_direct(&mut self) -> Option<NonNull<u8>> {
        let half = self.direct?;
        // SAFETY: that is the other half, which is in the same window.
        self.direct =
            Some(unsafe { NonNull::new_unchecked(half.as_ptr().map_addr(|it| it ^ self.flip)) });
        Some(half)
    }

    /// Rings with a WQE's first eight bytes, or pushes its one `block`, if that takes no call.
    ///
    /// # Safety
    ///
    /// All that the card may then run is sound, and the block is live.
    #[inline(always)]
    #[allow(dead_code, reason = "not every family rings through its register")]
    pub unsafe fn try_ring(&mut self, ringing: u64, block: Option<NonNull<u8>>) -> bool {
        // SAFETY: the caller's duty covers it.
        unsafe {
            match (self.direct, block) {
                (Some(doorbell), _) if self.flip == 0 => doorbell.cast().write_volatile(ringing),
                (Some(_), Some(block)) => self.push(block, BLOCK),
                _ => return false,
            }
        }
        true
    }

    /// # Safety
    ///
    /// All that the card may then run is sound.
    #[allow(dead_code, reason = "not every family rings through its register")]
    pub unsafe fn ring(&mut self, ringing: u64) {
        let is_combined = self.half != 0;
        is_combined.then(barrier::flush_combined);
        // SAFETY: the caller's duty covers it.
        unsafe {
            match self.take_direct() {
                Some(half) => half.cast().write_volatile(ringing),
                None => self.write_by_calls(&[ringing]),
            }
        }
        is_combined.then(barrier::flush_combined);
    }

    /// # Safety
    ///
    /// The WQE at `entry` is live and sound, and fits a half. It may be read up to a block's end.
    #[inline(always)]
    pub unsafe fn push(&mut self, entry: NonNull<u8>, bytes: usize) {
        let half = self.take_direct();
        barrier::flush_combined();
        // SAFETY: the caller's duty covers it.
        unsafe {
            match half {
                Some(to) => {
                    let mut block = 0;
                    loop {
                        let (from, to) =
                            (entry.add(block).cast::<Word>(), to.add(block).cast::<Word>());
                        for word in 0..BLOCK / size_of::<Word>() {
                            to.add(word).write_volatile(from.add(word).read());
                        }
                        block += BLOCK;
                        if block >= bytes {
                            break;
                        }
                    }
                }
                None => {
                    let words = bytes.next_multiple_of(BLOCK) / size_of::<u64>();
                    self.write_by_calls(
                        NonNull::slice_from_raw_parts(entry.cast(), words).as_ref(),
                    );
                }
            }
        }
        barrier::flush_combined();
    }

    /// It is as unsafe as `push`.
    #[cold]
    unsafe fn write_by_calls(&mut self, words: &[u64]) {
        let turn = self.turn;
        self.turn ^= self.half;
        for (index, word) in words.iter().enumerate() {
            // SAFETY: `new`'s caller vouches for both halves, and the words fit one.
            unsafe { self.start.add(turn + size_of::<u64>() * index).write64(word.to_ne_bytes()) };
        }
    }
}
