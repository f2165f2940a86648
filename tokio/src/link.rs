//! One connection's protocol: credits, messages in both directions, and the two ends' closing.
//!
//! Only data costs a credit. Every send finds a receive, because the engine replaces each at once
//! and so whether or not anyone reads. So a credit or an end never waits for a reader, and a full
//! send queue only delays them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::task::Waker;

use bareverbs::{Buf, Completion, Gather, Opcode, QueuePair, Remote, Request, Rkey};
use slab::Slab;
use tokio::sync::OwnedSemaphorePermit;

use crate::Payload;
use crate::buffers::Buffers;
use crate::error::{Failure, invalid, verbs};
use crate::wire::{Mark, SHORT, Terms};

/// How much of the send queue is the stream's, and how much is for one-sided requests.
pub const STREAM_DEPTH: u32 = 16;
pub const ONE_SIDED_DEPTH: u32 = 16;
/// One of this many inline sends is signalled, which frees the places of all.
const SIGNAL_EVERY: u8 = 8;

/// The bits of a request's ID. One-sided requests have their place in `operations` above them.
mod id {
    pub const OUR_BUFFER: u64 = 1;
    pub const END: u64 = 2;
    pub const CLOSED: u64 = 4;
    pub const ONE_SIDED: u64 = 8;
    pub const SHIFT: u32 = 4;
}

/// How far the sending of `END`, or of `CLOSED`, has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    No,
    Wanted,
    Posted,
    Acknowledged,
}

/// A one-sided request.
#[derive(Debug)]
pub enum Operation {
    /// It has no waker once its future has been dropped.
    Posted {
        waker: Option<Waker>,
        _place: OwnedSemaphorePermit,
    },
    Done(Result<Completion, Failure>),
}

#[derive(Debug)]
pub struct Link {
    /// It has one from the start of connecting until the connection has ended.
    pub qp: Option<QueuePair>,
    /// Which of the engine's CQs it completes on.
    pub cq: usize,
    pub failure: Option<Failure>,
    /// Whether anything has completed since the last look for silent peers.
    pub is_lively: bool,

    /// What the peer takes. Its window is zero until the connection is open.
    peers: Terms,
    credits: u16,
    /// Bytes that were written while no message could be sent.
    outbox: Option<Buf>,
    in_flight: u32,
    unsignaled: u8,
    inline_bytes: usize,
    pub end: Ending,
    pub close: Ending,

    /// How many more messages the peer may send, and how many credits it has not been given back.
    allowed: u16,
    owed: u16,
    /// When that many are owed, they are sent alone.
    half_window: u16,
    inbox: VecDeque<Buf>,
    /// How much of the oldest message has been read.
    offset: usize,
    has_peer_ended: bool,
    has_peer_closed: bool,

    pub operations: Slab<Operation>,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    /// The task that disconnects.
    pub keeper: Option<Waker>,
}

#[inline]
fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl Link {
    pub fn new(qp: &QueuePair, cq: usize, window: u16) -> Self {
        Self {
            inline_bytes: (qp.sizes().inline_bytes as usize).min(SHORT),
            qp: None,
            cq,
            failure: None,
            is_lively: true,
            peers: Terms { window: 0, message_bytes: 0 },
            credits: 0,
            outbox: None,
            in_flight: 0,
            unsignaled: 0,
            end: Ending::No,
            close: Ending::No,
            allowed: window,
            owed: 0,
            half_window: window.div_ceil(2),
            inbox: VecDeque::new(),
            offset: 0,
            has_peer_ended: false,
            has_peer_closed: false,
            operations: Slab::new(),
            reader: None,
            writer: None,
            keeper: None,
        }
    }

    pub fn open(&mut self, peers: Terms) {
        (self.peers, self.credits) = (peers, peers.window);
    }

    /// Whether it is time to disconnect.
    pub fn is_finished(&self) -> bool {
        self.failure.is_some() || self.close == Ending::Acknowledged
    }

    #[cold]
    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
        self.outbox = None;
        [&mut self.reader, &mut self.writer, &mut self.keeper].into_iter().for_each(wake);
    }

    /// Takes a send's or a receive's completion.
    #[inline]
    pub fn complete(&mut self, completion: Completion, buffers: &mut Buffers) {
        self.is_lively = true;
        let (id, outcome) = (completion.id(), completion.check());
        if let Err(error) = outcome {
            self.fail(error.into());
        }
        if matches!(completion.opcode(), Opcode::Recv | Opcode::RecvWrite) {
            if outcome.is_ok()
                && let Err(rule) = self.receive(completion, buffers)
            {
                // What follows a broken rule cannot be trusted either.
                (self.allowed, self.has_peer_ended) = (0, false);
                self.fail(Failure::Protocol(rule));
            }
        } else if id & id::ONE_SIDED != 0 {
            let outcome = self.failure.filter(|_| outcome.is_err()).map_or(Ok(completion), Err);
            return self.conclude((id >> id::SHIFT) as usize, outcome);
        } else {
            self.in_flight -= 1;
            if id != 0 {
                self.sent(completion, buffers);
            }
        }
        if self.has_more_to_send() {
            self.flush();
        }
        wake(&mut self.writer);
    }

    fn sent(&mut self, completion: Completion, buffers: &mut Buffers) {
        let has = |bit| completion.id() & bit != 0 && completion.check().is_ok();
        if has(id::END) {
            self.end = Ending::Acknowledged;
        }
        if has(id::CLOSED) {
            self.close = Ending::Acknowledged;
            wake(&mut self.keeper);
        }
        if has(id::OUR_BUFFER) {
            completion.into_buf().into_iter().for_each(|buf| buffers.keep(buf));
        }
    }

    #[inline]
    fn receive(
        &mut self,
        completion: Completion,
        buffers: &mut Buffers,
    ) -> Result<(), &'static str> {
        let mark = completion.immediate().filter(|_| completion.opcode() == Opcode::Recv).map(Mark);
        let mark =
            mark.filter(|it| it.is_known()).ok_or("a message has no mark, or an unknown one")?;
        let buf = completion.into_buf().ok_or("a message came with no buffer")?;
        if matches!(self.failure, Some(Failure::Protocol(_))) {
            return Ok(());
        }
        let credits =
            self.credits.checked_add(mark.credits()).filter(|&it| it <= self.peers.window);
        self.credits = credits.ok_or("it returned credits that it was not owed")?;
        if mark.has(Mark::DATA) {
            if self.has_peer_ended {
                return Err("it sent data after its end");
            }
            let allowed = self.allowed.checked_sub((!mark.has(Mark::END)).into());
            self.allowed = allowed.ok_or("it sent a message with no credit")?;
            if self.close == Ending::No {
                self.inbox.push_back(buf);
            }
            wake(&mut self.reader);
        } else if buf.is_empty() {
            buffers.keep(buf);
        } else {
            return Err("it sent bytes that are not marked as data");
        }
        if mark.has(Mark::END) {
            self.has_peer_ended = true;
            self.has_peer_closed |= mark.has(Mark::CLOSED);
            wake(&mut self.reader);
        }
        Ok(())
    }

    /// Ends a one-sided request.
    pub fn conclude(&mut self, index: usize, outcome: Result<Completion, Failure>) {
        let Some(operation @ Operation::Posted { .. }) = self.operations.get_mut(index) else {
            return;
        };
        match mem::replace(operation, Operation::Done(outcome)) {
            Operation::Posted { waker: Some(waker), .. } => waker.wake(),
            _ => _ = self.operations.remove(index),
        }
    }

    /// Posts a one-sided request, and returns its place in `operations`.
    pub fn start(&mut self, request: Request<'_>, operation: Operation) -> io::Result<usize> {
        let id = (self.operations.vacant_key() as u64) << id::SHIFT | id::ONE_SIDED;
        let qp = self.qp.as_mut().filter(|_| self.failure.is_none());
        let qp = qp.ok_or(self.failure.unwrap_or(Failure::Reset))?;
        qp.post_send(request.id(id)).map_err(|it| Failure::from(it.error))?;
        Ok(self.operations.insert(operation))
    }

    /// Posts a request of the stream's, for which there is room. A refusal changes nothing.
    #[inline]
    fn post(&mut self, request: Request<'_>) -> Result<(), Failure> {
        self.qp.as_mut().ok_or(Failure::Reset)?.post_send(request).map_err(|it| it.error)?;
        self.in_flight += 1;
        Ok(())
    }

    /// Sends a message with those flags, and all the credits that are owed.
    #[inline]
    fn send_marked(
        &mut self,
        data: Gather<'_>,
        flags: u32,
        id: u64,
        holds_memory: bool,
    ) -> Result<(), Failure> {
        let is_signaled = holds_memory || id != 0 || self.unsignaled == SIGNAL_EVERY - 1;
        let request = Request::send_with_immediate(data, flags | u32::from(self.owed));
        self.post(request.id(id).signaled(is_signaled))?;
        self.unsignaled = if is_signaled { 0 } else { self.unsignaled + 1 };
        self.allowed += mem::take(&mut self.owed);
        self.credits -= u16::from(flags == Mark::DATA);
        Ok(())
    }

    #[inline]
    fn has_more_to_send(&self) -> bool {
        self.outbox.is_some()
            || self.owed >= self.half_window
            || [self.end, self.close].contains(&Ending::Wanted)
    }

    /// Sends the outbox, the end and the credits that are due, as far as there is room.
    pub fn flush(&mut self) {
        if self.failure.is_some() || self.in_flight == STREAM_DEPTH || self.peers.window == 0 {
            return;
        }
        let (mut flags, mut id) = (0, 0);
        if self.close == Ending::Wanted {
            (flags, id, self.close) = (Mark::END | Mark::CLOSED, id::CLOSED, Ending::Posted);
        }
        if self.end == Ending::Wanted {
            (flags, id, self.end) = (flags | Mark::END, id | id::END, Ending::Posted);
        }
        let sent = match self.outbox.take_if(|_| flags != 0 || self.credits != 0) {
            Some(buf) => {
                self.send_marked(buf.into(), flags | Mark::DATA, id | id::OUR_BUFFER, true)
            }
            None if flags != 0 || self.owed >= self.half_window => {
                self.send_marked(Gather::none(), flags, id, false)
            }
            None => Ok(()),
        };
        sent.unwrap_or_else(|failure| self.fail(failure));
    }

    /// Sends what no program at the other end sees, and what fails if its card has gone.
    pub fn probe(&mut self) {
        if self.failure.is_none() && self.in_flight < STREAM_DEPTH && self.peers.window != 0 {
            let nothing = Request::write(Gather::none(), Remote { address: 0, rkey: Rkey(0) });
            self.post(nothing).unwrap_or_else(|failure| self.fail(failure));
        }
    }

    #[inline]
    fn check_writable(&self) -> io::Result<()> {
        match (self.has_peer_closed, self.failure, self.end) {
            (false, None, Ending::No) => Ok(()),
            (true, ..) => {
                Err(io::Error::new(ErrorKind::BrokenPipe, "the peer has closed the stream"))
            }
            (_, Some(failure), _) => Err(failure.into()),
            _ => Err(io::Error::new(ErrorKind::BrokenPipe, "the stream has been shut down")),
        }
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.outbox.is_none() && self.credits != 0 && self.in_flight < STREAM_DEPTH
    }

    /// Takes some of the bytes, unless it has to wait.
    #[inline]
    pub fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        buffers: &mut Buffers,
    ) -> io::Result<Option<usize>> {
        self.check_writable()?;
        if let [bytes] = parts
            && (1..=self.inline_bytes).contains(&bytes.len())
            && self.may_send()
        {
            self.send_marked((&**bytes).into(), Mark::DATA, 0, false)?;
            return Ok(Some(bytes.len()));
        }
        if parts.iter().all(|part| part.is_empty()) {
            return Ok(Some(0));
        }
        let may_send = self.may_send();
        let (start, mut buf) = match self
            .outbox
            .take()
            .map(|buf| Ok((buf.len(), buf)))
            .unwrap_or_else(|| buffers.take().map(|buf| (0, buf)))
        {
            Ok(found) => found,
            // A completion will bring one back, unless only inline sends are out.
            Err(_) if self.in_flight > self.unsignaled.into() => return Ok(None),
            Err(error) => return Err(verbs(error)),
        };
        let (limit, mut len) = (buf.capacity().min(self.peers.message_bytes as usize), start);
        buf.set_len(limit).map_err(verbs)?;
        for part in parts {
            let taken = part.len().min(limit - len);
            buf[len..][..taken].copy_from_slice(&part[..taken]);
            len += taken;
        }
        buf.set_len(len).map_err(verbs)?;
        match may_send {
            true => self.send_marked(buf.into(), Mark::DATA, id::OUR_BUFFER, true)?,
            false => self.outbox = Some(buf),
        }
        Ok((len != start).then_some(len - start))
    }

    /// Takes the message, unless it has to wait.
    #[inline]
    pub fn send(&mut self, message: &mut Option<Payload>) -> io::Result<Option<()>> {
        self.check_writable()?;
        let (len, limit) = (message.as_ref().map_or(0, Payload::len), self.peers.message_bytes);
        if len > limit as usize {
            return Err(invalid(format!(
                "the message has {len} bytes, but the peer's `message_bytes` is {limit}"
            )));
        }
        let Some(message) = message.take_if(|_| self.may_send()) else { return Ok(None) };
        Ok(message.with(|data| self.send_marked(data, Mark::DATA, 0, true)).map(Some)?)
    }

    pub fn longest_message(&self) -> usize {
        self.peers.message_bytes as usize
    }

    /// Starts sending the end.
    pub fn end(&mut self) {
        if self.end == Ending::No {
            self.end = Ending::Wanted;
            self.flush();
        }
    }

    /// Ends the sending direction, and tells once the peer's card has everything.
    pub fn shut_down(&mut self) -> io::Result<Option<()>> {
        self.end();
        match self.failure {
            _ if self.end == Ending::Acknowledged || self.has_peer_closed => Ok(Some(())),
            Some(failure) => Err(failure.into()),
            None => Ok(None),
        }
    }

    /// Takes note that nobody will use the connection again.
    pub fn abandon(&mut self) {
        if self.close == Ending::No {
            self.close = Ending::Wanted;
            self.flush();
            wake(&mut self.keeper);
        }
    }

    /// Lets go of what nobody will read.
    pub fn discard(&mut self) {
        self.inbox = VecDeque::new();
    }

    /// Takes the oldest message off the inbox, and owes its credit.
    #[inline]
    fn pop(&mut self) -> Option<Buf> {
        let buf = self.inbox.pop_front()?;
        self.offset = 0;
        self.owed += u16::from(!self.has_peer_ended);
        if self.owed >= self.half_window {
            self.flush();
        }
        Some(buf)
    }

    /// What a reader gets from an empty inbox: the end, the failure, or nothing yet.
    #[inline]
    fn ended(&self) -> io::Result<Option<()>> {
        match self.failure {
            _ if self.has_peer_ended => Ok(Some(())),
            Some(failure) => Err(failure.into()),
            None => Ok(None),
        }
    }

    /// Copies bytes out, unless it has to wait.
    #[inline]
    pub fn read(
        &mut self,
        into: &mut tokio::io::ReadBuf<'_>,
        buffers: &mut Buffers,
    ) -> io::Result<Option<()>> {
        let room = into.remaining();
        while let Some(buf) = self.inbox.front() {
            let rest = &buf[self.offset..];
            if rest.len() > into.remaining() {
                self.offset += into.remaining();
                into.put_slice(&rest[..into.remaining()]);
                break;
            }
            into.put_slice(rest);
            self.pop().into_iter().for_each(|buf| buffers.keep(buf));
        }
        if into.remaining() != room || room == 0 { Ok(Some(())) } else { self.ended() }
    }

    /// Takes the next message, or what has not been read of it, unless it has to wait.
    #[inline]
    pub fn recv(&mut self) -> io::Result<Option<Option<Buf>>> {
        let offset = self.offset;
        let Some(mut buf) = self.pop() else { return Ok(self.ended()?.map(|()| None)) };
        if offset != 0 {
            buf.copy_within(offset.., 0);
            buf.set_len(buf.len() - offset).map_err(verbs)?;
        }
        Ok(Some(Some(buf)))
    }
}
