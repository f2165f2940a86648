//! Undoes what terminals, log collectors, web pages and mail do to a dump on its way here.

use alloc::borrow::Cow;
use alloc::string::String;
use core::cell::LazyCell;
use core::iter;

use super::line::shows_text;
use super::margin::unquoted;
use super::token::{Word, is_decimal, is_hex, position, tokens};

/// Stands between two rows that have come to share a line, so that lines keep their numbers.
pub(super) const BREAK: char = '\x0b';

/// How line ends and spaces are spelled in HTML, in JSON, by rsyslog and by `cat -v`.
const ESCAPES: [(&str, &str); 13] = [
    ("&gt;", ">"),
    ("&lt;", "<"),
    ("&nbsp;", " "),
    ("&quot;", "\""),
    ("</code>", " "),
    ("</pre>", " "),
    ("<br>", "\x0b"),
    ("\\n", "\x0b"),
    ("\\r", " "),
    ("\\t", " "),
    ("#012", "\x0b"),
    ("#011", " "),
    ("^M", " "),
];

/// The text as its author saw it, with the same number of lines.
pub(super) fn restore(text: &str) -> String {
    let mut restored = String::with_capacity(text.len());
    // `\r\r\n` is what two conversions leave.
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    let mut lines = lines.map(|line| unescaped(visible(line))).peekable();
    while let Some(mut line) = lines.next() {
        if let Some(next) = lines.peek_mut() {
            mend_wrapped_word(&mut line, next);
        }
        push_rows(&line, &mut restored);
        restored.push('\n');
    }
    restored
}

/// Takes out colours and characters of no width, and makes every wide space a plain one.
fn visible(line: &str) -> Cow<'_, str> {
    if line.is_ascii() && !line.contains('\x1b') {
        return line.into();
    }
    let (mut shown, mut chars) = (String::new(), line.chars());
    while let Some(c) = chars.next() {
        match c {
            '\x1b' if let Some(rest) = after_colour(chars.as_str()) => chars = rest.chars(),
            '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => {}
            c if c.is_whitespace() && !c.is_ascii() => shown.push(' '),
            c => shown.push(c),
        }
    }
    shown.into()
}

/// What follows the `[01;31m` or `[K` with which `grep` and `dmesg` go on from an escape.
fn after_colour(text: &str) -> Option<&str> {
    let rest = text.strip_prefix('[')?.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
    rest.strip_prefix(['m', 'K'])
}

fn unescaped(line: Cow<'_, str>) -> Cow<'_, str> {
    // A column of text may hold any characters.
    if !line.contains(['&', '<', '\\', '#', '^', '=']) || shows_text(&line) {
        return line;
    }
    let line = ESCAPES.iter().fold(line.into_owned(), |line, (from, to)| line.replace(from, to));
    without_word_labels(&line).into()
}

/// Blanks the labels in `dw0=0048 dw1=0000` and in `cqe[0] = 0x48`.
fn without_word_labels(line: &str) -> String {
    let mut blanked = String::with_capacity(line.len());
    for part in line.split_inclusive('=') {
        let next = &line[position(line, part) + part.len()..];
        let is_before_word = tokens(next).next().is_some_and(|it| Word::of(it.text).is_some());
        let label = part.strip_suffix('=').map(str::trim_end).filter(|_| is_before_word);
        let start = label.and_then(start_of_word_label).unwrap_or(part.len());
        blanked.push_str(&part[..start]);
        blanked.extend(part[start..].chars().map(|_| ' '));
    }
    blanked
}

fn start_of_word_label(text: &str) -> Option<usize> {
    let is_in_label = |c: char| c.is_ascii_alphanumeric() || "_[]".contains(c);
    let label = &text[text.trim_end_matches(is_in_label).len()..];
    let index = match label.strip_suffix(']') {
        Some(open) => open.rsplit_once('[')?.1,
        None => {
            let (name, index) = label.split_at(label.find(|c: char| c.is_ascii_digit())?);
            ["w", "dw", "word", "dword"].iter().find(|it| it.eq_ignore_ascii_case(name))?;
            index
        }
    };
    is_decimal(index).then(|| position(text, label))
}

/// A terminal wraps in the middle of a word, and so does quoted-printable mail, with a `=`.
fn mend_wrapped_word(line: &mut Cow<'_, str>, next: &mut Cow<'_, str>) {
    let kept = line.strip_suffix('=').unwrap_or(line);
    let mut backwards = kept.rsplit(' ');
    let (Some(head), Some(before)) = (backwards.next(), backwards.next()) else { return };
    let Some(tail) = unquoted(next).split(' ').next().filter(|tail| is_hex(tail)) else { return };
    let width = match before {
        "contents" => 8,
        before if Word::of(before).is_some() => before.len(),
        _ => return,
    };
    let whole = [head, tail].concat();
    let is_word = Word::of(&whole).is_some_and(|it| matches!(it.digits.len(), 2 | 4 | 8 | 16));
    if !head.is_empty() && whole.len() == width && is_word && !shows_text(line) {
        let (mended, start) = ([kept, tail].concat(), position(next, tail));
        let (place, spaces) = (start..start + tail.len(), " ".repeat(tail.len()));
        next.to_mut().replace_range(place, &spaces);
        *line = mended.into();
    }
}

/// Adds a line, and parts the rows that a web page has run together: `[ 0] 0048 [ 4] 0000`.
fn push_rows(line: &str, restored: &mut String) {
    let is_offset =
        |text: &str| text.strip_suffix(':').is_some_and(|it| it.len() == 8 && is_hex(it));
    let is_whole = LazyCell::new(|| shows_text(line));
    let (mut start, mut has_offset, mut has_bracket) = (0, false, false);
    for (piece, before) in line.split(' ').zip(iter::once("").chain(line.split(' '))) {
        let at = position(line, piece);
        let follows_word = before.len() == 8 && is_hex(before);
        let is_bracketed = has_bracket && follows_word && piece.starts_with('[');
        if (is_bracketed || has_offset && is_offset(piece)) && !*is_whole {
            restored.push_str(&line[start..at - 1]);
            restored.push(BREAK);
            start = at;
        }
        has_offset |= is_offset(piece);
        has_bracket |= piece.ends_with(']');
    }
    restored.push_str(&line[start..]);
}
