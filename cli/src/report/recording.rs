//! A card's configuration space and its trace, without what would tell which card or network it is.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bareverbs::Family;
use bareverbs::hal::Platform;
use bareverbs::mlx4::layout::{CONFIG_GATEWAY, QueryPort};
use bareverbs::trace::{Channel, Event, Record, Space, Traced};
use serde_json::Value;

/// How many of the first records are kept, which hold the bring-up, and how many of the last.
const FIRST: usize = 20_000;
const LAST: usize = 5_000;

/// The commands whose bytes are kept. None has an address of the card or of its network, or a key.
const PLAIN: &[&str] = &[
    "QUERY_FW",
    "QUERY_DEV_CAP",
    "QUERY_DDR",
    "QUERY_PORT",
    "MOD_STAT_CFG",
    "MAP_FA",
    "MAP_ICM_AUX",
    "MAP_ICM",
    "INIT_HCA",
    "QUERY_HCA",
    "SW2HW_EQ",
    "SW2HW_CQ",
    "CONFIG_DEV",
    "ENABLE_HCA",
    "QUERY_ISSI",
    "SET_ISSI",
    "QUERY_PAGES",
    "QUERY_HCA_CAP",
    "SET_HCA_CAP",
    "CREATE_EQ",
    "CREATE_CQ",
    "VER_GET",
    "FUNC_CFG",
    "FUNC_BACKING_STORE_QCAPS",
    "FUNC_BACKING_STORE_CFG",
    "QUEUE_QPORTCFG",
    "PORT_PHY_QCFG",
    "PORT_PHY_CFG",
    "RING_ALLOC",
    "QUERY_FUNC",
    "INITIALIZE_FW",
];
/// Where the answer to `QUERY_PORT` has the MAC.
const PORT_MAC: Range<usize> = QueryPort::MAC.offset()..QueryPort::MAC.offset() + 6;

#[derive(Debug, Default)]
struct Kept {
    config: Option<Vec<u8>>,
    family: Option<Family>,
    first: Vec<String>,
    last: VecDeque<String>,
    left_out: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Recording(Arc<Mutex<Kept>>);

impl Recording {
    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the card's configuration space, and records all that is done to it from now on.
    pub fn watch<P: Platform>(&self, platform: P) -> impl Platform + use<P> {
        let read = |at| if CONFIG_GATEWAY.contains(&at) { 0 } else { platform.config().read32(at) };
        self.kept().config =
            Some((0..256).step_by(4).map(read).flat_map(u32::to_le_bytes).collect());
        let this = self.clone();
        Traced::new(platform, move |record| this.kept().add(record))
    }

    /// The configuration space, the records, and how many are missing from their middle.
    pub fn take(&self) -> (Option<Vec<u8>>, Vec<String>, u64) {
        let Kept { config, mut first, last, left_out, .. } = std::mem::take(&mut *self.kept());
        first.extend(last);
        (config, first, left_out)
    }
}

impl Kept {
    fn add(&mut self, record: &Record<'_>) {
        let line = match record.event {
            Event::Identity { family, .. } => (self.family = family, record.json().to_string()).1,
            // Whole requests go through BlueFlame's registers, and through a NetXtreme's window.
            Event::Doorbell { .. } => return,
            Event::Write { space: Space::Bar(_), .. } if self.family == Some(Family::BnxtRe) => {
                return;
            }
            Event::Command { channel, opcode, .. } | Event::Reply { channel, opcode, .. } => {
                censored(record, channel, channel.command_name(opcode).unwrap_or_default())
            }
            _ => record.json().to_string(),
        };
        if self.first.len() < FIRST {
            return self.first.push(line);
        }
        self.last.push_back(line);
        if self.last.len() > LAST {
            self.last.pop_front();
            self.left_out += 1;
        }
    }
}

fn censored(record: &Record<'_>, channel: Channel, name: &str) -> String {
    let mut line: Value = serde_json::from_str(&record.json().to_string()).unwrap_or_default();
    if !PLAIN.contains(&name) {
        line["mailbox"] = "".into();
        // The command register has only numbers and the host's own addresses.
        if channel != Channel::Register {
            line["message"] = "".into();
        }
    } else if let ("QUERY_PORT", Some(digits)) = (name, line["mailbox"].as_str()) {
        let keep = |(at, digit)| if PORT_MAC.contains(&(at / 2)) { '0' } else { digit };
        line["mailbox"] = digits.chars().enumerate().map(keep).collect::<String>().into();
    }
    line.to_string()
}
