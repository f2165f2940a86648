//! What only a real kernel can show. `cargo xtask rig` runs each of these in a process of its own,
//! as root, on the device that `OURS` names. Some change the machine, so they are for a guest only.
#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "memory outlives its regions throughout")]

mod access;
mod addresses;
mod checker;
mod events;
mod fork;
mod lifetime;
mod memory;
mod process;
mod xrc;

use std::env;
use std::ptr::NonNull;
use std::time::Duration;

use bareverbs::raw::{Cq, Mr, QueuePair, Request};
use bareverbs::{Access, Device, Error, Features, Pd, QpConfig, Result};

/// Long enough for an emulated CPU on a busy host.
const PATIENCE: Duration = Duration::from_secs(60);

fn name() -> String {
    env::var("OURS").expect("OURS names the device")
}

fn is_vfio() -> bool {
    name().starts_with("vfio:")
}

fn open() -> Device {
    active(bareverbs_linux::open(&name()).unwrap())
}

fn active(device: Device) -> Device {
    device.wait_until_active(1, PATIENCE).unwrap();
    device
}

#[test]
#[ignore = "needs a guest"]
fn the_traffic_of_the_boards_runs_here_unchanged() {
    let device = open();
    let outcome = bareverbs_traffic::between(&device, &device);
    if device.info().features.contains(Features::ATOMICS) {
        assert_eq!(outcome.map(|tally| tally.operations), Ok(60));
    } else {
        assert_eq!(outcome, Err(Error::Unsupported(Features::ATOMICS).into()));
    }
}

/// Two queue pairs of one card, connected to each other.
struct Loopback {
    ends: [QueuePair; 2],
    cq: Cq,
    /// A region of the card's own memory to copy through.
    scratch: Mr,
    pd: Pd,
}

impl Loopback {
    const SCRATCH: usize = 16 << 10;

    fn new(device: &Device) -> Result<Self> {
        let (pd, cq) = (device.create_pd()?, device.create_raw_cq(64)?);
        let end =
            || pd.create_qp(&cq, &cq, QpConfig::reliable().inline_bytes(16).low_latency(true));
        let ends = [end()?, end()?];
        ends[0].connect(&ends[1].endpoint()?)?;
        ends[1].connect(&ends[0].endpoint()?)?;
        Ok(Self { ends, cq, scratch: pd.allocate(Self::SCRATCH, Access::LOCAL_WRITE)?, pd })
    }

    fn register(&self, memory: NonNull<[u8]>) -> Result<Mr> {
        unsafe { self.pd.register(memory, Access::REMOTE_READ | Access::REMOTE_WRITE) }
    }

    fn run(&mut self, request: Request<'_>) {
        unsafe { self.ends[0].post_send(request.signaled(true)) }.unwrap();
        self.cq.wait(PATIENCE).unwrap().check().unwrap();
    }

    /// Checks that the card and the CPU see the same `len` bytes at `offset`, in both directions.
    #[track_caller]
    fn check(&mut self, region: &Mr, offset: usize, len: usize, seed: u64) {
        let (sge, at) = (self.scratch.sge(0, len).unwrap(), region.remote().offset(offset as u64));
        let (theirs, ours) =
            (part(region.memory(), offset, len), part(self.scratch.memory(), 0, len));
        let (written, read) = (payload(seed, len), payload(!seed, len));
        store(ours, &written);
        self.run(Request::write(sge, at));
        assert!(load(theirs) == written, "the card's write is not at offset {offset}");
        store(theirs, &read);
        self.run(Request::read(sge, at));
        assert!(load(ours) == read, "the card's read is not from offset {offset}");
    }
}

fn part(memory: NonNull<[u8]>, offset: usize, len: usize) -> NonNull<[u8]> {
    assert!(offset + len <= memory.len());
    NonNull::slice_from_raw_parts(unsafe { memory.cast().add(offset) }, len)
}

fn load(memory: NonNull<[u8]>) -> Vec<u8> {
    unsafe { memory.as_ref() }.to_vec()
}

fn store(mut memory: NonNull<[u8]>, bytes: &[u8]) {
    unsafe { memory.as_mut() }.copy_from_slice(bytes);
}

/// The payload that `verbs-check` gives that seed: the output of SplitMix64.
fn payload(mut state: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bytes.extend_from_slice(&(z ^ z >> 31).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}
