//! How a call from C fails: its `errno`, its return value, and a line that says why.

use std::borrow::Cow;
use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bareverbs::{CloseError, ErrorKind};
use libc::{EINVAL, EIO, EOPNOTSUPP};

use crate::abi::Out;
use crate::object::{Handle, Kind};
use crate::variables::QUIET;

/// The most explanations that one process prints.
const MOST_LINES: u32 = 100;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// A failure. Those that a correct program meets in the ordinary way have no words.
#[derive(Debug)]
pub struct Fault {
    pub errno: c_int,
    why: Cow<'static, str>,
}

pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// Programs ask for what they can do without, so this is not explained.
pub const LACKING: Fault = Fault::plain(EOPNOTSUPP);

impl Fault {
    pub const fn plain(errno: c_int) -> Self {
        Self { errno, why: Cow::Borrowed("") }
    }

    pub fn new(errno: c_int, why: impl Into<Cow<'static, str>>) -> Self {
        Self { errno, why: why.into() }
    }

    pub fn invalid(why: impl Into<Cow<'static, str>>) -> Self {
        Self::new(EINVAL, why)
    }

    /// Explains it, sets `errno`, and returns that.
    #[cold]
    pub fn report(self, call: &str) -> c_int {
        let Self { errno, why } = self;
        if !why.is_empty() {
            explain(format_args!("{call}: {why}"));
        }
        drop(why);
        // SAFETY: the C library gives each thread such a number.
        unsafe { *libc::__errno_location() = errno };
        errno
    }
}

impl From<bareverbs::Error> for Fault {
    fn from(error: bareverbs::Error) -> Self {
        match error.kind() {
            ErrorKind::Unsupported | ErrorKind::QueueFull => Self::plain(error.errno()),
            _ => Self::new(error.errno(), error.to_string()),
        }
    }
}

impl From<bareverbs_linux::Error> for Fault {
    fn from(error: bareverbs_linux::Error) -> Self {
        let errno = match error.kind() {
            ErrorKind::PermissionDenied => libc::EACCES,
            ErrorKind::InUse => libc::EBUSY,
            ErrorKind::Exhausted => libc::ENOMEM,
            ErrorKind::Unreachable => libc::EHOSTUNREACH,
            ErrorKind::Unsupported => EOPNOTSUPP,
            ErrorKind::InvalidInput => EINVAL,
            _ => libc::ENODEV,
        };
        Self::new(errno, error.to_string())
    }
}

impl<T> From<CloseError<T>> for Fault {
    fn from(error: CloseError<T>) -> Self {
        error.error.into()
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::new(error.raw_os_error().unwrap_or(EIO), error.to_string())
    }
}

impl From<rustix::io::Errno> for Fault {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Fails with `EINVAL` and those words, unless a rule holds.
pub fn require(holds: bool, why: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Fault::invalid(why)) }
}

/// Fails with `EOPNOTSUPP` if a mask has more bits than those that we know.
pub fn only(mask: impl Into<u64>, known: u32) -> Result<()> {
    if mask.into() & !u64::from(known) == 0 { Ok(()) } else { Err(LACKING) }
}

/// An argument that must not be null.
pub fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or(Fault::invalid("an argument is a null pointer"))
}

pub fn give<T>(place: Out<'_, T>, value: T) -> Result<()> {
    given(place).map(|place| _ = place.write(value))
}

/// Prints one line on standard error, with one write, so that processes do not mix theirs.
pub fn explain(what: impl Display) {
    static LINES: AtomicU32 = AtomicU32::new(0);
    if LINES.load(Relaxed) > MOST_LINES || std::env::var_os(QUIET).is_some() {
        return;
    }
    let text = match LINES.fetch_add(1, Relaxed) {
        MOST_LINES => format!("no more than {MOST_LINES} failures are explained"),
        _ => what.to_string(),
    };
    let line = format!("bareverbs[{}]: {text}\n", std::process::id());
    _ = uncancelled(|| io::stderr().write_all(line.as_bytes()));
}

/// Keeps `pthread_cancel` from ending the thread in the middle of our work.
fn uncancelled<T>(work: impl FnOnce() -> T) -> T {
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let outcome = work();
    pthread_setcancelstate(state, &mut 0);
    outcome
}

/// Runs a call off the data path. Its error is `errno`, which has been set.
pub fn attempt<T>(call: &str, work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    let outcome = uncancelled(|| panic::catch_unwind(AssertUnwindSafe(work)));
    let panicked =
        |_| Err(Fault::new(EIO, "bareverbs has a fault; please report the message above"));
    outcome.unwrap_or_else(panicked).map_err(|fault| fault.report(call))
}

/// For a call that returns its `errno`.
pub fn errno(call: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    attempt(call, work).err().unwrap_or(0)
}

/// For one that fails with -1.
pub fn minus_one(call: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    attempt(call, work).map_or(-1, |()| 0)
}

/// For one that fails with a null pointer.
pub fn pointer<K: Kind>(call: &str, work: impl FnOnce() -> Result<Handle<K>>) -> Handle<K> {
    attempt(call, work).unwrap_or(Handle::NULL)
}

/// Writes as much of a structure as the program's headers have, and zeros where they have more.
///
/// # Safety
///
/// `place` is null, or has `size` bytes.
pub unsafe fn give_sized<T>(place: *mut T, size: usize, value: &T) -> Result<()> {
    let place = given(std::ptr::NonNull::new(place))?.cast::<u8>();
    // SAFETY: the caller vouches for the place.
    unsafe {
        place.write_bytes(0, size);
        place.copy_from(std::ptr::NonNull::from(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// Text in a C array, cut to leave room for its zero.
pub fn fixed<const N: usize>(text: &str) -> [std::ffi::c_char; N] {
    std::array::from_fn(|at| {
        text.as_bytes().get(at).filter(|_| at < N - 1).map_or(0, |&it| it as _)
    })
}
