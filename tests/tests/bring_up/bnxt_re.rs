//! NetXtreme cards, whose firmware has two channels and whose port is Ethernet.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{iter, thread};

use bareverbs::{Gid, Mtu, WindowKind};

use super::*;

const MODEL: Model = Model::BnxtRe;
const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

/// Has `fault` strike at each of its occasions in `run`, one at a time, and returns each outcome.
/// After each, nothing may be held and the card must open again.
fn at_each_step(fault: Fault, run: fn(&Card) -> Result<(), Error>) -> Vec<Result<(), Error>> {
    // Most accesses are the many alike that copy a request.
    let mut steps = (1..).step_by(if fault == Fault::Removal { 13 } else { 1 });
    let outcomes: Vec<_> = iter::from_fn(|| {
        let (card, step) = (plug(MODEL), steps.next()?);
        card.inject(fault, When::Nth(step));
        let outcome = run(&card);
        assert_clean(&card, (fault, step, outcome));
        if card.faults_fired() == 0 {
            assert_eq!(outcome, Ok(()));
            return None;
        }
        card.clear_faults();
        drop(open(&card));
        assert_clean(&card, (fault, step, "again"));
        Some(outcome)
    })
    .collect();
    assert!(outcomes.len() > 20, "only {} steps", outcomes.len());
    outcomes
}

fn just_open(card: &Card) -> Result<(), Error> {
    try_open(card, &Profile::small()).map(|_device| card.clear_faults())
}

/// Opens the card, makes one of everything, and closes it.
fn whole_life(card: &Card) -> Result<(), Error> {
    let device = try_open(card, &Profile::small().ipv4(Some(ADDRESSES[0])))?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(100)?);
    cq.resize(200)?;
    let _region = pd.expose(100, Access::REMOTE_READ)?;
    let _window = pd.create_window(WindowKind::Type2)?;
    let srq = pd.create_srq(8)?;
    let shared = pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable())?;
    shared.connect(&shared.endpoint()?)?;
    pd.create_qp(&cq, &cq, QpConfig::datagram(1)).map(drop)
}

#[test]
fn it_carries_traffic_with_every_page_size_and_opens_again() {
    for page_size in PAGE_SIZES {
        let card = plug(MODEL);
        for (interrupt, profile) in
            [(Interrupt::MsiX, Profile::new()), (Interrupt::None, Profile::small())]
        {
            let host = card.host_with(HostOptions::new().page_size(page_size).interrupt(interrupt));
            let device = Device::open_with(host.unwrap(), &profile).unwrap();
            // More events than their ring holds.
            loop_back(&device, 1, 300).unwrap();
            device.close().unwrap();
            assert_clean(&card, (page_size, interrupt));
        }
    }
}

#[test]
fn a_refused_step_is_named_and_undoes_those_before_it() {
    let refusal = Fault::CommandStatus { opcode: None, status: 2 };
    for outcome in at_each_step(refusal, just_open) {
        assert!(matches!(outcome, Ok(()) | Err(Error::Command { status: 2, .. })), "{outcome:?}");
    }
    at_each_step(refusal, |card| Ok(try_open(card, &Profile::small())?.close()?));
}

#[test]
fn a_hung_step_times_out_and_its_late_answer_touches_nothing() {
    let hang = Fault::CommandHang { opcode: None };
    for outcome in at_each_step(hang, just_open) {
        assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
    }
    at_each_step(hang, whole_life);
}

#[test]
fn memory_that_runs_out_at_any_step_leaks_nothing() {
    for outcome in at_each_step(Fault::Allocation, whole_life) {
        assert!(
            matches!(outcome, Err(Error::Dma { .. } | Error::OutOfMemory { .. })),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_card_that_is_pulled_out_on_the_way_leaks_nothing() {
    at_each_step(Fault::Removal, just_open);
}

#[test]
fn it_opens_in_regions_of_just_the_sizes_that_the_query_gives() {
    for page_size in PAGE_SIZES {
        for profile in [Profile::small(), Profile::new()] {
            let card = plug(MODEL);
            let needs =
                profile.memory(&mut Board::new(&card, page_size, 1 << 20, 1 << 16)).unwrap();
            let dma_bytes = needs.firmware_bytes + needs.dma_bytes;
            let board = Board::new(&card, page_size, dma_bytes, needs.private_bytes);
            drop(Device::open_with(board, &profile).unwrap());
            assert_clean(&card, page_size);
        }
    }
}

#[test]
fn other_generations_and_large_profiles_are_refused_by_name() {
    let (card, small) = (plug(MODEL), Profile::small());
    for identity in [0x16d7_14e4, 0x1760_14e4, 0x1806_14e4] {
        let mut board = Board::new(&card, 4096, 1 << 20, 1 << 16);
        board.identity = Some(identity);
        let error = Device::open(board).unwrap_err();
        assert!(error.to_string().contains("NetXtreme"), "{error}");
        assert_eq!(card.fabric().now(), Duration::ZERO);
    }
    for (name, profile) in [
        ("regions", small.regions(u32::MAX)),
        ("cqs", small.cqs(u32::MAX)),
        ("qps", small.qps(u32::MAX)),
        ("reads_in", small.reads_in(u8::MAX)),
        ("srqs", small.srqs(u32::MAX)),
    ] {
        let error = try_open(&card, &profile).unwrap_err();
        assert!(matches!(error, Error::ProfileTooLarge { what, .. } if what == name), "{error}");
        assert_clean(&card, name);
    }
}

#[test]
fn the_port_has_the_profiles_addresses_and_mtu_and_reports_its_cable() {
    let card = plug(MODEL);
    let profile = Profile::small().ipv4(Some(ADDRESSES[0])).ethernet_mtu(9000);
    let device = try_open(&card, &profile).unwrap();
    assert_eq!(device.wait_until_active(1, PATIENCE).unwrap().active_mtu, Mtu::B4096);
    let gid = device.gid(1, 3).unwrap().unwrap().gid;
    assert_eq!(gid, Gid::from(ADDRESSES[0].to_ipv6_mapped()));
    events(&device);
    card.set_cable(1, false).unwrap();
    assert_eq!(device.wait_for_event(PATIENCE), Ok(Event::Port(1, PortEvent::Down)));
}

#[test]
fn arp_finds_a_peer_that_is_serviced_and_times_out_on_one_that_is_not() {
    let fabric = Fabric::new();
    let cards = [(); 2].map(|()| fabric.add(MODEL).unwrap());
    let [a, b] = [0, 1].map(|n| {
        let device = try_open(&cards[n], &Profile::small().ipv4(Some(ADDRESSES[n]))).unwrap();
        device.wait_until_active(1, PATIENCE).unwrap();
        device
    });
    let queues = |device: &Device| {
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        (pd.create_qp(&cq, &cq, QpConfig::reliable().gid_index(3)).unwrap(), pd, cq)
    };
    let (theirs, their_pd, _their_cq) = queues(&b);
    let mut peer = theirs.endpoint().unwrap();
    peer.mac = None;
    let outcome = queues(&a).0.connect(&peer);
    assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");

    // Each card's waits pass in virtual time, so one may be over before the other thread has run.
    let (mut ours, pd, mut cq) = queues(&a);
    let (done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) && b.service().is_ok() {
                thread::yield_now();
            }
        });
        let mut attempts = iter::repeat_with(|| ours.connect(&peer));
        let outcome = attempts.find(|it| it.is_ok() || start.elapsed() > 120 * PATIENCE);
        done.store(true, Ordering::Relaxed);
        assert_eq!(outcome, Some(Ok(())));
    });
    theirs.connect(&ours.endpoint().unwrap()).unwrap();
    let target = their_pd.expose(5, Access::REMOTE_WRITE).unwrap();
    let mut pool = pd.create_pool(1, 5).unwrap();
    ours.post_send(Request::write(pool.take_with(b"hello").unwrap(), target.remote())).unwrap();
    cq.wait(PATIENCE).unwrap().check().unwrap();
    cards.iter().for_each(|card| assert_eq!(card.take_violations(), []));
}
