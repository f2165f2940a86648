//! A Mellanox InfiniHost III Ex, as Linux's `ib_mthca` and libmthca know it: acting as a Tavor, or
//! mem-free.
//!
//! | | `model:mthca-tavor` | `model:mthca-arbel` |
//! |---|---|---|
//! | PCI device | 15b3:6278 | 15b3:6282 |
//! | Contexts and page lists | In 128 MiB on the card, which no BAR shows | In memory that the driver lends |
//! | One doorbell announces | Any number of sends, or 256 receives | 255 sends. Receives have only a record. |
//! | A failure gives | One error entry for all that has been rung | An entry for each request |
//! | An address vector lies | In registered memory | In the request |
//!
//! Linux shows what a real card accepts, not what it insists on. These rules are inferred from what
//! the drivers take care to do:
//!
//! - An idle queue starts at the request that a doorbell describes, and a busy one reaches it by
//!   its link. So both must be written, and agree. In process the link is checked even when the
//!   queue is idle.
//! - A completion or event ring keeps one entry free, and the driver flags each entry before it
//!   frees it.
//! - An armed Tavor queue reports entries that came since its last event, and gives no other event
//!   until that one is acknowledged through the event queue's doorbell.
//! - Every transition of a queue pair repeats its domain, doorbell page, keys and completion
//!   queues.
//! - Arbel's doorbell records carry their queue's number and kind, and are written before the
//!   doorbell.

mod chain;
mod completions;
mod context;
mod doorbells;
mod events;
mod firmware;
mod limits;
mod memory;
mod profile;
mod qp;
mod receive;
mod send;
mod shared;
mod transport;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;

use bareverbs::Guid;
use bareverbs::mthca::layout::{EqContext, REGISTER_BAR, Variant};

use super::Row;
use crate::families::hcr::card::{self, Family};
use crate::families::hcr::command::Call;
use crate::families::hcr::{self, Outcome};
use crate::families::mellanox::states::Transition;
use crate::function::FrontEnd;
use crate::switch::Switch;
use crate::{CardSpec, Error, Model};

pub(super) const TAVOR: Row = Row {
    name: "model:mthca-tavor",
    description: "Mellanox InfiniHost III Ex in Tavor mode, InfiniBand",
    family: bareverbs::Family::Mthca,
    max_ports: 2,
    has_receive_doorbell: true,
    figures: limits::FIGURES,
    build,
};

pub(super) const ARBEL: Row = Row {
    name: "model:mthca-arbel",
    description: "Mellanox InfiniHost III Ex, mem-free, InfiniBand",
    family: bareverbs::Family::Mthca,
    max_ports: 2,
    has_receive_doorbell: false,
    figures: limits::FIGURES,
    build,
};

type Card = card::Card<Mthca>;
type Hca = card::Hca<Mthca>;
type Profile = hcr::profile::Profile<Mthca>;
type Qp = hcr::qp::Qp<Mthca>;

#[derive(Default)]
struct Mthca;

fn variant(spec: &CardSpec) -> Variant {
    if spec.model == Model::MthcaTavor { Variant::Tavor } else { Variant::Arbel }
}

fn build(
    spec: &CardSpec,
    guid: Guid,
    seed: u64,
    switch: &mut Switch,
) -> Result<Box<dyn FrontEnd>, Error> {
    Card::build(spec, limits::header(variant(spec)), limits::identity(spec, guid), seed, switch)
}

impl Family for Mthca {
    type Settings = profile::Settings;
    /// Each event queue's context, as it was created.
    type Objects = BTreeMap<u32, EqContext>;
    type Cq = completions::Cq;
    type Srq = shared::Srq;
    type SendQueue = send::SendQueue;
    type ReceiveQueue = receive::ReceiveQueue;

    const TOGGLES: bool = false;

    fn read_register(card: &mut Card, bar: u8, offset: usize) -> [u8; 4] {
        card.read(bar, offset)
    }

    fn write_register(card: &mut Card, bar: u8, offset: usize, bytes: &[u8]) -> bool {
        if bar == REGISTER_BAR { card.write(offset, bytes) } else { card.ring(offset, bytes) }
    }

    fn firmware_pages(spec: &CardSpec) -> u16 {
        limits::firmware(spec).get(bareverbs::mthca::layout::QueryFirmware::AREA_PAGES)
    }

    fn execute(card: &mut Card, call: &mut Call) -> Outcome {
        card.execute(call)
    }

    fn change_qp(
        hca: &mut Hca,
        qp: &Qp,
        call: &mut Call,
        transition: &Transition,
    ) -> Outcome<context::Kept> {
        hca.change_qp(qp, call, transition)
    }
}
