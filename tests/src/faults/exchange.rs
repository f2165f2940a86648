//! The exchange on a bad network, with peers that go away, and with no queue pair number.

use bareverbs::exchange::{Address, Config, Exchange};
use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;
use crate::shared::exchange::{finish, open};

#[apply(case)]
fn a_client_finds_the_server_with_its_key_from_the_ports_address_alone(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let (mut other, unasked) =
        (Exchange::new(&b.pd, Config::new().port(lab.port))?, b.another(QpConfig::reliable())?);
    let mut bystander = other.accept(&unasked, b"")?;
    let (mut client, mut server) = (open(lab, &a)?, open(lab, &b)?);
    let port: Address = server.address().to_string().split('/').next().unwrap().parse()?;
    finish(lab, &mut server.accept(&b.qp, b"")?, &mut client.connect(&a.qp, port, b"")?)?;
    assert_eq!((bystander.poll()?, unasked.state()?), (None, QpState::Init));
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn each_client_gets_its_own_queue_pair_whatever_befalls_the_messages(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
        let (mut client, mut server) = (open(lab, &a)?, open(lab, &b)?);
        for mishap in [
            Fault::PacketLoss,
            Fault::PacketDuplication,
            Fault::PacketReordering,
            Fault::PacketCorruption,
        ] {
            lab.fabric.inject(mishap, When::Rate(0.2));
        }
        for round in 0..12 {
            let address = server.address();
            let (by_server, by_client) = finish(
                lab,
                &mut server.accept(&b.qp, &[round, 1])?,
                &mut client.connect(&a.qp, address, &[round, 2])?,
            )?;
            assert_eq!((by_client.data(), by_server.data()), (&[round, 1][..], &[round, 2][..]));
            assert_eq!(by_server.endpoint(), &a.qp.endpoint()?);
            assert_eq!(by_client.endpoint(), &b.qp.endpoint()?);
            a.qp.reset(&mut a.cq)?;
            b.qp.reset(&mut b.cq)?;
        }
        let met = lab.fabric.statistics();
        assert!([met.lost, met.duplicated, met.reordered, met.corrupted].iter().all(|&n| n > 3));
        Ok(())
    })
}

#[apply(case)]
fn a_client_whose_server_has_stopped_listening_is_connected_all_the_same(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
        let (mut client, mut server) = (open(lab, &a)?, open(lab, &b)?);
        let mut connecting = client.connect(&a.qp, server.address(), b"")?;
        let mut accepting = server.accept(&b.qp, b"last")?;
        lab.fabric.inject(Fault::PacketLoss, When::Nth(4));
        until(&lab.a, || Ok(connecting.poll()?.is_none() && accepting.poll()?.is_some()))?;
        let start = lab.a.clock().now();
        assert_eq!(connecting.wait(PATIENCE)?.data(), b"last");
        assert!((900..1200).contains(&(lab.a.clock().now() - start).as_millis()));
        a.talks_to(&mut b, 0..1)
    })
}

#[apply(case)]
fn each_end_gives_up_on_a_peer_that_is_silent(lab: &Lab) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(lab)?;
    let (mut client, mut server) = (open(lab, &a)?, open(lab, &b)?);
    let mut connecting = client.connect(&a.qp, server.address(), b"")?;
    let missing = Error::timeout("the server's reply", Duration::from_millis(120));
    assert_eq!(connecting.wait(Duration::from_millis(120)), Err(missing));

    // Those requests are stale by the time that a server looks.
    let mut accepting = server.accept(&b.qp, b"")?;
    assert_eq!(accepting.wait(MOMENT), Err(Error::timeout("a client", MOMENT)));

    assert!(connecting.wait(Duration::from_millis(60)).is_err());
    assert_eq!((accepting.poll()?, b.qp.state()?), (None, QpState::ReadyToSend));
    let silence = until(&lab.a, || Ok(accepting.poll()?.is_some()));
    assert_eq!(silence, Err(Error::timeout("the client's confirmation", Duration::from_secs(10))));
    Ok(())
}
