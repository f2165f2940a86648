//! A Broadcom NetXtreme P5 or P7 physical function, as Linux's `bnxt_en`, `bnxt_re` and libibverbs know
//! it.
//!
//! Linux shows what a real card accepts, not what it insists on. These rules are inferred from what
//! the drivers take care to do:
//!
//! - A reset comes first, then a backing store, the driver's registration and its reservations. The
//!   card stamps each object's entry in the store and checks it later, so a store that is too
//!   small, unmarked or reused is a `backing-store` violation.
//! - The link is down until the driver configures it, and RoCE packets need a MAC filter that leads
//!   to a VNIC.
//! - The page list of a RoCE ring marks its last two pages, and each RC request has a PSN search
//!   entry.
//! - It serves atomics only while PCI Express allows the function to request them.
//! - A failed queue pair gives one error entry and then a terminal one. The driver flushes the
//!   rest.

mod backing_store;
mod doorbells;
mod ethernet;
mod limits;
mod notifications;
mod pages;
mod registers;
mod requests;
mod ring;
mod roce;
mod setup;
mod statistics;

use alloc::boxed::Box;
use alloc::vec;

use bareverbs::Guid;
use bareverbs::bnxt_re::layout::{self, DOORBELL_BAR};

use super::Row;
use crate::function::table::Full;
use crate::function::{FrontEnd, Function};
use crate::subnet::Port;
use crate::switch::Switch;
use crate::transport::{Engine, Recheck};
use crate::wire::LinkLayer;
use crate::{CardSpec, Error, Model, Rule};

pub(super) const BCM57508: Row = Row {
    name: "model:bnxt_re",
    description: "Broadcom NetXtreme BCM57508, RoCE",
    family: bareverbs::Family::BnxtRe,
    max_ports: 1,
    has_receive_doorbell: true,
    figures: limits::FIGURES,
    build,
};

pub(super) const BCM57608: Row = Row {
    name: "model:bnxt_re-p7",
    description: "Broadcom NetXtreme BCM57608, RoCE, for Linux's driver alone",
    ..BCM57508
};

/// The engine's number for the only port.
const PORT: u8 = 1;

struct Card {
    engine: Engine<roce::Qp>,
    chip: Chip,
    mac: [u8; 6],
    requests: requests::Channel,
    /// The first half of a doorbell from a 32-bit CPU, and where it was written.
    half_doorbell: Option<(usize, [u8; 4])>,
    /// After a fatal error the card does nothing until the PCI function is reset.
    failed: bool,
}

/// All that the transport engine works on.
struct Chip {
    function: Function,
    spec: CardSpec,
    state: State,
}

impl Chip {
    fn is_p7(&self) -> bool {
        self.spec.model == Model::BnxtReP7
    }
}

/// What `FUNC_RESET` forgets.
#[derive(Default)]
struct State {
    setup: setup::Setup,
    store: backing_store::Store,
    notifications: notifications::Notifications,
    statistics: statistics::Contexts,
    ethernet: ethernet::Ethernet,
    commands: roce::CommandQueue,
    roce: roce::Roce,
}

/// How a request or a command fails. Each channel has its own codes for these.
#[derive(Clone, Copy, Debug)]
enum Refusal {
    Mistake(Rule),
    NoResources,
    Unsupported,
    /// It cannot be done now, and the driver could not have known.
    Failed,
    Injected(u8),
}

type Outcome<T = ()> = Result<T, Refusal>;

impl From<Rule> for Refusal {
    fn from(rule: Rule) -> Self {
        Self::Mistake(rule)
    }
}

impl From<Full> for Refusal {
    fn from(_: Full) -> Self {
        Self::NoResources
    }
}

fn build(
    spec: &CardSpec,
    guid: Guid,
    seed: u64,
    switch: &mut Switch,
) -> Result<Box<dyn FrontEnd>, Error> {
    let jack = switch.attach(LinkLayer::Ethernet).ok_or(Error::SwitchFull)?;
    let header = if spec.model == Model::BnxtReP7 { &limits::P7_HEADER } else { &limits::HEADER };
    let [a, b, c, _, _, d, e, f] = guid.0.to_be_bytes();
    Ok(Box::new(Card {
        engine: Engine::new(vec![Port::new(limits::identity(guid), PORT, jack)]),
        chip: Chip {
            function: Function::new(header, spec, seed),
            spec: *spec,
            state: State::default(),
        },
        mac: [a, b, c, d, e, f],
        requests: requests::Channel::default(),
        half_doorbell: None,
        failed: false,
    }))
}

impl Card {
    fn only_port(&mut self) -> &mut Port {
        self.engine.port_mut(PORT).expect("the card is built with its port")
    }

    /// Forgets every object without touching memory, and takes the link down.
    fn forget(&mut self) {
        self.engine.reset();
        self.chip.state = State::default();
    }

    fn stop(&mut self) {
        self.forget();
        self.requests = requests::Channel::default();
        self.failed = true;
    }
}

impl FrontEnd for Card {
    fn function(&mut self) -> &mut Function {
        &mut self.chip.function
    }

    fn read_register(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        self.read(bar, offset).to_le_bytes()
    }

    fn write_register(&mut self, bar: u8, offset: usize, bytes: &[u8]) -> bool {
        match bar {
            _ if self.failed => false,
            DOORBELL_BAR => self.write_doorbell(offset, bytes),
            _ => self.write(bar, offset, bytes),
        }
    }

    fn power_on(&mut self) {
        self.stop();
        (self.failed, self.half_doorbell) = (false, None);
    }

    fn step_firmware(&mut self) -> bool {
        if self.chip.function.removed && !self.failed {
            self.stop();
            return true;
        }
        self.run_request() | self.run_command()
    }

    fn step_transport(&mut self, switch: &mut Switch, now: u64) -> bool {
        let busy = self.engine.step(&mut self.chip, switch, now) | self.transmit(switch);
        self.settle() | busy
    }

    fn firmware_deadline(&self) -> Option<u64> {
        let waiting = self.requests.is_waiting() || self.chip.state.commands.is_waiting();
        (waiting && !self.chip.function.faults.hanging).then_some(0)
    }

    fn transport_deadline(&self) -> Option<u64> {
        self.chip.state.ethernet.has_frames().then_some(0).or(self.engine.next_deadline())
    }

    /// Every queue has a doorbell, and drivers flush failed ones themselves.
    fn needs_recheck(&self) -> bool {
        false
    }

    fn recheck(&mut self, _: Recheck) -> usize {
        0
    }

    fn fail(&mut self) {
        use layout::{EntryKind, FunctionEvent, FunctionFailure};
        let event = FunctionEvent::ZERO
            .with(FunctionEvent::KIND, EntryKind::FUNCTION)
            .with(FunctionEvent::FAILURE, FunctionFailure::QP_CONTEXT);
        self.chip.post_command_event(event.0);
        self.stop();
    }

    fn port(&mut self, number: u8) -> Option<&mut Port> {
        self.engine.port_mut(number)
    }

    fn preset_counters(&mut self, value: u64) {
        self.engine.preset_counters(value);
    }
}
