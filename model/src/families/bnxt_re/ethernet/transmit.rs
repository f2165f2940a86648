//! Takes frames from the transmit rings to the switch.

use alloc::vec::Vec;

use crate::Rule;
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::ring::Ring;
use crate::families::bnxt_re::{Card, PORT, limits};
use crate::function::{Function, require, violation};
use crate::switch::Switch;
use crate::wire::ETHER_TYPE_VLAN;
use crate::wire::offload::{ETHER_TYPE_SERVICE_VLAN, Offloads, Outgoing};

/// The most frames that a ring takes or sends in one step.
const BURST: usize = 16;
/// What a count of zero stands for.
const MAX_ENTRIES: u64 = 32;
/// The longest IP packet, with its Ethernet header and tags.
const MAX_UNSEGMENTED: usize = (1 << 16) + (limits::MAX_FRAME - limits::MAX_MTU) as usize;

fn offloads(options: TransmitOptions) -> Offloads {
    use TransmitOptions as O;
    let sizes =
        (2 * usize::from(options.get(O::HEADER_HALVES)), options.get(O::SEGMENT_SIZE).into());
    let protocol =
        if options.get(O::VLAN_PROTOCOL) == 0 { ETHER_TYPE_SERVICE_VLAN } else { ETHER_TYPE_VLAN };
    Offloads {
        ip_checksum: options.get(O::IP_CHECKSUM),
        transport_checksum: options.get(O::TRANSPORT_CHECKSUM),
        segmentation: options.get(O::SEGMENT).then_some(sizes),
        tag: options.get(O::INSERT_VLAN).then(|| [protocol, options.get(O::VLAN_TAG)]),
    }
}

pub(super) struct Transmitter {
    pub(super) ring: Ring,
    pub(super) completions: u32,
    pub(super) statistics: u32,
    /// A frame that has been read, and has not yet left whole.
    outgoing: Option<Outgoing>,
}

impl Transmitter {
    pub(super) fn new(ring: Ring, completions: u32, statistics: u32) -> Self {
        Self { ring, completions, statistics, outgoing: None }
    }

    pub(super) fn has_frames(&self) -> bool {
        self.outgoing.is_some() || self.ring.waiting() > 0
    }

    /// Reads the buffers of the frame that starts with `first`.
    fn gather(
        &mut self,
        function: &mut Function,
        first: BufferDescriptor,
    ) -> Result<Outgoing, Rule> {
        use BufferDescriptor as B;
        let (kind, waiting) = (first.get(B::KIND), self.ring.waiting() + 1);
        let entries = Some(first.get(B::ENTRIES).into()).filter(|&n| n != 0).unwrap_or(MAX_ENTRIES);
        let (start, is_long) = (self.ring.consumed, kind == BufferKind::TRANSMIT_LONG);
        self.ring.consumed += entries.min(waiting) - 1;
        require!(
            function,
            (kind == BufferKind::TRANSMIT || is_long && entries > 1) && entries <= waiting,
            MalformedWqe,
            "a frame starts with {kind:?} and takes {entries} entries, of {waiting} rung"
        );
        let options =
            if is_long { self.ring.load(function, start)? } else { TransmitOptions::ZERO };
        let (mut frame, mut buffer) = (Vec::new(), first);
        for next in start + u64::from(is_long)..=self.ring.consumed {
            let (filled, is_last) = (frame.len(), next == self.ring.consumed);
            let length = filled + usize::from(buffer.get(B::LENGTH));
            let sound = length <= MAX_UNSEGMENTED && buffer.get(B::FRAME_END) == is_last;
            require!(
                function,
                sound,
                MalformedWqe,
                "a frame of {length} bytes does not end in place"
            );
            frame.resize(length, 0);
            function.read(buffer.get(B::ADDRESS), &mut frame[filled..])?;
            if !is_last {
                buffer = self.ring.load(function, next)?;
            }
        }
        Outgoing::new(frame, offloads(options), limits::MAX_FRAME.into())
            .map_err(|why| violation!(function, MalformedWqe, "a frame {why}"))
    }

    /// Reads the next frame, and returns its completion if it needs one.
    fn take(&mut self, function: &mut Function) -> Option<TransmitCompletion> {
        let first: BufferDescriptor = self.ring.pop(function).ok()?;
        self.outgoing = self.gather(function, first).ok();
        let failed = self.outgoing.is_none();
        (failed || !first.get(BufferDescriptor::NO_COMPLETION)).then(|| {
            TransmitCompletion::ZERO
                .with(TransmitCompletion::KIND, EntryKind::TRANSMITTED)
                .with(TransmitCompletion::FAILED, failed)
                .with(TransmitCompletion::OPAQUE, first.get(BufferDescriptor::OPAQUE))
        })
    }
}

impl Card {
    /// Gives each transmit ring a turn, and tells whether any had frames.
    pub(in crate::families::bnxt_re) fn transmit(&mut self, switch: &mut Switch) -> bool {
        if !self.chip.state.ethernet.has_frames() {
            return false;
        }
        let (jack, mut done) = (self.only_port().jack(), Vec::new());
        let (function, state) = (&mut self.chip.function, &mut self.chip.state);
        for (_, ring) in state.ethernet.transmitters.iter_mut() {
            for _ in 0..BURST {
                if !ring.has_frames() || switch.credit(jack) == 0 {
                    break;
                }
                if ring.outgoing.is_none() {
                    done.extend(ring.take(function).map(|entry| (ring.completions, entry)));
                }
                if let Some(frame) = ring.outgoing.as_mut().map(Outgoing::next_frame) {
                    self.engine.send_ethernet(switch, PORT, &frame);
                    state
                        .statistics
                        .get(ring.statistics)
                        .into_iter()
                        .for_each(|it| it.count(&frame, true));
                }
                ring.outgoing.take_if(|outgoing| outgoing.is_finished());
            }
        }
        for (ring, entry) in done {
            let _ = self.chip.complete_frames(ring, &mut [entry.0]);
        }
        true
    }
}
