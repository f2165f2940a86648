//! What all firmware requests and replies share.
//!
//! The card writes a reply to the address in the request. The reply's last byte becomes 1 once the
//! rest is there. Firmware may send a longer or shorter reply than is declared here: what is
//! missing, and that last byte, count as zero.

use crate::{codes, layouts};

/// In a request, no ring, or the function that sends it.
pub const NONE: u16 = 0xffff;
/// Marks a [`ShortRequest`].
pub const SHORT_SIGNATURE: u16 = 0x4321;

codes! {
    /// What a request asks for.
    pub struct RequestKind(u16) {
        /// [`super::VersionRequest`], answered by [`super::VersionReply`].
        VER_GET = 0x00;
        /// Frees everything that the function has: [`super::ResetRequest`].
        FUNC_RESET = 0x11;
        /// [`super::FunctionRequest`], answered by [`super::FunctionCapabilities`].
        FUNC_QCAPS = 0x15;
        /// [`super::FunctionRequest`], answered by [`super::FunctionSettings`].
        FUNC_QCFG = 0x16;
        /// [`super::ConfigureFunction`].
        FUNC_CFG = 0x17;
        /// The driver leaves: [`IdRequest`] with zero.
        FUNC_DRV_UNRGTR = 0x1a;
        /// [`super::RegisterDriver`].
        FUNC_DRV_RGTR = 0x1d;
        /// [`super::ConfigurePhy`].
        PORT_PHY_CFG = 0x20;
        /// Copies the port's counters to memory.
        PORT_QSTATS = 0x23;
        /// [`IdRequest`] with the port, answered by [`super::PhyState`].
        PORT_PHY_QCFG = 0x27;
        /// [`IdRequest`] with the port, answered by [`super::PhyCapabilities`].
        PORT_PHY_QCAPS = 0x2a;
        /// Lists the port's lights.
        PORT_LED_QCAPS = 0x2f;
        /// [`IdRequest`] with zero, answered by [`super::PortQueues`].
        QUEUE_QPORTCFG = 0x30;
        /// Asks how traffic classes can be mapped to priorities.
        QUEUE_DSCP_QCAPS = 0x3b;
        /// [`super::AllocateVnic`], answered by [`IdReply`].
        VNIC_ALLOC = 0x40;
        /// [`IdRequest`].
        VNIC_FREE = 0x41;
        /// [`super::ConfigureVnic`].
        VNIC_CFG = 0x42;
        /// Spreads received frames over rings.
        VNIC_RSS_CFG = 0x46;
        /// Says how frames are split between buffers.
        VNIC_PLCMODES_CFG = 0x48;
        /// [`IdRequest`] with zero, answered by [`super::VnicCapabilities`].
        VNIC_QCAPS = 0x4a;
        /// [`super::AllocateRing`], answered by [`IdReply`].
        RING_ALLOC = 0x50;
        /// [`super::FreeRing`].
        RING_FREE = 0x51;
        /// Sets how a ring's interrupts are delayed.
        RING_CMPL_RING_CFG_AGGINT_PARAMS = 0x53;
        /// Takes a table for spreading frames: a bare header, answered by [`IdReply`].
        VNIC_RSS_COS_LB_CTX_ALLOC = 0x70;
        /// [`IdRequest`].
        VNIC_RSS_COS_LB_CTX_FREE = 0x71;
        /// [`super::AllocateFilter`], answered by [`super::FilterReply`].
        CFA_L2_FILTER_ALLOC = 0x90;
        /// [`super::FreeFilter`].
        CFA_L2_FILTER_FREE = 0x91;
        /// [`super::SetReceiveMask`].
        CFA_L2_SET_RX_MASK = 0x93;
        /// [`super::AllocateStatistics`], answered by [`IdReply`].
        STAT_CTX_ALLOC = 0xb0;
        /// [`IdRequest`].
        STAT_CTX_FREE = 0xb1;
        /// Copies more of the port's counters to memory.
        PORT_QSTATS_EXT = 0xb4;
        /// Sets the clock for the firmware's logs.
        FW_SET_TIME = 0xc8;
        /// [`super::FunctionRequest`], answered by [`super::ResourceLimits`].
        FUNC_RESOURCE_QCAPS = 0x190;
        /// A bare header, answered by [`super::BackingStoreNeeds`].
        FUNC_BACKING_STORE_QCAPS = 0x192;
        /// [`super::ConfigureBackingStore`].
        FUNC_BACKING_STORE_CFG = 0x193;
        /// Describes the flash memory.
        NVM_GET_DEV_INFO = 0xfff6;
    }

    /// How a request ended.
    pub struct RequestStatus(u16) {
        /// It worked.
        OK = 0x00;
        /// It failed.
        FAILED = 0x01;
        /// A value is wrong.
        INVALID_PARAMETERS = 0x02;
        /// The function may not do that.
        ACCESS_DENIED = 0x03;
        /// Nothing is left to allocate.
        NO_RESOURCES = 0x04;
        /// A flag is wrong.
        INVALID_FLAGS = 0x05;
        /// A needed field is not marked as present.
        INVALID_ENABLES = 0x06;
        /// The firmware itself failed.
        FIRMWARE_ERROR = 0x0f;
        /// Try again later.
        BUSY = 0x10;
        /// The firmware does not know the request.
        NOT_SUPPORTED = 0xffff;
    }
}

layouts! {
    /// The start of every request.
    pub struct RequestHeader[16, Little] {
        /// What it asks for.
        KIND: RequestKind = half(0x00);
        /// A ring that gets a [`super::RequestDone`] after the reply, or [`NONE`].
        COMPLETION_RING: u16 = half(0x02);
        /// Comes back in the reply.
        SEQUENCE: u16 = half(0x04);
        /// The function that it is about: [`NONE`] for the sender.
        TARGET: u16 = half(0x06);
        /// Where the reply goes.
        REPLY_ADDRESS: u64 = quad(0x08);
    }

    /// Goes in the window in place of a request that lies in memory.
    pub struct ShortRequest[16, Little] {
        /// The same as in the request.
        KIND: RequestKind = half(0x00);
        /// [`SHORT_SIGNATURE`].
        SIGNATURE: u16 = half(0x02);
        /// Zero.
        TARGET: u16 = half(0x04);
        /// The request's size.
        LENGTH: u16 = half(0x06);
        /// Where it lies.
        ADDRESS: u64 = quad(0x08);
    }

    /// The start of every reply.
    pub struct ReplyHeader[8, Little] {
        /// How the request ended.
        STATUS: RequestStatus = half(0x00);
        /// The same as in the request.
        KIND: RequestKind = half(0x02);
        /// The same as in the request.
        SEQUENCE: u16 = half(0x04);
        /// The reply's size, up to and with the byte that marks it as complete.
        LENGTH: u16 = half(0x06);
    }

    /// A request that names one object, or nothing.
    pub struct IdRequest[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// The object.
        ID: u32 = word(0x10);
    }

    /// A reply that names a new object. One that has nothing to say, or reports an error, is this
    /// long too.
    pub struct IdReply[16, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// A VNIC or a statistics context.
        ID: u32 = word(0x08);
        /// A ring, or a table for spreading frames.
        SHORT_ID: u16 = half(0x08);
    }
}
