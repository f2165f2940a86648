//! The options of a card that is yet to be built.

use alloc::string::{String, ToString};
use core::str::FromStr;

use bareverbs::LinkLayer;

use crate::families::names::{UnknownModel, is_named};
use crate::{Figure, Model, Personality};

/// A card to be built. A family ignores the options that it has no use for.
///
/// ```
/// use bareverbs_model::{CardSpec, Fabric, Model};
///
/// let card = Fabric::new().add(CardSpec::new(Model::Mlx4).ports(2).large_entries(false))?;
/// assert_eq!(card.model(), Model::Mlx4);
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CardSpec {
    pub(crate) model: Model,
    pub(crate) ports: u8,
    pub(crate) large_entries: bool,
    pub(crate) blueflame: bool,
    pub(crate) early_firmware: bool,
    pub(crate) firmware_pages: u16,
    pub(crate) command_log: usize,
    pub(crate) harsh: bool,
    pub(crate) cables: [LinkLayer; 2],
    pub(crate) figures: &'static [Figure],
}

impl CardSpec {
    /// A card with every option at its default.
    pub const fn new(model: Model) -> Self {
        Self {
            model,
            ports: 1,
            large_entries: true,
            blueflame: true,
            early_firmware: false,
            firmware_pages: 64,
            command_log: 1024,
            harsh: false,
            cables: [LinkLayer::Ethernet; 2],
            figures: &[],
        }
    }

    /// The number of ports: 1 (the default) or 2.
    pub const fn ports(self, ports: u8) -> Self {
        Self { ports, ..self }
    }

    /// Whether the card offers completion and event entries of 64 bytes. By default it does.
    pub const fn large_entries(self, large_entries: bool) -> Self {
        Self { large_entries, ..self }
    }

    /// Whether the card offers BlueFlame. By default it does.
    pub const fn blueflame(self, blueflame: bool) -> Self {
        Self { blueflame, ..self }
    }

    /// Whether an mlx5 card acts as the first ones did: its port is read by management datagrams, its
    /// CQEs are of version 0, and Linux cannot register memory by UMR. By default it does not.
    pub const fn early_firmware(self, early_firmware: bool) -> Self {
        Self { early_firmware, ..self }
    }

    /// The pages of 4 KiB that the firmware asks for. The default is 64; real cards want thousands.
    pub const fn firmware_pages(self, firmware_pages: u16) -> Self {
        Self { firmware_pages, ..self }
    }

    /// Whether the card spoils all that Linux's drivers do not rely on. By default it does not.
    ///
    /// Capabilities that Linux ignores are zero, and the error buffer holds junk until the firmware
    /// runs. A reset takes 1.5 s, and a dropped management datagram gets any status. DMA needs the
    /// payload size that the host set. A NetXtreme's link needs a forced speed, its health register
    /// is elsewhere, its tables keep entries back, and it reports a harmless event.
    pub const fn harsh(self, harsh: bool) -> Self {
        Self { harsh, ..self }
    }

    /// What the two ports of a [`Model::Mlx4Roce`] are cabled to. The default is Ethernet.
    pub const fn cables(self, cables: [LinkLayer; 2]) -> Self {
        Self { cables, ..self }
    }

    /// Numbers that the card reports in place of the model's own. [`Personality`] has real cards'.
    pub const fn figures(self, figures: &'static [Figure]) -> Self {
        Self { figures, ..self }
    }

    /// The kind of card.
    pub const fn model(&self) -> Model {
        self.model
    }

    /// How many of the latest firmware commands are kept. The default is 1024.
    pub const fn command_log(self, command_log: usize) -> Self {
        Self { command_log, ..self }
    }
}

impl From<Model> for CardSpec {
    fn from(model: Model) -> Self {
        Self::new(model)
    }
}

impl FromStr for CardSpec {
    type Err = ParseCardError;

    /// Takes the name of a [`Model`] or a [`Personality`], and then options after commas:
    /// `model:mlx4,ports=2,harsh`. [`ParseCardError`] lists them.
    fn from_str(text: &str) -> Result<Self, ParseCardError> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let card = match Personality::ALL.iter().find(|it| is_named(it.name, name)) {
            Some(personality) => personality.card,
            None => Self::new(name.parse()?),
        };
        parts.filter(|option| !option.is_empty()).try_fold(card, |card, option| {
            let lower = option.to_ascii_lowercase();
            let (name, value) = lower.split_once('=').unwrap_or((&lower, "on"));
            let layer =
                |name| if name == "ethernet" { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
            Ok(match (name.trim(), value.trim()) {
                ("ports", ports) if let Ok(ports) = ports.parse() => card.ports(ports),
                ("cqe", size @ ("32" | "64")) => card.large_entries(size == "64"),
                ("blueflame", state @ ("on" | "off")) => card.blueflame(state == "on"),
                ("harsh", state @ ("on" | "off")) => card.harsh(state == "on"),
                ("firmware", age @ ("early" | "late")) => card.early_firmware(age == "early"),
                ("cable1", to @ ("ethernet" | "infiniband")) => {
                    card.cables([layer(to), card.cables[1]])
                }
                ("cable2", to @ ("ethernet" | "infiniband")) => {
                    card.cables([card.cables[0], layer(to)])
                }
                _ => return Err(ParseCardError::Option(option.to_string())),
            })
        })
    }
}

/// Text that describes no card.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseCardError {
    /// Its name is no model's, and no personality's.
    #[error("{0}; those with real cards' figures are {names}", names = personalities())]
    Name(#[from] UnknownModel),
    /// That is none of `harsh`, `ports=N`, `cqe=32|64`, `blueflame=on|off`, `firmware=early|late`,
    /// and `cable1` or `cable2` with `=ethernet|infiniband`.
    #[error(
        "{0:?} is none of harsh, ports=N, cqe=32|64, blueflame=on|off, firmware=early|late and \
         cable1|cable2=ethernet|infiniband"
    )]
    Option(String),
}

fn personalities() -> String {
    Personality::ALL.iter().map(|it| it.name).collect::<alloc::vec::Vec<_>>().join(", ")
}
