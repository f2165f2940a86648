//! The mailboxes of bring-up.

use crate::{codes, layouts};

/// Each [`CmptKind`] has room for two to this power entries in the cMPT table.
pub const CMPT_SHIFT: u32 = 24;
/// The [`InitHca::VERSION`] that these layouts describe.
pub const INIT_HCA_VERSION: u8 = 2;
/// The first [`QueryFirmware::INTERFACE`] with `QUERY_PORT` and this form of `SET_PORT`.
pub const INTERFACE_REVISION: u16 = 3;
/// The operation modifier of `MOD_STAT_CFG` that reads a [`PortGuid`].
pub const READ_PORT_GUID: u8 = 2;

codes! {
    /// The quarters of the cMPT table, where the card keeps a key for each queue's buffer.
    pub struct CmptKind(u8) {
        /// Queue pairs.
        QP = 0;
        /// Shared receive queues.
        SRQ = 1;
        /// Completion queues.
        CQ = 2;
        /// Event queues.
        EQ = 3;
    }
}

layouts! {
    /// What `QUERY_FW` returns.
    pub struct QueryFirmware[0x100, Big] {
        /// The size of the firmware area, in pages of 4 KiB.
        AREA_PAGES: u16 = half(0x00);
        /// The version's first number.
        MAJOR: u16 = half(0x02);
        /// Its third.
        SUBMINOR: u16 = half(0x04);
        /// Its second.
        MINOR: u16 = half(0x06);
        /// The revision of the command interface.
        INTERFACE: u16 = half(0x0a);
        /// Log2 of the commands that may await their event.
        LOG_MAX_COMMANDS: u8 = byte(0x0f);
        /// The offset of the 64-bit register that lowers INTx.
        CLEAR_INTERRUPT: u64 = quad(0x20);
        /// Half the number of its BAR.
        CLEAR_INTERRUPT_BAR: u8 = byte(0x28)[7:6];
        /// The offset of the buffer that is zero until the card fails.
        ERROR_BUFFER: u64 = quad(0x30);
        /// Its size in words.
        ERROR_BUFFER_WORDS: u32 = word(0x38);
        /// Half the number of its BAR.
        ERROR_BUFFER_BAR: u8 = byte(0x3c)[7:6];
        /// The offset of the card's 64-bit clock.
        CLOCK: u64 = quad(0x50);
        /// Half the number of its BAR.
        CLOCK_BAR: u8 = byte(0x58)[7:6];
    }

    /// What `QUERY_DEV_CAP` returns. The lowest numbers of each kind are reserved for the firmware.
    pub struct QueryDevice[0x100, Big] {
        /// Log2 of the most WQEs in a shared receive queue.
        LOG_MAX_SRQ_SIZE: u8 = byte(0x10);
        /// Log2 of the most WQEs in a send or receive queue.
        LOG_MAX_QP_SIZE: u8 = byte(0x11);
        /// Log2 of the reserved queue pairs.
        LOG_RESERVED_QPS: u8 = byte(0x12)[3:0];
        /// Log2 of the most queue pairs.
        LOG_MAX_QPS: u8 = byte(0x13)[4:0];
        /// Log2 of the reserved shared receive queues.
        LOG_RESERVED_SRQS: u8 = byte(0x14)[7:4];
        /// Log2 of the most shared receive queues.
        LOG_MAX_SRQS: u8 = byte(0x15)[4:0];
        /// The reserved event queues. Zero leaves that to `LOG_RESERVED_EQS`.
        RESERVED_EQS: u8 = byte(0x18);
        /// Log2 of the most entries in a completion queue.
        LOG_MAX_CQ_SIZE: u8 = byte(0x19);
        /// Log2 of the reserved completion queues.
        LOG_RESERVED_CQS: u8 = byte(0x1a)[3:0];
        /// Log2 of the most completion queues.
        LOG_MAX_CQS: u8 = byte(0x1b)[4:0];
        /// Log2 of the most entries in an event queue, or zero if it is not reported.
        LOG_MAX_EQ_SIZE: u8 = byte(0x1c);
        /// Log2 of the most memory keys.
        LOG_MAX_MPTS: u8 = byte(0x1d)[5:0];
        /// Log2 of the reserved event queues. Those that ring in a reserved page are reserved too.
        LOG_RESERVED_EQS: u8 = byte(0x1e)[3:0];
        /// Log2 of the most event queues.
        LOG_MAX_EQS: u8 = byte(0x1f)[3:0];
        /// Log2 of the reserved page-list entries.
        LOG_RESERVED_MTTS: u8 = byte(0x20)[7:4];
        /// Log2 of the longest region.
        LOG_MAX_REGION: u8 = byte(0x21);
        /// Log2 of the reserved memory keys.
        LOG_RESERVED_MPTS: u8 = byte(0x22)[3:0];
        /// If not zero, the event queues shared by all functions.
        SYSTEM_EQS: u16 = half(0x26)[11:0];
        /// Log2 of the reads and atomics that a queue pair may have outstanding.
        LOG_MAX_INITIATOR_DEPTH: u8 = byte(0x29)[5:0];
        /// Log2 of those that it may serve.
        LOG_MAX_RESPONDER_DEPTH: u8 = byte(0x2b)[5:0];
        /// Receive-side scaling can use the Toeplitz hash.
        TOEPLITZ: bool = byte(0x2e)[4];
        /// Log2 of those that the whole card may serve.
        LOG_MAX_RESPONDER_TOTAL: u8 = byte(0x2f)[5:0];
        /// InfiniBand's code for the card's delay before an acknowledgement.
        ACK_DELAY: u8 = byte(0x35)[4:0];
        /// The number of ports.
        PORTS: u8 = byte(0x37)[3:0];
        /// Log2 of the longest message.
        LOG_MAX_MESSAGE: u8 = byte(0x38)[4:0];
        /// One bit for each static rate.
        STATIC_RATES: u16 = half(0x3c);
        /// Completion entries can carry the card's clock.
        TIMESTAMPS: bool = byte(0x3e)[7];
        /// Completion entries can have 64 bytes.
        CQE_64: bool = quad(0x40)[62];
        /// Event entries can have 64 bytes.
        EQE_64: bool = quad(0x40)[61];
        /// `SENSE_PORT` exists. ConnectX and ConnectX-2 have it without saying so.
        SENSES_PORTS: bool = quad(0x40)[55];
        /// The card has counter sets.
        COUNTERS: bool = quad(0x40)[48];
        /// The multicast table can steer frames for groups.
        STEERS_GROUPS: bool = quad(0x40)[42];
        /// The multicast table can steer frames for one station.
        STEERS_STATIONS: bool = quad(0x40)[41];
        /// Receive-side scaling can spread UDP.
        SPREADS_UDP: bool = quad(0x40)[40];
        /// RoCE.
        ROCE: bool = quad(0x40)[30];
        /// Multicast.
        MULTICAST: bool = quad(0x40)[21];
        /// An address vector's port can be checked.
        CHECK_AV_PORT: bool = quad(0x40)[20];
        /// Atomics.
        ATOMICS: bool = quad(0x40)[18];
        /// Automatic path migration.
        MIGRATION: bool = quad(0x40)[17];
        /// Memory windows.
        WINDOWS: bool = quad(0x40)[16];
        /// TCP segmentation on Ethernet.
        LSO: bool = quad(0x40)[15];
        /// One port may be InfiniBand while the other is Ethernet.
        MIXED_PORTS: bool = quad(0x40)[12];
        /// Wrong Q_Keys are counted.
        QKEY_COUNTER: bool = quad(0x40)[9];
        /// Wrong partition keys are counted.
        PKEY_COUNTER: bool = quad(0x40)[8];
        /// Shared receive queues.
        SRQ: bool = quad(0x40)[6];
        /// Extended reliable connections.
        XRC: bool = quad(0x40)[3];
        /// Datagrams.
        UD: bool = quad(0x40)[2];
        /// Unreliable connections.
        UC: bool = quad(0x40)[1];
        /// Reliable connections.
        RC: bool = quad(0x40)[0];
        /// The reserved doorbell pages.
        RESERVED_UARS: u8 = byte(0x48)[7:4];
        /// Log2 of the size of all doorbell pages, in MiB. The BlueFlame pages follow them.
        LOG_UAR_AREA: u8 = byte(0x49)[5:0];
        /// Log2 of the smallest page.
        LOG_MIN_PAGE: u8 = byte(0x4b);
        /// BlueFlame.
        BLUEFLAME: bool = byte(0x4c)[7];
        /// Log2 of a BlueFlame register's size. Its halves are used in turn.
        LOG_BLUEFLAME_SIZE: u8 = byte(0x4d)[4:0];
        /// Log2 of the BlueFlame registers in a page.
        LOG_BLUEFLAME_PER_PAGE: u8 = byte(0x4e)[5:0];
        /// The longest gather list.
        MAX_SEND_SGES: u8 = byte(0x51);
        /// The largest send WQE.
        MAX_SEND_WQE: u16 = half(0x52);
        /// The longest scatter list.
        MAX_RECEIVE_SGES: u8 = byte(0x55);
        /// The largest receive WQE.
        MAX_RECEIVE_WQE: u16 = half(0x56);
        /// Log2 of the most members of a multicast group, or zero if it is not reported.
        LOG_MAX_GROUP_MEMBERS: u8 = byte(0x61);
        /// The reserved multicast entries.
        RESERVED_GROUPS: u8 = byte(0x62)[3:0];
        /// Log2 of the most multicast entries.
        LOG_MAX_GROUPS: u8 = byte(0x63);
        /// The reserved protection domains.
        RESERVED_PDS: u8 = byte(0x64)[7:4];
        /// Log2 of the most protection domains.
        LOG_MAX_PDS: u8 = byte(0x65)[5:0];
        /// The reserved XRC domains.
        RESERVED_XRCDS: u8 = byte(0x66)[7:4];
        /// Log2 of the most XRC domains.
        LOG_MAX_XRCDS: u8 = byte(0x67)[4:0];
        /// The driver may mark a new completion queue's entries itself.
        DRIVER_MARKS_CQ: bool = word(0x70)[23];
        /// The size of an entry that remembers a peer's read or atomic.
        RDMARC_ENTRY: u16 = half(0x80);
        /// The size of a queue pair's context.
        QPC_ENTRY: u16 = half(0x82);
        /// The size of its auxiliary context.
        AUXC_ENTRY: u16 = half(0x84);
        /// The size of its alternate path's context.
        ALTC_ENTRY: u16 = half(0x86);
        /// The size of an event queue's context.
        EQC_ENTRY: u16 = half(0x88);
        /// The size of a completion queue's context.
        CQC_ENTRY: u16 = half(0x8a);
        /// The size of a shared receive queue's context.
        SRQC_ENTRY: u16 = half(0x8c);
        /// The size of a cMPT entry.
        CMPT_ENTRY: u16 = half(0x8e);
        /// The size of a page-list entry.
        MTT_ENTRY: u16 = half(0x90);
        /// The size of a memory key's entry.
        MPT_ENTRY: u16 = half(0x92);
        /// RoCE v2 beside v1.
        ROCE_V2: bool = word(0x94)[19];
        /// Fast registration.
        FAST_REGISTER: bool = word(0x94)[11];
        /// `RESERVED_LKEY` is valid.
        HAS_RESERVED_LKEY: bool = word(0x94)[10];
        /// Windows of type 2.
        TYPE_2_WINDOWS: bool = word(0x94)[9];
        /// Send with invalidate.
        REMOTE_INVALIDATE: bool = word(0x94)[7];
        /// Local invalidate.
        LOCAL_INVALIDATE: bool = word(0x94)[6];
        /// Windows of type 2 check the protection domain as well as the queue pair.
        TYPE_2B_WINDOWS: bool = word(0x94)[1];
        /// The key that stands for all bus addresses.
        RESERVED_LKEY: u32 = word(0x98);
        /// The most context memory, in bytes.
        MAX_ICM: u64 = quad(0xa0);
        /// Programs may map the page that has the clock. On most cards it also has a semaphore.
        SHOWS_CLOCK: bool = byte(0xc1)[7];
    }

    /// What `QUERY_PORT` returns.
    pub struct QueryPort[0x100, Big] {
        /// The link is up.
        LINK_UP: bool = byte(0x00)[7];
        /// The driver should sense what the port is cabled to.
        WANTS_SENSING: bool = byte(0x00)[4];
        /// Where nothing else decides, the port should be Ethernet.
        PREFERS_ETHERNET: bool = byte(0x00)[3];
        /// The port can be Ethernet.
        ETHERNET: bool = byte(0x00)[1];
        /// The port can be InfiniBand.
        INFINIBAND: bool = byte(0x00)[0];
        /// InfiniBand's code for the largest MTU.
        MTU: u8 = byte(0x01)[3:0];
        /// The largest Ethernet MTU.
        ETHERNET_MTU: u16 = half(0x02);
        /// The code of an Ethernet link's speed. Bits 7 and 4 are not part of it.
        SPEED: u8 = byte(0x05);
        /// InfiniBand's mask of link widths.
        WIDTHS: u8 = byte(0x06)[3:0];
        /// Log2 of the number of GIDs.
        LOG_GIDS: u8 = byte(0x07)[7:4];
        /// Log2 of the number of partition keys.
        LOG_PKEYS: u8 = byte(0x07)[3:0];
        /// On Ethernet, log2 of the number of VLANs.
        LOG_VLANS: u8 = byte(0x0a)[7:4];
        /// On Ethernet, log2 of the number of addresses.
        LOG_MACS: u8 = byte(0x0a)[3:0];
        /// The number of data lanes.
        MAX_VLS: u8 = byte(0x0b)[3:0];
        /// The Ethernet address.
        MAC: [u8; 6] = bytes(0x12);
    }

    /// The mailbox of `MOD_STAT_CFG`.
    pub struct StaticConfig[0x100, Big] {
        /// Whether `LOG_PAGE_SIZE` is given.
        SET_PAGE_SIZE: bool = byte(0x02)[0];
        /// Log2 of the smallest page, less 12.
        LOG_PAGE_SIZE: u8 = byte(0x03);
    }

    /// What `MOD_STAT_CFG` returns for [`READ_PORT_GUID`]. The input modifier is the port times 256.
    pub struct PortGuid[0x100, Big] {
        /// The upper half.
        HIGH: u32 = word(0x14);
        /// The lower half.
        LOW: u32 = word(0x1c);
    }

    /// The mailbox of `INIT_HCA`. Bases are addresses in context memory, aligned to their table's
    /// size. Where a count shares a base's low bits, set the base first, and mask it when reading.
    pub struct InitHca[0x200, Big] {
        /// [`INIT_HCA_VERSION`].
        VERSION: u8 = byte(0x00);
        /// In `QUERY_HCA`'s answer, the rate of the card's clock.
        CLOCK_MHZ: u16 = half(0x0c);
        /// Log2 of the CPU's cache line, less 4.
        LOG_CACHE_LINE: u8 = byte(0x0e)[7:5];
        /// Whether that is given.
        HAS_CACHE_LINE: bool = byte(0x0e)[4];
        /// Enables counter sets.
        COUNTERS: bool = word(0x14)[4];
        /// Enables checksums for IP over InfiniBand.
        IPOIB_CHECKSUMS: bool = word(0x14)[3];
        /// The CPU is big-endian, and so are the numbers that atomics work on.
        BIG_ENDIAN_HOST: bool = word(0x14)[1];
        /// An address vector's port must be its queue pair's.
        CHECK_AV_PORT: bool = word(0x14)[0];
        /// The queue pair contexts.
        QPC_BASE: u64 = quad(0x30);
        /// Log2 of their number.
        LOG_QPS: u8 = byte(0x37)[4:0];
        /// The shared receive queue contexts.
        SRQC_BASE: u64 = quad(0x48);
        /// Log2 of their number.
        LOG_SRQS: u8 = byte(0x4f)[4:0];
        /// The completion queue contexts.
        CQC_BASE: u64 = quad(0x50);
        /// Log2 of their number.
        LOG_CQS: u8 = byte(0x57)[4:0];
        /// Completion entries have 64 bytes.
        CQE_64: bool = word(0x58)[30];
        /// Event entries have 64 bytes.
        EQE_64: bool = word(0x58)[29];
        /// The alternate path contexts, one for each queue pair.
        ALTC_BASE: u64 = quad(0x60);
        /// The auxiliary contexts, one for each queue pair.
        AUXC_BASE: u64 = quad(0x70);
        /// Where `LOG_EQS` has all its bits set, their number.
        SYSTEM_EQS: u16 = half(0x8a)[11:0];
        /// The event queue contexts.
        EQC_BASE: u64 = quad(0x80);
        /// Log2 of their number.
        LOG_EQS: u8 = byte(0x87)[4:0];
        /// The entries that remember peers' reads and atomics.
        RDMARC_BASE: u64 = quad(0x90);
        /// Log2 of their number for each queue pair.
        LOG_RDMARC_PER_QP: u8 = byte(0x97)[2:0];
        /// The multicast table.
        MULTICAST_BASE: u64 = quad(0xc0);
        /// Log2 of an entry's size.
        LOG_MULTICAST_ENTRY: u8 = byte(0xd3)[4:0];
        /// Log2 of the entries that hashes reach. The rest are for chains.
        LOG_MULTICAST_HASH: u8 = byte(0xd7)[4:0];
        /// The multicast table also steers frames ("B0" steering).
        STEERS_FRAMES: bool = byte(0xd8)[3];
        /// Log2 of all entries.
        LOG_MULTICAST_TABLE: u8 = byte(0xdb)[4:0];
        /// The memory protection table.
        MPT_BASE: u64 = quad(0xf0);
        /// Enables memory windows.
        WINDOWS: bool = byte(0xf8)[7];
        /// Log2 of the number of memory keys.
        LOG_MPTS: u8 = byte(0xfb)[5:0];
        /// The memory translation table.
        MTT_BASE: u64 = quad(0x100);
        /// The cMPT table.
        CMPT_BASE: u64 = quad(0x108);
        /// Log2 of the number of doorbell pages.
        LOG_UARS: u8 = byte(0x12a);
        /// Log2 of a doorbell page's size, less 12.
        LOG_UAR_PAGE: u8 = byte(0x12b);
    }

    /// The mailbox of `SET_PORT` for an InfiniBand port.
    pub struct SetPort[0x100, Big] {
        /// Whether `MTU` is given.
        SET_MTU: bool = word(0x00)[22];
        /// Whether `VLS` is given.
        SET_VLS: bool = word(0x00)[21];
        /// InfiniBand's code for the largest MTU.
        MTU: u8 = word(0x00)[15:12];
        /// The number of data lanes.
        VLS: u8 = word(0x00)[7:4];
        /// Clears the count of wrong Q_Keys.
        RESET_QKEY_VIOLATIONS: bool = word(0x00)[0];
        /// The port's whole capability mask.
        CAPABILITIES: u32 = word(0x04);
    }
}
