//! Opening a card by its name, and looking after it while it is open.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bareverbs::{Device, LinkLayer, Profile};
use bareverbs_model::{CardSpec, Fabric, Model, ParseCardError, Personality};

use crate::logger;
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

/// The software card with that name and those options, unless it is meant for a real card's name.
pub fn model(name: &str) -> Result<Option<CardSpec>> {
    match name.parse() {
        Ok(spec) => Ok(Some(spec)),
        Err(ParseCardError::Name(_)) if name.trim().to_ascii_lowercase().starts_with("model:") => {
            bail!("there is no model {name:?}; the models are {}", models())
        }
        Err(ParseCardError::Name(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The flag that chooses what a card's ports are.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "links")]
pub struct Links {
    /// What a ConnectX-3 or older makes of its ports, when our own driver brings it up: one kind for both, or two between commas [default: sense]
    #[arg(long, value_name = "KIND", value_parser = two_kinds)]
    link_layer: Option<Layers>,
}

#[derive(Clone, Copy, Debug)]
struct Layers([Option<LinkLayer>; 2]);

fn two_kinds(text: &str) -> Result<Layers> {
    let kind = |name: &str| match &*name.trim().to_ascii_lowercase() {
        "ethernet" | "eth" => Ok(Some(LinkLayer::Ethernet)),
        "infiniband" | "ib" => Ok(Some(LinkLayer::InfiniBand)),
        "sense" | "auto" => Ok(None),
        _ => bail!("give ethernet, infiniband or sense, or two of those with a comma between"),
    };
    let (first, second) = text.split_once(',').unwrap_or((text, text));
    Ok(Layers([kind(first)?, kind(second)?]))
}

impl Links {
    pub fn of(&self, profile: Profile) -> Profile {
        self.link_layer.map_or(profile, |it| profile.link_layers(it.0))
    }
}

/// Says at which step a card did not come up, what it said, and what to try.
fn explain_open(name: &str, error: bareverbs::Error) -> anyhow::Error {
    let step = logger::take_step().map(|step| format!(" while {step}")).unwrap_or_default();
    advise(error).context(format!("cannot open {name}{step}"))
}

fn advise(error: bareverbs::Error) -> anyhow::Error {
    error.advice().map_or(error.into(), |advice| anyhow::anyhow!("{error}; {advice}"))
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
        _servicing: crate::servicing::Servicing,
    },
}

impl Card {
    /// Opens a model, on `fabric`, or one of this machine's cards. Only our own driver takes the profile.
    pub fn open_with(
        name: &str,
        fabric: &Fabric,
        trace: &Trace,
        profile: &Profile,
    ) -> Result<Self> {
        match model(name)? {
            Some(spec) => {
                let name = name.to_ascii_lowercase().replace(' ', "");
                let name = format!("model:{}", name.trim().trim_start_matches("model:"));
                Self::build_with(fabric, (name, spec), trace, profile)
            }
            None => Self::open_real(name, trace, profile),
        }
    }

    /// Builds a model on `fabric`, and opens it.
    #[cfg(test)]
    pub fn build(fabric: &Fabric, model: Model) -> Result<Self> {
        Self::build_with(
            fabric,
            (model.name().into(), model.into()),
            &Trace::default(),
            &Profile::new(),
        )
    }

    /// Builds a software card on `fabric`, and opens it under that name.
    pub fn build_with(
        fabric: &Fabric,
        (name, spec): (String, CardSpec),
        trace: &Trace,
        profile: &Profile,
    ) -> Result<Self> {
        let card = fabric.add(spec)?;
        let device = trace.open(card.host()?, profile)?.map_err(|it| explain_open(&name, it))?;
        Ok(Self { name, device, driver: Driver::Model(card) })
    }

    #[cfg(target_os = "linux")]
    fn open_real(name: &str, trace: &Trace, profile: &Profile) -> Result<Self> {
        use bareverbs_linux::{Error, Options, Selector};
        if name.trim().eq_ignore_ascii_case(SHARED) {
            let card = bareverbs_model::shared::card()?;
            let device = trace.open(card.host()?, &Profile::new())?;
            let device = device.map_err(|it| explain_open(card.model().name(), it))?;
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
        let device = match trace.is_wanted() || matches!(selector, Selector::Vfio(_)) {
            true => {
                let device =
                    trace.open(Options::new().platform(name).map_err(explain)?, profile)?;
                device.map_err(|it| explain_open(&selector.to_string(), it))?
            }
            false => Options::new().open(name).map_err(explain)?,
        };
        let driver = match selector {
            Selector::Vfio(_) => {
                Driver::Ours { _servicing: crate::servicing::Servicing::start(&device)? }
            }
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
        self.device.wait_until_active(port, self.port_start()).map(drop).map_err(|error| {
            let is_ours = !matches!(self.driver, Driver::Kernel);
            if is_ours { advise(error) } else { error.into() }
        })
    }

    /// Fails if a model caught its driver in a mistake.
    pub fn check(&self) -> Result<()> {
        match self.software().and_then(|card| card.take_violations().into_iter().next()) {
            Some(violation) => bail!("the driver broke a rule of {}: {violation}", self.name),
            None => Ok(()),
        }
    }
}

fn models() -> String {
    let personalities = Personality::ALL.iter().map(|it| it.name);
    Model::ALL.iter().map(|model| model.name()).chain(personalities).collect::<Vec<_>>().join(", ")
}
