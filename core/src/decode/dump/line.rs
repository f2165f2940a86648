//! One line of a dump: where its words start and end, and what it shows about their order.

use alloc::vec::Vec;

use super::DumpError;
use crate::layout::ByteOrder;

/// What mlx4 and mthca log before the eight big-endian words of a failed completion.
const DRIVER_MARK: &str = "CQE contents";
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
}

#[derive(Clone, Copy)]
pub(super) struct Word<'a> {
    pub digits: &'a str,
    /// Whether it starts with `0x`.
    pub is_marked: bool,
}

impl<'a> Word<'a> {
    fn of(text: &'a str) -> Option<Self> {
        let marked = text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let digits = marked.unwrap_or(text);
        is_hex(digits).then_some(Self { digits, is_marked: marked.is_some() })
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

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|c| c.is_ascii_hexdigit())
}

#[derive(Clone, Copy)]
struct Token<'a> {
    at: usize,
    text: &'a str,
}

impl Token<'_> {
    fn end(self) -> usize {
        self.at + self.text.len()
    }
}

fn tokens(line: &str) -> impl Iterator<Item = Token<'_>> + Clone {
    let pieces = line.split(|c: char| c.is_whitespace() || ",;{}[]\"'".contains(c));
    let pieces = pieces.filter(|piece| !piece.is_empty());
    pieces.map(|text| Token { at: text.as_ptr().addr() - line.as_ptr().addr(), text })
}

/// Each line with its number.
pub(super) fn all(text: &str) -> impl Iterator<Item = Result<(usize, Line<'_>), DumpError>> {
    // How many digits the last offset had, if it stood bare at the start of its line.
    let mut margin = None;
    // A log's other lines may have any numbers. Mail may have wrapped the one that counts.
    let (is_log, mut may_continue) = (text.contains(DRIVER_MARK), false);
    let lines = text.lines().flat_map(|line| line.split('\r'));
    (1..).zip(lines).map(move |(number, line)| {
        let not_hex =
            |at| DumpError::NotHex { line: number, column: line[..at].chars().count() + 1 };
        // Mail quotes what it answers.
        let body = line.trim_start_matches(|c: char| c == '>' || c.is_whitespace());
        let body = without_kmsg_prefix(body);
        if is_log && !body.is_empty() {
            let is_wrapped = may_continue && tokens(body).all(|token| is_hex(token.text));
            may_continue = is_wrapped || body.contains(DRIVER_MARK);
            if !may_continue {
                return Ok((number, Line::Other));
            }
        }
        let found = parse(body, &mut margin).map_err(|at| not_hex(line.len() - body.len() + at))?;
        Ok((number, found))
    })
}

/// `/dev/kmsg` starts a line with three numbers and a flag, such as `7,1234,71042311,-;`.
fn without_kmsg_prefix(line: &str) -> &str {
    let is_prefix = |head: &str| head.split(',').nth(3).is_some_and(|flag| flag == "-");
    line.split_once(';').filter(|(head, _)| is_prefix(head)).map_or(line, |(_, rest)| rest)
}

/// The error is the position of what should be a word.
fn parse<'a>(line: &'a str, margin: &mut Option<usize>) -> Result<Line<'a>, usize> {
    match line.trim_end() {
        "*" => return Ok(Line::Repeat),
        end if Some(end.len()) == *margin && is_hex(end) => {
            *margin = None;
            return Ok(Line::Row(Row { offset: Some(end), ..Row::default() }));
        }
        _ if tokens(line).next().is_none() => return Ok(Line::Blank),
        _ => {}
    }
    let big = Some(ByteOrder::Big);
    let (offset, start, shown) = if let Some(at) = line.find(DRIVER_MARK) {
        (None, at + DRIVER_MARK.len(), big)
    } else if let Some((offset, start)) = bare_offset(line, *margin) {
        *margin = Some(offset.len());
        (Some(offset), start, None)
    } else if let Some((offset, start)) = marked_offset(line) {
        (Some(offset), start, None)
    } else if let Some((offset, start)) = bracketed_offset(line) {
        (Some(offset), start, big)
    } else if let Some(start) = first_word(line)? {
        (None, start, None)
    } else {
        return Ok(Line::Other);
    };
    let row = words(line[start..].trim_end()).map_err(|at| start + at)?;
    if row.is_end() {
        return Ok(Line::Other);
    }
    let in_pairs = row.words().next().is_some_and(|word| word.digits.len() == 4);
    let is_xxd = in_pairs && row.has_text && line[..start].ends_with(':');
    Ok(Line::Row(Row { offset, shown: shown.or(row.shown), is_xxd, ..row }))
}

/// `00000010  0a 0b`, as `hexdump` and `od` have it. Only its width tells it from a word.
fn bare_offset(line: &str, margin: Option<usize>) -> Option<(&str, usize)> {
    let (first, second) = (tokens(line).next()?, tokens(line).nth(1)?);
    let (digits, width) = (first.text.len(), second.text.len());
    let fits = match digits {
        6..=8 => matches!(width, 2 | 4 | 8 | 16) && width != digits,
        // Wireshark's, with two spaces after it.
        4 => width == 2 && (margin == Some(4) || line[first.end()..].starts_with("  ")),
        _ => false,
    };
    (fits && is_hex(first.text) && is_hex(second.text)).then_some((first.text, first.end()))
}

/// `00000010:`, as `xxd` and the kernel have it after any prefix, or gdb's `0x1010 <name+16>:`.
fn marked_offset(line: &str) -> Option<(&str, usize)> {
    let mut before = "";
    for (token, next) in tokens(line).zip(tokens(line).skip(1)) {
        if let (Some(head), Some(_)) = (token.text.strip_suffix(':'), Word::of(next.text)) {
            let address = Word::of(if head.ends_with('>') { before } else { head });
            // The kernel puts a prefix before the offset's eight digits, with nothing between.
            let tail = head.get(head.len().saturating_sub(8)..).filter(|it| it.len() == 8);
            let digits = address.map(|word| word.digits).filter(|digits| digits.len() <= 16);
            let digits = digits.or(tail.filter(|tail| is_hex(tail)));
            if let Some(digits) = digits.filter(|it| it.bytes().any(|c| c.is_ascii_digit())) {
                return Some((digits, token.end()));
            }
        }
        before = token.text;
    }
    None
}

/// `[ c]` before big-endian words, as mthca and its library print completions and contexts.
fn bracketed_offset(line: &str) -> Option<(&str, usize)> {
    let close = line.rfind(']')?;
    let open = line[..close].rfind('[')?;
    let (digits, word) = (line[open + 1..close].trim_start(), tokens(&line[close..]).next()?.text);
    let stands_alone = line[..open].chars().next_back().is_none_or(|c| !c.is_alphanumeric());
    let fits = stands_alone && digits.len() <= 3 && is_hex(digits) && word.len() == 8;
    (fits && is_hex(word)).then_some((digits, close + 1))
}

/// Where the words start in a line with no offset, which may have any prefix. Text has numbers
/// too, so it takes a run of like words, or else nothing but words from the start or a timestamp.
fn first_word(line: &str) -> Result<Option<usize>, usize> {
    let line = without_comment(line);
    let last_other = tokens(line).filter(|token| Word::of(token.text).is_none()).last();
    let (mut rest, mut before) = (tokens(line), None::<Token<'_>>);
    while let Some(token) = rest.next() {
        if let Some(word) = Word::of(token.text) {
            let is_like = |other: Token<'_>| {
                Word::of(other.text).is_some_and(|other| {
                    other.is_marked && word.is_marked || other.digits.len() == word.digits.len()
                })
            };
            let more = if word.is_marked || word.digits.len() >= 4 { 1 } else { 3 };
            let is_run = rest.clone().take(more).filter(|&it| is_like(it)).count() == more;
            let is_tail = last_other.is_none_or(|other| other.at < token.at);
            let follows_stamp = before.is_none_or(|it| line[it.end()..].starts_with(']'));
            let is_cut = before.is_none()
                && word.digits.len().is_power_of_two()
                && rest.clone().find(|&it| !is_like(it)).is_some_and(is_mistyped);
            if is_run || is_tail && (follows_stamp || word.digits.len() > 16) || is_cut {
                let stamped = before.filter(|it| !line[it.end()..].starts_with(']'));
                return stamped
                    .filter(|&it| is_mistyped(it))
                    .map_or(Ok(Some(token.at)), |it| Err(it.at));
            }
        } else if before.is_none() && is_mistyped(token) && token.text.len() >= 8 {
            return Err(token.at);
        }
        before = Some(token);
    }
    Ok(None)
}

/// Whether a token is nearly a word, and so would be one that is lost if it were passed over.
fn is_mistyped(token: Token<'_>) -> bool {
    let text = token.text.strip_prefix("0x").unwrap_or(token.text);
    let wrong = text.chars().filter(|c| !c.is_ascii_hexdigit()).count();
    let has_digit = text.bytes().any(|c| c.is_ascii_digit());
    has_digit && wrong <= 1 && text.len() != 3 && text.chars().all(char::is_alphanumeric)
}

fn without_comment(line: &str) -> &str {
    let starts = ["//", "/*", "#"].into_iter().filter_map(|mark| line.find(mark));
    &line[..starts.min().unwrap_or(line.len())]
}

/// Reads words up to the line's end, a comment, or a column that shows them as text.
fn words(line: &str) -> Result<Row<'_>, usize> {
    let (mut as_written, mut swapped, mut end) = (Vec::new(), Vec::new(), 0);
    let row = |end: usize| Row { data: &line[..end], ..Row::default() };
    for token in tokens(line) {
        let (rest, word) = (line[end..].trim_start(), Word::of(token.text));
        let is_apart = line[end..].starts_with("  ") || rest.starts_with(['|', '>']);
        let could_be_text = !as_written.is_empty() && rest.len() <= as_written.len() + 2;
        if could_be_text && (is_apart || word.is_none()) {
            let shown = match (is_text_of(&as_written, rest), is_text_of(&swapped, rest)) {
                (true, false) => Some(Some(ByteOrder::Big)),
                (false, true) => Some(Some(ByteOrder::Little)),
                (true, true) => Some(None),
                // Someone has changed the bytes, or something has changed the text.
                (false, false) => {
                    (is_apart && !is_mistyped(token) && word.is_none()).then_some(None)
                }
            };
            if let Some(shown) = shown {
                return Ok(Row { shown, has_text: true, ..row(end) });
            }
        }
        let Some(word) = word else {
            return if tokens(without_comment(rest)).next().is_none() {
                Ok(row(end))
            } else {
                Err(token.at)
            };
        };
        let size = word.digits.len().div_ceil(2);
        if as_written.len() + size <= MAX_TEXT_COLUMN {
            word.append(size, ByteOrder::Big, &mut as_written);
            word.append(size, ByteOrder::Little, &mut swapped);
        }
        end = token.end();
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
