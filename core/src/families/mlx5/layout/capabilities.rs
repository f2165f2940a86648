//! The pages of `QUERY_HCA_CAP` and `SET_HCA_CAP`. Each follows the command's or the reply's head.

use crate::{codes, layouts};

/// The size of a page, of which these layouts describe the start.
pub const CAPABILITY_BYTES: usize = 0x1000;

codes! {
    /// A page. The modifier is twice this, and one more asks for what is in use instead of the
    /// most.
    pub struct CapabilityPage(u16) {
        /// [`Capabilities`].
        GENERAL = 0;
        /// [`EthernetCapabilities`].
        ETHERNET = 1;
        /// Which operations of each transport can wait for a missing page.
        PAGING = 2;
        /// [`AtomicCapabilities`].
        ATOMIC = 3;
        /// [`RoceCapabilities`].
        ROCE = 4;
        /// [`FlowCapabilities`].
        FLOW_TABLE = 7;
    }

    /// Which clocks can stamp a queue's CQEs.
    pub struct ClockFormats(u8) {
        /// The card's own.
        FREE_RUNNING = 0;
        /// Only the time of day.
        REAL_TIME = 1;
        /// Either.
        BOTH = 2;
    }
}

layouts! {
    /// What the function can do. Whatever has no bit set is off.
    pub struct Capabilities[0x100, Big] {
        /// Log2 of the most WQEs in a shared receive queue.
        LOG_MAX_SRQ_SIZE: u8 = byte(0x10);
        /// Log2 of the most blocks in a send queue, or WQEs in a receive queue.
        LOG_MAX_QP_SIZE: u8 = byte(0x11);
        /// Log2 of the number of queue pairs, the firmware's own included.
        LOG_MAX_QPS: u8 = word(0x10)[4:0];
        /// The same for shared receive queues.
        LOG_MAX_SRQS: u8 = word(0x14)[20:16];
        /// Log2 of the most entries in a completion queue.
        LOG_MAX_CQ_SIZE: u8 = byte(0x19);
        /// Log2 of the number of completion queues.
        LOG_MAX_CQS: u8 = word(0x18)[4:0];
        /// Log2 of the most entries in an event queue.
        LOG_MAX_EQ_SIZE: u8 = byte(0x1c);
        /// Log2 of the number of regions and windows.
        LOG_MAX_KEYS: u8 = word(0x1c)[21:16];
        /// Log2 of the number of event queues.
        LOG_MAX_EQS: u8 = word(0x1c)[3:0];
        /// How many keys may lie on one another.
        MAX_INDIRECTION: u8 = byte(0x20);
        /// Log2 of the most bytes in a region.
        LOG_MAX_REGION: u8 = word(0x20)[22:16];
        /// A UMR can change a page list past its first megabyte.
        LONG_UMR_OFFSETS: bool = word(0x20)[7];
        /// Log2 of the most entries in a list of other keys.
        LOG_MAX_KLMS: u8 = word(0x20)[5:0];
        /// Log2 of the reads and atomics that a queue pair has outstanding.
        LOG_MAX_INITIATOR_DEPTH: u8 = word(0x28)[21:16];
        /// Log2 of those that it answers at a time.
        LOG_MAX_RESPONDER_DEPTH: u8 = word(0x28)[5:0];
        /// The CPU's cache lines have 128 bytes.
        LONG_CACHE_LINES: bool = word(0x2c)[27];
        /// Log2 of an InfiniBand port's GIDs, less 3.
        LOG_GIDS: u16 = half(0x2e);
        /// Log2 of its P_Keys, less 7.
        LOG_PKEYS: u16 = half(0x32);
        /// An InfiniBand port is read by `QUERY_HCA_VPORT_CONTEXT`, and not by `MAD_IFC`.
        VIRTUAL_PORTS: bool = word(0x34)[29];
        /// It has [`FlowCapabilities`].
        FLOW_TABLES: bool = word(0x34)[25];
        /// The function manages the card's switch, and so has to name its own station address.
        SWITCH_MANAGER: bool = word(0x34)[24];
        /// InfiniBand's code for how long the card takes to acknowledge.
        ACK_DELAY: u8 = word(0x34)[20:16];
        /// Its port is on Ethernet, and not on InfiniBand.
        IS_ETHERNET: bool = word(0x34)[8];
        /// How many ports the function has.
        PORTS: u8 = byte(0x37);
        /// Log2 of the most bytes in a message.
        LOG_MAX_MESSAGE: u8 = word(0x38)[28:24];
        /// How many traffic classes an Ethernet port has.
        TRAFFIC_CLASSES: u8 = word(0x38)[19:16];
        /// One bit for each static rate.
        STATIC_RATES: u16 = half(0x3c);
        /// At 1, a queue with a user index has that in its CQEs in place of its SRQ's number.
        CQE_VERSION: u8 = word(0x3c)[3:0];
        /// A UMR cannot change a key's page size, so Linux creates each region with its pages.
        UMR_KEEPS_PAGE_SIZE: bool = word(0x40)[24];
        /// The fence that a UMR needs before it: 0 strong, 1 small, 2 none.
        UMR_FENCE: u8 = word(0x40)[21:20];
        /// Which signatures of a command count. Zero is none.
        CHECKSUMS: u8 = word(0x40)[15:14];
        /// It has [`EthernetCapabilities`].
        ETHERNET_OFFLOADS: bool = word(0x40)[3];
        /// It has [`RoceCapabilities`].
        ROCE: bool = word(0x40)[2];
        /// It has [`AtomicCapabilities`].
        ATOMICS: bool = word(0x40)[1];
        /// A completion queue can be told to overwrite its entries.
        CQ_OVERRUN_IGNORE: bool = word(0x44)[31];
        /// Completion queues can be resized.
        CQ_RESIZE: bool = word(0x44)[30];
        /// Their events can be delayed.
        CQ_MODERATION: bool = word(0x44)[29];
        /// It raises an event for a missing page.
        PAGE_FAULTS: bool = word(0x44)[24];
        /// A queue pair can be kept from its own multicasts.
        BLOCK_LOOPBACK: bool = word(0x44)[23];
        /// Connections can have alternate paths.
        MIGRATION: bool = word(0x44)[17];
        /// Memory windows, and invalidation.
        WINDOWS: bool = word(0x44)[14];
        /// Wrong Q_Keys are counted.
        QKEY_COUNTER: bool = word(0x44)[9];
        /// Wrong P_Keys are counted.
        PKEY_COUNTER: bool = word(0x44)[8];
        /// Extended reliable connections.
        XRC: bool = word(0x44)[3];
        /// Unreliable datagrams.
        UD: bool = word(0x44)[2];
        /// Unreliable connections.
        UC: bool = word(0x44)[1];
        /// Reliable connections.
        RC: bool = word(0x44)[0];
        /// A larger page of the CPU holds several UARs.
        SMALL_UARS: bool = word(0x48)[31];
        /// Log2 of the MiB of doorbell pages.
        LOG_UAR_AREA: u8 = word(0x48)[21:16];
        /// Log2 of the smallest page.
        LOG_MIN_PAGE: u8 = byte(0x4b);
        /// WQEs can be written to the doorbell.
        BLUEFLAME: bool = word(0x4c)[31];
        /// Log2 of the bytes in a BlueFlame register.
        LOG_BLUEFLAME_SIZE: u8 = word(0x4c)[20:16];
        /// The most bytes in a send's WQE.
        MAX_SEND_WQE: u16 = half(0x52);
        /// The most bytes in a receive's.
        MAX_RECEIVE_WQE: u16 = half(0x56);
        /// The most queue pairs in a multicast group.
        MAX_GROUP_MEMBERS: u32 = word(0x5c)[24:0];
        /// Log2 of the number of groups.
        LOG_MAX_GROUPS: u8 = byte(0x63);
        /// Log2 of the number of domains for Ethernet queues.
        LOG_MAX_TRANSPORT_DOMAINS: u8 = word(0x64)[28:24];
        /// Log2 of the number of protection domains.
        LOG_MAX_PDS: u8 = word(0x64)[20:16];
        /// Log2 of the number of XRC domains.
        LOG_MAX_XRCDS: u8 = word(0x64)[4:0];
        /// Log2 of the number of Ethernet receive queues.
        LOG_MAX_RQS: u8 = word(0x6c)[28:24];
        /// Log2 of the number of Ethernet send queues.
        LOG_MAX_SQS: u8 = word(0x6c)[20:16];
        /// Log2 of the number of destinations for frames.
        LOG_MAX_TIRS: u8 = word(0x6c)[12:8];
        /// Log2 of the number of sources of frames.
        LOG_MAX_TISES: u8 = word(0x6c)[4:0];
        /// Log2 of the number of plain shared receive queues.
        LOG_MAX_RMPS: u8 = word(0x70)[28:24];
        /// Log2 of the number of tables of receive queues.
        LOG_MAX_RQTS: u8 = word(0x70)[20:16];
        /// Log2 of the entries in one.
        LOG_MAX_RQT_SIZE: u8 = word(0x70)[12:8];
        /// Log2 of the most entries in an Ethernet work queue.
        LOG_MAX_WQ_SIZE: u8 = word(0x78)[4:0];
        /// Log2 of the VLANs that a port can list.
        LOG_MAX_VLANS: u8 = word(0x7c)[20:16];
        /// Log2 of the group addresses that it can list.
        LOG_MAX_MULTICAST_MACS: u8 = word(0x7c)[12:8];
        /// Log2 of the station addresses that it can list.
        LOG_MAX_UNICAST_MACS: u8 = word(0x7c)[4:0];
        /// Which clocks can stamp a send.
        SEND_CLOCKS: ClockFormats = word(0x88)[31:30];
        /// Log2 of the CPU's page size, less 12.
        LOG_UAR_PAGE: u16 = half(0x92);
        /// The rate of the card's clock.
        CLOCK_MHZ: u32 = word(0x98);
        /// The same, more exactly.
        CLOCK_KHZ: u32 = word(0x9c);
        /// With [`SMALL_UARS`](Self::SMALL_UARS), how many UARs one page of the CPU holds.
        UARS_PER_PAGE: u32 = word(0xa4);
        /// How many functions' ports can be joined in one device.
        JOINABLE_PORTS: u8 = byte(0xc2);
    }

    /// What the card does to Ethernet frames.
    pub struct EthernetCapabilities[0x10, Big] {
        /// It fills in and checks IP, TCP and UDP checksums.
        CHECKSUMS: bool = word(0x00)[31];
        /// It takes VLAN tags off.
        VLANS: bool = word(0x00)[30];
        /// A destination can refuse the function's own frames.
        LOOPBACK_CONTROL: bool = word(0x00)[23];
        /// Log2 of the most bytes in a TCP segment that it cuts up.
        LOG_MAX_LSO: u8 = word(0x00)[20:16];
        /// Which headers must be in the WQE: 0 Ethernet's, 1 as the port says, 2 none.
        INLINE_MODE: u8 = word(0x00)[13:12];
        /// Log2 of the queues that it spreads flows over.
        LOG_MAX_RSS_TABLE: u8 = word(0x00)[11:8];
    }

    /// Which atomics the card has.
    pub struct AtomicCapabilities[0x20, Big] {
        /// At 1, an atomic's result is in the CPU's byte order.
        HOST_ORDER: u8 = word(0x08)[31:30];
        /// That can be chosen.
        CAN_USE_HOST_ORDER: bool = word(0x08)[25];
        /// It has fetch-and-add.
        FETCH_ADD: bool = word(0x10)[1];
        /// It has compare-and-swap.
        COMPARE_SWAP: bool = word(0x10)[0];
        /// They can have eight bytes.
        EIGHT_BYTES: bool = word(0x14)[3];
    }

    /// How the card does RoCE.
    pub struct RoceCapabilities[0x20, Big] {
        /// Connections can have alternate paths.
        MIGRATION: bool = word(0x00)[31];
        /// Which clocks can stamp a queue pair's CQEs.
        CLOCKS: ClockFormats = word(0x00)[1:0];
        /// Bit 1 for IPv4, and bit 2 for IPv6.
        NETWORKS: u8 = word(0x10)[19:16];
        /// It has RoCE v2.
        V2: bool = word(0x10)[2];
        /// It has RoCE v1.
        V1: bool = word(0x10)[0];
        /// Where RoCE v2 packets go.
        UDP_PORT: u16 = half(0x16);
        /// The highest UDP port that they may come from.
        MAX_SOURCE_PORT: u16 = half(0x18);
        /// The lowest.
        MIN_SOURCE_PORT: u16 = half(0x1a);
        /// The size of the GID table.
        GIDS: u16 = half(0x1e);
    }

    /// What the flow tables for received frames can do.
    pub struct FlowCapabilities[0x80, Big] {
        /// There are such tables.
        SUPPORTED: bool = word(0x40)[31];
        /// `SET_FLOW_TABLE_ROOT` names the first. Otherwise it is the one of level zero.
        CHOOSES_ROOT: bool = word(0x40)[27];
        /// Log2 of the most entries in one.
        LOG_MAX_SIZE: u8 = word(0x44)[29:24];
        /// The highest level of one.
        MAX_LEVEL: u8 = byte(0x47);
    }
}
