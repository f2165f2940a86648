//! The card's own address space.

use std::fs::File;
use std::mem::offset_of;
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
    pub fn new(container: File, address: PciAddress) -> Result<Self, Error> {
        let mut info = [0u64; 512];
        let size = size_of_val(&info) as u32;
        info.as_mut_bytes()[..size_of::<u32>()].copy_from_slice(size.as_bytes());
        // SAFETY: the first takes a number, and the second a buffer that starts with its size.
        unsafe {
            ioctl(
                &container,
                Request::SetIommu,
                ptr::without_provenance_mut::<()>(abi::VFIO_TYPE1v2_IOMMU as usize),
            )
            .and_then(|_| ioctl(&container, Request::IommuInfo, &raw mut info))
        }
        .map_err(|error| match errno(&error) {
            libc::ENODEV => Error::ModuleNotLoaded {
                card: format!("the card at {address}"),
                module: "vfio_iommu_type1",
            },
            libc::EPERM => Error::UnsupportedCard {
                card: format!("the card at {address}"),
                reason: "the IOMMU does not remap interrupts; turn that on in the firmware",
            },
            _ => Error::system(format!("set up the IOMMU for the card at {address}"), &error),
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
    ) -> Result<Window, DmaError> {
        let guard = Guard::new(pages.cast(), pages.len()).map_err(|_| DmaError::Unmappable)?;
        let size = pages.len() as u64;
        let take = |(index, space): (usize, &mut AddressAllocator)| {
            Some((index, space.allocate(size, place.align as u64, AllocPolicy::FirstMatch).ok()?))
        };
        let (space, addresses) =
            self.spaces.iter_mut().enumerate().find_map(take).ok_or(DmaError::Exhausted)?;
        let mut request = vfio_iommu_type1_dma_map {
            argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
            flags: abi::VFIO_DMA_MAP_FLAG_READ
                | if writable { abi::VFIO_DMA_MAP_FLAG_WRITE } else { 0 },
            vaddr: pages.as_ptr().expose_provenance() as u64,
            iova: addresses.start(),
            size,
        };
        let mapped = if addresses.end() > place.limit.0 {
            Err(DmaError::AboveLimit)
        } else {
            // SAFETY: the request takes that type. The card touches nothing until it is told to.
            unsafe { ioctl(&self.container, Request::Map, &raw mut request) }.map_err(|error| {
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
        let mut request = vfio_iommu_type1_dma_unmap {
            argsz: size_of::<vfio_iommu_type1_dma_unmap>() as u32,
            iova: window.addresses.start(),
            size: window.addresses.len(),
            ..Default::default()
        };
        // SAFETY: the request takes that type.
        let unmapped: io::Result<_> =
            unsafe { ioctl(&self.container, Request::Unmap, &raw mut request) };
        if unmapped.is_ok() {
            let _ = self.spaces[window.space].free(&window.addresses);
        }
    }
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
