//! The names by which a card is opened.

use std::fmt;
use std::str::FromStr;

use bareverbs::Guid;

use crate::Error;

/// Which card to open.
///
/// ```
/// use bareverbs::Guid;
/// use bareverbs_linux::Selector;
///
/// assert_eq!("0002:C903:0000:0001".parse(), Ok(Selector::Guid(Guid(0x0002_c903_0000_0001))));
/// assert_eq!("vfio:03:00.0".parse::<Selector>()?.to_string(), "vfio:0000:03:00.0");
/// # Ok::<(), bareverbs_linux::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Selector {
    /// The kernel's name for an RDMA device, such as `mlx4_0`.
    Name(String),
    /// The node GUID of an RDMA device: sixteen hex digits, with or without `0x` or colons.
    Guid(Guid),
    /// A PCI function that is bound to `vfio-pci`: `vfio:` and its address.
    Vfio(PciAddress),
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        /// `IB_DEVICE_NAME_MAX`, less the terminator.
        const LONGEST_NAME: usize = 63;
        let name = text.trim();
        let fits = |c: char| !c.is_whitespace() && !c.is_control() && c != '/';
        if let Some(address) = name.to_ascii_lowercase().strip_prefix("vfio:") {
            address.parse().map(Self::Vfio).map_err(|_| Error::BadName { name: text.into() })
        } else if let Some(guid) = parse_guid(name) {
            Ok(Self::Guid(guid))
        } else if (1..=LONGEST_NAME).contains(&name.len())
            && name.chars().all(fits)
            && name.parse::<PciAddress>().is_err()
        {
            Ok(Self::Name(name.into()))
        } else {
            Err(Error::BadName { name: text.into() })
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
            Self::Vfio(address) => write!(f, "vfio:{address}"),
        }
    }
}

/// Hex digits and nothing else, which is stricter than `from_str_radix`.
fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

pub(crate) fn parse_guid(text: &str) -> Option<Guid> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    let digits = digits.replace(':', "");
    hex(&digits).filter(|_| digits.len() == 16).map(Guid)
}

/// The address of a PCI function, written `0000:03:00.0`. The domain may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        let below = |digits, end| hex(digits).filter(|&value| value < end).map(|value| value as u8);
        Some(Self {
            domain: hex(domain)?.try_into().ok()?,
            bus: below(bus, 256)?,
            device: below(device, 32)?,
            function: below(function, 8)?,
        })
    }
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.trim()).ok_or_else(|| Error::BadName { name: text.into() })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_means_the_same_card() {
        let same = |shown: &str, spellings: &[&str]| {
            for spelling in spellings {
                assert_eq!(spelling.parse::<Selector>().unwrap().to_string(), shown);
            }
        };
        same("mlx4_0", &["mlx4_0", " mlx4_0\r\n"]);
        same("vfio:0000:af:1f.7", &["vfio:0000:af:1f.7", "VFIO:AF:1F.7", "vfio: af:1f.7"]);
        same("vfio:10000:01:00.0", &["vfio:10000:1:0.0"]);
        same(
            "0002:c903:0000:00ab",
            &["0002c903000000ab", "0x0002C903000000AB", "00:02:c9:03:00:00:00:ab"],
        );
    }

    #[test]
    fn text_that_cannot_be_a_name_is_refused() {
        let long = "x".repeat(64);
        let addresses = ["vfio:", "vfio:00:20.0", "vfio:00:03.8", "vfio:100:0.0", "vfio:+0:3.0"];
        for text in ["", "../x", "a b", "a\0", "0000:00:03.0", &long].into_iter().chain(addresses) {
            assert_eq!(text.parse::<Selector>(), Err(Error::BadName { name: text.into() }));
        }
    }
}
