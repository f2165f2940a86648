//! A limit that an error states is true: the limit itself is taken, and one more is refused.

use bareverbs::{
    Access, CqConfig, Device, Error, Features, Mtu, Path, Profile, Psn, QpAttributes, QpConfig,
    Qpn, Result, Route, SrqConfig, Transport, raw,
};
use bareverbs_model::{Fabric, FaultSpec, Model};

/// What each range got wrong, so that one run shows them all.
#[derive(Default)]
struct Findings(Vec<String>);

fn stated(outcome: Result<()>) -> Option<u64> {
    match outcome {
        Err(Error::TooLarge { limit, .. }) => Some(limit),
        Err(
            Error::AttributeTooLarge { limit, .. }
            | Error::BeyondPeer { limit, .. }
            | Error::ProfileTooLarge { limit, .. },
        ) => Some(limit.into()),
        _ => None,
    }
}

impl Findings {
    /// Asks for `far_too_much`, and then tries the limit that the refusal states.
    fn probe<N, T>(&mut self, what: &str, far_too_much: N, mut ask: impl FnMut(N) -> Result<T>)
    where
        N: TryFrom<u64>,
    {
        let refusal = ask(far_too_much).map(drop);
        let Some(limit) = stated(refusal) else {
            return self.0.push(format!("{what}: no limit is stated in {refusal:?}"));
        };
        let mut ask = |number| ask(N::try_from(number).ok().unwrap()).map(drop);
        let (at, past) = (ask(limit), ask(limit + 1));
        // A profile's figure may end where the card's memory does, which is then what is named.
        let is_refused =
            stated(past) == Some(limit) || matches!(past, Err(Error::ProfileTooLarge { .. }));
        if at.is_err() || !is_refused {
            self.0.push(format!("{what}: {limit} is stated, and gives {at:?}; one more, {past:?}"));
        }
    }
}

fn on_each_card(test: impl Fn(&mut Findings, Model, &Device)) {
    let mut wrong = Vec::new();
    for &model in Model::ALL {
        let (card, mut findings) = (Fabric::new().add(model).unwrap(), Findings::default());
        test(&mut findings, model, &card.open().unwrap());
        assert_eq!(card.take_violations(), [], "{model}");
        wrong.extend(findings.0.iter().map(|finding| format!("{model}, {finding}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn probe_qp<T: Transport>(findings: &mut Findings, device: &Device, name: &str, base: QpConfig<T>) {
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(50_000).unwrap());
    let create = |config| pd.create_qp(&cq, &cq, config);
    let mut probe = |what, set: fn(QpConfig<T>, u32) -> QpConfig<T>| {
        findings.probe(&format!("{name} {what}"), u32::MAX, |n| create(set(base, n)));
    };
    probe("send_depth", QpConfig::send_depth);
    probe("send_sges", QpConfig::send_sges);
    probe("inline_bytes", QpConfig::inline_bytes);
    if name != "XRC" {
        probe("recv_depth", QpConfig::recv_depth);
        probe("recv_sges", QpConfig::recv_sges);
    }
    findings.probe("port", u8::MAX, |port| create(base.port(port)));
}

#[test]
fn the_sizes_of_queues_reach_their_stated_limits() {
    on_each_card(|findings, _, device| {
        let features = device.info().features;
        probe_qp(findings, device, "RC", QpConfig::reliable());
        probe_qp(findings, device, "UD", QpConfig::datagram(1));
        if features.contains(Features::UNRELIABLE) {
            probe_qp(findings, device, "UC", QpConfig::unreliable());
        }
        if features.contains(Features::XRC) {
            probe_qp(findings, device, "XRC", QpConfig::xrc());
        }
        findings.probe("CQ capacity", u32::MAX, |n| device.create_cq(n));
        findings.probe("vector", u32::MAX, |n| device.create_cq(CqConfig::new(1).vector(n)));
        if features.contains(Features::CQ_RESIZE) {
            let mut cq = device.create_cq(1).unwrap();
            findings.probe("CQ resize", u32::MAX, |n| cq.resize(n));
            cq.resize(1).unwrap();
        }
        let pd = device.create_pd().unwrap();
        let srq = |config: SrqConfig| -> Result<bareverbs::Srq> { pd.create_srq(config) };
        findings.probe("SRQ depth", u32::MAX, |n| srq(SrqConfig::new(n)));
        findings.probe("SRQ sges", u32::MAX, |n| srq(SrqConfig::new(1).sges(n)));
        for depth in [1, 7, 8] {
            let srq = srq(SrqConfig::new(depth)).unwrap();
            findings.probe("SRQ limit", u32::MAX, |n| srq.set_limit(n));
        }
    });
}

#[test]
fn a_connections_attributes_reach_their_stated_limits() {
    on_each_card(|findings, _, device| {
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(1000).unwrap());
        let create = || pd.create_qp(&cq, &cq, QpConfig::reliable().depth(1)).unwrap();
        let peer = create();
        let (endpoint, none) = (peer.endpoint().unwrap(), QpAttributes::new());
        let connect = |chosen: QpAttributes| create().connect_with(&endpoint, &chosen);
        findings.probe("reads_in", u8::MAX, |n| connect(none.reads_in(n)));
        findings.probe("reads_out", u8::MAX, |n| connect(none.reads_out(n)));
        findings.probe("timeout", u8::MAX, |n| connect(none.timeout(n)));
        findings.probe("retries", u8::MAX, |n| connect(none.retries(n)));
        findings.probe("rnr_timer", u8::MAX, |n| connect(none.rnr_timer(n)));
        findings.probe("rnr_retries", u8::MAX, |n| connect(none.rnr_retries(n)));
        findings.probe("send_psn", u32::MAX, |n| connect(none.send_psn(Psn(n))));
        findings.probe("remote_qpn", u32::MAX, |n| connect(none.remote_qpn(Qpn(n))));
        if let Some(limit) = stated(connect(none.mtu(Mtu::B4096))) {
            connect(none.mtu(Mtu::from_bytes(limit as u32).unwrap())).unwrap();
        }

        let path = peer.path_to(&endpoint).unwrap();
        let along = |change: &dyn Fn(&mut Path)| {
            let mut path = path;
            change(&mut path);
            connect(none.path(path))
        };
        findings.probe("service level", u8::MAX, |n| along(&|path| path.service_level = n));
        findings.probe("path bits", u8::MAX, |n| along(&|path| path.path_bits = n));
        findings.probe("flow label", u32::MAX, |n| {
            let mut route = path.route.unwrap_or(Route::new(endpoint.gid, 0));
            route.flow_label = n;
            along(&|path| path.route = Some(route))
        });
        findings.probe("GID index", u16::MAX, |n| device.gid(1, n));
        findings.probe("P_Key index", u16::MAX, |n| device.pkey(1, n));
    });
}

#[test]
fn a_pool_states_the_cards_limit_on_a_region() {
    on_each_card(|_, model, device| {
        let (pd, most) = (device.create_pd().unwrap(), device.info().limits.region_bytes);
        let refusals = [
            pd.create_pool(1 << 24, 1 << 30).map(drop),
            pd.allocate(usize::MAX, Access::LOCAL_WRITE).map(drop),
        ];
        for refusal in refusals {
            let error = refusal.unwrap_err();
            let is_true = |limit| limit <= most && limit <= isize::MAX as u64;
            assert!(stated(Err(error)).is_none_or(is_true), "{model}: {error}");
        }
    });
}

#[test]
fn a_netxtremes_page_list_states_the_bytes_that_it_reaches() {
    let pd = Fabric::new().add(Model::BnxtRe).unwrap().open().unwrap().create_pd().unwrap();
    // The software host scatters a caller's memory on the bus, so its pages stay small.
    let mut memory = vec![0u8; (1 << 30) + 4096];
    // SAFETY: the memory outlives the region, if one is made.
    let refusal = unsafe { pd.register(memory.as_mut_slice().into(), Access::empty()) }.map(drop);
    assert_eq!(stated(refusal), Some(1 << 30), "{refusal:?}");
}

#[test]
fn an_atomic_states_its_own_limits_and_not_its_queues() {
    on_each_card(|findings, _, device| {
        let (pd, cq) = (device.create_pd().unwrap(), device.create_raw_cq(64).unwrap());
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable().send_sges(2)).unwrap();
        qp.connect(&qp.endpoint().unwrap()).unwrap();
        let region = pd.allocate(8, Access::LOCAL_WRITE).unwrap();
        let (word, sge) = (pd.expose(8, Access::REMOTE_ATOMIC).unwrap(), region.sge(0, 8).unwrap());
        let mut add = |sges: &[raw::Sge]| {
            // SAFETY: a list that is taken names only the region, which outlives the queue pair.
            Ok(unsafe { qp.post_send(raw::Request::fetch_add(sges, word.remote(), 1)) }?)
        };
        findings.probe("bytes", u32::MAX, |len| add(&[raw::Sge { len, ..sge }]));
        findings.probe("entries", 64, |count: usize| {
            let mut sges = vec![raw::Sge { len: 0, ..sge }; count];
            sges[0] = sge;
            add(&sges)
        });
        drop(qp);
    });
}

#[test]
fn a_profiles_figures_reach_their_stated_limits() {
    on_each_card(|findings, model, _| {
        // Planning finds every limit, and does not fill the tables.
        let plan = |profile: Profile| {
            profile.memory(&mut Fabric::new().add(model).unwrap().host().unwrap())
        };
        let small = Profile::small();
        let mut probe = |what, set: fn(Profile, u32) -> Profile| {
            findings.probe(what, u32::MAX, |n| plan(set(small, n)));
        };
        probe("pds", Profile::pds);
        probe("regions", Profile::regions);
        probe("cqs", Profile::cqs);
        probe("qps", Profile::qps);
        probe("srqs", Profile::srqs);
        if model != Model::BnxtRe {
            probe("pages", Profile::pages);
            probe("multicast_groups", Profile::multicast_groups);
            probe("group_members", Profile::group_members);
        }
        if model == Model::Mlx4 {
            probe("xrc_domains", Profile::xrc_domains);
        }
        if model == Model::BnxtRe {
            findings.probe("ethernet_mtu", u16::MAX, |n| plan(small.ethernet_mtu(n)));
            let refusal = plan(small.ethernet_mtu(351)).unwrap_err().to_string();
            assert!(refusal.contains("at least 352") && plan(small.ethernet_mtu(352)).is_ok());
        } else {
            findings.probe("reads_in", u8::MAX, |n| plan(small.reads_in(n)));
        }
    });
}

#[test]
fn a_faults_numbers_reach_both_ends_of_their_ranges() {
    for (form, ends, beyond, range) in [
        ("dma,nth=#", ["1", "18446744073709551615"], ["0", "18446744073709551616"], "1 to 1844"),
        ("dma,rate=#", ["0", "1"], ["-0.001", "1.001"], "0 to 1"),
        ("dma,rate=#%", ["0", "100"], ["-1", "101"], "0 to 1"),
        ("command-status=#,always", ["0", "255"], ["-1", "256"], "0 to 255"),
        ("command-hang,opcode=#,always", ["0", "65535"], ["-1", "65536"], "0 to 65535"),
        ("link-flap=#s,always", ["0", "3600"], ["-1", "3600.001"], "up to 3600s"),
    ] {
        let parse = |number| form.replace('#', number).parse::<FaultSpec>();
        ends.into_iter().for_each(|end| Fabric::new().arm(parse(end).unwrap()));
        for number in beyond {
            assert!(parse(number).unwrap_err().to_string().contains(range), "{form}: {number}");
        }
    }
    let padded = |bytes: usize| format!("{:bytes$}", "dma,always").parse::<FaultSpec>();
    assert!(padded(200).is_ok() && padded(201).unwrap_err().to_string().contains("200 bytes"));
}
