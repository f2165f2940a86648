//! The commands of mlx5.

use anyhow::Result;
use bareverbs::Family;
use bareverbs::decode::Decoder;
use bareverbs::layout::Layout;
use bareverbs::mlx5::layout::{
    CommandHead, CreateKey, KeyContext, MadCommand, Opcode, QpCommand, QpContext,
};

use super::fields::{Found, Kind, MadHeader, Sent};

pub fn take_apart(sent: &Sent<'_>) -> Result<(Kind, Found)> {
    let (opcode, inbox, mut found) = (Opcode(sent.opcode), sent.inbox, Found::default());
    let name = opcode.name().unwrap_or("an unknown command");
    let mut detail = sent.detail();
    let command = Decoder::new(Family::Mlx5, "command")?.decode(inbox)?;
    for part in command.parts() {
        match part.fields().next() {
            // What follows a context is the list of its pages, or a packet.
            None => {
                found.0.push(("rest".into(), part.bytes().iter().any(|&it| it != 0).to_string()))
            }
            _ if opcode == Opcode::MAD_IFC => {
                _ = found.read::<MadHeader>(&inbox[MadCommand::SIZE - 256..])
            }
            _ => found.note(part),
        }
        if part.name() == QpCommand::NAME {
            let context = QpCommand::read_padded(inbox).get(QpCommand::CONTEXT);
            detail += &format!(" on {:?}", context.get(QpContext::SERVICE));
        }
    }
    match opcode {
        Opcode::ACCESS_REG => {
            detail +=
                &format!(" of {:#x}", CommandHead::read_padded(inbox).get(CommandHead::NUMBER));
        }
        Opcode::CREATE_MKEY => {
            let key = CreateKey::read_padded(inbox).get(CreateKey::CONTEXT);
            detail += &format!(" of {:?}", key.get(KeyContext::MODE));
        }
        _ => {}
    }
    Ok((Kind { name, detail }, found))
}
