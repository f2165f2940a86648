//! Numbers as people type them, and the limits on them.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};
use bareverbs::Mtu;
use parse_size::{ByteSuffix, Config};

/// The most bytes in a message, and in all the buffers of one queue.
pub const MAX_BYTES: u32 = 1 << 30;
/// The bytes that a queue of the default depth takes at most. Linux lets a user pin 8 MiB.
const DEFAULT_BYTES: u32 = 2 << 20;

const BYTES: Config = Config::new().with_binary();
const DEPTH: Config = BYTES.with_byte_suffix(ByteSuffix::Deny);
const COUNT: Config = Config::new().with_byte_suffix(ByteSuffix::Deny);

fn parse(text: &str, config: Config) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    // To some, 4.096 is 4096. The stock tools read 010 as octal, and 096 may be the end of 4,096.
    let has_no_unit = !text.trim_end_matches('b').contains(char::is_alphabetic);
    let is_padded = matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
    config.parse_size(&text).ok().filter(|_| !(is_padded || has_no_unit && text.contains('.')))
}

/// A parser of whole numbers in `range`, in which `k` is 1000.
pub fn count<N: TryFrom<u64>>(
    range: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<N> + Clone + Send + Sync + 'static {
    move |text| {
        let number = parse(text, COUNT).filter(|number| range.contains(number));
        number.and_then(|number| number.try_into().ok()).with_context(|| {
            format!("give a whole number from {} to {}", range.start(), range.end())
        })
    }
}

/// A parser of whole numbers from `least` to a limit that only the card or another flag can tell.
pub fn limited<N: TryFrom<u64>>(
    least: u64,
    most: &'static str,
) -> impl Fn(&str) -> Result<N> + Clone + Send + Sync + 'static {
    move |text| {
        let number = count(least..=u64::MAX)(text).ok();
        number.with_context(|| format!("give a whole number from {least} to {most}"))
    }
}

/// Parses the number of a card's port.
pub fn port(text: &str) -> Result<u8> {
    limited(1, "the card's last port")(text)
}

/// Parses a message size, in which `k` is 1024.
pub fn size(text: &str) -> Result<u32> {
    let size = parse(text, BYTES).filter(|&size| size <= MAX_BYTES.into());
    let size = size.context(
        "give a number of bytes such as 4096 or 4k, from 0 to 1073741824 (1G) or to the limit of \
         the port, the transport or the operation",
    )?;
    Ok(size as u32)
}

/// Parses a depth or a number of queues, in which `k` is 1024.
pub fn depth(text: &str) -> Result<u32> {
    let depth = parse(text, DEPTH).and_then(|depth| depth.try_into().ok());
    depth
        .filter(|&depth| depth != 0)
        .context("give a whole number from 1 to what the card and --size allow")
}

/// Parses an MTU in bytes.
pub fn mtu(text: &str) -> Result<Mtu> {
    size(text)
        .ok()
        .and_then(Mtu::from_bytes)
        .context("give 256, 512, 1024, 2048 or 4096, up to the port's MTU")
}

/// The lowest of some limits, with what sets it.
pub fn least<const N: usize>(limits: [(u32, &'static str); N]) -> (u32, &'static str) {
    limits.into_iter().min_by_key(|&(limit, _)| limit).unwrap_or((u32::MAX, ""))
}

/// The depth of a queue whose requests each own `size` bytes: the one that `flag` asked for, or as
/// much of `default` as takes little memory. The card takes up to `limit`.
pub fn fit_depth(
    flag: &str,
    asked: Option<u32>,
    default: u32,
    size: u32,
    limit: u32,
) -> Result<u32> {
    let fitting = |bytes: u32| (bytes / size.max(1)).min(limit).max(1);
    let depth = asked.unwrap_or(default.min(fitting(DEFAULT_BYTES)));
    match fitting(MAX_BYTES) {
        most if (1..=most).contains(&depth) => {}
        most if most == limit => bail!("{flag} is {depth}, but this card takes 1 to {most}"),
        most => bail!(
            "{flag} is {depth}, but 1 to {most} buffers of {size} bytes fit the limit of 1 GiB"
        ),
    }
    Ok(depth)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_gives_the_same_size() {
        for text in ["4096", "4k", "4K", "4KiB", "4kib", "4 KB", "0x1000", "4_096", " 4096\r\n"] {
            assert_eq!(size(text).unwrap(), 4096, "{text:?}");
        }
        assert_eq!(["0", "1.5k", "1G"].map(|text| size(text).unwrap()), [0, 1536, MAX_BYTES]);
    }

    #[test]
    fn a_size_that_could_mean_two_things_is_refused() {
        for text in ["", "-1", "4.096", "4.096B", "4,096", "010", "k", "4x", "1025M", "1e30"] {
            assert!(size(text).is_err(), "{text:?} gave {:?}", size(text));
        }
    }

    #[test]
    fn counts_are_decimal_and_depths_are_binary() {
        assert_eq!(count::<u32>(1..=1_000_000)("10k").unwrap(), 10_000);
        assert_eq!(count::<u32>(1..=1_000_000)("1e6").unwrap(), 1_000_000);
        assert_eq!(depth("4k").unwrap(), 4096);
    }

    #[test]
    fn only_a_default_depth_shrinks_to_fit() {
        let fit = |asked, size| fit_depth("--depth", asked, 500, size, 1000).ok();
        assert_eq!(
            [0, 4096, 1 << 20, MAX_BYTES].map(|it| fit(None, it).unwrap()),
            [500, 500, 2, 1]
        );
        assert_eq!(fit(Some(1000), 1 << 20), Some(1000));
        assert_eq!([fit(Some(1001), 1), fit(Some(2), MAX_BYTES)], [None, None]);
    }
}
