//! A fork harms no traffic, and a child gets all but what the card uses.

use std::io::Read;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, thread};

use bareverbs::hal::DmaError;
use bareverbs::{Device, Error};
use bareverbs_linux::{ForkProtection, Options};

use crate::process::{Child, HUGE_PAGE, PAGE, anonymous, set_huge_pages, withheld};
use crate::{Loopback, active, is_vfio, name, open, part};

/// VFIO protects without being asked.
fn open_protected() -> Device {
    let when = if is_vfio() { ForkProtection::WhereNeeded } else { ForkProtection::Always };
    active(Options::new().fork_protection(when).open(&name()).unwrap())
}

/// For each page of that size: `x` if a child would not get it, `.` if it would.
fn marks(memory: NonNull<[u8]>, page: usize) -> String {
    let (start, withheld) = (memory.addr().get(), withheld());
    let mark =
        |address| if withheld.iter().any(|range| range.contains(&address)) { 'x' } else { '.' };
    (start..start + memory.len()).step_by(page).map(mark).collect()
}

/// Each child outlives many transfers, so a page that it shared would be seen to move.
fn fork_during_traffic(device: &Device, in_child: impl Fn(NonNull<[u8]>)) {
    let mut link = Loopback::new(device).unwrap();
    let memory = anonymous(4 * PAGE, 0);
    let region = link.register(memory).unwrap();
    let ((reader, writer), done) = (io::pipe().unwrap(), AtomicBool::new(false));
    let mut writer = Some(writer);
    let children = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut seed = 0;
            while !done.load(Relaxed) || seed % 32 != 0 {
                seed += 1;
                link.check(&region, 100, 3 * PAGE, seed);
            }
            (0..32).for_each(|seed| link.check(&region, 0, 4 * PAGE, seed));
        });
        let children = [(); 8].map(|()| {
            thread::sleep(std::time::Duration::from_millis(50));
            Child::fork(|| {
                writer = None;
                in_child(memory);
                assert_eq!((&reader).read(&mut [0]).unwrap(), 0);
            })
        });
        done.store(true, Relaxed);
        traffic.join().unwrap();
        children
    });
    drop(writer);
    children.into_iter().for_each(Child::succeeds);
}

fn is_mapped(memory: NonNull<[u8]>) -> bool {
    unsafe { libc::msync(memory.as_ptr().cast(), memory.len(), libc::MS_ASYNC) == 0 }
}

#[test]
#[ignore = "needs a guest"]
fn protected_traffic_survives_forks_and_no_child_has_its_memory() {
    fork_during_traffic(&open_protected(), |memory| assert!(!is_mapped(memory)));
}

#[test]
#[ignore = "needs a guest"]
fn a_kernel_that_copies_needs_no_protection() {
    fork_during_traffic(&open(), |memory| assert!(is_mapped(memory)));
}

#[test]
#[ignore = "needs a guest"]
fn a_child_that_drops_its_handles_destroys_nothing_of_its_parents() {
    let mut link = Loopback::new(&open()).unwrap();
    let mut region = Some(link.register(anonymous(PAGE, 0)).unwrap());
    Child::fork(|| {
        region = None;
        assert_eq!(link.pd.device().create_pd().unwrap_err(), Error::DeviceGone);
    })
    .succeeds();
    link.check(&region.unwrap(), 0, PAGE, 1);
}

#[test]
#[ignore = "needs a guest"]
fn pages_are_withheld_exactly_while_the_card_uses_them() {
    let before = withheld();
    let device = open_protected();
    let bytes = || withheld().iter().map(|range| range.len()).sum::<usize>();
    let bare = bytes();
    // This is larger than any memory that the device holds in reserve.
    let ring = device.create_cq(device.info().limits.cq_capacity.min(1 << 17)).unwrap();
    // Soft-RoCE's rings are the kernel's, and shared with a child rather than copied.
    if device.info().family != bareverbs::Family::Rxe {
        assert!(bytes() >= bare + 16 * ring.capacity() as usize, "a ring is not withheld");
    }
    drop(ring);

    let mut link = Loopback::new(&device).unwrap();
    assert_eq!(marks(link.scratch.memory(), PAGE), "xxxx");
    let memory = anonymous(8 * PAGE, 0);
    let first = link.register(part(memory, PAGE + 1, 2 * PAGE)).unwrap();
    let second = link.register(part(memory, 4 * PAGE - 1, 2)).unwrap();
    assert_eq!(marks(memory, PAGE), ".xxxx...");
    drop(first);
    assert_eq!(marks(memory, PAGE), "...xx...");
    link.check(&second, 0, 2, 1);

    assert_eq!(unsafe { libc::munmap(part(memory, 6 * PAGE, PAGE).as_ptr().cast(), PAGE) }, 0);
    let refusal = Error::dma(memory.len(), DmaError::Unmappable);
    assert_eq!(link.register(memory).unwrap_err(), refusal);
    assert_eq!(marks(memory, PAGE), "...xx...");

    set_huge_pages(3);
    let huge = anonymous(3 * HUGE_PAGE, libc::MAP_HUGETLB);
    // A kernel that cannot take the mark off again must not be given one.
    let can_unmark =
        unsafe { libc::madvise(huge.as_ptr().cast(), huge.len(), libc::MADV_DOFORK) } == 0;
    let marked = |marks| if can_unmark { marks } else { "..." };
    let whole = link.register(part(huge, HUGE_PAGE, HUGE_PAGE)).unwrap();
    let small = link.register(part(huge, HUGE_PAGE + PAGE, PAGE)).unwrap();
    drop(whole);
    assert_eq!(marks(huge, HUGE_PAGE), marked(".x."));
    drop(small);
    let across = link.register(part(huge, 2 * HUGE_PAGE - 1, 2)).unwrap();
    assert_eq!(marks(huge, HUGE_PAGE), marked(".xx"));
    set_huge_pages(0);

    drop((across, second, link));
    device.close().unwrap();
    assert_eq!(withheld(), before);
}
