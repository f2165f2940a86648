//! Dumps as people paste them, from logs, searches and mail.

use std::io::Write;
use std::process::{Command, Stdio};

use bareverbs::decode::Dump;
use bareverbs::layout::ByteOrder::Big;

use super::{assert_refused, object, text};

const WORDS: [u32; 8] = [0x48, 0, 0x1234_5678, 0, 0, 0xdead_beef, 0x0003_6b02, 0x5e];

fn entry() -> Vec<u8> {
    WORDS.map(u32::to_be_bytes).concat()
}

/// The entry in rows of `bytes`, in groups of `group`, with what `margin` puts before each row.
fn rows(bytes: usize, group: usize, margin: impl Fn(usize) -> String) -> String {
    let hex = |group: &[u8]| group.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let row = |(index, row): (usize, &[u8])| {
        margin(index * bytes) + &row.chunks(group).map(hex).collect::<Vec<_>>().join(" ") + "\n"
    };
    entry().chunks(bytes).enumerate().map(row).collect()
}

fn bare(bytes: usize, group: usize) -> String {
    rows(bytes, group, |_| String::new())
}

/// Each text gives the entry, and passes over that many numbers that could be its words.
#[track_caller]
fn assert_read(cases: impl IntoIterator<Item = (String, usize)>) {
    let wrong = cases.into_iter().filter_map(|(text, skipped)| match Dump::read(&text, Big) {
        Ok(dump) if dump.bytes() == entry() && dump.skipped_words() == skipped => None,
        Ok(dump) => Some(format!(
            "{text}\n=> {} bytes, {} skipped",
            dump.bytes().len(),
            dump.skipped_words()
        )),
        Err(error) => Some(format!("{text}\n=> {error}")),
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{} are wrong:\n{}", wrong.len(), wrong.join("\n\n"));
}

#[test]
fn a_prefix_that_touches_the_first_word_shifts_no_field() {
    let right = object("decode mlx4 cqe", bare(32, 4));
    for prefix in ["dump.txt:", "dump.txt:12:", "cqe="] {
        let report = object("decode mlx4 cqe", rows(16, 4, |_| prefix.into()));
        assert_eq!(report, right, "{prefix}");
    }
}

#[test]
fn every_form_reads_the_same_behind_every_prefix() {
    let forms = [
        bare(32, 4),
        bare(16, 4),
        bare(4, 4),
        bare(12, 4),
        bare(16, 1),
        bare(10, 1),
        bare(16, 2),
        bare(16, 16),
        bare(16, 4)
            .replace(' ', ", 0x")
            .replace('\n', ",\n0x")
            .replacen("", "0x", 1)
            .trim_end_matches("0x")
            .into(),
        rows(32, 4, |_| "CQE contents ".into()),
        rows(4, 4, |at| format!("  [{at:2x}] ")),
        rows(16, 1, |at| format!("{at:08x}: ")),
        rows(16, 1, |at| format!("{at:08x}  ")) + "00000020\n",
        rows(16, 1, |at| format!("{at:07o} ")) + "0000040\n",
    ];
    // `#` is the line's number.
    let prefixes = [
        "dump.txt:",
        "dump.txt:#:",
        "dump.txt-#-",
        "node07:#:",
        "logs/node07/messages:#:",
        "C:\\logs\\a.txt:#:",
        "#:",
        "#-",
        "    #\t",
        "cqe=",
        "cqe:",
        "> ",
        ">>",
        "> > dump.txt:",
        "| ",
        "+\t",
        "JD> ",
        "\x1b[35m\x1b[Kdump.txt\x1b[m\x1b[K\x1b[36m\x1b[K:\x1b[m\x1b[K",
        "&gt; ",
        "\u{a0}\u{200b}",
        "1607713751 ",
    ];
    // Only the start of a line can have a bare offset.
    let stamps = [
        "[   71.0423#] ",
        "[71.0423#]",
        "[71.0423#] mlx4_0: cqe=",
        "19:09:# ",
        "19:09:#: ",
        "2020-12-11T19:09:#Z ",
        "Dec 11 19:09:# node07 kernel: ",
        "kern.log:Dec 11 19:09:# n7 app[4711]: ",
        "[1,0]<stderr>:",
        "node-12: cqe ",
    ];
    let behind = |prefixes: &[&str], forms: &[String]| -> Vec<(String, usize)> {
        let pairs = prefixes.iter().flat_map(|prefix| forms.iter().map(move |form| (prefix, form)));
        let join = |(prefix, form): (&&str, &String)| {
            let lines = (19..).zip(form.lines());
            let lines = lines.map(|(n, line)| prefix.replace('#', &n.to_string()) + line + "\r\n");
            (lines.collect(), 0)
        };
        pairs.map(join).collect()
    };
    assert_read([behind(&prefixes, &forms), behind(&stamps, &forms[..12])].concat());
}

#[test]
fn a_line_may_be_wrapped_at_any_column() {
    let line = rows(32, 4, |_| "[71.042311] <mlx4_ib> dump_cqe: CQE contents ".into());
    let wrap = |at| {
        let (head, tail) = line.split_at(at);
        [format!("{head}\n{tail}"), format!("> {head}\n> {tail}")]
    };
    assert_read((line.find("contents").unwrap() + 8..line.len()).flat_map(wrap).map(|it| (it, 0)));
    let other = "[72.0] eth0: 00000001 00000002\n";
    let (at_mark, printable) =
        (line.replace(" contents", "\ncontents"), line.replace("dead", "dead=\n"));
    assert_read([(at_mark.clone(), 0), (printable, 0)]);
    let both = Dump::read(&[&line, other, &at_mark].concat(), Big).unwrap();
    assert_eq!(both.bytes(), entry().repeat(2));
}

#[test]
fn markup_and_escapes_around_a_dump_are_undone() {
    let (line, two) = (bare(32, 4), bare(16, 4));
    let line = line.trim();
    let labelled = |label: fn(usize) -> String| rows(4, 4, |at| label(at / 4));
    let texts = [
        format!("`{line}`"),
        format!("```\n{two}```"),
        format!("the entry is ({line})."),
        format!("I got {line}."),
        format!("cqe=<{line}>"),
        format!("cqe#{line}"),
        format!("cqe：{line}"),
        format!("**{line}**"),
        format!("<pre>{line}</pre>"),
        format!("{line} (from dmesg)"),
        format!("20:{}", bare(32, 1)),
        format!("| {line} |"),
        format!("{line}   <--- this one"),
        format!("entry #3: {line}"),
        format!("$ dmesg | grep 'CQE contents' | tail -1\n{two}"),
        format!(r#"{{"MESSAGE":"CQE contents {line}","PRIORITY":"7"}}"#),
        format!(r#"{{"log":"error:\n{}"}}"#, two.replace('\n', "\\n")),
        format!("app: error:#012{}", two.replace('\n', "#012")),
        two.replace('\n', "<br>").replace(' ', "&nbsp;"),
        two.replace('\n', "^M\n"),
        two.replace('\n', "\r\r\n"),
        two.replace("48", "\x1b[01;31m48\x1b[m"),
        rows(16, 4, |_| "# ".into()),
        rows(16, 4, |_| " * ".into()),
        rows(4, 4, |at| format!("[{at:2x}] ")).replace('\n', " "),
        rows(16, 1, |at| format!("{at:08x}: ")).replace('\n', " "),
        labelled(|index| format!("dw{index}=")).replace('\n', " "),
        labelled(|index| format!("cqe[{index}] = 0x")),
        labelled(|index| format!("word {index} is ")),
    ];
    assert_read(texts.map(|text| (text, 0)));
}

#[test]
fn a_number_that_is_passed_over_but_could_be_a_word_is_told() {
    let (words, bytes) = (bare(32, 4), bare(32, 1));
    assert_read([
        (format!("qpn=00000049 {words}"), 1),
        (format!("wr_id 00000049 {words}"), 1),
        (format!("first 00000049 then {words}"), 1),
        (format!("entry00000049 {words}"), 1),
        (words.replace('\n', " // 00000049 00000050"), 2),
        (format!("len=32 {bytes}"), 1),
        (format!("len 32 {bytes}"), 1),
        (format!("Dec 11 19:09 {bytes}"), 1),
        (rows(16, 1, |_| "19:09 ".into()), 2),
        (format!("cqe=3D00000049 {words}"), 1),
        (format!("node-12 {bytes}"), 1),
        (format!("qpn=00000049\n{words}"), 0),
    ]);
    let shown = text("decode mlx4 cqe", format!("title\nqpn=00000049 {words}"));
    assert!(shown.contains("line 2, column 5") && shown.contains("line 1 has no dump"), "{shown}");
    assert_eq!(object("decode mlx4 cqe", format!("qpn=00000049 {words}"))["skipped_words"], 1);
    assert_refused("decode mlx4 cqe", format!("entry{words}"), "line 1, column 1");
    assert_refused("decode mlx4 cqe", "cqe=0000004g 00000000 00000000", "line 1, column 5");
    assert_refused("decode mlx4 cqe", "00000048 00000000 ... 0000005e", "line 1, column 19");
}

#[test]
fn no_stray_characters_lose_a_word_in_silence() {
    let strays = [
        " ",
        "\n",
        ":",
        "=",
        "-",
        "|",
        ">",
        "<",
        "#",
        "//",
        "*",
        ".",
        "[",
        "]",
        "(",
        ")",
        "\"",
        "x",
        "é",
        "：",
        "\u{200b}",
        "\x1b[",
        "\\n",
        "&gt;",
        "  ",
        "\t",
        "len",
        "cqe",
        "CQE contents",
    ];
    let (dump, mut wrong) = (bare(16, 4), Vec::new());
    for at in [0, 8, 9, 26, 27, 35, 36, 71] {
        for (first, second) in strays.iter().flat_map(|first| strays.map(|second| (first, second)))
        {
            let text = [&dump[..at], first, second, &dump[at..]].concat();
            let is_silent = |it: &Dump| it.skipped_lines() + it.skipped_words() == 0;
            if Dump::read(&text, Big).is_ok_and(|it| it.bytes() != entry() && is_silent(&it)) {
                wrong.push(text);
            }
        }
    }
    assert!(
        wrong.is_empty(),
        "{} such as {:#?}",
        wrong.len(),
        wrong.iter().step_by(wrong.len() / 40 + 1).collect::<Vec<_>>()
    );
}

#[test]
fn an_endless_input_is_refused() {
    let start = super::VERSION_1.lines().next().unwrap();
    for (line, first, filler, cause) in [
        ("decode", "", 0, "give a FAMILY and a WHAT"),
        ("decode", "", b'\n', "give a FAMILY and a WHAT"),
        ("decode", "", b' ', "give a FAMILY and a WHAT"),
        ("decode", "", b'y', "give a FAMILY and a WHAT"),
        ("decode", start, 0, "nothing but zeros or blanks"),
        ("decode", start, b' ', "nothing but zeros or blanks"),
        ("decode mlx4 cqe", "", 0, "1048576"),
        ("decode mlx4 cqe", "", b'0', "16777216"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
        let command = command.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut input, block) = (child.stdin.take().unwrap(), vec![filler; 1 << 20]);
        writeln!(input, "{first}").unwrap();
        let hung_up = (0..32).any(|_| input.write_all(&block).is_err());
        drop(input);
        let errors = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(hung_up && errors.contains(cause), "{line}, {filler}: {errors}");
    }
}
