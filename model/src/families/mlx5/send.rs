//! Send queues: following their doorbells, and parsing a QP's requests.

use bareverbs::layout::Layout;

use super::buffer::Buffer;
use super::layout::*;
use super::limits::{LOG_MAX_WORK_QUEUE, MAX_SEND_WQE};
use crate::Rule;
use crate::families::mellanox::receive::check_record;
use crate::families::mellanox::segments::{Malformed, Segments};
use crate::function::{Function, require};
use crate::transport::{Address, Datagram, Global, Operation, SendWqe, Status};

/// A send's tag has its index in the low bits, and above them its opcode.
pub(super) const TAG_OPCODE_SHIFT: u32 = 16;
/// Inline data may cross the end of a block.
pub(super) const ANYWHERE: usize = usize::MAX;

/// The ring of a QP or of an SQ. Its indices count blocks.
pub(super) struct SendRing {
    buffer: Buffer,
    /// Where the ring starts in its buffer.
    offset: u64,
    blocks: u16,
    uar: u32,
    record: u64,
    /// Where the last doorbell's request ends.
    pub(super) posted: u16,
    pub(super) fetched: u16,
    /// The request that BlueFlame has carried with its flag for a completion.
    pushed_signaled: Option<u16>,
}

fn size_of_wqe(control: &ControlSegment) -> usize {
    usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE
}

fn blocks_of(control: &ControlSegment) -> u16 {
    size_of_wqe(control).div_ceil(WQE_BLOCK).max(1) as u16
}

impl SendRing {
    pub(super) fn bytes(function: &mut Function, log_blocks: u8) -> Result<u64, Rule> {
        require!(
            function,
            log_blocks <= LOG_MAX_WORK_QUEUE,
            BadParameter,
            "a ring of 2^{log_blocks} blocks"
        );
        Ok((WQE_BLOCK as u64) << log_blocks)
    }

    /// The size has passed [`bytes`](Self::bytes).
    pub(super) fn new(
        function: &mut Function,
        (buffer, offset): (Buffer, u64),
        log_blocks: u8,
        uar: u32,
        record: u64,
    ) -> Result<Self, Rule> {
        check_record(function, record, QueueRecord::SIZE)?;
        require!(
            function,
            offset.is_multiple_of(WQE_BLOCK as u64),
            Misaligned,
            "a send ring at byte {offset}"
        );
        Ok(Self {
            buffer,
            offset,
            blocks: 1 << log_blocks,
            uar,
            record,
            posted: 0,
            fetched: 0,
            pushed_signaled: None,
        })
    }

    pub(super) fn reset(&mut self) {
        (self.posted, self.fetched, self.pushed_signaled) = (0, 0, None);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.posted == self.fetched
    }

    /// The bus address of byte `offset` of the request at `index`. The rest of its block follows.
    #[inline]
    pub(super) fn locate(&self, index: u16, offset: usize) -> u64 {
        let block = index.wrapping_add((offset / WQE_BLOCK) as u16) & (self.blocks - 1);
        self.buffer.at(self.offset + (usize::from(block) * WQE_BLOCK + offset % WQE_BLOCK) as u64)
    }

    /// Takes a doorbell, which is the start of the last request that has been posted.
    pub(super) fn announce(
        &mut self,
        function: &mut Function,
        page: u32,
        control: &ControlSegment,
    ) -> Result<(), Rule> {
        let (qpn, uar) = (control.get(ControlSegment::QPN), self.uar);
        require!(
            function,
            uar == page,
            WrongDoorbellPage,
            "queue {qpn} has page {uar}, not {page}"
        );
        let end = control.get(ControlSegment::INDEX).wrapping_add(blocks_of(control));
        let (waiting, blocks) = (end.wrapping_sub(self.fetched), self.blocks);
        require!(
            function,
            waiting <= blocks,
            BadIndex,
            "{waiting} blocks are posted to queue {qpn}, of {blocks}"
        );
        self.posted = end;
        if function.synchronous {
            // A busy card drops doorbells, and recovers them from the records.
            let counted = function.load::<QueueRecord>(self.record)?.get(QueueRecord::SEND_BLOCKS);
            require!(
                function,
                counted == end,
                BadIndex,
                "queue {qpn} was rung at {end}, and its record has {counted}"
            );
        }
        if control.get(ControlSegment::SIGNALED) {
            self.pushed_signaled = Some(control.get(ControlSegment::INDEX));
        }
        Ok(())
    }

    /// Copies the next request into `buffer`, and returns its index and its bytes.
    #[inline]
    pub(super) fn fetch<'a>(
        &mut self,
        function: &mut Function,
        buffer: &'a mut [u8; MAX_SEND_WQE],
    ) -> Result<(u16, Result<&'a [u8], Malformed>), Rule> {
        let index = self.fetched;
        function.read(self.locate(index, 0), &mut buffer[..WQE_BLOCK])?;
        let control = ControlSegment::read_padded(buffer);
        let (length, left) = (size_of_wqe(&control), self.posted.wrapping_sub(index));
        for offset in (WQE_BLOCK..length).step_by(WQE_BLOCK) {
            function.read(self.locate(index, offset), &mut buffer[offset..][..WQE_BLOCK])?;
        }
        // A request that could not be read is still there to be flushed.
        self.fetched = index.wrapping_add(blocks_of(&control).min(left));
        if self.pushed_signaled.take_if(|pushed| *pushed == index).is_some() {
            buffer[..ControlSegment::SIZE]
                .copy_from_slice(&control.with(ControlSegment::SIGNALED, true).0);
        }
        let bytes = match length {
            0 => Err("its size is zero"),
            _ if control.get(ControlSegment::INDEX) != index => Err("it has another index"),
            _ if blocks_of(&control) > left => Err("it runs past the doorbell"),
            _ => Ok(&buffer[..length]),
        };
        Ok((index, bytes))
    }
}

/// On Ethernet, every datagram has a route, and its VLAN is left for the caller.
fn datagram(segment: &DatagramSegment, is_ethernet: bool) -> Datagram {
    use DatagramSegment as D;
    let global = Global {
        dgid: segment.get(D::DGID),
        sgid_index: segment.get(D::GID_INDEX),
        hop_limit: segment.get(D::HOP_LIMIT),
        traffic_class: segment.get(D::TRAFFIC_CLASS),
        flow_label: segment.get(D::FLOW_LABEL),
    };
    let address = Address {
        dlid: segment.get(D::DLID),
        path_bits: segment.get(D::PATH_BITS),
        sl: segment.get(D::SL) >> u8::from(is_ethernet),
        global: (is_ethernet || segment.get(D::HAS_GRH)).then_some(global),
        mac: segment.get(D::MAC),
        vlan: None,
    };
    Datagram { address, qpn: segment.get(D::QPN), qkey: segment.get(D::QKEY) }
}

/// Fills in `wqe`. A request that is well formed but not allowed gets a fault; the error is for
/// one that no driver should have built.
#[inline]
pub(super) fn parse(
    bytes: &[u8],
    service: ServiceType,
    is_ethernet: bool,
    wqe: &mut SendWqe,
) -> Result<(), Malformed> {
    use ControlSegment as C;
    let mut segments = Segments::new(bytes);
    let control: C = segments.take()?;
    let (opcode, immediate) = (control.get(C::OPCODE), control.get(C::IMMEDIATE));
    wqe.tag |= u64::from(opcode.0) << TAG_OPCODE_SHIFT;
    (wqe.signaled, wqe.solicited) = (control.get(C::SIGNALED), control.get(C::SOLICITED));
    wqe.fence = control.get(C::FENCE) > Fence::SMALL;
    let is_datagram = matches!(service, ServiceType::UD | ServiceType::QP0 | ServiceType::QP1);
    let is_send = matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE);
    if opcode == SendOpcode::NOP || opcode == SendOpcode::UMR && !is_datagram {
        wqe.operation = Operation::Local;
        wqe.inline.extend_from_slice(bytes);
        return Ok(());
    }
    if service == ServiceType::XRC {
        wqe.srqn = segments.take::<XrcSegment>()?.get(XrcSegment::SRQN);
    } else if is_datagram && is_send {
        let segment: DatagramSegment = segments.take()?;
        segment
            .get(DatagramSegment::EXTENDED)
            .then_some(())
            .ok_or("its address is of the short kind")?;
        wqe.datagram = datagram(&segment, is_ethernet);
    }
    let operation = match opcode {
        _ if is_datagram && !is_send || service == ServiceType::UMR => None,
        SendOpcode::SEND_INVALIDATE => Some(Operation::SendWithInvalidate(immediate)),
        SendOpcode::READ if bytes.len() > MAX_READ_WQE => None,
        _ => segments.operation(opcode, immediate)?,
    };
    wqe.fault = operation.is_none().then_some(Status::LocalOperation);
    wqe.operation = operation.unwrap_or_default();
    operation.map_or(Ok(()), |_| segments.gather(ANYWHERE, wqe))
}
