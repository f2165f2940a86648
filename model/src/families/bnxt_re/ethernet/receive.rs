//! Puts received frames into the driver's buffers.

use bareverbs::layout::Layout;

use alloc::vec;
use alloc::vec::Vec;

use super::vnic::Target;
use crate::Rule;
use crate::families::bnxt_re::Chip;
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::notifications::Entry;
use crate::families::bnxt_re::ring::Ring;
use crate::function::{Function, require};
use crate::wire::Ethernet;
use crate::wire::offload::strip_tag;

/// What a ring may ask for in front of each frame.
const PAD: usize = 2;
/// The most further buffers that a completion can count.
const MAX_AGGREGATIONS: usize = 31;

/// A receive ring, or an aggregation ring that serves one.
pub(super) struct Buffers {
    pub(super) ring: Ring,
    pub(super) statistics: u32,
    pub(super) serves: Option<u32>,
    pub(super) padded: bool,
}

impl Buffers {
    /// Looks at the buffer that has `ahead` others in front of it.
    fn peek(
        &mut self,
        function: &mut Function,
        ahead: usize,
    ) -> Result<Option<BufferDescriptor>, Rule> {
        if self.ring.waiting() <= ahead as u64 {
            return Ok(None);
        }
        let buffer: BufferDescriptor =
            self.ring.load(function, self.ring.consumed + ahead as u64)?;
        let (kind, length) = (buffer.get(BufferDescriptor::KIND), length_of(&buffer));
        let wanted = self.serves.map_or(BufferKind::RECEIVE, |_| BufferKind::AGGREGATION);
        let sound = kind == wanted && length > PAD;
        require!(function, sound, MalformedWqe, "a {kind:?} of {length} bytes is no {wanted:?}");
        Ok(Some(buffer))
    }
}

fn length_of(buffer: &BufferDescriptor) -> usize {
    buffer.get(BufferDescriptor::LENGTH).into()
}

impl Chip {
    /// Takes a frame that is not RoCE. It leaves checksums to the driver.
    pub(in crate::families::bnxt_re) fn receive_frame(&mut self, frame: &[u8]) {
        let destination = Ethernet::read_padded(frame).get(Ethernet::DESTINATION);
        let Some(target) = self.state.ethernet.target(destination) else { return };
        let Some(ring) = self.state.ethernet.buffers.get(target.buffers) else { return };
        let statistics = ring.statistics;
        let placed = frame.len() <= target.max_frame && self.place(frame, target) == Ok(true);
        match self.state.statistics.get(statistics) {
            Some(context) if placed => context.count(frame, false),
            Some(context) => context.count_discard(),
            None => {}
        }
    }

    /// Takes buffers for `length` bytes, if there are enough and room to report them.
    fn take_buffers(
        &mut self,
        target: Target,
        length: usize,
    ) -> Result<Vec<BufferDescriptor>, Rule> {
        let (function, ethernet) = (&mut self.function, &mut self.state.ethernet);
        let first = ethernet.buffers.named(function, target.buffers)?.peek(function, 0)?;
        let mut buffers = Vec::from_iter(first);
        let mut rings = ethernet.buffers.iter_mut().map(|(_, ring)| ring);
        let mut further = rings.find(|ring| ring.serves == Some(target.buffers));
        while buffers.iter().map(length_of).sum::<usize>() < length {
            let next = match &mut further {
                Some(ring) if (1..=MAX_AGGREGATIONS).contains(&buffers.len()) => {
                    ring.peek(function, buffers.len() - 1)?
                }
                _ => None,
            };
            let Some(next) = next else { return Ok(Vec::new()) };
            buffers.push(next);
        }
        let room = ethernet.completions.get(target.completions).map_or(0, |it| it.ring.room());
        if buffers.is_empty() || room <= buffers.len() as u64 {
            return Ok(Vec::new());
        }
        further.into_iter().for_each(|ring| ring.ring.consumed += buffers.len() as u64 - 1);
        drop(rings);
        ethernet.buffers.named(function, target.buffers)?.ring.consumed += 1;
        Ok(buffers)
    }

    /// Tells whether there was room for the frame.
    fn place(&mut self, frame: &[u8], target: Target) -> Result<bool, Rule> {
        let stripped = target.strips_vlan.then(|| strip_tag(frame)).flatten();
        let (mut rest, details) = match &stripped {
            None => (frame, FrameDetails::ZERO),
            Some((untagged, protocol, tag)) => {
                let details = FrameDetails::ZERO
                    .with(FrameDetails::HAS_VLAN, true)
                    .with(FrameDetails::VLAN_PROTOCOL, *protocol)
                    .with(FrameDetails::VLAN_TAG, *tag);
                (&untagged[..], details)
            }
        };
        let padded = self.state.ethernet.buffers.get(target.buffers).is_some_and(|it| it.padded);
        let mut pad = if padded { PAD } else { 0 };
        let buffers = self.take_buffers(target, pad + rest.len())?;
        let mut entries: Vec<Entry> = vec![];
        for buffer in &buffers {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(length_of(buffer) - pad));
            let address = buffer.get(BufferDescriptor::ADDRESS);
            self.function.write(address.wrapping_add(core::mem::take(&mut pad) as u64), piece)?;
            let (length, opaque) = (piece.len() as u16, buffer.get(BufferDescriptor::OPAQUE));
            if entries.is_empty() {
                let first = FrameCompletion::ZERO
                    .with(FrameCompletion::KIND, EntryKind::RECEIVED)
                    .with(FrameCompletion::LENGTH, length)
                    .with(FrameCompletion::OPAQUE, opaque)
                    .with(FrameCompletion::AGGREGATIONS, buffers.len() as u8 - 1);
                entries.extend([first.0, details.0]);
            } else {
                let further = AggregationCompletion::ZERO
                    .with(AggregationCompletion::KIND, EntryKind::AGGREGATED)
                    .with(AggregationCompletion::LENGTH, length)
                    .with(AggregationCompletion::OPAQUE, opaque);
                entries.push(further.0);
            }
        }
        Ok(!entries.is_empty() && self.complete_frames(target.completions, &mut entries).is_ok())
    }
}
