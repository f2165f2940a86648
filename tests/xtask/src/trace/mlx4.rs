//! The commands of mlx4.

use bareverbs::layout::Layout;
use bareverbs::mlx4::layout::*;

use super::fields::{Found, Kind, MadHeader, Sent};

pub fn take_apart(sent: &Sent<'_>) -> anyhow::Result<(Kind, Found)> {
    let (opcode, inbox) = (Opcode(sent.opcode), sent.inbox);
    let name = opcode.name().unwrap_or("an unknown command");
    let mut found = Found(vec![("modifier".into(), format!("{:#x}", sent.modifier))]);
    let mut detail = sent.detail();
    match opcode {
        _ if inbox.is_empty() => found.0.push(("input".into(), format!("{:#x}", sent.input))),
        Opcode::MAP_FA | Opcode::MAP_ICM_AUX | Opcode::MAP_ICM => {
            inbox.chunks(MapRecord::SIZE).for_each(|record| _ = found.read::<MapRecord>(record));
        }
        Opcode::MOD_STAT_CFG => _ = found.read::<StaticConfig>(inbox),
        Opcode::INIT_HCA => _ = found.read::<InitHca>(inbox),
        Opcode::SET_PORT if sent.variant == SET_ETHERNET_PORT => {
            let setting = PortSetting((sent.modifier >> 8) as u8);
            detail += &format!(" of {setting:?}");
            match setting {
                PortSetting::GENERAL => _ = found.read::<PortGeneral>(inbox),
                PortSetting::RECEIVER => _ = found.read::<PortReceiver>(inbox),
                PortSetting::MAC_TABLE => _ = found.read::<MacEntry>(inbox),
                PortSetting::ROCE_ADDRESSES => {
                    inbox
                        .chunks(RoceAddress::SIZE)
                        .for_each(|it| _ = found.read::<RoceAddress>(it));
                }
                _ => found.0.push(("mailbox".into(), hex::encode(inbox))),
            }
        }
        Opcode::CONFIG_DEV => _ = found.read::<ConfigureDevice>(inbox),
        Opcode::SET_PORT => _ = found.read::<SetPort>(inbox),
        Opcode::MAD_IFC => _ = found.read::<MadHeader>(inbox),
        Opcode::SW2HW_EQ => _ = found.read::<EqContext>(inbox),
        Opcode::SW2HW_CQ | Opcode::MODIFY_CQ => _ = found.read::<CqContext>(inbox),
        Opcode::SW2HW_SRQ => _ = found.read::<SrqContext>(inbox),
        Opcode::SW2HW_MPT => {
            let region = found.read::<Mpt>(inbox).get(Mpt::REGION);
            detail += if region { " of a region" } else { " of a window" };
        }
        Opcode::WRITE_MCG => {
            found.read::<MulticastEntry>(inbox);
            found.read::<MulticastMember>(inbox.get(MulticastEntry::SIZE..).unwrap_or_default());
        }
        _ if name.ends_with("_QP") => {
            let mailbox = QpMailbox::read_padded(inbox);
            found.read::<OptionalMask>(inbox);
            let context: QpContext = found.read(&mailbox.get(QpMailbox::CONTEXT).0);
            detail += &format!(" on {:?}", context.get(QpContext::SERVICE));
        }
        _ => found.0.push(("mailbox".into(), hex::encode(inbox))),
    }
    Ok((Kind { name, detail }, found))
}
