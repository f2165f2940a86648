//! The entries of Ethernet rings.

use super::EntryKind;
use crate::{codes, layouts};

codes! {
    /// What a buffer descriptor is.
    pub struct BufferKind(u8) {
        /// A frame's first buffer with no options, or a later buffer.
        TRANSMIT = 0x00;
        /// A buffer for a received frame.
        RECEIVE = 0x04;
        /// A buffer for the rest of one.
        AGGREGATION = 0x06;
        /// A frame's first buffer, with [`TransmitOptions`] in the next entry.
        TRANSMIT_LONG = 0x10;
    }
}

layouts! {
    /// An entry of a transmit, receive or aggregation ring.
    pub struct BufferDescriptor[16, Little] {
        /// What it is.
        KIND: BufferKind = word(0x00)[5:0];
        /// When transmitting, it is the frame's last buffer.
        FRAME_END: bool = word(0x00)[6];
        /// In a frame's first buffer, a later frame's completion will cover it.
        NO_COMPLETION: bool = word(0x00)[7];
        /// In a frame's first buffer, how many entries the frame takes. Zero means 32.
        ENTRIES: u8 = word(0x00)[12:8];
        /// There too, the frame's length: 0 below 512, 1 below 1024, 2 below 2048, or else 3.
        LENGTH_HINT: u8 = word(0x00)[14:13];
        /// The buffer's size.
        LENGTH: u16 = word(0x00)[31:16];
        /// Comes back in the completion.
        OPAQUE: u32 = word(0x04);
        /// The buffer.
        ADDRESS: u64 = quad(0x08);
    }

    /// What the card does to a frame before it sends it.
    pub struct TransmitOptions[16, Little] {
        /// Fills in the TCP or UDP checksum.
        TRANSPORT_CHECKSUM: bool = word(0x00)[0];
        /// Fills in the IPv4 checksum.
        IP_CHECKSUM: bool = word(0x00)[1];
        /// Cuts a TCP segment into several, and fills in their checksums.
        SEGMENT: bool = word(0x00)[5];
        /// For that, the size of all headers, in units of two bytes.
        HEADER_HALVES: u16 = word(0x00)[24:16];
        /// And the most payload in each.
        SEGMENT_SIZE: u16 = word(0x04)[14:0];
        /// The tag to insert.
        VLAN_TAG: u16 = word(0x0c)[15:0];
        /// Its type: 0 for 0x88a8 and 1 for 0x8100.
        VLAN_PROTOCOL: u8 = word(0x0c)[18:16];
        /// Inserts the tag.
        INSERT_VLAN: bool = word(0x0c)[28];
    }

    /// Reports that a frame, and every one before it, has been sent.
    pub struct TransmitCompletion[16, Little] {
        /// [`EntryKind::TRANSMITTED`].
        KIND: EntryKind = byte(0x00)[5:0];
        /// The frame was not sent.
        FAILED: bool = byte(0x00)[6];
        /// From the frame's first buffer.
        OPAQUE: u32 = word(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = byte(0x08)[0];
    }

    /// Reports a received frame. [`FrameDetails`] follow, and then an [`AggregationCompletion`] for
    /// each further buffer.
    pub struct FrameCompletion[16, Little] {
        /// [`EntryKind::RECEIVED`].
        KIND: EntryKind = word(0x00)[5:0];
        /// How many bytes the first buffer got.
        LENGTH: u16 = word(0x00)[31:16];
        /// From that buffer.
        OPAQUE: u32 = word(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = word(0x08)[0];
        /// How many further buffers there are.
        AGGREGATIONS: u8 = word(0x08)[5:1];
    }

    /// The second entry for a received frame.
    pub struct FrameDetails[16, Little] {
        /// Whether a tag was stripped.
        HAS_VLAN: bool = word(0x00)[4];
        /// The tag.
        VLAN_TAG: u16 = half(0x04);
        /// Its EtherType.
        VLAN_PROTOCOL: u16 = half(0x06);
        /// Set on the first pass over the ring.
        PHASE: bool = word(0x08)[0];
        /// What is wrong with the frame.
        ERRORS: u16 = word(0x08)[15:1];
    }

    /// Reports a further buffer of a received frame.
    pub struct AggregationCompletion[16, Little] {
        /// [`EntryKind::AGGREGATED`].
        KIND: EntryKind = word(0x00)[5:0];
        /// How many bytes it got.
        LENGTH: u16 = word(0x00)[31:16];
        /// From the buffer.
        OPAQUE: u32 = word(0x04);
        /// Set on the first pass over the ring.
        PHASE: bool = word(0x08)[0];
    }
}
