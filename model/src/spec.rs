//! The options of a card that is yet to be built.

use crate::Model;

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
