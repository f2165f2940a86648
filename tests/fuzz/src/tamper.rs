//! Changes to what passes between a driver and its card.

use arbitrary::Arbitrary;

/// Who is given what has been changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    Driver,
    Card,
}

/// A way between the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Arbitrary)]
pub enum Channel {
    Memory,
    Register,
    Configuration,
}

/// A change to some bytes, at an offset that wraps at their end.
#[derive(Clone, Copy, Debug, Arbitrary)]
pub struct Change {
    offset: u16,
    how: How,
}

#[derive(Clone, Copy, Debug, Arbitrary)]
enum How {
    Flip(u8),
    Step { up: bool },
    Byte(u8),
    Word([u8; 4]),
    Fill { ones: bool, log_len: u8 },
}

impl Change {
    pub fn apply(self, bytes: &mut [u8]) {
        let Some(at) = usize::from(self.offset).checked_rem(bytes.len()) else { return };
        match self.how {
            How::Flip(bit) => bytes[at] ^= 1 << (bit % 8),
            How::Step { up } => bytes[at] = bytes[at].wrapping_add_signed(if up { 1 } else { -1 }),
            How::Byte(value) => bytes[at] = value,
            How::Word(word) => bytes[at & !3..].iter_mut().zip(word).for_each(|(to, it)| *to = it),
            How::Fill { ones, log_len } => {
                let len = 1 << (log_len % 5);
                let run = bytes[at / len * len..].iter_mut().take(len);
                run.for_each(|byte| *byte = if ones { 0xff } else { 0 });
            }
        }
    }
}

/// A change that waits for an access.
#[derive(Clone, Copy, Debug, Arbitrary)]
pub struct Tamper {
    #[arbitrary(with = mostly_memory)]
    channel: Channel,
    /// How many accesses of that channel pass first.
    skip: u16,
    /// How many more it then changes.
    #[arbitrary(with = mostly_none)]
    again: u8,
    change: Change,
}

fn mostly_memory(input: &mut arbitrary::Unstructured<'_>) -> arbitrary::Result<Channel> {
    Ok(match input.arbitrary::<u8>()? {
        0..200 => Channel::Memory,
        200..248 => Channel::Register,
        _ => Channel::Configuration,
    })
}

fn mostly_none(input: &mut arbitrary::Unstructured<'_>) -> arbitrary::Result<u8> {
    Ok(input.arbitrary::<u8>()?.checked_sub(224).map_or(0, |left| left * 8 + 1))
}

/// The changes that wait.
#[derive(Debug)]
pub struct Tampers {
    victim: Victim,
    waiting: Vec<Tamper>,
    /// How many accesses have been changed.
    pub struck: u32,
}

impl Tampers {
    pub fn new(victim: Victim) -> Self {
        Self { victim, waiting: Vec::new(), struck: 0 }
    }

    /// Has it strike one of the next `accesses` to memory, or of eight times as many to registers.
    pub fn arm(&mut self, mut tamper: Tamper, accesses: u16) {
        tamper.skip %= if tamper.channel == Channel::Register { 8 * accesses } else { accesses };
        self.waiting.push(tamper);
    }

    /// Lets bytes pass on their way to `to`.
    pub fn pass(&mut self, to: Victim, channel: Channel, bytes: &mut [u8]) {
        self.waiting.retain_mut(|tamper| {
            if (to, channel) != (self.victim, tamper.channel) {
                return true;
            }
            if let Some(skip) = tamper.skip.checked_sub(1) {
                tamper.skip = skip;
                return true;
            }
            tamper.change.apply(bytes);
            self.struck += 1;
            tamper.again.checked_sub(1).map(|again| tamper.again = again).is_some()
        });
    }
}
