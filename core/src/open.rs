//! Opening a card that nothing else drives: which family it is, and that family's bring-up.

use crate::backend::Host;
use crate::hal::Platform;
use crate::pci::Config;
use crate::{Device, Error, MemoryNeeds, Profile, Result};

/// What a family's driver makes of a PCI function.
pub(crate) enum Match {
    /// It brings it up.
    Drives,
    /// It knows it as this kind of card, which it cannot bring up.
    Refuses(&'static str),
}

/// One family's own bring-up.
pub(crate) struct Driver {
    /// Takes a PCI vendor and device number.
    pub identify: fn(u16, u16) -> Option<Match>,
    pub open: fn(Host, &Profile) -> Result<Device>,
}

/// Finds what a profile needs. It is apart from [`Driver`] so that only its users link it.
type Measure = fn(&'static dyn Platform, &Profile) -> Result<MemoryNeeds>;

macro_rules! drivers {
    ($($feature:literal $module:ident;)*) => {
        const DRIVERS: &[Driver] = &[$(#[cfg(feature = $feature)] crate::families::$module::firmware::DRIVER,)*];
        const MEASURES: &[Measure] = &[$(#[cfg(feature = $feature)] crate::families::$module::firmware::measure,)*];
    };
}

drivers! {
    "mlx4" mlx4;
    "mthca" mthca;
    "bnxt_re" bnxt_re;
}

/// Whether a PCI function with these numbers is a card of a selected family, for a port's scan of
/// its bus. [`Device::open`] brings such a card up, or says why its kind needs a kernel's driver.
///
/// ```
/// assert!(bareverbs::hal::recognizes(0x15b3, 0x1003)); // ConnectX-3
/// assert!(!bareverbs::hal::recognizes(0x1af4, 0x1041)); // virtio-net
/// ```
pub fn recognizes(vendor: u16, device: u16) -> bool {
    DRIVERS.iter().any(|driver| (driver.identify)(vendor, device).is_some())
}

/// Stops the platform's card if a family drives it, and returns that family's row of `table`.
///
/// After a warm restart the card still runs on the last driver's memory. So it is stopped before
/// anything is allocated, and before any step that can fail.
fn stop_card<T>(table: &'static [T], platform: &dyn Platform) -> Result<&'static T> {
    let config = Config(platform.config());
    let (vendor, device) = config.identity().ok_or(Error::DeviceGone)?;
    let mut rows = DRIVERS.iter().zip(table);
    match rows.find_map(|(driver, row)| Some(((driver.identify)(vendor, device)?, row))) {
        Some((Match::Drives, row)) => {
            // If that fails, the reset that follows still stops it.
            config.stop();
            Ok(row)
        }
        Some((Match::Refuses(what), _)) => Err(Error::UndrivableCard { what }),
        None => Err(Error::UnknownCard { vendor, device }),
    }
}

impl Device {
    /// Resets the platform's card and brings it up, with the default [`Profile`].
    ///
    /// Its ports are enabled, but on InfiniBand they carry traffic only once a subnet manager has
    /// set them up, and that needs [`service`](Self::service) to be called. After a failure the
    /// card has been stopped and everything has been freed. The card may have been left running,
    /// as after a warm restart.
    ///
    /// ```
    /// use bareverbs::Device;
    /// use bareverbs_model::{Fabric, Model};
    ///
    /// let card = Fabric::new().add(Model::Mlx4)?;
    /// let device = Device::open(card.host()?)?;
    /// device.wait_until_active(1, core::time::Duration::from_secs(60))?;
    /// assert_eq!(device.info().node_guid, card.guid());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open(platform: impl Platform) -> Result<Self> {
        Self::open_with(platform, &Profile::new())
    }

    /// As [`open`](Self::open), for as many objects as `profile` says.
    pub fn open_with(platform: impl Platform, profile: &Profile) -> Result<Self> {
        let driver = stop_card(DRIVERS, &platform)?;
        (driver.open)(Host::new(platform)?, profile)
    }
}

impl Profile {
    /// Asks the platform's card how much memory it needs for this profile.
    ///
    /// Only running firmware can tell, so this resets the card, starts its firmware and stops it
    /// again. That borrows the firmware's own area; if even that is not there, the error gives its
    /// size.
    ///
    /// ```
    /// use bareverbs::{Device, Profile};
    /// use bareverbs_model::{Fabric, Model};
    ///
    /// let (mut platform, profile) = (Fabric::new().add(Model::Mlx4)?.host()?, Profile::small());
    /// assert!(profile.memory(&mut platform)?.dma_bytes < 1 << 20);
    /// let device = Device::open_with(platform, &profile)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn memory<P: Platform>(&self, platform: &mut P) -> Result<MemoryNeeds> {
        let measure = stop_card(MEASURES, platform)?;
        // SAFETY: a `P` holds no borrow, and `measure` keeps nothing that refers to it.
        let mut needs = measure(unsafe { &*core::ptr::from_ref::<P>(platform) }, self)?;
        needs.private_bytes += crate::hal::Region::footprint(size_of::<(P, u8)>());
        Ok(needs)
    }
}
