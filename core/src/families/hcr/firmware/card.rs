//! What an open card's objects share, and the numbers and page lists that they borrow from it.

use core::ops::{DerefMut, Range};

use super::Family;
use super::events::EventQueue;
use super::keys::{OwnKey, RegionSpec};
use super::management::Management;
use super::plan::{Kind, MAX_PORTS, NUMBER_BITS, Plan, TABLES};
use crate::backend::{DmaBuffer, Id, Lock, Object, Owned, Private};
use crate::driver::events::{EventCounts, Listener};
use crate::driver::numbers::Numbers;
use crate::driver::pages::Pages;
use crate::families::hcr::commands::{Command, Commands};
use crate::families::hcr::function::Function;
use crate::families::hcr::icm::{Areas, Table};
use crate::families::hcr::layout::NO_OUTPUT;
use crate::families::hcr::multicast::Groups;
use crate::families::hcr::pages::{PageList, Store, Translations};
use crate::families::hcr::ranges::Ranges;
use crate::sync::AtomicU32;
use crate::{Access, Error, Lkey, Result};

/// An open card. Its locks are taken in this order: the family's or `management`, `state`, `events`.
pub struct Card<F: Family> {
    /// First, because dropping it stops the card.
    pub state: Lock<Private<State>>,
    pub events: Lock<Private<EventQueue>>,
    pub management: Lock<Option<Private<Management<F>>>>,
    /// Completion events, by each completion queue's number.
    pub cq_events: EventCounts,
    /// Last-receive events since each queue pair's reset, by its index.
    pub last_receives: EventCounts,
    /// For each port, the management datagrams that the firmware has refused.
    pub refused_mads: [AtomicU32; MAX_PORTS],
    pub listener: Listener,
    pub family: F,
    pub plan: Private<Plan>,
    pub function: &'static Function,
}

/// The command register, and everything that changes together with a command.
pub struct State {
    /// First, because dropping it stops the card.
    pub commands: Commands,
    _areas: Areas,
    translations: Translations,
    pub groups: Groups,
    tables: heapless::Vec<(Kind, Table), { TABLES - 1 }>,
    numbers: heapless::Vec<Numbers, { Kind::NUMBERED.len() }>,
}

/// A card that we have taken, and the memory that its firmware runs in.
pub struct Started {
    /// First, because dropping it stops the card.
    pub commands: Commands,
    pub areas: Areas,
}

impl Started {
    /// Takes the card and resets it.
    pub fn new(function: &'static Function, toggles: bool) -> Result<Self> {
        let started = Self { commands: Commands::new(function, toggles)?, areas: Areas::default() };
        function.claim().map(|()| started)
    }
}

impl State {
    /// The bookkeeping for `plan`, with no table mapped yet.
    pub fn new(started: Started, plan: &Plan) -> Result<Private<Self>> {
        let private = started.commands.function.private();
        let free = Ranges::new(private, plan.numbers(Kind::Page), plan.page_lists())?;
        let (store, buckets) = (Store::Card(plan.pages_base()), plan.numbers(Kind::Group).end / 2);
        let mut state = private.boxed(Self {
            groups: Groups::new(private, plan.members, buckets, &plan.limits)?,
            commands: started.commands,
            _areas: started.areas,
            translations: Translations { store, free, segment: plan.segment, capacity: plan.pages },
            tables: heapless::Vec::new(),
            numbers: heapless::Vec::new(),
        })?;
        for (kind, shape) in plan.lent_tables() {
            let table = Table::new(private, shape, plan.entries(kind).end)?;
            match kind {
                Kind::Page => state.translations.store = Store::Host(table),
                _ => _ = state.tables.push((kind, table)),
            }
        }
        for &(kind, what) in &Kind::NUMBERED {
            let Range { start, end } = plan.numbers(kind);
            _ = state.numbers.push(Numbers::new(private, what, start, end - start)?);
        }
        Ok(state)
    }

    /// The size of each allocation that [`new`](Self::new) makes.
    pub fn allocations(plan: &Plan) -> impl Iterator<Item = usize> {
        let tables =
            plan.lent_tables().map(|(kind, shape)| shape.private_bytes(plan.entries(kind).end));
        let numbers = Kind::NUMBERED
            .into_iter()
            .map(|(kind, _)| Numbers::bytes(plan.numbers(kind).len() as u32));
        let groups = Numbers::bytes(plan.limits.multicast_groups);
        tables.chain(numbers).chain([Ranges::bytes(plan.page_lists()), groups, size_of::<Self>()])
    }

    fn each_table(
        &mut self,
        act: &dyn Fn(Kind, &mut Table, &mut Commands) -> Result<()>,
    ) -> Result<()> {
        if let Store::Host(table) = &mut self.translations.store {
            act(Kind::Page, table, &mut self.commands)?;
        }
        self.tables.iter_mut().try_for_each(|(kind, table)| act(*kind, table, &mut self.commands))
    }

    /// Maps the entries of the firmware and of the driver itself, for good.
    pub fn map_reserved(&mut self, plan: &Plan) -> Result<()> {
        self.each_table(&|kind, table, commands| table.hold(commands, 0..plan.entries(kind).start))
    }

    /// Takes every table back from a card that has been closed.
    pub fn unmap_all(&mut self) -> Result<()> {
        self.each_table(&|_, table, commands| table.unmap_all(commands))
    }

    /// Takes an index and maps its entries. It comes with a count that differs from its last one's.
    fn take(&mut self, kind: Kind) -> Result<(u32, u32)> {
        self.commands.function.running()?;
        let numbers =
            self.numbers.get_mut(kind as usize).ok_or(Error::Invalid("no such kind of object"))?;
        // Peers keep keys, so those come back as late as they can.
        let index = if kind == Kind::Key { numbers.take_in_rotation() } else { numbers.take() }?;
        let turn = numbers.turn();
        for held in 0..self.tables.len() {
            let row = self.tables.get_mut(held).filter(|(owner, _)| *owner == kind.housed_with());
            if let Some((_, table)) = row {
                let outcome = table.hold(&mut self.commands, index..index + 1);
                outcome.inspect_err(|_| self.give(kind, index, held))?;
            }
        }
        Ok((index, turn))
    }

    /// Frees an index, and its entries in its kind's tables among the first `held`.
    fn give(&mut self, kind: Kind, index: u32, held: usize) {
        let rows = self.tables.iter_mut().take(held);
        for (_, table) in rows.filter(|(owner, _)| *owner == kind.housed_with()) {
            table.release(&mut self.commands, index..index + 1);
        }
        if let Some(numbers) = self.numbers.get_mut(kind as usize) {
            numbers.give(index);
        }
    }
}

impl<F: Family> Card<F> {
    /// Waits for the command register. Nothing borrowed from the card may be dropped meanwhile.
    pub fn state(&self) -> impl DerefMut<Target = Private<State>> {
        self.state.lock(self.function.clock())
    }

    /// Runs a command that takes `input` in its mailbox.
    pub fn send(&self, command: Command, input: &[u8]) -> Result<()> {
        self.state().commands.send(command, input)
    }

    /// Runs the `HW2SW` command of a queue.
    pub fn take_back(&self, command: Command) -> Result<()> {
        let commands = &mut self.state().commands;
        if F::QUIET_TAKE_BACK {
            return commands.take_back(command.variant(NO_OUTPUT));
        }
        self.function.let_go(commands.fetch(command))
    }

    pub fn own<T: Object>(&self, object: T) -> Result<Owned<T>> {
        Owned::new(self.function.private(), object)
    }

    pub fn number(&'static self, kind: Kind) -> Result<Number<F>> {
        let (index, turn) = self.state().take(kind)?;
        // All 32 bits of a key are the driver's to choose (Linux, `mlx4_init_mr_table`).
        let bits = if kind == Kind::Key { u32::MAX } else { (1 << NUMBER_BITS) - 1 };
        let spare = turn << self.plan.index_bits(kind) & bits;
        Ok(Number { card: self, kind: Some(kind), index, tagged: index | spare })
    }

    /// One of the numbers that the driver keeps for itself, whose entries are always mapped.
    pub fn reserved(&'static self, index: u32) -> Number<F> {
        Number { card: self, kind: None, index, tagged: index }
    }

    pub fn list(&'static self, pages: &Pages<'_>) -> Result<Listed<F>> {
        let state = &mut **self.state();
        Ok(Listed { card: self, list: state.translations.write(&mut state.commands, pages)? })
    }

    /// Lets the card find a ring of protection domain `pd`.
    pub fn map_ring(&'static self, ring: &DmaBuffer, pd: u32, access: Access) -> Result<Mapped<F>> {
        let number = F::RING_KEYS.then(|| self.number(Kind::OwnKey)).transpose()?;
        self.map(ring, number, pd, access)
    }

    /// Lists the pages of a block. With a `number`, it also becomes a region that counts from zero.
    pub fn map(
        &'static self,
        block: &DmaBuffer,
        number: Option<Number<F>>,
        pd: u32,
        access: Access,
    ) -> Result<Mapped<F>> {
        let pages = Pages::of_ring(block, |pages| self.list(pages))?;
        let key = number.map(|number| {
            let spec = RegionSpec { pd, start: 0, len: block.size() as u64, access };
            let entry = F::region(&number, &spec, &pages.list);
            OwnKey::new(number, &entry)
        });
        Ok(Mapped { key: key.transpose()?, pages })
    }
}

/// An object's number, with its entries mapped until it is dropped.
pub struct Number<F: Family> {
    pub card: &'static Card<F>,
    /// Where it goes back to.
    kind: Option<Kind>,
    pub index: u32,
    /// The index, with bits above it that keep a stale key or packet from matching.
    pub tagged: u32,
}

impl<F: Family> Drop for Number<F> {
    fn drop(&mut self) {
        if let Some(kind) = self.kind {
            self.card.state().give(kind, self.index, TABLES);
        }
    }
}

/// A protection domain is nothing but its number.
impl<F: Family> Object for Number<F> {
    fn id(&self) -> Id {
        Id { number: self.index, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

/// A page list that is freed on drop.
pub struct Listed<F: Family> {
    card: &'static Card<F>,
    pub list: PageList,
}

impl<F: Family> Drop for Listed<F> {
    fn drop(&mut self) {
        let state = &mut **self.card.state();
        state.translations.erase(&mut state.commands, &self.list);
    }
}

/// The card's way to a block of the driver's memory. It is dropped before that memory.
pub struct Mapped<F: Family> {
    key: Option<OwnKey<F>>,
    pub pages: Listed<F>,
}

impl<F: Family> Mapped<F> {
    pub fn card(&self) -> &'static Card<F> {
        self.pages.card
    }

    /// The block's key, if it has one.
    pub fn key(&self) -> Lkey {
        self.key.as_ref().map_or(Lkey(0), OwnKey::local)
    }
}
