//! The entries of notification rings, and of the one that serves the command queue.

use super::{CommandStatus, Opcode};
use crate::{Qpn, codes, layouts};

codes! {
    /// What an entry of a notification ring or an Ethernet completion ring is.
    pub struct EntryKind(u8) {
        /// [`super::TransmitCompletion`].
        TRANSMITTED = 0x00;
        /// [`super::FrameCompletion`].
        RECEIVED = 0x11;
        /// [`super::AggregationCompletion`].
        AGGREGATED = 0x12;
        /// [`RequestDone`].
        REQUEST_DONE = 0x20;
        /// [`AsyncEvent`].
        ASYNC_EVENT = 0x2e;
        /// A [`Notification`] from a completion queue or ring.
        CQ = 0x30;
        /// A [`Notification`] from a shared receive queue.
        SRQ = 0x32;
        /// The card's queue of doorbells is filling up.
        DOORBELL_QUEUE = 0x34;
        /// [`CommandEvent`], [`QpErrorEvent`] or [`CqErrorEvent`], by its opcode.
        COMMAND = 0x38;
        /// [`FunctionEvent`].
        FUNCTION = 0x3a;
    }

    /// What the firmware has to tell.
    pub struct AsyncEventKind(u16) {
        /// The link went up or down.
        LINK_STATUS = 0x00;
        /// Its speed changed.
        LINK_SPEED = 0x02;
        /// The firmware is about to reset.
        RESET_NOTIFY = 0x08;
    }

    /// Why a queue pair's sending side failed.
    pub struct RequesterFailure(u8) {
        /// It did not.
        NONE = 0x00;
        /// A request has a wrong opcode.
        OPCODE = 0x01;
        /// The peer did not answer.
        RETRIES = 0x02;
        /// The peer stayed without a receive.
        RNR_RETRIES = 0x03;
        /// The peer found a request invalid.
        NAK_INVALID_REQUEST = 0x04;
        /// The peer refused access.
        NAK_ACCESS = 0x05;
        /// The peer failed.
        NAK_OPERATION = 0x06;
        /// A response could not be stored.
        RECEIVE_MEMORY = 0x08;
        /// A request's data could not be read.
        SEND_MEMORY = 0x09;
        /// A read's response has the wrong length.
        READ_LENGTH = 0x0a;
        /// A response is invalid.
        READ_RESPONSE = 0x0b;
        /// A window could not be bound.
        BIND = 0x0c;
        /// A region could not be registered.
        FAST_REGISTER = 0x0d;
        /// A key could not be invalidated.
        INVALIDATE = 0x0e;
        /// A completion could not be written.
        COMPLETION = 0x0f;
        /// A request is malformed.
        WQE_FORMAT = 0x11;
        /// A request names no address handle.
        ADDRESS_HANDLE = 0x13;
    }

    /// Why a queue pair's receiving side failed.
    pub struct ResponderFailure(u8) {
        /// It did not.
        NONE = 0x00;
        /// A message is longer than any may be.
        TOO_LONG = 0x01;
        /// A packet has the wrong length.
        PAYLOAD_LENGTH = 0x02;
        /// A message is longer than its receive.
        EXCEEDS_WQE = 0x03;
        /// A packet's opcode is out of order.
        OPCODE = 0x04;
        /// A write names no region.
        INVALID_KEY = 0x06;
        /// A write is not allowed.
        NO_PERMISSION = 0x08;
        /// A read reaches outside its region. The codes from `INVALID_KEY` to this are all about access.
        READ_RANGE = 0x0d;
        /// More reads and atomics have come than are answered at a time.
        TOO_MANY_READS = 0x0e;
        /// A packet's opcode is not known.
        UNSUPPORTED_OPCODE = 0x0f;
        /// An atomic is not aligned.
        UNALIGNED_ATOMIC = 0x10;
        /// A key could not be invalidated.
        INVALIDATE = 0x11;
        /// A message could not be stored.
        MEMORY = 0x12;
        /// The shared receive queue failed.
        SRQ = 0x13;
        /// A completion could not be written.
        COMPLETION = 0x14;
        /// A receive is malformed.
        WQE_FORMAT = 0x16;
    }

    /// What has failed in the function as a whole.
    pub struct FunctionFailure(u8) {
        /// The scheduler.
        SCHEDULER = 0x06;
        /// The cache of queue pair contexts.
        QP_CONTEXT = 0x07;
        /// The timers.
        TIMERS = 0x0b;
        /// The firmware has run out of something.
        EXHAUSTED = 0x81;
    }

    /// Why a completion queue failed.
    pub struct CqFailure(u8) {
        /// It had no room for a send's completion.
        SEND_OVERFLOW = 2;
        /// It could not be reached for a send's completion.
        SEND_LOAD = 3;
        /// It had no room for a receive's completion.
        RECEIVE_OVERFLOW = 5;
        /// It could not be reached for a receive's completion.
        RECEIVE_LOAD = 6;
    }
}

layouts! {
    /// What all those entries share.
    pub struct RingEntry[16, Little] {
        /// What it is.
        KIND: EntryKind = byte(0x00)[5:0];
        /// Set on the first pass over the ring, and flipped on each further one.
        PHASE: bool = byte(0x08)[0];
    }

    /// An armed queue has something to report.
    pub struct Notification[16, Little] {
        /// [`EntryKind::CQ`] or [`EntryKind::SRQ`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// On P7, what the next arming doorbell must carry.
        TOGGLE: u8 = byte(0x00)[7:6];
        /// For a shared receive queue, it has fallen below its limit.
        SRQ_LIMIT: bool = byte(0x01)[0];
        /// The low half of the handle that the queue was made with.
        HANDLE_LOW: u32 = word(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
        /// The high half.
        HANDLE_HIGH: u32 = word(0x0c);
    }

    /// A request's reply is complete.
    pub struct RequestDone[16, Little] {
        /// [`EntryKind::REQUEST_DONE`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// From the request.
        SEQUENCE: u16 = half(0x02);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
    }

    /// News from the firmware.
    pub struct AsyncEvent[16, Little] {
        /// [`EntryKind::ASYNC_EVENT`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// What happened.
        EVENT: AsyncEventKind = half(0x02);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
        /// For the link's status, whether it is up.
        LINK_UP: bool = word(0x0c)[0];
    }

    /// A command has ended.
    pub struct CommandEvent[16, Little] {
        /// [`EntryKind::COMMAND`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// How.
        STATUS: CommandStatus = byte(0x01);
        /// From the command.
        COOKIE: u16 = half(0x02);
        /// The object's number or key. For a query, the size of the answer.
        ID: u32 = word(0x04);
        /// For `QUERY_VERSION`, in its place, the firmware's version.
        FIRMWARE: [u8; 4] = bytes(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
        /// From the command.
        OPCODE: Opcode = byte(0x09);
        /// For `DESTROY_CQ`, how many notifications the queue has sent.
        NOTIFICATIONS: u16 = half(0x0c);
        /// For `QUERY_VERSION`, the interface's version.
        INTERFACE: [u8; 4] = bytes(0x0c);
    }

    /// A queue pair has entered the error state. With neither failure, it has taken its last shared
    /// receive.
    pub struct QpErrorEvent[16, Little] {
        /// [`EntryKind::COMMAND`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// What went wrong in sending.
        REQUESTER: RequesterFailure = byte(0x03);
        /// The queue pair.
        QPN: Qpn = word(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
        /// [`Opcode::QP_ERROR`].
        OPCODE: Opcode = byte(0x09);
        /// What went wrong in receiving.
        RESPONDER: ResponderFailure = byte(0x0b);
        /// How far the send queue got.
        SEND_CONSUMER: u16 = half(0x0c);
        /// How far the receive queue got.
        RECEIVE_CONSUMER: u16 = half(0x0e);
    }

    /// Something has failed that belongs to no one object.
    pub struct FunctionEvent[16, Little] {
        /// [`EntryKind::FUNCTION`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
        /// What.
        FAILURE: FunctionFailure = byte(0x09);
    }

    /// A completion queue has failed.
    pub struct CqErrorEvent[16, Little] {
        /// [`EntryKind::COMMAND`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// Why.
        FAILURE: CqFailure = byte(0x02);
        /// The queue.
        CQ: u32 = word(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
        /// [`Opcode::CQ_ERROR`].
        OPCODE: Opcode = byte(0x09);
    }
}
