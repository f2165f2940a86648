use std::io::Write;
use std::time::Duration;

use bareverbs::{Features, Rkey};
use bareverbs_model::Model;

use super::plan::Op;
use super::*;
use crate::numbers::MAX_BYTES;
use crate::testing::{self, assert_fails, link, parse, sockets, together};

const PLAN: Plan =
    Plan { op: Op::Write, largest: 5000, iters: 20, tx_depth: 4, qps: 1, duration: None };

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
        let requester = Requester::new(client, &parse(""), PLAN).unwrap();
        let (socket, peer) = sockets();
        let mut peer = link(peer);
        peer.write(b"{\"bareverbs\":\"bench\",\"version\":1}\n").unwrap();
        peer.send(&(plan, requester.endpoints[0])).unwrap();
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
                if !client.device().info().features.contains(Features::ATOMICS) && op == Op::Atomic
                {
                    return assert_fails(Plan { op, ..PLAN }.check(client, 1), "no atomics");
                }
                // The last size has a smaller depth, and so a stage of its own.
                let sizes = if op == Op::Atomic { "8" } else { "0,64,5000,22k" };
                let args = parse(&format!("--op {op:?} -n 5 -m 512 -q 3 -s {sizes}"));
                let stages = Stage::all(&args, client, 1).unwrap();
                assert_eq!(stages.len(), if op == Op::Atomic { 1 } else { 2 });
                let first = Requester::new(client, &args, stages[0].plan).unwrap();
                let ((served, mtu), (_, rows)) = together(
                    |socket| serve(server, link(socket)).unwrap(),
                    |socket| {
                        drive(client, &args, &stages, first, Peer::Server(link(socket))).unwrap()
                    },
                );
                assert_eq!((served.op, served.qps, mtu), (op, 3, Mtu::B512));
                assert_eq!(rows.len(), sizes.split(',').count());
            });
        }
    }
}

#[test]
fn a_server_refuses_a_plan_past_its_limits() {
    let cases = [
        (Plan { largest: u32::MAX, ..PLAN }, "0 to 1073741824"),
        (Plan { tx_depth: u32::MAX, ..PLAN }, "this card takes 1 to"),
        (Plan { tx_depth: 0, ..PLAN }, "this card takes 1 to"),
        (Plan { qps: 0, ..PLAN }, "--qp is 0"),
        (Plan { qps: u32::MAX, ..PLAN }, "1 to 8192"),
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
fn a_plan_of_the_first_release_has_one_queue_pair() {
    let plan = r#"{"op":"write","largest":8,"iters":1,"tx_depth":1}"#;
    let plan: Plan = serde_json::from_str(plan).unwrap();
    assert_eq!((plan.qps, plan.duration), (1, None));
}

#[test]
fn a_responder_tells_why_its_receives_were_flushed() {
    for &model in Model::ALL {
        with_sites(model, |client, server| {
            let plan = Plan { op: Op::Send, ..PLAN };
            let mut requester = Requester::new(client, &parse("-m 512"), plan).unwrap();
            let mut endpoints = requester.endpoints.clone();
            endpoints[0].mtu = Mtu::B256;
            let mut responder = Responder::new(server, plan, &endpoints).unwrap();
            let nowhere = Remote { address: 0, rkey: Rkey(0) };
            requester.connect(client, &responder.endpoints, nowhere).unwrap();
            let mut progress = Progress::new(1).unwrap();
            progress.begin(5000);
            requester.measure(5000, None, &mut progress).unwrap_err();
            let flush = responder.refill().unwrap_err();
            let error = failure::explain(flush, || responder.first_error()).to_string();
            assert!(error.contains("MTU") && !error.contains("flushed"), "{model}: {error}");
        });
    }
}

#[test]
fn all_has_perftests_sizes_and_only_the_large_ones_lose_depth() {
    with_sites(Model::Mlx4, |client, _| {
        let depths = |flags| -> Vec<(u32, u32)> {
            let stages = Stage::all(&parse(flags), client, 1).unwrap();
            let each = |it: &Stage| {
                it.sizes.iter().map(|&size| (size, it.plan.tx_depth)).collect::<Vec<_>>()
            };
            stages.iter().flat_map(each).collect()
        };
        let all = depths("-a -s 100");
        assert_eq!((all.len(), all[0], all[15], all[22]), (23, (2, 32), (65536, 32), (8 << 20, 1)));
        assert_eq!(depths("-a -t 128 -q 2")[21..], [(4 << 20, 128), (8 << 20, 64)]);
    });
}

#[test]
fn a_duration_has_perftests_margins() {
    let seconds = |flags| {
        parse::<Args>(flags).timing().map(|it| [it.duration, it.margin].map(|it| it.as_secs()))
    };
    assert_eq!(
        ["", "-D 10", "-D 3", "-D 10 -f 4"].map(seconds),
        [None, Some([10, 2]), Some([3, 0]), Some([10, 4])]
    );
}

#[test]
fn a_pingpong_client_is_turned_away_at_once() {
    with_sites(Model::Mlx4, |_, server| {
        let (socket, mut peer) = sockets();
        peer.write_all(b"0002:000040:000001:00000000000000000000000000000000\0").unwrap();
        assert_fails(serve(server, link(socket)), "expected the greeting of `bareverbs bench`");
    });
}
