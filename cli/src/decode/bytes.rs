//! Raw bytes or a hex dump, field by field.

use std::io::{self, BufWriter, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bareverbs::decode::{Decoded, Decoder, Dump, DumpError, MAX_BYTES};
use bareverbs::layout::ByteOrder;
use encoding_rs_io::DecodeReaderBytes;
use serde::Serialize;

use super::{Input, json};

/// What the input cannot always show by itself.
#[derive(Debug, clap::Args)]
#[group(id = "bytes")]
pub struct Args {
    /// Whether the input is the bytes themselves or a hex dump [default: hex if it is text]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Which end of each hex word lies first in memory: little for gdb, od and plain hexdump on a
    /// PC [default: what the dump shows, or for bare words the card's own order]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    words: Option<Words>,
}

impl Args {
    pub fn is_default(&self) -> bool {
        self.format.is_none() && self.words.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Raw,
    Hex,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Words {
    #[value(alias = "be", alias = "big-endian")]
    Big,
    #[value(alias = "le", alias = "little-endian")]
    Little,
}

#[derive(Serialize)]
struct Report<'a> {
    family: String,
    decoder: &'static str,
    format: Format,
    size: usize,
    assumed_order: Option<String>,
    skipped_lines: usize,
    skipped_words: usize,
    #[serde(serialize_with = "json::parts")]
    parts: Decoded<'a>,
}

pub fn run(decoder: Decoder, input: Input, args: &Args, json: bool) -> Result<()> {
    let (Input { name, reader }, mut raw) = (input, Vec::new());
    let (limit, context) = (Dump::MAX_TEXT, || format!("cannot decode {name}"));
    reader
        .take(limit as u64 + 1)
        .read_to_end(&mut raw)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        raw.len() <= limit,
        "{name} is too long: the limits are {MAX_BYTES} raw bytes, and {limit} bytes of text"
    );
    let dump = read_dump(&raw, decoder.order(), args).with_context(context)?;
    let bytes = dump.as_ref().map_or(&raw[..], Dump::bytes);
    let skipped = dump.as_ref().map(skipped).unwrap_or_default();
    let decoded = decoder.decode(bytes).map_err(|error| match skipped.is_empty() {
        true => error.into(),
        false => anyhow!("{error}; {}", skipped.join("; ")),
    });
    let report = Report {
        family: decoder.family().to_string(),
        decoder: decoder.name(),
        format: if dump.is_some() { Format::Hex } else { Format::Raw },
        size: bytes.len(),
        assumed_order: dump.as_ref().and_then(Dump::assumed).map(|order| order.to_string()),
        skipped_lines: dump.as_ref().map_or(0, Dump::skipped_lines),
        skipped_words: dump.as_ref().map_or(0, Dump::skipped_words),
        parts: decoded.with_context(context)?,
    };
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        serde_json::to_writer(&mut out, &report).map_err(io::Error::from)?;
        writeln!(out)?;
        return Ok(out.flush()?);
    }
    let (what, from) =
        (decoder.description(), if dump.is_some() { "bytes in hex" } else { "raw bytes" });
    let what = what.map(|what| format!(" ({what})")).unwrap_or_default();
    writeln!(out, "{} {}{what}, from {} {from}", report.family, report.decoder, report.size)?;
    if let Some(order) = &report.assumed_order {
        writeln!(out, "Note: the words were taken as {order}; --words changes that")?;
    }
    for skipped in skipped {
        writeln!(out, "Note: {skipped}")?;
    }
    write!(out, "{}", report.parts)?;
    Ok(out.flush()?)
}

/// Says what was passed over.
fn skipped(dump: &Dump) -> Vec<String> {
    let lines = dump.first_skipped_line().map(|line| match dump.skipped_lines() {
        1 => format!("line {line} has no dump and was passed over"),
        count => format!("{count} lines have no dump and were passed over, first line {line}"),
    });
    let words = dump.first_skipped_word().map(|(line, column)| match dump.skipped_words() {
        1 => format!("what looks like a word at line {line}, column {column} was passed over"),
        count => format!(
            "{count} numbers that look like words were passed over, first at line {line}, column \
             {column}"
        ),
    });
    lines.into_iter().chain(words).collect()
}

/// The dump that the input is, unless it is raw.
fn read_dump(raw: &[u8], card: ByteOrder, args: &Args) -> Result<Option<Dump>> {
    let mut text = Vec::new();
    DecodeReaderBytes::new(raw).read_to_end(&mut text)?;
    let text = String::from_utf8_lossy(&text);
    if args.format.map_or_else(|| format_of(&text), Ok)? == Format::Raw {
        ensure!(args.words.is_none(), "--words is for hex, and this is raw bytes");
        return Ok(None);
    }
    ensure!(
        !text.contains("\"bareverbs-trace\""),
        "it is a trace, which takes no FAMILY and no WHAT"
    );
    let dump = match args.words {
        Some(Words::Big) => Dump::read_as(&text, ByteOrder::Big),
        Some(Words::Little) => Dump::read_as(&text, ByteOrder::Little),
        None => Dump::read(&text, card),
    };
    dump.map(Some).map_err(|error| match error {
        DumpError::Order { .. } => anyhow!(
            "{error}; give --words little for gdb, od, plain hexdump or xxd -e on a PC, or --words \
             big if the digits are in the order of memory"
        ),
        DumpError::NoHex => anyhow!("{error}; give --format raw if it is the bytes themselves"),
        error => error.into(),
    })
}

/// What a card reads or writes has zeros, or else is mostly no text.
fn format_of(text: &str) -> Result<Format> {
    let is_text =
        |c: char| c != char::REPLACEMENT_CHARACTER && (!c.is_control() || "\t\r\n".contains(c));
    let (all, zeros) = (text.chars().count(), text.matches('\0').count());
    let others = all - zeros - text.chars().filter(|&c| is_text(c)).count();
    if zeros != 0 && others == 0 && all >= 16 && 2 * zeros <= all {
        bail!("it is text but for its zero bytes; save it as UTF-8, or give --format raw");
    }
    Ok(if zeros == 0 && 4 * others < all { Format::Hex } else { Format::Raw })
}
