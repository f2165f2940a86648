//! System calls, each behind a safe function or an owner.

use std::ffi::CString;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bareverbs::hal::{Clock, CpuFence, DmaError, MappedRegisters};
use libc::c_int;

/// Turns a call's -1 into its error.
pub fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Takes charge of the descriptor that a call returned.
///
/// # Safety
///
/// It is new: nothing else will close it.
pub unsafe fn new_file(result: c_int) -> io::Result<File> {
    // SAFETY: the caller's duty is the same.
    checked(result).map(|descriptor| unsafe { File::from_raw_fd(descriptor) })
}

pub fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// `membarrier`, unless the kernel lacks it or a filter forbids it.
pub fn cpu_fence() -> Option<CpuFence> {
    fn membarrier(command: c_int) -> bool {
        // SAFETY: it touches no memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }
    // SAFETY: that is the command's promise, in membarrier(2).
    let fence = unsafe { CpuFence::new(|| membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)) };
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED).then_some(fence)
}

/// Whether this process may open a file to read and write it, without doing so.
pub fn may_open(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let wanted = libc::R_OK | libc::W_OK;
    // SAFETY: the path is terminated.
    checked(unsafe { libc::faccessat(libc::AT_FDCWD, path.as_ptr(), wanted, libc::AT_EACCESS) })
        .map(drop)
}

/// Reads an attribute under an open folder, whatever that is called by now.
pub fn attribute(folder: &File, path: &str) -> io::Result<String> {
    let (path, flags) = (CString::new(path)?, libc::O_RDONLY | libc::O_CLOEXEC);
    // SAFETY: the path is terminated, and the descriptor is new.
    let file = unsafe { new_file(libc::openat(folder.as_raw_fd(), path.as_ptr(), flags)) }?;
    Ok(io::read_to_string(file)?.trim().into())
}

pub fn interface_index(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name is terminated.
    Some(unsafe { libc::if_nametoindex(name.as_ptr()) }).filter(|&index| index != 0)
}

pub fn set_nonblocking(file: &File) -> io::Result<()> {
    // SAFETY: it changes only the open file's flags.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) }).map(drop)
}

/// An `eventfd`, which is readable from a write until the next read.
pub fn counter() -> io::Result<File> {
    // SAFETY: the descriptor is new.
    unsafe { new_file(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }
}

/// Makes a [`counter`] readable, or no longer so.
pub fn set_counter(mut counter: &File, is_readable: bool) {
    // Reading fails only if it is zero already, and writing only after 2^64 - 2 writes.
    _ = if is_readable {
        counter.write(&1u64.to_ne_bytes())
    } else {
        counter.read(&mut [0; size_of::<u64>()])
    };
}

/// A file that is readable while any of `files` is.
pub fn any_of<const N: usize>(files: [&File; N]) -> io::Result<File> {
    // SAFETY: the descriptor is new.
    let set = unsafe { new_file(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?;
    for file in files {
        let mut wanted = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        let (set, file) = (set.as_raw_fd(), file.as_raw_fd());
        // SAFETY: it only reads the struct.
        checked(unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, file, &raw mut wanted) })?;
    }
    Ok(set)
}

/// Blocks until `file` is readable or has failed, a signal comes, or `timeout` passes. It tells
/// whether it was the first or the second.
pub fn wait_readable(file: impl AsFd, timeout: Duration) -> bool {
    poll(&mut [readable(file.as_fd().as_raw_fd())], timeout)
}

/// The same for any of several files.
pub fn wait_any_readable(files: impl Iterator<Item = RawFd>, timeout: Duration) {
    poll(&mut files.map(readable).collect::<Vec<_>>(), timeout);
}

fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

fn millis(time: Duration) -> c_int {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(c_int::MAX)
}

fn poll(wanted: &mut [libc::pollfd], timeout: Duration) -> bool {
    // SAFETY: it points to that many entries.
    unsafe { libc::poll(wanted.as_mut_ptr(), wanted.len() as _, millis(timeout)) > 0 }
}

/// Adds a file to an `epoll`, which then reports each of its events once.
pub fn watch_edges(set: &File, file: RawFd) -> io::Result<()> {
    let mut wanted =
        libc::epoll_event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, u64: file as u64 };
    // SAFETY: it only reads the struct.
    checked(unsafe { libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, file, &raw mut wanted) })
        .map(drop)
}

/// Undoes that.
pub fn unwatch(set: &File, file: RawFd) {
    // SAFETY: it touches no memory.
    unsafe { libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_DEL, file, ptr::null_mut()) };
}

/// Calls `visit` with some of the files that have had an event, and waits up to `timeout` for one.
pub fn each_edge(set: &File, timeout: Duration, mut visit: impl FnMut(RawFd)) {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
    // SAFETY: it fills in at most that many entries.
    let count = unsafe {
        libc::epoll_wait(
            set.as_raw_fd(),
            events.as_mut_ptr(),
            events.len() as c_int,
            millis(timeout),
        )
    };
    events.iter().take(count.max(0) as usize).for_each(|event| visit(event.u64 as RawFd));
}

/// Sends one request to the kernel, which answers before the call returns.
pub fn netlink(protocol: c_int, request: &[u8]) -> io::Result<Vec<u8>> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the descriptor is new.
    let mut socket = unsafe { new_file(libc::socket(libc::AF_NETLINK, kind, protocol)) }?;
    socket.write_all(request)?;
    // A list comes in parts, and each read makes the kernel queue the next.
    let (mut answer, mut part) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        match socket.read(&mut part) {
            Ok(0) => return Ok(answer),
            Ok(len) => answer.extend_from_slice(&part[..len]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(answer),
            Err(error) => return Err(error),
        }
    }
}

/// Makes a socket send only through the interface with that index.
pub fn bind_to_interface(socket: impl AsFd, index: u32) -> io::Result<()> {
    let (socket, len) = (socket.as_fd().as_raw_fd(), size_of_val(&index) as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);
    // SAFETY: it reads `len` bytes of the index.
    checked(unsafe { libc::setsockopt(socket, level, option, (&raw const index).cast(), len) })
        .map(drop)
}

/// The locked-memory limit, if it is why `bytes` more could not be pinned. `counter` is the line of
/// the process's status that the subsystem charges.
pub fn lock_limit(counter: &str, bytes: usize) -> Option<DmaError> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: it fills in the struct.
    checked(unsafe { libc::getrlimit64(libc::RLIMIT_MEMLOCK, &raw mut limit) }).ok()?;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let used = status.lines().find_map(|line| kibibytes(line, counter)).unwrap_or(0);
    // A range may touch a page more at each end, and a ring comes with the page of its record.
    let wanted = (used as u64).saturating_add(bytes as u64).saturating_add(2 * page_size() as u64);
    (wanted > limit.rlim_cur).then_some(DmaError::LockLimit(limit.rlim_cur))
}

/// The bytes in a line such as `VmPin:  16 kB`, if it has that name.
pub fn kibibytes(line: &str, name: &str) -> Option<usize> {
    let value = line.strip_prefix(name)?.strip_prefix(':')?.strip_suffix("kB")?;
    value.trim().parse::<usize>().ok()?.checked_mul(1024)
}

/// Memory from `mmap`, unmapped on drop.
#[derive(Debug)]
pub struct Mapping(NonNull<[u8]>);

// SAFETY: it gives out only a raw pointer, and any thread may unmap.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;

    /// Zeroed memory of this process's own.
    pub fn anonymous(len: usize, flags: c_int) -> io::Result<Self> {
        Self::new(len, Self::WRITABLE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags, -1, 0)
    }

    /// What a device offers at `offset`.
    pub fn device(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::new(len, Self::WRITABLE, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    /// The same, only to be read.
    pub fn device_read_only(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::new(len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    fn new(len: usize, rights: c_int, flags: c_int, file: c_int, offset: u64) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { libc::mmap64(ptr::null_mut(), len, rights, flags, file, offset as _) };
        let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED);
        Ok(Self(NonNull::slice_from_raw_parts(
            start.ok_or_else(io::Error::last_os_error)?.cast(),
            len,
        )))
    }

    pub fn memory(&self) -> NonNull<[u8]> {
        self.0
    }

    pub fn start(&self) -> NonNull<u8> {
        self.0.cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// A card's registers, with the mapping that they are reached through.
#[derive(Debug)]
pub struct Registers {
    pub window: MappedRegisters,
    _mapping: Mapping,
}

impl Registers {
    pub fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Mapping::device(file, offset, len).map(|mapping| Self::new(mapping, len))
    }

    /// Registers that may only be read.
    pub fn map_read_only(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Mapping::device_read_only(file, offset, len).map(|mapping| Self::new(mapping, len))
    }

    fn new(mapping: Mapping, len: usize) -> Self {
        // SAFETY: the mapping starts on a page, and lives beside the window.
        let window = unsafe { MappedRegisters::new(mapping.start(), len) };
        Self { window, _mapping: mapping }
    }
}

/// The system's monotonic clock.
#[derive(Debug)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn pause(&self, duration: Duration) {
        std::thread::sleep(duration);
    }

    /// The process ID tells a forked child from its parent.
    fn seed(&self) -> u64 {
        static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        RANDOM.hash_one(std::process::id())
    }
}
