//! Hex as people paste it.

mod line;
mod margin;
mod paste;
#[cfg(test)]
mod tests;
mod token;

use alloc::vec::Vec;

use line::{Line, Row};

use super::MAX_BYTES;
use crate::layout::ByteOrder;

/// The bytes of a hex dump.
///
/// It reads the output of `xxd`, `hexdump`, `od` and gdb's `x`, the kernel's `print_hex_dump`, the
/// lines that the drivers log for a failed completion, and bare bytes or words with or without
/// `0x` and commas. Timestamps, quoting, `grep`'s file names and other prefixes are passed over,
/// and so are lines with no dump. What could have been a word is [counted](Self::skipped_words).
/// In a log with a driver's `CQE contents`, only those lines count. Offsets must follow each other,
/// and `*` repeats a line up to the next offset.
///
/// A word such as `0000000a` does not say whether its first byte is `00` or `0a`. The dump's column
/// of text settles that, and so does a line that a driver is known to print. Otherwise:
///
/// - bare words are numbers as the card has them, and [`assumed`](Self::assumed) says so;
/// - words behind offsets are refused, because tools differ: use [`read_as`](Self::read_as).
///
/// ```
/// use bareverbs::decode::Dump;
/// use bareverbs::layout::ByteOrder::{Big, Little};
///
/// let xxd = Dump::read("00000000: 0401 0300 6869                           ....hi", Little)?;
/// assert_eq!((xxd.bytes(), xxd.assumed()), (&[4, 1, 3, 0, b'h', b'i'][..], None));
///
/// let words = Dump::read("0x00030104, 0x00000000", Little)?;
/// assert_eq!((&words.bytes()[..4], words.assumed()), (&[4, 1, 3, 0][..], Some(Little)));
///
/// let gdb = "0x7f0000001000:\t0x0a000000\t0x02000000";
/// assert!(Dump::read(gdb, Big).is_err());
/// assert_eq!(Dump::read_as(gdb, Little)?.bytes(), [0, 0, 0, 0x0a, 0, 0, 0, 2]);
/// # Ok::<(), bareverbs::decode::DumpError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dump {
    bytes: Vec<u8>,
    assumed: Option<ByteOrder>,
    skipped: Skipped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Skipped {
    count: usize,
    first: Option<usize>,
    words: usize,
    first_word: Option<(usize, usize)>,
}

/// Why a text is no hex dump. Lines count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum DumpError {
    /// No line has any.
    #[error("the input has no hex bytes or words")]
    NoHex,
    /// Something among a line's words is none.
    #[error("line {line}, column {column}: this is not a hex byte or word")]
    NotHex { line: usize, column: usize },
    /// A word's digits do not say how many bytes it has.
    #[error("line {line}: a word has {digits} digits, where {expected} are due; pad it with zeros")]
    Width { line: usize, digits: usize, expected: usize },
    /// A line does not start where the one before it ended.
    #[error("line {line} has the offset {found:#x}, but the lines before it end at {expected:#x}")]
    Gap { line: usize, found: u64, expected: u64 },
    /// A `*` lacks a line before it or an offset after it.
    #[error("line {line}: `*` needs a line of bytes before it and an offset after it")]
    Repeat { line: usize },
    /// Offsets of seven digits fit both `od`, which counts in octal, and `hexdump`.
    #[error("the offsets may be octal or hex; dump it again with `-v`")]
    Radix,
    /// Nothing tells in which order a word's bytes lie.
    #[error("line {line} has words of {bytes} bytes, and nothing tells the order of those bytes")]
    Order { line: usize, bytes: usize },
    /// The text has more than [`Dump::MAX_TEXT`] bytes, or stands for more than [`MAX_BYTES`].
    #[error("the {what} has more than the {limit} bytes that are allowed")]
    TooLong { what: &'static str, limit: usize },
}

const TOO_MANY: DumpError = DumpError::TooLong { what: "dump", limit: MAX_BYTES };

impl Dump {
    /// The most text that is read, in bytes: 16 MiB.
    pub const MAX_TEXT: usize = 16 << 20;

    /// Reads a dump from a card whose numbers have the order `card`.
    pub fn read(text: &str, card: ByteOrder) -> Result<Self, DumpError> {
        Self::parse(text, None, card)
    }

    /// Reads a dump whose words all have the order `words`. `Big` takes the digits as they stand,
    /// and so do runs of digits that are too long for a word.
    pub fn read_as(text: &str, words: ByteOrder) -> Result<Self, DumpError> {
        Self::parse(text, Some(words), words)
    }

    /// The bytes, in the order that they had in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The order that the words were taken to have, if the dump did not show it and it matters.
    pub fn assumed(&self) -> Option<ByteOrder> {
        self.assumed
    }

    /// How many lines have text but no dump.
    pub fn skipped_lines(&self) -> usize {
        self.skipped.count
    }

    /// The first of them, counted from 1.
    pub fn first_skipped_line(&self) -> Option<usize> {
        self.skipped.first
    }

    /// How many numbers beside the dump's words look like such words, and were passed over.
    pub fn skipped_words(&self) -> usize {
        self.skipped.words
    }

    /// The line and the column of the first of them, counted from 1.
    pub fn first_skipped_word(&self) -> Option<(usize, usize)> {
        self.skipped.first_word
    }

    fn parse(text: &str, told: Option<ByteOrder>, card: ByteOrder) -> Result<Self, DumpError> {
        if text.len() > Self::MAX_TEXT {
            return Err(DumpError::TooLong { what: "text", limit: Self::MAX_TEXT });
        }
        let text = &paste::restore(text);
        let survey = Survey::of(text)?;
        let (width, mut assumed) = (survey.width()?, None);
        let order = match (told.or(survey.shown), survey.first_word) {
            _ if width.is_none() => ByteOrder::Big,
            (Some(order), _) => order,
            (None, None) => ByteOrder::Big,
            (None, Some(_)) if survey.is_xxd => ByteOrder::Big,
            (None, Some(line)) if survey.has_offsets => {
                return Err(DumpError::Order { line, bytes: survey.widest / 2 });
            }
            // Groups of two bytes are what is left of `xxd` without its margins.
            (None, Some(_)) => {
                *assumed.insert(if width == Some(4) { ByteOrder::Big } else { card })
            }
        };
        let in_radix = |radix| assemble(text, width, order, radix);
        let bytes = match (in_radix(16), survey.may_be_octal.then(|| in_radix(8))) {
            (Ok(hex), Some(Ok(octal))) if hex != octal => return Err(DumpError::Radix),
            (Err(_), Some(Ok(bytes))) | (Ok(bytes), _) => bytes,
            (Err(error), _) => return Err(error),
        };
        Ok(Self { bytes, assumed, skipped: survey.skipped })
    }
}

/// What all the lines say together.
#[derive(Default)]
struct Survey {
    /// The most digits in a word.
    widest: usize,
    /// Whether every word starts with `0x`, and so may have lost its leading zeros.
    all_marked: bool,
    /// The first line with a word whose order matters.
    first_word: Option<usize>,
    shown: Option<ByteOrder>,
    has_offsets: bool,
    is_xxd: bool,
    may_be_octal: bool,
    skipped: Skipped,
}

impl Survey {
    fn of(text: &str) -> Result<Self, DumpError> {
        let mut survey = Self { all_marked: true, ..Self::default() };
        for line in line::all(text) {
            match line? {
                (number, Line::Other) => {
                    survey.skipped.count += 1;
                    survey.skipped.first.get_or_insert(number);
                }
                (number, Line::Row(row)) => {
                    for word in row.lookalikes() {
                        survey.skipped.words += 1;
                        survey.skipped.first_word.get_or_insert_with(|| line::locate(text, word));
                    }
                    survey.add(number, &row);
                }
                _ => {}
            }
        }
        Ok(survey)
    }

    fn add(&mut self, number: usize, row: &Row<'_>) {
        for word in row.words() {
            // A word that has lost its leading zeros is no palindrome once it has them back.
            let is_uneven = word.is_marked && self.widest != 0 && self.widest != word.digits.len();
            self.widest = self.widest.max(word.digits.len());
            self.all_marked &= word.is_marked;
            if self.widest > 2 && (is_uneven || !word.is_palindrome()) {
                self.first_word.get_or_insert(number);
            }
        }
        self.shown = self.shown.or(row.shown);
        self.has_offsets |= row.offset.is_some();
        self.is_xxd |= row.is_xxd;
        self.may_be_octal |= row.offset.is_some_and(|offset| offset.len() == 7);
    }

    /// How many digits each word stands for, or `None` if they are runs of bytes of any length.
    fn width(&self) -> Result<Option<usize>, DumpError> {
        match self.widest {
            0 => Err(DumpError::NoHex),
            digits @ (2 | 4 | 8 | 16) => Ok(Some(digits)),
            digits @ ..16 if self.all_marked => Ok(Some(digits.next_power_of_two().max(2))),
            _ => Ok(None),
        }
    }
}

fn assemble(
    text: &str,
    width: Option<usize>,
    order: ByteOrder,
    radix: u32,
) -> Result<Vec<u8>, DumpError> {
    let mut bytes = Vec::new();
    // The offset that is due, where the last row starts, and the line of a `*` after it.
    let (mut due, mut last, mut star) = (None::<u64>, 0, None);
    // A word that is shorter than the others, which only the last of a dump may be.
    let mut short = None;
    for line in line::all(text) {
        let (number, row) = match line? {
            (number, Line::Repeat) if bytes.is_empty() => {
                return Err(DumpError::Repeat { line: number });
            }
            (number, Line::Repeat) => {
                star = Some(number);
                continue;
            }
            (number, Line::Row(row)) => (number, row),
            _ => continue,
        };
        if let Some(digits) = row.offset {
            let found = u64::from_str_radix(digits, radix).unwrap_or(u64::MAX);
            let gap = |expected| DumpError::Gap { line: number, found, expected };
            match (due, star.take()) {
                (Some(due), Some(_)) => {
                    let missing = found.checked_sub(due).ok_or(gap(due))?;
                    repeat(&mut bytes, last, missing)?.ok_or(gap(due))?;
                }
                (None, Some(line)) => return Err(DumpError::Repeat { line }),
                // `hexdump` and `od` pad their last word, and then give the true length.
                (Some(due), None) if row.is_end() && found < due && due - found < 8 => {
                    bytes.truncate(bytes.len().saturating_sub((due - found) as usize));
                }
                // An offset of zero starts another dump.
                (Some(due), None) if found != due && found != 0 => return Err(gap(due)),
                _ => {}
            }
            due = Some(found);
        }
        if let Some(line) = star {
            return Err(DumpError::Repeat { line });
        }
        last = bytes.len();
        for word in row.words() {
            let digits = word.digits.len();
            let expected = width.unwrap_or(digits.next_multiple_of(2));
            let wrong = DumpError::Width { line: number, digits, expected };
            let size = match short {
                Some(error) => return Err(error),
                None if digits == expected || word.is_marked && width.is_some() => expected / 2,
                None if digits.is_multiple_of(2) && row.has_text => {
                    short = Some(wrong);
                    digits / 2
                }
                None => return Err(wrong),
            };
            if bytes.len() + size > MAX_BYTES {
                return Err(TOO_MANY);
            }
            word.append(size, order, &mut bytes);
        }
        due = due.map(|due| due.wrapping_add((bytes.len() - last) as u64));
    }
    star.map_or(Ok(bytes), |line| Err(DumpError::Repeat { line }))
}

/// Adds `missing` bytes by repeating those from `last` on, if that takes whole copies.
fn repeat(bytes: &mut Vec<u8>, last: usize, missing: u64) -> Result<Option<()>, DumpError> {
    let row = last..bytes.len();
    if missing > (MAX_BYTES - bytes.len()) as u64 {
        return Err(TOO_MANY);
    }
    let missing = missing as usize;
    let copies = missing.checked_div(row.len()).filter(|copies| copies * row.len() == missing);
    Ok(copies.map(|copies| (0..copies).for_each(|_| bytes.extend_from_within(row.clone()))))
}
