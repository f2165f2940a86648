//! The devices that a test runs on, and waiting for them.

use std::cell::RefCell;
use std::time::Duration;

use assert_matches::assert_matches;
use bareverbs::{Attribute, Device, Error, Event, Exposed, QpAttributes, Quantity, Result};

/// How long a test waits for what must happen. It allows for an emulated CPU on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long a test waits for what must not.
pub const MOMENT: Duration = Duration::from_millis(20);

/// Two open devices on one network. They may be the same.
#[derive(Debug)]
pub struct Bed {
    pub a: Device,
    pub b: Device,
    pub port: u8,
    /// How long it and its ends wait for what must happen.
    pub patience: Duration,
    /// Events that have been taken from a device, and that no test has asked for yet.
    events: RefCell<Vec<(Device, Event)>>,
}

impl Bed {
    /// Waits for both ports, and forgets the events of earlier tests.
    pub fn new([a, b]: [Device; 2], port: u8) -> Result<Self> {
        for device in [&a, &b] {
            device.wait_until_active(port, PATIENCE)?;
            while device.next_event()?.is_some() {}
        }
        Ok(Self { a, b, port, patience: PATIENCE, events: RefCell::default() })
    }

    /// Sleeps until `device` raises `event`. Other events are kept for later.
    pub fn event(&self, device: &Device, event: Event) -> Result<()> {
        let mut events = self.events.borrow_mut();
        loop {
            if let Some(index) = events.iter().position(|(by, it)| (by, it) == (device, &event)) {
                events.remove(index);
                return Ok(());
            }
            events.push((device.clone(), device.wait_for_event(self.patience)?));
        }
    }

    /// Polls for a moment, and counts how often `device` has raised `event`.
    pub fn count(&self, device: &Device, event: Event) -> Result<usize> {
        let mut events = self.events.borrow_mut();
        poll_for(device, MOMENT, || {
            while let Some(event) = device.next_event()? {
                events.push((device.clone(), event));
            }
            Ok(None::<()>)
        })?;
        Ok(events.extract_if(.., |(by, it)| (&*by, *it) == (device, event)).count())
    }
}

/// Tries `ready`, less and less often, until it gives a value or `limit` has passed.
pub fn poll_for<T>(
    device: &Device,
    limit: Duration,
    mut ready: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    if let Some(value) = ready()? {
        return Ok(Some(value));
    }
    let start = device.clock().now();
    loop {
        let waited = device.clock().now() - start;
        device.clock().pause((waited / 4).clamp(Duration::from_micros(20), MOMENT));
        let value = ready()?;
        if value.is_some() || waited >= limit {
            return Ok(value);
        }
    }
}

/// Waits until `condition` holds.
pub fn until(device: &Device, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let held = poll_for(device, PATIENCE, || Ok(condition()?.then_some(())))?;
    held.ok_or(Error::timeout("a condition", PATIENCE))
}

/// Bytes that differ from seed to seed, and that show a shift by a page or a packet.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let start = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..len).map(|index| ((start >> (index % 8 * 8)) as usize % 256 + index % 251) as u8).collect()
}

pub fn contents(memory: &Exposed) -> Vec<u8> {
    let mut bytes = vec![0; memory.size()];
    memory.read(0, &mut bytes).expect("the range is the whole");
    bytes
}

pub fn none() -> QpAttributes {
    QpAttributes::new()
}

/// The error for a value that is one past its limit.
pub fn too_large(what: Quantity, limit: impl Into<u64>) -> Error {
    let limit = limit.into();
    let error = what.at_most(limit + 1, limit).unwrap_err();
    assert_matches!(error, Error::TooLarge { what: named, asked, limit: most, .. }
        if (named, asked, most) == (what, limit + 1, limit));
    error
}

/// Checks that `attribute` was refused for being one past `limit`.
#[track_caller]
pub fn assert_past(outcome: Result<()>, attribute: Attribute, limit: u32) {
    assert_matches!(outcome, Err(Error::AttributeTooLarge { attribute: named, asked, limit: most, .. })
        if (named, asked, most) == (attribute, limit + 1, limit));
}
