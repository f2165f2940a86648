//! Commands about queue pairs.

use super::{AnswerHeader, CommandHeader, Network, Paging};
use crate::{Gid, Mtu, Psn, Qpn, codes, layouts};

/// The size of an entry in the two areas where the card notes a queue pair's reads and atomics.
pub const READ_ENTRY_SIZE: usize = 32;

/// How many entries the card needs to have `reads` reads and atomics outstanding.
pub const fn outgoing_read_entries(reads: u8) -> u16 {
    reads as u16 + 1
}

/// How many entries the card needs to serve `reads` reads and atomics at once.
pub const fn incoming_read_entries(reads: u8) -> u16 {
    2 * reads as u16 + 2
}

codes! {
    /// A queue pair's transport.
    pub struct QpKind(u8) {
        /// Reliable connection.
        RC = 2;
        /// Unreliable datagram.
        UD = 4;
        /// Whole Ethernet frames.
        RAW_ETHERNET = 6;
        /// On P5 and later, the datagram queue pair with number 1.
        GSI = 7;
    }

    /// A queue pair's state.
    pub struct QpState(u8) {
        /// Reset: its rings start again from index 0.
        RESET = 0;
        /// Initialised: receives may be posted.
        INIT = 1;
        /// Ready to receive.
        RTR = 2;
        /// Ready to send.
        RTS = 3;
        /// The send queue is drained.
        SQ_DRAINED = 4;
        /// The send queue has failed.
        SQ_ERROR = 5;
        /// Failed: the driver flushes its requests.
        ERROR = 6;
    }

    /// The largest payload of a packet.
    pub struct PathMtu(u8) {
        /// 256 bytes.
        B256 = 0;
        /// 512 bytes.
        B512 = 1;
        /// 1024 bytes.
        B1024 = 2;
        /// 2048 bytes.
        B2048 = 3;
        /// 4096 bytes.
        B4096 = 4;
    }
}

impl PathMtu {
    /// The MTU, if the code is known.
    pub fn mtu(self) -> Option<Mtu> {
        Mtu::ALL.get(usize::from(self.0)).copied()
    }
}

impl From<Mtu> for PathMtu {
    fn from(mtu: Mtu) -> Self {
        Self(mtu.code() - 1)
    }
}

layouts! {
    /// Makes a queue pair in the reset state. Its number comes back in the event.
    pub struct CreateQp[104, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// What its completions carry.
        HANDLE: u64 = quad(0x10);
        /// Whether it receives from `SRQ`, and has no receive ring.
        USES_SRQ: bool = word(0x18)[0];
        /// Whether every send gets a completion.
        SIGNAL_ALL: bool = word(0x18)[1];
        /// Whether its requests may use [`super::RESERVED_LKEY`].
        RESERVED_LKEY: bool = word(0x18)[2];
        /// Whether its requests may register regions.
        FAST_REGISTER: bool = word(0x18)[3];
        /// On P7, whether send requests take only the slots that they need.
        VARIABLE_WQES: bool = word(0x18)[4];
        /// Its transport.
        KIND: QpKind = byte(0x1c);
        /// How the send ring is paged.
        SEND_PAGING: Paging = bytes(0x1d);
        /// How the receive ring is paged.
        RECEIVE_PAGING: Paging = bytes(0x1e);
        /// The page that may ring for it.
        DOORBELL_PAGE: u32 = word(0x20);
        /// The send ring's size: in requests, or in slots if they are variable.
        SEND_ENTRIES: u32 = word(0x24);
        /// The receive ring's size, in requests.
        RECEIVE_ENTRIES: u32 = word(0x28);
        /// The most pieces in a send: 6 unless they are variable.
        SEND_SGES: u8 = half(0x2c)[3:0];
        /// How many pieces a receive has room for: 6 unless sends are variable.
        RECEIVE_SGES: u8 = half(0x2e)[3:0];
        /// Where sends complete.
        SEND_CQ: u32 = word(0x30);
        /// Where receives complete.
        RECEIVE_CQ: u32 = word(0x34);
        /// The shared receive queue.
        SRQ: u32 = word(0x38);
        /// Its protection domain.
        PD: u32 = word(0x3c);
        /// The send ring and, if it is reliable, the search area after it; or their page list.
        SEND_ADDRESS: u64 = quad(0x40);
        /// The receive ring, or its page list.
        RECEIVE_ADDRESS: u64 = quad(0x48);
        /// If it is reliable, contiguous room for [`incoming_read_entries`].
        INCOMING_READS_ADDRESS: u64 = quad(0x50);
        /// The same for [`outgoing_read_entries`].
        OUTGOING_READS_ADDRESS: u64 = quad(0x58);
    }

    /// What a queue pair allows. Reads and writes have each other's bits in
    /// [`super::RegionAccess`].
    pub struct QpAccess[1, Little] {
        /// Receives. Linux always sets it.
        LOCAL_WRITE: bool = byte(0x00)[0];
        /// Writes by the peer.
        REMOTE_WRITE: bool = byte(0x00)[1];
        /// Reads by the peer.
        REMOTE_READ: bool = byte(0x00)[2];
        /// Atomics by the peer.
        REMOTE_ATOMIC: bool = byte(0x00)[3];
    }

    /// Which fields of [`ModifyQp`] count.
    pub struct QpChanges[4, Little] {
        /// `STATE`.
        STATE: bool = word(0x00)[0];
        /// `NOTIFY_DRAINED`.
        NOTIFY_DRAINED: bool = word(0x00)[1];
        /// `ACCESS`.
        ACCESS: bool = word(0x00)[2];
        /// `PKEY`.
        PKEY: bool = word(0x00)[3];
        /// `QKEY`.
        QKEY: bool = word(0x00)[4];
        /// `DGID`, and with it `NETWORK`.
        DGID: bool = word(0x00)[5];
        /// `FLOW_LABEL`.
        FLOW_LABEL: bool = word(0x00)[6];
        /// `SGID_INDEX`. It is needed to become ready to receive.
        SGID_INDEX: bool = word(0x00)[7];
        /// `HOP_LIMIT`.
        HOP_LIMIT: bool = word(0x00)[8];
        /// `TRAFFIC_CLASS`.
        TRAFFIC_CLASS: bool = word(0x00)[9];
        /// `DMAC`.
        DMAC: bool = word(0x00)[10];
        /// `PATH_MTU`. It is needed to become ready to receive.
        PATH_MTU: bool = word(0x00)[12];
        /// `TIMEOUT`.
        TIMEOUT: bool = word(0x00)[13];
        /// `RETRY_COUNT`.
        RETRY_COUNT: bool = word(0x00)[14];
        /// `RNR_RETRY`.
        RNR_RETRY: bool = word(0x00)[15];
        /// `RECEIVE_PSN`.
        RECEIVE_PSN: bool = word(0x00)[16];
        /// `OUTGOING_READ_ENTRIES`.
        OUTGOING_READS: bool = word(0x00)[17];
        /// `MIN_RNR_TIMER`.
        MIN_RNR_TIMER: bool = word(0x00)[18];
        /// `SEND_PSN`.
        SEND_PSN: bool = word(0x00)[19];
        /// `INCOMING_READ_ENTRIES`.
        INCOMING_READS: bool = word(0x00)[20];
        /// The sizes of the rings and of their requests.
        SIZES: u8 = word(0x00)[25:21];
        /// `DESTINATION_QPN`.
        DESTINATION_QPN: bool = word(0x00)[26];
        /// `VLAN_TAG`.
        VLAN: bool = word(0x00)[28];
    }

    /// Changes a queue pair.
    ///
    /// From ready-to-receive to ready-to-send, nothing may change about the path, the peer, the
    /// partition or the receiving side.
    pub struct ModifyQp[144, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// Which fields count.
        CHANGES: QpChanges = bytes(0x10);
        /// The queue pair.
        QPN: Qpn = word(0x14);
        /// Its next state.
        STATE: QpState = byte(0x18)[3:0];
        /// Asks for an event once the send queue is drained.
        NOTIFY_DRAINED: bool = byte(0x18)[4];
        /// How its packets are carried.
        NETWORK: Network = byte(0x18)[7:6];
        /// What it allows.
        ACCESS: QpAccess = bytes(0x19);
        /// The partition key itself.
        PKEY: u16 = half(0x1a);
        /// The key that datagrams must carry.
        QKEY: u32 = word(0x1c);
        /// The peer's address.
        DGID: Gid = bytes(0x20);
        /// The flow label.
        FLOW_LABEL: u32 = word(0x30);
        /// The source address.
        SGID_INDEX: u16 = half(0x34);
        /// How many routers packets may pass.
        HOP_LIMIT: u8 = byte(0x36);
        /// The traffic class.
        TRAFFIC_CLASS: u8 = byte(0x37);
        /// The next station.
        DMAC: [u8; 6] = bytes(0x38);
        /// The largest payload.
        PATH_MTU: PathMtu = byte(0x3f)[7:4];
        /// The wait for an answer, in InfiniBand's code.
        TIMEOUT: u8 = byte(0x40);
        /// How often to resend.
        RETRY_COUNT: u8 = byte(0x41);
        /// How often to resend to a peer with no receive.
        RNR_RETRY: u8 = byte(0x42);
        /// The wait to ask of the peer when there is no receive.
        MIN_RNR_TIMER: u8 = byte(0x43);
        /// The first sequence number to expect.
        RECEIVE_PSN: Psn = word(0x44);
        /// The first to send.
        SEND_PSN: Psn = word(0x48);
        /// [`outgoing_read_entries`], for at least one read.
        OUTGOING_READ_ENTRIES: u8 = byte(0x4c);
        /// [`incoming_read_entries`], for at least one read.
        INCOMING_READ_ENTRIES: u8 = byte(0x4d);
        /// The peer's queue pair.
        DESTINATION_QPN: Qpn = word(0x60);
        /// Zero from Linux: the VLAN is that of the source address.
        VLAN_TAG: u16 = half(0x6e);
    }

    /// A queue pair's state and settings.
    pub struct QpAnswer[104, Little] {
        /// What every answer starts with.
        HEADER: AnswerHeader = bytes(0x00);
        /// The queue pair.
        QPN: Qpn = word(0x08);
        /// Its state.
        STATE: QpState = byte(0x0c)[3:0];
        /// Whether an event is due once the send queue is drained.
        NOTIFY_DRAINED: bool = byte(0x0c)[4];
        /// What it allows.
        ACCESS: QpAccess = bytes(0x0d);
        /// The partition key.
        PKEY: u16 = half(0x0e);
        /// The key that datagrams must carry.
        QKEY: u32 = word(0x10);
        /// The peer's address.
        DGID: Gid = bytes(0x18);
        /// The flow label.
        FLOW_LABEL: u32 = word(0x28);
        /// The source address.
        SGID_INDEX: u16 = half(0x2c);
        /// How many routers packets may pass.
        HOP_LIMIT: u8 = byte(0x2e);
        /// The traffic class.
        TRAFFIC_CLASS: u8 = byte(0x2f);
        /// The next station.
        DMAC: [u8; 6] = bytes(0x30);
        /// The largest payload.
        PATH_MTU: PathMtu = half(0x36)[15:12];
        /// The wait for an answer.
        TIMEOUT: u8 = byte(0x38);
        /// How often it resends.
        RETRY_COUNT: u8 = byte(0x39);
        /// How often it resends to a peer with no receive.
        RNR_RETRY: u8 = byte(0x3a);
        /// The wait that it asks of the peer.
        MIN_RNR_TIMER: u8 = byte(0x3b);
        /// The next sequence number that it expects.
        RECEIVE_PSN: Psn = word(0x3c);
        /// The next that it sends.
        SEND_PSN: Psn = word(0x40);
        /// [`outgoing_read_entries`].
        OUTGOING_READ_ENTRIES: u8 = byte(0x44);
        /// [`incoming_read_entries`].
        INCOMING_READ_ENTRIES: u8 = byte(0x45);
        /// The send ring's size.
        SEND_ENTRIES: u32 = word(0x48);
        /// The receive ring's size.
        RECEIVE_ENTRIES: u32 = word(0x4c);
        /// The most pieces in a send.
        SEND_SGES: u16 = half(0x50);
        /// The most in a receive.
        RECEIVE_SGES: u16 = half(0x52);
        /// The most inline bytes.
        MAX_INLINE: u32 = word(0x54);
        /// The peer's queue pair.
        DESTINATION_QPN: Qpn = word(0x58);
        /// Its port, from 0.
        PORT: u16 = half(0x5c);
        /// The station address that it sends from.
        SMAC: [u8; 6] = bytes(0x60);
    }
}
