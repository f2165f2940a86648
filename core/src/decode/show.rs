//! Decoded bytes as text.

use core::fmt::{self, Display, Formatter};

use super::{Decoded, Field, Part, Value};
use crate::layout::Hex;

const NAME_WIDTH: usize = 28;
const BYTES_PER_LINE: usize = 16;

impl Display for Value<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Flag(set) => write!(f, "{}", u8::from(set)),
            Self::Number(number @ ..10) => write!(f, "{number}"),
            Self::Number(number @ ..=0xffff) => write!(f, "{number:#x} ({number})"),
            Self::Number(number) => write!(f, "{number:#x}"),
            Self::Code(number, name) => write!(f, "{} ({number:#x})", name.unwrap_or("unknown")),
            Self::Bytes(bytes) => Hex(bytes).fmt(f),
            Self::Gid(gid) => write!(f, "{gid}"),
            Self::Layout(part) => part.fmt(f),
        }
    }
}

/// One line: the name, each field that is not zero, each code, and the bits outside any field.
impl Display for Part<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        if self.schema.is_none() {
            return write!(f, " {}", Hex(self.bytes));
        }
        briefly(f, self)?;
        self.unknown_bits().try_for_each(|(at, bits)| write!(f, " byte[{at:#x}]={bits:#04x}"))
    }
}

fn briefly(f: &mut Formatter<'_>, part: &Part<'_>) -> fmt::Result {
    let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
    part.fields().try_for_each(|field| {
        let name = field.name();
        match field.value() {
            Value::Flag(false) | Value::Number(0) | Value::Code(0, None) => Ok(()),
            Value::Bytes(bytes) | Value::Layout(Part { bytes, .. }) if is_zero(bytes) => Ok(()),
            Value::Gid(gid) if is_zero(&gid.0) => Ok(()),
            Value::Flag(true) => write!(f, " {name}"),
            Value::Number(number @ 10..) | Value::Code(number, None) => {
                write!(f, " {name}={number:#x}")
            }
            Value::Code(_, Some(code)) => write!(f, " {name}={code}"),
            Value::Layout(nested) => {
                write!(f, " {name}={{")?;
                briefly(f, &nested)?;
                f.write_str(" }")
            }
            value => write!(f, " {name}={value}"),
        }
    })
}

impl Display for Decoded<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for part in self.parts() {
            let (size, offset) = (part.bytes.len(), part.offset);
            let plural = if size == 1 { "" } else { "s" };
            writeln!(f, "{} at {offset:#04x}, {size} byte{plural}", part.name)?;
            match part.schema {
                Some(_) => in_full(f, &part, 0)?,
                None => as_lines(f, &part)?,
            }
            for (offset, bits) in part.unknown_bits() {
                writeln!(
                    f,
                    "  {offset:#06x} {:<7}  {:NAME_WIDTH$} {bits:#04x}",
                    "", "(in no field)"
                )?;
            }
        }
        Ok(())
    }
}

fn in_full(f: &mut Formatter<'_>, part: &Part<'_>, indent: usize) -> fmt::Result {
    for field in part.fields() {
        write!(f, "  {:#06x} ", field.offset())?;
        bits(f, &field)?;
        write!(f, "  {:indent$}", "")?;
        match field.value() {
            Value::Layout(nested) => {
                writeln!(f, "{}", field.name())?;
                in_full(f, &nested, indent + 2)?;
            }
            value => writeln!(f, "{:1$} {value}", field.name(), NAME_WIDTH - indent)?,
        }
    }
    Ok(())
}

/// Writes which bits of its number a field has, in seven columns.
fn bits(f: &mut Formatter<'_>, field: &Field<'_>) -> fmt::Result {
    match (field.mask().checked_ilog2(), field.mask().trailing_zeros()) {
        (None, _) => write!(f, "{:7}", ""),
        (Some(high), low) if high == low => write!(f, "[{high:5}]"),
        (Some(high), low) => write!(f, "[{high:2}:{low:2}]"),
    }
}

/// As `hexdump` does, it writes `*` for lines that repeat the one before.
fn as_lines(f: &mut Formatter<'_>, part: &Part<'_>) -> fmt::Result {
    let (mut last, mut is_repeating) = (&[][..], false);
    let offsets = (part.offset..).step_by(BYTES_PER_LINE);
    for (offset, line) in offsets.zip(part.bytes.chunks(BYTES_PER_LINE)) {
        if line != last {
            write!(f, "  {offset:#06x}")?;
            line.iter().try_for_each(|byte| write!(f, " {byte:02x}"))?;
            writeln!(f)?;
        } else if !is_repeating {
            writeln!(f, "  *")?;
        }
        (last, is_repeating) = (line, line == last);
    }
    Ok(())
}
