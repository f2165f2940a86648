//! A card of either family: its life cycle, and what it leaves to its [`Family`].

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use bareverbs::Qpn;

use super::command::{Call, CommandPort};
use super::events::{Events, queue_event};
use super::icm::{Area, Icm};
use super::keys::Keys;
use super::layout::{EventType, QpContext};
use super::profile::Profile;
use super::qp::Qp;
use super::{Chip, Outcome};
use crate::families::mellanox::halves::Halves;
use crate::families::mellanox::states::Transition;
use crate::function::config::Header;
use crate::function::{FrontEnd, Function};
use crate::subnet::{Identity, Port};
use crate::switch::Switch;
use crate::transport::{Attributes, Engine, Host, Recheck, State};
use crate::wire::LinkLayer;
use crate::{CardSpec, Error, Figure};

/// What differs between mlx4 and mthca. The value holds the family's own registers.
pub(crate) trait Family: Default + Send + 'static {
    /// What else `INIT_HCA` decides.
    type Settings: Default + Send;
    /// What else exists until `CLOSE_HCA`.
    type Objects: Default + Send;
    type Cq: Used + Send;
    type Srq: Used + Send;
    type SendQueue: Send;
    type ReceiveQueue: Send;

    /// Whether each command must flip the toggle bit.
    const TOGGLES: bool;

    fn read_register(card: &mut Card<Self>, bar: u8, offset: usize) -> [u8; 4];

    /// Tells whether the fabric should be stepped now.
    fn write_register(card: &mut Card<Self>, bar: u8, offset: usize, bytes: &[u8]) -> bool;

    /// Runs the family's own commands, and hands the others to [`Card::execute_common`].
    fn execute(card: &mut Card<Self>, call: &mut Call) -> Outcome;

    /// Reads a transition's mailbox, and returns the context that it leads to.
    fn change_qp(
        hca: &mut Hca<Self>,
        qp: &Qp<Self>,
        call: &mut Call,
        transition: &Transition,
    ) -> Outcome<QpContext>;

    /// The size of the firmware's area.
    fn firmware_pages(spec: &CardSpec) -> u16;

    /// What a port, counted from 1, is cabled to.
    fn cable(_: &CardSpec, _port: u8) -> LinkLayer {
        LinkLayer::InfiniBand
    }

    /// Checks what only this family has in a context, and adds it to the attributes.
    fn refine(_: &mut Card<Self>, _to: State, _: &QpContext, _: &mut Attributes) -> Outcome {
        Ok(())
    }

    fn next_timer(_: &Hca<Self>) -> Option<u64> {
        None
    }

    /// Runs one timer that is due, if there is one.
    fn expire_timer(_: &mut Hca<Self>) -> bool {
        false
    }
}

/// A queue that cannot go while others use it.
pub(crate) trait Used {
    fn users(&mut self) -> &mut u32;
}

/// How far bring-up has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Only the boot firmware runs.
    Booted,
    /// After `RUN_FW`.
    Running,
    /// After `INIT_HCA`.
    Open,
    /// After a fatal error.
    Failed,
}

pub(crate) struct Card<F: Family> {
    pub(crate) spec: CardSpec,
    pub(crate) engine: Engine<Qp<F>>,
    pub(crate) hca: Hca<F>,
    pub(crate) commands: CommandPort,
    pub(crate) stage: Stage,
    pub(crate) firmware_area: Area,
    pub(crate) own: F,
}

/// All that the transport engine works on.
pub(crate) struct Hca<F: Family> {
    pub(crate) chip: Chip,
    pub(crate) profile: Profile<F>,
    pub(crate) objects: Objects<F>,
}

/// What exists between `INIT_HCA` and `CLOSE_HCA`. Each map is by index in its table.
pub(crate) struct Objects<F: Family> {
    pub(crate) events: Events,
    pub(crate) keys: Keys,
    pub(crate) cqs: BTreeMap<u32, F::Cq>,
    pub(crate) srqs: BTreeMap<u32, F::Srq>,
    /// Each queue pair's full number. The engine holds the rest.
    pub(crate) qps: BTreeMap<u32, Qpn>,
    /// The numbers of port 1's QP0 and QP1. Port 2's follow each.
    pub(crate) special_qps: [Option<u32>; 2],
    /// What has broken while the engine ran, and takes queue pairs with it afterwards.
    pub(crate) casualties: Vec<Casualty>,
    pub(crate) halves: Halves,
    pub(crate) own: F::Objects,
}

impl<F: Family> Default for Objects<F> {
    fn default() -> Self {
        Self {
            events: Events::default(),
            keys: Keys::default(),
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            special_qps: [None; _],
            casualties: Vec::new(),
            halves: Halves::default(),
            own: F::Objects::default(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Casualty {
    Qp(Qpn),
    Cq(u32),
    Srq(u32),
}

impl<F: Family> Card<F> {
    pub(crate) fn build(
        spec: &CardSpec,
        header: &Header,
        identity: Identity,
        seed: u64,
        switch: &mut Switch,
    ) -> Result<Box<dyn FrontEnd>, Error>
    where
        Self: FrontEnd,
    {
        let device_id = spec.figure(Figure::DEVICE).unwrap_or(identity.device_id);
        let identity = Identity { device_id, ..identity };
        let port =
            |number| Some(Port::new(identity, number, switch.attach(F::cable(spec, number))?));
        let ports = (1..=spec.ports).map(port).collect::<Option<_>>().ok_or(Error::SwitchFull)?;
        let chip = Chip { function: Function::new(header, spec, seed), icm: Icm::default() };
        Ok(Box::new(Self {
            spec: *spec,
            engine: Engine::new(ports),
            hca: Hca { chip, profile: Profile::default(), objects: Objects::default() },
            commands: CommandPort::new(F::TOGGLES),
            stage: Stage::Booted,
            firmware_area: Area::default(),
            own: F::default(),
        }))
    }

    /// Forgets every object, and takes the links down.
    pub(crate) fn close(&mut self, stage: Stage) {
        self.engine.reset();
        self.hca.objects = Objects::default();
        self.stage = stage;
    }

    pub(crate) fn reboot(&mut self) {
        self.close(Stage::Booted);
        self.hca.chip.icm = Icm::default();
        self.firmware_area = Area::default();
        self.commands = CommandPort::new(F::TOGGLES);
    }

    /// Fails every queue pair that depends on something broken.
    fn bury_casualties(&mut self) {
        while let Some(casualty) = self.hca.objects.casualties.pop() {
            let victims = match casualty {
                Casualty::Qp(qpn) => Vec::from([qpn]),
                Casualty::Cq(_) | Casualty::Srq(_) => {
                    let users = self.engine.qps().filter(|(_, qp)| qp.depends_on(casualty));
                    users.map(|(qpn, _)| qpn).collect()
                }
            };
            for qpn in victims {
                if self.engine.state(qpn).is_some_and(|state| state != State::Error) {
                    self.engine.fail(qpn);
                    self.hca.raise(EventType::QP_FATAL, qpn.0);
                }
            }
        }
    }
}

impl<F: Family> Hca<F> {
    pub(crate) fn raise(&mut self, kind: EventType, number: u32) {
        self.objects.events.post(&mut self.chip, queue_event(kind, number));
    }
}

impl<F: Family> FrontEnd for Card<F>
where
    Hca<F>: Host<Qp = Qp<F>>,
{
    fn function(&mut self) -> &mut Function {
        &mut self.hca.chip.function
    }

    fn read_register(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        F::read_register(self, bar, offset)
    }

    fn write_register(&mut self, bar: u8, offset: usize, bytes: &[u8]) -> bool {
        F::write_register(self, bar, offset, bytes)
    }

    fn power_on(&mut self) {
        self.reboot();
        self.own = F::default();
    }

    fn step_firmware(&mut self) -> bool {
        if self.hca.chip.function.removed {
            let was_open = self.stage != Stage::Failed;
            if was_open {
                self.close(Stage::Failed);
            }
            return was_open;
        }
        self.run_command() | F::expire_timer(&mut self.hca)
    }

    fn step_transport(&mut self, switch: &mut Switch, now: u64) -> bool {
        let busy =
            self.engine.step(&mut self.hca, switch, now) || !self.hca.objects.casualties.is_empty();
        self.bury_casualties();
        busy
    }

    fn flush_failed(&mut self, switch: &mut Switch, now: u64) {
        self.engine.flush_failed(&mut self.hca, switch, now);
        self.bury_casualties();
    }

    fn firmware_deadline(&self) -> Option<u64> {
        let function = &self.hca.chip.function;
        let command = (self.commands.is_due(function) && !function.removed).then_some(0);
        command.or(F::next_timer(&self.hca))
    }

    fn transport_deadline(&self) -> Option<u64> {
        self.engine.next_deadline()
    }

    fn needs_recheck(&self) -> bool {
        !self.spec.model.has_receive_doorbell() && self.engine.any_failed()
    }

    fn recheck(&mut self, which: Recheck) -> usize {
        self.engine.recheck_failed(which)
    }

    fn fail(&mut self) {
        self.hca.raise(EventType::DEVICE_FATAL, 0);
        self.close(Stage::Failed);
    }

    fn port(&mut self, number: u8) -> Option<&mut Port> {
        self.engine.port_mut(number)
    }

    fn preset_counters(&mut self, value: u64) {
        self.engine.preset_counters(value);
    }
}
