//! A Mellanox ConnectX-3 on InfiniBand, as Linux's `mlx4_core`, `mlx4_ib` and libmlx4 know it.

mod completions;
mod doorbells;
mod firmware;
mod keys;
mod limits;
mod profile;
mod qp;
mod qp_commands;
mod queue_commands;
mod receive;
mod registers;
mod send;
mod transport;
mod windows;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use bareverbs::{Guid, Qpn};

use crate::function::{FrontEnd, Function};
use crate::mellanox::Chip;
use crate::mellanox::command::CommandPort;
use crate::mellanox::events::{Events, queue_event};
use crate::mellanox::icm::{Area, Icm};
use crate::mellanox::layout::{EventType, REGISTER_BAR};
use crate::subnet::Port;
use crate::switch::Switch;
use crate::transport::{Engine, State};
use crate::wire::LinkLayer;
use crate::{CardSpec, Error};

/// How far bring-up has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Only the boot firmware runs.
    Booted,
    /// After `RUN_FW`.
    Running,
    /// After `INIT_HCA`.
    Open,
    /// After a fatal error.
    Failed,
}

struct Card {
    spec: CardSpec,
    engine: Engine<qp::Qp>,
    hca: Hca,
    commands: CommandPort,
    stage: Stage,
    firmware_area: Area,
    doorbells: doorbells::Doorbells,
    /// The ownership word, which alone outlasts a reset through the register.
    owned: bool,
    semaphore_held: bool,
}

/// All that the transport engine works on.
struct Hca {
    chip: Chip,
    profile: profile::Profile,
    objects: Objects,
}

/// What exists between `INIT_HCA` and `CLOSE_HCA`. Each map is by index in its table.
#[derive(Default)]
struct Objects {
    events: Events,
    keys: keys::Keys,
    cqs: BTreeMap<u32, completions::Cq>,
    srqs: BTreeMap<u32, receive::Srq>,
    /// Each queue pair's full number. The engine holds the rest.
    qps: BTreeMap<u32, Qpn>,
    special_qps: Option<u32>,
    /// When moderated completion queues owe an event.
    timers: BTreeSet<(u64, u32)>,
    /// What has broken while the engine ran, and takes queue pairs with it afterwards.
    casualties: Vec<Casualty>,
    diagnostics: completions::Diagnostics,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Casualty {
    Qp(Qpn),
    Cq(u32),
    Srq(u32),
}

pub(crate) fn build(
    spec: &CardSpec,
    guid: Guid,
    seed: u64,
    switch: &mut Switch,
) -> Result<Box<dyn FrontEnd>, Error> {
    let identity = limits::identity(spec, guid);
    let port = |number| Some(Port::new(identity, number, switch.attach(LinkLayer::InfiniBand)?));
    let ports = (1..=spec.ports).map(port).collect::<Option<_>>().ok_or(Error::SwitchFull)?;
    let chip = Chip { function: Function::new(&limits::HEADER, spec, seed), icm: Icm::default() };
    Ok(Box::new(Card {
        spec: *spec,
        engine: Engine::new(ports),
        hca: Hca { chip, profile: profile::Profile::default(), objects: Objects::default() },
        commands: CommandPort::new(true),
        stage: Stage::Booted,
        firmware_area: Area::default(),
        doorbells: doorbells::Doorbells::default(),
        owned: false,
        semaphore_held: false,
    }))
}

impl Card {
    /// Forgets every object, and takes the links down.
    fn close(&mut self, stage: Stage) {
        self.engine.reset();
        self.hca.objects = Objects::default();
        self.doorbells = doorbells::Doorbells::default();
        self.stage = stage;
    }

    fn reboot(&mut self) {
        self.close(Stage::Booted);
        self.hca.chip.icm = Icm::default();
        self.firmware_area = Area::default();
        self.commands = CommandPort::new(true);
        self.semaphore_held = false;
    }

    /// Fails every queue pair that depends on something broken.
    fn bury_casualties(&mut self) {
        while let Some(casualty) = self.hca.objects.casualties.pop() {
            let victims = self.engine.qps().filter(|(_, qp)| qp.depends_on(casualty));
            for qpn in victims.map(|(qpn, _)| qpn).collect::<Vec<_>>() {
                if self.engine.state(qpn) != Some(State::Error) {
                    self.engine.fail(qpn);
                    self.hca.raise(EventType::QP_FATAL, qpn.0);
                }
            }
        }
    }
}

impl Hca {
    fn raise(&mut self, kind: EventType, number: u32) {
        self.objects.events.post(&mut self.chip, queue_event(kind, number));
    }
}

impl FrontEnd for Card {
    fn function(&mut self) -> &mut Function {
        &mut self.hca.chip.function
    }

    fn read_register(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        self.read(bar, offset)
    }

    fn write_register(&mut self, bar: u8, offset: usize, bytes: &[u8]) -> bool {
        if bar == REGISTER_BAR { self.write(offset, bytes) } else { self.ring(offset, bytes) }
    }

    fn power_on(&mut self) {
        self.reboot();
        self.owned = false;
    }

    fn step_firmware(&mut self) -> bool {
        if self.hca.chip.function.removed {
            let was_open = self.stage != Stage::Failed;
            if was_open {
                self.close(Stage::Failed);
            }
            return was_open;
        }
        self.run_command() | self.hca.expire_moderation()
    }

    fn step_transport(&mut self, switch: &mut Switch, now: u64) -> bool {
        let busy =
            self.engine.step(&mut self.hca, switch, now) || !self.hca.objects.casualties.is_empty();
        self.bury_casualties();
        busy
    }

    fn firmware_deadline(&self) -> Option<u64> {
        let function = &self.hca.chip.function;
        let command = (self.commands.is_due(function) && !function.removed).then_some(0);
        command.or(self.hca.objects.timers.first().map(|&(time, _)| time))
    }

    fn transport_deadline(&self) -> Option<u64> {
        self.engine.next_deadline()
    }

    fn needs_recheck(&self) -> bool {
        self.engine.any_failed()
    }

    fn recheck(&mut self) {
        self.engine.recheck_failed();
    }

    fn fail(&mut self) {
        self.hca.raise(EventType::DEVICE_FATAL, 0);
        self.close(Stage::Failed);
    }

    fn port(&mut self, number: u8) -> Option<&mut Port> {
        self.engine.port_mut(number)
    }
}
