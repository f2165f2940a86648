//! What programs ask other libraries about a card. Ours is preloaded, so these come before those.

use std::ffi::{CStr, c_char, c_int};

use crate::abi::{Opaque, Out};
use crate::call::{errno, give};

pub const NAME: &str = "bareverbs0";
const PATH: &CStr = c"/dev/infiniband/bareverbs0";

/// UCX skips a card unless its node is a character device that it may write (`uct_ib_device_is_accessible`).
///
/// This makes a call with the program's path, and if that is our missing node, again with `/dev/null`.
/// So only a path that the kernel has accepted is read.
fn redirect(path: *const c_char, call: impl Fn(*const c_char) -> c_int) -> c_int {
    let outcome = call(path);
    // SAFETY: each thread has an `errno`, and the kernel has found the path to be a C string.
    let is_ours = outcome != 0
        && unsafe { *libc::__errno_location() == libc::ENOENT && CStr::from_ptr(path) == PATH };
    if is_ours { call(c"/dev/null".as_ptr()) } else { outcome }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, into: *mut libc::stat) -> c_int {
    // SAFETY: the caller's duty is the same.
    redirect(path, |path| unsafe { libc::fstatat(libc::AT_FDCWD, path, into, 0) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the caller's duty is the same.
    redirect(path, |path| unsafe { libc::faccessat(libc::AT_FDCWD, path, mode, 0) })
}

/// perftest 25 gives up on a card with a ConnectX-4's numbers unless this succeeds. The answer is that
/// it has none of libmlx5's own features: the version, the flags and the mask are zero.
#[unsafe(no_mangle)]
extern "C" fn mlx5dv_query_device(_: Opaque, into: Out<'_, [u64; 3]>) -> c_int {
    errno("mlx5dv_query_device", || give(into, [0; 3]))
}
