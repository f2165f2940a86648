//! A register window, laid over ordinary memory so that what it does can be seen.

use core::ptr::NonNull;

use super::{Checked, Rule};
use crate::hal::Mmio;

const WINDOW: usize = 64;
/// Enough on each side for a window that takes offsets for indices of words to stay inside.
const MARGIN: usize = 8 * WINDOW;
const ALL: usize = MARGIN + WINDOW + MARGIN;
/// No two of its bytes are equal, and all are above every byte of the background.
const VALUE: u64 = 0xf8e7_d6c5_b4a3_9281;

#[repr(align(64))]
struct Scratch([u8; ALL]);

/// The scratch memory, reached only through the pointer that the window has too.
struct Memory(NonNull<[u8; ALL]>);

impl Memory {
    /// Fills it with a background that depends on `seed`, and returns a copy.
    fn paint(&self, seed: usize) -> [u8; ALL] {
        let bytes = core::array::from_fn(|index| ((index + seed) % 127) as u8);
        // SAFETY: the scratch memory outlives this value, and no reference to it is in use.
        unsafe { self.0.write_volatile(bytes) };
        bytes
    }

    fn read(&self) -> [u8; ALL] {
        // SAFETY: as above.
        unsafe { self.0.read_volatile() }
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Compares two values of `width` bytes, and tells a wrong byte order from other mistakes.
fn same(rule: Rule, width: usize, expected: u64, found: u64) -> Checked {
    let is_swapped = found == expected.swap_bytes() >> (64 - 8 * width);
    if is_swapped { Rule::ByteOrder } else { rule }.equal(expected, found)
}

/// Checks the offsets, byte order, width and bounds of an [`Mmio`]'s accesses.
///
/// `window` makes one over the `size` bytes of ordinary memory at `base`, as it would over a BAR.
/// That memory is valid until the window is dropped. It takes about 4 KiB of stack.
///
/// Memory shows which bytes an access changes, but not whether it came in pieces or rewrote its
/// neighbours unchanged. A software card sees that too, and names it as a violation.
pub fn mmio<M: Mmio>(window: impl FnOnce(NonNull<u8>, usize) -> M) -> Checked {
    let mut scratch = Scratch([0; ALL]);
    let memory = Memory(NonNull::from(&mut scratch.0));
    // SAFETY: the window is inside the scratch memory.
    let base = unsafe { memory.0.cast::<u8>().add(MARGIN) };
    check(&window(base, WINDOW), base, &memory)
}

fn check(window: &dyn Mmio, base: NonNull<u8>, memory: &Memory) -> Checked {
    Rule::WindowSize.equal(WINDOW as u64, window.size() as u64)?;
    let address = |pointer: NonNull<u8>| pointer.addr().get() as u64;
    Rule::DirectPointer.equal(address(base), address(window.direct().unwrap_or(base)))?;

    for (seed, offset) in (0..WINDOW).step_by(4).flat_map(|offset| [(0, offset), (1, offset)]) {
        let expected = number(&memory.paint(seed)[MARGIN + offset..][..4]);
        same(Rule::ReadValue, 4, expected, window.read32(offset).into())?;
    }
    Rule::PastTheEnd.equal(u32::MAX, window.read32(WINDOW))?;

    for width in [4, 8] {
        for offset in (0..=WINDOW).step_by(width) {
            let before = memory.paint(offset);
            // SAFETY: no device is behind the window.
            unsafe {
                match width {
                    4 => window.write32(offset, VALUE as u32),
                    _ => window.write64(offset, VALUE),
                }
            }
            let (after, place) = (memory.read(), MARGIN + offset..MARGIN + offset + width);
            let changed = before.iter().zip(&after).filter(|(old, new)| old != new).count() as u64;
            if offset == WINDOW {
                Rule::PastTheEnd.equal(0, changed)?;
                continue;
            }
            let expected = VALUE & u64::MAX >> (64 - 8 * width);
            same(Rule::WriteValue, width, expected, number(&after[place]))?;
            Rule::AccessWidth.equal(width as u64, changed)?;
        }
    }
    Ok(())
}
