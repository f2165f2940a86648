//! The command queue, and the commands that start and stop the function.

use crate::{codes, layouts};

/// The [`CommandSlot::TYPE`] of every command.
pub const SLOT_TYPE: u8 = 7;
/// How many bytes of a command, and of its reply, lie in its slot.
pub const HEAD_BYTES: usize = 16;
/// How many more lie in each [`MailboxBlock`].
pub const BLOCK_DATA_BYTES: usize = 512;
/// A [`MailboxBlock`] is aligned to this many bytes.
pub const BLOCK_ALIGNMENT: usize = 1024;
/// Where the bus addresses of its pages start, in each command that creates a queue or a key.
pub const PAGE_LIST: usize = 0x110;

codes! {
    /// A firmware command.
    pub struct Opcode(u16) {
        /// Reads a page of capabilities.
        QUERY_HCA_CAP = 0x100;
        /// Reads the maker's and the board's identity.
        QUERY_ADAPTER = 0x101;
        /// Opens the function for queues.
        INIT_HCA = 0x102;
        /// Undoes that, and destroys whatever is left.
        TEARDOWN_HCA = 0x103;
        /// Takes the function. It is the first command.
        ENABLE_HCA = 0x104;
        /// Gives it back.
        DISABLE_HCA = 0x105;
        /// Asks how much memory the firmware needs.
        QUERY_PAGES = 0x107;
        /// Gives it pages, or takes some back.
        MANAGE_PAGES = 0x108;
        /// Chooses among the capabilities.
        SET_HCA_CAP = 0x109;
        /// Asks which versions of the commands the firmware has.
        QUERY_ISSI = 0x10a;
        /// Chooses one.
        SET_ISSI = 0x10b;
        /// Names the driver.
        SET_DRIVER_VERSION = 0x10d;
        /// Creates a region or a window.
        CREATE_MKEY = 0x200;
        /// Reads its context.
        QUERY_MKEY = 0x201;
        /// Destroys it.
        DESTROY_MKEY = 0x202;
        /// Reads the firmware's own keys.
        QUERY_SPECIAL_CONTEXTS = 0x203;
        /// Creates an event queue.
        CREATE_EQ = 0x301;
        /// Destroys it.
        DESTROY_EQ = 0x302;
        /// Reads its context.
        QUERY_EQ = 0x303;
        /// Creates a completion queue.
        CREATE_CQ = 0x400;
        /// Destroys it.
        DESTROY_CQ = 0x401;
        /// Reads its context.
        QUERY_CQ = 0x402;
        /// Resizes it, or changes its moderation.
        MODIFY_CQ = 0x403;
        /// Creates a queue pair.
        CREATE_QP = 0x500;
        /// Destroys it.
        DESTROY_QP = 0x501;
        /// From reset to initialised.
        RST2INIT_QP = 0x502;
        /// From there to ready-to-receive.
        INIT2RTR_QP = 0x503;
        /// From there to ready-to-send.
        RTR2RTS_QP = 0x504;
        /// Changes one that is ready to send.
        RTS2RTS_QP = 0x505;
        /// Restarts a send queue that has failed.
        SQERR2RTS_QP = 0x506;
        /// Fails a queue pair.
        TO_ERR_QP = 0x507;
        /// Resets it.
        TO_RST_QP = 0x50a;
        /// Reads its context.
        QUERY_QP = 0x50b;
        /// Passes a management datagram to the firmware's agents.
        MAD_IFC = 0x50d;
        /// Changes a queue pair that is initialised.
        INIT2INIT_QP = 0x50e;
        /// Creates a shared receive queue for XRC.
        CREATE_XRC_SRQ = 0x705;
        /// Destroys it.
        DESTROY_XRC_SRQ = 0x706;
        /// Reads its context.
        QUERY_XRC_SRQ = 0x707;
        /// Sets its limit.
        ARM_XRC_SRQ = 0x708;
        /// Asks whether an Ethernet port has a link.
        QUERY_VPORT_STATE = 0x750;
        /// Reads an Ethernet port's addresses and settings.
        QUERY_NIC_VPORT_CONTEXT = 0x754;
        /// Changes them.
        MODIFY_NIC_VPORT_CONTEXT = 0x755;
        /// Writes an entry of its GID table.
        SET_ROCE_ADDRESS = 0x761;
        /// Reads an InfiniBand port's state.
        QUERY_HCA_VPORT_CONTEXT = 0x762;
        /// Changes its capability mask.
        MODIFY_HCA_VPORT_CONTEXT = 0x763;
        /// Reads its GID table.
        QUERY_HCA_VPORT_GID = 0x764;
        /// Reads its P_Key table.
        QUERY_HCA_VPORT_PKEY = 0x765;
        /// Reads a port's counters.
        QUERY_VPORT_COUNTER = 0x770;
        /// Creates a set of counters for queues.
        ALLOC_Q_COUNTER = 0x771;
        /// Destroys it.
        DEALLOC_Q_COUNTER = 0x772;
        /// Reads it.
        QUERY_Q_COUNTER = 0x773;
        /// Creates a protection domain.
        ALLOC_PD = 0x800;
        /// Destroys it.
        DEALLOC_PD = 0x801;
        /// Takes a doorbell page.
        ALLOC_UAR = 0x802;
        /// Gives it back.
        DEALLOC_UAR = 0x803;
        /// Reads or writes one of the firmware's registers.
        ACCESS_REG = 0x805;
        /// Adds a queue pair to a multicast group.
        ATTACH_TO_MCG = 0x806;
        /// Takes it out.
        DETACH_FROM_MCG = 0x807;
        /// Does nothing.
        NOP = 0x80d;
        /// Creates an XRC domain.
        ALLOC_XRCD = 0x80e;
        /// Destroys it.
        DEALLOC_XRCD = 0x80f;
        /// Creates a domain for Ethernet queues.
        ALLOC_TRANSPORT_DOMAIN = 0x816;
        /// Destroys it.
        DEALLOC_TRANSPORT_DOMAIN = 0x817;
        /// Steers a station address to this function.
        SET_L2_TABLE_ENTRY = 0x829;
        /// Undoes that.
        DELETE_L2_TABLE_ENTRY = 0x82b;
        /// Creates a destination for received frames.
        CREATE_TIR = 0x900;
        /// Changes it.
        MODIFY_TIR = 0x901;
        /// Destroys it.
        DESTROY_TIR = 0x902;
        /// Creates an Ethernet send queue.
        CREATE_SQ = 0x904;
        /// Changes its state.
        MODIFY_SQ = 0x905;
        /// Destroys it.
        DESTROY_SQ = 0x906;
        /// Reads its context.
        QUERY_SQ = 0x907;
        /// Creates an Ethernet receive queue.
        CREATE_RQ = 0x908;
        /// Changes its state.
        MODIFY_RQ = 0x909;
        /// Destroys it.
        DESTROY_RQ = 0x90a;
        /// Reads its context.
        QUERY_RQ = 0x90b;
        /// Creates a shared receive queue.
        CREATE_RMP = 0x90c;
        /// Sets its limit.
        MODIFY_RMP = 0x90d;
        /// Destroys it.
        DESTROY_RMP = 0x90e;
        /// Reads its context.
        QUERY_RMP = 0x90f;
        /// Creates a source of sent frames.
        CREATE_TIS = 0x912;
        /// Changes it.
        MODIFY_TIS = 0x913;
        /// Destroys it.
        DESTROY_TIS = 0x914;
        /// Creates a table of Ethernet receive queues.
        CREATE_RQT = 0x916;
        /// Changes it.
        MODIFY_RQT = 0x917;
        /// Destroys it.
        DESTROY_RQT = 0x918;
        /// Names the flow table that sees each frame first.
        SET_FLOW_TABLE_ROOT = 0x92f;
        /// Creates a flow table.
        CREATE_FLOW_TABLE = 0x930;
        /// Destroys it.
        DESTROY_FLOW_TABLE = 0x931;
        /// Says which fields some of its entries match.
        CREATE_FLOW_GROUP = 0x933;
        /// Undoes that.
        DESTROY_FLOW_GROUP = 0x934;
        /// Writes an entry.
        SET_FLOW_TABLE_ENTRY = 0x936;
        /// Empties it.
        DELETE_FLOW_TABLE_ENTRY = 0x938;
        /// Changes where a flow table's misses go.
        MODIFY_FLOW_TABLE = 0x93c;
    }

    /// How a command ended.
    pub struct Status(u8) {
        /// It worked.
        OK = 0x00;
        /// The firmware failed.
        INTERNAL_ERROR = 0x01;
        /// There is no such command or modifier.
        BAD_OPCODE = 0x02;
        /// A field is out of range.
        BAD_PARAMETER = 0x03;
        /// The function is not ready for it.
        BAD_SYSTEM_STATE = 0x04;
        /// It names an object that does not exist.
        BAD_RESOURCE = 0x05;
        /// The object is in use.
        RESOURCE_BUSY = 0x06;
        /// It may work later.
        NOT_READY = 0x07;
        /// It asks for more than the card has.
        EXCEEDS_LIMIT = 0x08;
        /// The object's state does not allow it.
        BAD_RESOURCE_STATE = 0x09;
        /// An index is past its table.
        BAD_INDEX = 0x0a;
        /// The firmware is out of objects or of memory.
        NO_RESOURCES = 0x0f;
        /// The queue pair's state does not allow it.
        BAD_QP_STATE = 0x10;
        /// The management datagram was dropped.
        BAD_MAD = 0x30;
        /// The new ring cannot hold the entries that are waiting.
        BAD_SIZE = 0x40;
        /// The command is too short.
        BAD_INPUT_LENGTH = 0x50;
        /// Its reply has too little room.
        BAD_OUTPUT_LENGTH = 0x51;
    }

    /// Whether the firmware could read a command at all.
    pub struct Delivery(u8) {
        /// It could.
        OK = 0x00;
        /// A checksum is wrong.
        BAD_SIGNATURE = 0x01;
        /// A block has another token than the slot.
        BAD_TOKEN = 0x02;
        /// A block is out of order.
        BAD_BLOCK_NUMBER = 0x03;
        /// An output block is misaligned.
        BAD_OUTPUT_POINTER = 0x04;
        /// An input block is misaligned.
        BAD_INPUT_POINTER = 0x05;
        /// The firmware failed.
        INTERNAL_ERROR = 0x06;
        /// The input's length is impossible.
        BAD_INPUT_LENGTH = 0x07;
        /// The output's length is impossible.
        BAD_OUTPUT_LENGTH = 0x08;
        /// The slot's type is unknown.
        BAD_TYPE = 0x10;
    }

    /// The modifier of `QUERY_PAGES`.
    pub struct PageStage(u16) {
        /// The pages that it needs before its capabilities are set.
        BOOT = 1;
        /// Those that it needs before `INIT_HCA`.
        INIT = 2;
    }

    /// The modifier of `MANAGE_PAGES`.
    pub struct PageAction(u16) {
        /// The host has no more.
        REFUSE = 0;
        /// The pages follow the command.
        GIVE = 1;
        /// The reply lists up to that many pages, which the firmware no longer uses.
        TAKE = 2;
    }
}

layouts! {
    /// A place in the command queue. The last is kept for `MANAGE_PAGES`, which other commands may
    /// wait for.
    pub struct CommandSlot[64, Big] {
        /// [`SLOT_TYPE`].
        TYPE: u8 = byte(0x00);
        /// The command's length.
        INPUT_BYTES: u32 = word(0x04);
        /// The bus address of its first block.
        INPUT_BLOCKS: u64 = quad(0x08);
        /// Its start.
        INPUT: CommandHead = bytes(0x10);
        /// The reply's start.
        OUTPUT: ReplyHead = bytes(0x20);
        /// The bus address of the reply's first block.
        OUTPUT_BLOCKS: u64 = quad(0x30);
        /// The reply's length.
        OUTPUT_BYTES: u32 = word(0x38);
        /// Each of the blocks has the same.
        TOKEN: u8 = byte(0x3c);
        /// Makes the exclusive or of all the slot's bytes 0xff.
        SIGNATURE: u8 = byte(0x3d);
        /// Whether the firmware could read the command.
        DELIVERY: Delivery = byte(0x3f)[7:1];
        /// Set while the card has the slot.
        OWNER: bool = byte(0x3f)[0];
    }

    /// What follows the [`BLOCK_DATA_BYTES`] in each block of a command or a reply.
    pub struct MailboxBlock[64, Big] {
        /// The bus address of the next block.
        NEXT: u64 = quad(0x30);
        /// Its place in the chain, from zero.
        NUMBER: u32 = word(0x38);
        /// The slot's.
        TOKEN: u8 = byte(0x3d);
    }

    /// The start of every command.
    pub struct CommandHead[HEAD_BYTES, Big] {
        /// The command.
        OPCODE: Opcode = half(0x00);
        /// Its variant.
        MODIFIER: u16 = half(0x06);
        /// For `MODIFY_SQ`, `MODIFY_RQ` and `MODIFY_RMP`, the queue's present state.
        STATE: u8 = word(0x08)[31:28];
        /// Usually the object that it is about.
        NUMBER: u32 = word(0x08)[23:0];
        /// A count, an index, a limit or a mask, for some commands.
        ARGUMENT: u32 = word(0x0c);
    }

    /// The start of every reply.
    pub struct ReplyHead[HEAD_BYTES, Big] {
        /// How the command ended.
        STATUS: Status = byte(0x00);
        /// Tells the card's maker why it failed.
        SYNDROME: u32 = word(0x04);
        /// The object that it has created, or how many pages `MANAGE_PAGES` has listed.
        NUMBER: u32 = word(0x08)[23:0];
        /// For `QUERY_PAGES` a signed count, and for `QUERY_VPORT_STATE` 1 in the low four bits if
        /// there is a link.
        RESULT: u32 = word(0x0c);
    }

    /// What `QUERY_ISSI` returns.
    pub struct IssiReply[0x70, Big] {
        /// The version in use.
        CURRENT: u16 = half(0x0a);
        /// One bit for each version.
        SUPPORTED: u32 = word(0x6c);
    }

    /// `INIT_HCA`.
    pub struct InitHca[0x20, Big] {
        /// The command.
        HEAD: CommandHead = bytes(0x00);
        /// Is the same for the functions that one driver may join.
        OWNER: [u8; 16] = bytes(0x10);
    }

    /// What `QUERY_ADAPTER` returns.
    pub struct AdapterReply[0x110, Big] {
        /// The maker's IEEE number.
        VENDOR: u32 = word(0x28)[23:0];
        /// The board's PSID.
        BOARD: [u8; 16] = bytes(0x100);
    }
}
