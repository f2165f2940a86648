//! Shared receive queues.

use super::Hca;
use crate::families::hcr::card::{Casualty, Used};
use crate::families::hcr::layout::{EventType, SrqContext};
use crate::families::hcr::pages::Pages;
use crate::families::mellanox::receive::ReceiveRing;
use crate::transport::RecvWqe;

pub(super) struct Srq {
    pub(super) context: SrqContext,
    pub(super) ring: ReceiveRing<Pages>,
    /// The queue pairs that receive from it, other than through XRC.
    pub(super) users: u32,
}

impl Used for Srq {
    fn users(&mut self) -> &mut u32 {
        &mut self.users
    }
}

impl Hca {
    pub(super) fn next_shared(&mut self, srqn: u32, wqe: &mut RecvWqe) -> bool {
        let working = |srq: &&mut Srq| srq.context.get(SrqContext::STATE) == 0;
        let Some(srq) = self.objects.srqs.get_mut(&srqn).filter(working) else { return false };
        match srq.ring.next_shared(&mut self.chip, (srqn, srq.context.get(SrqContext::LIMIT)), wqe)
        {
            Ok(Some(true)) => {
                srq.context.set(SrqContext::LIMIT, 0);
                self.raise(EventType::SRQ_LIMIT, srqn);
                true
            }
            Ok(taken) => taken.is_some(),
            Err(_) => {
                srq.context.set(SrqContext::STATE, 1);
                self.raise(EventType::SRQ_FATAL, srqn);
                self.objects.casualties.push(Casualty::Srq(srqn));
                false
            }
        }
    }
}
