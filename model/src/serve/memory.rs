//! The memory that a guest has shared with its card.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};
use std::vec::Vec;

use rustix::fs::SealFlags;
use rustix::mm::{MapFlags, ProtFlags};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use crate::BusError;

/// Behind an IOMMU a guest shares page by page, so this allows it 4 GiB at the least.
const MAX_WINDOWS: usize = 1 << 20;
const MAX_FILES: usize = 64;

/// Why memory was not accepted.
#[derive(Debug, thiserror::Error)]
pub(super) enum MapError {
    #[error("it is empty, or passes the end of the address space or of its file")]
    Bounds,
    #[error("it overlaps memory that is already shared")]
    Overlap,
    #[error("a card takes {MAX_WINDOWS} ranges in {MAX_FILES} files at most")]
    TooMany,
    #[error("its file could shrink; use a memfd with F_SEAL_SHRINK, as memory-backend-memfd is")]
    Unsealed,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A run of bus addresses, and where it is in a file.
struct Window {
    file: Arc<MmapRegion>,
    offset: usize,
    size: usize,
    writable: bool,
}

#[derive(PartialEq)]
struct FileKey {
    device: u64,
    inode: u64,
    size: u64,
    writable: bool,
}

#[derive(Default)]
pub(super) struct Memory {
    windows: BTreeMap<u64, Window>,
    /// Each file is mapped once, whole: a mapping for each window would exceed the kernel's limit.
    files: Vec<(FileKey, Weak<MmapRegion>)>,
}

impl Memory {
    /// Shows `size` bytes of `file`, from `offset`, at bus address `address`.
    pub(super) fn map(
        &mut self,
        address: u64,
        size: u64,
        (file, offset): (File, u64),
        writable: bool,
    ) -> Result<(), MapError> {
        let last = size.checked_sub(1).and_then(|rest| address.checked_add(rest));
        if self.overlapping(address, last.ok_or(MapError::Bounds)?).is_some() {
            return Err(MapError::Overlap);
        }
        if self.windows.len() == MAX_WINDOWS {
            return Err(MapError::TooMany);
        }
        let file = self.map_file(file, writable)?;
        if offset.checked_add(size).is_none_or(|end| end > file.size() as u64) {
            return Err(MapError::Bounds);
        }
        let window = Window { file, offset: offset as usize, size: size as usize, writable };
        self.windows.insert(address, window);
        Ok(())
    }

    fn map_file(&mut self, file: File, writable: bool) -> Result<Arc<MmapRegion>, MapError> {
        // Touching a page that its file has lost raises SIGBUS. The size is read after the seal.
        if !rustix::fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        {
            return Err(MapError::Unsealed);
        }
        let about = file.metadata()?;
        let key = FileKey { device: about.dev(), inode: about.ino(), size: about.len(), writable };
        self.files.retain(|(_, mapping)| mapping.strong_count() != 0);
        let known = self.files.iter().find(|(known, _)| *known == key);
        if let Some(mapping) = known.and_then(|(_, mapping)| mapping.upgrade()) {
            return Ok(mapping);
        }
        if self.files.len() == MAX_FILES {
            return Err(MapError::TooMany);
        }
        let size = usize::try_from(key.size).map_err(|_| MapError::Bounds)?;
        let rights = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let (rights, shared) = (rights.bits() as i32, MapFlags::SHARED.bits() as i32);
        let mapping = MmapRegion::build(Some(FileOffset::new(file, 0)), size, rights, shared);
        let mapping = Arc::new(mapping.map_err(io::Error::other)?);
        self.files.push((key, Arc::downgrade(&mapping)));
        Ok(mapping)
    }

    /// Takes back every window that has a byte from `first` to `last`.
    pub(super) fn unmap(&mut self, first: u64, last: u64) {
        while let Some((start, _)) = self.overlapping(first, last) {
            self.windows.remove(&start);
        }
    }

    /// The highest window that has a byte from `first` to `last`.
    fn overlapping(&self, first: u64, last: u64) -> Option<(u64, &Window)> {
        let (&start, window) = self.windows.range(..=last).next_back()?;
        (start + (window.size as u64 - 1) >= first).then_some((start, window))
    }

    pub(super) fn read(&self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        self.each_piece(address, into.len(), false, |memory, range| {
            let into = &mut into[range];
            let mut word = Word::default();
            if into.len() <= size_of::<Word>() {
                memory.copy_to(&mut word.0[..into.len()]);
                into.copy_from_slice(&word.0[..into.len()]);
            } else {
                memory.copy_to(into);
            }
        })
    }

    pub(super) fn write(&self, address: u64, from: &[u8]) -> Result<(), BusError> {
        self.each_piece(address, from.len(), true, |memory, range| {
            let from = &from[range];
            let mut word = Word::default();
            if from.len() <= size_of::<Word>() {
                word.0[..from.len()].copy_from_slice(from);
                memory.copy_from(&word.0[..from.len()]);
            } else {
                memory.copy_from(from);
            }
        })
    }

    /// Gives `copy` the part of an access that lies in each window, and its place in the access.
    fn each_piece(
        &self,
        address: u64,
        length: usize,
        writing: bool,
        mut copy: impl FnMut(VolatileSlice<'_>, Range<usize>),
    ) -> Result<(), BusError> {
        // The guest's CPUs see a card's accesses in order, as on PCI: data before its owner bit.
        fence(Ordering::AcqRel);
        let mut done = 0;
        while done < length {
            let at = address.checked_add(done as u64).ok_or(BusError::Unmapped)?;
            let (start, window) = self.overlapping(at, at).ok_or(BusError::Unmapped)?;
            if writing && !window.writable {
                return Err(BusError::ReadOnly);
            }
            let inside = (at - start) as usize;
            let count = (length - done).min(window.size - inside);
            let memory = window.file.get_slice(window.offset + inside, count);
            copy(memory.map_err(|_| BusError::Unmapped)?, done..done + count);
            done += count;
        }
        Ok(())
    }
}

/// `vm-memory` copies a word in one access only if both of its ends are aligned.
#[derive(Default)]
#[repr(align(8))]
struct Word([u8; 8]);

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::MemfdFlags;

    use super::*;

    const PAGE: u64 = 4096;

    fn unsealed(pages: u64) -> File {
        let file = File::from(rustix::fs::memfd_create("ram", MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(pages * PAGE).unwrap();
        file
    }

    fn ram(pages: u64) -> File {
        let file = unsealed(pages);
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        file
    }

    fn at(file: &File, offset: u64) -> (File, u64) {
        (file.try_clone().unwrap(), offset)
    }

    #[test]
    fn an_access_follows_its_addresses_across_windows() {
        let (file, mut memory) = (ram(4), Memory::default());
        memory.map(0x10000, PAGE, at(&file, 3 * PAGE), true).unwrap();
        memory.map(0x11000, PAGE, at(&file, PAGE), true).unwrap();
        memory.write(0x10ffd, b"0123456789abcdef").unwrap();

        let mut bytes = [0; 16];
        file.read_exact_at(&mut bytes[..3], 4 * PAGE - 3).unwrap();
        file.read_exact_at(&mut bytes[3..], PAGE).unwrap();
        assert_eq!(&bytes, b"0123456789abcdef");
        bytes = [0; 16];
        memory.read(0x10ffd, &mut bytes).unwrap();
        assert_eq!(&bytes, b"0123456789abcdef");
    }

    #[test]
    fn only_what_is_shared_can_be_reached() {
        let (file, mut memory) = (ram(4), Memory::default());
        memory.map(PAGE, PAGE, at(&file, PAGE), true).unwrap();
        memory.map(0u64.wrapping_sub(PAGE), PAGE, at(&file, 0), false).unwrap();
        assert_eq!(memory.write(PAGE - 1, &[1]), Err(BusError::Unmapped));
        assert_eq!(memory.write(2 * PAGE - 1, &[1, 1]), Err(BusError::Unmapped));
        assert_eq!(memory.write(u64::MAX, &[1]), Err(BusError::ReadOnly));
        assert_eq!(memory.read(u64::MAX, &mut [0]), Ok(()));
        assert_eq!(memory.read(u64::MAX, &mut [0, 0]), Err(BusError::Unmapped));
        memory.unmap(2 * PAGE - 1, 2 * PAGE - 1);
        assert_eq!(memory.read(PAGE, &mut [0]), Err(BusError::Unmapped));
    }

    #[test]
    fn memory_that_could_fault_is_refused() {
        let (file, mut memory) = (ram(2), Memory::default());
        memory.map(PAGE, PAGE, at(&file, 0), true).unwrap();
        let mut map = |address, size, file| memory.map(address, size, file, true).unwrap_err();
        assert!(matches!(map(0, 0, at(&file, 0)), MapError::Bounds));
        assert!(matches!(map(u64::MAX, 2, at(&file, 0)), MapError::Bounds));
        assert!(matches!(map(8 * PAGE, 2 * PAGE, at(&file, PAGE)), MapError::Bounds));
        assert!(matches!(map(8 * PAGE, PAGE, at(&file, u64::MAX)), MapError::Bounds));
        assert!(matches!(map(1, PAGE, at(&file, 0)), MapError::Overlap));
        assert!(matches!(map(0, PAGE, (unsealed(1), 0)), MapError::Unsealed));
        assert!(matches!(map(0, PAGE, (tempfile::tempfile().unwrap(), 0)), MapError::Unsealed));
    }

    #[test]
    fn a_file_counts_once_and_only_while_it_is_shared() {
        let (file, mut memory) = (ram(1), Memory::default());
        let mut map = |page: usize, file| memory.map(page as u64 * PAGE, PAGE, file, true);
        (MAX_FILES..1000).for_each(|page| map(page, at(&file, 0)).unwrap());
        (1..MAX_FILES).for_each(|page| map(page, (ram(1), 0)).unwrap());
        assert!(matches!(map(0, (ram(1), 0)), Err(MapError::TooMany)));
        memory.unmap(PAGE, PAGE);
        memory.map(0, PAGE, (ram(1), 0), true).unwrap();
    }
}
