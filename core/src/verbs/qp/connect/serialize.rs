//! An endpoint's serde form, which every release can read.
//!
//! A text format has `roce` as a field that may be missing. A compact format such as postcard has
//! no names, so one more field would shift all that follows. There `roce` travels in the LID, which
//! Ethernet does not use.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Endpoint;
use crate::{Gid, Lid, Mtu, Psn, Qpn, RoceVersions};

/// The three LIDs after this stand for sets of RoCE versions. They are multicast LIDs, so no port has one.
const ROCE_LIDS: u16 = 0xfff0;

macro_rules! forms {
    ($($field:ident: $type:ty),*) => {
        #[derive(Serialize, Deserialize)]
        #[serde(rename = "Endpoint")]
        struct Compact {
            $($field: $type,)*
        }

        #[derive(Serialize, Deserialize)]
        #[serde(rename = "Endpoint")]
        struct Text {
            $($field: $type,)*
            #[serde(default)]
            roce: u8,
        }

        impl Serialize for Endpoint {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let Self { $($field,)* roce, .. } = *self;
                if serializer.is_human_readable() {
                    return Text { $($field,)* roce: roce.bits() }.serialize(serializer);
                }
                let mut form = Compact { $($field),* };
                if !roce.is_empty() {
                    form.lid = Lid(ROCE_LIDS | u16::from(roce.bits()));
                }
                form.serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for Endpoint {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let Text { $($field,)* roce } = if deserializer.is_human_readable() {
                    Text::deserialize(deserializer)?
                } else {
                    let mut form = Compact::deserialize(deserializer)?;
                    let roce = take_versions(&mut form.lid);
                    Text { $($field: form.$field,)* roce }
                };
                let roce = RoceVersions::from_bits_truncate(roce);
                Ok(Self { $($field,)* roce, is_guessed: false }.decoded())
            }
        }
    };
}
forms!(lid: Lid, gid: Gid, qpn: Qpn, psn: Psn, mtu: Mtu, reads: u8, mac: Option<[u8; 6]>);

/// The RoCE versions that a LID stands for. If there are any, the LID becomes zero.
fn take_versions(lid: &mut Lid) -> u8 {
    let Some(bits @ 1..=3) = lid.0.checked_sub(ROCE_LIDS) else { return 0 };
    *lid = Lid(0);
    bits as u8
}
