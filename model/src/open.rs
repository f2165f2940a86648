//! Cards that are ready for a test: brought up by the real driver, with their ports active.

use core::time::Duration;

use bareverbs::{Device, Profile};

use crate::{Card, CardSpec, Error, Fabric};

/// How long a port may take to come up, in virtual time.
const LINK_PATIENCE: Duration = Duration::from_secs(5);

impl Card {
    /// Brings the card up in a default [`Host`](crate::Host), and waits until its ports are active.
    ///
    /// For another host or profile, or a port that cannot come up yet, pass
    /// [`host_with`](Self::host_with) to [`Device::open_with`].
    ///
    /// ```
    /// use bareverbs_model::{Fabric, Fault, Model, Resources, When};
    ///
    /// let card = Fabric::new().add(Model::Mlx4)?;
    /// card.inject(Fault::Allocation, When::Nth(5));
    /// assert!(card.open().is_err());
    /// assert_eq!(card.resources(), Resources::default());
    ///
    /// assert_eq!(card.open()?.info().node_guid, card.guid());
    /// assert_eq!(card.take_violations(), []);
    /// # Ok::<(), bareverbs_model::Error>(())
    /// ```
    pub fn open(&self) -> Result<Device, Error> {
        self.open_with(&Profile::new())
    }

    /// The same, with other sizes for the card's tables.
    pub fn open_with(&self, profile: &Profile) -> Result<Device, Error> {
        let device = Device::open_with(self.host()?, profile)?;
        for port in 1..=self.spec.ports {
            device.wait_until_active(port, LINK_PATIENCE)?;
        }
        Ok(device)
    }
}

impl Fabric {
    /// Adds two cards and [opens](Card::open) them. The [crate's example](crate) uses it.
    pub fn open_pair(&self, spec: impl Into<CardSpec>) -> Result<[Device; 2], Error> {
        let spec = spec.into();
        Ok([self.add(spec)?.open()?, self.add(spec)?.open()?])
    }
}
