//! Memory windows.

use super::{Card, Mlx4};
use crate::backend::{Id, NewWindow, Object};
use crate::families::hcr::firmware::card::Number;
use crate::families::hcr::firmware::plan::Kind;
use crate::families::mlx4::layout::{Mpt, MptStatus};
use crate::{Result, WindowKind};

/// The [`Mpt::INVALIDATE`] that allows both kinds.
const INVALIDATE_ANY: u8 = 3;

struct Window(Number<Mlx4>);

pub fn create(card: &'static Card, pd: Id, kind: WindowKind) -> Result<NewWindow> {
    let number = card.number(Kind::Key)?;
    let mut entry = Mpt::ZERO.with(Mpt::KEY, number.tagged).with(Mpt::PD, pd.number);
    if kind == WindowKind::Type2 {
        entry.set(Mpt::STATUS, MptStatus::FREE);
        entry.set(Mpt::BOUND_TO_QP, true);
        entry.set(Mpt::INVALIDATE, INVALIDATE_ANY);
    }
    number.grant(&entry)?;
    let rkey = number.keys().remote;
    Ok(NewWindow { object: card.own(Window(number))?.into(), rkey })
}

impl Object for Window {
    fn id(&self) -> Id {
        self.0.id()
    }

    fn destroy(&self) -> Result<()> {
        self.0.revoke()
    }
}
