//! The caller's own memory, of every kind.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr;

use bareverbs::raw::Request;
use bareverbs::{Access, Error, Features, Quantity};

use crate::process::{HUGE_PAGE, PAGE, anonymous, figure, map_at, set_huge_pages};
use crate::{Loopback, is_vfio, load, open, part, payload, store};

#[test]
#[ignore = "needs a guest"]
fn a_region_may_start_and_end_anywhere() {
    let mut link = Loopback::new(&open()).unwrap();
    for start in [0, 1, 7, 63, PAGE - 1] {
        for len in [1, 2, 255, PAGE - 1, PAGE, PAGE + 1, 3 * PAGE + 5] {
            let memory = anonymous(5 * PAGE, 0);
            let region = link.register(part(memory, start, len)).unwrap();
            link.check(&region, 0, len, (start * len) as u64);
            let all = load(memory);
            assert!(all[..start].iter().chain(&all[start + len..]).all(|&byte| byte == 0));
        }
    }
}

#[test]
#[ignore = "needs a guest"]
fn a_region_may_lie_in_huge_pages() {
    let mut link = Loopback::new(&open()).unwrap();
    set_huge_pages(2);
    let memory = anonymous(2 * HUGE_PAGE, libc::MAP_HUGETLB);
    for (start, len) in [(0, 2 * HUGE_PAGE), (5 * PAGE + 3, HUGE_PAGE + 2 * PAGE)] {
        let region = link.register(part(memory, start, len)).unwrap();
        for offset in [0, HUGE_PAGE - start - PAGE, len - 2 * PAGE] {
            link.check(&region, offset, 2 * PAGE, offset as u64);
        }
    }
    set_huge_pages(0);
}

/// A page that has never been written is the kernel's shared page of zeros, until the first write.
#[test]
#[ignore = "needs a guest"]
fn the_card_sees_later_writes_to_a_region_that_it_may_only_read() {
    let mut link = Loopback::new(&open()).unwrap();
    let file = file(3 * PAGE);
    let private_copy = map_at(ptr::null_mut(), 3 * PAGE, libc::MAP_PRIVATE, file.as_raw_fd());
    for memory in [anonymous(3 * PAGE, 0), private_copy] {
        // The region also has a page that nobody may write. Linux's mlx4 takes that only in a region
        // of one mapping (`mlx4_get_umem_mr`).
        if is_vfio() || link.pd.device().info().family != bareverbs::Family::Mlx4 {
            assert_eq!(unsafe { libc::mprotect(memory.as_ptr().cast(), PAGE, libc::PROT_READ) }, 0);
        }
        let region = unsafe { link.pd.register(memory, Access::REMOTE_READ) }.unwrap();
        store(part(memory, PAGE, 2 * PAGE), &payload(3, 2 * PAGE));
        link.run(Request::read(link.scratch.sge(0, 3 * PAGE).unwrap(), region.remote()));
        assert!(load(link.scratch.memory())[..3 * PAGE] == load(memory), "the card saw old pages");
    }
}

fn file(len: usize) -> File {
    let file = tempfile::tempfile().unwrap();
    file.set_len(len as u64).unwrap();
    file
}

#[test]
#[ignore = "needs a guest"]
fn a_region_may_be_a_file_and_a_read_only_one_can_only_be_read() {
    let mut link = Loopback::new(&open()).unwrap();
    let file = file(3 * PAGE);
    let memory = map_at(ptr::null_mut(), 3 * PAGE, libc::MAP_SHARED, file.as_raw_fd());
    let region = link.register(memory).unwrap();
    link.check(&region, 0, 3 * PAGE, 1);
    drop(region);

    assert_eq!(unsafe { libc::mprotect(memory.as_ptr().cast(), memory.len(), libc::PROT_READ) }, 0);
    println!("{}", link.register(memory).unwrap_err());
    let shared = unsafe { link.pd.register(memory, Access::REMOTE_READ) };
    file.write_all_at(&payload(2, PAGE), 9).unwrap();
    let region = shared.unwrap_or_else(|refusal| {
        // Linux 6.1's `ib_umem_get` pins every page for writing, which takes a private mapping.
        assert_eq!(refusal.errno(), libc::EFAULT, "{refusal}");
        println!("this kernel cannot pin a shared mapping that is read-only");
        let copy = map_at(ptr::null_mut(), 3 * PAGE, libc::MAP_PRIVATE, file.as_raw_fd());
        assert_eq!(unsafe { libc::mprotect(copy.as_ptr().cast(), copy.len(), libc::PROT_READ) }, 0);
        unsafe { link.pd.register(copy, Access::REMOTE_READ) }.unwrap()
    });
    link.run(Request::read(link.scratch.sge(0, PAGE).unwrap(), region.remote().offset(9)));
    assert!(load(link.scratch.memory())[..PAGE] == payload(2, PAGE));
}

/// The guest has less memory than that, so the first 4 GiB are one file, mapped again and again.
#[test]
#[ignore = "needs a guest"]
fn a_region_may_pass_four_gibibytes() {
    const WRAP: usize = 1 << 32;
    const PIECE: usize = 64 << 20;
    let mut link = Loopback::new(&open()).unwrap();
    set_huge_pages(PIECE / HUGE_PAGE);
    let file = unsafe { libc::memfd_create(c"piece".as_ptr(), libc::MFD_HUGETLB) };
    let room = anonymous(WRAP + 2 * HUGE_PAGE, libc::MAP_NORESERVE);
    let memory = part(room, room.cast::<u8>().align_offset(HUGE_PAGE), WRAP + 4 * PAGE);
    for offset in (0..WRAP).step_by(PIECE) {
        map_at(
            part(memory, offset, PIECE).as_ptr().cast(),
            PIECE,
            libc::MAP_SHARED | libc::MAP_FIXED,
            file,
        );
    }
    let region = link.register(memory).unwrap();
    for offset in [0, (1 << 31) - PAGE, WRAP - PAGE, WRAP + 2 * PAGE] {
        link.check(&region, offset, 2 * PAGE, offset as u64);
    }
    assert!(matches!(
        region.sge(0, WRAP),
        Err(Error::TooLarge { what: Quantity::MessageBytes, .. })
    ));
    set_huge_pages(0);
}

#[test]
#[ignore = "needs a guest"]
fn the_cards_own_memory_is_huge_pages_while_there_are_any() {
    let free = || figure("/proc/meminfo", "HugePages_Free");
    set_huge_pages(2);
    let mut link = Loopback::new(&open()).unwrap();
    let regions = [HUGE_PAGE, 3 * HUGE_PAGE].map(|len| {
        let region = link.pd.allocate(len, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        link.check(&region, len - 2 * PAGE, 2 * PAGE, 1);
        region
    });
    assert_eq!(free(), 0);
    drop((regions, link));
    assert_eq!(free(), 2);
    set_huge_pages(0);
}

/// The kernel's udmabuf exports a file's pages as a GPU's driver would export its own.
#[test]
#[ignore = "needs a guest"]
fn a_dmabuf_is_a_region_whose_addresses_are_its_offsets() {
    /// `UDMABUF_CREATE`, and its argument: the file, flags, and the offset and the size in it.
    const CREATE: libc::Ioctl = 0x4018_7542;
    #[repr(C)]
    struct Create(i32, u32, u64, u64);

    let mut link = Loopback::new(&open()).unwrap();
    let file = unsafe {
        File::from_raw_fd(libc::memfd_create(c"buffer".as_ptr(), libc::MFD_ALLOW_SEALING))
    };
    file.set_len(8 * PAGE as u64).unwrap();
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) }, 0);
    let (exporter, create) =
        (File::open("/dev/udmabuf").unwrap(), Create(file.as_raw_fd(), 0, 0, 8 * PAGE as u64));
    let buffer =
        unsafe { File::from_raw_fd(libc::ioctl(exporter.as_raw_fd(), CREATE, &raw const create)) };
    let register = |fd: &File, offset: usize, len| {
        bareverbs_linux::register_dmabuf(&link.pd, fd, offset as u64, len, Access::REMOTE)
    };
    println!("{}", register(&file, 0, PAGE).unwrap_err());
    println!("{}", register(&buffer, 7 * PAGE, 2 * PAGE).unwrap_err());
    let (offset, len) = (PAGE + 8, 3 * PAGE);
    let region = register(&buffer, offset, len).unwrap();
    drop(buffer);

    let (scratch, mut found) = (link.scratch.memory(), vec![0; len]);
    store(part(scratch, 0, len), &payload(1, len));
    link.run(Request::write(link.scratch.sge(0, len).unwrap(), region.remote()));
    file.read_exact_at(&mut found, offset as u64).unwrap();
    assert!(found == payload(1, len), "the card's write is not in the file");
    file.write_all_at(&payload(2, len), offset as u64).unwrap();
    link.run(Request::write(region.sge(0, len).unwrap(), region.remote()));
    link.run(Request::read(link.scratch.sge(0, len).unwrap(), region.remote()));
    assert!(load(part(scratch, 0, len)) == payload(2, len), "the card's read is not from the file");
}

#[test]
#[ignore = "needs a guest"]
fn paging_on_demand_is_refused_where_it_would_misplace_data() {
    let pd = open().create_pd().unwrap();
    let refused = unsafe { pd.register_on_demand(anonymous(PAGE, 0), Access::REMOTE) }.err();
    assert_eq!(refused, Some(Error::Unsupported(Features::ON_DEMAND)));
}
