//! Statistics contexts.
//!
//! A real card writes them on a timer. The model writes them whenever the driver asks for other
//! counters, as Linux does each second, so that an idle card has no timer.

use bareverbs::layout::Layout;

use super::layout::{AllocateStatistics, Statistics};
use super::setup::Resource;
use super::{Card, Chip, Outcome, limits};
use crate::Rule;
use crate::function::table::Table;
use crate::function::{Function, require};
use crate::wire::{Ethernet, is_group_mac};

const BROADCAST: [u8; 6] = [0xff; 6];

pub(super) struct Context {
    request: AllocateStatistics,
    counters: Statistics,
}

impl Context {
    fn add(&mut self, field: bareverbs::layout::Field<Statistics, u64>, amount: usize) {
        self.counters.set(field, self.counters.get(field).wrapping_add(amount as u64));
    }

    pub(super) fn count(&mut self, frame: &[u8], sent: bool) {
        use Statistics as S;
        let destination = Ethernet::read_padded(frame).get(Ethernet::DESTINATION);
        let (frames, bytes) = match (sent, destination) {
            (true, BROADCAST) => (S::SENT_BROADCAST, S::SENT_BROADCAST_BYTES),
            (true, to) if is_group_mac(to) => (S::SENT_MULTICAST, S::SENT_MULTICAST_BYTES),
            (true, _) => (S::SENT_UNICAST, S::SENT_UNICAST_BYTES),
            (false, BROADCAST) => (S::RECEIVED_BROADCAST, S::RECEIVED_BROADCAST_BYTES),
            (false, to) if is_group_mac(to) => (S::RECEIVED_MULTICAST, S::RECEIVED_MULTICAST_BYTES),
            (false, _) => (S::RECEIVED_UNICAST, S::RECEIVED_UNICAST_BYTES),
        };
        self.add(frames, 1);
        self.add(bytes, frame.len());
    }

    pub(super) fn count_discard(&mut self) {
        self.add(Statistics::RECEIVE_DISCARDS, 1);
    }
}

pub(super) struct Contexts(Table<Context>);

impl Default for Contexts {
    fn default() -> Self {
        Self(Table::of("statistics context", limits::STATISTICS))
    }
}

impl Contexts {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn get(&mut self, id: u32) -> Option<&mut Context> {
        self.0.get(id)
    }

    /// Checks that a context exists, and was made for RoCE or for Ethernet.
    pub(super) fn check(
        &mut self,
        function: &mut Function,
        id: u32,
        roce: bool,
    ) -> Result<(), Rule> {
        let suits = self.0.named(function, id)?.request.get(AllocateStatistics::ROCE) == roce;
        require!(function, suits, BadParameter, "statistics context {id} is of the other kind");
        Ok(())
    }
}

impl Chip {
    pub(super) fn allocate_statistics(&mut self, request: AllocateStatistics) -> Outcome<u32> {
        self.check_reserved(&Resource::STATISTICS, self.state.statistics.len())?;
        let length = request.get(AllocateStatistics::LENGTH);
        let fits = usize::from(length) >= Statistics::SIZE;
        require!(self.function, fits, BadParameter, "statistics in {length} bytes");
        self.function.load::<Statistics>(request.get(AllocateStatistics::ADDRESS))?;
        Ok(self.state.statistics.0.insert(Context { request, counters: Statistics::ZERO })?)
    }

    pub(super) fn free_statistics(&mut self, id: u32) -> Outcome {
        let used = self.state.ethernet.counts_in(id) || self.state.roce.statistics == Some(id);
        require!(self.function, !used, ObjectInUse, "statistics context {id} still has users");
        Ok(self.state.statistics.0.remove(&mut self.function, id).map(drop)?)
    }
}

impl Card {
    pub(super) fn write_statistics(&mut self) {
        use Statistics as S;
        let port = *self.only_port().counters();
        let (function, state) = (&mut self.chip.function, &mut self.chip.state);
        for (id, Context { request, counters }) in state.statistics.0.iter_mut() {
            if state.roce.statistics == Some(id) {
                *counters = S::ZERO
                    .with(S::SENT_UNICAST, port.transmitted.packets)
                    .with(S::SENT_UNICAST_BYTES, port.transmitted.bytes)
                    .with(S::RECEIVED_UNICAST, port.received.packets)
                    .with(S::RECEIVED_UNICAST_BYTES, port.received.bytes);
            }
            if request.get(AllocateStatistics::PERIOD_MS) != 0 {
                let _ = function.write(request.get(AllocateStatistics::ADDRESS), &counters.0);
            }
        }
    }
}
