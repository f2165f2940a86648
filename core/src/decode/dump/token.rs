//! The pieces of a line, and which of them are hex words.

use alloc::vec::Vec;

use crate::layout::ByteOrder;

/// What stands between words and around them, besides spaces.
const SEPARATORS: &str = ",;{}[]()\"'`“”‘’";
/// Labels of numbers that logs put before a dump, and that are no part of it.
const SCALARS: [&str; 14] = [
    "addr", "cqn", "id", "idx", "index", "len", "length", "pid", "port", "qpn", "rank", "size",
    "time", "ts",
];

#[derive(Clone, Copy)]
pub(super) struct Word<'a> {
    pub digits: &'a str,
    /// Whether it starts with `0x`.
    pub is_marked: bool,
}

impl<'a> Word<'a> {
    pub fn of(text: &'a str) -> Option<Self> {
        let marked = text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let digits = marked.unwrap_or(text);
        is_hex(digits).then_some(Self { digits, is_marked: marked.is_some() })
    }

    /// Whether `other` could be a word of the same dump.
    pub fn is_like(self, other: &str) -> bool {
        Word::of(other).is_some_and(|other| {
            other.is_marked && self.is_marked || other.digits.len() == self.digits.len()
        })
    }

    /// Whether it is too wide to be taken for a count, a date's part or an English word.
    pub fn is_wide(self) -> bool {
        self.is_marked || self.digits.len() >= 8
    }

    /// Whether it is wide, and `other` is like it, or has about as many hex digits in a row.
    pub fn is_resembled_by(self, other: &str) -> bool {
        let is_time = match other.split_once('.') {
            Some((whole, fraction)) => is_decimal(whole) && fraction.starts_with(char::is_numeric),
            None => is_decimal(other) && matches!(other.len(), 10 | 13),
        };
        let mut runs = other.split(|c: char| !c.is_ascii_hexdigit());
        let holds_word = !is_time && runs.any(|run| run.len() + 1 >= self.digits.len());
        self.is_wide() && (self.is_like(other) || self.digits.len() >= 8 && holds_word)
    }

    /// Its bytes, the least significant first.
    fn backwards(self) -> impl DoubleEndedIterator<Item = u8> + use<'a> {
        let digit = |&c: &u8| char::from(c).to_digit(16).unwrap_or(0) as u8;
        let pairs = self.digits.as_bytes().rchunks(2);
        pairs.map(move |pair| pair.iter().map(digit).fold(0, |byte, digit| byte << 4 | digit))
    }

    pub fn is_palindrome(self) -> bool {
        let is_whole = self.digits.len().is_power_of_two();
        is_whole && self.backwards().eq(self.backwards().rev())
    }

    pub fn append(self, size: usize, order: ByteOrder, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.extend(self.backwards());
        bytes.resize(start + size, 0);
        if order == ByteOrder::Big {
            bytes[start..].reverse();
        }
    }
}

pub(super) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|c| c.is_ascii_hexdigit())
}

pub(super) fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|c| c.is_ascii_digit())
}

/// Whether `text` ends with a time such as `19:09:11`, or a date such as `2020-12-11`.
pub(super) fn ends_with_stamp(text: &str) -> bool {
    let ends_like = |form: &str| {
        let mut pairs = text.bytes().rev().zip(form.bytes().rev());
        // `node07:19:00` is a file, a line and a byte.
        let before = text.bytes().rev().nth(form.len());
        text.len() >= form.len()
            && before.is_none_or(|c| c == b'T' || !c.is_ascii_alphanumeric())
            && pairs.all(|(c, f)| c == f || f == b'0' && c.is_ascii_digit())
    };
    ends_like("00:00:00") || ends_like("0000-00-00")
}

/// Whether `label`, such as `len=` or `wr_id`, names one number and not a dump.
pub(super) fn names_a_scalar(label: &str) -> bool {
    let label = label.trim_end_matches(|c: char| !c.is_alphanumeric());
    let name = label.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or(label);
    SCALARS.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Where `part` starts in `whole`, of which it is a slice.
pub(super) fn position(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub at: usize,
    pub text: &'a str,
}

impl<'a> Token<'a> {
    pub fn end(self) -> usize {
        self.at + self.text.len()
    }

    /// Whether it is nearly a word, and so would be one that is lost if it were passed over.
    pub fn is_mistyped(self) -> bool {
        let text = self.text.strip_prefix("0x").unwrap_or(self.text);
        let wrong = text.chars().filter(|c| !c.is_ascii_hexdigit()).count();
        let has_digit = text.bytes().any(|c| c.is_ascii_digit());
        has_digit && wrong <= 1 && text.len() != 3 && text.chars().all(char::is_alphanumeric)
    }

    /// Cuts `cqe=0048` or `dump.txt:0010:` into the label and what it touches.
    pub fn unglue(self) -> Option<(&'a str, Self)> {
        let inner = self.text.strip_suffix(':').unwrap_or(self.text);
        let label = inner.trim_end_matches(char::is_alphanumeric);
        let text = &self.text[label.len()..];
        let is_fraction = label.strip_suffix('.').is_some_and(|it| it.ends_with(char::is_numeric));
        (!label.is_empty() && !is_fraction && !ends_with_stamp(inner))
            .then_some((label, Self { at: self.at + label.len(), text }))
    }
}

pub(super) fn tokens(line: &str) -> impl Iterator<Item = Token<'_>> + Clone {
    let pieces = line.split(|c: char| c.is_whitespace() || SEPARATORS.contains(c));
    pieces.filter(|piece| !piece.is_empty()).map(|text| Token { at: position(line, text), text })
}
