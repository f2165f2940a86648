//! `devices`, `info`, `pingpong` and `bench`, as a user runs them.

use std::io;
use std::process::{Command, Output};

use bareverbs_model::Model;
use serde_json::{Value, json};

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    command.args(line.split(' '));
    command
}

#[track_caller]
fn text(line: &str) -> String {
    let Output { status, stdout, stderr } = command(line).output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success() && stderr.is_empty(), "{line}: {status}: {stderr}");
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn object(line: &str) -> Value {
    serde_json::from_str(&text(&format!("{line} --json"))).unwrap()
}

/// The command fails with that status, and prints nothing but one line that has each of `causes`.
#[track_caller]
fn assert_refused(line: &str, code: i32, causes: &[&str]) {
    let Output { status, stdout, stderr } = command(line).output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    let error = stderr.strip_suffix('\n').filter(|error| !error.contains(char::is_control));
    let is_named = error.is_some_and(|error| causes.iter().all(|cause| error.contains(cause)));
    assert!(is_named && stdout.is_empty(), "{line}: {stderr}");
    assert_eq!(status.code(), Some(code), "{line}: {stderr}");
}

fn models() -> impl Iterator<Item = &'static str> {
    Model::ALL.iter().copied().map(Model::name)
}

fn has(info: &Value, feature: &str) -> bool {
    feature.is_empty() || info["features"].as_array().unwrap().contains(&feature.into())
}

fn keys(object: &Value) -> String {
    object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_model_is_listed_and_can_be_queried() {
    let (list, table) = (object("devices"), text("devices"));
    for model in models() {
        let entry = list["devices"].as_array().unwrap().iter().find(|it| it["name"] == model);
        assert_eq!((&entry.unwrap()["model"], table.contains(model)), (&json!(true), true));
        let info = object(&format!("info --device {}", model.to_uppercase()));
        assert_eq!(
            (&info["device"], &info["ports"][0]["state"]),
            (&json!(model), &json!("active"))
        );
        let guid = info["node_guid"].as_str().unwrap();
        assert!(text(&format!("info -d {model}")).contains(guid));
    }
}

#[test]
fn pingpong_has_the_stock_defaults_and_says_that_the_card_is_a_model() {
    let report = object("pingpong");
    let expected = json!({
        "device": "model:mlx4", "model": true, "role": "both", "peer": "bareverbs",
        "transport": "rc", "size": 4096, "iters": 1000, "mtu": 1024, "rx_depth": 500,
        "srq": false, "events": false, "verified": 1000,
    });
    assert_eq!(keys(&report), keys(&expected) + " seconds round_trip_us bytes_per_second faults");
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&report[key], value));
    assert_eq!(object("pingpong --transport UD -n 1")["size"], 1024);
    let text = text("pingpong -n 3");
    assert!(text.contains("software model") && text.contains("3 verified"), "{text}");
}

#[test]
fn pingpong_runs_each_transport_that_a_model_has_and_refuses_the_others() {
    let transports = [("rc", ""), ("uc", "unreliable"), ("ud", "datagram"), ("xrc", "xrc")];
    let modes =
        ["-s 0 -r 1", "-s 1 --srq -g 0", "-s 1023 -m 256 -e -l 1", "--loopback --srq -e -r 3"];
    for model in models() {
        let info = object(&format!("info -d {model}"));
        for (transport, feature) in transports {
            let line = format!("pingpong -d {model} --transport {transport} -n 9");
            if !has(&info, feature) {
                assert_refused(&line, 1, &[transport, "it takes --transport rc"]);
                continue;
            }
            for mode in modes {
                let report = object(&format!("{line} {mode}"));
                assert_eq!(
                    (&report["transport"], &report["verified"]),
                    (&json!(transport), &json!(9))
                );
            }
        }
    }
}

#[test]
fn a_large_message_needs_no_smaller_depth() {
    let report = object("pingpong --size 1MiB --iters 2");
    assert_eq!([&report["size"], &report["rx_depth"], &report["verified"]], [1 << 20, 2, 2]);
}

#[test]
fn bench_measures_each_operation_on_each_model() {
    for model in models() {
        let info = object(&format!("info -d {model}"));
        for (op, flags) in
            [("send", "-t 1"), ("write", "--loopback"), ("read", "-t 7"), ("atomic", "-t 4")]
        {
            let sizes: &[u32] = if op == "atomic" { &[8] } else { &[0, 64, 65, 4096] };
            let list = sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            let line = format!("bench -d {model} --op {op} -n 50 -s {list} {flags}");
            if op == "atomic" && !has(&info, "atomics") {
                assert_refused(&line, 1, &["no atomics"]);
                continue;
            }
            let report = object(&line);
            assert_eq!(
                keys(&report),
                "device model role op iters duration qps tx_depth mtu results faults"
            );
            assert_eq!((&report["op"], &report["model"]), (&json!(op), &json!(true)));
            let rows = report["results"].as_array().unwrap();
            assert_eq!(rows.len(), sizes.len());
            rows.iter().zip(sizes).for_each(|(row, &size)| assert_consistent(row, size));
        }
    }
    assert!(text("bench --op SEND -n 5 -s 8").contains("the software model's"));
}

fn assert_consistent(row: &Value, size: u32) {
    let number = |value: &Value| value.as_f64().unwrap();
    let (rate, latency) = (number(&row["messages_per_second"]), &row["latency_us"]);
    assert!(row["size"] == size && rate > 0.0, "{row}");
    assert!((number(&row["bytes_per_second"]) - rate * f64::from(size)).abs() < 1.0, "{row}");
    assert_eq!(keys(latency), "min p50 p90 p99 p999 max");
    assert!(latency.as_object().unwrap().values().map(number).is_sorted(), "{row}");
    assert!(number(&latency["min"]) > 0.0, "{row}");
}

#[test]
fn a_value_that_no_card_takes_is_refused_with_the_valid_ones() {
    let cases = [
        ("pingpong --size 4x", "0 to 1073741824"),
        ("pingpong --size -1", "0 to 1073741824"),
        ("pingpong --size 2G", "0 to 1073741824"),
        ("pingpong --iters 0", "1 to 4294967295"),
        ("pingpong --rx-depth 0", "from 1 to"),
        ("pingpong --mtu 1500", "256, 512, 1024, 2048 or 4096"),
        ("pingpong --transport dc", "rc, uc, ud, xrc"),
        ("pingpong --port 65536", "1 to 65535"),
        ("pingpong --sise 4", "--size"),
        ("pingpong --loopback 127.0.0.1", "cannot be used with"),
        ("bench --op swap", "send, write, read, atomic"),
        ("bench --size 4,096", "such as 4096"),
        ("bench --size 1\n\x1b[2J", "such as 4096"),
    ];
    cases.into_iter().for_each(|(line, valid)| assert_refused(line, 2, &[valid]));
}

#[test]
fn a_value_that_this_card_does_not_take_is_refused_with_its_limit() {
    let info = object("info");
    let [depth, srq_depth] =
        ["queue_depth", "srq_depth"].map(|it| format!("1 to {}", info["limits"][it]));
    let mtu = format!("0 to {}", info["ports"][0]["active_mtu"]);
    let cases: [(&str, &[&str]); 13] = [
        ("info -d model:mlx9", &["model:mlx9", "model:mlx4"]),
        ("info -d no_such_0", &["no_such_0", "model:mlx4"]),
        ("pingpong --json -d \x1b[2J\n", &["model:mlx4"]),
        ("pingpong -r 1000000", &["--rx-depth", &depth]),
        ("pingpong -r 1000000 --srq", &["--rx-depth", &srq_depth]),
        ("pingpong -r 500 -s 16M", &["1 to 64 buffers"]),
        ("pingpong --transport ud -s 4097", &["--size", &mtu]),
        ("pingpong -i 2", &["port", "most allowed is 1"]),
        ("pingpong -g 60000", &["no GID at index 60000", "in use: 0 ("]),
        ("pingpong 127.0.0.1", &["model:mlx4", "--device"]),
        ("bench -t 1000000", &["--tx-depth", &depth]),
        ("bench --op atomic -s 16", &["8 bytes"]),
        ("bench -g 60000", &["no GID at index 60000", "in use: 0 ("]),
    ];
    cases.into_iter().for_each(|(line, causes)| assert_refused(line, 1, causes));
}

#[test]
fn bench_takes_perftests_flags() {
    for model in models() {
        for op in ["send", "read"] {
            let report = object(&format!("bench -d {model} --op {op} -F -q 3 -n 10 -t 3 -s 100"));
            assert_eq!([&report["qps"], &report["results"][0]["messages"]], [3, 30]);
        }
    }
    let all = object("bench -a -n 1 --CPU-freq -N -c RC -S 1 -x 0");
    let sizes = all["results"].as_array().unwrap().iter().map(|row| row["size"].as_u64().unwrap());
    assert!(sizes.eq((1..=23).map(|log| 1 << log)), "{all}");

    let timed = object("bench -D 1 -n 1 -q 2");
    let [row] = &timed["results"].as_array().unwrap()[..] else { panic!("{timed}") };
    assert!(row["size"] == 65536 && row["seconds"].as_f64() >= Some(1.0), "{row}");
    assert_consistent(row, 65536);

    let table = text("bench --report_gbits -n 10 -s 64k");
    let figures = table.lines().skip_while(|line| !line.contains("Gb/s")).nth(1).unwrap();
    let figures: Vec<f64> = figures.split_whitespace().map(|it| it.parse().unwrap()).collect();
    // Both are rounded.
    assert!((figures[2] * 1e9 / 8.0 / 65536.0 - figures[1]).abs() < 1.0, "{table}");

    assert_eq!(object("bench -d bnxt_re -x 1 -n 1 -s 8")["qps"], 1);
    assert_refused("bench -d bnxt_re -x 3", 1, &["no GID at index 3", "in use: 0, 1 ("]);
}

#[test]
fn a_flag_that_we_lack_is_named_and_never_becomes_a_host() {
    for (line, name) in [
        ("bench -Fb", "perftest's '-b' ('--bidirectional')"),
        ("--json bench --inline_size=0", "perftest's '-I' ('--inline_size')"),
        ("bench --use_cuda=0", "'--use_cuda'"),
        ("bench -c UD", "--connection"),
        ("bench -l 32", "service level"),
        ("bench -Z", "'-Z'"),
        ("bench -6", "neither a host nor a flag"),
        ("bench -- -a", "neither a host nor a flag"),
        ("pingpong -o", "ibv_rc_pingpong's '-o' ('--odp')"),
        ("pingpong -x 3", "'-x'"),
        ("selftest -a", "'-a'"),
        ("decode -x", "'-x'"),
    ] {
        assert_refused(line, 2, &[name]);
        let error = command(line).output().unwrap().stderr;
        assert!(!String::from_utf8(error).unwrap().contains("'-- "), "{line}");
    }
}

#[test]
fn a_flush_never_stands_in_for_the_first_error() {
    for model in models() {
        for line in ["pingpong -n 9", "bench --op send -n 9 -s 100"] {
            let fault = "--fault receive-status=local-protection,nth=2,card=2";
            let error = command(&format!("{line} -d {model} {fault}")).output().unwrap().stderr;
            let error = String::from_utf8(error).unwrap();
            let cause = bareverbs::Status::LocalProtection.to_string();
            assert!(error.contains(&cause) && !error.contains("flushed"), "{line}: {error}");
        }
    }
}

#[test]
fn a_run_says_what_struck_whether_it_survives_or_not() {
    for model in models() {
        let faults = "--fault packet-loss,nth=2 --fault packet-loss,nth=9 --fault fatal,nth=1m";
        let struck =
            json!([{ "fault": "packet-loss", "times": 2 }, { "fault": "fatal", "times": 0 }]);
        for line in ["pingpong -n 9", "bench -n 9 -s 8"] {
            assert_eq!(object(&format!("{line} -d {model} {faults}"))["faults"], struck);
        }
        let line =
            format!("pingpong -d {model} --json --fault send-status=remote-access,nth=3,card=2");
        assert_refused(&line, 1, &["round trip 3", "send-status=remote-access struck once"]);
    }
    assert!(text("pingpong -n 9 --fault link-flap,nth=5").ends_with("link-flap=1ms struck once\n"));
    assert_refused("bench --fault command-status,nth=1", 1, &["cannot open", "struck once"]);
    assert_refused("bench --fault dma", 2, &["dma,nth=N"]);
    assert_refused("bench --fault dma,nth=1,card=2 --loopback", 1, &["the last is card=1"]);
    assert_refused("bench -d no_such_0 --seed 1", 1, &["--seed needs a software card"]);
}

#[test]
fn the_same_seed_gives_the_same_capture() {
    let folder = tempfile::tempdir().unwrap();
    for model in models() {
        let capture = |seed: u64| {
            let faults = "--fault packet-loss,rate=5% --fault packet-reordering,rate=5%";
            let line = format!("pingpong -d {model} -n 20 {faults} --seed {seed} --pcap wire");
            assert!(command(&line).current_dir(&folder).output().unwrap().status.success());
            std::fs::read(folder.path().join("wire")).unwrap()
        };
        let first = capture(1);
        assert!(first.len() > 2 * 20 * 4096 && first == capture(1) && first != capture(2));
    }
    let missing = folder.path().join("missing/wire");
    assert_refused(&format!("pingpong --pcap {}", missing.display()), 1, &["cannot write"]);
}

#[test]
fn a_selftest_tells_what_passed_and_what_the_card_lacks_but_not_its_addresses() {
    for model in models() {
        let (info, report) = (
            object(&format!("info -d {model}")),
            object(&format!("selftest -d {model} device:: XRC")),
        );
        assert_eq!(
            keys(&report),
            "version os arch card peer port passed unsupported failed not_run seconds checks faults"
        );
        assert_eq!(report["card"]["firmware_version"], info["firmware_version"]);
        let checks = report["checks"].as_array().unwrap();
        let count = |outcome| checks.iter().filter(|check| check["outcome"] == outcome).count();
        assert_eq!(
            [&report["passed"], &report["unsupported"]],
            ["passed", "unsupported"].map(count).each_ref()
        );
        assert!(
            count("passed") >= 4 && (count("unsupported") == 0) == has(&info, "xrc"),
            "{report}"
        );
        for address in [&info["node_guid"], &info["ports"][0]["gids"][0]["gid"]] {
            assert!(!report.to_string().contains(address.as_str().unwrap()), "{report}");
        }
    }
    let text = text("selftest --peer mthca-arbel xrc:: transfers:: --skip ::raw");
    assert!(text.contains("between two cards") && text.contains(" 0 failed"), "{text}");
    assert_refused("selftest tranfsers", 1, &["no check has \"tranfsers\""]);
    assert_refused("selftest long::", 1, &["--long"]);
}

#[test]
fn a_selftest_reports_a_failure_and_gives_up_on_a_dead_card() {
    let fail = |fault: &str| -> Value {
        let output =
            command(&format!("selftest --json transfers:: --fault {fault}")).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && error.lines().count() == 1, "{error}");
        serde_json::from_slice(&output.stdout).unwrap()
    };
    let report = fail("send-status=remote-access,nth=1");
    assert_eq!([&report["failed"], &report["not_run"]], [1, 0]);
    let detail = report["checks"][0]["detail"].as_str().unwrap();
    assert!(
        detail.starts_with("shared/transfers.rs:") && detail.contains("RemoteAccess"),
        "{detail}"
    );
    let report = fail("fatal,nth=1");
    assert!(report["passed"] == 0 && report["not_run"] != 0, "{report}");
}

#[test]
fn each_shell_gets_a_script_that_knows_the_flags() {
    for shell in ["bash", "ZSH", "fish", "elvish", "powershell"] {
        assert!(text(&format!("completions {shell}")).contains("rx-depth"), "{shell}");
    }
    assert_refused("completions csh", 2, &["bash"]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for line in [
        "devices",
        "info",
        "completions zsh",
        "pingpong -n 1",
        "pingpong -n 1 --json",
        "bench -n 1 -s 8",
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let Output { status, stderr, .. } = command(line).stdout(writer).output().unwrap();
        // Another test's child may hold the pipe open for a moment, so that the write succeeds.
        assert!(matches!(status.code(), Some(0 | 141)) && stderr.is_empty(), "{line}: {status}");
    }
}
