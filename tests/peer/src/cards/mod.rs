//! Stand-ins for cards. Each reads one stack's rings as its card would, and writes completions.
//!
//! A family's file starts with the differences between the stacks that are intended.

mod bnxt_re;
mod mellanox;
mod mlx4;
mod mlx5;
mod mthca;

use std::ptr::{self, NonNull};

use anyhow::Result;
use bareverbs::backend::Service;
use bareverbs::layout::Layout;

use crate::kernel::Command;
use crate::libibverbs::{Sizes, Verb};

/// Queue pairs and shared queues are numbered from here, in the order of their creation.
pub const FIRST_QPN: u32 = 0x48;
pub const FIRST_SRQN: u32 = 0x31;

/// The cards of each family.
static FAMILIES: &[&[Row]] = &[mlx5::CARDS, mlx4::CARDS, mthca::CARDS, bnxt_re::CARDS];

pub fn all() -> impl Iterator<Item = &'static Row> {
    FAMILIES.iter().copied().flatten()
}

/// A card, as the kernel describes it.
#[derive(Debug)]
pub struct Row {
    pub name: &'static str,
    /// How many times fewer instructions than C the raw level must take, in the mean of `cost`'s
    /// cases. A card without a target is measured only when it is named.
    pub target: Option<f64>,
    pub pci_id: (u16, u16),
    pub abi: u32,
    /// `enum ibv_device_cap_flags`.
    pub flags: u32,
    /// The most entries in a list.
    pub sges: u32,
    /// How many of its two ports, from the first, carry InfiniBand. The rest carry Ethernet.
    pub infiniband_ports: u8,
    /// The longest batch that `diff` posts.
    pub batch: usize,
    /// Whether C copes with a gather entry of no bytes, and with a request that it must refuse.
    pub takes_odd_lists: bool,
    /// Sizes near these that both stacks make the same rings for.
    pub ask: fn(Sizes) -> Sizes,
    /// The sizes that the kernel's driver gives a queue pair that asks for these.
    pub grant: fn(Service, Sizes) -> Sizes,
    pub habits: Habits,
    pub new: fn() -> Box<dyn Card>,
}

/// Where a family keeps `diff` from its usual operations.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub inline_bytes: u32,
    /// The one length of list that its shared receive queues have.
    pub srq_sges: Option<u32>,
    /// Whether a failure stops its queue pair, whose other requests the stacks then flush. Such a
    /// family's C queues may also hold more than they say.
    pub flushes_in_software: bool,
    /// From this capacity on, both stacks give a completion queue the same ring.
    pub least_capacity: u32,
    /// Whether a resize ends with a doorbell.
    pub acknowledges_resizes: bool,
    /// Whether the stacks allow lists and inline data of different lengths for the same request.
    pub has_other_lengths: bool,
    /// Whether its odd GIDs on Ethernet are of RoCE v2.
    pub has_roce_v2: bool,
    /// Whether C also has `ibv_wr_*` and `ibv_start_poll`, and can do without their locks.
    pub has_extended_calls: bool,
}

impl Habits {
    pub const NONE: Self = Self {
        inline_bytes: u32::MAX,
        srq_sges: None,
        flushes_in_software: false,
        least_capacity: 1,
        acknowledges_resizes: false,
        has_other_lengths: false,
        has_roce_v2: false,
        has_extended_calls: false,
    };
}

impl Row {
    pub fn is_ethernet(&self, port: u8) -> bool {
        port > self.infiniband_ports
    }
}

/// Something that a card can see, with intended differences masked. It must be the same in both stacks.
#[derive(Debug, PartialEq, Eq)]
pub struct Sight {
    pub what: &'static str,
    /// The queue that it belongs to.
    pub queue: u32,
    pub bytes: Vec<u8>,
}

/// A message that arrives.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    /// One of the sends, or a write with an immediate.
    pub verb: Verb,
    pub bytes: u32,
    /// Its immediate, or the key that it invalidates.
    pub word: u32,
    pub source_qpn: u32,
    pub lid: u16,
    pub service_level: u8,
    pub path_bits: u8,
    pub routed: bool,
}

/// The request that a completion is for.
#[derive(Clone, Copy, Debug)]
pub enum Finished {
    /// The send that follows `silent` others, which succeed without a completion.
    Send { silent: u32, bytes: u32 },
    /// The oldest receive.
    Receive(Message),
    /// One of a shared queue's outstanding receives, counted from the oldest.
    Shared { srqn: u32, nth: usize, xrc: bool, message: Message },
}

/// A completion to write.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub qpn: u32,
    pub finished: Finished,
    /// For a failure, a number from which the card chooses its syndrome and its own code.
    pub failure: Option<u32>,
}

pub trait Card {
    /// Takes the driver's part of a command, and fills in its part of the reply.
    fn command(&mut self, command: Command, request: &[u8], reply: &mut [u8]);

    /// Runs a method of one of the driver's own objects, and tells whether it has that.
    fn method(&mut self, _object: u16, _attributes: &[u8]) -> bool {
        false
    }

    /// Takes note of registers that the stack has mapped.
    fn mapped(&mut self, offset: u64, registers: Memory);

    /// All that has come into view since the last look: new descriptors, records and doorbells.
    fn look(&mut self) -> Vec<Sight>;

    /// Fetches a queue pair's new sends, and leaves the others' memory out of the CPU's caches.
    fn fetch_sends(&mut self, qpn: u32);

    /// Writes a completion, and returns how many later requests of its queue it flushes too. It
    /// fails if the request's descriptor has changed since it was fetched.
    fn complete(&mut self, outcome: &Outcome) -> Result<u32>;

    /// Flips a bit in the next send descriptor of a queue pair, which has been posted and not seen.
    fn flip(&mut self, qpn: u32);
}

/// The layout at the start of `bytes`, with zeroes for whatever they lack.
pub fn view<L: Layout>(bytes: &[u8]) -> L {
    let mut value = L::ZERO;
    let len = bytes.len().min(L::SIZE);
    value.as_mut()[..len].copy_from_slice(&bytes[..len]);
    value
}

/// Memory that a stack has given to its card.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
}

impl From<NonNull<[u8]>> for Memory {
    fn from(memory: NonNull<[u8]>) -> Self {
        Self { start: memory.as_ptr().cast(), len: memory.len() }
    }
}

impl Memory {
    /// What a doorbell page holds wherever no doorbell has rung since the last look.
    const SILENCE: u8 = 0xa5;
    pub const NONE: Self = Self { start: ptr::dangling_mut(), len: 0 };

    /// # Safety
    ///
    /// The stack has given those bytes to the card, and keeps them for as long as the card uses them.
    pub unsafe fn at(address: u64, len: usize) -> Self {
        Self { start: ptr::with_exposed_provenance_mut(address as usize), len }
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "{len} bytes at {offset} lie outside {self:?}");
        Self { start: self.start.wrapping_add(offset), len }
    }

    fn read<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the memory is the card's, and the one thread is not in the stack now.
        read(unsafe { &*ptr::slice_from_raw_parts(self.start, self.len) })
    }

    pub fn bytes(self) -> Vec<u8> {
        self.read(<[u8]>::to_vec)
    }

    pub fn get<L: Layout>(self, offset: usize) -> L {
        self.part(offset, L::SIZE).read(view)
    }

    pub fn put(self, offset: usize, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        // SAFETY: as in `read`.
        unsafe { self.part(offset, bytes.len()).start.copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn silence(self) {
        self.put(0, vec![Self::SILENCE; self.len]);
    }

    /// The contents and the offsets of the registers of `size` bytes that have been written since
    /// the last call. The size is a power of two, up to 256.
    pub fn take_writes(self, size: usize) -> Vec<(usize, Vec<u8>)> {
        /// Few registers are ever written, so they are first compared in blocks of this size.
        const SILENT: [u8; 256] = [Memory::SILENCE; _];
        let is_written = |bytes: &[u8]| *bytes != SILENT[..bytes.len()];
        let mut written = Vec::new();
        self.read(|bytes| {
            let blocks = bytes.chunks(SILENT.len()).zip((0..).step_by(SILENT.len()));
            for (block, start) in blocks.filter(|(block, _)| is_written(block)) {
                let registers = (start..).step_by(size).zip(block.chunks(size));
                written.extend(
                    registers.filter(|it| is_written(it.1)).map(|it| (it.0, it.1.to_vec())),
                );
            }
        });
        for &(offset, _) in &written {
            self.put(offset, &SILENT[..size]);
        }
        written
    }
}

/// A ring of equal entries.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub memory: Memory,
    pub entries: u32,
    pub stride: usize,
}

impl Ring {
    pub const NONE: Self = Self { memory: Memory::NONE, entries: 0, stride: 0 };

    /// # Safety
    ///
    /// As for [`Memory::at`].
    pub unsafe fn at(address: u64, entries: u32, stride: usize) -> Self {
        // SAFETY: the caller's duty is the same.
        Self { memory: unsafe { Memory::at(address, entries as usize * stride) }, entries, stride }
    }

    pub fn entry(&self, index: u32) -> Memory {
        self.memory.part((index % self.entries) as usize * self.stride, self.stride)
    }

    /// Whether that index is on an odd pass of a ring that has a power of two of them.
    pub fn is_odd(&self, index: u32) -> bool {
        index & self.entries != 0
    }
}
