//! What a work request is checked for before any family sees it.

use super::data::{Data, Wr};
use crate::queue::{Action, Payload, Work};
use crate::verbs::memory::buf::{Chain, Extent, FOREIGN_BUFFER};
use crate::verbs::memory::region::MAX_MESSAGE;
use crate::{Error, Features, Pd, Quantity, Result};

const MAX_QUEUE_NUMBER: u32 = 0xff_ffff;
const ATOMIC_BYTES: u64 = 8;

/// The memory and the size of a request that has been checked.
pub(in crate::verbs) type Checked<'a> = (Payload<'a>, u32);

/// What the checks depend on that a queue's type tells.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub is_safe: bool,
    pub is_xrc: bool,
    /// The bytes before a receive's buffer that take a datagram's route header.
    pub lead: u32,
}

impl Rules {
    #[inline]
    fn extent(self, work: &Work<'_>) -> Extent {
        if matches!(work.action, Action::Recv) {
            Extent::Room { lead: self.lead }
        } else {
            Extent::Contents
        }
    }
}

/// What one queue can carry.
#[derive(Debug)]
pub(super) struct Limits {
    /// The identity of the protection domain.
    pd: usize,
    pub sges: u32,
    inline_bytes: u32,
    message_bytes: u32,
    features: Features,
}

impl Limits {
    pub fn new(pd: &Pd, sges: u32, inline_bytes: u32) -> Self {
        let message_bytes = pd.device().control().max_message_bytes().min(MAX_MESSAGE);
        Self {
            pd: pd.identity(),
            sges,
            inline_bytes,
            message_bytes,
            features: pd.device().info().features,
        }
    }

    /// Refuses what the queue cannot carry, and returns the size in bytes.
    #[inline(always)]
    fn check(&self, rules: Rules, work: &Work<'_>, payload: Payload<'_>) -> Result<u32> {
        if let Payload::List(sges) = payload {
            sges_of(work).at_most(sges.len() as u64, self.sges)?;
        }
        let bytes = payload.bytes();
        if payload.is_inline() {
            Quantity::InlineBytes.at_most(bytes, self.inline_bytes)?;
        } else {
            Quantity::MessageBytes.at_most(bytes, MAX_MESSAGE)?;
        }
        match work.action {
            Action::CompareSwap { address, .. } => self.check_atomic(rules, address, bytes)?,
            Action::FetchAdd { at, .. } => self.check_atomic(rules, at.address, bytes)?,
            Action::SendInvalidate(_) | Action::Invalidate(_) => {
                self.features.require(Features::INVALIDATE)?
            }
            Action::Datagram { to, .. } if to.pd != self.pd => {
                return Err(Error::Invalid(
                    "the address handle belongs to another protection domain",
                ));
            }
            Action::Datagram { qpn, .. } => {
                Quantity::QueueNumber.at_most(qpn.0, MAX_QUEUE_NUMBER)?
            }
            _ => {}
        }
        if rules.is_xrc {
            Quantity::QueueNumber.at_most(work.srqn().0, MAX_QUEUE_NUMBER)?;
            if !work.has_srqn() && !work.action.is_local() {
                return Err(Error::Invalid(
                    "an XRC request must name a shared receive queue with `via`",
                ));
            }
        }
        Ok(bytes as u32)
    }

    #[inline]
    fn check_atomic(&self, rules: Rules, address: u64, bytes: u64) -> Result<()> {
        self.features.require(Features::ATOMICS)?;
        // The peer would fail both ends (IBTA 9.4.5). A raw test rig may want just that.
        if rules.is_safe && !address.is_multiple_of(ATOMIC_BYTES) {
            return Err(Error::Invalid("an atomic's remote address must be aligned to 8 bytes"));
        }
        Quantity::AtomicBytes.within(bytes, ATOMIC_BYTES, ATOMIC_BYTES)
    }

    /// Passes a request that is right and is nothing rare. It makes no call.
    #[inline(always)]
    pub fn plain<'a>(&self, rules: Rules, wr: &Wr<'a>) -> Option<Checked<'a>> {
        let payload = wr.data.plain(self.pd, rules.extent(&wr.work))?;
        if wr.work.action.operands().is_some() && payload.sges().len() > 1 {
            return None;
        }
        Some((payload, self.check(rules, &wr.work, payload).ok()?))
    }

    /// Checks any request. The SGEs of a chain of buffers go in `chain`.
    #[inline(never)]
    pub fn any<'a>(&self, rules: Rules, wr: &Wr<'a>, chain: &'a mut Chain) -> Result<Checked<'a>> {
        let Wr { work, data } = wr;
        let is_atomic = work.action.operands().is_some();
        let payload = match data {
            Data::Memory(Payload::One(sge)) if sge.len == 0 => {
                _ = chain.push(*sge);
                Payload::List(chain)
            }
            Data::Memory(payload) => *payload,
            Data::Buf(buf) => {
                let most = (sges_of(work), if is_atomic { 1 } else { self.sges });
                buf.list(self.pd, rules.extent(work), most, chain)?;
                Payload::List(chain)
            }
            Data::Lent(bytes) => {
                _ = chain.push(bytes.sge(self.pd).ok_or(FOREIGN_BUFFER)?);
                Payload::List(chain)
            }
            Data::Window(..) => Payload::NONE,
        };
        // An atomic's limits are lower than its queue's, and so are the ones to state.
        if is_atomic {
            Quantity::SendSges.at_most(payload.sges().len() as u64, 1u32)?;
            Quantity::AtomicBytes.at_most(payload.bytes(), ATOMIC_BYTES)?;
        }
        // At the raw level the card decides. A plain buffer is too small to need this.
        if rules.is_safe && !payload.is_inline() && !work.action.is_local() {
            Quantity::MessageBytes.at_most(payload.bytes(), self.message_bytes)?;
        }
        wr.bind().map_or(Ok(()), |bind| bind.check(self.pd))?;
        Ok((payload, self.check(rules, work, payload)?))
    }
}

#[inline]
fn sges_of(work: &Work<'_>) -> Quantity {
    if matches!(work.action, Action::Recv) { Quantity::RecvSges } else { Quantity::SendSges }
}
