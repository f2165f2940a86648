//! Commands about completion queues, shared receive queues, keys and addresses.

use super::{AnswerHeader, CommandHeader, CompactPaging, PageSize};
use crate::{Gid, Lkey, codes, layouts};

/// The key that names all memory by bus address, on a queue pair that allows it.
pub const RESERVED_LKEY: Lkey = Lkey(u32::MAX);

codes! {
    /// What a key is for.
    pub struct KeyKind(u8) {
        /// A region.
        REGION = 0;
        /// A region of bus addresses, or one that requests register.
        PHYSICAL_REGION = 1;
        /// A window of type 1.
        WINDOW_1 = 2;
        /// A window of type 2A.
        WINDOW_2A = 3;
        /// A window of type 2B.
        WINDOW_2B = 4;
    }

    /// How RoCE packets are carried.
    pub struct Network(u8) {
        /// Straight over Ethernet.
        V1 = 0;
        /// Over UDP and IPv4.
        V2_IPV4 = 2;
        /// Over UDP and IPv6.
        V2_IPV6 = 3;
    }
}

layouts! {
    /// Makes a completion queue, whose ring must be zeroed.
    pub struct CreateCq[56, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// Lets the card overwrite entries that have not been consumed.
        IGNORE_OVERFLOW: bool = half(0x02)[0];
        /// What its notifications carry.
        HANDLE: u64 = quad(0x10);
        /// How the ring is paged.
        PAGING: CompactPaging = bytes(0x18);
        /// The ring that it notifies.
        NOTIFICATION_RING: u16 = word(0x1c)[11:0];
        /// The page that may ring for it.
        DOORBELL_PAGE: u32 = word(0x20);
        /// The ring's size. One entry stays free.
        ENTRIES: u32 = word(0x24);
        /// The ring, or its page list.
        ADDRESS: u64 = quad(0x28);
    }

    /// Moves a completion queue to a new ring. The old one ends with a cut-off entry.
    pub struct ResizeCq[40, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// The queue.
        CQ: u32 = word(0x10);
        /// How many levels of page list there are.
        LEVELS: u8 = word(0x14)[1:0];
        /// The size of a page.
        PAGE_SIZE: PageSize = word(0x14)[4:2];
        /// The new ring's size.
        ENTRIES: u32 = word(0x14)[28:5];
        /// The new ring, or its page list.
        ADDRESS: u64 = quad(0x18);
    }

    /// Makes a shared receive queue. Requests enter its ring in order, and a tag names each.
    pub struct CreateSrq[56, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// What its notifications carry.
        HANDLE: u64 = quad(0x10);
        /// How the ring is paged.
        PAGING: CompactPaging = bytes(0x18);
        /// The ring that it notifies.
        NOTIFICATION_RING: u16 = half(0x1a)[11:0];
        /// The ring's size. One entry stays free.
        ENTRIES: u16 = half(0x1c);
        /// The page that may ring for it.
        DOORBELL_PAGE: u32 = word(0x20);
        /// Its protection domain.
        PD: u32 = word(0x24);
        /// The ring, or its page list.
        ADDRESS: u64 = quad(0x28);
    }

    /// A shared receive queue's state.
    pub struct SrqAnswer[32, Little] {
        /// What every answer starts with.
        HEADER: AnswerHeader = bytes(0x00);
        /// The queue.
        SRQ: u32 = word(0x08);
        /// The limit that it is armed with, or zero.
        LIMIT: u16 = half(0x0c);
    }

    /// Takes a key, which comes back in the event. Its low byte may be changed if the driver owns
    /// it.
    pub struct AllocateKey[32, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// Comes back in the completion of a receive that invalidates the key.
        HANDLE: u64 = quad(0x10);
        /// What it is for.
        KIND: KeyKind = byte(0x18)[3:0];
        /// Whether requests may choose the low byte.
        DRIVER_OWNS_TAG: bool = byte(0x19)[5];
        /// Its protection domain.
        PD: u32 = word(0x1c);
    }

    /// Frees a key, and with it the region.
    pub struct DeallocateKey[24, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// What it was for.
        KIND: KeyKind = byte(0x10)[3:0];
        /// The key.
        KEY: u32 = word(0x14);
    }

    /// What a region or a window allows.
    pub struct RegionAccess[1, Little] {
        /// Receives and reads into it.
        LOCAL_WRITE: bool = byte(0x00)[0];
        /// Reads by a peer.
        REMOTE_READ: bool = byte(0x00)[1];
        /// Writes by a peer.
        REMOTE_WRITE: bool = byte(0x00)[2];
        /// Atomics by a peer.
        REMOTE_ATOMIC: bool = byte(0x00)[3];
        /// Windows onto it.
        BIND: bool = byte(0x00)[4];
        /// Its addresses start at zero.
        ZERO_BASED: bool = byte(0x00)[5];
    }

    /// Gives a key its memory. With no list, no address and a length of all ones, addresses are bus
    /// addresses.
    pub struct RegisterRegion[56, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// Takes a key too, which comes back in the event.
        ALLOCATE: bool = half(0x02)[0];
        /// How many levels of page list there are.
        LEVELS: u8 = byte(0x10)[1:0];
        /// The logarithm of the size of the region's pages.
        PAGE_SHIFT: u8 = byte(0x10)[6:2];
        /// What it allows.
        ACCESS: RegionAccess = bytes(0x11);
        /// The logarithm of the size of a list's pages.
        LIST_PAGE_SHIFT: u8 = half(0x12)[4:0];
        /// The key, or with `ALLOCATE` the protection domain.
        KEY: u32 = word(0x14);
        /// The only page, or the page list.
        ADDRESS: u64 = quad(0x18);
        /// The region's first address. Its offset in a page is that in the first page.
        START: u64 = quad(0x20);
        /// Its length.
        LENGTH: u64 = quad(0x28);
    }

    /// Adds a source address, whose index comes back in the event, or changes one.
    pub struct SetGid[48, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// The address, last byte first.
        REVERSED_GID: [u8; 16] = bytes(0x10);
        /// The station address, with the bytes of each pair exchanged.
        SWAPPED_MAC: [u8; 6] = bytes(0x20);
        /// The VLAN.
        VLAN: u16 = half(0x26)[11:0];
        /// The tag's type: 0 for 0x88a8 and 1 for 0x8100.
        VLAN_PROTOCOL: u8 = half(0x26)[14:12];
        /// Whether packets carry a tag.
        TAGGED: bool = half(0x26)[15];
        /// When changing an address, its index.
        INDEX: u16 = half(0x2a);
    }

    /// Makes an address handle, whose number comes back in the event.
    pub struct CreateAh[64, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// For the driver's use.
        HANDLE: u64 = quad(0x10);
        /// The destination.
        DGID: Gid = bytes(0x18);
        /// How packets are carried.
        NETWORK: Network = byte(0x28);
        /// How many routers they may pass.
        HOP_LIMIT: u8 = byte(0x29);
        /// The source address.
        SGID_INDEX: u16 = half(0x2a);
        /// The flow label.
        FLOW_LABEL: u32 = word(0x2c)[19:0];
        /// All ones: the VLAN is that of the source address.
        VLAN: u16 = word(0x2c)[31:20];
        /// Its protection domain.
        PD: u32 = word(0x30);
        /// The next station.
        DMAC: [u8; 6] = bytes(0x38);
        /// The traffic class.
        TRAFFIC_CLASS: u8 = byte(0x3e);
    }
}
