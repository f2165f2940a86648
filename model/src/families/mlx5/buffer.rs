//! The memory of a queue, whose pages its command has listed.

use alloc::sync::Arc;

use super::command::Call;
use super::layout::{PAGE_LIST, PAGE_SHIFT};
use super::limits::LOG_MAX_RING;
use crate::Rule;
use crate::families::mellanox::receive::Paged;
use crate::function::{Function, require};

#[derive(Clone)]
pub(super) struct Buffer {
    pages: Arc<[u64]>,
    shift: u32,
    /// Where it starts in its first page.
    start: u64,
}

impl Buffer {
    /// `log_page` is less 12, and `offset` counts 64ths of a page.
    pub(super) fn new(
        function: &mut Function,
        call: &Call,
        (log_page, offset): (u8, u8),
        bytes: u64,
    ) -> Result<Self, Rule> {
        require!(function, log_page < 32, BadParameter, "pages of 2^{log_page} x 4 KiB");
        let shift = PAGE_SHIFT + u32::from(log_page);
        let start = u64::from(offset) << (shift - 6);
        let (needed, listed) =
            ((start + bytes).div_ceil(1 << shift) as usize, call.list(PAGE_LIST).len());
        require!(
            function,
            needed <= listed,
            PageAbsent,
            "{:?} lists {listed} of {needed} pages",
            call.opcode
        );
        let pages: Arc<[u64]> = call.list(PAGE_LIST).take(needed).collect();
        for page in pages.iter() {
            require!(
                function,
                page.is_multiple_of(1 << shift),
                Misaligned,
                "a page of 2^{shift} bytes at {page:#x}"
            );
        }
        Ok(Self { pages, shift, start })
    }

    /// The bus address of the byte at `offset`, which is inside the buffer.
    #[inline]
    pub(super) fn at(&self, offset: u64) -> u64 {
        let offset = self.start + offset;
        self.pages[(offset >> self.shift) as usize] | offset & ((1 << self.shift) - 1)
    }
}

impl Paged for Buffer {
    type Card = Function;

    #[inline]
    fn locate(&mut self, _: &mut Function, offset: u64) -> Result<u64, Rule> {
        Ok(self.at(offset))
    }
}

/// What a CQE and an EQE have alike: their size, and an owner bit at the end.
pub(super) const ENTRY_BYTES: usize = 64;

/// A ring of CQEs or EQEs. An entry of 128 bytes has its contents in its second half.
pub(super) struct EntryRing {
    buffer: Buffer,
    pub(super) size: u32,
    stride: u64,
}

impl EntryRing {
    pub(super) fn new(
        function: &mut Function,
        call: &Call,
        pages: (u8, u8),
        log_size: u8,
        stride: u64,
    ) -> Result<Self, Rule> {
        require!(
            function,
            log_size <= LOG_MAX_RING,
            BadParameter,
            "a ring of 2^{log_size} entries"
        );
        Ok(Self {
            buffer: Buffer::new(function, call, pages, stride << log_size)?,
            size: 1 << log_size,
            stride,
        })
    }

    fn entry(&self, index: u32) -> u64 {
        self.buffer
            .at(u64::from(index & (self.size - 1)) * self.stride + self.stride - ENTRY_BYTES as u64)
    }

    fn owner(&self, index: u32) -> u8 {
        (index & self.size != 0).into()
    }

    /// The last byte of the entry at `index`, if its owner bit says that the card has written it.
    pub(super) fn written(&self, function: &mut Function, index: u32) -> Result<Option<u8>, Rule> {
        let mut entry = [0; ENTRY_BYTES];
        function.read(self.entry(index), &mut entry)?;
        Ok(entry.last().copied().filter(|last| last & 1 == self.owner(index)))
    }

    #[inline]
    pub(super) fn write(
        &self,
        function: &mut Function,
        index: u32,
        mut entry: [u8; ENTRY_BYTES],
    ) -> Result<(), Rule> {
        entry[ENTRY_BYTES - 1] = entry[ENTRY_BYTES - 1] & !1 | self.owner(index);
        function.publish(self.entry(index), &entry)
    }
}
