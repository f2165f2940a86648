//! `decode` and `--trace`, as a user runs them.

mod pasted;

use std::io::Write;
use std::process::{Command, Stdio};
use std::{fs, thread};

use bareverbs_model::Model;
use serde_json::{Value, json};

/// It was written by the first release, and every later one must read it. Never write it anew.
const VERSION_1: &str = include_str!("version-1.jsonl");

const LOG: &str = "\
[   71.042300] <mlx4_ib> mlx4_ib_handle_error_cqe: local QP operation err (QPN 000048, WQE index 3, vendor syndrome 6b, opcode = 5e)
[   71.042311] <mlx4_ib> dump_cqe: CQE contents 00000048 00000000 00000000 00000000 00000000 00000000 00036b77 0000015e
";

/// Whether it succeeded, and what it printed on each stream.
fn run(line: &str, input: &[u8]) -> (bool, String, String) {
    let mut child = Command::new(env!("CARGO_BIN_EXE_bareverbs"))
        .args(line.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        // A refusal may come before all has been read.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.success(), out, errors)
}

#[track_caller]
fn text(line: &str, input: impl AsRef<[u8]>) -> String {
    let (succeeded, out, errors) = run(line, input.as_ref());
    assert!(succeeded && errors.is_empty(), "{line}: {errors}");
    out
}

#[track_caller]
fn object(line: &str, input: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&text(&format!("{line} --json"), input)).unwrap()
}

#[track_caller]
fn assert_refused(line: &str, input: impl AsRef<[u8]>, cause: &str) {
    let (succeeded, _, errors) = run(line, input.as_ref());
    assert!(
        !succeeded && errors.contains(cause) && errors.lines().count() == 1,
        "{line}: {errors}"
    );
}

#[test]
fn a_logged_completion_is_shown_with_its_unknown_code_and_its_stray_bit() {
    let shown = text("decode mlx4 cqe", LOG);
    let has = |words: &str| shown.lines().any(|line| line.split_whitespace().eq(words.split(' ')));
    assert!(has("0x0000 [23: 0] QPN 0x48 (72)"), "{shown}");
    assert!(has("0x001b [ 7: 0] SYNDROME unknown (0x77)"), "{shown}");
    assert!(has("0x001e (in no field) 0x01"), "{shown}");
    assert!(has("Note: line 1 has no dump and was passed over"), "{shown}");

    let report = object("decode MLX4 CQE -", LOG);
    let entry = &report["parts"][0];
    assert_eq!(
        entry["fields"]["QPN"],
        json!({ "offset": 0, "size": 4, "bits": [23, 0], "value": 72 })
    );
    assert_eq!(entry["fields"]["OPCODE"]["name"], "ERROR");
    assert_eq!(entry["fields"]["SYNDROME"]["name"], Value::Null);
    assert_eq!(entry["unknown_bits"], json!([{ "offset": 30, "bits": 1 }]));

    let wide = format!("\u{feff}{}", LOG.replace('\n', "\r\n"));
    let wide: Vec<u8> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(object("decode mlx4 cqe", &wide), report);
    assert_refused("decode mlx4 cqe", &wide[2..], "zero bytes");
}

#[test]
fn raw_bytes_and_words_give_the_same_fields_and_an_assumption_is_told() {
    let words = [0xd4_f00d_u32, 0, 7, 0, 0, 0, 0x0a01, 0];
    let raw = words.map(u32::to_le_bytes).concat();
    let hex = words.map(|word| format!("{word:#010x}")).join(", ");
    let [raw, hex] = [raw, hex.into()].map(|input| object("decode bnxt_re cqe", input));
    assert_eq!(raw["parts"], hex["parts"]);
    assert_eq!((&raw["format"], &hex["assumed_order"]), (&json!("raw"), &json!("little-endian")));
    let fields = &raw["parts"][0]["fields"];
    assert_eq!(fields["QP_HANDLE"]["value"], "0xd4f00d");
    assert_eq!(fields["TRAILER"]["fields"]["SEND_STATUS"]["name"], "RETRIES");

    let gdb = "0x7f0000001014:\t0x00480000\n";
    assert_refused("decode mlx4 SendDoorbell", gdb, "--words little");
    assert!(text("decode mlx4 send-doorbell --words little", gdb).contains("0x48 (72)"));
}

#[test]
fn every_family_lists_its_decoders_and_reads_a_completion() {
    for family in bareverbs::Family::ALL.iter().map(|family| family.name()) {
        assert!(text(&format!("decode {family}"), "").contains("recv-wqe"));
        assert!(text(&format!("decode {family} cqe"), [0; 192]).contains("Cqe at 0x00"));
    }
}

#[test]
fn a_refusal_names_its_cause() {
    assert_refused("decode mlx4 cqe", "", "is empty");
    assert_refused("decode mlx4 cqe", "00000048 00000000", "has 8 bytes, but each entry has 32");
    assert_refused("decode mlx4 qp", [0; 100], "has 100 bytes, but QpContext needs 248");
    assert_refused("decode mlx4 cqe", "00000048 0000000x", "line 1, column 10");
    assert_refused("decode mthca wqe", LOG, "opcode is in the request before it");
    assert_refused("decode mlx6 cqe", LOG, "the families are mlx4");
    assert_refused("decode mlx4 cqf", LOG, "it has wqe, ");
    assert_refused("decode mlx4 cqe no/such/file", "", "cannot read \"no/such/file\"");
    assert_refused("decode mlx4 cqe", vec![0; (1 << 20) + 32], "the most allowed is 1048576");
    assert_refused("decode mlx4 cqe", VERSION_1, "it is a trace");
    assert_refused("decode", LOG, "give a FAMILY and a WHAT");
    assert_refused("pingpong --trace no/such/file", "", "cannot write \"no/such/file\"");
    #[cfg(target_os = "linux")]
    assert_refused("pingpong -n 1 --trace /dev/full", "", "cannot write \"/dev/full\"");
}

#[test]
fn a_run_on_any_model_is_traced_and_reads_back_as_a_timeline() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.jsonl");
    let runs = Model::ALL.iter().map(|model| format!("pingpong -n 3 -d {model}"));
    for line in runs.chain(["bench -s 8 -n 8".into()]) {
        text(&format!("{line} --trace {}", path.display()), "");
        let file = fs::read_to_string(&path).unwrap();
        assert!(file.starts_with(r#"{"format":"bareverbs-trace","version":1,"#));
        assert!(file.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
        let timeline = text(&format!("decode {}", path.display()), "");
        for words in ["#1 doorbell", "#2 command", "_QP: OK", "#1 end", "#2 end"] {
            assert!(timeline.contains(words), "{line}: no {words:?}");
        }
    }
}

#[test]
fn a_trace_of_version_1_keeps_its_meaning() {
    let timeline = text("decode", VERSION_1);
    for words in [
        "#1 identity 15b3:1003 mlx4",
        "#1 config_read 0x00000 b3150310  vendor and device",
        "#1 write BAR0 0x80698 00a00004  COMMAND_REGISTER+0x18",
        "#1 command QUERY_FW",
        "#1 reply QUERY_FW: OK",
        "QueryFirmware AREA_PAGES=0x40 MAJOR=2",
        "#1 alloc 8192 bytes at 0x",
        "#1 map 4096 bytes: failed",
        "SendDoorbell QPN=0x",
        "TavorSendDoorbell ",
        "#3 reply VER_GET: OK",
        "#3 command QUERY_FUNC",
        "RoceLimits ",
        "KIND=SQ",
    ] {
        assert!(timeline.contains(words), "no {words:?} in {timeline}");
    }
    let commands = text("decode --only command,REPLY", VERSION_1);
    assert!(commands.contains("QueryFirmware ") && !commands.contains("BAR0"), "{commands}");
    let objects = text("decode --json", VERSION_1);
    assert_eq!(objects.lines().count(), VERSION_1.lines().count());
    for (stored, shown) in VERSION_1.lines().zip(objects.lines()) {
        let [stored, shown] = [stored, shown].map(|it| serde_json::from_str::<Value>(it).unwrap());
        assert!(
            stored.as_object().unwrap().iter().all(|(key, value)| &shown[key] == value),
            "{shown}"
        );
    }
    let saved = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n\r\n"));
    assert_eq!(text("decode -", saved), timeline);
}

#[test]
fn a_trace_that_was_cut_short_is_read_as_far_as_it_goes() {
    let (whole, middle) = (text("decode", VERSION_1), VERSION_1.find("\"reply\"").unwrap());
    let line_start = VERSION_1[..middle].rfind('\n').unwrap() + 1;
    for (end, tail) in [(line_start, ""), (middle, ""), (middle, "\n"), (middle, "\0\0\0\0")] {
        let (succeeded, out, errors) = run("decode", [&VERSION_1[..end], tail].concat().as_bytes());
        assert!(succeeded && errors.contains("cut short"), "{errors}");
        assert!(whole.starts_with(&out) && out.contains("command QUERY_FW"), "{out}");
    }
    let (line, rest) = (VERSION_1[..middle].lines().count(), &VERSION_1[line_start..]);
    let torn = format!("{}\n{rest}", &VERSION_1[..middle]);
    assert_refused("decode", torn, &format!("line {line} is not one whole JSON object"));
}

#[test]
fn later_additions_are_passed_over_and_a_later_version_is_refused() {
    let start = VERSION_1.lines().next().unwrap();
    let with = |line: &str| format!("{start}\n{line}\n{{\"ns\":9,\"card\":1,\"event\":\"end\"}}\n");
    let new_event = with(r#"{"ns":5,"card":1,"event":"interrupt","size":"large"}"#);
    assert!(text("decode", new_event).contains("#1 interrupt (of a kind that"));
    let new_key = with(r#"{"new":{"a":[1.5,"\""]},"ns":5,"card":1,"event":"alloc","size":16}"#);
    assert!(text("decode", new_key).contains("#1 alloc 16 bytes: failed"));

    let newer = r#"{"format":"bareverbs-trace","version":2,"ns":"soon"}"#;
    assert_refused("decode", newer, "format version 2, and this release reads up to version 1");
    assert_refused("decode", with(r#"{"ns":5,"card":1,"event":"alloc"}"#), "line 2: `size`");
    assert_refused("decode", with(&"[".repeat(9000)), "past the limit of 64 brackets");
    assert_refused("decode", with(&"x".repeat(200_000)), "past the limit of 65536 bytes");
}
