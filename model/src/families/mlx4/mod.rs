//! A Mellanox ConnectX-3, as Linux's `mlx4_core`, `mlx4_en`, `mlx4_ib` and libmlx4 know it.
//!
//! Linux shows what a real card accepts, not what it insists on. These rules are inferred from what
//! the drivers take care to do:
//!
//! - The card reads 2 KiB ahead, and uses what it read unless the block was stamped. With a stride
//!   of 1,024 bytes a block of zeros counts as stamped, because the stock drivers leave those so.
//! - It marks the owner bits of a new completion or event ring itself.
//! - It needs every table's reserved entries mapped, and each queue's entry in every table of its
//!   kind.
//! - A port is of the kind whose form of `SET_PORT` came last. RoCE v2 needs both the port's mode and
//!   the card's UDP port to have been set.
//! - In process, it must be left alone for a second after a reset, and an arm doorbell must match
//!   its record. Through a `Slot` accesses arrive late, so the wait is 50 ms and the record is not
//!   compared.

mod completions;
mod doorbells;
mod ethernet;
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

use bareverbs::{Guid, LinkLayer};

use super::Row;
use crate::families::hcr::card::{self, Family};
use crate::families::hcr::command::Call;
use crate::families::hcr::layout::{QpContext, QueryFirmware, REGISTER_BAR};
use crate::families::hcr::{self, Outcome};
use crate::families::mellanox::completions::Moderator;
use crate::families::mellanox::receive::ReceiveRing;
use crate::families::mellanox::states::Transition;
use crate::function::FrontEnd;
use crate::switch::Switch;
use crate::transport::{Attributes, State};
use crate::{CardSpec, Error};

pub(super) const CONNECTX_3: Row = Row {
    name: "model:mlx4",
    description: "Mellanox ConnectX-3, InfiniBand",
    family: bareverbs::Family::Mlx4,
    max_ports: 2,
    has_receive_doorbell: false,
    figures: limits::FIGURES,
    build,
};

pub(super) const CONNECTX_3_PRO: Row =
    Row { name: "model:mlx4-roce", description: "Mellanox ConnectX-3 Pro, RoCE", ..CONNECTX_3 };

type Card = card::Card<Mlx4>;
type Hca = card::Hca<Mlx4>;
type Profile = hcr::profile::Profile<Mlx4>;
type Qp = hcr::qp::Qp<Mlx4>;

/// The registers that only this family has.
#[derive(Default)]
struct Mlx4 {
    /// The ownership word, which alone outlasts a reset through the register.
    owned: bool,
    semaphore_held: bool,
}

#[derive(Default)]
struct Objects {
    bursts: doorbells::Bursts,
    moderator: Moderator,
    diagnostics: completions::Diagnostics,
    ethernet: ethernet::Ethernet,
}

fn build(
    spec: &CardSpec,
    guid: Guid,
    seed: u64,
    switch: &mut Switch,
) -> Result<Box<dyn FrontEnd>, Error> {
    Card::build(spec, &limits::header(spec), limits::identity(spec, guid), seed, switch)
}

impl Family for Mlx4 {
    type Settings = profile::Settings;
    type Objects = Objects;
    type Cq = completions::Cq;
    type Srq = receive::Srq;
    type SendQueue = send::SendRing;
    type ReceiveQueue = ReceiveRing<hcr::pages::Pages>;

    const TOGGLES: bool = true;

    fn read_register(card: &mut Card, bar: u8, offset: usize) -> [u8; 4] {
        card.read(bar, offset)
    }

    fn write_register(card: &mut Card, bar: u8, offset: usize, bytes: &[u8]) -> bool {
        if bar == REGISTER_BAR { card.write(offset, bytes) } else { card.ring(offset, bytes) }
    }

    fn execute(card: &mut Card, call: &mut Call) -> Outcome {
        card.execute(call)
    }

    fn change_qp(
        hca: &mut Hca,
        qp: &Qp,
        call: &mut Call,
        transition: &Transition,
    ) -> Outcome<QpContext> {
        hca.change_qp(qp, call, transition)
    }

    fn firmware_pages(spec: &CardSpec) -> u16 {
        limits::firmware(spec).get(QueryFirmware::AREA_PAGES)
    }

    fn cable(spec: &CardSpec, port: u8) -> LinkLayer {
        if limits::has_ethernet(spec) {
            spec.cables[usize::from(port) - 1]
        } else {
            LinkLayer::InfiniBand
        }
    }

    fn refine(
        card: &mut Card,
        to: State,
        context: &QpContext,
        attributes: &mut Attributes,
    ) -> Outcome {
        card.refine(to, context, attributes)
    }

    fn next_timer(hca: &Hca) -> Option<u64> {
        hca.objects.own.moderator.next_deadline()
    }

    fn expire_timer(hca: &mut Hca) -> bool {
        hca.expire_moderation()
    }
}
