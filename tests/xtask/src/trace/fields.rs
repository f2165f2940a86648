//! Firmware commands, taken apart by the declared layouts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use bareverbs::decode::{Part, Value};
use bareverbs::layout::Layout;
use bareverbs::mlx4::layout::{
    CqContext, EqContext, InitHca, MapRecord, Mpt, MulticastEntry, MulticastMember, Opcode,
    QpContext, QpMailbox, SetPort, SrqContext, StaticConfig,
};

bareverbs::layouts! {
    /// The start of a management datagram.
    struct MadHeader[24, Big] {
        BASE_VERSION: u8 = byte(0);
        CLASS: u8 = byte(1);
        CLASS_VERSION: u8 = byte(2);
        METHOD: u8 = byte(3);
        ATTRIBUTE: u16 = half(16);
        ATTRIBUTE_MODIFIER: u32 = word(20);
    }
}

/// A command as the card saw it.
pub struct Sent<'a> {
    pub opcode: u16,
    pub variant: u8,
    pub modifier: u32,
    pub input: u64,
    pub inbox: &'a [u8],
}

/// Commands that are compared with each other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub name: &'static str,
    /// The operation modifier, and the transport or the kind of key.
    detail: String,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.detail)
    }
}

type Fields = BTreeMap<String, BTreeSet<String>>;

/// For each kind of command, every value that each field had.
#[derive(Default)]
pub struct Trace(pub BTreeMap<Kind, Fields>);

impl Trace {
    pub fn add(&mut self, sent: Sent<'_>) {
        let (opcode, inbox) = (Opcode(sent.opcode), sent.inbox);
        let name = opcode.name().unwrap_or("an unknown command");
        let mut found = Found(vec![("modifier".into(), format!("{:#x}", sent.modifier))]);
        let mut detail =
            if sent.variant == 0 { String::new() } else { format!("/{}", sent.variant) };
        match opcode {
            _ if inbox.is_empty() => found.0.push(("input".into(), format!("{:#x}", sent.input))),
            Opcode::MAP_FA | Opcode::MAP_ICM_AUX | Opcode::MAP_ICM => {
                inbox
                    .chunks(MapRecord::SIZE)
                    .for_each(|record| _ = found.read::<MapRecord>(record));
            }
            Opcode::MOD_STAT_CFG => _ = found.read::<StaticConfig>(inbox),
            Opcode::INIT_HCA => _ = found.read::<InitHca>(inbox),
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
                found
                    .read::<MulticastMember>(inbox.get(MulticastEntry::SIZE..).unwrap_or_default());
            }
            _ if name.ends_with("_QP") => {
                let mailbox = QpMailbox::read_padded(inbox);
                found.read::<bareverbs::mlx4::layout::OptionalMask>(inbox);
                let context: QpContext = found.read(&mailbox.get(QpMailbox::CONTEXT).0);
                detail += &format!(" on {:?}", context.get(QpContext::SERVICE));
            }
            _ => found.0.push(("mailbox".into(), hex::encode(inbox))),
        }
        let fields = self.0.entry(Kind { name, detail }).or_default();
        for (field, value) in found.0 {
            fields.entry(field).or_default().insert(value);
        }
    }
}

/// The fields of one command, and their values.
struct Found(Vec<(String, String)>);

impl Found {
    /// Notes each field, and each bit that is set but in no field.
    fn read<L: Layout>(&mut self, bytes: &[u8]) -> L {
        let value = L::read_padded(bytes);
        self.take_apart(L::NAME, Part::of(&value));
        for (offset, stray) in Part::of(&value).unknown_bits() {
            self.0.push((format!("{}.byte {offset:#x}", L::NAME), format!("{stray:#x}")));
        }
        value
    }

    fn take_apart(&mut self, prefix: &str, part: Part<'_>) {
        for field in part.fields() {
            match field.value() {
                Value::Layout(nested) => self.take_apart(field.name(), nested),
                value => self.0.push((format!("{prefix}.{}", field.name()), value.to_string())),
            }
        }
    }
}
