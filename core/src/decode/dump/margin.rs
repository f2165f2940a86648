//! What quoting, numbering and searching put at the start of a line.

use super::token::{Word, ends_with_stamp, is_decimal, tokens};

/// The lines with text before and after one. They tell what its margin is.
#[derive(Clone, Copy, Default)]
pub(super) struct Neighbours<'a> {
    pub before: &'a str,
    pub after: &'a str,
}

impl<'a> Neighbours<'a> {
    pub fn both(self) -> impl Iterator<Item = &'a str> {
        [self.before, self.after].into_iter().map(unquoted)
    }
}

/// Mail quotes with `>` or `|`, and a patch adds lines with `+`.
pub(super) fn unquoted(line: &str) -> &str {
    line.trim_start_matches(|c: char| ">|+".contains(c) || c.is_whitespace())
}

/// A line without its quote marks, its number, and a time that would pass for a word.
pub(super) fn strip<'a>(line: &'a str, neighbours: Neighbours<'_>) -> &'a str {
    let line = without_epoch(without_kmsg_prefix(unquoted(line)));
    unquoted(without_line_number(line, neighbours))
}

/// `/dev/kmsg` starts a line with three numbers and a flag, such as `7,1234,71042311,-;`.
fn without_kmsg_prefix(line: &str) -> &str {
    let is_prefix = |head: &str| head.split(',').nth(3).is_some_and(|flag| flag == "-");
    line.split_once(';').filter(|(head, _)| is_prefix(head)).map_or(line, |(_, rest)| rest)
}

/// Seconds or milliseconds since 1970. No word has that many digits.
fn without_epoch(line: &str) -> &str {
    let Some((stamp, rest)) = line.split_once([' ', '\t']) else { return line };
    let digits = stamp.strip_suffix(':').unwrap_or(stamp);
    let is_epoch =
        is_decimal(digits) && matches!(digits.len(), 10 | 13) && !digits.starts_with('0');
    if is_epoch && !begins_like(rest, digits) { rest } else { line }
}

fn begins_like(line: &str, word: &str) -> bool {
    Word::of(word).zip(tokens(line).next()).is_some_and(|(word, next)| word.is_like(next.text))
}

/// A number with no leading zero, the character that ends it, and the rest.
fn numbered(line: &str) -> Option<(&str, char, &str)> {
    let (digits, rest) =
        line.split_at(line.find(|c: char| !c.is_ascii_digit()).unwrap_or(line.len()));
    let mut rest = rest.chars();
    let end = rest.next().unwrap_or('\t');
    let is_time = line.get(..8).is_some_and(|it| {
        ends_with_stamp(it) && !line[8..].starts_with(|c: char| c.is_ascii_hexdigit())
    });
    let is_number = (1..=6).contains(&digits.len()) && !digits.starts_with('0') && !is_time;
    (is_number && ":-|\t ".contains(end)).then_some((digits, end, rest.as_str()))
}

/// `12:` from `grep -n`, and `12` from `cat -n` or an editor. Both could be an offset or a byte.
fn without_line_number<'a>(line: &'a str, neighbours: Neighbours<'_>) -> &'a str {
    let Some((digits, end, rest)) = numbered(line) else { return line };
    let value = |digits: &str| digits.parse::<u32>().unwrap_or(0);
    let mut others = neighbours.both().filter_map(numbered);
    let counts_on = others.any(|(other, ..)| value(other).abs_diff(value(digits)) == 1);
    let is_line_number = match end {
        // The same number twice is an hour.
        ':' if neighbours.both().filter_map(numbered).any(|(other, ..)| other == digits) => false,
        ':' if !rest.starts_with(char::is_whitespace) => true,
        ':' => counts_on || u32::from_str_radix(digits, 16).is_ok_and(|offset| offset % 4 != 0),
        '\t' if rest.is_empty() => counts_on && !neighbours.both().all(|it| it.len() <= line.len()),
        '\t' if !rest.contains('\t') && rest.trim().contains(' ') => true,
        '\t' | ' ' => counts_on && !begins_like(rest, digits),
        _ => counts_on,
    };
    if is_line_number { rest } else { line }
}
