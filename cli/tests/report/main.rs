//! What the owner of a card that misbehaves runs, and what we then do with the file.

use std::fs;
use std::process::Command;

use bareverbs_model::{Model, Personality};
use serde_json::Value;
use tempfile::TempDir;

/// Whether the command passed, its output, and its errors.
fn run(folder: &TempDir, line: &str) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    let output = command.args(line.split(' ')).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

#[track_caller]
fn object(folder: &TempDir, line: &str) -> Value {
    let (passed, output, errors) = run(folder, &format!("{line} --json"));
    assert!(passed, "{line}: {output}{errors}");
    serde_json::from_str(&output).unwrap()
}

fn cards() -> impl Iterator<Item = &'static str> {
    Model::ALL.iter().map(|it| it.name()).chain(Personality::ALL.iter().map(|it| it.name))
}

#[test]
fn every_personality_passes_the_selftest_in_the_harsh_mode() {
    let folder = TempDir::new().unwrap();
    for Personality { name, .. } in Personality::ALL {
        let outcome = object(&folder, &format!("selftest -d {name},harsh"));
        assert!(outcome["passed"].as_u64() > Some(150) && outcome["failed"] == 0, "{name}");
    }
}

#[test]
fn a_report_has_no_address_and_makes_a_card_with_the_same_figures() {
    let folder = TempDir::new().unwrap();
    for name in cards() {
        let original =
            object(&folder, &format!("selftest -d {name} --report r.json device:: datagrams::"));
        let copy = object(&folder, "selftest --like r.json device::");
        for part in ["family", "part_id", "firmware_version", "features", "limits", "ports"] {
            assert!(!original["card"][part].is_null(), "{part}");
            assert_eq!(copy["card"][part], original["card"][part], "{name}: {part}");
        }
        let report =
            fs::read_to_string(folder.path().join("r.json")).unwrap().replace([':', ' '], "");
        let info = object(&folder, &format!("info -d {name}"));
        let port = &info["ports"][0];
        for address in [&info["node_guid"], &port["mac"], &port["gids"][0]["gid"]] {
            let digits = address.as_str().unwrap_or("none at all").replace(':', "");
            assert!(!report.contains(digits.trim_start_matches("fe80")), "{name}: {address}");
        }
    }
}

#[test]
fn a_card_that_does_not_open_gives_the_step_the_cause_advice_and_a_report() {
    let folder = TempDir::new().unwrap();
    let line = "selftest -d connectx --fault command-status,opcode=7,always --report r.json";
    let (passed, _, error) = run(&folder, line);
    let is_whole = ["while ", "INIT_HCA", "status", "--report"].iter().all(|it| error.contains(it));
    assert!(!passed && is_whole, "{error}");
    let report: Value =
        serde_json::from_slice(&fs::read(folder.path().join("r.json")).unwrap()).unwrap();
    assert!(report["error"].as_str().unwrap().contains("INIT_HCA"));
    assert!(report["log"].to_string().contains("INIT_HCA") && report["pci_config"].is_string());
    assert_eq!(object(&folder, "selftest --like r.json device::")["card"]["part_id"], "0x673c");
}

#[test]
fn the_log_shows_only_when_it_is_asked_for() {
    let folder = TempDir::new().unwrap();
    for name in cards() {
        assert_eq!(run(&folder, &format!("info -d {name}")).2, "");
        let (passed, _, log) = run(&folder, &format!("info -d {name} --verbose"));
        assert!(passed && log.lines().count() >= 4, "{name}: {log}");
    }
}

#[test]
fn a_report_of_version_1_opens_however_it_was_saved() {
    let (folder, text) = (TempDir::new().unwrap(), include_str!("version-1.json"));
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in
        [text.into(), format!("\u{feff}{text}\n\n").replace('\n', "\r\n").into_bytes(), utf16]
    {
        fs::write(folder.path().join("r.json"), bytes).unwrap();
        let card = &object(&folder, "selftest --like r.json device::")["card"];
        assert_eq!(card["firmware_version"], "2.33.5100");
        assert_eq!(card["limits"]["srq_depth"], 16383);
        assert_eq!(card["ports"][0]["link_layer"], "ethernet");
    }
    for (spoiled, cause) in [
        (text[..text.len() / 2].into(), "not a whole file"),
        ("{}".into(), "not a whole file"),
        (text.replacen("\"version\": 1", "\"version\": 2", 1), "has version 2"),
    ] {
        fs::write(folder.path().join("r.json"), spoiled).unwrap();
        let (passed, _, error) = run(&folder, "selftest --like r.json");
        assert!(!passed && error.contains(cause), "{error}");
    }
}
