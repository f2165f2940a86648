//! A PCI function that this process owns, as a platform for our own drivers.

mod iommu;
mod memory;
mod request;

use std::alloc::GlobalAlloc;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use bareverbs::hal::{Clock, DmaAlloc, Heap, Interrupt, Mmio, PciConfig, Platform};
use vfio_bindings::bindings::vfio::{
    self as abi, vfio_group_status, vfio_irq_set, vfio_region_info,
};

use self::iommu::Iommu;
use self::memory::Memory;
use self::request::{Request, ioctl};
use crate::sys::{self, Registers, SystemClock};
use crate::{Error, PciAddress};

const CONTAINER: &str = "/dev/vfio/vfio";

/// The fields are dropped in order. Closing the device takes it off the bus, and only then does its
/// memory go.
#[derive(Debug)]
pub struct Function {
    bars: Vec<Option<Registers>>,
    config: Config,
    /// The counter that MSI-X vector 0 raises, if the function has one.
    interrupt: OnceLock<Option<File>>,
    memory: Memory,
    _group: File,
}

impl Function {
    pub fn open(address: PciAddress, group: &Path) -> Result<Self, Error> {
        let failed = |action: &'static str| {
            move |error| Error::system(format!("{action} of the card at {address}"), &error)
        };
        let open = |node: &Path| {
            File::options().read(true).write(true).open(node).map_err(|error| match error.kind() {
                io::ErrorKind::ResourceBusy => Error::Busy {
                    address,
                    reason: "it is already open, in this program or another",
                },
                _ => Error::opening(node, &error),
            })
        };
        let (container, group) = (open(Path::new(CONTAINER))?, open(group)?);
        let mut status =
            vfio_group_status { argsz: size_of::<vfio_group_status>() as u32, flags: 0 };
        // SAFETY: each request is given the type that it takes.
        unsafe {
            ioctl(&group, Request::GroupStatus, &raw mut status)
                .map_err(failed("read the IOMMU group"))?;
            if status.flags & abi::VFIO_GROUP_FLAGS_VIABLE == 0 {
                let reason = "another device in its IOMMU group has a kernel driver; bind that to vfio-pci too";
                return Err(Error::Busy { address, reason });
            }
            ioctl(&group, Request::SetContainer, &mut container.as_raw_fd())
                .map_err(failed("join the IOMMU group"))?;
        }
        Iommu::enable(&container, address)?;
        let name = CString::new(address.to_string()).unwrap_or_default();
        // SAFETY: the request takes a terminated name, and returns a new descriptor.
        let device = unsafe {
            ioctl(&group, Request::OpenDevice, name.as_ptr().cast_mut())
                .and_then(|new| sys::new_file(new))
        };
        let device = device.map_err(failed("take charge"))?;
        let memory = Memory::new(Iommu::new(container, address)?);
        let bars = (abi::VFIO_PCI_BAR0_REGION_INDEX..=abi::VFIO_PCI_BAR5_REGION_INDEX)
            .map(|index| bar(&device, index));
        let bars = bars.collect::<io::Result<_>>().map_err(failed("map the registers"))?;
        let offset = region(&device, abi::VFIO_PCI_CONFIG_REGION_INDEX)
            .map_err(failed("find the configuration space"))?
            .offset;
        Ok(Self {
            bars,
            config: Config { device, offset },
            interrupt: OnceLock::new(),
            memory,
            _group: group,
        })
    }

    fn enable_msix(&self) -> io::Result<File> {
        #[repr(C)]
        struct Routing(vfio_irq_set, i32);
        let counter = sys::counter()?;
        let header = vfio_irq_set {
            argsz: size_of::<Routing>() as u32,
            flags: abi::VFIO_IRQ_SET_DATA_EVENTFD | abi::VFIO_IRQ_SET_ACTION_TRIGGER,
            index: abi::VFIO_PCI_MSIX_IRQ_INDEX,
            count: 1,
            ..Default::default()
        };
        // SAFETY: the request takes that header, followed by `count` descriptors.
        unsafe {
            ioctl(
                &self.config.device,
                Request::SetInterrupts,
                &mut Routing(header, counter.as_raw_fd()),
            )
        }?;
        Ok(counter)
    }
}

fn region(device: &File, index: u32) -> io::Result<vfio_region_info> {
    let mut info = vfio_region_info {
        argsz: size_of::<vfio_region_info>() as u32,
        index,
        ..Default::default()
    };
    // SAFETY: the request takes that type.
    unsafe { ioctl(device, Request::RegionInfo, &raw mut info) }.map(|_| info)
}

/// Maps a BAR, if it is there and is memory.
fn bar(device: &File, index: u32) -> io::Result<Option<Registers>> {
    let info = region(device, index)?;
    let mappable = info.size != 0 && info.flags & abi::VFIO_REGION_INFO_FLAG_MMAP != 0;
    mappable.then(|| Registers::map(device.as_fd(), info.offset, info.size as usize)).transpose()
}

// SAFETY: the kernel lets only one user open a group. The mappings and the files stay valid when
// the value moves, and the heap is not mapped in the IOMMU, but for pages that a caller registers.
unsafe impl Platform for Function {
    fn config(&self) -> &dyn PciConfig {
        &self.config
    }

    fn cpu_fence(&self) -> Option<bareverbs::hal::CpuFence> {
        crate::sys::cpu_fence()
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(&self.bars.get(usize::from(index))?.as_ref()?.window)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        &self.memory
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        &Heap
    }

    fn clock(&self) -> &dyn Clock {
        &SystemClock
    }

    /// vfio-pci keeps its own copy of Device Control (`init_pci_cap_exp_perm`), so only the kernel can
    /// put the payload size back.
    fn reset(&self) -> bool {
        // SAFETY: the request takes no argument.
        unsafe { ioctl(&self.config.device, Request::Reset, std::ptr::null_mut::<u8>()) }.is_ok()
    }

    /// MSI-X is switched on only when the driver asks, because its reset of the card would undo that.
    fn interrupt(&self) -> Interrupt {
        match self.interrupt.get_or_init(|| self.enable_msix().ok()) {
            Some(_) => Interrupt::MsiX,
            None => Interrupt::None,
        }
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        const POLL_INTERVAL: Duration = Duration::from_micros(100);
        let Some(Some(counter)) = self.interrupt.get() else {
            return SystemClock.pause(timeout.min(POLL_INTERVAL));
        };
        sys::wait_readable(counter, timeout);
        sys::set_counter(counter, false);
    }
}

#[derive(Debug)]
struct Config {
    device: File,
    offset: u64,
}

// SAFETY: that part of the device's file is the function's own configuration space.
unsafe impl PciConfig for Config {
    fn read32(&self, offset: u16) -> u32 {
        let mut bytes = [0; 4];
        let read = self.device.read_exact_at(&mut bytes, self.offset + u64::from(offset));
        read.map_or(u32::MAX, |()| u32::from_le_bytes(bytes))
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        // As on the bus, a write to a register that is not there is dropped.
        let _ = self.device.write_all_at(&value.to_le_bytes(), self.offset + u64::from(offset));
    }
}
