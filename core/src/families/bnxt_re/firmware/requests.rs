//! The firmware's first channel: requests about the function and its Ethernet side.

use core::time::Duration;

use super::function::{Function, TIMEOUT};
use crate::backend::{Deadline, DmaBuffer};
use crate::families::bnxt_re::layout::{
    INTERFACE_VERSION, NONE, REQUEST_TRIGGER, REQUEST_WINDOW, REQUEST_WINDOW_SIZE, ReplyHeader,
    RequestHeader, RequestKind, RequestStatus, SHORT_SIGNATURE, ShortRequest, VersionReply,
    VersionRequest,
};
use crate::hal::barrier;
use crate::layout::Layout;
use crate::memory::copy_out;
use crate::{Error, Result};

/// The room for a reply. As much again holds a request that is too long for the window.
const ROOM: usize = 4096;
/// How long `VER_GET` is waited for at first (Linux, `DFLT_HWRM_CMD_TIMEOUT`), and in the end.
const FIRST_PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_PATIENCE: Duration = Duration::from_secs(4);

/// Whoever has the channel has the card: dropping it stops the card.
pub struct Requests {
    pub function: &'static Function,
    /// Whether the firmware wants even a request that fits the window in memory.
    pub all_short: bool,
    /// The completion ring that the next request alone also reports its end to.
    pub report_to: Option<u16>,
    /// How long the next request alone is waited for, after which the card goes on.
    patience: Option<Duration>,
    sequence: u16,
    is_released: bool,
    buffer: DmaBuffer,
}

impl Requests {
    pub const BYTES: usize = 2 * ROOM;

    /// Claims the card.
    pub fn open(function: &'static Function) -> Result<Self> {
        let buffer = function.dma().pages(Self::BYTES)?;
        let this = Self {
            function,
            all_short: false,
            report_to: None,
            patience: None,
            sequence: 0,
            is_released: false,
            buffer,
        };
        function.claim().map(|()| this)
    }

    /// As [`Function::release`]. Only the first call resets the card.
    pub fn release(&mut self, closed: bool) -> Result<()> {
        self.function.stop_or_reset(core::mem::replace(&mut self.is_released, true) || closed)
    }

    /// Asks for the firmware's version until it has started. Before that it may miss a request.
    pub fn await_version(&mut self) -> Result<VersionReply> {
        let request = VersionRequest::ZERO.with(VersionRequest::INTERFACE, INTERFACE_VERSION);
        let (function, mut patience) = (self.function, FIRST_PATIENCE);
        let version = function.await_firmware("VER_GET", TIMEOUT, || {
            self.patience = Some(patience);
            match self.ask::<VersionReply>(RequestKind::VER_GET, request) {
                Ok(version) => Ok(Some(version).filter(|it| !it.get(VersionReply::NOT_READY))),
                Err(Error::Timeout { .. }) => {
                    patience = LONGEST_PATIENCE.min(2 * patience);
                    Ok(None)
                }
                Err(error) => Err(error),
            }
        });
        version.inspect(|_| function.find_health())
    }

    /// Sends a request that has nothing to say back.
    pub fn order(&mut self, kind: RequestKind, mut request: impl Layout) -> Result<()> {
        self.exchange(kind, request.as_mut(), &mut [])
    }

    /// Sends a request, whose header is filled in here.
    pub fn ask<R: Layout>(&mut self, kind: RequestKind, mut request: impl Layout) -> Result<R> {
        let mut reply = R::ZERO;
        self.exchange(kind, request.as_mut(), reply.as_mut()).map(|()| reply)
    }

    /// The same in bytes, of which each has at most 4096.
    pub fn exchange(
        &mut self,
        kind: RequestKind,
        request: &mut [u8],
        reply: &mut [u8],
    ) -> Result<()> {
        self.function.running()?;
        self.sequence = self.sequence.wrapping_add(1);
        let header = RequestHeader::ZERO
            .with(RequestHeader::KIND, kind)
            .with(RequestHeader::COMPLETION_RING, self.report_to.take().unwrap_or(NONE))
            .with(RequestHeader::SEQUENCE, self.sequence)
            .with(RequestHeader::TARGET, NONE)
            .with(RequestHeader::REPLY_ADDRESS, self.buffer.bus().0);
        request.iter_mut().zip(header.0).for_each(|(to, from)| *to = from);
        // SAFETY: the buffer is ours until the trigger, and every request's layout fits its half.
        unsafe {
            self.buffer.cpu().add(ROOM).write_bytes(0, ROOM);
            self.buffer
                .cpu()
                .add(ROOM)
                .as_ptr()
                .copy_from_nonoverlapping(request.as_ptr(), request.len().min(ROOM));
        }
        let short = ShortRequest::ZERO
            .with(ShortRequest::KIND, kind)
            .with(ShortRequest::SIGNATURE, SHORT_SIGNATURE)
            .with(ShortRequest::LENGTH, request.len() as u16)
            .with(ShortRequest::ADDRESS, self.buffer.bus().offset(ROOM).0);
        self.start(if self.all_short || request.len() > REQUEST_WINDOW_SIZE {
            &short.0
        } else {
            request
        });

        let name = kind.name().unwrap_or("a request");
        let header = match self.patience.take() {
            Some(patience) => Deadline::after(self.function.clock(), patience).wait_for(
                name,
                patience / 512,
                || {
                    self.finished()
                        .map_or_else(|| self.function.check().map(|()| None), |it| Ok(Some(it)))
                },
            ),
            None => self.function.wait_for(name, || self.finished()),
        }?;
        // What a shorter reply lacks counts as zero, and so does the byte that marked its end.
        let len = reply.len().min(usize::from(header.get(ReplyHeader::LENGTH)) - 1);
        // SAFETY: the firmware has finished with the buffer, and the length is inside it.
        unsafe { reply.as_mut_ptr().copy_from_nonoverlapping(self.buffer.cpu().as_ptr(), len) };
        match header.get(ReplyHeader::STATUS) {
            RequestStatus::OK => Ok(()),
            status => Err(refusal(name, status)),
        }
    }

    fn start(&self, bytes: &[u8]) {
        let registers = self.function.registers;
        let mut window = [0; REQUEST_WINDOW_SIZE];
        window.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        // SAFETY: the reply's room is ours until the trigger. Every address in a request is of memory
        // that outlives the card's use of it.
        unsafe {
            for (offset, &word) in (REQUEST_WINDOW..).step_by(4).zip(window.as_chunks().0) {
                registers.write32(offset, u32::from_le_bytes(word));
            }
            // Not before the window, whose first write is a tracer's last chance to see the last reply.
            self.buffer.cpu().write_bytes(0, ROOM);
            barrier::before_handover();
            registers.write32(REQUEST_TRIGGER, 1);
        }
    }

    /// The reply's header, once its last byte has come.
    fn finished(&self) -> Option<ReplyHeader> {
        // SAFETY: the header, and then a byte that has been checked, are inside the buffer.
        unsafe {
            let header: ReplyHeader = copy_out(self.buffer.cpu());
            let len = usize::from(header.get(ReplyHeader::LENGTH));
            let is_whole = header.get(ReplyHeader::SEQUENCE) == self.sequence
                && (ReplyHeader::SIZE + 1..=ROOM).contains(&len)
                && self.buffer.cpu().add(len - 1).read_volatile() != 0;
            barrier::after_ownership();
            is_whole.then(|| {
                copy_out::<ReplyHeader>(self.buffer.cpu()).with(ReplyHeader::LENGTH, len as u16)
            })
        }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        // The guard leaks the memory of a card that cannot be stopped.
        _ = self.release(false);
    }
}

/// The error for the request `name`, with the number that Linux's `__hwrm_to_stderr` gives.
fn refusal(name: &'static str, status: RequestStatus) -> Error {
    use crate::error::errno::*;
    let errno = match status {
        RequestStatus::INVALID_PARAMETERS
        | RequestStatus::INVALID_FLAGS
        | RequestStatus::INVALID_ENABLES => EINVAL,
        RequestStatus::ACCESS_DENIED => EACCES,
        RequestStatus::NO_RESOURCES => ENOSPC,
        RequestStatus::BUSY => EAGAIN,
        RequestStatus::NOT_SUPPORTED => EOPNOTSUPP,
        _ => EIO,
    };
    Error::refused(name, status.0.min(0xff) as u8, 0, errno)
}
