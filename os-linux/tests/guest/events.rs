//! Descriptors, waits, tables, and a data path that needs no kernel.

use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{fs, thread};

use bareverbs::Scatter;
use bareverbs::raw::{Request, Srq};
use bareverbs::{
    CqConfig, Error, Event, Family, Features, Gid, Notify, QpAttributes, QpConfig, QpEvent,
    QpState, Quantity,
};
use bareverbs_linux::Channel;

use crate::process::{PAGE, anonymous, shell};
use crate::{Loopback, PATIENCE, load, name, open};

fn is_readable(channel: &Channel, within: Duration) -> bool {
    let mut wanted = libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    unsafe { libc::poll(&raw mut wanted, 1, within.as_millis() as i32) == 1 }
}

/// Under VFIO the reactor's thread may be the one to clear it, a moment later.
fn is_cleared(channel: &Channel, device: &bareverbs::Device) -> bool {
    let pauses = if device.descriptor().is_some() { 1 } else { 1000 };
    (0..pauses).any(|_| {
        !is_readable(channel, Duration::ZERO)
            || (std::thread::sleep(Duration::from_millis(5)), false).1
    })
}

#[test]
#[ignore = "needs a guest"]
fn a_channel_is_readable_from_an_event_until_that_is_taken_on_every_vector() {
    let device = open();
    let (pd, vectors) = (device.create_pd().unwrap(), device.info().limits.completion_vectors);
    for vector in 0..vectors {
        let mut cq = device.create_raw_cq(CqConfig::new(8).vector(vector)).unwrap();
        let channel = Channel::of_cq(&cq).unwrap();
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        unsafe { qp.post_recv(7, Scatter::none()) }.unwrap();
        cq.arm(Notify::Any).unwrap();
        assert!(!is_readable(&channel, Duration::from_millis(10)));
        qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
        assert!(is_readable(&channel, PATIENCE), "vector {vector}");
        assert!(cq.take_event().unwrap() && is_cleared(&channel, &device));
        assert_eq!(cq.poll().unwrap().unwrap().id(), 7);
    }
    assert!(matches!(
        device.create_cq(CqConfig::new(8).vector(vectors)),
        Err(Error::TooLarge { .. })
    ));
    let silent = device.create_cq(CqConfig::new(8).without_events()).unwrap();
    assert!(matches!(Channel::of_cq(&silent), Err(Error::Invalid(_))));

    let (channel, srq): (_, Srq) =
        (Channel::of_device(&device).unwrap(), pd.create_raw_srq(4).unwrap());
    let cq = device.create_raw_cq(8).unwrap();
    let qp = pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable()).unwrap();
    while device.next_event().unwrap().is_some() {}
    assert!(is_cleared(&channel, &device));
    qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
    if device.info().family == Family::Rxe && !is_readable(&channel, Duration::from_secs(5)) {
        // Linux 6.1's does not, and has no other event that a program can cause.
        return println!("unsupported: this kernel's Soft-RoCE raises no last-receive event");
    }
    assert!(is_readable(&channel, PATIENCE));
    assert_eq!(device.next_event(), Ok(Some(Event::Qp(qp.qpn(), QpEvent::LastReceive))));

    // A reset may wait for that event too. What it reads on the way is still ours to take.
    let mut cq = device.create_raw_cq(8).unwrap();
    let mut qp = pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable()).unwrap();
    qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
    // Soft-RoCE raises it from a task of its own, and not at all if a reset comes first.
    assert!(device.info().family != Family::Rxe || is_readable(&channel, PATIENCE));
    qp.reset(&mut cq).unwrap();
    assert!(is_readable(&channel, PATIENCE));
    assert_eq!(device.next_event(), Ok(Some(Event::Qp(qp.qpn(), QpEvent::LastReceive))));
    while device.next_event().unwrap().is_some() {}
    assert!(is_cleared(&channel, &device));
}

/// A NetXtreme never sees such a post. There are enough of them to pass the end of each ring.
#[test]
#[ignore = "needs a guest"]
fn a_channel_becomes_readable_for_a_post_to_a_queue_pair_that_has_failed() {
    let device = open();
    let (pd, mut cq) = (device.create_pd().unwrap(), device.create_raw_cq(64).unwrap());
    let channel = Channel::of_cq(&cq).unwrap();
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
    qp.connect(&qp.endpoint().unwrap()).unwrap();
    // These open both rings while the queue pair is healthy.
    unsafe { qp.post_recv(0, Scatter::none()) }.unwrap();
    unsafe { qp.post_send(Request::send(b"").signaled(true)) }.unwrap();
    (0..2).for_each(|_| cq.wait(PATIENCE).unwrap().check().unwrap());
    qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
    assert!(cq.wait(Duration::from_millis(100)).is_err());
    for id in 0..600 {
        cq.take_event().unwrap();
        cq.arm(Notify::Any).unwrap();
        assert!(cq.poll().unwrap().is_none());
        match id % 2 {
            0 => unsafe { qp.post_send(Request::send(b"").id(id).signaled(true)) },
            _ => unsafe { qp.post_recv(id, Scatter::none()) },
        }
        .unwrap();
        assert!(is_readable(&channel, PATIENCE), "request {id}");
        assert_eq!(cq.wait(PATIENCE).unwrap().id(), id);
    }
}

#[test]
#[ignore = "needs a guest"]
fn many_queue_pairs_that_fail_on_a_small_queue_leave_it_working() {
    let device = open();
    let (pd, mut cq) = (device.create_pd().unwrap(), device.create_raw_cq(16).unwrap());
    let mut qps = Vec::new();
    for _ in 0..150 {
        match pd.create_qp(&cq, &cq, QpConfig::reliable().depth(1)) {
            Ok(qp) => qps.push(qp),
            // Where the kernel cannot grow the queue, the queue pair that has no room is refused.
            Err(Error::TooLarge { what: Quantity::QpsPerCq, limit: 32, .. }) => {
                assert!(!device.info().features.contains(Features::CQ_RESIZE));
                break;
            }
            Err(error) => panic!("{error}"),
        }
    }
    unsafe { qps[0].post_recv(7, Scatter::none()) }.unwrap();
    qps.iter().rev().for_each(|qp| qp.modify(QpState::Error, &QpAttributes::new()).unwrap());
    assert_eq!(cq.wait(PATIENCE).unwrap().id(), 7);
    let is_overrun = |event| event == Event::CqError(cq.number());
    assert!(!std::iter::from_fn(|| device.next_event().unwrap()).any(is_overrun));
}

/// Each side sleeps for every message, so one lost wake-up stops both.
#[test]
#[ignore = "needs a guest"]
fn two_threads_that_wake_each_other_never_both_sleep() {
    const ROUNDS: u32 = 500;
    let device = open();
    let pd = device.create_pd().unwrap();
    let ends = [(); 2].map(|()| {
        let cq = device.create_raw_cq(64).unwrap();
        (pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap(), cq)
    });
    for (near, far) in [(0, 1), (1, 0)] {
        ends[near].0.connect(&ends[far].0.endpoint().unwrap()).unwrap();
    }
    thread::scope(|scope| {
        for (parity, (mut qp, mut cq)) in (0..).zip(ends) {
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    let request = Request::send_with_immediate(b"", round).signaled(true);
                    let sends = round % 2 == parity;
                    unsafe {
                        if sends { qp.post_send(request) } else { qp.post_recv(0, Scatter::none()) }
                    }
                    .unwrap();
                    let started = std::time::Instant::now();
                    let completion = cq.wait(PATIENCE).unwrap();
                    // A wait that runs out polls once more, and would hide the loss.
                    assert!(started.elapsed() < PATIENCE);
                    completion.check().unwrap();
                    assert_eq!(completion.immediate(), (!sends).then_some(round));
                }
            });
        }
    });
}

#[test]
#[ignore = "needs a guest"]
fn a_device_and_its_tables_are_what_libibverbs_sees() {
    let (device, stock) = (open(), shell("ibv_devinfo -v -d $OURS -i 1"));
    let values = |key: &str| -> Vec<&str> {
        let lines = stock.lines().filter_map(|line| line.trim().strip_prefix(key));
        lines.map(|rest| rest.split_once(':').unwrap().1.trim()).collect()
    };
    let value = |key: &str| {
        stock
            .lines()
            .find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(':'))
            .unwrap()
            .trim()
    };
    let (info, port) = (device.info(), device.port(1).unwrap());
    assert_eq!(value("node_guid"), info.node_guid.to_string());
    let limits = info.limits;
    let figures = [
        ("vendor_part_id", info.part_id),
        ("max_qp", limits.qps),
        ("max_srq_sge", limits.srq_sges),
        ("port_lid", port.lid.0.into()),
        ("pkey_tbl_len", port.pkeys.into()),
    ];
    figures.iter().for_each(|(key, ours)| assert_eq!(value(key), ours.to_string(), "{key}"));
    // A NetXtreme's ring is twice the capacity.
    let share = if info.family == Family::BnxtRe { 2 } else { 1 };
    assert_eq!(value("max_cqe").parse::<u32>().unwrap() / share, limits.cq_capacity);
    let gid = |text: &&str| {
        Gid::from(text.split(',').next().unwrap().parse::<std::net::Ipv6Addr>().unwrap())
    };
    let ours: Vec<_> = device.gids(1).unwrap().map(|entry| entry.unwrap().gid).collect();
    assert_eq!(ours, values("GID[").iter().map(gid).collect::<Vec<_>>());
    assert!(ours.contains(&device.routable_gid(1).unwrap().gid));
    assert_eq!(device.pkey(1, 0), Ok(0xffff));

    let by_guid = bareverbs_linux::open(value("node_guid")).unwrap();
    assert_eq!(by_guid.info(), info);
    assert!(
        bareverbs_linux::devices()
            .unwrap()
            .iter()
            .any(|card| card.name() == name() && card.problem().is_none())
    );
}

/// The rig runs this under `strace`, and looks between the two marks.
#[test]
#[ignore = "needs a guest"]
fn posting_and_polling_between_two_marks() {
    let mut link = Loopback::new(&open()).unwrap();
    let region = link.register(anonymous(PAGE, 0)).unwrap();
    let (from, into) = (link.scratch.sge(0, 512).unwrap(), link.scratch.sge(512, 512).unwrap());
    let _ = fs::metadata("/mark-begin");
    for round in 0..200u64 {
        let bytes = round.to_le_bytes();
        unsafe {
            link.ends[1].post_recv(round, into).unwrap();
            link.ends[0]
                .post_send(Request::write(&bytes, region.remote()).signaled(false))
                .unwrap();
            link.ends[0].post_send(Request::send(from).signaled(true)).unwrap();
        }
        let mut batch = bareverbs::raw::Completions::<2>::new();
        while !batch.is_full() {
            link.cq.poll_into(&mut batch).unwrap();
        }
        batch.iter().for_each(|completion| completion.check().unwrap());
    }
    let _ = fs::metadata("/mark-end");
    assert_eq!(load(region.memory())[..8], 199u64.to_le_bytes());
}
