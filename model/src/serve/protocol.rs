//! The commands of vfio-user: their fields, and their replies.

use std::os::unix::net::UnixStream;
use std::vec::Vec;
use std::{format, mem, vec};

use rustix::io::Errno;
use vfio_bindings::bindings::vfio::{
    VFIO_DEVICE_FLAGS_PCI, VFIO_DEVICE_FLAGS_RESET, VFIO_DMA_MAP_FLAG_WRITE,
    VFIO_DMA_UNMAP_FLAG_ALL, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ,
    VFIO_REGION_INFO_FLAG_WRITE,
};

use super::backend::{Backend, CONFIG_SIZE, Refused};
use super::message::{Broken, Fields, Message, VERSION};

const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const DEVICE_GET_INFO: u16 = 4;
const DEVICE_GET_REGION_INFO: u16 = 5;
const DEVICE_GET_IRQ_INFO: u16 = 7;
const DEVICE_SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const DEVICE_RESET: u16 = 13;

/// A CPU's access is a few bytes, and QEMU reads configuration space whole.
const MAX_ACCESS: usize = CONFIG_SIZE as usize;

/// A reply's body, or its `errno`.
type Reply = Result<Vec<u8>, u32>;

const INVALID: Reply = Err(Errno::INVAL.raw_os_error() as u32);

impl From<Refused> for u32 {
    /// A refusal has been reported, and goes back with no `errno`: QEMU would stop the guest on one.
    fn from(_: Refused) -> Self {
        0
    }
}

/// Answers one monitor, and says why that ended.
pub(super) fn converse(stream: &UnixStream, backend: &mut Backend) -> Broken {
    let mut is_first = true;
    loop {
        let outcome = Message::receive(stream, mem::take(&mut is_first)).and_then(|mut message| {
            let reply = execute(&mut message, backend)?;
            message.answer(stream, reply)
        });
        if let Err(broken) = outcome {
            return broken;
        }
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn execute(message: &mut Message, backend: &mut Backend) -> Result<Reply, Broken> {
    let Message { command, body, files, .. } = message;
    let mut fields = Fields { command: *command, rest: body };
    let done = |outcome: Result<(), Refused>| outcome.map(|()| Vec::new()).map_err(u32::from);
    Ok(match *command {
        VERSION => Ok(greet(fields)?),
        DMA_MAP => {
            let (_size, flags) = (fields.u32()?, fields.u32()?);
            let (offset, address, size) = (fields.u64()?, fields.u64()?, fields.u64()?);
            let writable = flags & VFIO_DMA_MAP_FLAG_WRITE != 0;
            match files.len() {
                ..=1 => done(backend.map(address, size, (files.pop(), offset), writable)),
                _ => INVALID,
            }
        }
        DMA_UNMAP => {
            let (_size, flags, address, size) =
                (fields.u32()?, fields.u32()?, fields.u64()?, fields.u64()?);
            match flags & VFIO_DMA_UNMAP_FLAG_ALL {
                0 => backend.unmap(address, size),
                _ => backend.unmap_all(),
            }
            Ok(body[..body.len() - fields.rest.len()].into())
        }
        DEVICE_GET_INFO => {
            let flags = VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET;
            Ok(words(&[16, flags, VFIO_PCI_NUM_REGIONS, VFIO_PCI_NUM_IRQS]))
        }
        DEVICE_GET_REGION_INFO => match (fields.u32()?, fields.u32()?, fields.u32()?) {
            (_, _, index @ ..VFIO_PCI_NUM_REGIONS) => {
                let size = backend.region_size(index);
                let flags = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
                let head = words(&[32, if size == 0 { 0 } else { flags }, index, 0]);
                // No region can be mapped, so none has an offset in a file.
                Ok([&head[..], &size.to_ne_bytes(), &0u64.to_ne_bytes()].concat())
            }
            _ => INVALID,
        },
        DEVICE_GET_IRQ_INFO => match (fields.u32()?, fields.u32()?, fields.u32()?) {
            (_, _, index @ ..VFIO_PCI_NUM_IRQS) => {
                let (count, flags) = backend.describe_interrupt(index);
                Ok(words(&[16, flags, index, count]))
            }
            _ => INVALID,
        },
        DEVICE_SET_IRQS => {
            let (_size, flags, index) = (fields.u32()?, fields.u32()?, fields.u32()?);
            let vectors = (fields.u32()?, fields.u32()?);
            match index {
                ..VFIO_PCI_NUM_IRQS => {
                    done(backend.set_irqs(index, flags, vectors, mem::take(files)))
                }
                _ => INVALID,
            }
        }
        REGION_READ | REGION_WRITE => access(fields, backend)?,
        DEVICE_RESET => {
            backend.reset();
            Ok(Vec::new())
        }
        _ => {
            backend.refuse(format!("there is no command {command} here"));
            Err(Errno::NOTSUP.raw_os_error() as u32)
        }
    })
}

/// Checks a monitor's greeting, and gives ours. Nothing that we send depends on its capabilities.
fn greet(mut fields: Fields<'_>) -> Result<Vec<u8>, Broken> {
    let (major, _minor) = (fields.u16()?, fields.u16()?);
    if major != 0 {
        return Err(Broken::Version(major));
    }
    if !fields.rest.is_empty() {
        let json = fields.rest.strip_suffix(b"\0").ok_or(Broken::Capabilities)?;
        serde_json::from_slice::<serde_json::Map<_, _>>(json).or(Err(Broken::Capabilities))?;
    }
    let ours =
        format!(r#"{{"capabilities":{{"max_msg_fds":1,"max_data_xfer_size":{MAX_ACCESS}}}}}"#);
    // Version 0.0.
    Ok([&[0; 4], ours.as_bytes(), b"\0"].concat())
}

/// Reads or writes a region. The reply repeats the command's fields.
fn access(mut fields: Fields<'_>, backend: &mut Backend) -> Result<Reply, Broken> {
    let body = fields.rest;
    let (offset, region, count) = (fields.u64()?, fields.u32()?, fields.u32()? as usize);
    let head = &body[..body.len() - fields.rest.len()];
    let written = match fields.command {
        REGION_WRITE => Some(fields.rest.get(..count).ok_or(Broken::Short(REGION_WRITE))?),
        _ => None,
    };
    if region >= VFIO_PCI_NUM_REGIONS {
        return Ok(INVALID);
    }
    if count > MAX_ACCESS {
        backend.refuse(format!("an access of {count} bytes is past the limit of {MAX_ACCESS}"));
        return Ok(INVALID);
    }
    let mut read = vec![0; if written.is_some() { 0 } else { count }];
    match written {
        Some(data) => backend.write(region, offset, data),
        None => backend.read(region, offset, &mut read),
    }
    Ok(Ok([head, &read].concat()))
}
