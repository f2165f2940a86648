//! The command register, reset, and the mailboxes that both families read alike.

use crate::{Gid, Lid, Qpn, codes, layouts};

/// The PCI vendor number of Mellanox.
pub const PCI_VENDOR: u16 = 0x15b3;
/// The BAR that holds the command and reset registers.
pub const REGISTER_BAR: u8 = 0;
/// The BAR that holds the doorbell pages (user access regions, UARs).
pub const UAR_BAR: u8 = 2;
/// Where the [`CommandRegister`] lies in [`REGISTER_BAR`].
pub const COMMAND_REGISTER: usize = 0x8_0680;
/// Writing a big-endian [`RESET_VALUE`] here resets the card, its PCI configuration included.
pub const RESET_REGISTER: usize = 0xf_0010;
/// What starts a reset.
pub const RESET_VALUE: u32 = 1;
/// The card must be left alone for this long after a reset.
pub const RESET_QUIET_TIME: core::time::Duration = core::time::Duration::from_secs(1);
/// The configuration registers that are a window into the card's internals, and never read.
pub const CONFIG_GATEWAY: core::ops::Range<u16> = 0x58..0x60;
/// The size and alignment of a command's mailbox.
pub const MAILBOX_SIZE: usize = 4096;
/// The token of a command whose end is polled for.
pub const POLL_TOKEN: u16 = 0xffff;
/// The unit in which memory is lent to the firmware, whatever the CPU's page size.
pub const ICM_PAGE_SHIFT: u32 = 12;
/// The same in bytes.
pub const ICM_PAGE_SIZE: usize = 1 << ICM_PAGE_SHIFT;
/// The bit of `MAP_EQ`'s input modifier that removes the event types instead.
pub const MAP_EQ_UNMAP: u32 = 1 << 31;
/// The operation modifier of the `HW2SW_*` commands that leaves the output mailbox unwritten.
pub const NO_OUTPUT: u8 = 1;
/// The most entries in one `WRITE_MTT`. Their count, its input modifier, is padded to be even.
pub const MAX_WRITE_MTT: usize = 510;
/// The size of a management datagram.
pub const MAD_SIZE: usize = crate::mad::MAD_SIZE;
/// The `MAD_IFC` operation modifier bit that skips the M_Key check.
pub const MAD_IFC_IGNORE_MKEY: u8 = 1;
/// The `MAD_IFC` operation modifier bit that skips the B_Key check.
pub const MAD_IFC_IGNORE_BKEY: u8 = 2;
/// The `MAD_IFC` operation modifier bit that says a [`MadReceiveInfo`] follows the datagram.
pub const MAD_IFC_RECEIVE_INFO: u8 = 4;

codes! {
    /// A firmware command.
    pub struct Opcode(u16) {
        /// Starts a Tavor's firmware.
        SYS_EN = 0x01;
        /// Stops a Tavor's firmware.
        SYS_DIS = 0x02;
        /// Reads the card's capabilities and limits.
        QUERY_DEV_CAP = 0x03;
        /// Reads the firmware's version and needs.
        QUERY_FW = 0x04;
        /// Describes the memory on the card.
        QUERY_DDR = 0x05;
        /// Reads the board's identity and interrupt pin.
        QUERY_ADAPTER = 0x06;
        /// Places the context tables and opens the card.
        INIT_HCA = 0x07;
        /// Closes the card.
        CLOSE_HCA = 0x08;
        /// Enables a port's link.
        INIT_PORT = 0x09;
        /// Disables a port's link.
        CLOSE_PORT = 0x0a;
        /// Reads back what `INIT_HCA` set.
        QUERY_HCA = 0x0b;
        /// Changes what a port advertises.
        SET_PORT = 0x0c;
        /// Hands a memory key to the card.
        SW2HW_MPT = 0x0d;
        /// Reads a memory key's entry.
        QUERY_MPT = 0x0e;
        /// Takes a memory key back.
        HW2SW_MPT = 0x0f;
        /// Reads page-list entries.
        READ_MTT = 0x10;
        /// Writes page-list entries.
        WRITE_MTT = 0x11;
        /// Routes event types to an event queue.
        MAP_EQ = 0x12;
        /// Hands an event queue to the card.
        SW2HW_EQ = 0x13;
        /// Takes an event queue back.
        HW2SW_EQ = 0x14;
        /// Reads an event queue's context.
        QUERY_EQ = 0x15;
        /// Hands a completion queue to the card.
        SW2HW_CQ = 0x16;
        /// Takes a completion queue back.
        HW2SW_CQ = 0x17;
        /// Reads a completion queue's context.
        QUERY_CQ = 0x18;
        /// Moves a queue pair from reset to initialised.
        RST2INIT_QP = 0x19;
        /// Makes a queue pair ready to receive.
        INIT2RTR_QP = 0x1a;
        /// Makes a queue pair ready to send.
        RTR2RTS_QP = 0x1b;
        /// Changes a queue pair that is ready to send.
        RTS2RTS_QP = 0x1c;
        /// Restarts a send queue after its error.
        SQERR2RTS_QP = 0x1d;
        /// Fails a queue pair, which flushes it.
        TO_ERR_QP = 0x1e;
        /// Drains a send queue.
        RTS2SQD_QP = 0x1f;
        /// Restarts a drained send queue.
        SQD2RTS_QP = 0x20;
        /// Resets a queue pair.
        TO_RST_QP = 0x21;
        /// Reads a queue pair's context.
        QUERY_QP = 0x22;
        /// Says which queue pairs stand for QP0 and QP1.
        CONF_SPECIAL_QP = 0x23;
        /// Passes a management datagram to the firmware's agents.
        MAD_IFC = 0x24;
        /// Reads a multicast table entry.
        READ_MCG = 0x25;
        /// Writes a multicast table entry.
        WRITE_MCG = 0x26;
        /// Finds where a multicast group's chain starts.
        MGID_HASH = 0x27;
        /// Resizes a completion queue, or sets its moderation.
        MODIFY_CQ = 0x2c;
        /// Changes an initialised queue pair.
        INIT2INIT_QP = 0x2d;
        /// Makes the card forget the keys and page lists that it has cached.
        SYNC_TPT = 0x2f;
        /// Reads the diagnostic counters.
        DIAG_RPRT = 0x30;
        /// Does nothing, which tests the interrupt.
        NOP = 0x31;
        /// Reads or changes the static configuration.
        MOD_STAT_CFG = 0x34;
        /// Hands a shared receive queue to the card.
        SW2HW_SRQ = 0x35;
        /// Takes a shared receive queue back.
        HW2SW_SRQ = 0x36;
        /// Reads a shared receive queue's context.
        QUERY_SRQ = 0x37;
        /// Changes a drained queue pair.
        SQD2SQD_QP = 0x38;
        /// Sets a shared receive queue's limit, given as the input parameter.
        ARM_SRQ = 0x40;
        /// Reads a port's capabilities.
        QUERY_PORT = 0x43;
        /// Changes settings of the whole card.
        CONFIG_DEV = 0x3a;
        /// Says which VLANs an Ethernet port takes.
        SET_VLAN_FLTR = 0x47;
        /// Says which multicast addresses an Ethernet port takes.
        SET_MCAST_FLTR = 0x48;
        /// Reads an Ethernet port's counters.
        DUMP_ETH_STATS = 0x49;
        /// Finds what a port is cabled to.
        SENSE_PORT = 0x4d;
        /// Reads which event queues a PCI function has.
        QUERY_FUNC = 0x56;
        /// Sets the node description.
        SET_NODE = 0x5a;
        /// Starts the firmware in its mapped area.
        RUN_FW = 0xff6;
        /// Stops using the memory on the card.
        DISABLE_LAM = 0xff7;
        /// Starts using the memory on the card.
        ENABLE_LAM = 0xff8;
        /// Takes context memory back: the input parameter is the address, the modifier the pages.
        UNMAP_ICM = 0xff9;
        /// Lends context memory.
        MAP_ICM = 0xffa;
        /// Takes the auxiliary pages back.
        UNMAP_ICM_AUX = 0xffb;
        /// Lends the auxiliary pages, in which the card keeps its map of context memory.
        MAP_ICM_AUX = 0xffc;
        /// Sets the size of context memory, and returns the auxiliary pages that it takes.
        SET_ICM_SIZE = 0xffd;
        /// Stops the firmware and takes its area back.
        UNMAP_FA = 0xffe;
        /// Lends the firmware its area.
        MAP_FA = 0xfff;
    }

    /// How a firmware command ended.
    pub struct Status(u8) {
        /// It worked.
        OK = 0x00;
        /// The card failed, for instance on the bus.
        INTERNAL_ERROR = 0x01;
        /// No such command or operation modifier.
        BAD_OPCODE = 0x02;
        /// A parameter is out of range.
        BAD_PARAMETER = 0x03;
        /// The command does not fit this stage of bring-up.
        BAD_SYSTEM_STATE = 0x04;
        /// The resource is reserved or does not exist.
        BAD_RESOURCE = 0x05;
        /// The resource is in use.
        RESOURCE_BUSY = 0x06;
        /// The card cannot do that much.
        EXCEEDS_LIMIT = 0x08;
        /// The resource has the wrong state or owner.
        BAD_RESOURCE_STATE = 0x09;
        /// The index lies outside its table.
        BAD_INDEX = 0x0a;
        /// The firmware image is corrupt.
        BAD_FLASH = 0x0b;
        /// Context memory is not mapped as it must be.
        ICM_ERROR = 0x0c;
        /// The queue pair is not in the state that the command starts from.
        BAD_QP_STATE = 0x10;
        /// A segment's address or size is wrong.
        BAD_SEGMENT = 0x20;
        /// A window is still bound to the region.
        WINDOW_BOUND = 0x21;
        /// The card has no memory of its own.
        NO_ATTACHED_MEMORY = 0x22;
        /// The management datagram was dropped.
        BAD_MAD = 0x30;
        /// The completion queue holds more entries than its new size.
        BAD_SIZE = 0x40;
        /// The command needs a card with several functions.
        NEEDS_MULTI_FUNCTION = 0x50;
    }
}

layouts! {
    /// The command register (HCR). It takes only 32-bit accesses, and its last word goes last.
    pub struct CommandRegister[0x1c, Big] {
        /// The input mailbox's bus address, or an immediate input.
        INPUT: u64 = quad(0x00);
        /// The input modifier: usually an object's number or a count.
        INPUT_MODIFIER: u32 = word(0x08);
        /// The output mailbox's bus address, or an immediate result.
        OUTPUT: u64 = quad(0x0c);
        /// Echoed in the command's event.
        TOKEN: u16 = half(0x14);
        /// The result, once `GO` is clear.
        STATUS: Status = word(0x18)[31:24];
        /// Set by the driver to start, and cleared by the card.
        GO: bool = word(0x18)[23];
        /// Asks for an event at the end.
        EVENT: bool = word(0x18)[22];
        /// On mlx4, flips with every command and is set in the first.
        TOGGLE: bool = word(0x18)[21];
        /// Selects a variant of the command.
        OP_MODIFIER: u8 = word(0x18)[19:12];
        /// The command.
        OPCODE: Opcode = word(0x18)[11:0];
    }

    /// One piece of memory in `MAP_FA`, `MAP_ICM_AUX` or `MAP_ICM`. It is aligned to its own size.
    pub struct MapRecord[16, Big] {
        /// The address in context memory. Only `MAP_ICM` reads it.
        ICM_ADDRESS: u64 = quad(0x00);
        /// The bus address, in units of [`ICM_PAGE_SIZE`].
        BUS_PAGE: u64 = quad(0x08)[63:12];
        /// Log2 of the size, in the same units.
        LOG_PAGES: u8 = quad(0x08)[5:0];
    }

    /// One page of a region or queue, in the memory translation table.
    pub struct MttEntry[8, Big] {
        /// The whole entry: the page's bus address plus one for `PRESENT`.
        VALUE: u64 = quad(0x00);
        /// Whether the card may use the entry.
        PRESENT: bool = quad(0x00)[0];
    }

    /// The head of `WRITE_MTT`'s mailbox. The entries follow.
    pub struct WriteMtt[16, Big] {
        /// The first entry's address in context memory, which on mthca includes the table's base.
        ADDRESS: u64 = quad(0x00);
    }

    /// What `QUERY_ADAPTER` returns.
    pub struct QueryAdapter[0x100, Big] {
        /// The bit of the 64-bit clear register that lowers INTx.
        INTERRUPT_PIN: u8 = byte(0x10);
        /// The board's name, with the bytes of each word reversed.
        BOARD_ID: [u8; 16] = bytes(0xf0);
    }

    /// The input modifier of `MAD_IFC`.
    pub struct MadModifier[4, Big] {
        /// Where a relayed datagram came from.
        SOURCE_LID: Lid = half(0x00);
        /// The port, from 1.
        PORT: u8 = byte(0x03);
    }

    /// How a relayed management datagram arrived. It follows the datagram in the mailbox.
    pub struct MadReceiveInfo[0x100, Big] {
        /// The queue pair that received it: 0 or 1.
        QPN: Qpn = word(0x00)[23:0];
        /// The queue pair that sent it.
        SOURCE_QPN: Qpn = word(0x08)[23:0];
        /// Its service level.
        SL: u8 = byte(0x0c)[7:4];
        /// Whether it had a global route header.
        HAS_GRH: bool = byte(0x0d)[7];
        /// The path bits of the LID that it was sent to.
        PATH_BITS: u8 = byte(0x0d)[6:0];
        /// The index of its partition key.
        PKEY_INDEX: u16 = half(0x12);
        /// Its global route header.
        GRH: [u8; 40] = bytes(0x40);
    }

    /// The head of a multicast table entry. Its [`MulticastMember`]s follow.
    pub struct MulticastEntry[0x20, Big] {
        /// The next entry with the same hash, or zero.
        NEXT: u32 = word(0x00)[31:6];
        /// On mlx4, what is steered: 0 for InfiniBand, 1 for Ethernet.
        PROTOCOL: u8 = word(0x04)[31:30];
        /// On mlx4, how many members follow.
        MEMBERS: u32 = word(0x04)[23:0];
        /// The group.
        GID: Gid = bytes(0x10);
    }

    /// A member of a multicast group.
    pub struct MulticastMember[4, Big] {
        /// On mthca, set in each member up to the end of the list.
        VALID: bool = word(0x00)[31];
        /// On mlx4, keeps the member's own sends from it.
        BLOCK_LOOPBACK: bool = word(0x00)[30];
        /// The member.
        QPN: Qpn = word(0x00)[23:0];
    }
}
