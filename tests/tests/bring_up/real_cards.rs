//! What real cards and real machines do, and a model's defaults would hide.

use bareverbs::LinkLayer;
use bareverbs::hal::conformance::{self, Rule};
use bareverbs::hal::{BusAddr, Platform};
use bareverbs_model::{Figure, Personality};

use super::*;

fn every_card() -> impl Iterator<Item = CardSpec> {
    Model::ALL.iter().map(|&it| it.into()).chain(Personality::ALL.iter().map(|it| it.card))
}

#[test]
fn every_card_opens_with_every_stock_profile_harsh_or_not() {
    for spec in every_card().flat_map(|it| [it, it.harsh(true)]) {
        for profile in [Profile::new(), Profile::small()] {
            let card = plug(spec);
            let device = try_open(&card, &profile).unwrap_or_else(|it| panic!("{spec:?}: {it}"));
            loop_back(&device, 1, 2).unwrap();
            device.close().unwrap();
            assert_clean(&card, spec);
        }
    }
}

#[test]
fn a_harsh_card_has_all_the_objects_that_its_profile_promises() {
    for &model in Model::ALL {
        let card = plug(CardSpec::new(model).harsh(true));
        let device = try_open(&card, &Profile::small().qps(64).cqs(64).regions(64)).unwrap();
        let pd = device.create_pd().unwrap();
        let make = |_| {
            let cq = device.create_raw_cq(8)?;
            Ok((
                pd.create_qp(&cq, &cq, QpConfig::reliable())?,
                pd.allocate(8, Access::empty())?,
                cq,
            ))
        };
        let made: Result<Vec<_>, Error> = (0..64).map(make).collect();
        assert!(made.is_ok(), "{model}: {:?}", made.err());
    }
}

#[test]
fn a_served_only_card_is_refused_by_name() {
    for &model in Model::SERVED_ONLY {
        assert_eq!(model.name().parse(), Ok(model));
        assert_matches!(
            try_open(&plug(model), &Profile::small()),
            Err(Error::UndrivableCard { .. })
        );
    }
}

#[test]
fn each_port_becomes_what_it_is_cabled_to() {
    use LinkLayer::{Ethernet, InfiniBand};
    for cables in [[Ethernet; 2], [InfiniBand, Ethernet], [Ethernet, InfiniBand], [InfiniBand; 2]] {
        let card = plug(CardSpec::new(Model::Mlx4Roce).ports(2).cables(cables));
        let device = open(&card);
        for (port, cable) in (1..).zip(cables) {
            loop_back(&device, port, 1).unwrap();
            assert_eq!(device.port(port).unwrap().link_layer, cable);
        }
        drop(device);
        assert_clean(&card, cables);
    }
}

#[test]
fn the_users_choice_of_link_layer_wins_over_the_cable() {
    let card = plug(Model::Mlx4Roce);
    let chosen = Profile::small().link_layers([Some(LinkLayer::InfiniBand), None]);
    let device = try_open(&card, &chosen).unwrap();
    assert_eq!(device.port(1).unwrap().link_layer, LinkLayer::InfiniBand);
    let error = device.wait_until_active(1, PATIENCE).unwrap_err();
    assert!(error.advice().unwrap().contains("InfiniBand or Ethernet"), "{error}");

    let impossible = Profile::small().link_layers([Some(LinkLayer::Ethernet), None]);
    let error = try_open(&plug(Model::Mlx4), &impossible).unwrap_err();
    assert!(error.to_string().contains("link layer that was chosen"), "{error}");
}

#[test]
fn a_connectx_3_that_is_no_pro_runs_roce_v1_with_one_that_is() {
    const PLAIN: &[Figure] = &[Figure::new("QueryDevice.ROCE_V2", 0)];
    let fabric = Fabric::new();
    let cards =
        [PLAIN, &[]].map(|it| fabric.add(CardSpec::new(Model::Mlx4Roce).figures(it)).unwrap());
    let [plain, pro] = cards.each_ref().map(open);
    assert_matches!((plain.gid(1, 0), plain.gid(1, 1)), (Ok(Some(_)), Ok(None)));
    [&plain, &pro].iter().for_each(|it| _ = it.wait_until_active(1, PATIENCE).unwrap());
    assert!(bareverbs_traffic::between(&plain, &pro).unwrap().operations > 0);
    drop((plain, pro));
    cards.iter().for_each(|card| assert_clean(card, "v1"));
}

#[test]
fn a_bridge_that_is_no_bus_master_is_named() {
    for &model in Model::ALL {
        let host = || plug(model).host_with(HostOptions::new().forwards_dma(false)).unwrap();
        let error = Device::open_with(host(), &Profile::small()).unwrap_err();
        assert!(error.advice().is_some_and(|it| it.contains("bus master")), "{model}: {error}");
        let defect = conformance::platform(&mut host()).unwrap_err();
        assert_eq!(defect.rule(), Rule::DmaArrives, "{model}: {defect}");
    }
}

#[test]
fn a_port_works_with_a_plugged_card_unless_its_bus_addresses_are_off_by_a_page() {
    for &model in Model::ALL {
        for (skew, expected) in
            [(0, Ok(())), (4096, Err(Rule::DmaArrives)), (-4096, Err(Rule::DmaArrives))]
        {
            let (port, card) = (Board::new(&plug(model), 4096, 8 << 20, 1 << 16), plug(model));
            let (memory, BusAddr(bus)) = port.memory.window();
            // SAFETY: the port owns that memory, and hands it out through its allocator.
            let mut port =
                unsafe { card.plug_into(port, memory, BusAddr(bus.wrapping_add_signed(skew))) }
                    .unwrap();
            assert_eq!(
                conformance::platform(&mut port).map_err(|it| it.rule()),
                expected,
                "{model}"
            );
            if skew == 0 {
                assert_eq!(port.dma().page_size(), 4096);
                loop_back(&Device::open_with(port, &Profile::small()).unwrap(), 1, 2).unwrap();
                assert_eq!(card.take_violations(), []);
            }
        }
    }
}

#[test]
fn a_program_runs_in_just_the_memory_that_the_query_gives_for_it() {
    let make = |device: &Device| {
        let (pd, cq) = (device.create_pd()?, device.create_cq(1000)?);
        let qp = || pd.create_qp(&cq, &cq, QpConfig::reliable().depth(100));
        Ok((
            [qp()?, qp()?, qp()?],
            pd.create_pool(100, 4000)?,
            pd.expose(70_000, Access::REMOTE_READ)?,
        ))
    };
    for &model in Model::ALL {
        let (card, profile) = (plug(model), Profile::small());
        let run = |needs: bareverbs::MemoryNeeds| {
            let board = Board::new(
                &card,
                4096,
                needs.firmware_bytes + needs.dma_bytes,
                needs.private_bytes,
            );
            make(&Device::open_with(board, &profile).unwrap()).map(drop)
        };
        let needs = profile.memory_with(card.host().unwrap(), make).unwrap();
        assert_eq!(run(needs), Ok(()), "{model}: {needs:?}");
        assert!(run(memory::needs(&card, 4096, &profile)).is_err(), "{model}");
    }
}
