//! Bring-up, requests and commands. It shares nothing with the real driver but the layouts.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use bareverbs::bnxt_re::layout::*;
use bareverbs::hal::Platform;
use bareverbs::layout::Layout;
use bareverbs_model::{Card, Fabric, HostOptions, Model};

pub use crate::machine::*;

/// How many entries a page holds, of the command queue or of a notification or Ethernet ring.
pub const RING: u32 = 256;
/// The first of each kind of Ethernet object, and so the only one that most tests have.
pub const FIRST: u16 = 1;
/// In the command log and in faults, this marks a command's opcode.
pub const COMMAND_BIT: u16 = 0x8000;
const PCI_CAPABILITIES: u16 = 0x34;
const PCI_EXPRESS: u32 = 0x10;
const DEVICE_CONTROL_2: u16 = 0x28;
const ATOMIC_REQUESTER: u32 = 0x40;

pub struct Driver {
    machine: Machine,
    slots: u64,
    slots_filled: u32,
    notifications: u64,
    notifications_taken: u32,
    /// What has come through the notification ring, besides the ends of commands.
    set_aside: Vec<[u8; RING_ENTRY_SIZE]>,
    pub mac: [u8; 6],
    pub store: ConfigureBackingStore,
}

impl Deref for Driver {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl DerefMut for Driver {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }
}

pub fn doorbell(kind: DoorbellKind, id: u32, count: u32, entries: u32) -> Doorbell {
    Doorbell::ZERO
        .with(Doorbell::KIND, kind)
        .with(Doorbell::ID, id)
        .with(Doorbell::VALID, true)
        .with(Doorbell::INDEX, count % entries)
        .with(Doorbell::EPOCH, count / entries % 2 == 1)
}

pub fn id(id: u32) -> IdCommand {
    IdCommand::ZERO.with(IdCommand::ID, id)
}

impl Driver {
    pub fn with(card: &Card) -> Self {
        let mut machine = Machine::new(card, HostOptions::new());
        Self {
            slots: machine.allocate(PAGE),
            slots_filled: 0,
            notifications: machine.allocate(PAGE),
            notifications_taken: 0,
            set_aside: Vec::new(),
            mac: [0; 6],
            store: ConfigureBackingStore::ZERO,
            machine,
        }
    }

    pub fn cold() -> Self {
        Self::with(&Fabric::new().add(Model::BnxtRe).unwrap())
    }

    pub fn open_on(card: &Card) -> Self {
        let mut driver = Self::with(card);
        driver.boot();
        driver.start_roce();
        driver
    }

    pub fn open() -> Self {
        Self::open_on(&Fabric::new().add(Model::BnxtRe).unwrap())
    }

    pub fn allow_atomics(&self) {
        let read = |offset| self.host.config().read32(offset);
        let mut capability = read(PCI_CAPABILITIES) as u16 & 0xfc;
        while read(capability) & 0xff != PCI_EXPRESS {
            capability = (read(capability) >> 8) as u16 & 0xfc;
        }
        self.configure(capability + DEVICE_CONTROL_2, ATOMIC_REQUESTER);
    }

    /// Stores to a BAR in words of four bytes.
    pub fn put(&self, bar: u8, offset: usize, bytes: impl AsRef<[u8]>) {
        let bar = self.host.bar(bar).unwrap();
        for (at, &word) in (offset..).step_by(4).zip(bytes.as_ref().as_chunks().0) {
            // SAFETY: the card can reach nothing but the block.
            unsafe { bar.write32(at, u32::from_le_bytes(word)) }
        }
    }

    pub fn ring(&self, page: u32, doorbell: Doorbell) {
        self.put(DOORBELL_BAR, P5_DOORBELL_BASE + page as usize * PAGE, doorbell);
    }

    pub fn start_request(&mut self, kind: RequestKind, request: impl AsRef<[u8]>) {
        let header = RequestHeader::ZERO
            .with(RequestHeader::KIND, kind)
            .with(RequestHeader::COMPLETION_RING, NONE)
            .with(RequestHeader::TARGET, NONE)
            .with(RequestHeader::REPLY_ADDRESS, self.outbox);
        let short = ShortRequest::ZERO
            .with(ShortRequest::KIND, kind)
            .with(ShortRequest::SIGNATURE, SHORT_SIGNATURE)
            .with(ShortRequest::LENGTH, request.as_ref().len().max(RequestHeader::SIZE) as u16)
            .with(ShortRequest::ADDRESS, self.inbox);
        self.write(self.inbox, request);
        self.write(self.inbox, header);
        self.write(self.outbox, ReplyHeader::ZERO);
        self.put(REGISTER_BAR, REQUEST_WINDOW, short);
        self.put(REGISTER_BAR, REQUEST_TRIGGER, 1u32.to_le_bytes());
    }

    /// The last request's status, if its reply has come.
    pub fn reply(&self) -> Option<RequestStatus> {
        let header: ReplyHeader = self.load(self.outbox);
        (header.get(ReplyHeader::LENGTH) > 0).then(|| header.get(ReplyHeader::STATUS))
    }

    pub fn request(&mut self, kind: RequestKind, body: impl AsRef<[u8]>) -> Option<RequestStatus> {
        self.start_request(kind, body);
        self.sleep(Duration::from_micros(1));
        self.reply()
    }

    /// A request that must succeed, and the number in its reply.
    #[track_caller]
    pub fn demand(&mut self, kind: RequestKind, request: impl AsRef<[u8]>) -> u16 {
        let outcome = (self.request(kind, request), self.card.take_violations());
        assert_eq!(outcome, (Some(RequestStatus::OK), vec![]), "{kind:?}");
        self.load::<IdReply>(self.outbox).get(IdReply::SHORT_ID)
    }

    /// A command's event, unless it is still running after a wait.
    pub fn command(&mut self, opcode: Opcode, command: impl AsRef<[u8]>) -> Option<CommandEvent> {
        let mut bytes = command.as_ref().to_vec();
        bytes.resize(bytes.len().max(1).next_multiple_of(SLOT_SIZE), 0);
        let header = CommandHeader::read_from(&bytes).unwrap();
        let header = header
            .with(CommandHeader::OPCODE, opcode)
            .with(CommandHeader::SIZE_SLOTS, (bytes.len() / SLOT_SIZE) as u8)
            .with(CommandHeader::ANSWER_SLOTS, u8::MAX)
            .with(CommandHeader::ANSWER_ADDRESS, self.outbox);
        bytes[..SLOT_SIZE].copy_from_slice(&header.0);
        let producer = CommandProducer::ZERO.with(CommandProducer::FIRST, self.slots_filled == 0);
        for slot in bytes.chunks(SLOT_SIZE) {
            self.write(self.slots + u64::from(self.slots_filled % RING) * SLOT_SIZE as u64, slot);
            self.slots_filled += 1;
        }
        let producer = producer.with(CommandProducer::SLOTS, self.slots_filled as u16);
        self.put(REGISTER_BAR, COMMAND_PRODUCER, producer);
        self.put(REGISTER_BAR, COMMAND_TRIGGER, 1u32.to_le_bytes());
        self.sleep(Duration::from_micros(1));
        self.set_aside = self.events();
        let is_end = |event: &CommandEvent| {
            (event.get(CommandEvent::KIND), event.get(CommandEvent::OPCODE))
                == (EntryKind::COMMAND, opcode)
        };
        self.set_aside.pop_if(|entry| is_end(&CommandEvent(*entry))).map(CommandEvent)
    }

    pub fn status(&mut self, opcode: Opcode, command: impl AsRef<[u8]>) -> CommandStatus {
        self.command(opcode, command).expect("the command ends").get(CommandEvent::STATUS)
    }

    /// A command that must succeed, and the number in its event.
    #[track_caller]
    pub fn must(&mut self, opcode: Opcode, command: impl AsRef<[u8]>) -> u32 {
        let event = self.command(opcode, command).expect("the command ends");
        let outcome = (event.get(CommandEvent::STATUS), self.card.take_violations());
        assert_eq!(outcome, (CommandStatus::OK, vec![]), "{opcode:?}");
        event.get(CommandEvent::ID)
    }

    /// The entry at `count` of a notification or Ethernet ring, if the card has written it.
    pub fn entry(&self, ring: u64, count: u32) -> Option<[u8; RING_ENTRY_SIZE]> {
        let entry: RingEntry = self.load(ring + u64::from(count % RING) * RING_ENTRY_SIZE as u64);
        (entry.get(RingEntry::PHASE) != (count / RING % 2 == 1)).then_some(entry.0)
    }

    /// Takes the waiting notifications, and arms their ring.
    pub fn events(&mut self) -> Vec<[u8; RING_ENTRY_SIZE]> {
        let mut events = std::mem::take(&mut self.set_aside);
        while let Some(entry) = self.entry(self.notifications, self.notifications_taken) {
            events.push(entry);
            self.notifications_taken += 1;
        }
        self.ring(0, doorbell(DoorbellKind::NQ_ARM, FIRST.into(), self.notifications_taken, RING));
        events
    }

    pub fn event_kinds(&mut self) -> Vec<EntryKind> {
        self.events().iter().map(|&entry| RingEntry(entry).get(RingEntry::KIND)).collect()
    }

    /// Resets the function, and lays out a backing store with room for a few objects of each kind.
    pub fn reset(&mut self) {
        use {BackingStoreNeeds as N, BackingTable as T, ConfigureBackingStore as C};
        self.demand(RequestKind::FUNC_RESET, []);
        self.demand(RequestKind::FUNC_BACKING_STORE_QCAPS, []);
        let needs: N = self.load(self.outbox);
        self.store = C::ZERO
            .with(C::QP_FOR_QP1, needs.get(N::QP_FOR_QP1))
            .with(C::QP_FOR_ETHERNET, needs.get(N::QP_FOR_ETHERNET))
            .with(C::SRQ_FOR_ETHERNET, needs.get(N::SRQ_FOR_ETHERNET))
            .with(C::CQ_FOR_ETHERNET, needs.get(N::CQ_FOR_ETHERNET))
            .with(C::VNICS, needs.get(N::VNIC_MAX))
            .with(C::RING_TABLES, needs.get(N::RING_TABLE_MAX));
        for (table, size, entries) in [
            (T::QP, N::QP_SIZE, 32),
            (T::SRQ, N::SRQ_SIZE, 48),
            (T::CQ, N::CQ_SIZE, 80),
            (T::VNIC, N::VNIC_SIZE, 32),
            (T::STATISTICS, N::STATISTICS_SIZE, needs.get(N::STATISTICS_MAX)),
            (T::REGION, N::REGION_SIZE, 32),
            (T::TIMER, N::TIMER_SIZE, 32),
            (T::SLOW_RING, N::SCHEDULER_SIZE, 128),
            (T::FAST_RINGS[0], N::SCHEDULER_SIZE, 64),
            (T::FAST_RINGS[1], N::SCHEDULER_SIZE, 64),
        ] {
            let length = entries as usize * usize::from(needs.get(size));
            let page = if length > PAGE { PageSize::KIB_64 } else { PageSize::KIB_4 };
            let address = self.allocate(1 << page.shift().unwrap());
            self.write(address, vec![needs.get(N::FILL_BYTE); length]);
            self.store = (self.store.with(table.present, true).with(table.address, address))
                .with(table.paging, Paging::ZERO.with(Paging::PAGE_SIZE, page))
                .with(table.entry_size, needs.get(size));
            table.entries.into_iter().for_each(|field| self.store.set(field, entries));
        }
    }

    /// Everything up to a live link and a command queue, with one notification ring.
    pub fn boot(&mut self) {
        use {CommandQueueSetup as S, ConfigureFunction as C, RequestKind as K};
        self.reset();
        self.demand(K::FUNC_BACKING_STORE_CFG, self.store);
        let driver = RegisterDriver::ZERO.with(RegisterDriver::HAS_EVENTS, true);
        self.demand(K::FUNC_DRV_RGTR, driver.with(RegisterDriver::WANTS_LINK_STATUS, true));
        let mut reservation = C::ZERO.with(C::FUNCTION, NONE);
        for (given, wanted) in [
            (C::HAS_VECTORS, C::VECTORS),
            (C::HAS_STATISTICS, C::STATISTICS),
            (C::HAS_VNICS, C::VNICS),
            (C::HAS_COMPLETION_RINGS, C::COMPLETION_RINGS),
            (C::HAS_TRANSMIT_RINGS, C::TRANSMIT_RINGS),
            (C::HAS_RECEIVE_RINGS, C::RECEIVE_RINGS),
        ] {
            reservation = reservation.with(given, true).with(wanted, 2);
        }
        self.demand(K::FUNC_CFG, reservation);
        self.demand(K::RING_ALLOC, ring(RingKind::NOTIFICATION, self.notifications));
        self.demand(K::PORT_PHY_CFG, ConfigurePhy::ZERO);
        self.demand(
            K::FUNC_CFG,
            reservation.with(C::HAS_EVENT_RING, true).with(C::EVENT_RING, FIRST),
        );
        self.demand(K::FUNC_QCAPS, []);
        self.mac = self.load::<FunctionCapabilities>(self.outbox).get(FunctionCapabilities::MAC);
        let setup = S::ZERO.with(S::ADDRESS, self.slots).with(S::SLOTS, RING as u16);
        self.put(REGISTER_BAR, COMMAND_QUEUE_SETUP, setup.with(S::EVENT_RING, FIRST));
    }

    pub fn statistics(&mut self, roce: bool) -> AllocateStatistics {
        AllocateStatistics::ZERO
            .with(AllocateStatistics::ADDRESS, self.allocate(256))
            .with(AllocateStatistics::LENGTH, Statistics::SIZE as u16)
            .with(AllocateStatistics::ROCE, roce)
    }

    pub fn start_roce(&mut self) {
        use {AllocateFilter as F, RequestKind as K};
        self.demand(K::VNIC_ALLOC, []);
        let vnic = ConfigureVnic::ZERO.with(ConfigureVnic::VNIC, FIRST);
        self.demand(K::VNIC_CFG, vnic.with(ConfigureVnic::ROCE_ONLY, true));
        let filter = F::ZERO.with(F::RECEIVE, true).with(F::HAS_MAC, true).with(F::HAS_VNIC, true);
        self.demand(K::CFA_L2_FILTER_ALLOC, filter.with(F::MAC, self.mac).with(F::VNIC, FIRST));
        let statistics = self.statistics(true);
        let statistics = self.demand(K::STAT_CTX_ALLOC, statistics).into();
        let start = InitializeFirmware::ZERO.with(InitializeFirmware::STATISTICS, statistics);
        self.must(Opcode::INITIALIZE_FW, start);
    }
}

/// A ring of one page, whose notifications go to the first notification ring.
pub fn ring(kind: RingKind, address: u64) -> AllocateRing {
    use AllocateRing as A;
    let ring = A::ZERO.with(A::KIND, kind).with(A::ADDRESS, address).with(A::ENTRIES, RING);
    (ring.with(A::INTERRUPT_MODE, InterruptMode::MSIX))
        .with(A::HAS_NOTIFICATION_RING, true)
        .with(A::NOTIFICATION_RING, FIRST)
}
