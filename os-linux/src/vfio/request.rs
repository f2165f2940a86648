//! The ioctls of `linux/vfio.h`, whose codes the bindings lack.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_TYPE};

use crate::sys;

/// Each number counts from `VFIO_BASE`.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    SetIommu = 2,
    GroupStatus = 3,
    SetContainer = 4,
    OpenDevice = 6,
    RegionInfo = 8,
    SetInterrupts = 10,
    Reset = 11,
    IommuInfo = 12,
    Map = 13,
    Unmap = 14,
}

/// # Safety
///
/// `argument` is what the request takes on that kind of file.
pub unsafe fn ioctl<T>(file: &File, request: Request, argument: *mut T) -> io::Result<i32> {
    let code = libc::_IO(VFIO_TYPE.into(), VFIO_BASE + request as u32);
    // SAFETY: the caller's duty is the same.
    sys::checked(unsafe { libc::ioctl(file.as_raw_fd(), code, argument) })
}
