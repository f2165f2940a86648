//! Send queues: finding requests by their owner bit, reading ahead, and parsing them.

use alloc::vec::Vec;

use bareverbs::Qpn;
use bareverbs::layout::Layout;

use crate::Rule;
use crate::families::hcr::Chip;
use crate::families::hcr::datagram::datagram;
use crate::families::hcr::layout::*;
use crate::families::hcr::pages::Pages;
use crate::families::hcr::qp::carries_frames;
use crate::families::mellanox::segments::{Malformed, Segments};
use crate::function::{require, violation};
use crate::transport::{Operation, SendWqe, Status};
use crate::wire::VlanTag;

/// The largest stride.
pub(super) const MAX_WQE: usize = 1024;
/// A send's tag has its index in the low bits, and above them its opcode.
pub(super) const TAG_OPCODE_SHIFT: u32 = 16;

bareverbs::layouts! {
    /// The start of a TCP segment that is to be cut up. Its headers follow.
    struct LsoSegment[4, Big] {
        MSS: u16 = half(0);
        HEADER_BYTES: u16 = half(2);
    }
}

/// A block that was not stamped when the card read ahead, so that the card kept its bytes.
struct Prefetched {
    index: u16,
    offset: usize,
    bytes: [u8; WQE_BLOCK],
}

pub(super) struct SendRing {
    pages: Pages,
    /// Where the ring starts in its buffer.
    offset: u64,
    size: u16,
    stride: usize,
    /// The requests that must stay free: zero if the card does not read ahead.
    headroom: u16,
    /// A request takes as many entries of one block as it needs, as `mlx4_en`'s do.
    spans: bool,
    /// The card looks at no queue before its first doorbell.
    rung: bool,
    pub(super) fetched: u16,
    pub(super) completed: u16,
    /// How many requests from `fetched` on have been read ahead.
    ahead: u16,
    prefetched: Vec<Prefetched>,
}

impl SendRing {
    /// The size of the ring in bytes.
    pub(super) fn bytes(chip: &mut Chip, context: &QpContext) -> Result<u64, Rule> {
        let stride = SEGMENT_SIZE << context.get(QpContext::LOG_SQ_STRIDE);
        require!(
            chip,
            (WQE_BLOCK..=MAX_WQE).contains(&stride),
            BadParameter,
            "send WQEs of {stride} bytes"
        );
        Ok((stride as u64) << context.get(QpContext::LOG_SQ_SIZE))
    }

    /// The context has passed [`bytes`](Self::bytes).
    pub(super) fn new(
        chip: &mut Chip,
        qpn: Qpn,
        context: &QpContext,
        pages: Pages,
        offset: u64,
    ) -> Result<Self, Rule> {
        let (size, start) =
            (1 << context.get(QpContext::LOG_SQ_SIZE), context.get(QpContext::SQ_COUNTER));
        let stride = SEGMENT_SIZE << context.get(QpContext::LOG_SQ_STRIDE);
        let headroom = if context.get(QpContext::NO_PREFETCH) {
            0
        } else {
            (PREFETCH_BYTES / stride + 1) as u16
        };
        require!(
            chip,
            headroom <= size,
            SendHeadroom,
            "QP {qpn} has {size} WQEs, and {headroom} must stay free"
        );
        let spans = carries_frames(context) && stride == WQE_BLOCK;
        let mut ring = Self {
            spans,
            pages,
            offset,
            size,
            stride,
            headroom,
            rung: false,
            fetched: start,
            completed: start,
            ahead: 0,
            prefetched: Vec::new(),
        };
        // `mlx4_en` sets the owner bits only once the queue pair is ready to send.
        for index in (0..size).filter(|_| !spans).map(|slot| start.wrapping_add(slot)) {
            let posted = ring.posted(chip, index)?.is_some();
            require!(chip, !posted, SendOwnership, "WQE {index} of the new QP {qpn} looks posted");
        }
        ring.read_ahead(chip)?;
        Ok(ring)
    }

    #[inline]
    fn locate(&mut self, chip: &mut Chip, index: u16) -> Result<u64, Rule> {
        self.pages
            .locate(chip, self.offset + u64::from(index & (self.size - 1)) * self.stride as u64)
    }

    /// The bus address of request `index`, if its owner bit says that it has been posted.
    #[inline]
    fn posted(&mut self, chip: &mut Chip, index: u16) -> Result<Option<u64>, Rule> {
        let (bus, mut control) = (self.locate(chip, index)?, ControlSegment::ZERO);
        chip.function.read(bus, &mut control.0[..4])?;
        Ok((control.get(ControlSegment::OWNER) == (index & self.size != 0)).then_some(bus))
    }

    fn longest(&self) -> usize {
        if self.spans { MAX_WQE } else { self.stride }
    }

    /// Reads from the start of an entry on, and around the ring's end.
    #[inline]
    fn read(&mut self, chip: &mut Chip, index: u16, into: &mut [u8]) -> Result<(), Rule> {
        (0..).zip(into.chunks_mut(self.stride)).try_for_each(|(ahead, part)| {
            let bus = self.locate(chip, index.wrapping_add(ahead))?;
            chip.function.read(bus, part)
        })
    }

    /// Leaves a ring that cannot be read alone until its next doorbell.
    pub(super) fn stop(&mut self) {
        self.rung = false;
    }

    /// Takes a doorbell, or the request that BlueFlame carried.
    pub(super) fn announce(
        &mut self,
        chip: &mut Chip,
        qpn: Qpn,
        burst: Option<&[u8]>,
    ) -> Result<(), Rule> {
        self.rung = true;
        // Where requests span entries, an old one's data may look like an owner bit.
        if self.headroom != 0 && !self.spans {
            let most = self.size - self.headroom;
            let overfull = self.posted(chip, self.completed.wrapping_add(most))?.is_some();
            require!(
                chip,
                !overfull,
                SendHeadroom,
                "QP {qpn} has more than {most} requests outstanding"
            );
        }
        let Some((burst, control)) = burst.zip(burst.and_then(ControlSegment::read_from)) else {
            return Ok(());
        };
        let index = control.get(ControlSegment::BLUEFLAME_INDEX);
        // The card may have found the request by its owner bit already, and then it may be gone.
        if index.wrapping_sub(self.fetched) < self.size {
            let mut bytes = [0; MAX_WQE];
            let bytes = &mut bytes[..burst.len().min(self.longest())];
            self.read(chip, index, bytes)?;
            // Only the burst must hold the index and the queue pair's number.
            let numbered = ControlSegment::read_from(bytes).map(|control| {
                control
                    .with(ControlSegment::BLUEFLAME_INDEX, index)
                    .with(ControlSegment::BLUEFLAME_QPN, qpn)
            });
            let same = numbered == Some(control)
                && bytes[ControlSegment::SIZE..] == burst[ControlSegment::SIZE..];
            require!(chip, same, BlueFlame, "the burst is not WQE {index} of QP {qpn}");
        }
        Ok(())
    }

    /// Reads the later blocks of the requests to come, as the card does while it waits. A block
    /// is either stamped or, since its first word is written last, already what it will be.
    fn read_ahead(&mut self, chip: &mut Chip) -> Result<(), Rule> {
        while self.stride > WQE_BLOCK && self.ahead + 1 < self.headroom {
            let index = self.fetched.wrapping_add(self.ahead);
            let bus = self.locate(chip, index)?;
            self.ahead += 1;
            for offset in (WQE_BLOCK..self.stride).step_by(WQE_BLOCK) {
                let mut bytes = [0; WQE_BLOCK];
                chip.function.read(bus + offset as u64, &mut bytes[..4])?;
                // The stock drivers stamp by the size field, which cannot hold the largest stride,
                // so they hand such a ring over with its blocks still zero.
                let unused = self.stride == MAX_WQE && bytes[..4] == [0; 4];
                if bytes[..4] != STAMP.to_be_bytes() && !unused {
                    chip.function.read(bus + offset as u64, &mut bytes)?;
                    self.prefetched.push(Prefetched { index, offset, bytes });
                }
            }
        }
        Ok(())
    }

    /// Copies the next request into `buffer` and returns its index and length, if there is one.
    /// A length that the stride cannot hold is returned as it is.
    #[inline]
    pub(super) fn fetch(
        &mut self,
        chip: &mut Chip,
        buffer: &mut [u8; MAX_WQE],
    ) -> Result<Option<(u16, usize)>, Rule> {
        let index = self.fetched;
        if !self.rung {
            return Ok(None);
        }
        let Some(bus) = self.posted(chip, index)? else {
            return self.read_ahead(chip).map(|()| None);
        };
        chip.function.read(bus, &mut buffer[..WQE_BLOCK])?;
        let control = ControlSegment::read_from(buffer).unwrap_or(ControlSegment::ZERO);
        let length = usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
        if (WQE_BLOCK + 1..=self.stride).contains(&length) {
            chip.function.read(bus + WQE_BLOCK as u64, &mut buffer[WQE_BLOCK..length])?;
        }
        let entries = if self.spans { length.div_ceil(WQE_BLOCK).max(1) } else { 1 };
        if entries > 1 {
            self.read(chip, index, &mut buffer[..length])?;
        }
        self.fetched = index.wrapping_add(entries as u16);
        self.ahead = self.ahead.saturating_sub(1);
        Ok(Some((index, length)))
    }

    /// The request as the card sees it: with whatever it had read ahead in place of memory.
    #[inline]
    pub(super) fn as_prefetched<'a>(
        &mut self,
        chip: &mut Chip,
        (qpn, service): (Qpn, ServiceType),
        (index, length): (u16, usize),
        buffer: &'a mut [u8; MAX_WQE],
    ) -> Result<&'a [u8], Malformed> {
        let stride = self.longest();
        for block in self.prefetched.extract_if(.., |block| block.index == index) {
            let used = length.saturating_sub(block.offset).min(WQE_BLOCK);
            let (old, new) = (&block.bytes[..used], &mut buffer[block.offset..][..used]);
            // Linux fills a special queue pair's second block after its first word.
            if old != new && length <= stride && service != ServiceType::MLX {
                violation!(chip, StaleBlock, "WQE {index} of QP {qpn}, from byte {}", block.offset);
                new.copy_from_slice(old);
            }
        }
        match length {
            0 => Err("its size is zero"),
            _ if length > stride => Err("it is larger than the stride"),
            _ => Ok(&buffer[..length]),
        }
    }
}

/// What a request is checked against.
pub(super) struct Sender {
    pub(super) service: ServiceType,
    pub(super) pd: u32,
    /// The port that an address vector must name.
    pub(super) port: Option<u8>,
    pub(super) is_ethernet: bool,
    pub(super) carries_frames: bool,
}

/// Fills in `wqe`. A request that is well formed but not allowed gets a fault; the error is for
/// one that no driver should have built.
#[inline]
pub(super) fn parse(bytes: &[u8], sender: &Sender, wqe: &mut SendWqe) -> Result<(), Malformed> {
    use ControlSegment as C;
    let mut segments = Segments::new(bytes);
    let control: C = segments.take()?;
    let (opcode, immediate) = (control.get(C::OPCODE), control.get(C::IMMEDIATE));
    wqe.tag |= u64::from(opcode.0) << TAG_OPCODE_SHIFT;
    wqe.signaled = control.get(C::COMPLETION) == SIGNALED;
    let is_send = matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE);
    let is_write = matches!(opcode, SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE);
    let needs_reliable =
        matches!(opcode, SendOpcode::READ | SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD);
    let mut allowed = match sender.service {
        ServiceType::MLX | ServiceType::UD => is_send,
        ServiceType::UC => !needs_reliable,
        _ => true,
    };
    if sender.carries_frames && (allowed || opcode == SendOpcode::LSO) {
        if !control.get(C::SOLICITED) {
            return Err("it is a frame, and asks for an ICRC");
        }
        let mut segmentation = None;
        if opcode == SendOpcode::LSO {
            let sizes: LsoSegment = segments.take()?;
            let headers = sizes.get(LsoSegment::HEADER_BYTES);
            wqe.inline.extend_from_slice(segments.take_bytes(0, headers.into())?);
            segmentation = Some((headers, sizes.get(LsoSegment::MSS)));
        }
        wqe.operation = Operation::Frame {
            segmentation,
            ip_checksum: control.get(C::IP_CHECKSUM),
            transport_checksum: control.get(C::L4_CHECKSUM),
            vlan: control.get(C::INSERT_VLAN).then(|| control.get(C::VLAN)),
            loopback: control.get(C::FORCE_LOOPBACK),
        };
        return segments.gather(WQE_BLOCK, wqe);
    }
    if allowed && sender.service == ServiceType::MLX {
        wqe.operation =
            Operation::Raw { loopback: MlxSegment(control.0).get(MlxSegment::FORCE_LOOPBACK) };
        return segments.gather(WQE_BLOCK, wqe);
    }
    if allowed && sender.service == ServiceType::UD {
        let segment: DatagramSegment = segments.take()?;
        let vector = segment.get(DatagramSegment::ADDRESS);
        allowed = vector.get(AddressVector::PD) == sender.pd
            && sender.port.is_none_or(|port| port == vector.get(AddressVector::PORT));
        wqe.datagram = datagram(&segment);
        if sender.is_ethernet {
            let (address, tag) = (&mut wqe.datagram.address, segment.get(DatagramSegment::VLAN));
            (address.mac, address.sl) = (segment.get(DatagramSegment::MAC), address.sl >> 1);
            let vlan = VlanTag::ZERO.with(VlanTag::CONTROL, tag).get(VlanTag::ID);
            address.vlan = vector.get(AddressVector::HAS_VLAN).then_some(vlan);
        }
    }
    wqe.solicited =
        control.get(C::SOLICITED) && (is_send || is_write || opcode == SendOpcode::SEND_INVALIDATE);
    wqe.fence = control.get(C::FENCE) || control.get(C::STRONG_ORDER);
    wqe.srqn = control.get(C::XRC_SRQN);
    let operation = match opcode {
        _ if !allowed => None,
        SendOpcode::SEND_INVALIDATE => Some(Operation::SendWithInvalidate(immediate)),
        SendOpcode::LOCAL_INVALIDATE => {
            let key = segments.take::<InvalidateSegment>()?.get(InvalidateSegment::KEY);
            wqe.operation = Operation::LocalInvalidate(key.0);
            return Ok(());
        }
        SendOpcode::NOP | SendOpcode::BIND | SendOpcode::FAST_REGISTER => {
            wqe.operation = Operation::Local;
            wqe.inline.extend_from_slice(&bytes[C::SIZE..]);
            return Ok(());
        }
        SendOpcode::READ if bytes.len() > MAX_READ_WQE => None,
        _ => segments.operation(opcode, immediate)?,
    };
    let Some(operation) = operation else {
        wqe.fault = Some(Status::LocalOperation);
        return Ok(());
    };
    wqe.operation = operation;
    segments.gather(WQE_BLOCK, wqe)
}
