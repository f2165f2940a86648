//! The list of devices, which has one or none, and what programs read of it in sysfs.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;
use std::{fs, ptr};

use crate::abi::*;
use crate::call::{Fault, Result, attempt, fixed, given};
use crate::card::{Driver, chosen};
use crate::process::Process;
use crate::stand_ins::NAME;

/// Vendors' libraries take it for the start of a `verbs_device`, whose `ops` tell whether it is
/// theirs (libmlx5, `is_mlx5_dev`).
#[repr(C)]
struct Listed(ibv_device, [usize; 16]);

// SAFETY: its pointers are null.
unsafe impl Send for Listed {}
// SAFETY: as above.
unsafe impl Sync for Listed {}

/// A forked child has it too, and opens a card of its own by it.
static LISTED: LazyLock<Option<Listed>> = LazyLock::new(|| {
    let (name, node) = match chosen()? {
        (Driver::Kernel, name) => {
            let nodes =
                fs::read_dir(format!("/sys/class/infiniband/{name}/device/infiniband_verbs"));
            let node = nodes.into_iter().flatten().flatten().next();
            (name, node.map_or(NAME.into(), |it| it.file_name().to_string_lossy().into_owned()))
        }
        _ => (NAME.into(), NAME.into()),
    };
    let device = ibv_device {
        node_type: IBV_NODE_CA,
        name: fixed(&name),
        dev_name: fixed(&node),
        dev_path: fixed(&format!("/sys/class/infiniband_verbs/{node}")),
        ibdev_path: fixed(&format!("/sys/class/infiniband/{name}")),
        ..Default::default()
    };
    Some(Listed(device, [0; _]))
});

pub fn listed() -> Option<&'static ibv_device> {
    LISTED.as_ref().map(|it| &it.0)
}

/// A list that ends with a null pointer, and that `free` frees. It also gives its length.
pub fn list_of(only: Option<usize>, count: Out<'_, c_int>) -> Result<*mut usize> {
    // SAFETY: any size may be asked for.
    let list = unsafe { libc::calloc(2, size_of::<usize>()) }.cast::<usize>();
    // SAFETY: it is null, or has room for that.
    *unsafe { list.as_mut() }.ok_or(Fault::plain(libc::ENOMEM))? = only.unwrap_or(0);
    count.map(|count| count.write(only.is_some().into()));
    Ok(list)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Out<'_, c_int>) -> *mut usize {
    let only = || listed().map(|it| ptr::from_ref(it).expose_provenance());
    attempt("ibv_get_device_list", || list_of(only(), count)).unwrap_or_default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: Opaque) {
    // SAFETY: it came from `list_of`.
    unsafe { libc::free(list) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr()
}

/// The manual page gives -1 for a kernel that does not number its devices.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(device: &ibv_device) -> c_int {
    // SAFETY: `fixed` has ended it with a zero.
    let folder = unsafe { CStr::from_ptr(device.name.as_ptr()) };
    if folder.to_bytes() == NAME.as_bytes() { 0 } else { -1 }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: &ibv_device) -> u64 {
    attempt("ibv_get_device_guid", || Ok(Process::this().card()?.device.info().node_guid.0.to_be()))
        .unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    into: *mut u8,
    size: usize,
) -> c_int {
    let read = || {
        // SAFETY: both are C strings.
        let [folder, file] =
            [folder, file].map(|it| unsafe { CStr::from_ptr(it) }.to_string_lossy());
        let text = fs::read(format!("{folder}/{file}")).or(Err(Fault::plain(libc::ENOENT)))?;
        let text = text.strip_suffix(b"\n").unwrap_or(&text);
        let into =
            given((text.len() < size).then_some(into)).or(Err(Fault::plain(libc::EOVERFLOW)))?;
        // SAFETY: the text and its zero fit.
        unsafe {
            into.copy_from(text.as_ptr(), text.len());
            into.add(text.len()).write(0);
        }
        Ok(text.len() as c_int)
    };
    attempt("ibv_read_sysfs_file", read).unwrap_or(-1)
}

/// A software card's memory stays the parent's, and `bareverbs_linux` protects a real one's by itself.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range(_: Opaque, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range(_: Opaque, _: usize) -> c_int {
    0
}
