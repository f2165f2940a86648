//! A software card on a board with fixed memory, which can also put words in the card's mouth.

use std::alloc::{GlobalAlloc, Layout};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Arc, Mutex};

use bareverbs::hal::{BusAddr, Clock, DmaAlloc, DmaBlock, Mmio, PciConfig, Platform, Region};
use bareverbs::mlx4::layout::{COMMAND_REGISTER, CommandRegister, Opcode};
use bareverbs_model::{Card, Host, HostOptions};

/// Changes the first bytes of a command's mailbox.
pub type Lie = Box<dyn FnMut(Opcode, &mut [u8; 256]) + Send>;

pub struct Board {
    /// The vendor and device numbers, in place of the card's.
    pub identity: Option<u32>,
    /// Bits of the PCI command register that read as set, whatever was written.
    pub stuck: u32,
    /// Whether the card says that it has more PCI functions than this one.
    pub has_siblings: bool,
    pub lie: Mutex<Option<Lie>>,
    /// The same for the input, before the card reads it.
    pub censor: Mutex<Option<Lie>>,
    pub memory: Arc<Memory>,
    command: Mutex<CommandRegister>,
}

/// Outlives the board for as long as a test keeps it, to see what is left in it.
pub struct Memory {
    pub dma: Region,
    pub private: Region,
    blocks: [Option<DmaBlock>; 2],
    host: Host,
}

impl Board {
    pub fn new(card: &Card, page_size: usize, dma_bytes: usize, private_bytes: usize) -> Self {
        Self::skewed(card, page_size, [dma_bytes, private_bytes], 8)
    }

    /// Its regions, of those sizes, start `skip` bytes past a page, as static arrays may.
    pub fn skewed(card: &Card, page_size: usize, sizes: [usize; 2], skip: usize) -> Self {
        let host = card.host_with(HostOptions::new().page_size(page_size)).unwrap();
        let blocks = sizes.map(|size| {
            host.alloc(Layout::from_size_align(skip + size, page_size).unwrap(), BusAddr::MAX)
                .unwrap()
        });
        // SAFETY: each block is given to one region, and is freed only with it.
        let (dma, private) = unsafe {
            let bytes = |block: &DmaBlock| {
                let start = block.cpu().add(skip).cast::<MaybeUninit<u8>>();
                slice::from_raw_parts_mut(start.as_ptr(), block.layout().size() - skip)
            };
            let dma = Region::for_dma(bytes(&blocks[0]), blocks[0].bus().offset(skip), page_size);
            (dma, Region::private(bytes(&blocks[1])))
        };
        let memory = Arc::new(Memory { dma, private, blocks: blocks.map(Some), host });
        Self {
            identity: None,
            stuck: 0,
            has_siblings: false,
            lie: Mutex::new(None),
            censor: Mutex::new(None),
            memory,
            command: Mutex::new(CommandRegister::ZERO),
        }
    }

    fn registers(&self) -> &dyn Mmio {
        self.memory.host.bar(0).unwrap()
    }

    fn mailbox_at(&self, bus: u64) -> Option<NonNull<[u8; 256]>> {
        let block = self.memory.blocks[0].as_ref()?;
        let offset = bus
            .checked_sub(block.bus().0)
            .filter(|offset| offset + 256 <= block.layout().size() as u64)?;
        // SAFETY: the offset is inside the block.
        Some(unsafe { block.cpu().add(offset as usize) }.cast())
    }
}

impl Memory {
    /// All of the DMA memory, and where the card finds it.
    pub fn window(&self) -> (NonNull<[u8]>, BusAddr) {
        let block = self.blocks[0].as_ref().unwrap();
        (NonNull::slice_from_raw_parts(block.cpu(), block.layout().size()), block.bus())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the blocks came from this host, and the driver that used them has gone.
        self.blocks
            .iter_mut()
            .filter_map(Option::take)
            .for_each(|block| unsafe { self.host.free(block) });
    }
}

// SAFETY: the host vouches for the card, the regions stay in place, and the model keeps to the
// addresses that it is given.
unsafe impl Platform for Board {
    fn config(&self) -> &dyn PciConfig {
        self
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        if index == 0 { Some(self) } else { self.memory.host.bar(index) }
    }

    fn dma(&self) -> &dyn DmaAlloc {
        &self.memory.dma
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        &self.memory.private
    }

    fn clock(&self) -> &dyn Clock {
        &self.memory.host
    }
}

// SAFETY: accesses go on to the host's card.
unsafe impl PciConfig for Board {
    fn read32(&self, offset: u16) -> u32 {
        let word = self.memory.host.config().read32(offset);
        match offset {
            0 => self.identity.unwrap_or(word),
            4 => word | self.stuck,
            0x0c => word | u32::from(self.has_siblings) << 23,
            _ => word,
        }
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.memory.host.config().write32(offset, value) }
    }
}

// SAFETY: each access goes on to the host's window.
unsafe impl Mmio for Board {
    fn size(&self) -> usize {
        self.registers().size()
    }

    fn read32(&self, offset: usize) -> u32 {
        let (word, mut command) = (self.registers().read32(offset), self.command.lock().unwrap());
        if offset == COMMAND_REGISTER + CommandRegister::GO.offset()
            && command.get(CommandRegister::GO)
        {
            let mut now = *command;
            now.0[CommandRegister::GO.offset()..].copy_from_slice(&word.to_le_bytes());
            command.set(CommandRegister::GO, now.get(CommandRegister::GO));
            if !command.get(CommandRegister::GO)
                && let Some(lie) = &mut *self.lie.lock().unwrap()
                && let Some(mut answer) = self.mailbox_at(command.get(CommandRegister::OUTPUT))
            {
                // SAFETY: the card has written the mailbox, and the driver has not read it yet.
                lie(command.get(CommandRegister::OPCODE), unsafe { answer.as_mut() });
            }
        }
        word
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        let (mut command, place) =
            (self.command.lock().unwrap(), offset.wrapping_sub(COMMAND_REGISTER));
        if place < CommandRegister::SIZE {
            command.0[place..][..4].copy_from_slice(&value.to_le_bytes());
        }
        if place == CommandRegister::GO.offset()
            && let Some(censor) = &mut *self.censor.lock().unwrap()
            && let Some(mut input) = self.mailbox_at(command.get(CommandRegister::INPUT))
        {
            // SAFETY: the driver has written the mailbox, and the card has not been told yet.
            censor(command.get(CommandRegister::OPCODE), unsafe { input.as_mut() });
        }
        // SAFETY: the caller's duty is the same.
        unsafe { self.registers().write32(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.registers().write64(offset, value) }
    }
}
