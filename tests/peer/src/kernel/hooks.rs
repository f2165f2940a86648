//! The C library's calls through which the stacks reach a kernel. The program's own definitions
//! come first for both, and pass on whatever is not about the device.
//!
//! Each is as `unsafe` as the call that it replaces, and under the same conditions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use libc::{off_t, size_t, ssize_t};

use super::{commands, state};

fn fail(errno: c_int) -> c_int {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    -1
}

fn is_node(descriptor: c_int) -> bool {
    let mut status = MaybeUninit::uninit();
    // SAFETY: a call that succeeds fills in the struct.
    unsafe {
        libc::fstat(descriptor, status.as_mut_ptr()) == 0
            && status.assume_init().st_rdev == libc::makedev(1, 5)
    }
}

/// libibverbs has no setting for where the nodes are.
unsafe fn relocate(path: *const c_char) -> *const c_char {
    // SAFETY: a path is terminated.
    let is_node = unsafe { CStr::from_ptr(path) }.to_bytes().starts_with(b"/dev/infiniband/");
    if is_node { c"/dev/zero".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_int) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { libc::openat(libc::AT_FDCWD, relocate(path), flags, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __open_2(path: *const c_char, flags: c_int) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { open(path, flags, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { libc::fstatat(libc::AT_FDCWD, relocate(path), status, 0) }
}

/// What `stat` was before glibc 2.33.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(
    _version: c_int,
    path: *const c_char,
    status: *mut libc::stat,
) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { stat(path, status) }
}

/// Without netlink, both stacks read sysfs.
#[unsafe(no_mangle)]
extern "C" fn socket(_domain: c_int, _kind: c_int, _protocol: c_int) -> c_int {
    fail(libc::EPROTONOSUPPORT)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(descriptor: c_int, bytes: *const c_void, len: size_t) -> ssize_t {
    // SAFETY: the arguments are the caller's, and a command names the room for its reply.
    unsafe {
        if !is_node(descriptor) {
            return libc::syscall(libc::SYS_write, descriptor, bytes, len) as ssize_t;
        }
        match commands::run(descriptor, slice::from_raw_parts(bytes.cast(), len)) {
            Some(()) => len as ssize_t,
            None => fail(libc::EOPNOTSUPP) as ssize_t,
        }
    }
}

/// Only the methods of a driver's own objects are known.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, code: libc::c_ulong, argument: *mut u16) -> c_int {
    const FIRST_OWN_OBJECT: u16 = 0x1000;
    const HEADER_BYTES: usize = 24;
    // SAFETY: the arguments are the caller's, and a method starts with its length and its object.
    unsafe {
        if !is_node(descriptor) || *argument.add(1) < FIRST_OWN_OBJECT {
            return libc::syscall(libc::SYS_ioctl, descriptor, code, argument) as c_int;
        }
        let attributes =
            &slice::from_raw_parts(argument.cast(), (*argument).into())[HEADER_BYTES..];
        let run = |context: &mut super::Context| context.card.method(*argument.add(1), attributes);
        if state().contexts.get_mut(&descriptor).is_some_and(run) { 0 } else { fail(libc::EINVAL) }
    }
}

/// A card's registers are plain memory here, which its stand-in looks at afterwards.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: size_t,
    rights: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: the arguments are the caller's, or ask for new memory.
    unsafe {
        if file < 0 || !is_node(file) {
            return libc::syscall(libc::SYS_mmap, at, len, rights, flags, file, offset)
                as *mut c_void;
        }
        let page = mmap(
            at,
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
            0,
        );
        if let Some(context) = state().contexts.get_mut(&file).filter(|_| page != libc::MAP_FAILED)
        {
            context.card.mapped(
                offset as u64,
                NonNull::slice_from_raw_parts(NonNull::new_unchecked(page.cast()), len).into(),
            );
        }
        page
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    at: *mut c_void,
    len: size_t,
    rights: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: the arguments are the caller's.
    unsafe { mmap(at, len, rights, flags, file, offset) }
}
