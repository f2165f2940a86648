//! One line of a dump: where its words start and end, and what it shows about their order.

use alloc::vec::Vec;

use super::DumpError;
use super::margin::{self, Neighbours};
use super::paste::BREAK;
use super::token::{
    Token, Word, ends_with_stamp, is_decimal, is_hex, names_a_scalar, position, tokens,
};
use crate::layout::ByteOrder;

/// What mlx4 and mthca log before the eight big-endian words of a failed completion.
const DRIVER_MARK: &str = "CQE contents";
/// What usually joins a label or a file's name to the word after it.
const GLUE: [char; 6] = [':', '=', '-', '|', '>', '<'];
/// No tool puts more bytes than this before its column of text.
const MAX_TEXT_COLUMN: usize = 256;

pub(super) enum Line<'a> {
    Blank,
    /// A title, or a log's other lines.
    Other,
    /// `*`.
    Repeat,
    Row(Row<'a>),
}

#[derive(Default)]
pub(super) struct Row<'a> {
    /// Its digits.
    pub offset: Option<&'a str>,
    /// Nothing but words and separators.
    data: &'a str,
    /// What is passed over before the words and after them. A true column of text is not in it.
    beside: [&'a str; 2],
    /// The order of the words' bytes, if the line leaves no doubt.
    pub shown: Option<ByteOrder>,
    pub has_text: bool,
    /// Whether it has the form that `xxd` gives with no options.
    pub is_xxd: bool,
}

impl<'a> Row<'a> {
    pub fn words(&self) -> impl Iterator<Item = Word<'a>> + use<'a> {
        tokens(self.data).filter_map(|token| Word::of(token.text))
    }

    /// Whether it is the offset that ends a dump.
    pub fn is_end(&self) -> bool {
        self.data.is_empty()
    }

    /// What was passed over beside the words, but looks like one of them.
    pub fn lookalikes(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let ([before, after], first, offset) = (self.beside, self.words().next(), self.offset);
        let pieces = |text: &'a str| {
            // A full stop does not part them, so that a time in seconds is one piece.
            let pieces = text.split(|c: char| !c.is_alphanumeric() && c != '.');
            pieces.map(|piece| piece.trim_matches('.')).filter(|piece| !piece.is_empty())
        };
        // Prefixes are full of narrow numbers, so of those only the nearest counts.
        let is_stamp = ends_with_stamp(before.trim_end_matches(|c: char| !c.is_alphanumeric()));
        let is_framed = |piece: &str| {
            let (head, rest) = before.split_at(position(before, piece));
            // A line's number from `grep`, or a process's from syslog.
            let frames = [(':', ':'), ('-', '-'), ('[', ']')];
            frames.iter().any(|&(open, close)| {
                head.ends_with(open) && rest[piece.len()..].starts_with(close)
            })
        };
        let nearest = pieces(before).next_back();
        let nearest = nearest.filter(|it| !is_stamp && offset.is_none() && !is_framed(it));
        let is_like = move |piece: &str, is_near: bool| {
            first.is_some_and(|word| word.is_like(piece) && is_near || word.is_resembled_by(piece))
        };
        let end = |text: &str| text.as_bytes().as_ptr_range().end;
        let before = pieces(before).filter(move |&it| offset.map(end) != Some(end(it)));
        let before = before.filter(move |&it| is_like(it, nearest.map(end) == Some(end(it))));
        before.chain(pieces(after).filter(move |it| is_like(it, true)))
    }
}

/// The line and the column at which `part` of `text` starts, both from 1.
pub(super) fn locate(text: &str, part: &str) -> (usize, usize) {
    let mut lines = text[..position(text, part)].split('\n');
    (lines.clone().count(), lines.next_back().map_or(0, |line| line.chars().count()) + 1)
}

/// Whether a line has words, and then a column that shows them as text.
pub(super) fn shows_text(line: &str) -> bool {
    let parsed = Parser::default().parse(margin::unquoted(line), Neighbours::default());
    matches!(parsed, Ok(Line::Row(Row { has_text: true, beside: [_, ""], .. })))
}

/// Each line of a [restored](super::paste::restore) text, with its number.
pub(super) fn all(text: &str) -> impl Iterator<Item = Result<(usize, Line<'_>), DumpError>> {
    let lines = (1..).zip(text.lines());
    let lines = lines.flat_map(|(number, line)| line.split(BREAK).map(move |it| (number, it)));
    let lines = lines.filter(|(_, line)| !margin::unquoted(line).is_empty());
    let mut bodies = lines.clone().map(|(_, line)| margin::unquoted(line));
    let mut parser = Parser {
        is_log: bodies.clone().any(|line| after_driver_mark(line).is_some()),
        is_commented: bodies.all(|line| line.starts_with(['#', '/'])),
        ..Parser::default()
    };
    let (mut ahead, mut before) = (lines.clone().skip(1), "");
    lines.map(move |(number, line)| {
        let neighbours = Neighbours { before, after: ahead.next().map_or("", |(_, line)| line) };
        before = line;
        let parsed = parser.parse(margin::strip(line, neighbours), neighbours);
        parsed.map(|line| (number, line)).map_err(|part| {
            let (line, column) = locate(text, part);
            DumpError::NotHex { line, column }
        })
    })
}

/// What earlier lines have told.
#[derive(Default)]
struct Parser<'a> {
    /// Whether the text has a driver's completion. Its other lines may then have any numbers.
    is_log: bool,
    /// Whether the whole text is a comment.
    is_commented: bool,
    /// How many digits the last offset had, if it stood bare at the start of its line.
    bare_digits: Option<usize>,
    /// The last line's prefix and first word, if it was a row.
    last: Option<(&'a str, Word<'a>)>,
    /// Whether the last line had the driver's mark, or went on from one that had.
    may_continue: bool,
}

impl<'a> Parser<'a> {
    /// The error is what should be a word.
    fn parse(&mut self, line: &'a str, neighbours: Neighbours<'_>) -> Result<Line<'a>, &'a str> {
        let line = if self.is_commented { line.trim_start_matches(['#', '/']) } else { line };
        let line = line.trim();
        if tokens(line).next().is_none() {
            return Ok(Line::Blank);
        }
        // `grep` puts a file's name before a line, with nothing between.
        let first = tokens(line).next().filter(|first| first.at == 0);
        let after_name = first.and_then(Token::unglue).filter(|(label, _)| label.ends_with(GLUE));
        let after_name = after_name.map(|(_, token)| &line[token.at..]);
        let forms = || [Some(line), after_name].into_iter().flatten();
        if !self.is_log && forms().any(|it| it == "*") {
            return Ok(Line::Repeat);
        }
        if let Some(end) = forms().find(|it| Some(it.len()) == self.bare_digits && is_hex(it)) {
            self.bare_digits = None;
            return Ok(Line::Row(Row { offset: Some(end), ..Row::default() }));
        }

        let big = Some(ByteOrder::Big);
        let is_wrapped_mark = neighbours.before.trim_end().ends_with("CQE");
        let marked =
            after_driver_mark(line).or(line.strip_prefix("contents").filter(|_| is_wrapped_mark));
        let (offset, data, shown) = if let Some(data) = marked {
            self.may_continue = true;
            (None, data, big)
        } else if self.is_log {
            let data = forms().find(|it| tokens(it).all(|token| is_hex(token.text)));
            let data = data.filter(|it| self.may_continue && it.len() >= 8);
            self.may_continue = data.is_some();
            (None, data.unwrap_or(&line[line.len()..]), None)
        } else if let Some((offset, data)) =
            forms().find_map(|it| bare_offset(it, self.bare_digits))
        {
            self.bare_digits = Some(offset.len());
            (Some(offset), data, None)
        } else if let Some((offset, data)) = marked_offset(line) {
            (Some(offset), data, None)
        } else if let Some((offset, data)) = bracketed_offset(line) {
            (Some(offset), data, big)
        } else {
            let start = first_word(line)?.or_else(|| self.lone_words(line, neighbours));
            (None, &line[start.unwrap_or(line.len())..], None)
        };
        let (prefix, row) = (&line[..position(line, data)], words(data)?);
        self.last = row.words().next().map(|word| (prefix, word));
        let Some((_, first)) = self.last else { return Ok(Line::Other) };
        let is_xxd = first.digits.len() == 4 && row.has_text && prefix.ends_with(':');
        let beside = [prefix, row.beside[1]];
        Ok(Line::Row(Row { offset, beside, shown: shown.or(row.shown), is_xxd, ..row }))
    }

    /// Where the words start in a line that has too few to make a run. They count if the line before
    /// was a row with the same prefix, or if the next line has the same prefix and like words.
    fn lone_words(&self, line: &str, neighbours: Neighbours<'_>) -> Option<usize> {
        let first = last_words(line)?;
        let is_twin = |(prefix, word): (&str, Word<'_>)| {
            word.is_like(first.text) && shape(prefix).eq(shape(&line[..first.at]))
        };
        let next = margin::strip(neighbours.after, Neighbours { before: line, after: "" });
        let next = last_words(next).and_then(|it| Some((&next[..it.at], Word::of(it.text)?)));
        let is_first_row = next.is_some_and(|next| next.1.is_wide() && is_twin(next));
        let is_scalar = names_a_scalar(line[..first.at].trim_end());
        (!is_scalar && (is_first_row || self.last.is_some_and(is_twin))).then_some(first.at)
    }
}

/// What is left of a prefix without its times and counts.
fn shape(prefix: &str) -> impl Iterator<Item = char> {
    prefix.chars().filter(|c| !c.is_ascii_digit() && !c.is_whitespace())
}

/// The first of the like words with which a line ends.
fn last_words(line: &str) -> Option<Token<'_>> {
    tokens(line).fold(None, |first: Option<Token<'_>>, token| {
        let is_run =
            first.and_then(|it| Word::of(it.text)).is_some_and(|it| it.is_like(token.text));
        let is_word = |(label, it): &(&str, Token<'_>)| {
            Word::of(it.text).is_some_and(|it| may_touch(label, it))
        };
        let token = token.unglue().filter(is_word).map_or(token, |(_, touched)| touched);
        if is_run { first } else { Word::of(token.text).map(|_| token) }
    })
}

/// What follows the driver's mark, unless the line only speaks of it, as a `grep` command does.
fn after_driver_mark(line: &str) -> Option<&str> {
    let rest = line.split_once(DRIVER_MARK)?.1.trim_start_matches([':', '=']);
    let is_word =
        |token: Token<'_>| is_hex(token.text) && token.text.len() > 3 || token.is_mistyped();
    (rest.trim().is_empty() || tokens(rest).next().is_some_and(is_word)).then_some(rest)
}

/// `00000010  0a 0b`, as `hexdump` and `od` have it. Only its width tells it from a word.
fn bare_offset(line: &str, last_digits: Option<usize>) -> Option<(&str, &str)> {
    let (first, second) = (tokens(line).next()?, tokens(line).nth(1)?);
    let (digits, width, rest) = (first.text.len(), second.text.len(), &line[first.end()..]);
    let fits = match digits {
        6..=8 => matches!(width, 2 | 4 | 8 | 16) && width != digits,
        // Wireshark's, with two spaces after it.
        4 => width == 2 && (last_digits == Some(4) || rest.starts_with("  ")),
        _ => false,
    };
    (fits && is_hex(first.text) && is_hex(second.text)).then_some((first.text, rest))
}

/// `00000010:`, as `xxd` and the kernel have it after any prefix, or gdb's `0x1010 <name+16>:`.
fn marked_offset(line: &str) -> Option<(&str, &str)> {
    let mut before = None::<Token<'_>>;
    for (token, next) in tokens(line).zip(tokens(line).skip(1)) {
        if let (Some(head), Some(_)) = (token.text.strip_suffix(':'), Word::of(next.text)) {
            let is_address = |it: &Token<'_>| head.ends_with('>') && it.text.contains("0x");
            let place = before.filter(is_address).unwrap_or(token);
            // After a file's name, only a wide or padded number is no line's.
            let named = place.unglue().filter(|(label, _)| label.ends_with(':'));
            let named =
                named.map(|(_, it)| it.text).filter(|it| it.starts_with('0') && it.len() > 4);
            let address = Word::of(named.unwrap_or(place.text).trim_end_matches(':'));
            // The kernel puts a prefix before the offset's eight digits, with nothing between.
            let tail = head.get(head.len().saturating_sub(8)..).filter(|it| it.len() == 8);
            let digits = address.map(|word| word.digits).filter(|digits| digits.len() <= 16);
            let digits = digits.or(tail.filter(|tail| is_hex(tail)));
            if let Some(digits) = digits.filter(|it| it.bytes().any(|c| c.is_ascii_digit())) {
                return Some((digits, &line[token.end()..]));
            }
        }
        before = Some(token);
    }
    None
}

/// `[ c]` before big-endian words, as mthca and its library print completions and contexts.
fn bracketed_offset(line: &str) -> Option<(&str, &str)> {
    let close = line.rfind(']')?;
    let open = line[..close].rfind('[')?;
    let (digits, word) = (line[open + 1..close].trim_start(), tokens(&line[close..]).next()?.text);
    let stands_alone = line[..open].chars().next_back().is_none_or(|c| !c.is_alphanumeric());
    let fits = stands_alone && digits.len() <= 3 && is_hex(digits) && word.len() == 8;
    (fits && is_hex(word)).then_some((digits, &line[close + 1..]))
}

/// Where the words start in a line with no offset, which may have any prefix. Text has numbers
/// too, so it takes a run of like words, or else nothing but words from the start or a timestamp.
fn first_word<'a>(line: &'a str) -> Result<Option<usize>, &'a str> {
    let line = without_comment(line);
    let last_other = tokens(line).filter(|token| Word::of(token.text).is_none()).last();
    let (mut rest, mut before) = (tokens(line), None::<Token<'a>>);
    while let Some(whole) = rest.next() {
        let (label, token) = whole.unglue().unwrap_or(("", whole));
        let is_glued = !label.is_empty();
        let word = Word::of(token.text).filter(|&word| match is_glued {
            true => may_touch(label, word),
            false => !before.is_some_and(|it| !it.text.ends_with(':') && names_a_scalar(it.text)),
        });
        if let Some(word) = word {
            let is_like = |other: &Token<'_>| word.is_like(other.text);
            let more = if word.is_marked || word.digits.len() >= 4 { 1 } else { 3 };
            let is_run = rest.clone().take(more).filter(is_like).count() == more;
            let is_tail = last_other.is_none_or(|other| other.at <= whole.at);
            let is_long = is_tail && word.digits.len() > 16;
            let follows_stamp = before.is_none_or(|it| line[it.end()..].starts_with(']'));
            let is_cut = || {
                before.is_none()
                    && word.digits.len().is_power_of_two()
                    && rest.clone().find(|it| !is_like(it)).is_some_and(Token::is_mistyped)
            };
            if is_glued && (is_run || is_long) {
                return Ok(Some(token.at));
            }
            if !is_glued && (is_run || is_long || is_tail && follows_stamp || is_cut()) {
                let touched = |it: Token<'a>| {
                    it.unglue()
                        .filter(|(_, it)| !is_hex(it.text) && it.text.len() == token.text.len())
                };
                let lost = before.map(|it| touched(it).map_or(it, |(_, touched)| touched));
                let lost = lost.filter(|it| !follows_stamp && it.is_mistyped());
                let lost = lost.filter(|it| !names_a_scalar(line[..it.at].trim_end()));
                return lost.map_or(Ok(Some(token.at)), |it| Err(it.text));
            }
        } else if before.is_none() && whole.is_mistyped() && whole.text.len() >= 8 {
            return Err(whole.text);
        }
        before = Some(whole);
    }
    Ok(None)
}

/// Whether a word that touches `label` can be a dump's. In `node-12`, `len=32` and `19:09` it is not.
fn may_touch(label: &str, word: Word<'_>) -> bool {
    // `grep -A` writes `dump.txt-` and `dump.txt-13-`.
    let is_file = label.contains(['.', '/']) || label.matches('-').count() > 1;
    let is_hour =
        label.len() == 3 && label != "00:" && label.strip_suffix(':').is_some_and(is_decimal);
    let is_clear =
        label.ends_with(GLUE) && (word.is_wide() || !is_hour && (is_file || !label.ends_with('-')));
    !names_a_scalar(label) && (is_clear || word.digits.len() >= 8)
}

fn without_comment(line: &str) -> &str {
    let is_comment = |&(at, mark): &(usize, &str)| match mark {
        // As in `entry #3`, and in `https://`.
        "#" => !line[at + 1..].starts_with(|c: char| c.is_ascii_digit()),
        _ => !line[..at].ends_with(':'),
    };
    let starts = ["//", "/*", "#"].into_iter();
    let starts = starts.filter_map(|mark| line.match_indices(mark).find(is_comment));
    &line[..starts.map(|(at, _)| at).min().unwrap_or(line.len())]
}

/// Reads words up to the line's end, a remark, or a column that shows them as text.
fn words(line: &str) -> Result<Row<'_>, &str> {
    let (mut as_written, mut swapped, mut end) = (Vec::new(), Vec::new(), 0);
    let row = |end: usize| Row { data: &line[..end], beside: ["", &line[end..]], ..Row::default() };
    let mut last = None::<Word<'_>>;
    for token in tokens(line) {
        let (rest, word) = (line[end..].trim_start(), Word::of(token.text));
        let is_apart = line[end..].starts_with("  ") || rest.starts_with(['|', '>']);
        let could_be_text = !as_written.is_empty() && rest.len() <= as_written.len() + 2;
        if could_be_text && (is_apart || word.is_none()) {
            let text = |shown| Ok(Row { shown, has_text: true, beside: [""; 2], ..row(end) });
            match (is_text_of(&as_written, rest), is_text_of(&swapped, rest)) {
                (true, false) => return text(Some(ByteOrder::Big)),
                (false, true) => return text(Some(ByteOrder::Little)),
                (true, true) => return text(None),
                // Someone has changed the bytes, or something has changed the text.
                (false, false) if is_apart && !token.is_mistyped() && word.is_none() => {
                    return Ok(Row { has_text: true, ..row(end) });
                }
                (false, false) => {}
            }
        }
        let Some(word) = word else {
            // The last word may touch the end of a sentence or of some markup.
            let bare = token.text.trim_end_matches(['.', '>', '|', '*', '=', '\\']);
            let is_last = token.end() == line.len() && !token.text.ends_with("..");
            if is_last && last.is_some_and(|last| last.is_like(bare)) {
                return Ok(row(token.at + bare.len()));
            }
            let is_closed = line[end..token.at].contains(['"', '(', ')', ']', '}', '`']);
            let is_remark = is_closed && !token.is_mistyped()
                || ["<-", "*/", "#"].iter().any(|it| token.text.starts_with(it))
                || is_last && bare.is_empty()
                || tokens(without_comment(rest)).next().is_none();
            return if is_remark { Ok(row(end)) } else { Err(token.text) };
        };
        let size = word.digits.len().div_ceil(2);
        if as_written.len() + size <= MAX_TEXT_COLUMN {
            word.append(size, ByteOrder::Big, &mut as_written);
            word.append(size, ByteOrder::Little, &mut swapped);
        }
        (end, last) = (token.end(), Some(word));
    }
    Ok(row(end))
}

/// Whether `column` is how a tool shows `bytes`. Pasting may have changed its spaces.
fn is_text_of(bytes: &[u8], column: &str) -> bool {
    let shown = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { '.' };
    let matches = |text: &str| {
        let expected = bytes.iter().filter(|&&byte| byte != b' ').map(shown);
        text.chars().filter(|c| !c.is_whitespace()).eq(expected)
    };
    let framed = column.strip_prefix(['|', '>']).and_then(|text| text.strip_suffix(['|', '<']));
    matches(column) || framed.is_some_and(matches)
}
