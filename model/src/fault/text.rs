//! Faults as text, for command lines and logs.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;
use core::time::Duration;

use bareverbs::Status;

use super::{Fault, When};

const MAX_TEXT: usize = 200;
const MAX_FLAP: Duration = Duration::from_secs(3600);
const UNITS: [(&str, u64); 4] = [("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];

/// Each fault's name, and what it is when the text gives no value.
const FAULTS: [(&str, Fault); 17] = [
    ("command-status", Fault::CommandStatus { opcode: None, status: 1 }),
    ("command-hang", Fault::CommandHang { opcode: None }),
    ("allocation", Fault::Allocation),
    ("dma", Fault::Dma),
    ("removal", Fault::Removal),
    ("fatal", Fault::Fatal),
    ("send-status", Fault::SendStatus(Status::LocalOperation)),
    ("receive-status", Fault::ReceiveStatus(Status::LocalOperation)),
    ("malformed-cqe", Fault::MalformedCqe),
    ("cq-overrun", Fault::CqOverrun),
    ("lost-interrupt", Fault::LostInterrupt),
    ("spurious-interrupt", Fault::SpuriousInterrupt),
    ("link-flap", Fault::LinkFlap(Duration::from_millis(1))),
    ("packet-loss", Fault::PacketLoss),
    ("packet-duplication", Fault::PacketDuplication),
    ("packet-reordering", Fault::PacketReordering),
    ("packet-corruption", Fault::PacketCorruption),
];

const STATUSES: [(&str, Status); 16] = [
    ("success", Status::Success),
    ("local-length", Status::LocalLength),
    ("local-operation", Status::LocalOperation),
    ("local-protection", Status::LocalProtection),
    ("flushed", Status::Flushed),
    ("window-bind", Status::WindowBind),
    ("bad-response", Status::BadResponse),
    ("local-access", Status::LocalAccess),
    ("remote-invalid-request", Status::RemoteInvalidRequest),
    ("remote-access", Status::RemoteAccess),
    ("remote-operation", Status::RemoteOperation),
    ("retry-exceeded", Status::RetryExceeded),
    ("rnr-retry-exceeded", Status::RnrRetryExceeded),
    ("remote-aborted", Status::RemoteAborted),
    ("general", Status::General),
    ("malformed", Status::Malformed),
];
/// Those that a card can fail a request with.
const FAILURES: &[(&str, Status)] = STATUSES.split_at(15).0.split_at(1).1;

/// A [`Fault`], when it strikes and in which card: what `--fault` takes.
///
/// The text is the fault's name, perhaps `=` and a value, and then options after commas: one of
/// `nth=N`, `rate=R` and `always`, and perhaps `card=N`. Letter case does not matter, and `_` does
/// for `-`. `docs/model.md` lists the names.
///
/// ```
/// use bareverbs::Status;
/// use bareverbs_model::{Fabric, Fault, FaultSpec, Model, When};
///
/// let spec: FaultSpec = "send-status=remote-access,nth=3".parse()?;
/// assert_eq!(spec, FaultSpec::new(Fault::SendStatus(Status::RemoteAccess), When::Nth(3)));
///
/// let fabric = Fabric::new();
/// fabric.arm("command-status,always,card=2".parse()?);
/// assert!(fabric.add(Model::Mlx4)?.open().is_ok());
/// assert!(fabric.add(Model::Mlx4)?.open().is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct FaultSpec {
    /// What goes wrong.
    pub fault: Fault,
    /// On which of its occasions.
    pub when: When,
    /// The only card that it is for, counted from 1 in the order in which they are added.
    pub card: Option<usize>,
}

impl FaultSpec {
    /// A fault for the whole fabric.
    pub const fn new(fault: Fault, when: When) -> Self {
        Self { fault, when, card: None }
    }
}

/// Text that is no [`FaultSpec`]. Its message says which part is wrong, and what would be right.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseFaultError(String);

type Parsed<T> = Result<T, ParseFaultError>;

macro_rules! refusal {
    ($($message:tt)+) => {
        ParseFaultError(format!($($message)+))
    };
}

impl FromStr for FaultSpec {
    type Err = ParseFaultError;

    fn from_str(text: &str) -> Parsed<Self> {
        if text.len() > MAX_TEXT {
            return Err(refusal!("a fault has {MAX_TEXT} bytes at most, not {}", text.len()));
        }
        let text = text.to_ascii_lowercase();
        let mut parts =
            text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(|part| {
                part.split_once('=').map_or((part, None), |(key, it)| (key.trim(), Some(it.trim())))
            });
        let (name, value) = parts.next().unwrap_or_default();
        let mut fault = with_value(named(&FAULTS, "fault", name)?, name, value)?;
        let (mut when, mut card) = (None, None);
        for (key, value) in parts {
            let repeated = match (key, value, &mut fault) {
                ("nth", Some(nth), _) => {
                    when.replace(When::Nth(number(key, nth, 1, u64::MAX)?)).is_some()
                }
                ("rate", Some(value), _) => when.replace(When::Rate(rate(value)?)).is_some(),
                ("always", None, _) => when.replace(When::Always).is_some(),
                ("card", Some(value), _) => {
                    // Only the fabric knows how many cards it has.
                    let number = number(key, value, 1, u8::MAX.into()).or(Err(refusal!(
                        "card is {value:?}; give a whole number from 1 to the fabric's last card"
                    )))?;
                    card.replace(number as usize).is_some()
                }
                (
                    "opcode",
                    Some(value),
                    Fault::CommandStatus { opcode, .. } | Fault::CommandHang { opcode },
                ) => opcode.replace(number(key, value, 0, u16::MAX.into())? as u16).is_some(),
                _ => {
                    return Err(refusal!(
                        "{key:?} is none of nth=N, rate=R, always, card=N and, for a command, \
                         opcode=N; a comma starts an option, so a number can have none"
                    ));
                }
            };
            if repeated {
                return Err(refusal!("{key} goes against an earlier option; give one of them"));
            }
        }
        let unsaid = || refusal!("say when: {name},nth=N or {name},rate=R or {name},always");
        Ok(Self { fault, when: when.ok_or_else(unsaid)?, card })
    }
}

fn with_value(fault: Fault, name: &str, value: Option<&str>) -> Parsed<Fault> {
    let Some(value) = value else { return Ok(fault) };
    Ok(match fault {
        Fault::CommandStatus { opcode, .. } => {
            Fault::CommandStatus { opcode, status: number(name, value, 0, 255)? as u8 }
        }
        Fault::SendStatus(_) => Fault::SendStatus(named(FAILURES, "status", value)?),
        Fault::ReceiveStatus(_) => Fault::ReceiveStatus(named(FAILURES, "status", value)?),
        Fault::LinkFlap(_) => Fault::LinkFlap(duration(value)?),
        _ => return Err(refusal!("{name} takes no value; write {name},nth=N or {name},rate=R")),
    })
}

/// Looks a name up, however its words are joined.
fn named<T: Copy>(table: &[(&str, T)], kind: &str, name: &str) -> Parsed<T> {
    let letters = |name: &str| name.replace(['-', '_', ' '], "");
    let found = table.iter().find(|(known, _)| letters(known) == letters(name));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|&(name, _)| name).collect();
        refusal!("{name:?} is no {kind}; give one of {}", names.join(", "))
    })
}

/// Decimal, with `k` for thousands and `m` for millions, or hex.
fn number(what: &str, text: &str, least: u64, most: u64) -> Parsed<u64> {
    let digits = text.replace('_', "");
    let decimal = |digits: &str, scale| digits.parse::<u64>().ok()?.checked_mul(scale);
    let value = match (digits.strip_prefix("0x"), digits.strip_suffix('k')) {
        (Some(hex), _) => u64::from_str_radix(hex, 16).ok(),
        (_, Some(thousands)) => decimal(thousands, 1000),
        _ => digits.strip_suffix('m').map_or(decimal(&digits, 1), |it| decimal(it, 1_000_000)),
    };
    let refuse = || refusal!("{what} is {text:?}; give a whole number from {least} to {most}");
    value.filter(|value| (least..=most).contains(value)).ok_or_else(refuse)
}

fn rate(text: &str) -> Parsed<f64> {
    let rate = match text.strip_suffix('%') {
        Some(percent) => percent.trim_end().parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let refuse = || refusal!("rate is {text:?}; give 0 to 1, such as 0.05, or a share such as 5%");
    rate.ok().filter(|rate| (0.0..=1.0).contains(rate)).ok_or_else(refuse)
}

fn duration(text: &str) -> Parsed<Duration> {
    let plain = text.replace(['µ', 'μ'], "u");
    let time = UNITS.iter().find_map(|&(unit, nanoseconds)| {
        let count: f64 = plain.strip_suffix(unit)?.trim_end().parse().ok()?;
        (count >= 0.0).then(|| Duration::from_nanos((count * nanoseconds as f64 + 0.5) as u64))
    });
    let refuse = || refusal!("{text:?} is no time up to 3600s with its unit: s, ms, us or ns");
    time.filter(|&time| time <= MAX_FLAP).ok_or_else(refuse)
}

impl fmt::Display for Fault {
    /// As the start of a [`FaultSpec`]'s text.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = core::mem::discriminant(self);
        let row = FAULTS.iter().find(|(_, fault)| core::mem::discriminant(fault) == kind);
        f.write_str(row.map_or("", |row| row.0))?;
        match *self {
            Self::CommandStatus { status, .. } => write!(f, "={status}")?,
            Self::SendStatus(status) | Self::ReceiveStatus(status) => {
                let row = STATUSES.iter().find(|row| row.1 == status);
                write!(f, "={}", row.map_or("general", |row| row.0))?;
            }
            Self::LinkFlap(time) => {
                let whole = |unit: &(&str, u64)| time.as_nanos().is_multiple_of(unit.1.into());
                let (unit, size) = UNITS.into_iter().find(whole).unwrap_or(("ns", 1));
                write!(f, "={}{unit}", time.as_nanos() / u128::from(size))?;
            }
            _ => {}
        }
        match *self {
            Self::CommandStatus { opcode: Some(opcode), .. }
            | Self::CommandHang { opcode: Some(opcode) } => write!(f, ",opcode={opcode:#x}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for When {
    /// As an option in a [`FaultSpec`]'s text.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nth(nth) => write!(f, "nth={nth}"),
            Self::Rate(rate) => write!(f, "rate={rate}"),
            Self::Always => f.write_str("always"),
        }
    }
}

impl fmt::Display for FaultSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.fault, self.when)?;
        self.card.map_or(Ok(()), |card| write!(f, ",card={card}"))
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    #[test]
    fn every_fault_comes_back_from_its_text() {
        let statuses = FAILURES
            .iter()
            .flat_map(|&(_, status)| [Fault::SendStatus(status), Fault::ReceiveStatus(status)]);
        let others = [
            Fault::CommandStatus { opcode: Some(0x8001), status: 255 },
            Fault::CommandHang { opcode: Some(0) },
            Fault::LinkFlap(Duration::ZERO),
            Fault::LinkFlap(MAX_FLAP - Duration::from_nanos(1)),
        ];
        for fault in FAULTS.map(|row| row.1).into_iter().chain(statuses).chain(others) {
            for (when, card) in
                [(When::Nth(u64::MAX), None), (When::Rate(1e-7), Some(2)), (When::Always, None)]
            {
                let spec = FaultSpec { fault, when, card };
                assert_eq!(spec.to_string().parse(), Ok(spec));
            }
        }
    }

    #[test]
    fn every_usual_spelling_gives_the_same_fault() {
        for (spellings, meant) in [
            (
                &["Packet_Loss, Rate = 5 %", "PacketLoss,rate=.05,", " packet loss,rate=5e-2\r\n"]
                    [..],
                "packet-loss,rate=0.05",
            ),
            (&["DMA,nth=10k", "dma,nth=10_000", "dma,nth=0x2710"], "dma,nth=10000"),
            (&["link-flap=1.5ms,always", "link-flap=1500 µs,always"], "link-flap=1500us,always"),
            (&["send-status=RemoteAccess,nth=1"], "send-status=remote-access,nth=1"),
        ] {
            for text in spellings {
                assert_eq!(text.parse::<FaultSpec>().unwrap().to_string(), meant);
            }
        }
    }

    #[test]
    fn a_mistake_is_named_with_what_would_be_right() {
        for (text, cause) in [
            ("", "packet-loss"),
            ("loss,nth=1", "packet-loss"),
            ("dma", "dma,nth=N"),
            ("dma=5", "takes no value"),
            ("dma,nth=0", "from 1 to"),
            ("dma,nth=1,000", "a number can have none"),
            ("dma,nth=1.000", "whole number"),
            ("dma,rate=5", "5%"),
            ("dma,rate=0,05", "a number can have none"),
            ("dma,rate=nan", "0 to 1"),
            ("dma,nth=1,rate=1", "earlier option"),
            ("dma,nth=1,opcode=1", "for a command"),
            ("dma,nth=1,card=0", "from 1 to the fabric's last"),
            ("command-status=256,always", "from 0 to 255"),
            ("send-status=success,always", "local-length"),
            ("link-flap=10,always", "unit"),
            ("link-flap=-1s,always", "unit"),
            ("link-flap=1e30s,always", "3600s"),
            (&"a".repeat(201), "200 bytes"),
        ] {
            let error = text.parse::<FaultSpec>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?} gave {error:?}");
        }
    }
}
