//! This process and its machine, as the kernel reports them.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::ptr::{self, NonNull};
use std::{fs, io};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;
const NOBODY: u32 = 65534;

/// Runs a command with the rig's own functions at hand, and returns what it prints.
pub fn shell(command: &str) -> String {
    let output = Command::new("bash").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "`{command}`: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Maps memory for the rest of the process's life, anywhere unless `flags` fix it at `at`.
pub fn map_at(at: *mut u8, len: usize, flags: i32, file: i32) -> NonNull<[u8]> {
    let start =
        unsafe { libc::mmap(at.cast(), len, libc::PROT_READ | libc::PROT_WRITE, flags, file, 0) };
    assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
    NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), len)
}

pub fn anonymous(len: usize, flags: i32) -> NonNull<[u8]> {
    map_at(ptr::null_mut(), len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags, -1)
}

pub fn set_huge_pages(count: usize) {
    fs::write("/proc/sys/vm/nr_hugepages", count.to_string()).unwrap();
}

/// The number in a line such as `VmPin:  16 kB`.
pub fn figure(file: &str, name: &str) -> usize {
    let text = fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// The mappings that a child would not get, which `smaps` marks `dc`.
pub fn withheld() -> Vec<Range<usize>> {
    let (mut all, mut latest) = (Vec::new(), 0..0);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let first = line.split(' ').next().unwrap();
        if let Some((start, end)) = first.split_once('-') {
            latest =
                usize::from_str_radix(start, 16).unwrap()..usize::from_str_radix(end, 16).unwrap();
        } else if first == "VmFlags:" && line.contains(" dc") {
            all.push(latest.clone());
        }
    }
    all
}

/// What a leak would change.
#[derive(Debug, PartialEq)]
pub struct Holdings {
    descriptors: usize,
    /// All but the heap, which keeps what it has been given back.
    mapped_bytes: usize,
    withheld: Vec<Range<usize>>,
    pinned_and_locked: [usize; 2],
}

impl Holdings {
    pub fn now() -> Self {
        let size = |line: &str| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
        };
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            mapped_bytes: maps.lines().filter(|line| !line.ends_with("[heap]")).map(size).sum(),
            withheld: withheld(),
            pinned_and_locked: ["VmPin", "VmLck"].map(|name| figure("/proc/self/status", name)),
        }
    }
}

/// Sets a limit so that it can be raised again.
pub fn set_limit(resource: libc::__rlimit_resource_t, value: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    unsafe {
        assert_eq!(libc::getrlimit(resource, &raw mut limit), 0);
        limit.rlim_cur = value;
        assert_eq!(libc::setrlimit(resource, &raw const limit), 0);
    }
}

/// Runs `action` without root's privileges.
pub fn as_nobody<T>(action: impl FnOnce() -> T) -> T {
    assert_eq!(unsafe { libc::seteuid(NOBODY) }, 0);
    let result = action();
    assert_eq!(unsafe { libc::seteuid(0) }, 0);
    result
}

/// A forked copy of this process.
pub struct Child(libc::pid_t);

impl Child {
    pub fn fork(action: impl FnOnce()) -> Self {
        match unsafe { libc::fork() } {
            -1 => panic!("{}", io::Error::last_os_error()),
            0 => unsafe {
                libc::_exit(panic::catch_unwind(AssertUnwindSafe(action)).is_err().into())
            },
            child => Self(child),
        }
    }

    #[track_caller]
    pub fn succeeds(self) {
        let mut status = 0;
        assert_eq!(unsafe { libc::waitpid(self.0, &raw mut status, 0) }, self.0);
        assert_eq!(status, 0, "the child failed");
    }
}
