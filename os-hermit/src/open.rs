//! From the machine's PCI bus to an open device.

use bareverbs::{Device, Profile};

use crate::card::scan;
use crate::{Card, Error, Function, machine};

/// The cards of the selected families, open or not, in the order of their PCI addresses.
///
/// ```no_run
/// for card in bareverbs_hermit::cards()? {
///     println!("{card} has the GUID {}", card.open()?.info().node_guid);
/// }
/// # Ok::<(), bareverbs_hermit::Error>(())
/// ```
pub fn cards() -> Result<Vec<Card>, Error> {
    Ok(scan(machine::this()?))
}

impl Card {
    /// Resets it, and brings it up with the default [`Profile`].
    pub fn open(&self) -> Result<Device, Error> {
        self.open_with(&Profile::new())
    }

    /// As [`open`](Self::open), for as many objects as `profile` says.
    pub fn open_with(&self, profile: &Profile) -> Result<Device, Error> {
        Ok(Device::open_with(self.claim()?, profile)?)
    }

    /// Takes the card and maps its registers, but does not bring it up. That is for whatever
    /// takes a [`Platform`](bareverbs::hal::Platform).
    ///
    /// ```no_run
    /// use bareverbs::{Device, Profile};
    ///
    /// let mut function = bareverbs_hermit::cards()?[0].claim()?;
    /// println!("{:?}", Profile::small().memory(&mut function)?);
    /// let device = Device::open_with(function, &Profile::small())?;
    /// # Ok::<(), bareverbs_hermit::Error>(())
    /// ```
    pub fn claim(&self) -> Result<Function, Error> {
        Function::claim(machine::this()?, *self)
    }
}
