//! Finding cards on the PCI bus.

use std::fmt;

use pci_types::{CommandRegister, ConfigRegionAccess, PciAddress, PciHeader, PciPciBridgeHeader};

/// A card that [`cards`](crate::cards) found. It is shown as `15b3:1003 at 01:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub(crate) address: PciAddress,
    id: (u16, u16),
}

/// The firmware has numbered the buses behind every bridge, so trying all numbers finds every function.
fn functions(config: impl ConfigRegionAccess + Copy) -> impl Iterator<Item = PciHeader> {
    const DEVICES: u8 = 32;
    const FUNCTIONS: u8 = 8;
    let slots = (0..=u8::MAX).flat_map(|bus| (0..DEVICES).map(move |device| (bus, device)));
    slots.flat_map(move |(bus, device)| {
        let header = move |function| PciHeader::new(PciAddress::new(0, bus, device, function));
        let count = match header(0) {
            first if first.id(config).0 == u16::MAX => 0,
            first if first.has_multiple_functions(config) => FUNCTIONS,
            // A device with one function may answer for it at all eight numbers.
            _ => 1,
        };
        (0..count).map(header)
    })
}

pub(crate) fn scan(config: impl ConfigRegionAccess + Copy) -> Vec<Card> {
    let all = functions(config).map(|it| Card { address: it.address(), id: it.id(config) });
    all.filter(|card| bareverbs::hal::recognizes(card.id.0, card.id.1)).collect()
}

/// A bridge drops the DMA of all that is behind it unless it is a bus master itself, and firmware
/// need not make it one. Linux does the same in `pci_enable_bridge`.
pub(crate) fn open_bridges(config: impl ConfigRegionAccess + Copy, card: Card) {
    let bridges = functions(config).filter_map(|it| PciPciBridgeHeader::from_header(it, config));
    for mut bridge in bridges {
        // The buses of a bridge that nobody has numbered are 0.
        let first = bridge.secondary_bus_number(config).max(1);
        if (first..=bridge.subordinate_bus_number(config)).contains(&card.address.bus()) {
            let on = CommandRegister::MEMORY_ENABLE | CommandRegister::BUS_MASTER_ENABLE;
            bridge.update_command(config, |command| command | on);
        }
    }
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

    /// Bridges, each as its place and the buses behind it, and the writes to their commands.
    struct Tree(Vec<((u8, u8, u8), [u8; 2])>, std::cell::RefCell<Vec<(u8, u8, u32)>>);

    impl ConfigRegionAccess for &Tree {
        unsafe fn read(&self, at: PciAddress, offset: u16) -> u32 {
            let place = (at.bus(), at.device(), at.function());
            match (self.0.iter().find(|bridge| bridge.0 == place), offset) {
                (None, _) => u32::MAX,
                (_, 0x0c) => 0x81 << 16,
                (Some((_, [first, last])), 0x18) => u32::from_le_bytes([place.0, *first, *last, 0]),
                _ => 0,
            }
        }

        unsafe fn write(&self, at: PciAddress, offset: u16, value: u32) {
            assert_eq!(offset, 4);
            self.1.borrow_mut().push((at.bus(), at.function(), value));
        }
    }

    #[test]
    fn each_bridge_above_a_card_becomes_a_bus_master_and_no_other() {
        let bridges = [
            ((0, 28, 0), [1, 1]),
            ((0, 28, 1), [0, 0]),
            ((0, 28, 4), [2, 4]),
            ((2, 0, 0), [3, 3]),
            ((2, 0, 1), [4, 4]),
        ];
        for (bus, expected) in [(4, &[(0, 4, 6), (2, 1, 6)][..]), (0, &[])] {
            let tree = Tree(bridges.into(), Default::default());
            open_bridges(&tree, Card { address: PciAddress::new(0, bus, 0, 0), id: (0, 0) });
            assert_eq!(*tree.1.borrow(), expected);
        }
    }
}
