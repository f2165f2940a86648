//! The commands of mthca.

use anyhow::Result;
use bareverbs::layout::Layout;
use bareverbs::mthca::layout::*;

use super::fields::{Found, Kind, MadHeader, Sent};

/// `Srq` is the variant's context of a shared receive queue.
pub fn take_apart<Srq: Layout>(sent: &Sent<'_>) -> Result<(Kind, Found)> {
    let (opcode, inbox) = (Opcode(sent.opcode), sent.inbox);
    let name = opcode.name().unwrap_or("an unknown command");
    let mut found = Found(vec![("modifier".into(), format!("{:#x}", sent.modifier))]);
    let mut detail = sent.detail();
    match opcode {
        _ if inbox.is_empty() => found.0.push(("input".into(), format!("{:#x}", sent.input))),
        Opcode::MAP_FA | Opcode::MAP_ICM_AUX | Opcode::MAP_ICM => {
            inbox.chunks(MapRecord::SIZE).for_each(|record| _ = found.read::<MapRecord>(record));
        }
        Opcode::INIT_HCA => _ = found.read::<InitHca>(inbox),
        Opcode::INIT_PORT => _ = found.read::<InitPort>(inbox),
        Opcode::SET_PORT => _ = found.read::<SetPort>(inbox),
        Opcode::MAD_IFC => _ = found.read::<MadHeader>(inbox),
        Opcode::SW2HW_EQ => _ = found.read::<EqContext>(inbox),
        Opcode::SW2HW_CQ | Opcode::MODIFY_CQ => _ = found.read::<CqContext>(inbox),
        Opcode::SW2HW_SRQ => _ = found.read::<Srq>(inbox),
        Opcode::SW2HW_MPT => _ = found.read::<Mpt>(inbox),
        Opcode::WRITE_MCG => {
            found.read::<MulticastEntry>(inbox);
            found.read::<MulticastMember>(inbox.get(MulticastEntry::SIZE..).unwrap_or_default());
        }
        _ if name.ends_with("_QP") => {
            found.read::<OptionalMask>(inbox);
            let context = QpMailbox::read_padded(inbox).get(QpMailbox::CONTEXT);
            detail +=
                &format!(" on {:?}", found.read::<QpContext>(&context.0).get(QpContext::SERVICE));
        }
        _ => found.0.push(("mailbox".into(), hex::encode(inbox))),
    }
    Ok((Kind { name, detail }, found))
}
