use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver};

use bareverbs::{Gid, Lid, Psn, Qpn, Srqn};
use bareverbs_model::Model;

use super::address::Address;
use super::*;
use crate::testing::{self, assert_fails, link, parse, sockets, together};

const ZERO_GID: &str = "00000000000000000000000000000000";

/// Runs `test` on two ends, unless the card lacks what their flags ask for.
fn with_ends(model: Model, flags: [&str; 2], test: impl FnOnce(End<'_>, End<'_>)) {
    let args = flags.map(|flags| parse::<Args>(&format!("--rx-depth 2 {flags}")));
    let sites = testing::sites(model, [&args[0].place, &args[1].place]);
    let [a, b] = [0, 1].map(|end| Plan::new(&args[end], &sites[end], Role::Client));
    match (a, b) {
        (Ok(a), Ok(b)) => test(End::new(&sites[0], a).unwrap(), End::new(&sites[1], b).unwrap()),
        (a, b) => assert_fails(a.and(b).context(model), "this card has no"),
    }
    sites.iter().for_each(|site| site.card.check().unwrap());
}

fn each_transport(mut test: impl FnMut(Model, &str)) {
    for &model in Model::ALL {
        for transport in ["rc", "uc", "ud", "xrc"] {
            test(model, &format!("--transport {transport} --iters 5 --size 1001 --timeout 60"));
        }
    }
}

fn run_pair(client: End<'_>, server: End<'_>) -> (Result<Outcome>, Result<Outcome>) {
    together(
        |socket| run_one(client, link(socket), Role::Client),
        |socket| run_one(server, link(socket), Role::Server),
    )
}

/// What a stock tool would send for that address: all in lower case.
fn stock_text(end: &End<'_>) -> Vec<u8> {
    end.address.encode().to_ascii_lowercase()
}

fn take(socket: &mut TcpStream, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// Plays a stock tool, whose queue pair is already connected.
fn play_stock(mut end: End<'_>, mut socket: TcpStream, role: Role, connected: Receiver<()>) {
    let (is_xrc, is_client) = (end.address.xrc.is_some(), role == Role::Client);
    let mut trade = |ours: &[u8], count| match is_client {
        true => socket.write_all(ours).map(|()| take(&mut socket, count)).unwrap(),
        false => (take(&mut socket, count), socket.write_all(ours).unwrap()).0,
    };
    assert_eq!(trade(&stock_text(&end), if is_xrc { 66 } else { 52 }).pop(), Some(0));
    match (is_xrc, is_client) {
        // It would rely on retries until its client has connected, but a model's take no real time.
        (true, _) => connected.recv().unwrap(),
        (false, true) => drop(trade(b"done\0", 0)),
        (false, false) => assert_eq!(trade(b"", 5), b"done\0"),
    }
    for _ in 0..end.plan.terms.iters {
        let mut steps = [End::send, End::receive];
        steps.rotate_left(usize::from(is_client == is_xrc));
        steps.iter().for_each(|step| step(&mut end, Leg::Ping, 0).unwrap());
    }
    if is_xrc {
        assert_eq!(trade(b"END\0", 4), b"END\0");
    }
}

#[test]
fn two_of_our_ends_verify_every_round_trip() {
    each_transport(|model, flags| {
        with_ends(model, [flags, &format!("{flags} --srq --events")], |client, server| {
            let (client, server) = run_pair(client, server);
            for outcome in [client.unwrap(), server.unwrap()] {
                assert_eq!((outcome.peer, outcome.verified), (Peer::Bareverbs, 5));
            }
        });
    });
}

#[test]
fn nothing_from_a_stock_peer_counts_as_verified() {
    each_transport(|model, flags| {
        for (role, stock_role) in [(Role::Client, Role::Server), (Role::Server, Role::Client)] {
            with_ends(model, [flags; 2], |mut ours, mut stock| {
                stock.connect(&ours.address, Peer::Stock).unwrap();
                let (tell, connected) = mpsc::channel();
                let (outcome, ()) = together(
                    move |socket| {
                        let peer = handshake::begin(&mut ours, link(socket), role).unwrap();
                        let _ = tell.send(());
                        play(ours, peer, role).unwrap()
                    },
                    |socket| play_stock(stock, socket, stock_role, connected),
                );
                assert_eq!((outcome.peer, outcome.verified), (Peer::Stock, 0));
            });
        }
    });
}

#[test]
fn one_wrong_byte_anywhere_fails_the_run() {
    each_transport(|model, flags| {
        with_ends(model, [flags; 2], |mut near, mut far| {
            near.connect(&far.address, Peer::Bareverbs).unwrap();
            far.connect(&near.address, Peer::Bareverbs).unwrap();
            // Each failure costs a receive, and there are two.
            for at in [0, 1000] {
                let corrupt = |bytes: &mut [u8]| {
                    payload::fill(bytes, Leg::Ping, 1);
                    bytes[at] ^= 1;
                };
                near.send_with(corrupt).unwrap();
                assert_fails(far.receive(Leg::Ping, 1), &format!("corrupt data: byte {at} is"));
            }
            assert_eq!(far.verified, 0);
        });
    });
}

#[test]
fn a_stale_echoed_or_shifted_payload_is_wrong() {
    let bytes = |leg, round| {
        let mut bytes = [0; 16];
        payload::fill(&mut bytes, leg, round);
        bytes
    };
    let right = bytes(Leg::Pong, 2);
    assert!(payload::compare(&bytes(Leg::Pong, 1), &right).is_err());
    assert!(payload::compare(&bytes(Leg::Ping, 2), &right).is_err());
    assert!(payload::compare(&right[8..], &right[..8]).is_err());
}

#[test]
fn addresses_have_the_stock_layout() {
    let text = b"0012:00004a:0c0ffe:fe800000000000000002c90300000001\0";
    let (address, peer) = Address::decode(text).unwrap();
    let gid = Gid::from("fe80::2:c903:0:1".parse::<std::net::Ipv6Addr>().unwrap());
    let endpoint = bareverbs::Endpoint::new(Lid(0x12), gid, Qpn(0x4a), Psn(0x0c_0ffe));
    assert_eq!((address, peer), (Address { endpoint, xrc: None }, Peer::Stock));

    let ours = Address::marked(endpoint, Some((Qpn(0x4b), Srqn(0x41))));
    let text = b"0012:00004a:00004b:Ba0ffe:000041:fe800000000000000002c90300000001\0";
    assert_eq!(ours.encode(), text);
    assert_eq!(Address::decode(text), Some((ours, Peer::Bareverbs)));
    for one_case in [text.to_ascii_lowercase(), text.to_ascii_uppercase()] {
        assert_eq!(Address::decode(&one_case), Some((ours, Peer::Stock)));
    }
}

#[test]
fn ends_that_disagree_both_say_so() {
    let cases = [
        ("--size 1", "--size 1 "),
        ("--iters 7", "--iters 7 "),
        ("--mtu 512", "--mtu 512"),
        ("--transport uc", "--transport uc"),
    ];
    for (flags, cause) in cases {
        with_ends(Model::Mlx4, ["", flags], |client, server| {
            let (client, server) = run_pair(client, server);
            assert_fails(client, cause);
            assert_fails(server, cause);
        });
    }
    with_ends(Model::Mlx4, ["", "--transport xrc"], |client, server| {
        let (client, server) = run_pair(client, server);
        assert_fails(client, "hung up");
        assert_fails(server, "only this end uses XRC");
    });
}

#[test]
fn a_bad_handshake_fails_without_waiting_for_more() {
    let ours = format!("0002:000040:Ba0000:{ZERO_GID}\0");
    let cases = [
        ("GET / HTTP/1.1\r\n".into(), "malformed handshake"),
        ("\x1b[2J".into(), r#"got "\x1b""#),
        ("0".repeat(1000), "malformed handshake"),
        (format!("0002:000040:000001:{ZERO_GID}\n"), "then a NUL"),
        (format!("02:00000040:000001:{ZERO_GID}\0"), "malformed handshake"),
        (format!("0000:000040:000001:{ZERO_GID}\0"), "must give its LID"),
        (format!("0002:000040:000001:{ZERO_GID}\0nope\0"), r#"expected the peer's "done""#),
        (format!("{ours}{}", "[".repeat(2000)), "malformed handshake"),
        (format!("{ours}{{\"bareverbs\":\"pingpong\",\"version\":2}}\n"), "version 2"),
    ];
    for (text, cause) in cases {
        with_ends(Model::Mlx4, [""; 2], |server, _| {
            let (socket, mut client) = sockets();
            client.write_all(text.as_bytes()).unwrap();
            assert_fails(run_one(server, link(socket), Role::Server), cause);
        });
    }
}

#[test]
fn a_peer_that_hangs_up_or_stalls_in_the_handshake_is_named() {
    for role in [Role::Client, Role::Server] {
        with_ends(Model::Mlx4, [""; 2], |first, second| {
            let (socket, mut peer) = sockets();
            peer.write_all(b"0002:0000").and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
            assert_fails(run_one(first, link(socket), role), "the peer hung up");

            let (socket, mut peer) = sockets();
            peer.write_all(b"0002:0000").unwrap();
            let link = Link::new(socket, Duration::from_millis(50)).unwrap();
            assert_fails(run_one(second, link, role), "gave up waiting for the peer's address");
        });
    }
}

#[test]
fn a_peer_that_hangs_up_or_stalls_in_the_run_is_named() {
    for mode in ["", "--events"] {
        for (timeout, cause) in
            [(60, "the peer hung up"), (1, "gave up waiting for the peer's mes")]
        {
            let flags = format!("{mode} --timeout {timeout}");
            with_ends(Model::Mlx4, ["", &flags], |mut client, server| {
                let (_held, outcome) = together(
                    |socket| {
                        handshake::begin(&mut client, link(socket), Role::Client).unwrap();
                        client.watch.link.take().filter(|_| timeout == 1)
                    },
                    |socket| run_one(server, link(socket), Role::Server),
                );
                assert_fails(outcome, cause);
            });
        }
    }
}

#[test]
fn a_stock_peer_of_another_size_is_told_apart() {
    for (size, cause) in [(99, "sent 99 bytes, not 100"), (101, "sent over 100 bytes")] {
        with_ends(Model::Mlx4, ["--size 100", &format!("--size {size}")], |mut ours, mut stock| {
            ours.connect(&stock.address, Peer::Stock).unwrap();
            stock.connect(&ours.address, Peer::Stock).unwrap();
            assert_eq!(stock.send(Leg::Ping, 1).is_ok(), size < 100);
            assert_fails(ours.receive(Leg::Ping, 1), cause);
        });
    }
}

/// Connects our end to one that stands for a stock tool.
fn meet_stock(ours: &mut End<'_>, stock: &mut End<'_>) {
    ours.connect(&stock.address, Peer::Stock).unwrap();
    stock.connect(&ours.address, Peer::Stock).unwrap();
}

#[test]
fn a_stock_peer_of_another_mtu_has_the_mtu_named() {
    for &model in Model::ALL {
        // An Ethernet port has an MTU of 1024.
        let is_ethernet = matches!(model, Model::BnxtRe | Model::Mlx5Roce | Model::Mlx4Roce);
        let larger = if is_ethernet { [1024, 512] } else { [2048, 1024] };
        for [mtu, stock_mtu] in [larger, [larger[1], larger[0]]] {
            for mode in ["", "--srq", "--events", "--transport xrc"] {
                for role in [Role::Client, Role::Server] {
                    let flags = [mtu, stock_mtu].map(|mtu| format!("{mode} --mtu {mtu}"));
                    with_ends(model, [&flags[0], &flags[1]], |mut ours, mut stock| {
                        meet_stock(&mut ours, &mut stock);
                        if (role == Role::Server) != mode.contains("xrc") {
                            stock.send(Leg::Ping, 1).unwrap_err();
                        }
                        let error = format!("{:#}", play(ours, Peer::Stock, role).unwrap_err());
                        let hides = error.contains("flushed") || error.contains("gave up");
                        assert!(
                            error.contains(&format!("--mtu {mtu}")) && !hides,
                            "{model} {mode} {role:?}: {error}"
                        );
                    });
                }
            }
        }
    }
}

#[test]
fn uc_drops_packets_of_another_mtu_and_the_timeout_names_it() {
    let flags = ["--transport uc --timeout 1", "--transport uc --mtu 2048"];
    with_ends(Model::Mlx4, flags, |mut ours, mut stock| {
        meet_stock(&mut ours, &mut stock);
        stock.send(Leg::Ping, 1).unwrap();
        assert_fails(play(ours, Peer::Stock, Role::Server), "--mtu 1024");
    });
}

#[test]
fn a_flushed_send_gives_way_to_the_receive_that_failed_first() {
    for &model in Model::ALL {
        with_ends(model, ["--size 100", "--size 101"], |mut ours, mut stock| {
            meet_stock(&mut ours, &mut stock);
            stock.send(Leg::Ping, 1).unwrap_err();
            assert_fails(play(ours, Peer::Stock, Role::Client), "sent over 100 bytes");
        });
    }
}
