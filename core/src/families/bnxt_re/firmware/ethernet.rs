//! The least Ethernet side that lets RoCE frames in, and those of `neighbours` in and out.

use super::function::Function;
use super::interrupt::SoftInterrupt;
use super::requests::Requests;
use super::ring::Ring;
use super::survey::Survey;
use crate::Result;
use crate::backend::{Dma, DmaBuffer};
use crate::families::bnxt_re::layout::{
    AllocateFilter, AllocateRing, AllocateVnic, BufferDescriptor, BufferKind, ConfigureVnic,
    DoorbellKind, DoorbellPath, EntryKind, FilterReply, FrameCompletion, FrameDetails, FreeFilter,
    IdReply, IdRequest, RequestKind, RingEntry, RingKind, SetReceiveMask, TransmitCompletion,
};
use crate::hal::barrier;
use crate::layout::Layout;
use crate::memory::copy_out;

/// Each ring is one page.
const ENTRIES: u32 = 256;
/// How many frames may wait, in each direction.
const RECEIVE_BUFFERS: u32 = 16;
const TRANSMIT_BUFFERS: u32 = 8;
/// The room for a frame that is sent.
const SHORT_FRAME: usize = 128;
const TRANSMIT_BYTES: usize = TRANSMIT_BUFFERS as usize * SHORT_FRAME;
/// What a frame has beyond the MTU: its header, and a VLAN tag.
const FRAME_OVERHEAD: u16 = 18;

pub struct Ethernet {
    completions: Ring,
    /// The completion ring of the [`SoftInterrupt`].
    interrupts: Ring,
    transmit: Ring,
    receive: Ring,
    vnic: u32,
    filter: u64,
    /// How many frames the card has finished sending.
    sent: u32,
    longest: u16,
    /// The buffers to send from, and then those to receive into.
    frames: DmaBuffer,
}

impl Ethernet {
    fn stride(mtu: u16) -> usize {
        usize::from(mtu + FRAME_OVERHEAD).next_multiple_of(SHORT_FRAME)
    }

    /// The size of each block of DMA memory that one takes.
    pub fn blocks(mtu: u16) -> [usize; 5] {
        let ([ring, _], received) = (Ring::blocks(ENTRIES), RECEIVE_BUFFERS as usize);
        [TRANSMIT_BYTES + received * Self::stride(mtu), ring, ring, ring, ring]
    }

    pub fn new(dma: Dma, mtu: u16) -> Result<Self> {
        let ring = || Ring::new(dma, ENTRIES, DoorbellPath::ETHERNET);
        let (frames, longest) = (dma.pages(Self::blocks(mtu)[0])?, mtu + FRAME_OVERHEAD);
        Ok(Self {
            completions: ring()?,
            interrupts: ring()?,
            transmit: ring()?,
            receive: ring()?,
            vnic: 0,
            filter: 0,
            sent: 0,
            longest,
            frames,
        })
    }

    /// Makes the rings, and the VNIC that takes the frames for our address and for groups.
    pub fn start(
        &mut self,
        requests: &mut Requests,
        survey: &Survey,
        notifications: u16,
        statistics: u32,
    ) -> Result<()> {
        let ring = |kind| AllocateRing::ZERO.with(AllocateRing::KIND, kind);
        let counted = |kind| ring(kind).with(AllocateRing::STATISTICS, statistics);
        let completions = ring(RingKind::COMPLETION)
            .with(AllocateRing::HAS_NOTIFICATION_RING, true)
            .with(AllocateRing::NOTIFICATION_RING, notifications);
        self.completions.start(requests, completions)?;
        let interrupts = completions.with(AllocateRing::HANDLE, SoftInterrupt::HANDLE.into());
        self.interrupts.start(requests, interrupts)?;
        requests.function.soft_interrupt.use_ring(self.interrupts.id);
        let transmit = counted(RingKind::TRANSMIT)
            .with(AllocateRing::COMPLETION_RING, self.completions.id)
            .with(AllocateRing::QUEUE, survey.port_queue.into());
        self.transmit.start(requests, transmit)?;
        let receive = counted(RingKind::RECEIVE)
            .with(AllocateRing::HAS_BUFFER_SIZE, true)
            .with(AllocateRing::BUFFER_SIZE, self.longest);
        self.receive.start(requests, receive)?;
        (0..RECEIVE_BUFFERS).for_each(|buffer| self.offer(buffer));
        self.receive.publish(requests.function, DoorbellKind::SRQ);

        let default = AllocateVnic::ZERO.with(AllocateVnic::DEFAULT, true);
        let vnic = requests.ask::<IdReply>(RequestKind::VNIC_ALLOC, default)?.get(IdReply::ID);
        let settings = ConfigureVnic::ZERO
            .with(ConfigureVnic::VNIC, vnic as u16)
            .with(ConfigureVnic::ROCE_DUAL, true)
            .with(ConfigureVnic::HAS_MAX_FRAME, true)
            .with(ConfigureVnic::MAX_FRAME, self.longest)
            .with(ConfigureVnic::HAS_RECEIVE_RING, true)
            .with(ConfigureVnic::RECEIVE_RING, self.receive.id)
            .with(ConfigureVnic::HAS_COMPLETION_RING, true)
            .with(ConfigureVnic::COMPLETION_RING, self.completions.id);
        requests.order(RequestKind::VNIC_CFG, settings)?;
        let filter = AllocateFilter::ZERO
            .with(AllocateFilter::RECEIVE, true)
            .with(AllocateFilter::OUTERMOST, true)
            .with(AllocateFilter::HAS_MAC, true)
            .with(AllocateFilter::MAC, survey.roce.mac)
            .with(AllocateFilter::HAS_MASK, true)
            .with(AllocateFilter::MASK, [0xff; _])
            .with(AllocateFilter::HAS_VNIC, true)
            .with(AllocateFilter::VNIC, vnic as u16);
        let reply: FilterReply = requests.ask(RequestKind::CFA_L2_FILTER_ALLOC, filter)?;
        (self.vnic, self.filter) = (vnic, reply.get(FilterReply::FILTER));
        let mask = SetReceiveMask::ZERO
            .with(SetReceiveMask::VNIC, vnic)
            .with(SetReceiveMask::BROADCAST, true)
            .with(SetReceiveMask::ALL_MULTICAST, true);
        requests.report_to = Some(self.interrupts.id);
        requests.order(RequestKind::CFA_L2_SET_RX_MASK, mask)
    }

    /// Undoes [`start`](Self::start).
    pub fn stop(&self, requests: &mut Requests) -> Result<()> {
        let filter = FreeFilter::ZERO.with(FreeFilter::FILTER, self.filter);
        requests.order(RequestKind::CFA_L2_FILTER_FREE, filter)?;
        requests.order(RequestKind::VNIC_FREE, IdRequest::ZERO.with(IdRequest::ID, self.vnic))?;
        self.transmit.stop(requests, RingKind::TRANSMIT)?;
        self.receive.stop(requests, RingKind::RECEIVE)?;
        self.interrupts.stop(requests, RingKind::COMPLETION)?;
        self.completions.stop(requests, RingKind::COMPLETION)
    }

    fn receive_offset(&self, buffer: u32) -> usize {
        TRANSMIT_BYTES + buffer as usize * Self::stride(self.longest - FRAME_OVERHEAD)
    }

    fn offer(&mut self, buffer: u32) {
        let descriptor = BufferDescriptor::ZERO
            .with(BufferDescriptor::KIND, BufferKind::RECEIVE)
            .with(BufferDescriptor::LENGTH, self.longest)
            .with(BufferDescriptor::OPAQUE, buffer)
            .with(
                BufferDescriptor::ADDRESS,
                self.frames.bus().offset(self.receive_offset(buffer)).0,
            );
        self.receive.give(descriptor);
    }

    /// Sends a short frame, or drops it if too many are waiting.
    pub fn send<L: Layout>(&mut self, function: &Function, frame: L) {
        const { assert!(L::SIZE <= SHORT_FRAME) };
        let number = self.transmit.cursor;
        if number.wrapping_sub(self.sent) >= TRANSMIT_BUFFERS {
            return;
        }
        let offset = (number % TRANSMIT_BUFFERS) as usize * SHORT_FRAME;
        // SAFETY: the card has finished with that buffer, which holds the frame.
        unsafe { self.frames.cpu().add(offset).cast().write(frame) };
        let descriptor = BufferDescriptor::ZERO
            .with(BufferDescriptor::KIND, BufferKind::TRANSMIT)
            .with(BufferDescriptor::FRAME_END, true)
            .with(BufferDescriptor::ENTRIES, 1)
            .with(BufferDescriptor::LENGTH, L::SIZE as u16)
            .with(BufferDescriptor::OPAQUE, number)
            .with(BufferDescriptor::ADDRESS, self.frames.bus().offset(offset).0);
        self.transmit.give(descriptor);
        barrier::before_handover();
        self.transmit.publish(function, DoorbellKind::SQ);
    }

    /// Hands `each` the start and the size of every frame that has come whole, at most one ring of them.
    pub fn poll<L: Layout>(
        &mut self,
        function: &Function,
        mut each: impl FnMut(&mut Self, L, usize),
    ) {
        const { assert!(L::SIZE <= SHORT_FRAME) };
        let before = self.completions.cursor;
        for _ in 0..ENTRIES {
            let Some(entry) = self.completions.peek(0) else { break };
            match entry.get(RingEntry::KIND) {
                EntryKind::RECEIVED => {
                    let Some(details) = self.completions.peek(1) else { break };
                    self.completions.take();
                    let frame = FrameCompletion(entry.0);
                    let buffer = frame.get(FrameCompletion::OPAQUE) % RECEIVE_BUFFERS;
                    // SAFETY: it is one of the buffers, each of which holds more than the layout.
                    let start =
                        unsafe { copy_out(self.frames.cpu().add(self.receive_offset(buffer))) };
                    self.offer(buffer);
                    if FrameDetails(details.0).get(FrameDetails::ERRORS) == 0 {
                        each(self, start, frame.get(FrameCompletion::LENGTH).into());
                    }
                }
                EntryKind::TRANSMITTED => {
                    self.sent =
                        TransmitCompletion(entry.0).get(TransmitCompletion::OPAQUE).wrapping_add(1);
                }
                _ => {}
            }
            self.completions.take();
        }
        if self.completions.cursor != before {
            self.completions.publish(function, DoorbellKind::CQ);
            self.receive.publish(function, DoorbellKind::SRQ);
        }
    }
}
