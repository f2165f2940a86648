//! The bytes of each message. They differ by round, leg and offset, so that one that is stale,
//! echoed or misplaced is noticed.

use anyhow::{Result, bail};

/// Which half of a round trip a message is.
#[derive(Clone, Copy, Debug)]
pub enum Leg {
    Ping,
    Pong,
}

/// Writes the payload. Peers rely on it, so it changes only with the version of the greeting.
pub fn fill(bytes: &mut [u8], leg: Leg, round: u32) {
    /// An odd number with no pattern in its bits: 2⁶⁴ over the golden ratio.
    const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut counter = u64::from(round) << 32 | (leg as u64) << 31;
    let mut next = || {
        counter += 1;
        let word = counter.wrapping_mul(SCRAMBLE);
        (word ^ word >> 32).to_le_bytes()
    };
    let (words, tail) = bytes.as_chunks_mut();
    words.fill_with(&mut next);
    tail.copy_from_slice(&next()[..tail.len()]);
}

/// Names the first byte that is wrong. Both have one length.
pub fn compare(got: &[u8], expected: &[u8]) -> Result<()> {
    if got != expected
        && let Some(at) = got.iter().zip(expected).position(|(got, expected)| got != expected)
    {
        bail!("corrupt data: byte {at} is {:#04x}, but {:#04x} was sent", got[at], expected[at]);
    }
    Ok(())
}
