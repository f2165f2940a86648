//! The card's own address space.

use std::fs::{self, File};
use std::mem::offset_of;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::{io, iter};

use bareverbs::hal::{BusAddr, DmaError};
use vfio_bindings::bindings::vfio::{
    self as abi, vfio_info_cap_header, vfio_iommu_type1_dma_map, vfio_iommu_type1_dma_unmap,
    vfio_iommu_type1_info, vfio_iommu_type1_info_cap_iova_range, vfio_iova_range,
};
use vm_allocator::{AddressAllocator, AllocPolicy, RangeInclusive};
use zerocopy::{FromBytes, IntoBytes};

use super::request::{Request, ioctl};
use crate::error::errno;
use crate::fork::Guard;
use crate::{Error, PciAddress, sys};

/// Left unmapped, so that a card that follows a null pointer faults.
const FIRST_ADDRESS: u64 = 1 << 20;

#[derive(Debug)]
pub struct Iommu {
    container: File,
    /// One for each range of addresses that the IOMMU translates, lowest first.
    spaces: Vec<AddressAllocator>,
}

/// Pages that the card can reach.
#[derive(Debug)]
pub struct Window {
    space: usize,
    addresses: RangeInclusive,
    _guard: Guard,
}

impl Window {
    pub fn bus(&self) -> BusAddr {
        BusAddr(self.addresses.start())
    }
}

/// Where on the bus a window may lie.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub align: usize,
    pub limit: BusAddr,
}

impl Iommu {
    /// Starts translating for a container that has its group.
    pub fn enable(container: &File, address: PciAddress) -> Result<(), Error> {
        let kind = ptr::without_provenance_mut::<()>(abi::VFIO_TYPE1v2_IOMMU as usize);
        // SAFETY: the request takes a number.
        unsafe { ioctl(container, Request::SetIommu, kind) }.map(drop).map_err(|error| match errno(
            &error,
        ) {
            libc::ENODEV => Error::ModuleNotLoaded {
                card: format!("the card at {address}"),
                module: "vfio_iommu_type1",
            },
            libc::EPERM => Error::UnsupportedCard {
                card: format!("the card at {address}"),
                reason: "the IOMMU does not remap interrupts; turn that on in the firmware",
            },
            _ => Error::system(format!("set up the IOMMU for the card at {address}"), &error),
        })
    }

    /// Takes charge of an enabled container whose device is open. Over iommufd, the ranges that a
    /// device reserves appear only then (Linux, `vfio_iommufd_compat_attach_ioas`).
    pub fn new(container: File, address: PciAddress) -> Result<Self, Error> {
        let mut info = [0u64; 512];
        let size = size_of_val(&info) as u32;
        info.as_mut_bytes()[..size_of::<u32>()].copy_from_slice(size.as_bytes());
        // SAFETY: the request takes a buffer that starts with its size.
        unsafe { ioctl(&container, Request::IommuInfo, &raw mut info) }.map_err(|error| {
            Error::system(format!("read the IOMMU's addresses for the card at {address}"), &error)
        })?;
        let space = |(first, last): (u64, u64)| {
            let first = first.max(FIRST_ADDRESS);
            AddressAllocator::new(first, last.checked_sub(first)?.saturating_add(1)).ok()
        };
        let spaces: Vec<_> = usable_ranges(info.as_bytes())
            .unwrap_or_default()
            .into_iter()
            .filter_map(space)
            .collect();
        if spaces.is_empty() {
            let reason = "the kernel does not say which addresses the IOMMU has; VFIO needs Linux 5.4 or later";
            return Err(Error::UnsupportedCard { card: format!("the card at {address}"), reason });
        }
        Ok(Self { container, spaces })
    }

    /// Pins whole pages, keeps them out of forked children, and lets the card reach them.
    pub fn map(
        &mut self,
        pages: NonNull<[u8]>,
        writable: bool,
        place: Placement,
        guard: fn(NonNull<u8>, usize) -> io::Result<Guard>,
    ) -> Result<Window, DmaError> {
        let guard = guard(pages.cast(), pages.len()).map_err(|_| DmaError::Unmappable)?;
        let size = pages.len() as u64;
        let take = |(index, space): (usize, &mut AddressAllocator)| {
            Some((index, space.allocate(size, place.align as u64, AllocPolicy::FirstMatch).ok()?))
        };
        let (space, addresses) =
            self.spaces.iter_mut().enumerate().find_map(take).ok_or(DmaError::Exhausted)?;
        let start = pages.as_ptr().expose_provenance() as u64;
        let (memory, bus) = (start..start.saturating_add(size), addresses.start());
        let mapped = if addresses.end() > place.limit.0 {
            Err(DmaError::AboveLimit)
        } else {
            let unshared = if writable { Ok(()) } else { self.break_copy_on_write(&memory, bus) };
            unshared.and_then(|()| self.pin(&memory, bus, writable)).map_err(|error| {
                match errno(&error) {
                    libc::ENOMEM => {
                        sys::lock_limit("VmLck", pages.len()).unwrap_or(DmaError::Exhausted)
                    }
                    libc::ENOSPC => DmaError::Exhausted,
                    _ => DmaError::Unmappable,
                }
            })
        };
        if let Err(error) = mapped {
            let _ = self.spaces[space].free(&addresses);
            return Err(error);
        }
        Ok(Window { space, addresses, _guard: guard })
    }

    /// Ends a window. If the kernel refuses, its addresses are never used again.
    pub fn unmap(&mut self, window: Window) {
        if self.unpin(window.addresses.start(), window.addresses.len()).is_ok() {
            let _ = self.spaces[window.space].free(&window.addresses);
        }
    }

    /// Gives the process its own copy of each page that it may write, by pinning that for writing
    /// for a moment at the unused addresses from `bus`.
    ///
    /// Before Linux 6.2, a read-only pin takes the zero page or a file's page (`vaddr_get_pfns`).
    /// The process's first write then goes to a new page, which the card does not see.
    fn break_copy_on_write(&self, memory: &Range<u64>, bus: u64) -> io::Result<()> {
        let parts = match fs::read("/proc/self/maps") {
            Ok(maps) => private_writable(&String::from_utf8_lossy(&maps), memory).collect(),
            Err(_) => vec![memory.clone()],
        };
        for part in parts {
            let bus = bus + (part.start - memory.start);
            match self.pin(&part, bus, true) {
                // It cannot be written after all.
                Err(error) if errno(&error) == libc::EFAULT => {}
                pinned => pinned.and_then(|()| self.unpin(bus, part.end - part.start))?,
            }
        }
        Ok(())
    }

    fn pin(&self, memory: &Range<u64>, iova: u64, writable: bool) -> io::Result<()> {
        let mut request = vfio_iommu_type1_dma_map {
            argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
            flags: abi::VFIO_DMA_MAP_FLAG_READ
                | if writable { abi::VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
            vaddr: memory.start,
            iova,
            size: memory.end - memory.start,
        };
        // SAFETY: the request takes that type. The card touches nothing until it is told to.
        unsafe { ioctl(&self.container, Request::Map, &raw mut request) }.map(drop)
    }

    fn unpin(&self, iova: u64, size: u64) -> io::Result<()> {
        let argsz = size_of::<vfio_iommu_type1_dma_unmap>() as u32;
        let mut request = vfio_iommu_type1_dma_unmap { argsz, iova, size, ..Default::default() };
        // SAFETY: the request takes that type.
        unsafe { ioctl(&self.container, Request::Unmap, &raw mut request) }.map(drop)
    }
}

/// The parts of `memory` that are copied on write, from the text of `/proc/self/maps`. A shared
/// mapping never is, and pinning it for writing would make its file's pages dirty.
fn private_writable(maps: &str, memory: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
    maps.lines().filter_map(|line| {
        let (addresses, rest) = line.split_once(' ')?;
        let (start, end) = addresses.split_once('-')?;
        let [start, end] = [start, end].map(|digits| u64::from_str_radix(digits, 16).ok());
        let part = start?.max(memory.start)..end?.min(memory.end);
        (matches!(rest.as_bytes(), [_, b'w', _, b'p', ..]) && !part.is_empty()).then_some(part)
    })
}

/// The first and the last address of each range that is not reserved, from the IOMMU's description.
fn usable_ranges(info: &[u8]) -> Option<Vec<(u64, u64)>> {
    fn read<T: FromBytes>(bytes: &[u8], offset: usize) -> Option<T> {
        T::read_from_prefix(bytes.get(offset..)?).ok().map(|(value, _)| value)
    }
    type Ranges = vfio_iommu_type1_info_cap_iova_range;
    // Capabilities are chained by their offsets, which only grow.
    let link = |from: usize, field| {
        Some(read::<u32>(info, from + field)? as usize).filter(|&next| next > from)
    };
    let first = link(0, offset_of!(vfio_iommu_type1_info, cap_offset));
    let ranges = iter::successors(first, |&at| link(at, offset_of!(vfio_info_cap_header, next)))
        .find(|&at| read(info, at) == Some(abi::VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE as u16))?;
    let range = |index| {
        read::<[u64; 2]>(info, ranges + size_of::<Ranges>() + index * size_of::<vfio_iova_range>())
    };
    (0..read::<u32>(info, ranges + offset_of!(Ranges, nr_iovas))? as usize)
        .map(|index| range(index).map(Into::into))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_writable_mappings_are_copied_on_write() {
        let maps = "1000-3000 rw-p 00000000 00:00 0 [heap]\n\
                    3000-4000 r--p 00000000 08:01 7 /a file\n\
                    4000-5000 rw-s 00000000 08:01 7 /a file\n\
                    5000-8000 rwxp 00000000 00:00 0\n\
                    8000-9000 rw-p 00000000 00:00 0\n";
        let parts: Vec<_> = private_writable(maps, &(0x2000..0x7000)).collect();
        assert_eq!(parts, [0x2000..0x3000, 0x5000..0x7000]);
    }
}
