//! Opening a card that nothing else drives: which family it is, and that family's bring-up.

use crate::backend::{AnyControl, Host, Setup};
use crate::families::{Driver, Match, with_driver};
use crate::hal::{Platform, Region};
use crate::logging::{note, warning};
use crate::pci::Config;
use crate::{Device, Error, Family, MemoryNeeds, Profile, Result};

/// Stops the platform's card if a family drives it, and returns that family.
///
/// After a warm restart the card still runs on the last driver's memory. So it is stopped before
/// anything is allocated, and before any step that can fail.
fn stop_card(platform: &dyn Platform) -> Result<Family> {
    let config = Config(platform.config());
    let (vendor, device) = config.identity().ok_or(Error::DeviceGone)?;
    match Family::identify(vendor, device) {
        Some((family, Match::Drives)) => {
            // If that fails, the reset that follows still stops it.
            config.stop();
            Ok(family)
        }
        Some((_, Match::Refuses(what))) => Err(Error::UndrivableCard { what }),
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
        let family = stop_card(&platform)?;
        let host = Host::new(platform)?;
        // SAFETY: the device takes `host`, and drops it after the control path.
        let opened = AnyControl::open(family, unsafe { host.platform() }, profile);
        let (control, setup) = opened.inspect_err(|error| {
            warning!(
                "the card did not open: {}; {}",
                error,
                error.advice().unwrap_or("see the log")
            );
        })?;
        note!("the card is open");
        Self::new(control, Setup { host: Some(host), ..setup })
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
        let family = stop_card(platform)?;
        // SAFETY: a `P` holds no borrow, and `measure` keeps nothing that refers to it.
        let platform = unsafe { &*core::ptr::from_ref::<P>(platform) };
        let measured = with_driver!(family, D => D::measure(platform, self));
        let (mut needs, key_bits) =
            measured.ok_or(Error::Invalid("this build lacks the card's family"))??;
        let own = Device::private_bytes(key_bits) + Region::footprint(size_of::<(P, u8)>());
        needs.private_bytes = needs.private_bytes.saturating_add(own + Region::EDGES);
        Ok(needs)
    }
}
