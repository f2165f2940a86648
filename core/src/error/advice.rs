//! What to try when a card does not come up.

use super::Error;

const DMA: &str = "check that the card and each bridge above it is a bus master, that an IOMMU lets it \
    through, and that bus addresses are right";
const FIRMWARE: &str = "power the machine off and on, try the card's last firmware, and send us the \
    file that `bareverbs selftest --report` writes";

impl Error {
    /// What to try, if this came from opening a card or from waiting for its port.
    ///
    /// ```
    /// use bareverbs::Device;
    /// use bareverbs_model::{Fabric, HostOptions, Model};
    ///
    /// let host = Fabric::new().add(Model::Mlx4)?.host_with(HostOptions::new().forwards_dma(false))?;
    /// let error = Device::open(host).unwrap_err();
    /// assert!(error.advice().is_some_and(|it| it.contains("bus master")));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn advice(&self) -> Option<&'static str> {
        Some(match *self {
            Self::NoRegisters | Self::MissingBar { .. } => {
                "check that its BARs have addresses, and that each bridge above it passes them on; \
                 on a PC, switch on decoding above 4 GiB"
            }
            // These are the first commands of mlx5 and bnxt_re, and only DMA tells that they have ended.
            Self::NoDma | Self::Timeout { what: "ENABLE_HCA" | "VER_GET", .. } => DMA,
            Self::Dma { .. } => {
                "allow more locked or DMA memory, or open the card with a smaller profile"
            }
            Self::OutOfMemory { .. } => {
                "give the driver more memory, or open the card with a smaller profile"
            }
            Self::ProfileTooLarge { .. } => "leave that figure out, and it shrinks to fit the card",
            Self::PortDown { .. } => {
                "on a ConnectX-3 or older, also check that the port is of its peer's kind, InfiniBand or Ethernet"
            }
            Self::UndrivableCard { .. } => {
                "bind it to Linux's own driver, and open it by its name there"
            }
            Self::DeviceGone | Self::Unstoppable => "check its seat, its power and its cooling",
            Self::FirmwareFailed { .. }
            | Self::Command { .. }
            | Self::BadCard { .. }
            | Self::Timeout { .. } => FIRMWARE,
            _ => return None,
        })
    }
}
