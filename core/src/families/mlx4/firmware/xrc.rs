//! XRC domains, and their receiving queue pairs.

use super::{Card, Mlx4};
use crate::backend::{CqSpec, Id, Object, Owned, QpObject, Service};
use crate::driver::receivers::{Numbering, require_private};
use crate::families::hcr::firmware::card::Number;
use crate::families::hcr::firmware::cq::Cq;
use crate::families::hcr::firmware::plan::Kind;
use crate::families::hcr::firmware::qp::{Qp, Role};
use crate::families::mlx4::layout::XRC_QPN_BIT;
use crate::{QpSizes, Qpn, Result};

/// A domain. Its receivers' contexts must name a completion queue, though nothing completes there.
struct Domain {
    cq: Cq<Mlx4>,
    number: Number<Mlx4>,
}

pub fn open_domain(card: &'static Card, shared: Option<i32>) -> Result<Owned<dyn Object>> {
    require_private(shared)?;
    let number = card.number(Kind::XrcDomain)?;
    Ok(card
        .own(Domain { cq: Cq::new(card.number(Kind::Cq)?, &CqSpec::plain(1))?.0, number })?
        .into())
}

impl Object for Domain {
    fn id(&self) -> Id {
        Id { number: self.number.index, handle: self.cq.id().number }
    }

    fn destroy(&self) -> Result<()> {
        self.cq.destroy()
    }
}

pub fn open_receiver(
    card: &'static Card,
    domain: Id,
    existing: Option<Qpn>,
) -> Result<Owned<dyn QpObject>> {
    let numbering = Numbering {
        bits: card.plan.index_bits(Kind::Qp).into(),
        used: card.plan.numbers(Kind::Qp),
    };
    card.family.receivers.open(card.function.services(), numbering, (domain, existing), || {
        let spec = card.plan.own_qp(Service::XrcReceive, domain.handle, QpSizes::NONE);
        let mut number = card.number(Kind::Qp)?;
        number.tagged |= XRC_QPN_BIT;
        let (mut qp, _) = Qp::new(number, Role::User(spec.service), &spec)?;
        qp.domain = domain.number as u16;
        Ok(qp)
    })
}
