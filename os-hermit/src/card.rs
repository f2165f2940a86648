//! Finding cards on the PCI bus.

use std::fmt;

use pci_types::{ConfigRegionAccess, PciAddress, PciHeader};

/// A card that [`cards`](crate::cards) found. It is shown as `15b3:1003 at 01:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub(crate) address: PciAddress,
    id: (u16, u16),
}

/// The firmware has numbered the buses behind every bridge, so trying all numbers finds them all.
pub(crate) fn scan(config: impl ConfigRegionAccess + Copy) -> Vec<Card> {
    const DEVICES: u8 = 32;
    const FUNCTIONS: u8 = 8;
    let mut cards = Vec::new();
    for (bus, device) in (0..=u8::MAX).flat_map(|bus| (0..DEVICES).map(move |it| (bus, it))) {
        let header = |function| PciHeader::new(PciAddress::new(0, bus, device, function));
        if header(0).id(config).0 == u16::MAX {
            continue;
        }
        // A device with one function may answer for it at all eight numbers.
        let functions = if header(0).has_multiple_functions(config) { FUNCTIONS } else { 1 };
        let all = (0..functions).map(header);
        let all = all.map(|header| Card { address: header.address(), id: header.id(config) });
        cards.extend(all.filter(|card| bareverbs::hal::recognizes(card.id.0, card.id.1)));
    }
    cards
}

impl Card {
    /// Its PCI bus, device and function numbers.
    pub fn address(&self) -> (u8, u8, u8) {
        (self.address.bus(), self.address.device(), self.address.function())
    }

    /// Its PCI vendor and device numbers.
    pub fn id(&self) -> (u16, u16) {
        self.id
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((vendor, model), (bus, device, function)) = (self.id, self.address());
        f.pad(&format!("{vendor:04x}:{model:04x} at {bus:02x}:{device:02x}.{function}"))
    }
}

#[cfg(all(test, feature = "mlx4"))]
mod tests {
    use super::*;

    #[derive(Clone, Copy)]
    struct Bus;

    impl ConfigRegionAccess for Bus {
        unsafe fn read(&self, address: PciAddress, offset: u16) -> u32 {
            const CARD: u32 = 0x1003_15b3;
            const OTHER: u32 = 0x1041_1af4;
            let (id, has_more) = match (address.bus(), address.device(), address.function()) {
                (0, 1, 0) => (OTHER, false),
                (0, 2, _) => (CARD, false),
                (255, 31, 0) => (OTHER, true),
                (255, 31, 7) => (CARD, false),
                _ => return u32::MAX,
            };
            if offset == 0 { id } else { u32::from(has_more) << 23 }
        }

        unsafe fn write(&self, _: PciAddress, _: u16, _: u32) {
            panic!("a scan writes nothing");
        }
    }

    #[test]
    fn a_scan_finds_each_card_once_on_any_bus_and_function() {
        let found: Vec<_> = scan(Bus).iter().map(Card::to_string).collect();
        assert_eq!(found, ["15b3:1003 at 00:02.0", "15b3:1003 at ff:1f.7"]);
    }
}
