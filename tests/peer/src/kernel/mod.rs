//! A stand-in for the kernel's uverbs, which both stacks open.
//!
//! The node is `/dev/zero`. It has no ioctl for commands, so both fall back on `write`, which `hooks` catches.

mod commands;
mod hooks;

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::{env, fs};

use anyhow::{Context as _, Result};
use bareverbs::Device;
pub use commands::{Command, MOST, qp_type};
use tempfile::TempDir;

use crate::cards::{Card, Row};

/// The device's name.
pub const DEVICE: &str = "peer0";

/// One stack's opening of the device.
pub struct Context {
    pub card: Box<dyn Card>,
    row: &'static Row,
    /// The queue pairs and shared queues created so far.
    qps: u32,
    srqs: u32,
    addresses: u32,
    windows: u32,
    /// What the stack named its completion queue, and where events for it go.
    cq_token: u64,
    channel: Option<PipeWriter>,
    /// What it named each queue pair that has a shared queue, and where asynchronous events go.
    sharers: BTreeMap<u32, u64>,
    events: Option<PipeWriter>,
}

struct State {
    row: Option<&'static Row>,
    /// By the descriptor of the node.
    contexts: BTreeMap<i32, Context>,
    latest: i32,
}

// SAFETY: the program has one thread. The cards' pointers are to the stacks' rings.
unsafe impl Send for State {}

static STATE: Mutex<State> = Mutex::new(State { row: None, contexts: BTreeMap::new(), latest: -1 });

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The files through which the stacks find the device.
pub struct Kernel {
    root: TempDir,
    pub row: &'static Row,
}

impl Kernel {
    pub fn start(row: &'static Row) -> Result<Self> {
        let root = tempfile::tempdir()?;
        describe(root.path(), row)?;
        // SAFETY: the program has one thread.
        unsafe { env::set_var("SYSFS_PATH", root.path().join("sys")) };
        state().row = Some(row);
        Ok(Self { root, row })
    }

    /// Opens the device with bareverbs.
    pub fn open(&self) -> Result<(Device, Opening)> {
        let device = bareverbs_linux::Options::new().root(self.root.path()).open(DEVICE)?;
        Ok((device, self.latest()))
    }

    /// The opening that was made last.
    pub fn latest(&self) -> Opening {
        Opening(state().latest)
    }
}

/// Names one opening of the device.
#[derive(Clone, Copy)]
pub struct Opening(i32);

impl Opening {
    /// Acts as this opening's card.
    pub fn card<R>(self, act: impl FnOnce(&mut dyn Card) -> R) -> R {
        act(&mut *state().contexts.get_mut(&self.0).expect("an opening has a context").card)
    }

    /// Raises a completion event.
    pub fn notify(self) -> Result<()> {
        let mut state = state();
        let context = state.contexts.get_mut(&self.0).context("the context has gone")?;
        let token = context.cq_token.to_ne_bytes();
        Ok(context.channel.as_mut().context("there is no channel")?.write_all(&token)?)
    }
}

/// Writes the part of sysfs that the stacks read.
fn describe(root: &Path, row: &Row) -> Result<()> {
    let file = |path: &str, text: &str| -> Result<()> {
        let path = root.join(path);
        fs::create_dir_all(path.parent().context("a file has a folder")?)?;
        Ok(fs::write(path, format!("{text}\n"))?)
    };
    let (function, node) =
        ("sys/bus/pci/devices/0000:00:03.0", "sys/class/infiniband_verbs/uverbs0");
    let device = format!("sys/class/infiniband/{DEVICE}");
    let (vendor, part) = row.pci_id;
    file(&format!("{function}/vendor"), &format!("{vendor:#06x}"))?;
    file(&format!("{function}/device"), &format!("{part:#06x}"))?;
    file(
        &format!("{function}/modalias"),
        &format!("pci:v{vendor:08X}d{part:08X}sv00000000sd00000000bc02sc80i00"),
    )?;
    file("sys/class/infiniband_verbs/abi_version", "6")?;
    file(&format!("{node}/ibdev"), DEVICE)?;
    file(&format!("{node}/abi_version"), &row.abi.to_string())?;
    file(&format!("{node}/dev"), "1:5")?;
    file(&format!("{device}/node_type"), "1: CA")?;
    file(&format!("{device}/node_guid"), "0002:c903:0000:0001")?;
    for port in [1, 2] {
        let (folder, ethernet) = (format!("{device}/ports/{port}"), row.is_ethernet(port));
        file(&format!("{folder}/link_layer"), if ethernet { "Ethernet" } else { "InfiniBand" })?;
        for index in 0..commands::GIDS {
            file(
                &format!("{folder}/gids/{index}"),
                &format!("fe80:0000:0000:0000:0202:c9ff:fe00:{port:02x}{index:02x}"),
            )?;
            let is_v2 = ethernet && row.habits.has_roce_v2 && index % 2 == 1;
            let kind = if is_v2 { "RoCE v2" } else { "IB/RoCE v1" };
            file(&format!("{folder}/gid_attrs/types/{index}"), kind)?;
            file(&format!("{folder}/gid_attrs/ndevs/{index}"), "eth0")?;
        }
    }
    symlink(root.join(function), root.join(&device).join("device"))?;
    symlink(root.join(function), root.join(node).join("device"))?;
    fs::create_dir_all(root.join("dev/infiniband"))?;
    Ok(symlink("/dev/zero", root.join("dev/infiniband/uverbs0"))?)
}
