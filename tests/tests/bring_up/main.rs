//! Our own firmware drivers against the software cards: opening, closing, failing and managing.

mod bnxt_re;
mod board;
mod failures;
mod management;
mod memory;
mod mlx5;
mod mthca;
mod objects;
#[path = "../../sim/src/plain.rs"]
mod plain;
mod platforms;
mod real_cards;
mod restart;

use std::time::Duration;

use assert_matches::assert_matches;
use bareverbs::hal::Interrupt;
use bareverbs::{
    Access, Device, Error, Event, Features, PortEvent, PortState, Profile, QpConfig, Request,
};
use bareverbs_model::{
    Card, CardSpec, Fabric, FabricOptions, Fault, HostOptions, Model, Resources, When,
};
use board::Board;

const PATIENCE: Duration = Duration::from_secs(5);
/// The size of a message: a few pages, and a few packets.
const SIZE: usize = 9000;
const PAGE_SIZES: [usize; 3] = [4 << 10, 16 << 10, 64 << 10];
/// The cards with Mellanox's command register, whose firmware commands these tests know.
const HCR_MODELS: &[Model] = &[Model::Mlx4, Model::MthcaTavor, Model::MthcaArbel];
const MLX5_MODELS: &[Model] = &[Model::Mlx5, Model::Mlx5Roce];

fn plug(spec: impl Into<CardSpec>) -> Card {
    Fabric::new().add(spec).unwrap()
}

fn try_open(card: &Card, profile: &Profile) -> Result<Device, Error> {
    Device::open_with(card.host().unwrap(), profile)
}

fn open(card: &Card) -> Device {
    try_open(card, &Profile::small()).unwrap()
}

fn offers(device: &Device, feature: Features) -> bool {
    device.info().features.contains(feature)
}

fn names(card: &Card) -> Vec<&'static str> {
    card.take_commands().iter().map(|command| command.name.unwrap()).collect()
}

fn events(device: &Device) -> Vec<Event> {
    std::iter::from_fn(|| device.next_event().unwrap()).collect()
}

/// The driver broke no rule, and holds nothing.
#[track_caller]
fn assert_clean(card: &Card, case: impl std::fmt::Debug) {
    assert_eq!(card.take_violations(), [], "{case:?}");
    assert_eq!(card.resources(), Resources::default(), "{case:?}");
}

/// Writes `rounds` messages of a few pages through a queue pair that is connected to itself, and
/// sleeps for each completion.
fn loop_back(device: &Device, port: u8, rounds: usize) -> Result<(), Error> {
    device.wait_until_active(port, PATIENCE)?;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(32)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable().port(port))?;
    qp.connect(&qp.endpoint()?)?;
    let (mut pool, target) = (pd.create_pool(1, SIZE)?, pd.expose(SIZE, Access::REMOTE_WRITE)?);
    for round in 0..rounds {
        let message: Vec<u8> = (0..SIZE).map(|at| ((at + round) % 251) as u8).collect();
        cq.arm(bareverbs::Notify::Any)?;
        qp.post_send(Request::write(pool.take_with(&message)?, target.remote()))?;
        cq.wait_for_event(PATIENCE)?;
        cq.wait(PATIENCE)?.check()?;
        let mut written = vec![0; SIZE];
        target.read(0, &mut written)?;
        assert_eq!(written, message);
    }
    Ok(())
}

#[test]
fn a_card_carries_traffic_with_every_page_size_entry_size_and_interrupt() {
    for &model in HCR_MODELS.iter().chain(MLX5_MODELS) {
        for (page_size, interrupt) in
            PAGE_SIZES.into_iter().zip([Interrupt::MsiX, Interrupt::Pin, Interrupt::None])
        {
            for (large, profile) in [(true, Profile::new()), (false, Profile::small())] {
                let card = plug(CardSpec::new(model).large_entries(large));
                let host =
                    card.host_with(HostOptions::new().page_size(page_size).interrupt(interrupt));
                let device = Device::open_with(host.unwrap(), &profile).unwrap();
                assert_eq!(device.info().node_guid, card.guid());
                loop_back(&device, 1, 3).unwrap();
                device.close().unwrap();
                assert_clean(&card, (model, page_size, large));
            }
        }
    }
}

#[test]
fn closing_takes_everything_back_from_the_firmware_and_the_card_opens_again() {
    for &model in HCR_MODELS {
        let card = plug(model);
        for _ in 0..3 {
            let device = open(&card);
            loop_back(&device, 1, 1).unwrap();
            let before = card.fabric().now();
            drop(device);
            let last = if model == Model::MthcaTavor { "SYS_DIS" } else { "UNMAP_FA" };
            assert_eq!(names(&card).last(), Some(&last));
            assert!(card.fabric().now() - before < Duration::from_secs(1), "it needed a reset");
            assert_clean(&card, model);
        }
    }
}

#[test]
fn both_ports_come_up_and_report_their_cables() {
    for &model in HCR_MODELS {
        let card = plug(CardSpec::new(model).ports(2));
        let device = open(&card);
        (1..=2).for_each(|port| loop_back(&device, port, 1).unwrap());
        assert_ne!(device.port(1).unwrap().lid, device.port(2).unwrap().lid);
        assert_ne!(device.gid(1, 0), device.gid(2, 0));
        assert_eq!((device.gid(2, 1), device.pkey(2, 0)), (Ok(None), Ok(0xffff)));
        events(&device);

        card.set_cable(2, false).unwrap();
        assert_eq!(device.wait_for_event(PATIENCE), Ok(Event::Port(2, PortEvent::Down)));
        assert_eq!(
            [1, 2].map(|port| device.port(port).unwrap().state),
            [PortState::Active, PortState::Down]
        );
        drop(device);
        assert_clean(&card, model);
    }
}

#[test]
fn a_port_without_a_manager_says_so() {
    for &model in HCR_MODELS {
        let card = Fabric::with(FabricOptions::new().subnet_manager(false)).add(model).unwrap();
        let outcome = open(&card).wait_until_active(1, Duration::from_millis(5));
        assert_matches!(outcome, Err(Error::NoSubnetManager { port: 1, .. }));
    }
}

#[test]
fn an_interrupt_ends_a_wait_at_once_and_a_lost_one_only_delays_it() {
    for &model in HCR_MODELS {
        for (interrupt, lost) in
            [(Interrupt::MsiX, false), (Interrupt::Pin, false), (Interrupt::MsiX, true)]
        {
            let card = plug(model);
            let host = card.host_with(HostOptions::new().interrupt(interrupt)).unwrap();
            let device = Device::open_with(host, &Profile::small()).unwrap();
            if lost {
                card.inject(Fault::LostInterrupt, When::Always);
            }
            let mtu = device.wait_until_active(1, PATIENCE).unwrap().active_mtu;
            let last = SIZE.div_ceil(mtu.bytes() as usize).try_into().unwrap();
            for _ in 0..3 {
                // The completion then comes with the retry, 67 ms into the wait in virtual time.
                card.fabric().inject(Fault::PacketLoss, When::Nth(last));
                let before = card.fabric().now();
                loop_back(&device, 1, 1).unwrap();
                let waited = (card.fabric().now() - before).as_millis();
                assert_eq!(waited, if lost { 100 } else { 67 }, "{interrupt:?}");
            }
        }
    }
}

#[test]
fn event_and_completion_counters_wrap() {
    for &model in Model::ALL {
        for first in [(1 << 24) - 5, (1 << 31) - 5, u32::MAX - 5] {
            let card = plug(model);
            let device = try_open(&card, &Profile::small().first_index(first)).unwrap();
            // More events than their ring holds.
            loop_back(&device, 1, 140).unwrap();
            drop(device);
            assert_clean(&card, model);
        }
    }
}

#[test]
fn a_card_that_cannot_be_driven_is_refused_by_name_and_left_alone() {
    let card = plug(Model::Mlx4);
    for (identity, words) in [
        (0x1004_15b3, "ConnectX virtual function"),
        (0x5a44_15b3, "PCI-X InfiniHost"),
        (0x7777_15b3, "15b3:7777"),
        (0x1003_8086, "8086:1003"),
        (0xffff_ffff, "removed"),
    ] {
        let mut board = Board::new(&card, 4096, 1 << 20, 1 << 16);
        board.identity = Some(identity);
        let error = Device::open(board).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(card.fabric().now(), Duration::ZERO);
        assert_clean(&card, identity);
    }
}

#[test]
fn a_profile_past_the_cards_limits_is_refused_with_the_limit() {
    let small = Profile::small();
    for &model in HCR_MODELS {
        let card = plug(model);
        let has_xrc = offers(&open(&card), Features::XRC);
        for (name, profile) in [
            ("pds", small.pds(u32::MAX)),
            ("regions", small.regions(u32::MAX)),
            ("pages", small.pages(u32::MAX)),
            ("cqs", small.cqs(u32::MAX)),
            ("qps", small.qps(u32::MAX)),
            ("reads_in", small.reads_in(u8::MAX)),
            ("srqs", small.srqs(u32::MAX)),
            ("xrc_domains", small.xrc_domains(u32::MAX)),
            ("multicast_groups", small.multicast_groups(u32::MAX)),
            ("group_members", small.group_members(u32::MAX)),
        ] {
            if name == "xrc_domains" && !has_xrc {
                assert!(try_open(&card, &profile).is_ok(), "a figure for what it lacks is ignored");
                continue;
            }
            let error = try_open(&card, &profile).unwrap_err();
            assert!(
                matches!(error, Error::ProfileTooLarge { what, limit: 1.., .. } if what == name),
                "{error}"
            );
            assert_clean(&card, name);
        }
    }
}
