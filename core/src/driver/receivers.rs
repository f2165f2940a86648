//! XRC domains, and the receiving queue pairs that several users may share.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::{Card, Mlx4};
use crate::backend::{Counted, Id, Object, Owned, Private, QpObject, Service, Transition, stopped};
use crate::families::hcr::firmware::card::Number;
use crate::families::hcr::firmware::cq::Cq;
use crate::families::hcr::firmware::plan::Kind;
use crate::families::hcr::firmware::qp::{Qp, Role};
use crate::families::mlx4::layout::XRC_QPN_BIT;
use crate::{Error, QpAttributes, QpSizes, QpState, Qpn, Result};

/// A domain. Its receivers' contexts must name a completion queue, though nothing completes there.
struct Domain {
    cq: Cq<Mlx4>,
    number: Number<Mlx4>,
}

pub fn open_domain(card: &'static Card, shared: Option<i32>) -> Result<Owned<dyn Object>> {
    if shared.is_some() {
        return Err(Error::Invalid(
            "only a kernel's driver can share an XRC domain through a file",
        ));
    }
    let number = card.number(Kind::XrcDomain)?;
    Ok(card.own(Domain { cq: Cq::new(card.number(Kind::Cq)?, 1)?.0, number })?.into())
}

impl Object for Domain {
    fn id(&self) -> Id {
        Id { number: self.number.index, handle: self.cq.id().number }
    }

    fn destroy(&self) -> Result<()> {
        self.cq.destroy()
    }
}

pub struct Receiver {
    qp: Qp<Mlx4>,
    /// The shares that have not been destroyed. It changes under the table's lock.
    shares: AtomicU32,
}

/// The receivers that have shares, by QP index. The table exists only while there are some.
#[derive(Default)]
pub struct Receivers {
    table: Option<Private<[Option<Counted<Receiver>>]>>,
    count: u32,
}

impl Receivers {
    fn entry(&mut self, card: &Card, qpn: u32) -> Option<&mut Option<Counted<Receiver>>> {
        let index = qpn & ((1 << card.plan.index_bits(Kind::Qp)) - 1);
        self.table.as_mut()?.get_mut(index.wrapping_sub(card.plan.numbers(Kind::Qp).start) as usize)
    }

    fn insert(&mut self, card: &Card, receiver: &Counted<Receiver>) -> Result<()> {
        if self.table.is_none() {
            self.table =
                Some(card.function.private().slice(card.plan.numbers(Kind::Qp).len(), |_| None)?);
        }
        if let Some(entry) = self.entry(card, receiver.qp.id().number) {
            *entry = Some(receiver.clone());
            self.count += 1;
        }
        Ok(())
    }

    fn remove(&mut self, card: &Card, qpn: u32) {
        self.count -= u32::from(self.entry(card, qpn).and_then(Option::take).is_some());
        if self.count == 0 {
            self.table = None;
        }
    }
}

struct Share {
    card: &'static Card,
    receiver: Counted<Receiver>,
}

pub fn open_receiver(
    card: &'static Card,
    domain: Id,
    existing: Option<Qpn>,
) -> Result<Owned<dyn QpObject>> {
    let mut receivers = card.family.receivers.lock(card.function.clock());
    let receiver = match existing {
        Some(qpn) => {
            let wanted = Id { number: qpn.0, handle: domain.number };
            let found = receivers.entry(card, qpn.0).and_then(|it| it.clone());
            let found = found.filter(|receiver| receiver.qp.id() == wanted);
            found.ok_or(Error::Invalid("the XRC domain has no receiver with that number"))?
        }
        None => {
            let sizes = QpSizes {
                send_depth: 0,
                recv_depth: 0,
                send_sges: 0,
                recv_sges: 0,
                inline_bytes: 0,
            };
            let spec = card.plan.own_qp(Service::XrcReceive, domain.handle, sizes);
            let mut number = card.number(Kind::Qp)?;
            number.tagged |= XRC_QPN_BIT;
            let (mut qp, _) = Qp::new(number, Role::User(spec.service), &spec)?;
            qp.domain = domain.number as u16;
            let receiver =
                card.function.private().counted(Receiver { qp, shares: AtomicU32::new(0) })?;
            receivers.insert(card, &receiver)?;
            receiver
        }
    };
    receiver.shares.fetch_add(1, Relaxed);
    drop(receivers);
    Ok(card.own(Share { card, receiver })?.into())
}

impl Share {
    /// Takes the receiver to the reset state. A reset alone would lose a shared receive that a
    /// message was arriving in, so the error state flushes that first.
    fn stop(&self) -> Result<()> {
        let (qp, none) = (&self.receiver.qp, &QpAttributes::new());
        let step = |from, to| qp.modify(&Transition { from, to, changes: none, all: none });
        if qp.is_started() {
            step(QpState::Init, QpState::Error)?;
        }
        step(QpState::Error, QpState::Reset)
    }
}

impl Object for Share {
    fn id(&self) -> Id {
        self.receiver.qp.id()
    }

    fn destroy(&self) -> Result<()> {
        let mut receivers = self.card.family.receivers.lock(self.card.function.clock());
        if self.receiver.shares.load(Relaxed) == 1 {
            stopped(self.stop())?;
            receivers.remove(self.card, self.id().number);
        }
        self.receiver.shares.fetch_sub(1, Relaxed);
        Ok(())
    }
}

impl QpObject for Share {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        if step.to == QpState::Reset { self.stop() } else { self.receiver.qp.modify(step) }
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        self.receiver.qp.query()
    }
}
