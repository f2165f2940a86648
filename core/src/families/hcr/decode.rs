//! What mlx4 and mthca have in common: commands and events.

use super::layout::*;
use crate::decode::walk::{Walk, Walked, names, schemas};
use crate::layout::Schema;

pub const LAYOUTS: &[&Schema] = schemas! {
    CommandRegister, Eqe, MadModifier, MadReceiveInfo, MapRecord, MttEntry, MulticastEntry,
    MulticastMember, QueryAdapter, WriteMtt,
};

pub fn event(walk: &mut Walk<'_, '_>) -> Walked {
    let hidden = match walk.peek::<Eqe>()?.get(Eqe::TYPE) {
        EventType::COMMAND => names!(Eqe: PORT_CHANGE, QUEUE, PORT, CQ_SYNDROME),
        EventType::PORT_CHANGE => names!(Eqe: QUEUE, TOKEN, STATUS, CQ_SYNDROME, OUTPUT),
        EventType::CQ_ERROR => names!(Eqe: PORT_CHANGE, TOKEN, PORT, STATUS, OUTPUT),
        _ => names!(Eqe: PORT_CHANGE, TOKEN, PORT, STATUS, CQ_SYNDROME, OUTPUT),
    };
    walk.take_without::<Eqe>(hidden)
}
