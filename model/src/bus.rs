//! What lies on the far side of a card's connector.

use core::any::Any;

/// The memory and the interrupt lines of whatever a card is plugged into.
///
/// The card calls these with the fabric locked, so they must not call back into it, and a panic in
/// one ends the process.
///
/// Addresses come from an untrusted driver. An aligned access of four or eight bytes must be a single
/// access, because owner bits and doorbell records are read and written while the driver runs.
pub trait Bus: Any + Send {
    /// Reads memory.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError>;

    /// Writes memory.
    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError>;

    /// Follows each change of the INTx pin.
    fn set_intx(&mut self, asserted: bool);

    /// Delivers an MSI-X interrupt. The vector table and its masks are the implementer's.
    fn send_msix(&mut self, vector: u16);
}

/// Why a card could not reach memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BusError {
    /// Some of the range is not mapped for the card.
    #[error("the memory is not mapped")]
    Unmapped,
    /// Some of the range may only be read.
    #[error("the memory is read-only")]
    ReadOnly,
}

/// The bus of a card that is plugged into nothing.
pub(crate) struct Unplugged;

impl Bus for Unplugged {
    fn read(&mut self, _: u64, _: &mut [u8]) -> Result<(), BusError> {
        Err(BusError::Unmapped)
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<(), BusError> {
        Err(BusError::Unmapped)
    }

    fn set_intx(&mut self, _: bool) {}

    fn send_msix(&mut self, _: u16) {}
}
