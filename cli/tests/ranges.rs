//! A range that a refusal states is true: both of its ends run, and what lies beyond is refused.

use std::process::Command;

use bareverbs_model::Model;

/// What the command says if it fails, with `number` in place of `#`.
fn refusal(line: &str, number: impl ToString) -> Option<String> {
    let line = line.replace('#', &number.to_string());
    let output = Command::new(env!("CARGO_BIN_EXE_bareverbs")).args(line.split(' ')).output();
    let output = output.unwrap();
    (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
}

/// The first `A to B` in a text.
fn range(text: &str) -> Option<[i128; 2]> {
    let words: Vec<_> = text.split([' ', ',', ';', '\n']).collect();
    let ends = |words: &[&str]| Some([words[0].parse().ok()?, words[2].parse().ok()?]);
    words.windows(3).filter(|words| words[1] == "to").find_map(ends)
}

#[track_caller]
fn assert_true_to_its_ends(line: &str, far_too_much: u128) {
    let text = refusal(line, far_too_much).unwrap_or_else(|| panic!("{line}: it ran"));
    let [least, most] = range(&text).unwrap_or_else(|| panic!("{line}: {text}"));
    assert_eq!([least, most].map(|end| refusal(line, end)), [None, None], "{line}: {text}");
    for beyond in [least - 1, most + 1] {
        let again = refusal(line, beyond).unwrap_or_else(|| panic!("{line}: {beyond} ran"));
        assert!(
            range(&again).is_none_or(|it| it == [least, most]) || beyond < 0,
            "{line}: {again}"
        );
    }
}

#[test]
fn a_cards_limits_are_true() {
    for model in Model::ALL {
        for line in [
            "pingpong -n 1 -s 1 -r #",
            "pingpong -n 1 -s 1 --srq -r #",
            "pingpong -n 1 --transport ud -s #",
            "bench -n 1 -s 1 -t #",
            "bench -n 1 -s 1 --op send -q 9 -t #",
        ] {
            assert_true_to_its_ends(&format!("{line} -d {model}"), 1_000_000);
        }
        let line = format!("pingpong -n 1 -d {model} -m #");
        let ends = refusal(&line, 4096).map_or([256, 4096], |text| range(&text).unwrap());
        assert_eq!(ends.map(|end| refusal(&line, end)), [None, None]);
    }
}

#[test]
fn the_most_queue_pairs_run() {
    assert_true_to_its_ends("bench -n 1 -s 1 -t 1 --loopback -q #", 1_000_000);
}

#[test]
fn the_limit_on_memory_is_stated_where_it_is_the_lower() {
    for (line, most) in [
        ("pingpong -s 16M -r #", 64),
        ("bench -s 8,16M -t #", 64),
        ("bench -s 16M -q 2 -t #", 32),
        ("bench -a -q #", 128),
    ] {
        for number in [most + 1, 1_000_000] {
            assert_eq!(range(&refusal(line, number).unwrap()), Some([1, most]), "{line}");
        }
    }
}

#[test]
fn the_most_memory_runs_on_the_card_with_the_smallest_regions() {
    assert_eq!(refusal("bench -d bnxt_re -n 1 -s 16M -t #", 64), None);
}

#[test]
fn the_limits_that_no_card_sets_are_true() {
    for line in [
        "pingpong -n 1 --port #",
        "pingpong -n 1 --timeout #",
        "pingpong -n 1 --seed #",
        "pingpong -n 1 --sl #",
    ] {
        assert_true_to_its_ends(line, 1 << 64);
    }
    assert_true_to_its_ends("bench -D 1 -n 1 -s 1 -f #", 1000);
    // These would run for days, so a fault ends them once they have begun.
    for line in ["pingpong -n #", "bench -s 1 -n #", "bench -s 1 -n 1 -D #"] {
        let line = format!("{line} --fault send-status,nth=3");
        assert_eq!(range(&refusal(&line, 1u64 << 32).unwrap()), Some([1, u32::MAX.into()]));
        assert!(refusal(&line, u32::MAX).unwrap().contains("struck once"), "{line}");
    }
}

#[test]
fn no_figure_is_stated_where_only_the_card_knows_it() {
    for (flag, wrong) in
        [("-i", 0), ("-i", 256), ("-g", 65536), ("-r", 0), ("--fault dma,always,card=#", 0)]
    {
        let line = if flag.contains('#') {
            format!("pingpong {flag}")
        } else {
            format!("pingpong {flag} #")
        };
        let text = refusal(&line, wrong).unwrap();
        assert_eq!(range(&text), None, "{text}");
    }
    let line = "pingpong -n 1 -d bnxt_re --sl #";
    assert!(refusal(line, 16).unwrap().contains("0 to 7 on Ethernet"));
    assert!(refusal(line, 7).is_none() && refusal(line, 8).is_some());
}
