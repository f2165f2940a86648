//! Finding a peer's station on Ethernet: by ARP and neighbour discovery, through a gateway and in a VLAN.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::Duration;

use bareverbs::connect::{Config, Refusal};
use bareverbs::{Device, Error, Profile, QpConfig, Request, Result};
use bareverbs_model::{Fabric, Model};

const PATIENCE: Duration = Duration::from_secs(30);
const CARDS: [Model; 3] = [Model::Mlx5Roce, Model::BnxtRe, Model::Mlx4Roce];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn at(address: &str) -> Profile {
    match ip(address) {
        IpAddr::V4(it) => Profile::small().ipv4(Some(it)),
        IpAddr::V6(it) => Profile::small().ipv6(Some(it)),
    }
}

fn open(fabric: &Fabric, model: Model, profile: Profile) -> Result<Device> {
    let device = Device::open_with(fabric.add(model).unwrap().host().unwrap(), &profile)?;
    device.wait_until_active(1, PATIENCE).map(|_| device)
}

/// Connects a client to the server at `address` and sends a message, between cards of both kinds in
/// both roles. It returns the frames on the wire.
fn talk(profiles: [Profile; 2], address: &str) -> Result<Vec<Vec<u8>>> {
    let (sender, frames) = mpsc::channel();
    for models in [[0, 1], [1, 2], [2, 0]].map(|pair| pair.map(|index| CARDS[index])) {
        let (fabric, sender) = (Fabric::new(), sender.clone());
        fabric.set_tap(move |packet| _ = sender.send(packet.bytes.to_vec()));
        let [client, server] = [0, 1].map(|it| open(&fabric, models[it], profiles[it]).unwrap());
        let [(pd, cq, mut qp), (their_pd, mut their_cq, mut theirs)] =
            [&client, &server].map(|device| {
                let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
                let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
                (pd, cq, qp)
            });
        theirs.post_recv(0, their_pd.create_pool(1, 8)?.take()?)?;
        let mut listener = server.listen((ip(address), 1), Config::new())?;
        let (mut connecting, mut _accepting) = (client.connect(&qp, (ip(address), 1), b"")?, None);
        let _connection = loop {
            if let Some(request) = listener.poll()? {
                _accepting = Some(request.accept(&theirs, b"")?);
            }
            match connecting.poll()? {
                Some(connection) => break connection,
                None => client.clock().pause(Duration::from_millis(1)),
            }
        };
        qp.post_send(Request::send(pd.create_pool(1, 8)?.take_with(b"hello")?))?;
        assert_eq!(their_cq.wait(PATIENCE)?.data(), b"hello");
        drop(cq);
    }
    Ok(frames.try_iter().collect())
}

const SUBNETS: [[&str; 3]; 2] =
    [["192.0.2.1", "192.0.2.2", "192.0.2.130"], ["2001:db8::1", "2001:db8::2", "2001:db8:0:1::2"]];

#[test]
fn a_peer_on_the_link_is_found_and_a_gateway_is_only_for_the_others() {
    for ([own, near, far], prefix) in SUBNETS.into_iter().zip([25, 64]) {
        assert!(talk([at(own), at(far)], far).is_ok());
        // Nobody has the gateway's address.
        assert!(talk([at(own).gateway(ip(far), prefix), at(near)], near).is_ok());
        let routed = talk([at(own).gateway(ip(near), prefix), at(far)], far);
        assert_eq!(routed.err(), Some(Refusal::NoRoute.into()));
        assert!(talk([at(own).gateway(ip(near), prefix - 1), at(far)], far).is_ok());
    }
}

#[test]
fn every_frame_has_the_vlan_and_another_vlan_hears_none() {
    for [own, near, _] in SUBNETS {
        let frames = talk([own, near].map(|it| at(it).vlan(Some(0x123))), near).unwrap();
        assert!(frames.len() > 10 && frames.iter().all(|it| it[12..16] == [0x81, 0, 1, 0x23]));
        for other in [None, Some(7)] {
            let apart = talk([at(own).vlan(Some(0x123)), at(near).vlan(other)], near);
            assert_eq!(apart.err(), Some(Refusal::NoRoute.into()));
        }
    }
}

#[test]
fn an_address_a_prefix_or_a_vlan_that_cannot_be_is_refused() {
    for model in CARDS {
        let open = |profile| open(&Fabric::new(), model, profile).err();
        let small = Profile::small();
        let wrong = [
            at("224.0.0.1"),
            at("::"),
            at("::ffff:192.0.2.1"),
            small.gateway(ip("192.0.2.1"), 33),
            small.gateway(ip("ff02::2"), 64),
        ];
        assert!(wrong.into_iter().all(|it| matches!(open(it), Some(Error::Invalid(_)))));
        assert!(matches!(open(small.vlan(Some(4095))), Some(Error::TooLarge { limit: 4094, .. })));
        assert_eq!(open(at("224.0.0.1").ipv4(None).vlan(Some(4094))), None);
    }
}
