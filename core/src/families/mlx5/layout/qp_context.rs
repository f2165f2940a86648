//! A queue pair's context.

use super::{CommandHead, MigrationState, OptionalMask, QpState};
use crate::{Gid, Lid, Psn, Qpn, codes, layouts};

codes! {
    /// A queue pair's transport.
    pub struct ServiceType(u8) {
        /// Reliable connection.
        RC = 0x0;
        /// Unreliable connection.
        UC = 0x1;
        /// Unreliable datagram.
        UD = 0x2;
        /// Extended reliable connection.
        XRC = 0x3;
        /// Subnet management. It sends as UD does.
        QP0 = 0x7;
        /// General services. It sends as UD does.
        QP1 = 0x8;
        /// It has no peer, and only changes keys.
        UMR = 0xc;
    }

    /// Where a queue pair's receives come from.
    pub struct ReceiveSource(u8) {
        /// From its own queue.
        OWN = 0;
        /// From a shared one.
        SHARED = 1;
        /// It has none.
        NONE = 3;
    }
}

layouts! {
    /// The way to a connection's peer.
    pub struct Path[0x2c, Big] {
        /// Keeps packets inside the card.
        FORCE_LOOPBACK: bool = word(0x00)[31];
        /// The partition key's index.
        PKEY_INDEX: u16 = half(0x02);
        /// On InfiniBand, adds a global route header.
        HAS_GRH: bool = word(0x04)[23];
        /// The low bits of the source LID.
        PATH_BITS: u8 = word(0x04)[22:16];
        /// The peer's port.
        DLID: Lid = half(0x06);
        /// InfiniBand's code for how long an acknowledgement may take.
        ACK_TIMEOUT: u8 = word(0x08)[31:27];
        /// The source GID's index.
        GID_INDEX: u8 = byte(0x09);
        /// Zero for the link's rate, or the card's code for a lower one.
        STATIC_RATE: u8 = word(0x08)[11:8];
        /// The hop limit.
        HOP_LIMIT: u8 = byte(0x0b);
        /// The traffic class.
        TRAFFIC_CLASS: u8 = word(0x0c)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0x0c)[19:0];
        /// The peer's GID.
        DGID: Gid = bytes(0x10);
        /// On RoCE v2, the top six bits of the traffic class.
        DSCP: u8 = word(0x20)[21:16];
        /// On RoCE v2, the port that packets come from.
        UDP_PORT: u16 = half(0x22);
        /// On Ethernet, the priority.
        PRIORITY: u8 = word(0x24)[30:28];
        /// On InfiniBand, the service level.
        SL: u8 = word(0x24)[27:24];
        /// The port, from 1.
        PORT: u8 = byte(0x25);
        /// On Ethernet, the next station.
        MAC: [u8; 6] = bytes(0x26);
    }

    /// A queue pair. A step reads the fields that it needs, and those that its mask names.
    pub struct QpContext[0xe8, Big] {
        /// In a query's reply, its state.
        STATE: QpState = word(0x00)[31:28];
        /// Its transport.
        SERVICE: ServiceType = byte(0x01);
        /// Where it stands with its alternate path.
        MIGRATION: MigrationState = word(0x00)[12:11];
        /// It does not get its own multicasts.
        BLOCK_LOOPBACK: bool = word(0x04)[30];
        /// Its protection domain.
        PD: u32 = word(0x04)[23:0];
        /// InfiniBand's code for its MTU.
        MTU: u8 = word(0x08)[31:29];
        /// Log2 of the most bytes in a message.
        LOG_MAX_MESSAGE: u8 = word(0x08)[28:24];
        /// Log2 of its receive queue's entries.
        LOG_RQ_SIZE: u8 = word(0x08)[22:19];
        /// Log2 of the bytes in one, less 4.
        LOG_RQ_STRIDE: u8 = word(0x08)[18:16];
        /// It has no send queue.
        NO_SQ: bool = word(0x08)[15];
        /// Log2 of its send queue's blocks, which follow the receive queue.
        LOG_SQ_SIZE: u8 = word(0x08)[14:11];
        /// Which clock stamps its CQEs: 0 the card's own, 1 the default, 2 the time of day.
        CLOCK: u8 = word(0x08)[7:6];
        /// It may name bus addresses by the firmware's own key.
        RESERVED_LKEY: bool = word(0x08)[4];
        /// Where its errors are counted.
        COUNTER_SET: u8 = byte(0x0c);
        /// The page of its doorbell.
        UAR: u32 = word(0x0c)[23:0];
        /// What its CQEs of version 1 carry.
        USER_INDEX: u32 = word(0x10)[23:0];
        /// Log2 of the size of its pages, less 12.
        LOG_PAGE_SIZE: u8 = word(0x14)[28:24];
        /// The peer's queue pair.
        REMOTE_QPN: Qpn = word(0x14)[23:0];
        /// The way to the peer.
        PRIMARY_PATH: Path = bytes(0x18);
        /// A second way.
        ALTERNATE_PATH: Path = bytes(0x44);
        /// Log2 of the packets after which it asks for an acknowledgement.
        ACK_FREQUENCY: u8 = word(0x70)[31:28];
        /// Log2 of the reads and atomics that it has outstanding.
        LOG_INITIATOR_DEPTH: u8 = word(0x70)[23:21];
        /// How often it sends again after a timeout.
        RETRY_COUNT: u8 = word(0x70)[18:16];
        /// How often it sends again to a peer that has no receive.
        RNR_RETRY: u8 = word(0x70)[15:13];
        /// Its UMRs may list pages, which only a kernel's should.
        FAST_REGISTER: bool = word(0x70)[11];
        /// The next sequence number to send.
        SEND_PSN: Psn = word(0x78)[23:0];
        /// Where its sends complete.
        SEND_CQN: u32 = word(0x7c)[23:0];
        /// Log2 of the reads and atomics that it answers at a time.
        LOG_RESPONDER_DEPTH: u8 = word(0x90)[23:21];
        /// Which atomics it answers: 1 for InfiniBand's.
        ATOMIC_MODE: u8 = word(0x90)[19:16];
        /// The peer may read.
        REMOTE_READ: bool = word(0x90)[15];
        /// The peer may write.
        REMOTE_WRITE: bool = word(0x90)[14];
        /// The peer may use atomics.
        REMOTE_ATOMIC: bool = word(0x90)[13];
        /// Where its rings start, in 64ths of a page.
        PAGE_OFFSET: u8 = word(0x90)[11:6];
        /// How long a peer waits when no receive is posted.
        RNR_TIMER: u8 = word(0x94)[28:24];
        /// The next sequence number that it expects.
        RECEIVE_PSN: Psn = word(0x94)[23:0];
        /// Its XRC domain.
        XRCD: u32 = word(0x98)[23:0];
        /// Where its receives complete.
        RECEIVE_CQN: u32 = word(0x9c)[23:0];
        /// The bus address of its doorbell record.
        RECORD: u64 = quad(0xa0);
        /// The key that datagrams must carry.
        QKEY: u32 = word(0xa8);
        /// Where its receives come from.
        RECEIVES: ReceiveSource = word(0xac)[26:24];
        /// Its shared receive queue.
        SRQN: u32 = word(0xac)[23:0];
        /// In a query's reply, how many blocks of sends have completed.
        SENDS_DONE: u16 = half(0xb4);
        /// In a query's reply, how many have been posted.
        SENDS_POSTED: u16 = half(0xb6);
        /// If not zero, a short read's data may come in its CQE.
        SCATTER_TO_SEND_CQE: u8 = byte(0xc6);
        /// If not zero, a short message may come in its CQE.
        SCATTER_TO_RECEIVE_CQE: u8 = byte(0xc7);
    }

    /// `CREATE_QP` and the steps of a queue pair, and what `QUERY_QP` returns.
    pub struct QpCommand[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// Which of a step's optional attributes are given.
        OPTIONAL: OptionalMask = bytes(0x10);
        /// The queue pair.
        CONTEXT: QpContext = bytes(0x18);
    }

    /// `ATTACH_TO_MCG` and `DETACH_FROM_MCG`, whose number is the queue pair's.
    pub struct GroupCommand[0x20, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// The group.
        GID: Gid = bytes(0x10);
    }
}
