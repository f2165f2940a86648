//! What the firmware drivers keep count of: numbers, pages, groups, shares and events.

use std::collections::HashSet;

use bareverbs::{Gid, Lid, Path, QpAttributes, QpEvent, QpState, Route, WindowKind};

use super::*;

/// Creates things until that fails, twice over, and checks that the profile's figure was the limit.
fn exhaust<T>(limit: u32, mut create: impl FnMut() -> Result<T, Error>) {
    for _ in 0..2 {
        let _all: Vec<T> = (0..limit).map(|_| create().unwrap()).collect();
        let error = create().err();
        assert!(
            matches!(error, Some(Error::Exhausted { limit: named, .. }) if named == limit),
            "{error:?}"
        );
    }
}

#[test]
fn a_profile_gives_exactly_its_figures_and_what_is_freed_can_be_had_again() {
    for &model in HCR_MODELS {
        let card = plug(model);
        let profile = Profile::small().pds(3).cqs(5).qps(33).srqs(4).regions(65).xrc_domains(2);
        let device = try_open(&card, &profile).unwrap();
        exhaust(3, || device.create_pd());
        exhaust(5, || device.create_cq(1));
        let pd = device.create_pd().unwrap();
        exhaust(65, || pd.expose(1, Access::REMOTE));
        exhaust::<bareverbs::Srq>(4, || pd.create_srq(1));
        if offers(&device, Features::XRC) {
            exhaust(65, || pd.create_window(WindowKind::Type1));
            exhaust(2, || device.create_xrc_domain());
            let domain = device.create_xrc_domain().unwrap();
            exhaust(33, || domain.create_receiver(QpConfig::xrc()));
        }
        let mut cq = device.create_raw_cq(1).unwrap();
        for _ in 0..2 {
            let create = || pd.create_qp(&cq, &cq, QpConfig::reliable());
            let all: Vec<_> = (0..33).map(|_| create().unwrap()).collect();
            assert!(matches!(create(), Err(Error::Exhausted { limit: 33, .. })));
            all.into_iter().for_each(|qp| qp.close(&mut cq).unwrap());
        }
        drop((cq, pd, device));
        assert_clean(&card, model);
    }
}

#[test]
fn a_region_with_more_pages_than_are_left_is_refused_and_unpinned() {
    for &model in HCR_MODELS {
        let card = plug(model);
        let pd = open(&card).create_pd().unwrap();
        let mut memory = vec![0; 3000 * 4096];
        // SAFETY: no region comes of it.
        let error =
            unsafe { pd.register(memory.as_mut_slice().into(), Access::empty()) }.unwrap_err();
        assert!(
            matches!(error, Error::NoPages { needed: 3000 | 3001, limit: 2000, .. }),
            "{error}"
        );
        assert_eq!(card.resources().mappings, 0);
    }
}

#[test]
fn a_reused_entry_has_a_new_key_or_queue_pair_number() {
    for &model in HCR_MODELS {
        let device = try_open(&plug(model), &Profile::small().qps(1).regions(1)).unwrap();
        let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        let keys: HashSet<_> =
            (0..50).map(|_| pd.expose(1, Access::REMOTE).unwrap().remote().rkey).collect();
        let mut qpns = HashSet::new();
        for _ in 0..50 {
            let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
            qpns.insert(qp.qpn());
            qp.close(&mut cq).unwrap();
        }
        assert_eq!((keys.len(), qpns.len()), (50, 50));
    }
}

#[test]
fn a_query_gives_back_what_was_set() {
    for &model in HCR_MODELS {
        let card = plug(CardSpec::new(model).ports(2));
        let device = open(&card);
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        let qp = pd.create_qp(&cq, &cq, QpConfig::reliable().port(2).gid_index(0)).unwrap();
        assert_eq!(
            qp.query().map(|(state, found)| (state, found.port)),
            Ok((QpState::Init, Some(2)))
        );

        let peer = qp.endpoint().unwrap();
        let mut path = qp.path_to(&peer).unwrap();
        (path.service_level, path.rate) = (5, 2);
        let chosen = QpAttributes::new()
            .path(path)
            .timeout(9)
            .retries(3)
            .rnr_retries(2)
            .rnr_timer(20)
            .reads_out(2);
        qp.connect_with(&peer, &chosen).unwrap();
        let expected = chosen
            .port(2)
            .pkey_index(0)
            .access(Access::REMOTE)
            .mtu(peer.mtu)
            .remote_qpn(peer.qpn)
            .send_psn(peer.psn)
            .recv_psn(peer.psn)
            .reads_in(4)
            .migration(bareverbs::Migration::Migrated);
        assert_eq!(qp.query(), Ok((QpState::ReadyToSend, expected)));

        events(&device);
        qp.modify(QpState::SendDrained, &QpAttributes::new().notify_drained(true)).unwrap();
        assert_eq!(device.wait_for_event(PATIENCE), Ok(Event::Qp(qp.qpn(), QpEvent::Drained)));
        qp.modify(QpState::ReadyToSend, &QpAttributes::new()).unwrap();
        drop((qp, cq, pd, device));
        assert_clean(&card, model);
    }
}

#[test]
fn an_xrc_receiver_lives_until_its_last_share_goes_and_only_in_its_own_domain() {
    let device = try_open(&plug(Model::Mlx4), &Profile::small().xrc_domains(2)).unwrap();
    let [domain, other] = [(); 2].map(|()| device.create_xrc_domain().unwrap());
    let first = domain.create_receiver(QpConfig::xrc()).unwrap();
    let qpn = first.qpn();
    let second = domain.open_receiver(qpn).unwrap();
    assert!(other.open_receiver(qpn).is_err());
    drop(first);
    second.connect(&second.endpoint().unwrap()).unwrap();
    assert_eq!(second.query().unwrap().1.access, Some(Access::REMOTE));
    drop(second);
    assert!(domain.open_receiver(qpn).is_err());
}

#[test]
fn groups_that_share_a_hash_keep_their_members_through_joins_and_leaves() {
    const GROUPS: usize = 16;
    const LID: Lid = Lid(0xc001);
    let gid = |group: usize| Gid((0xff12 << 112 | (group * group * 0x9e37) as u128).to_be_bytes());
    for &model in HCR_MODELS {
        let card = plug(model);
        let device =
            try_open(&card, &Profile::small().multicast_groups(GROUPS as u32).group_members(2))
                .unwrap();
        let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(128).unwrap());
        let mut pool = pd.create_pool(8, 64).unwrap();
        let mut qps = [(); 3].map(|()| pd.create_qp(&cq, &cq, QpConfig::datagram(1)).unwrap());
        for qp in &mut qps {
            qp.activate().unwrap();
            qp.post_recv(0, pool.take().unwrap()).unwrap();
        }
        let (mut joined, mut seed, mut chained) = (HashSet::new(), 1u32, false);
        for _ in 0..300 {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let (group, member) = ((seed >> 24) as usize % GROUPS, (seed >> 16) as usize % 3);
            let members = |joined: &HashSet<_>| {
                (0..3).filter(|&it| joined.contains(&(group, it))).collect::<Vec<_>>()
            };
            if joined.remove(&(group, member)) {
                qps[member].detach(gid(group), LID).unwrap();
            } else if members(&joined).len() == 2 {
                assert!(matches!(
                    qps[member].attach(gid(group), LID),
                    Err(Error::Exhausted { limit: 2, .. })
                ));
            } else {
                qps[member].attach(gid(group), LID).unwrap();
                joined.insert((group, member));
            }
            let is_link = |command: &bareverbs_model::Command| {
                command.name == Some("WRITE_MCG") && command.input_modifier >= GROUPS as u32
            };
            chained |= card.take_commands().iter().any(is_link);

            let address =
                pd.create_address(&Path::new(1, LID).route(Route::new(gid(group), 0))).unwrap();
            qps[0]
                .post_send(Request::datagram(
                    pool.take_with(b"hello").unwrap(),
                    address.to_group(1),
                ))
                .unwrap();
            let mut reached = Vec::new();
            while let Some(completion) = cq.poll().unwrap() {
                completion.check().unwrap();
                if completion.opcode() == bareverbs::Opcode::Recv {
                    let index = qps.iter().position(|qp| qp.qpn() == completion.qpn()).unwrap();
                    qps[index].post_recv(0, pool.take().unwrap()).unwrap();
                    reached.push(index);
                }
            }
            reached.sort_unstable();
            assert_eq!(reached, members(&joined));
        }
        assert!(chained, "no two groups shared a hash");
        drop((qps, pool, cq, pd, device));
        assert_clean(&card, model);
    }
}

#[test]
fn events_that_nobody_takes_end_in_one_overflow_and_the_card_goes_on() {
    for &model in HCR_MODELS {
        let card = plug(model);
        let device = open(&card);
        events(&device);
        for turn in 0..300 {
            card.set_cable(1, turn % 2 == 1).unwrap();
            device.service().unwrap();
        }
        let events = events(&device);
        assert_eq!(
            (events.len(), events[0], events[64]),
            (65, Event::Port(1, PortEvent::Down), Event::Overflow)
        );
        loop_back(&device, 1, 1).unwrap();
        drop(device);
        assert_clean(&card, model);
    }
}

#[test]
fn threads_share_the_command_register_and_the_interrupt() {
    for &model in HCR_MODELS {
        let card = plug(model);
        let device = open(&card);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..5).for_each(|_| loop_back(&device, 1, 5).unwrap()));
            }
        });
        drop(device);
        assert_clean(&card, model);
    }
}
