//! The receiving QPs of XRC, which several users may share.

use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::backend::{
    Counted, Id, Lock, Object, Owned, Private, QpObject, Services, Transition, stopped,
};
use crate::hal::Clock;
use crate::{Error, QpAttributes, QpState, Qpn, Result};

/// A family's QP. The handle in a receiver's [`Id`] is its domain's number.
pub trait Receiver: QpObject {
    /// Whether it has left the reset state.
    fn is_started(&self) -> bool;
}

/// Refuses an XRC domain that is `shared` through a file.
pub fn require_private(shared: Option<i32>) -> Result<()> {
    let refusal = Error::Invalid("only a kernel's driver can share an XRC domain through a file");
    shared.map_or(Ok(()), |_| Err(refusal))
}

/// A card's QPs differ in that many low `bits` of their numbers, which lie in that range.
pub struct Numbering {
    pub bits: u32,
    pub used: Range<u32>,
}

struct Shared<Q> {
    qp: Q,
    /// Its place in the table.
    index: usize,
    /// The shares that have not been destroyed. It changes under the table's lock.
    shares: AtomicU32,
}

type Entry<Q> = Option<Counted<Shared<Q>>>;

/// The receivers that have shares. The entries exist only while there are some.
struct Table<Q> {
    entries: Option<Private<[Entry<Q>]>>,
    count: u32,
}

impl<Q> Table<Q> {
    fn entry(&mut self, index: usize) -> Option<&mut Option<Counted<Shared<Q>>>> {
        self.entries.as_mut()?.get_mut(index)
    }
}

pub struct Receivers<Q>(Lock<Table<Q>>);

impl<Q> Default for Receivers<Q> {
    fn default() -> Self {
        Self(Lock::new(Table { entries: None, count: 0 }))
    }
}

impl<Q: Receiver> Receivers<Q> {
    /// Takes a share of an `existing` receiver of that domain, or else of one that `create` makes.
    pub fn open(
        &'static self,
        Services { private, clock, .. }: Services,
        Numbering { bits, used }: Numbering,
        (domain, existing): (Id, Option<Qpn>),
        create: impl FnOnce() -> Result<Q>,
    ) -> Result<Owned<dyn QpObject>> {
        let index_of = |qpn: u32| (qpn & ((1 << bits) - 1)).wrapping_sub(used.start) as usize;
        let mut table = self.0.lock(clock);
        let receiver = if let Some(Qpn(number)) = existing {
            let found = table.entry(index_of(number)).and_then(|it| it.clone());
            let found = found.filter(|it| it.qp.id() == Id { number, handle: domain.number });
            found.ok_or(Error::Invalid("the XRC domain has no receiver with that number"))?
        } else {
            let qp = create()?;
            let (index, shares) = (index_of(qp.id().number), AtomicU32::new(0));
            let receiver = private.counted(Shared { qp, index, shares })?;
            if table.entries.is_none() {
                table.entries = Some(private.slice(used.len(), |_| None)?);
            }
            if let Some(entry) = table.entry(index) {
                *entry = Some(receiver.clone());
                table.count += 1;
            }
            receiver
        };
        receiver.shares.fetch_add(1, Relaxed);
        drop(table);
        Ok(Owned::new(private, Share { receivers: self, clock, receiver })?.into())
    }
}

struct Share<Q: 'static> {
    receivers: &'static Receivers<Q>,
    clock: &'static dyn Clock,
    receiver: Counted<Shared<Q>>,
}

impl<Q: Receiver> Share<Q> {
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

impl<Q: Receiver> Object for Share<Q> {
    fn id(&self) -> Id {
        self.receiver.qp.id()
    }

    fn destroy(&self) -> Result<()> {
        let mut table = self.receivers.0.lock(self.clock);
        if self.receiver.shares.load(Relaxed) == 1 {
            stopped(self.stop().and_then(|()| self.receiver.qp.destroy()))?;
            let was_listed = table.entry(self.receiver.index).and_then(Option::take).is_some();
            table.count -= u32::from(was_listed);
            if table.count == 0 {
                table.entries = None;
            }
        }
        self.receiver.shares.fetch_sub(1, Relaxed);
        Ok(())
    }
}

impl<Q: Receiver> QpObject for Share<Q> {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        if step.to == QpState::Reset { self.stop() } else { self.receiver.qp.modify(step) }
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        self.receiver.qp.query()
    }
}
