//! What an open card's objects share, and the numbers and page lists that they borrow from it.

use core::ops::DerefMut;

use super::events::EventQueue;
use super::management::Management;
use super::plan::{Kind, NUMBER_BITS, Plan, TABLES};
use super::xrc::Receivers;
use crate::backend::{DmaBuffer, Id, Lock, Object, Owned, Private};
use crate::driver::events::{Listener, Tallies};
use crate::driver::numbers::Numbers;
use crate::driver::pages::Pages;
use crate::mellanox::commands::Commands;
use crate::mellanox::function::Function;
use crate::mellanox::icm::{Areas, Table};
use crate::mellanox::multicast::Groups;
use crate::mellanox::pages::{PageList, Translations};
use crate::mellanox::ranges::Ranges;
use crate::mlx4::queues::Context;
use crate::{Error, Result};

/// An open card. Its locks are taken in this order: `receivers` or `management`, `state`, `events`.
pub struct Card {
    /// First, because dropping it stops the card.
    pub state: Lock<Private<State>>,
    pub events: Lock<Private<EventQueue>>,
    pub management: Lock<Management>,
    pub receivers: Lock<Receivers>,
    pub tallies: Tallies,
    pub listener: Listener,
    pub context: Context,
    pub plan: Private<Plan>,
    pub function: &'static Function,
}

/// The command register, and everything that changes together with a command.
pub struct State {
    /// First, because dropping it stops the card.
    pub commands: Commands,
    _areas: Areas,
    pub translations: Translations,
    pub groups: Groups,
    tables: heapless::Vec<(Kind, Table), { TABLES - 1 }>,
    numbers: heapless::Vec<Numbers, { Kind::NUMBERED.len() }>,
}

/// Firmware that runs, and the memory that it runs in.
pub struct Started {
    /// First, because dropping it stops the card.
    pub commands: Commands,
    pub areas: Areas,
}

impl State {
    /// The bookkeeping for `plan`, with no table mapped yet.
    pub fn new(started: Started, plan: &Plan) -> Result<Private<Self>> {
        let private = started.commands.function.private();
        let (mut tables, mut numbers) = (heapless::Vec::new(), heapless::Vec::new());
        let mut rows = plan
            .tables()
            .map(|(kind, shape)| Ok((kind, Table::new(private, shape, plan.numbers(kind).end)?)));
        let (_, table) = rows.next().unwrap_or(Err(Error::Invalid("a plan has no page lists")))?;
        for row in rows {
            _ = tables.push(row?);
        }
        for (kind, what) in Kind::NUMBERED {
            let range = plan.numbers(kind);
            _ = numbers.push(Numbers::new(private, what, range.start, range.end - range.start)?);
        }
        let free = Ranges::new(private, plan.numbers(Kind::Page), plan.page_lists())?;
        let translations = Translations { table, free, capacity: plan.pages };
        let buckets = plan.numbers(Kind::Group).end / 2;
        let groups =
            Groups::new(private, buckets, plan.limits.multicast_groups, plan.limits.group_members)?;
        let Started { commands, areas } = started;
        private.boxed(Self { commands, _areas: areas, translations, groups, tables, numbers })
    }

    /// The size of each allocation that [`new`](Self::new) makes.
    pub fn allocations(plan: &Plan) -> impl Iterator<Item = usize> {
        let tables = plan.tables().map(|(kind, shape)| shape.private_bytes(plan.numbers(kind).end));
        let numbers = Kind::NUMBERED
            .into_iter()
            .map(|(kind, _)| Numbers::bytes(plan.numbers(kind).len() as u32));
        let groups = Numbers::bytes(plan.limits.multicast_groups);
        tables.chain(numbers).chain([Ranges::bytes(plan.page_lists()), groups, size_of::<Self>()])
    }

    /// Maps the entries of the firmware and of the driver itself, for good.
    pub fn map_reserved(&mut self, plan: &Plan) -> Result<()> {
        self.translations.table.hold(&mut self.commands, 0..plan.numbers(Kind::Page).start)?;
        let mut tables = self.tables.iter_mut();
        tables.try_for_each(|(kind, table)| {
            table.hold(&mut self.commands, 0..plan.numbers(*kind).start)
        })
    }

    /// Takes every table back from a card that has been closed.
    pub fn unmap_all(&mut self) -> Result<()> {
        self.translations.table.unmap_all(&mut self.commands)?;
        self.tables.iter_mut().try_for_each(|(_, table)| table.unmap_all(&mut self.commands))
    }

    /// Writes a ring's page list.
    pub fn list_ring(&mut self, ring: &DmaBuffer) -> Result<PageList> {
        Pages::of_ring(ring, |pages| self.translations.write(&mut self.commands, pages))
    }

    /// Takes an index and maps its entries. It comes with a count that differs from its last one's.
    fn take(&mut self, kind: Kind) -> Result<(u32, u32)> {
        self.commands.function.running()?;
        let numbers =
            self.numbers.get_mut(kind as usize).ok_or(Error::Invalid("no such kind of object"))?;
        let (index, turn) = (numbers.take()?, numbers.turn());
        for held in 0..self.tables.len() {
            if let Some((_, table)) = self.tables.get_mut(held).filter(|(owner, _)| *owner == kind)
            {
                let outcome = table.hold(&mut self.commands, index..index + 1);
                outcome.inspect_err(|_| self.give(kind, index, held))?;
            }
        }
        Ok((index, turn))
    }

    /// Frees an index, and its entries in its kind's tables among the first `held`.
    fn give(&mut self, kind: Kind, index: u32, held: usize) {
        for (_, table) in self.tables.iter_mut().take(held).filter(|(owner, _)| *owner == kind) {
            table.release(&mut self.commands, index..index + 1);
        }
        if let Some(numbers) = self.numbers.get_mut(kind as usize) {
            numbers.give(index);
        }
    }
}

impl Card {
    /// Waits for the command register. No [`Number`] or [`Listed`] may be dropped while it is held.
    pub fn state(&self) -> impl DerefMut<Target = Private<State>> {
        self.state.lock(self.function.clock())
    }

    pub fn own<T: Object>(&self, object: T) -> Result<Owned<T>> {
        Owned::new(self.function.private(), object)
    }

    pub fn number(&'static self, kind: Kind) -> Result<Number> {
        let (index, turn) = self.state().take(kind)?;
        let spare = turn << self.plan.index_bits(kind) & ((1 << NUMBER_BITS) - 1);
        Ok(Number { card: self, kind, index, tagged: index | spare })
    }

    pub fn list(&'static self, pages: &Pages<'_>) -> Result<Listed> {
        let state = &mut **self.state();
        Ok(Listed { card: self, list: state.translations.write(&mut state.commands, pages)? })
    }

    pub fn list_ring(&'static self, ring: &DmaBuffer) -> Result<Listed> {
        Pages::of_ring(ring, |pages| self.list(pages))
    }
}

/// An object's number, with its entries mapped until it is dropped.
pub struct Number {
    pub card: &'static Card,
    kind: Kind,
    pub index: u32,
    /// The index, with bits above it that keep a stale key or packet from matching.
    pub tagged: u32,
}

impl Drop for Number {
    fn drop(&mut self) {
        self.card.state().give(self.kind, self.index, TABLES);
    }
}

/// A protection domain is nothing but its number.
impl Object for Number {
    fn id(&self) -> Id {
        Id { number: self.index, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

/// A page list that is freed on drop.
pub struct Listed {
    card: &'static Card,
    pub list: PageList,
}

impl Drop for Listed {
    fn drop(&mut self) {
        let state = &mut **self.card.state();
        state.translations.erase(&mut state.commands, &self.list);
    }
}
