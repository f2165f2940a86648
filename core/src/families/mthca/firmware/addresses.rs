//! Static rates and address handles, and the protection domains through which Tavor reads those.

use super::{Card, Mthca};
use crate::backend::{Id, NewAddress, Object, Owned, Record};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::card::Number;
use crate::families::hcr::firmware::keys::OwnKey;
use crate::families::hcr::firmware::plan::Kind;
use crate::families::hcr::management::MadIfc;
use crate::families::mthca::layout::{AddressVector, Mpt, Variant};
use crate::families::mthca::queues::{
    address_vector, inline_address, registered_address, static_rate,
};
use crate::mad::Agent;
use crate::{LinkLayer, Lkey, Path, PortInfo, Result};

/// The code of the slowest rate that every card has.
const SLOW: u8 = 1;
/// InfiniBand's codes for the rates below these cards' fastest, slowest first.
const RATES: [u8; 3] = [2, 5, 3];

/// The card's code for InfiniBand's `rate`, which depends on how fast the port's link is.
pub fn encode_rate(card: &Card, commands: &mut Commands, port: u8, rate: u8) -> Result<u8> {
    if rate == 0 {
        return Ok(0);
    }
    let code = static_rate(card.family.variant(), rate, &MadIfc { commands, port }.port_info()?);
    Ok(if code == 0 || card.family.figures.static_rates & 1 << code != 0 { code } else { SLOW })
}

/// The slowest rate that has the card's `code`, or zero for the link's own.
pub fn decode_rate(card: &Card, commands: &mut Commands, port: u8, code: u8) -> Result<u8> {
    if code == 0 {
        return Ok(0);
    }
    let link = MadIfc { commands, port }.port_info()?;
    let has_code = |&rate: &u8| static_rate(card.family.variant(), rate, &link) == code;
    Ok(RATES.into_iter().find(has_code).unwrap_or(RATES[0]))
}

struct Pd {
    /// On Tavor, lets the card read at any bus address. Only address handles ever name it.
    key: Option<OwnKey<Mthca>>,
    number: Number<Mthca>,
}

pub fn create_pd(card: &'static Card) -> Result<Owned<dyn Object>> {
    let (number, mut key) = (card.number(Kind::Pd)?, None);
    if card.family.variant() == Variant::Tavor {
        let own = card.number(Kind::OwnKey)?;
        let entry = card.family.entry(own.tagged, number.index);
        key = Some(OwnKey::new(own, &entry.with(Mpt::PHYSICAL, true).with(Mpt::LENGTH, u64::MAX))?);
    }
    Ok(card.own(Pd { key, number })?.into())
}

impl Object for Pd {
    fn id(&self) -> Id {
        Id { number: self.number.index, handle: self.key.as_ref().map_or(0, |key| key.local().0) }
    }

    fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

/// Where one of Tavor's vectors lies. The card keeps no state for it.
struct Vector {
    _place: Record,
}

impl Object for Vector {
    fn id(&self) -> Id {
        Id::default()
    }

    fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

pub fn create(card: &'static Card, pd: Id, path: &Path) -> Result<NewAddress> {
    let (variant, function) = (card.family.variant(), card.function);
    let rate = encode_rate(card, &mut card.state().commands, path.port, path.rate)?;
    let gids = card.plan.port(path.port)?.gids;
    let port = PortInfo { gids, ..PortInfo::blank(LinkLayer::InfiniBand) };
    let vector =
        address_vector(variant, pd.number, path, &port).with(AddressVector::STATIC_RATE, rate);
    if variant == Variant::Arbel {
        return Ok(NewAddress { object: None, vector: inline_address(vector) });
    }
    let place = card.family.vectors.take(function.private(), function.dma(), function.clock())?;
    // SAFETY: a record is a whole cache line, and is this vector's alone.
    unsafe { place.cpu().cast().write(vector) };
    let vector = registered_address(Lkey(pd.handle), place.bus().0);
    Ok(NewAddress { object: Some(card.own(Vector { _place: place })?.into()), vector })
}
