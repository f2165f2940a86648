//! What an open card's objects share, and the handle that each has in the firmware.

use core::cell::Cell;
use core::ops::DerefMut;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::Qp;
use super::call::Call;
use super::commands::Commands;
use super::events::EventQueue;
use super::function::Function;
use super::link::Link;
use super::parking::Parking;
use super::survey::Survey;
use crate::backend::{Id, List, Lock, Object, Owned, Private};
use crate::driver::events::{EventCounts, Listener, Queue};
use crate::driver::numbers::Numbers;
use crate::driver::receivers::Receivers;
use crate::families::mlx5::layout::{CommandHead, Opcode};
use crate::families::mlx5::queues::{Context, SendRegister};
use crate::sync::AtomicU32;
use crate::{Cqn, Error, Gid, Profile, Qpn, Result, Srqn};

/// An open card. Its locks are taken in this order: `receivers` or `link`, `state`, `events`.
pub struct Card {
    /// First, because dropping it stops the card.
    pub state: Lock<State>,
    pub events: Lock<Private<EventQueue>>,
    pub link: Lock<Option<Link>>,
    pub receivers: Receivers<Qp>,
    /// Completion events, and last-receive events since each QP's reset, by their queues' places.
    pub cq_events: EventCounts,
    pub last_receives: EventCounts,
    /// The management datagrams that the firmware has refused.
    pub refused_mads: AtomicU32,
    pub listener: Listener,
    pub context: Context,
    /// The UAR of every queue that has none of its own, and its doorbell for sends.
    pub uar: u32,
    pub doorbell: SendRegister,
    pub eqn: u8,
    pub survey: Private<Survey>,
    pub function: &'static Function,
}

/// The command queue, and everything that changes together with a command.
pub struct State {
    /// First, because dropping it stops the card.
    pub commands: Private<Commands>,
    /// How many of each [`Counted`] the user has, and may have.
    quotas: [(u32, u32); Counted::ALL.len()],
    /// The places of QPs, CQs and SRQs.
    places: [Numbers; PLACED],
    /// How many members each multicast group has.
    pub groups: List<(Gid, Cell<u32>)>,
    pub own: Own,
    pub parking: Private<Parking>,
    /// Set by the first window to go, so that only programs that have windows link it.
    pub make_key: Option<super::keys::Make>,
}

/// The driver's own objects. An XRC QP's context must name such, though nothing uses them.
#[derive(Clone, Copy, Default)]
pub struct Own {
    pub pd: u32,
    pub cq: u32,
    pub xrc_domain: u32,
    pub xrc_srq: u32,
}

/// What a profile counts. The first [`PLACED`] are queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counted {
    Qps,
    Cqs,
    Srqs,
    Pds,
    Keys,
    XrcDomains,
    Pages,
}

const PLACED: usize = 3;
/// The most queues of one kind that the driver has for itself.
const OWN_QUEUES: u32 = 2;

impl Counted {
    const ALL: [&str; 7] = [
        "queue pairs",
        "completion queues",
        "shared receive queues",
        "protection domains",
        "memory regions and windows",
        "XRC domains",
        "pages",
    ];

    fn limits(profile: &Profile) -> [u32; Self::ALL.len()] {
        let Profile { qps, cqs, srqs, pds, regions, xrc_domains, pages, .. } = *profile;
        [qps, cqs, srqs, pds, regions, xrc_domains, pages]
    }

    /// The card chooses a queue's number, and our tables go by that many of its low bits: its place.
    /// They have twice the places that are needed, so that few numbers meet one that is taken.
    pub fn place_bits(self, profile: &Profile) -> u32 {
        let most = Self::limits(profile)[self as usize].saturating_add(OWN_QUEUES);
        (most.next_power_of_two().ilog2() + 1).min(24)
    }
}

/// A kind of object: the commands that create and destroy one, and what it counts as.
pub type Kind = (Opcode, Opcode, Option<Counted>);

impl State {
    /// Nothing is limited until [`open_quotas`](Self::open_quotas).
    pub fn new(commands: Private<Commands>, profile: &Profile) -> Result<Self> {
        let private = commands.function.private();
        let places = |kind: Counted| Numbers::new(private, "", 0, 1 << kind.place_bits(profile));
        Ok(Self {
            places: [places(Counted::Qps)?, places(Counted::Cqs)?, places(Counted::Srqs)?],
            parking: private.boxed(Parking::new())?,
            make_key: None,
            commands,
            quotas: [(0, u32::MAX); _],
            groups: List::default(),
            own: Own::default(),
        })
    }

    /// Gives the user all of the profile, once the driver has its own objects.
    pub fn open_quotas(&mut self, profile: &Profile) {
        self.quotas = Counted::limits(profile).map(|limit| (0, limit));
    }

    /// Refuses one more of something, or for a key that many more `pages`, if the profile has no room.
    pub fn require_room(&self, counted: Counted, pages: u64) -> Result<()> {
        let quotas = &self.quotas;
        let ((taken, limit), (listed, most)) =
            (quotas[counted as usize], quotas[Counted::Pages as usize]);
        if taken >= limit {
            return Err(Error::Exhausted { what: Counted::ALL[counted as usize], limit });
        }
        if pages > most.saturating_sub(listed).into() {
            return Err(Error::NoPages { needed: pages, limit: most });
        }
        Ok(())
    }

    fn count(&mut self, counted: Option<Counted>, pages: u32, change: fn(u32, u32) -> u32) {
        for &(counted, amount) in &[(counted, 1), (Some(Counted::Pages), pages)] {
            if let Some((taken, _)) = counted.and_then(|it| self.quotas.get_mut(it as usize)) {
                *taken = change(*taken, amount);
            }
        }
    }

    /// Creates objects until one has a number whose place is free, and destroys the others.
    fn create_placed(&mut self, (_, destroy, counted): Kind, call: Call<'_>) -> Result<u32> {
        let Self { commands, places, .. } = self;
        let Some(places) = counted.and_then(|it| places.get_mut(it as usize)) else {
            return commands.create(call);
        };
        let mut unfit = List::default();
        let mut attempt = || {
            let number = commands.create(call)?;
            if places.take_low_bits(number) {
                return Ok(Some(number));
            }
            if unfit.iter().any(|&earlier| earlier == number) {
                return Err(Error::bad_card("a queue number that is already in use", number));
            }
            let kept = unfit.push(commands.function.private(), number).map(|_| None);
            kept.inspect_err(|_| commands.discard(destroy.on(number)))
        };
        // A card has only so many numbers, so this ends.
        let outcome = core::iter::repeat_with(&mut attempt).find_map(Result::transpose);
        unfit.iter().for_each(|&number| commands.discard(destroy.on(number)));
        outcome.unwrap_or(Err(Error::DeviceGone))
    }
}

impl Card {
    /// Waits for the command queue. No [`Handle`] may be dropped meanwhile.
    pub fn state(&self) -> impl DerefMut<Target = State> {
        self.state.lock(self.function.clock())
    }

    pub fn own<T: Object>(&self, object: T) -> Result<Owned<T>> {
        Owned::new(self.function.private(), object)
    }

    /// The place of a queue's number.
    pub fn place(&self, counted: Counted, number: u32) -> u32 {
        number & ((1 << counted.place_bits(&self.survey.profile)) - 1)
    }

    /// Creates an object of that kind. `call` has all of its command but the opcode.
    pub fn create(&'static self, kind: Kind, mut call: Call<'_>) -> Result<Handle> {
        let (create, destroy, counted) = kind;
        let pages = if counted == Some(Counted::Keys) { call.list.0 } else { 0 };
        call.head.set(CommandHead::OPCODE, create);
        self.function.running()?;
        let mut state = self.state();
        counted.map_or(Ok(()), |counted| state.require_room(counted, pages.into()))?;
        let number = state.create_placed(kind, call)?;
        state.count(counted, pages, u32::saturating_add);
        Ok(Handle { card: self, number, destroy, counted, pages, is_live: AtomicBool::new(true) })
    }
}

/// An object in the firmware. Dropping it destroys that, so it goes before the object's memory.
pub struct Handle {
    pub card: &'static Card,
    pub number: u32,
    destroy: Opcode,
    counted: Option<Counted>,
    pages: u32,
    is_live: AtomicBool,
}

impl Handle {
    /// Destroys the object, and runs `then` with its number before any other command.
    pub fn destroy_then(&self, then: fn(&mut State, u32)) -> Result<()> {
        if self.is_live.load(Relaxed) {
            let state = &mut *self.card.state();
            state.commands.take_back(self.destroy.on(self.number))?;
            self.is_live.store(false, Relaxed);
            then(state, self.number);
        }
        Ok(())
    }
}

impl Object for Handle {
    fn id(&self) -> Id {
        Id { number: self.number, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        self.destroy_then(|_, _| {})
    }
}

impl Drop for Handle {
    /// The card may have given the number out again by now, but no queue gets its place until here.
    fn drop(&mut self) {
        let &mut Self { card, number, counted, .. } = self;
        let mut state = card.state();
        if *self.is_live.get_mut() {
            state.commands.discard(self.destroy.on(number));
        }
        let queue = match counted {
            Some(Counted::Qps) => Some(Queue::Qp(Qpn(number))),
            Some(Counted::Cqs) => Some(Queue::Cq(Cqn(number))),
            Some(Counted::Srqs) => Some(Queue::Srq(Srqn(number))),
            _ => None,
        };
        if let Some((queue, counted)) = queue.zip(counted) {
            card.forget_events(queue);
            if let Some(places) = state.places.get_mut(counted as usize) {
                places.give(card.place(counted, number));
            }
        }
        state.count(counted, self.pages, u32::saturating_sub);
    }
}
