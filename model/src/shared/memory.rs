//! The memory that a fabric's processes share: a seat for each card, and a ring from each to each.
//!
//! Every ring has one writer and one reader and no lock, so a process may die at any moment. Pages are
//! only taken up once two cards have talked.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::string::String;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::vec;

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::{MemfdFlags, Mode, SealFlags};

use super::MAX_CARDS;
use crate::wire::Frame;

const SETTINGS_BYTES: usize = 64 << 10;
const RING_BYTES: usize = 256 << 10;
/// A frame follows its shape, and starts a cache line with it.
const SHAPE_BYTES: usize = size_of::<[u32; 4]>();
const LINE: usize = 64;
pub(super) const MAX_LISTENERS: usize = 256;

/// All zeros is a seat that nobody has had.
#[repr(C, align(128))]
pub(super) struct Seat {
    /// The futex that the card's thread sleeps on.
    pub bell: AtomicU32,
    /// Its holder's number in the order of joining, or zero.
    pub holder: AtomicU32,
    /// A bit for each seat whose ring to this one may have frames.
    pub pending: AtomicU64,
    pub gid: [AtomicU64; 2],
    /// The service IDs of its listeners, or zeros.
    pub services: [AtomicU32; MAX_LISTENERS],
}

#[repr(C, align(128))]
struct Counter(AtomicU64);

#[repr(C)]
struct Control {
    joins: Counter,
    seats: [Seat; MAX_CARDS],
    /// By sender and receiver: the bytes that have been written, and those that are done with.
    counters: [[[Counter; 2]; MAX_CARDS]; MAX_CARDS],
}

const RINGS_AT: usize = (SETTINGS_BYTES + size_of::<Control>()).next_multiple_of(RING_BYTES);
const BYTES: usize = RINGS_AT + MAX_CARDS * MAX_CARDS * RING_BYTES;

#[derive(Debug)]
pub(super) struct Memory {
    file: File,
    map: MmapRaw,
}

impl Memory {
    /// `settings` is given the new file, and returns the text for its start.
    pub fn create(settings: impl FnOnce(&File) -> String) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(rustix::fs::memfd_create("bareverbs-fabric", flags)?);
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        let settings = settings(&file);
        if settings.len() > SETTINGS_BYTES {
            return Err(io::Error::other("the faults take over 64 KiB"));
        }
        file.write_all(settings.as_bytes())?;
        file.set_len(BYTES as u64)?;
        // A mapping of a file that had shrunk would end its process.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::map(file)
    }

    pub fn settings(file: &File) -> io::Result<String> {
        let mut text = vec![0; SETTINGS_BYTES];
        let len = file.read_at(&mut text, 0)?;
        Ok(String::from_utf8_lossy(&text[..len]).trim_end_matches('\0').into())
    }

    pub fn map(file: File) -> io::Result<Self> {
        let map = MmapRaw::map_raw(&file)?;
        (map.len() == BYTES).then_some(Self { file, map }).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn control(&self) -> &Control {
        // SAFETY: it lies within the mapping at a page's start, and any bytes are valid atomics.
        unsafe { &*self.map.as_ptr().add(SETTINGS_BYTES).cast() }
    }

    /// A number from 1 that no earlier call has given.
    pub fn next_join(&self) -> u64 {
        self.control().joins.0.fetch_add(1, Relaxed) + 1
    }

    pub fn seat(&self, seat: usize) -> &Seat {
        &self.control().seats[seat]
    }

    pub fn ring(&self, from: usize, to: usize) -> Ring<'_> {
        let [written, done] = &self.control().counters[from][to];
        let offset = RINGS_AT + (from * MAX_CARDS + to) * RING_BYTES;
        // SAFETY: both seats are in range, or there were no counters; so the ring is in the mapping.
        let bytes = unsafe { NonNull::new_unchecked(self.map.as_mut_ptr().add(offset)) };
        Ring { written: &written.0, done: &done.0, bytes }
    }

    fn lock(seat: usize, kind: libc::c_int) -> libc::flock {
        // SAFETY: zeros are a valid `flock`.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, seat as _, 1);
        lock
    }

    /// Takes a seat's byte of the file, or gives it back. The kernel gives it back when the process
    /// dies, and a forked child does not inherit it. It does not keep out this process itself.
    pub fn set_locked(&self, seat: usize, is_locked: bool) -> bool {
        let lock = Self::lock(seat, if is_locked { libc::F_WRLCK } else { libc::F_UNLCK });
        fcntl(&self.file, FcntlArg::F_SETLK(&lock)).is_ok()
    }

    /// Whether another process has a seat's byte.
    pub fn is_locked(&self, seat: usize) -> bool {
        let mut lock = Self::lock(seat, libc::F_WRLCK);
        fcntl(&self.file, FcntlArg::F_GETLK(&mut lock)).is_err()
            || libc::c_int::from(lock.l_type) != libc::F_UNLCK
    }
}

/// The frames from one seat to another. Positions count bytes, and never wrap.
pub(super) struct Ring<'a> {
    written: &'a AtomicU64,
    done: &'a AtomicU64,
    bytes: NonNull<u8>,
}

fn footprint(len: usize) -> u64 {
    (SHAPE_BYTES + len).next_multiple_of(LINE) as u64
}

impl Ring<'_> {
    pub fn written(&self) -> u64 {
        self.written.load(Acquire)
    }

    pub fn done(&self) -> u64 {
        self.done.load(Acquire)
    }

    /// Gives the writer the room up to `position`. Only the reader may.
    pub fn finish(&self, position: u64) {
        self.done.store(position, Release);
    }

    pub fn has_room(&self, frame: &Frame) -> bool {
        let used = self.written.load(Relaxed).wrapping_sub(self.done());
        used.saturating_add(footprint(frame.whole().0.len())) <= RING_BYTES as u64
    }

    /// The one or two runs of the ring that `len` bytes from `position` take, each with its offset in them.
    fn runs(&self, position: u64, len: usize) -> [(*mut u8, usize, usize); 2] {
        assert!(len <= RING_BYTES);
        let start = position as usize % RING_BYTES;
        let first = len.min(RING_BYTES - start);
        [
            (self.bytes.as_ptr().wrapping_add(start), 0, first),
            (self.bytes.as_ptr(), first, len - first),
        ]
    }

    fn write(&self, position: u64, bytes: &[u8]) {
        for (place, offset, len) in self.runs(position, bytes.len()) {
            // SAFETY: the run is in the ring, and its reader leaves it alone until it is published.
            unsafe { place.copy_from_nonoverlapping(bytes[offset..].as_ptr(), len) };
        }
    }

    fn read(&self, position: u64, into: &mut [u8]) {
        for (place, offset, len) in self.runs(position, into.len()) {
            // SAFETY: the run is in the ring, and its writer leaves it alone until it is finished.
            unsafe { place.copy_to_nonoverlapping(into[offset..].as_mut_ptr(), len) };
        }
    }

    /// Adds a frame for which it [has room](Self::has_room). Only the writer may.
    pub fn push(&self, frame: &Frame) {
        let ((bytes, shape), position) = (frame.whole(), self.written.load(Relaxed));
        self.write(position, shape.map(u32::to_ne_bytes).as_flattened());
        self.write(position + SHAPE_BYTES as u64, bytes);
        self.written.store(position + footprint(bytes.len()), Release);
    }

    /// Copies the frame at `position` if there is one, and moves that on. Only the reader may.
    pub fn pop(&self, position: &mut u64, into: &mut Frame) -> bool {
        let (end, mut shape) = (self.written(), [[0; 4]; 4]);
        if *position == end {
            return false;
        }
        self.read(*position, shape.as_flattened_mut());
        let shape @ [length, more, ..] = shape.map(u32::from_ne_bytes);
        // A program's stray write may have hit the ring, whose frames are then lost.
        let Some(len) = length.checked_add(more).filter(|&len| len as usize <= RING_BYTES) else {
            *position = end;
            return false;
        };
        self.read(*position + SHAPE_BYTES as u64, into.reshape(shape));
        *position = end.min(*position + footprint(len as usize));
        true
    }
}
