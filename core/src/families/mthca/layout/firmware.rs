//! The mailboxes of bring-up. Context memory is the card's own on Tavor, and lent pages on Arbel.

use crate::{Guid, layouts};

layouts! {
    /// What `QUERY_FW` returns. Registers' addresses count modulo the register BAR's size.
    pub struct QueryFirmware[0x100, Big] {
        /// On Arbel, the size of the firmware area, in pages of 4 KiB.
        AREA_PAGES: u16 = half(0x00);
        /// The version's first number.
        MAJOR: u16 = half(0x02);
        /// Its third.
        SUBMINOR: u16 = half(0x04);
        /// Its second.
        MINOR: u16 = half(0x06);
        /// Log2 of the commands that may await their event.
        LOG_MAX_COMMANDS: u8 = byte(0x0f);
        /// Commands can also be posted through a doorbell page.
        COMMAND_DOORBELLS: bool = word(0x10)[0];
        /// On Tavor, where the firmware starts in the card's memory. The tables lie below.
        TAVOR_START: u64 = quad(0x20);
        /// On Tavor, its last byte.
        TAVOR_END: u64 = quad(0x28);
        /// On Arbel, the 64-bit register that lowers INTx.
        ARBEL_CLEAR_INTERRUPT: u64 = quad(0x20);
        /// The buffer that is zero until the card fails.
        ERROR_BUFFER: u64 = quad(0x30);
        /// Its size in words.
        ERROR_BUFFER_WORDS: u32 = word(0x38);
        /// On Arbel, the 64-bit register that arms the event queues whose bits are written.
        ARBEL_EQ_ARM: u64 = quad(0x40);
        /// On Arbel, the first event queue's consumer register.
        ARBEL_EQ_CONSUMER: u64 = quad(0x48);
    }

    /// What `QUERY_DDR` and `ENABLE_LAM` return.
    pub struct QueryMemory[0x100, Big] {
        /// The first address of the card's own memory.
        START: u64 = quad(0x00);
        /// The last.
        END: u64 = quad(0x08);
        /// No BAR shows it.
        HIDDEN: bool = byte(0x13)[4];
    }

    /// The start of what `QUERY_ADAPTER` returns on Tavor.
    pub struct TavorAdapter[12, Big] {
        /// The PCI vendor number.
        VENDOR: u32 = word(0x00);
        /// The PCI device number.
        DEVICE: u32 = word(0x04);
        /// The chip's revision.
        REVISION: u32 = word(0x08);
    }

    /// What `QUERY_DEV_CAP` returns. The lowest numbers of each kind are reserved for the firmware.
    pub struct QueryDevice[0x100, Big] {
        /// Log2 of the most WQEs in a shared receive queue. Tavor takes one fewer.
        LOG_MAX_SRQ_SIZE: u8 = byte(0x10);
        /// Log2 of the most WQEs in a send or receive queue. Tavor takes one fewer.
        LOG_MAX_QP_SIZE: u8 = byte(0x11);
        /// Log2 of the reserved queue pairs.
        LOG_RESERVED_QPS: u8 = byte(0x12)[3:0];
        /// Log2 of the most queue pairs.
        LOG_MAX_QPS: u8 = byte(0x13)[4:0];
        /// Log2 of the reserved shared receive queues.
        LOG_RESERVED_SRQS: u8 = byte(0x14)[7:4];
        /// Log2 of the most shared receive queues.
        LOG_MAX_SRQS: u8 = byte(0x15)[4:0];
        /// Log2 of the most entries in a completion queue.
        LOG_MAX_CQ_SIZE: u8 = byte(0x19);
        /// Log2 of the reserved completion queues.
        LOG_RESERVED_CQS: u8 = byte(0x1a)[3:0];
        /// Log2 of the most completion queues.
        LOG_MAX_CQS: u8 = byte(0x1b)[4:0];
        /// Log2 of the most memory keys.
        LOG_MAX_MPTS: u8 = byte(0x1d)[5:0];
        /// Log2 of the reserved event queues.
        LOG_RESERVED_EQS: u8 = byte(0x1e)[3:0];
        /// Log2 of the most event queues.
        LOG_MAX_EQS: u8 = byte(0x1f)[2:0];
        /// Log2 of the reserved page-list segments on Tavor, and entries on Arbel.
        LOG_RESERVED_MTTS: u8 = byte(0x20)[7:4];
        /// Log2 of the longest region.
        LOG_MAX_REGION: u8 = byte(0x21);
        /// Log2 of the reserved memory keys.
        LOG_RESERVED_MPTS: u8 = byte(0x22)[3:0];
        /// Log2 of the most page-list segments.
        LOG_MAX_MTT_SEGMENTS: u8 = byte(0x23)[5:0];
        /// On Tavor, log2 of the most address vectors in the card's memory.
        LOG_MAX_ADDRESS_VECTORS: u8 = byte(0x27)[5:0];
        /// Log2 of the reads and atomics that a queue pair may have outstanding.
        LOG_MAX_INITIATOR_DEPTH: u8 = byte(0x29)[5:0];
        /// Log2 of those that it may serve.
        LOG_MAX_RESPONDER_DEPTH: u8 = byte(0x2b)[5:0];
        /// Log2 of those that the whole card may serve.
        LOG_MAX_RESPONDER_TOTAL: u8 = byte(0x2f)[5:0];
        /// InfiniBand's code for the card's delay before an acknowledgement.
        ACK_DELAY: u8 = byte(0x35)[4:0];
        /// InfiniBand's code for the largest MTU.
        MTU: u8 = byte(0x36)[7:4];
        /// InfiniBand's mask of link widths.
        WIDTHS: u8 = byte(0x36)[3:0];
        /// The number of data lanes.
        MAX_VLS: u8 = byte(0x37)[7:4];
        /// The number of ports.
        PORTS: u8 = byte(0x37)[3:0];
        /// Log2 of the number of GIDs of a port.
        LOG_GIDS: u8 = byte(0x3b)[3:0];
        /// One bit for each static rate. Old firmware gives none.
        STATIC_RATES: u16 = half(0x3c);
        /// Log2 of the number of partition keys of a port.
        LOG_PKEYS: u8 = byte(0x3f)[3:0];
        /// Multicast.
        MULTICAST: bool = word(0x44)[21];
        /// An address vector's port can be checked.
        CHECK_AV_PORT: bool = word(0x44)[20];
        /// Atomics.
        ATOMICS: bool = word(0x44)[18];
        /// Automatic path migration.
        MIGRATION: bool = word(0x44)[17];
        /// Memory windows.
        WINDOWS: bool = word(0x44)[16];
        /// Wrong Q_Keys are counted.
        QKEY_COUNTER: bool = word(0x44)[9];
        /// Wrong partition keys are counted.
        PKEY_COUNTER: bool = word(0x44)[8];
        /// Checksums for IP over InfiniBand.
        IPOIB_CHECKSUMS: bool = word(0x44)[7];
        /// Shared receive queues.
        SRQ: bool = word(0x44)[6];
        /// Datagrams.
        UD: bool = word(0x44)[2];
        /// Unreliable connections.
        UC: bool = word(0x44)[1];
        /// Reliable connections.
        RC: bool = word(0x44)[0];
        /// The reserved doorbell pages. Linux also leaves the next one alone.
        RESERVED_UARS: u8 = byte(0x48)[7:4];
        /// Log2 of the size of all doorbell pages, in MiB.
        LOG_UAR_AREA: u8 = byte(0x49)[5:0];
        /// Log2 of the smallest page.
        LOG_MIN_PAGE: u8 = byte(0x4b);
        /// The longest gather list, and on Tavor scatter list.
        MAX_SEND_SGES: u8 = byte(0x51);
        /// The largest send WQE, and on Tavor receive WQE.
        MAX_SEND_WQE: u16 = half(0x52);
        /// On Arbel, the longest scatter list.
        MAX_RECEIVE_SGES: u8 = byte(0x55);
        /// On Arbel, the largest receive WQE.
        MAX_RECEIVE_WQE: u16 = half(0x56);
        /// Log2 of the most members of a multicast group.
        LOG_MAX_GROUP_MEMBERS: u8 = byte(0x61);
        /// The reserved multicast entries.
        RESERVED_GROUPS: u8 = byte(0x62)[3:0];
        /// Log2 of the most multicast entries.
        LOG_MAX_GROUPS: u8 = byte(0x63);
        /// The reserved protection domains.
        RESERVED_PDS: u8 = byte(0x64)[7:4];
        /// Log2 of the most protection domains.
        LOG_MAX_PDS: u8 = byte(0x65)[5:0];
        /// The size of a reliable datagram's end-to-end context.
        EEC_ENTRY: u16 = half(0x80);
        /// The size of a queue pair's context.
        QPC_ENTRY: u16 = half(0x82);
        /// The size of an extended end-to-end context.
        EEEC_ENTRY: u16 = half(0x84);
        /// The size of a queue pair's extended context.
        EQPC_ENTRY: u16 = half(0x86);
        /// The size of an event queue's context.
        EQC_ENTRY: u16 = half(0x88);
        /// The size of a completion queue's context.
        CQC_ENTRY: u16 = half(0x8a);
        /// The size of a shared receive queue's context.
        SRQC_ENTRY: u16 = half(0x8c);
        /// The size of a doorbell page's scratch entry.
        UAR_SCRATCH_ENTRY: u16 = half(0x8e);
        /// On Arbel, the size of a page-list entry.
        MTT_ENTRY: u16 = half(0x90);
        /// On Arbel, the size of a memory key's entry. Tavor's is that of the layout.
        MPT_ENTRY: u16 = half(0x92);
        /// On Arbel, the card does not work without memory of its own.
        NEEDS_ATTACHED_MEMORY: bool = byte(0x9f)[0];
        /// On Arbel, the most context memory, in bytes.
        MAX_ICM: u64 = quad(0xa0);
    }

    /// The mailbox of `INIT_HCA`. Bases are addresses in context memory, aligned to their table's
    /// size. Where a count shares a base's low bits, set the base first, and mask it when reading.
    pub struct InitHca[0x200, Big] {
        /// On Sinai, bit 23 of every [`Mpt::KEY`](super::Mpt::KEY) repeats bit 3, which is faster.
        SINAI_KEYS: bool = word(0x0c)[0];
        /// All set to enable checksums for IP over InfiniBand.
        IPOIB_CHECKSUMS: u8 = word(0x14)[5:3];
        /// The CPU is big-endian, and so are the numbers that atomics work on.
        BIG_ENDIAN_HOST: bool = word(0x14)[1];
        /// An address vector's port must be its queue pair's.
        CHECK_AV_PORT: bool = word(0x14)[0];
        /// The queue pair contexts.
        QPC_BASE: u64 = quad(0x30);
        /// Log2 of their number.
        LOG_QPS: u8 = byte(0x37)[4:0];
        /// The end-to-end contexts, which only reliable datagrams use.
        EEC_BASE: u64 = quad(0x40);
        /// Log2 of their number.
        LOG_EECS: u8 = byte(0x47)[4:0];
        /// The shared receive queue contexts.
        SRQC_BASE: u64 = quad(0x48);
        /// Log2 of their number.
        LOG_SRQS: u8 = byte(0x4f)[4:0];
        /// The completion queue contexts.
        CQC_BASE: u64 = quad(0x50);
        /// Log2 of their number.
        LOG_CQS: u8 = byte(0x57)[4:0];
        /// The extended contexts, one for each queue pair.
        EQPC_BASE: u64 = quad(0x60);
        /// The extended end-to-end contexts.
        EEEC_BASE: u64 = quad(0x70);
        /// The event queue contexts.
        EQC_BASE: u64 = quad(0x80);
        /// Log2 of their number.
        LOG_EQS: u8 = byte(0x87)[4:0];
        /// The entries that remember peers' reads and atomics.
        RDB_BASE: u64 = quad(0x90);
        /// The multicast table.
        MULTICAST_BASE: u64 = quad(0xc0);
        /// Log2 of an entry's size.
        LOG_MULTICAST_ENTRY: u8 = byte(0xd3)[4:0];
        /// How many entries hashes reach, a power of two. The rest are for chains.
        MULTICAST_HASH_SIZE: u16 = half(0xd6);
        /// Log2 of all entries.
        LOG_MULTICAST_TABLE: u8 = byte(0xdb)[4:0];
        /// The memory protection table.
        MPT_BASE: u64 = quad(0xf0);
        /// On Tavor, log2 of a page-list segment's size in bytes, less 6.
        LOG_MTT_SEGMENT: u8 = byte(0xf9);
        /// Log2 of the number of memory keys.
        LOG_MPTS: u8 = byte(0xfb)[5:0];
        /// The memory translation table.
        MTT_BASE: u64 = quad(0x100);
        /// On Arbel, log2 of the size of a doorbell page's context, less 12.
        LOG_UAR_CONTEXT: u8 = byte(0x129);
        /// On Arbel, log2 of the number of doorbell pages.
        LOG_UARS: u8 = byte(0x12a);
        /// Log2 of a doorbell page's size, less 12.
        LOG_UAR_PAGE: u8 = byte(0x12b);
        /// The scratch entries, one for each doorbell page.
        UAR_SCRATCH_BASE: u64 = quad(0x130);
        /// On Arbel, the doorbell pages' contexts, which hold the doorbell records.
        UAR_CONTEXT_BASE: u64 = quad(0x138);
    }

    /// The mailbox of `INIT_PORT`, whose input modifier is the port.
    pub struct InitPort[0x38, Big] {
        /// Whether `SYSTEM_GUID` is given.
        SET_SYSTEM_GUID: bool = word(0x00)[18];
        /// Whether `NODE_GUID` is given.
        SET_NODE_GUID: bool = word(0x00)[17];
        /// Whether `PORT_GUID` is given.
        SET_PORT_GUID: bool = word(0x00)[16];
        /// InfiniBand's code for the largest MTU.
        MTU: u8 = word(0x00)[15:12];
        /// InfiniBand's mask of link widths.
        WIDTHS: u8 = word(0x00)[11:8];
        /// The number of data lanes.
        VLS: u8 = word(0x00)[7:4];
        /// The number of GIDs.
        GIDS: u16 = half(0x06);
        /// The number of partition keys.
        PKEYS: u16 = half(0x0a);
        /// The port's identifier.
        PORT_GUID: Guid = quad(0x10);
        /// The card's.
        NODE_GUID: Guid = quad(0x18);
        /// The whole system's.
        SYSTEM_GUID: Guid = quad(0x20);
    }

    /// The mailbox of `SET_PORT`, whose input modifier is the port.
    pub struct SetPort[0x40, Big] {
        /// Whether `SYSTEM_GUID` is given.
        SET_SYSTEM_GUID: bool = word(0x00)[18];
        /// Clears the count of wrong Q_Keys.
        RESET_QKEY_VIOLATIONS: bool = word(0x00)[0];
        /// The port's whole capability mask.
        CAPABILITIES: u32 = word(0x04);
        /// The whole system's identifier.
        SYSTEM_GUID: Guid = quad(0x08);
    }
}
