use std::io::Write;

use bareverbs_model::Model;

use super::*;
use crate::testing::{self, assert_fails, link, parse, sockets, together};

const PLAN: Plan = Plan { op: Op::Write, largest: 5000, iters: 20, tx_depth: 4 };

/// Runs `test` on the sites of a client and a server.
fn with_sites(model: Model, test: impl FnOnce(&Site<'_>, &Site<'_>)) {
    let place = parse("--timeout 60");
    let [client, server] = testing::sites(model, [&place; 2]);
    test(&client, &server);
    client.card.check().and(server.card.check()).unwrap();
}

/// What a server says to a client that sends `plan` and then does `next`.
fn serve_client(plan: Plan, timeout: Duration, next: fn(Link) -> Option<Link>, cause: &str) {
    with_sites(Model::Mlx4, |client, server| {
        let requester = Requester::new(client, PLAN, Mtu::B512).unwrap();
        let (socket, peer) = sockets();
        let mut peer = link(peer);
        peer.write(b"{\"bareverbs\":\"bench\",\"version\":1}\n").unwrap();
        peer.send(&(plan, requester.endpoint)).unwrap();
        thread::scope(|scope| {
            let _held = scope.spawn(|| next(peer));
            assert_fails(serve(server, Link::new(socket, timeout).unwrap()), cause);
        });
    });
}

#[test]
fn a_server_does_what_its_client_asks_for() {
    for &model in Model::ALL {
        for op in [Op::Send, Op::Write, Op::Read, Op::Atomic] {
            with_sites(model, |client, server| {
                let plan = Plan { op, ..PLAN };
                if !client.device().info().features.contains(Features::ATOMICS) && op == Op::Atomic
                {
                    return assert_fails(plan.check(client), "no atomics");
                }
                let sizes: &[u32] = if op == Op::Atomic { &[8] } else { &[0, 64, 5000] };
                let mut requester = Requester::new(client, plan, Mtu::B512).unwrap();
                let ((served, mtu), rows) = together(
                    |socket| serve(server, link(socket)).unwrap(),
                    |socket| drive(client, &mut requester, link(socket), sizes).unwrap(),
                );
                assert_eq!((served.op, mtu, rows.len()), (op, Mtu::B512, sizes.len()));
            });
        }
    }
}

#[test]
fn a_server_refuses_a_plan_past_its_limits() {
    let cases = [
        (Plan { largest: u32::MAX, ..PLAN }, "the most is 1073741824"),
        (Plan { tx_depth: u32::MAX, ..PLAN }, "this card takes 1 to"),
        (Plan { tx_depth: 0, ..PLAN }, "this card takes 1 to"),
        (Plan { largest: MAX_BYTES, ..PLAN }, "the limit of 1 GiB"),
    ];
    cases.into_iter().for_each(|(plan, cause)| serve_client(plan, testing::PATIENCE, Some, cause));
}

#[test]
fn a_server_outlives_no_client() {
    for op in [Op::Send, Op::Read] {
        serve_client(Plan { op, ..PLAN }, testing::PATIENCE, |_| None, "the peer hung up");
        let stalled = "gave up waiting for a word from the client";
        serve_client(Plan { op, ..PLAN }, Duration::from_secs(1), Some, stalled);
    }
}

#[test]
fn a_pingpong_client_is_turned_away_at_once() {
    with_sites(Model::Mlx4, |_, server| {
        let (socket, mut peer) = sockets();
        peer.write_all(b"0002:000040:000001:00000000000000000000000000000000\0").unwrap();
        assert_fails(serve(server, link(socket)), "expected the greeting of `bareverbs bench`");
    });
}
