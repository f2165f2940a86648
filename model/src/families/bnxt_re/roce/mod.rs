//! The RoCE side: its objects, and how it starts and stops.

mod addresses;
mod commands;
mod completions;
mod keys;
mod modify;
mod qp;
mod receive;
mod send;
mod send_queue;
mod transport;

use alloc::vec::Vec;

use bareverbs::Qpn;

use super::backing_store::Numbers;
use super::layout::*;
use super::pages::MIN_SHIFT;
use super::{Card, Chip, Outcome, limits};
use crate::Rule;
use crate::function::require;
use crate::function::table::Table;
pub(super) use commands::CommandQueue;
pub(super) use qp::Qp;

/// No host has larger pages, and the doorbells start at a multiple of this size.
const MAX_DOORBELL_SHIFT: u8 = 16;

/// Why a queue pair fails. With no failure on either side, its driver has asked for it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Cause(RequesterFailure, ResponderFailure);

impl Cause {
    const ASKED: Self = Self(RequesterFailure::NONE, ResponderFailure::NONE);

    const fn requester(failure: RequesterFailure) -> Self {
        Self(failure, ResponderFailure::NONE)
    }

    const fn responder(failure: ResponderFailure) -> Self {
        Self(RequesterFailure::NONE, failure)
    }
}

/// What has broken while the engine ran, and is dealt with afterwards.
#[derive(Clone, Copy)]
enum Casualty {
    Qp(Qpn, Cause),
    Cq(u32),
}

/// What exists between `INITIALIZE_FW` and `DEINITIALIZE_FW`. Outside that, every table has no
/// room.
pub(super) struct Roce {
    /// Present while RoCE runs.
    pub(super) statistics: Option<u32>,
    pub(super) doorbell_shift: u8,
    /// The numbers in use, besides QP1. The engine holds the rest.
    qps: Table<()>,
    cqs: Table<completions::Cq>,
    srqs: Table<receive::Srq>,
    keys: keys::Keys,
    gids: Table<SetGid>,
    ahs: Table<CreateAh>,
    /// A send completion that the queue pair's next one may still take the place of.
    deferred: Option<(Qpn, u32, SendCqe)>,
    casualties: Vec<Casualty>,
    errors: RoceErrorCounters,
}

impl Default for Roce {
    fn default() -> Self {
        Self::new(Numbers::default(), None, MIN_SHIFT)
    }
}

impl Roce {
    fn new(numbers: Numbers, statistics: Option<u32>, doorbell_shift: u8) -> Self {
        Self {
            statistics,
            doorbell_shift,
            qps: Table::new("QP", numbers.qps),
            cqs: Table::new("CQ", numbers.cqs),
            srqs: Table::new("SRQ", numbers.srqs),
            keys: keys::Keys::new(numbers.keys),
            gids: Table::new("GID", 0..limits::MAX_GIDS.into()),
            ahs: Table::new("address handle", numbers.ahs),
            deferred: None,
            casualties: Vec::new(),
            errors: RoceErrorCounters::ZERO,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.statistics.is_some()
    }

    pub(super) fn notifies(&self, ring: u32) -> bool {
        self.cqs.values().any(|cq| cq.notification_ring == ring)
            || self.srqs.values().any(|srq| srq.notification_ring == ring)
    }
}

impl Chip {
    fn roce_limits(&self) -> RoceLimits {
        use RoceLimits as R;
        let Numbers { qps, srqs, cqs, keys, ahs } = &self.state.store.numbers;
        self.spec
            .adjusted(limits::roce(self.is_p7()))
            .with(R::MAX_QPS, qps.len() as u32)
            .with(R::MAX_SRQS, srqs.len() as u16)
            .with(R::MAX_CQS, cqs.len() as u32)
            .with(R::MAX_REGIONS, keys.len() as u32)
            .with(R::MAX_WINDOWS, keys.len() as u32)
            .with(R::MAX_AHS, ahs.len() as u32)
    }

    fn initialize(&mut self, command: InitializeFirmware) -> Outcome {
        let (function, state) = (&mut self.function, &mut self.state);
        require!(function, !state.roce.is_running(), CommandOrder, "INITIALIZE_FW came twice");
        let stored = state.store.serves_roce();
        require!(function, stored, BackingStore, "RoCE needs the region and timer tables");
        let statistics = command.get(InitializeFirmware::STATISTICS);
        state.statistics.check(function, statistics, true)?;
        let shift = MIN_SHIFT + command.get(InitializeFirmware::DOORBELL_PAGE_SHIFT);
        let fits = shift <= MAX_DOORBELL_SHIFT;
        require!(function, fits, BadParameter, "doorbell pages of 2^{shift} bytes");
        state.roce = Roce::new(state.store.numbers.clone(), Some(statistics), shift);
        if self.spec.harsh {
            let event = FunctionEvent::ZERO
                .with(FunctionEvent::KIND, EntryKind::FUNCTION)
                .with(FunctionEvent::FAILURE, FunctionFailure::EXHAUSTED);
            self.post_command_event(event.0);
        }
        Ok(())
    }

    fn check_pd(&mut self, pd: u32) -> Result<u32, Rule> {
        require!(self.function, pd < limits::MAX_PDS, BadNumber, "PD {pd}");
        Ok(pd)
    }

    fn check_doorbell_page(&mut self, page: u32) -> Result<u32, Rule> {
        let pages = limits::doorbell_pages(self.state.roce.doorbell_shift);
        require!(self.function, page < pages, BadNumber, "doorbell page {page}, of {pages}");
        Ok(page)
    }
}

impl Card {
    /// Stops RoCE, whatever the driver has left behind.
    fn deinitialize(&mut self) -> Outcome {
        let qpns: Vec<Qpn> = self.engine.qps().map(|(qpn, _)| qpn).collect();
        qpns.iter().for_each(|&qpn| drop(self.engine.destroy(qpn)));
        (0..limits::MAX_GIDS).for_each(|index| self.show_gid(index.into(), None));
        let roce = core::mem::take(&mut self.chip.state.roce);
        let left = [qpns.len(), roce.cqs.len(), roce.srqs.len(), roce.keys.len(), roce.ahs.len()];
        require!(
            self.chip.function,
            left == [0; 5],
            ObjectInUse,
            "DEINITIALIZE_FW left {left:?} QPs, CQs, SRQs, keys and address handles"
        );
        Ok(())
    }
}
