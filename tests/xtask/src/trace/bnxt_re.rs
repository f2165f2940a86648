//! The requests and commands of bnxt_re.

use anyhow::Result;
use bareverbs::Family;
use bareverbs::bnxt_re::layout::*;
use bareverbs::decode::Decoder;
use bareverbs::layout::Layout;

use super::fields::{Found, Kind, Sent};

/// In the model's log, this bit tells a RoCE command from a firmware request.
const COMMAND_BIT: u16 = 0x8000;

pub fn take_apart(sent: &Sent<'_>) -> Result<(Kind, Found)> {
    let (opcode, kind, inbox) = (Opcode(sent.opcode as u8), RequestKind(sent.opcode), sent.inbox);
    let is_command = sent.opcode & COMMAND_BIT != 0;
    let (name, recipe) =
        if is_command { (opcode.name(), "command") } else { (kind.name(), "request") };
    // Older drivers end a message before its newer fields.
    let (mut padded, mut found) = (inbox.to_vec(), Found::default());
    padded.resize(512, 0);
    if !is_command && kind == RequestKind::FUNC_BACKING_STORE_CFG {
        let rest = take_tables(Layout::read_padded(&padded), &mut found);
        padded[..rest.0.len()].copy_from_slice(&rest.0);
    }
    let message = Decoder::new(Family::BnxtRe, recipe)?.decode(&padded)?;
    for part in message.parts() {
        match part.fields().next() {
            Some(_) => found.note(part),
            None => {
                found.0.push(("rest".into(), part.bytes().iter().any(|&it| it != 0).to_string()))
            }
        }
    }
    let detail = match (is_command, opcode, kind) {
        (true, Opcode::CREATE_QP, _) => {
            format!(" of {:?}", CreateQp::read_padded(inbox).get(CreateQp::KIND))
        }
        (true, Opcode::MODIFY_QP, _) => {
            format!(" to {:?}", ModifyQp::read_padded(inbox).get(ModifyQp::STATE))
        }
        (true, Opcode::ALLOCATE_MRW, _) => {
            format!(" of {:?}", AllocateKey::read_padded(inbox).get(AllocateKey::KIND))
        }
        (false, _, RequestKind::RING_ALLOC) => {
            format!(" of {:?}", AllocateRing::read_padded(inbox).get(AllocateRing::KIND))
        }
        _ => String::new(),
    };
    let unknown = || &*format!("{:#x}", sent.opcode).leak();
    Ok((Kind { name: name.unwrap_or_else(unknown), detail }, found))
}

/// Notes the fields of each table, which the layout does not list, and returns the request without them.
fn take_tables(mut request: ConfigureBackingStore, found: &mut Found) -> ConfigureBackingStore {
    use BackingTable as T;
    let tables = [T::QP, T::SRQ, T::CQ, T::VNIC, T::STATISTICS, T::REGION, T::TIMER, T::SLOW_RING];
    for (index, table) in tables.into_iter().chain(T::FAST_RINGS).enumerate() {
        let fields = [
            ("PRESENT", request.get(table.present).into()),
            ("LEVELS", request.get(table.paging).get(Paging::LEVELS).into()),
            ("PAGE_SIZE", request.get(table.paging).get(Paging::PAGE_SIZE).0.into()),
            ("ENTRY_SIZE", request.get(table.entry_size).into()),
            ("ENTRIES", table.entries.map_or(0, |it| request.get(it).into())),
            ("ADDRESS", request.get(table.address)),
        ];
        found
            .0
            .extend(fields.map(|(name, it)| (format!("table {index}.{name}"), format!("{it:#x}"))));
        request = request.with(table.present, false).with(table.paging, Paging::ZERO);
        request = request.with(table.entry_size, 0).with(table.address, 0);
        table.entries.into_iter().for_each(|field| request.set(field, 0));
    }
    request
}
