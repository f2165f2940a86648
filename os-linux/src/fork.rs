//! Keeps pinned memory out of forked children.
//!
//! Where fork does not copy pinned pages, the parent's next write to one moves it to a new page,
//! and the card goes on using the child's. `MADV_DONTFORK` prevents that. It works on whole pages,
//! which regions can share, so each page is counted.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use crate::abi::netlink;
use crate::sys;

static COUNTS: Mutex<Counts> = Mutex::new(Counts(BTreeMap::new()));

/// Whether the kernel says that it gives a child copies of pinned pages.
pub fn kernel_copies() -> bool {
    sys::netlink(libc::NETLINK_RDMA, &netlink::ask_system())
        .is_ok_and(|answer| netlink::copies_on_fork(&answer))
}

/// Pages that no child gets while this value lives.
#[derive(Debug)]
pub struct Guard(Range<usize>);

impl Guard {
    /// Guards the pages that hold `len` bytes at `start`. A failure changes nothing.
    ///
    /// Linux 7.3 refuses to take the mark off huge pages again, so a child would lack them for
    /// good. Pages that it says so of are not marked: such a kernel gives the child a copy.
    pub fn new(start: NonNull<u8>, len: usize) -> io::Result<Self> {
        let bytes = start.addr().get()..start.addr().get().saturating_add(len);
        let mut counts = COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
        let unguarded = counts.add(&widen(&bytes, |_| sys::page_size())?, 0);
        let is_final = |pages| {
            advise(pages, libc::MADV_DOFORK)
                .is_err_and(|it| it.raw_os_error() == Some(libc::EINVAL))
        };
        if unguarded.iter().any(is_final) {
            return Ok(Self(0..0));
        }
        Self::mark(&mut counts, bytes)
    }

    /// The same for memory of our own, whose mark goes with its mapping.
    pub fn until_unmapped(start: NonNull<u8>, len: usize) -> io::Result<Self> {
        let bytes = start.addr().get()..start.addr().get().saturating_add(len);
        Self::mark(&mut COUNTS.lock().unwrap_or_else(PoisonError::into_inner), bytes)
    }

    fn mark(counts: &mut Counts, bytes: Range<usize>) -> io::Result<Self> {
        let pages = widen(&bytes, |_| sys::page_size())?;
        // The kernel refuses to cut a huge page, which is how we learn of one without reading the
        // slow `smaps`. But inside guarded memory there is nothing to cut, so it would not tell.
        if !counts.is_inside(pages.start) && !counts.is_inside(pages.end) {
            match counts.guard(&pages) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                result => return result.map(|()| Self(pages)),
            }
        }
        let smaps = String::from_utf8_lossy(&fs::read("/proc/self/smaps")?).into_owned();
        let pages =
            widen(&bytes, |address| page_size_at(&smaps, address).unwrap_or_else(sys::page_size))?;
        counts.guard(&pages).map(|()| Self(pages))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            COUNTS.lock().unwrap_or_else(PoisonError::into_inner).release(&self.0);
        }
    }
}

/// Rounds each end out to the size of its page.
fn widen(bytes: &Range<usize>, page_size: impl Fn(usize) -> usize) -> io::Result<Range<usize>> {
    let end = bytes.end.checked_next_multiple_of(page_size(bytes.end - 1));
    let end = end.ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
    Ok(bytes.start - bytes.start % page_size(bytes.start)..end)
}

fn page_size_at(smaps: &str, address: usize) -> Option<usize> {
    let holds = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|digits| usize::from_str_radix(digits, 16).ok());
        Some((start?..end?).contains(&address))
    };
    smaps
        .lines()
        .skip_while(|line| holds(line) != Some(true))
        .find_map(|line| sys::kibibytes(line, "KernelPageSize"))
}

fn advise(pages: &Range<usize>, advice: libc::c_int) -> io::Result<()> {
    // SAFETY: this advice changes nothing in this process.
    sys::checked(unsafe {
        libc::madvise(ptr::without_provenance_mut(pages.start), pages.len(), advice)
    })
    .map(drop)
}

/// For each address at which the number of guards changes, the number from there on.
struct Counts(BTreeMap<usize, usize>);

impl Counts {
    fn before(&self, address: usize) -> usize {
        self.0.range(..address).next_back().map_or(0, |(_, &count)| count)
    }

    /// Whether `address` is guarded, and is not known to be the edge of a page.
    fn is_inside(&self, address: usize) -> bool {
        self.before(address) != 0 && !self.0.contains_key(&address)
    }

    fn guard(&mut self, pages: &Range<usize>) -> io::Result<()> {
        self.add(pages, 1);
        // Over a hole, the kernel changes what is mapped and then fails.
        advise(pages, libc::MADV_DONTFORK).inspect_err(|_| self.release(pages))
    }

    fn release(&mut self, pages: &Range<usize>) {
        for freed in self.add(pages, -1) {
            // It fails only where the memory has gone, or was never changed.
            let _ = advise(&freed, libc::MADV_DOFORK);
        }
    }

    /// Changes the count of `pages`, and returns the runs that are left with none.
    fn add(&mut self, pages: &Range<usize>, change: isize) -> Vec<Range<usize>> {
        for edge in [pages.start, pages.end] {
            let before = self.before(edge);
            self.0.entry(edge).or_insert(before);
        }
        self.0
            .range_mut(pages.clone())
            .for_each(|(_, count)| *count = count.wrapping_add_signed(change));
        let runs = self.0.range(pages.clone()).zip(self.0.range(pages.start..).skip(1));
        let freed = runs
            .filter(|((_, count), _)| **count == 0)
            .map(|((&start, _), (&end, _))| start..end)
            .collect();
        for edge in [pages.start, pages.end] {
            if self.0[&edge] == self.before(edge) {
                self.0.remove(&edge);
            }
        }
        freed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::Mapping;

    /// For each page: `x` if a child would not get it, `.` if it would.
    fn marks(memory: &Mapping) -> String {
        let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
        let mark = |offset| {
            let address = memory.start().addr().get() + offset;
            let starts_after = |line: &&str| {
                let end = line
                    .split([' ', '-'])
                    .nth(1)
                    .and_then(|end| usize::from_str_radix(end, 16).ok());
                !line.split(' ').next().unwrap().contains('-')
                    || end.is_none_or(|end| end <= address)
            };
            let flags =
                smaps.lines().skip_while(starts_after).find(|line| line.starts_with("VmFlags:"));
            if flags.unwrap().contains(" dc") { 'x' } else { '.' }
        };
        (0..memory.memory().len()).step_by(sys::page_size()).map(mark).collect()
    }

    fn guard(memory: &Mapping, offset: usize, len: usize) -> io::Result<Guard> {
        Guard::new(memory.start().map_addr(|start| start.saturating_add(offset)), len)
    }

    #[test]
    fn a_page_is_guarded_until_the_last_range_that_touches_it_is_released() {
        let page = sys::page_size();
        let memory = Mapping::anonymous(6 * page, 0).unwrap();
        let first = guard(&memory, page + 1, 2 * page).unwrap();
        let second = guard(&memory, 4 * page - 1, 2).unwrap();
        let inner = guard(&memory, 2 * page, 1).unwrap();
        assert_eq!(marks(&memory), ".xxxx.");
        drop(first);
        assert_eq!(marks(&memory), "..xxx.");
        drop(second);
        assert_eq!(marks(&memory), "..x...");
        drop(inner);
        assert_eq!(marks(&memory), "......");
    }

    #[test]
    fn counts_that_return_to_zero_leave_nothing_behind() {
        let (mut counts, mut live, mut seed) = (Counts(BTreeMap::new()), Vec::new(), 1u32);
        let mut below = |end: usize| {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (seed >> 16) as usize % end
        };
        for step in 0.. {
            if step < 2000 && (live.len() < 2 || below(5) < 2) {
                let start = below(16);
                live.push(start..start + 1 + below(8));
                assert_eq!(counts.add(live.last().unwrap(), 1), []);
            } else if live.is_empty() {
                break;
            } else {
                let gone: Range<usize> = live.swap_remove(below(live.len()));
                let bare =
                    gone.clone().filter(|page| !live.iter().any(|range| range.contains(page)));
                assert!(counts.add(&gone, -1).into_iter().flatten().eq(bare));
            }
        }
        assert!(counts.0.is_empty());
    }

    #[test]
    fn a_page_size_is_that_of_the_mapping_that_holds_the_address() {
        let smaps = "1000-3000 rw-p 0 0:0 0\nKernelPageSize: 4 kB\n200000-400000 rw-p 0 0:f 1 /a-b\nKernelPageSize: 2048 kB\n";
        assert_eq!(
            [0x2fff, 0x3000, 0x20_0000].map(|at| page_size_at(smaps, at)),
            [Some(4096), None, Some(2 << 20)]
        );
    }
}
