//! Opening a card by its name, and looking after it while it is open.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bareverbs::{Device, Profile};
use bareverbs_model::{Fabric, Model, UnknownModel};

use crate::output::Output;
use crate::trace::Trace;

/// The name of a new card on the fabric of `bareverbs run`.
pub const SHARED: &str = "shared";

/// The card that is used unless another is named: that one, or else the first in the table of models.
pub fn default() -> &'static str {
    #[cfg(target_os = "linux")]
    if bareverbs_model::shared::is_present() {
        return SHARED;
    }
    Model::ALL[0].name()
}

/// The kernel's card and port that lead to an address. For any address, that is its first card.
#[cfg(target_os = "linux")]
pub fn leading_to(address: SocketAddr) -> Result<(String, u8)> {
    let (card, port) = bareverbs_linux::card_for(address)?;
    Ok((card.name().into(), port))
}

#[cfg(not(target_os = "linux"))]
pub fn leading_to(_: SocketAddr) -> Result<(String, u8)> {
    bail!("real cards need Linux")
}

/// The model with that name, unless it is meant for a real card's.
pub fn model(name: &str) -> Result<Option<Model>> {
    match name.parse::<Model>() {
        Err(UnknownModel { .. }) if name.trim().to_ascii_lowercase().starts_with("model:") => {
            bail!("there is no model {name:?}; the models are {}", models())
        }
        parsed => Ok(parsed.ok()),
    }
}

/// The usual name of a real card that can be driven. One under VFIO is left alone, since opening resets it.
#[cfg(target_os = "linux")]
pub fn real_name(name: &str) -> Result<String> {
    let explain = |error| anyhow::anyhow!("{error}; the models are {}", models());
    if let selector @ bareverbs_linux::Selector::Vfio(_) = name.parse().map_err(explain)? {
        return Ok(selector.to_string());
    }
    let guid = bareverbs_linux::open(name).map_err(explain)?.info().node_guid;
    let mut cards = bareverbs_linux::devices()?;
    cards.sort_by_key(|card| !card.name().eq_ignore_ascii_case(name.trim()));
    Ok(cards
        .iter()
        .find(|card| card.guid() == Some(guid))
        .context("the card has gone")?
        .name()
        .into())
}

/// How long a port may take to come up after a reset: the link trains, and opensm sweeps every 10 s.
const PORT_START: Duration = Duration::from_secs(60);

/// An open card.
#[derive(Debug)]
pub struct Card {
    pub name: String,
    pub device: Device,
    driver: Driver,
}

#[derive(Debug)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
enum Driver {
    Model(bareverbs_model::Card),
    /// A model on the fabric of `bareverbs run`.
    Shared(bareverbs_model::Card),
    Kernel,
    /// Its thread answers the subnet manager, whatever the rest of the program is waiting for.
    Ours {
        #[cfg(target_os = "linux")]
        _background: bareverbs_linux::Background,
    },
}

impl Card {
    /// Opens a model, on `fabric`, or one of this machine's cards.
    pub fn open(name: &str, fabric: &Fabric) -> Result<Self> {
        Self::open_with(name, fabric, &Trace::default(), &Profile::new())
    }

    /// The same, with the `--trace` flag, and a profile for a card under VFIO.
    pub fn open_with(
        name: &str,
        fabric: &Fabric,
        trace: &Trace,
        profile: &Profile,
    ) -> Result<Self> {
        match model(name)? {
            Some(model) => Self::build_traced(fabric, model, trace),
            None => Self::open_real(name, trace, profile),
        }
    }

    /// Builds a model on `fabric`, and opens it.
    #[cfg(test)]
    pub fn build(fabric: &Fabric, model: Model) -> Result<Self> {
        Self::build_traced(fabric, model, &Trace::default())
    }

    fn build_traced(fabric: &Fabric, model: Model, trace: &Trace) -> Result<Self> {
        let card = fabric.add(model)?;
        let device = bring_up(&card, trace)?;
        Ok(Self { name: model.name().into(), device, driver: Driver::Model(card) })
    }

    #[cfg(target_os = "linux")]
    fn open_real(name: &str, trace: &Trace, profile: &Profile) -> Result<Self> {
        use bareverbs_linux::{Background, Error, Options, Selector};
        if name.trim().eq_ignore_ascii_case(SHARED) {
            let card = bareverbs_model::shared::card()?;
            let device = bring_up(&card, trace)?;
            return Ok(Self { name: SHARED.into(), device, driver: Driver::Shared(card) });
        }
        let explain = |error| match error {
            Error::NoDevice { .. } | Error::BadName { .. } => {
                anyhow::anyhow!("{error}; the models are {}", models())
            }
            Error::KernelDriven { .. } => anyhow::anyhow!("--trace cannot be used: {error}"),
            error => error.into(),
        };
        let selector: Selector = name.parse().map_err(explain)?;
        let device = match trace.is_wanted() {
            true => trace.open(Options::new().platform(name).map_err(explain)?, profile)??,
            false => Options::new().profile(*profile).open(name).map_err(explain)?,
        };
        let driver = match selector {
            Selector::Vfio(_) => Driver::Ours { _background: Background::start(&device)? },
            _ => Driver::Kernel,
        };
        Ok(Self { name: selector.to_string(), device, driver })
    }

    #[cfg(not(target_os = "linux"))]
    fn open_real(name: &str, _: &Trace, _: &Profile) -> Result<Self> {
        bail!("{name:?} is no model, and real cards need Linux; the models are {}", models())
    }

    /// The software card behind it, on any fabric.
    pub fn software(&self) -> Option<&bareverbs_model::Card> {
        match &self.driver {
            Driver::Model(card) | Driver::Shared(card) => Some(card),
            _ => None,
        }
    }

    /// The same, if its fabric is this process's own.
    pub fn model(&self) -> Option<&bareverbs_model::Card> {
        match &self.driver {
            Driver::Model(card) => Some(card),
            _ => None,
        }
    }

    pub fn is_under_vfio(&self) -> bool {
        matches!(self.driver, Driver::Ours { .. })
    }

    /// How long its ports may take to come up. Only a card that was just reset needs any time.
    pub fn port_start(&self) -> Duration {
        if matches!(self.driver, Driver::Kernel) { Duration::ZERO } else { PORT_START }
    }

    /// Waits until a port is active, and says so if that may take a while.
    pub fn wait_for_port(&self, port: u8, output: Output) -> Result<()> {
        if self.is_under_vfio() {
            output.note(format_args!("Waiting for port {port} to come up"))?;
        }
        Ok(self.device.wait_until_active(port, self.port_start()).map(drop)?)
    }

    /// Fails if a model caught its driver in a mistake.
    pub fn check(&self) -> Result<()> {
        match self.software().and_then(|card| card.take_violations().into_iter().next()) {
            Some(violation) => bail!("the driver broke a rule of {}: {violation}", self.name),
            None => Ok(()),
        }
    }
}

fn bring_up(card: &bareverbs_model::Card, trace: &Trace) -> Result<Device> {
    let device = trace.open(card.host()?, &Profile::new())?;
    device.with_context(|| format!("cannot open {}", card.model()))
}

fn models() -> String {
    Model::ALL.iter().map(|model| model.name()).collect::<Vec<_>>().join(", ")
}
