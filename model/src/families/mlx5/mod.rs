//! An NVIDIA (Mellanox) ConnectX-4, as Linux's `mlx5_core`, `mlx5_ib` and libmlx5 know it.
//!
//! Linux shows what a real card accepts, not what it insists on. These rules are inferred from what
//! the drivers take care to do:
//!
//! - A command's blocks are numbered, and carry its token. `MANAGE_PAGES` takes the last slot,
//!   because any other command may wait for pages.
//! - The firmware marks each page that it is given, and checks the mark when it gives the page back.
//! - The driver marks a new CQ's or EQ's entries as unwritten.
//! - In process, a doorbell must match its record, and a BlueFlame burst its WQE. Through a `Slot`
//!   accesses arrive late, so they are not compared.
//! - A window names its region's key, which is checked at each access and not at the bind.

mod buffer;
mod command;
mod completions;
mod doorbells;
mod ethernet;
mod events;
mod firmware;
mod keys;
mod limits;
mod pages;
mod port;
mod qp;
mod qp_context;
mod registers;
mod send;
mod srq;
mod transport;
mod umr;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use bareverbs::mlx5::layout::{self, Capabilities, Eqe, EventType, SEGMENT_BYTES, Status};
use bareverbs::{Gid, Guid, Qpn};

use super::Row;
use crate::families::mellanox::completions::Moderator;
use crate::function::table::{Full, Table};
use crate::function::{FrontEnd, Function};
use crate::subnet::Port;
use crate::switch::Switch;
use crate::transport::{Engine, Recheck};
use crate::wire::LinkLayer;
use crate::{CardSpec, Error, Rule};

pub(super) const INFINIBAND: Row = Row {
    name: "model:mlx5",
    description: "NVIDIA ConnectX-4, InfiniBand",
    family: bareverbs::Family::Mlx5,
    max_ports: 1,
    has_receive_doorbell: false,
    figures: limits::FIGURES,
    build: |spec, guid, seed, switch| build(spec, guid, seed, switch, LinkLayer::InfiniBand),
};

pub(super) const ROCE: Row = Row {
    name: "model:mlx5-roce",
    description: "NVIDIA ConnectX-4, RoCE",
    build: |spec, guid, seed, switch| build(spec, guid, seed, switch, LinkLayer::Ethernet),
    ..INFINIBAND
};

/// The number of the only port.
const PORT: u8 = 1;

/// How far bring-up has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Booted,
    /// After `ENABLE_HCA`.
    Enabled,
    /// After `INIT_HCA`.
    Open,
    /// After a fatal error.
    Failed,
}

struct Card {
    engine: Engine<qp::Qp>,
    chip: Chip,
    commands: command::Queue,
    doorbells: doorbells::Doorbells,
    stage: Stage,
}

/// All that the transport engine works on.
struct Chip {
    function: Function,
    spec: CardSpec,
    guid: Guid,
    is_ethernet: bool,
    choices: Choices,
    pages: pages::Pages,
    objects: Objects,
}

/// What a driver chooses before `INIT_HCA`.
#[derive(Default)]
struct Choices {
    issi: u32,
    caps: Option<Capabilities>,
    /// An atomic's result is in the CPU's byte order.
    host_order: bool,
}

/// What exists between `INIT_HCA` and `TEARDOWN_HCA`.
struct Objects {
    uars: Table<()>,
    pds: Table<()>,
    xrc_domains: Table<()>,
    counter_sets: Table<()>,
    eqs: Table<events::Eq>,
    cqs: Table<completions::Cq>,
    /// RMPs and XRC SRQs, whose numbers Linux keeps in one table (`mlx5_cmd_create_srq`).
    srqs: Table<srq::Srq>,
    /// The engine holds the rest of each.
    qps: Table<()>,
    keys: keys::Keys,
    groups: BTreeMap<Gid, Vec<Qpn>>,
    moderator: Moderator,
    /// What has broken while the engine ran, and takes queue pairs with it afterwards.
    casualties: Vec<qp::Casualty>,
    ethernet: ethernet::Ethernet,
}

impl Objects {
    fn new(log_qps: u8) -> Self {
        use limits::*;
        Self {
            uars: Table::new("UAR", FIRST_UAR..BAR_BYTES >> layout::PAGE_SHIFT),
            pds: Table::new("PD", numbers(LOG_MAX_DOMAINS)),
            xrc_domains: Table::new("XRC domain", numbers(LOG_MAX_DOMAINS)),
            counter_sets: Table::of("counter set", u8::MAX.into()),
            eqs: Table::new("EQ", numbers(LOG_MAX_EQS)),
            cqs: Table::new("CQ", numbers(LOG_MAX_QUEUES)),
            srqs: Table::new("SRQ", numbers(LOG_MAX_QUEUES)),
            qps: Table::new("QP", numbers(log_qps)),
            keys: keys::Keys::new(numbers(LOG_MAX_KEYS)),
            groups: BTreeMap::new(),
            moderator: Moderator::default(),
            casualties: Vec::new(),
            ethernet: ethernet::Ethernet::new(),
        }
    }
}

/// Why a command has not worked.
#[derive(Clone, Copy, Debug)]
enum Refusal {
    Mistake(Rule),
    /// The driver could not have known, or may rightly try.
    Status(Status),
    /// It has done nothing, and runs again when the host has answered a request for pages.
    NeedsPages,
}

type Outcome<T = ()> = Result<T, Refusal>;

impl From<Rule> for Refusal {
    fn from(rule: Rule) -> Self {
        Self::Mistake(rule)
    }
}

impl From<Full> for Refusal {
    fn from(_: Full) -> Self {
        Self::Status(Status::NO_RESOURCES)
    }
}

fn build(
    spec: &CardSpec,
    guid: Guid,
    seed: u64,
    switch: &mut Switch,
    layer: LinkLayer,
) -> Result<Box<dyn FrontEnd>, Error> {
    let (jack, is_ethernet) =
        (switch.attach(layer).ok_or(Error::SwitchFull)?, layer == LinkLayer::Ethernet);
    Ok(Box::new(Card {
        engine: Engine::new(vec![Port::new(limits::identity(guid, is_ethernet), PORT, jack)]),
        chip: Chip {
            function: Function::new(&limits::HEADER, spec, seed),
            spec: *spec,
            guid,
            is_ethernet,
            choices: Choices::default(),
            pages: pages::Pages::default(),
            objects: Objects::new(0),
        },
        commands: command::Queue::default(),
        doorbells: doorbells::Doorbells::default(),
        stage: Stage::Booted,
    }))
}

impl Card {
    fn only_port(&mut self) -> &mut Port {
        self.engine.port_mut(PORT).expect("the card is built with its port")
    }

    /// Forgets every object without touching memory, and takes the link down.
    fn close(&mut self, stage: Stage) {
        self.engine.reset();
        self.chip.pages.forget_uses();
        (self.chip.objects, self.doorbells, self.stage) =
            (Objects::new(0), Default::default(), stage);
    }

    /// The same, and forgets the firmware's pages and the commands.
    fn restart(&mut self, stage: Stage) {
        self.close(stage);
        (self.chip.choices, self.chip.pages, self.commands) = Default::default();
    }
}

impl FrontEnd for Card {
    fn function(&mut self) -> &mut Function {
        &mut self.chip.function
    }

    fn read_register(&mut self, _bar: u8, offset: usize) -> [u8; 4] {
        self.read(offset)
    }

    fn write_register(&mut self, _bar: u8, offset: usize, bytes: &[u8]) -> bool {
        if offset < SEGMENT_BYTES { self.write(offset, bytes) } else { self.ring(offset, bytes) }
    }

    fn power_on(&mut self) {
        self.restart(Stage::Booted);
    }

    fn step_firmware(&mut self) -> bool {
        if self.chip.function.removed && self.stage != Stage::Failed {
            self.restart(Stage::Failed);
            return true;
        }
        let overdue = self.chip.objects.moderator.overdue(self.chip.function.now);
        self.run_commands()
            | overdue.map(|cqn| self.chip.notify(cqn)).is_some()
            | self.expire_doorbell()
    }

    fn step_transport(&mut self, switch: &mut Switch, now: u64) -> bool {
        let busy = self.engine.step(&mut self.chip, switch, now) | self.transmit(switch);
        self.bury_casualties() | busy
    }

    fn flush_failed(&mut self, switch: &mut Switch, now: u64) {
        self.engine.flush_failed(&mut self.chip, switch, now);
        self.bury_casualties();
    }

    fn firmware_deadline(&self) -> Option<u64> {
        let command = self.commands.is_due(&self.chip.function).then_some(0);
        [command, self.chip.objects.moderator.next_deadline(), self.doorbells.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn transport_deadline(&self) -> Option<u64> {
        self.chip.objects.ethernet.has_frames().then_some(0).or(self.engine.next_deadline())
    }

    fn needs_recheck(&self) -> bool {
        self.engine.any_failed()
    }

    fn recheck(&mut self, which: Recheck) -> usize {
        self.engine.recheck_failed(which)
    }

    fn fail(&mut self) {
        self.chip.post(Eqe::ZERO.with(Eqe::TYPE, EventType::DEVICE_FATAL));
        self.restart(Stage::Failed);
    }

    fn port(&mut self, number: u8) -> Option<&mut Port> {
        self.engine.port_mut(number)
    }

    fn preset_counters(&mut self, value: u64) {
        self.engine.preset_counters(value);
    }
}
