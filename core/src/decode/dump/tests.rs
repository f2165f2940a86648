use std::string::{String, ToString};
use std::{format, vec};

use super::*;
use crate::layout::ByteOrder::{Big, Little};

/// What the tools below were given.
fn sample() -> Vec<u8> {
    let mut bytes = vec![0; 71];
    bytes[..12].copy_from_slice(b"\0\0\0\x0aab 0|>\x80\xff");
    bytes[64..].copy_from_slice(b"\x01\x02cafe\x03");
    bytes
}

fn bytes(text: &str) -> Vec<u8> {
    // The card's order must not count where the dump shows its own.
    let [big, little] = [Big, Little].map(|card| Dump::read(text, card).expect(text));
    assert_eq!((&big, big.assumed()), (&little, None), "{text}");
    big.bytes
}

fn refusal(text: &str) -> String {
    Dump::read(text, Big).expect_err(text).to_string()
}

/// `xxd`
const XXD: &str = "\
00000000: 0000 000a 6162 2030 7c3e 80ff 0000 0000  ....ab 0|>......
00000010: 0000 0000 0000 0000 0000 0000 0000 0000  ................
00000020: 0000 0000 0000 0000 0000 0000 0000 0000  ................
00000030: 0000 0000 0000 0000 0000 0000 0000 0000  ................
00000040: 0102 6361 6665 03                        ..cafe.
";

/// `xxd -a -g1`
const XXD_SKIPPING: &str = "\
00000000: 00 00 00 0a 61 62 20 30 7c 3e 80 ff 00 00 00 00  ....ab 0|>......
00000010: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00  ................
*
00000040: 01 02 63 61 66 65 03                             ..cafe.
";

/// `xxd -g4`
const XXD_WORDS: &str = "\
00000000: 0000000a 61622030 7c3e80ff 00000000  ....ab 0|>......
00000010: 00000000 00000000 00000000 00000000  ................
00000020: 00000000 00000000 00000000 00000000  ................
00000030: 00000000 00000000 00000000 00000000  ................
00000040: 01026361 666503                      ..cafe.
";

/// `xxd -e`
const XXD_SWAPPED: &str = "\
00000000: 0a000000 30206261 ff803e7c 00000000  ....ab 0|>......
00000010: 00000000 00000000 00000000 00000000  ................
00000020: 00000000 00000000 00000000 00000000  ................
00000030: 00000000 00000000 00000000 00000000  ................
00000040: 61630201   036566                    ..cafe.
";

/// `xxd -p`
const XXD_PLAIN: &str = "\
0000000a616220307c3e80ff000000000000000000000000000000000000
000000000000000000000000000000000000000000000000000000000000
0000000001026361666503
";

/// `xxd -i -n entry`
const XXD_C: &str = "\
unsigned char entry[] = {
  0x00, 0x00, 0x00, 0x0a, 0x61, 0x62, 0x20, 0x30, 0x7c, 0x3e, 0x80, 0xff,
  0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
  0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
  0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
  0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00,
  0x00, 0x00, 0x00, 0x00, 0x01, 0x02, 0x63, 0x61, 0x66, 0x65, 0x03
};
unsigned int entry_len = 71;
";

/// `hexdump -C`
const HEXDUMP: &str = "\
00000000  00 00 00 0a 61 62 20 30  7c 3e 80 ff 00 00 00 00  |....ab 0|>......|
00000010  00 00 00 00 00 00 00 00  00 00 00 00 00 00 00 00  |................|
*
00000040  01 02 63 61 66 65 03                              |..cafe.|
00000047
";

/// `hexdump`
const HEXDUMP_PLAIN: &str = "\
0000000 0000 0a00 6261 3020 3e7c ff80 0000 0000
0000010 0000 0000 0000 0000 0000 0000 0000 0000
*
0000040 0201 6163 6566 0003
0000047
";

/// `od -v -tx1`
const OD: &str = "\
0000000 00 00 00 0a 61 62 20 30 7c 3e 80 ff 00 00 00 00
0000020 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00
0000040 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00
0000060 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00
0000100 01 02 63 61 66 65 03
0000107
";

/// `od -Ax -tx1z`
const OD_TEXT: &str = "\
000000 00 00 00 0a 61 62 20 30 7c 3e 80 ff 00 00 00 00  >....ab 0|>......<
000010 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00  >................<
*
000040 01 02 63 61 66 65 03                             >..cafe.<
000047
";

#[test]
fn what_tools_print_reads_back_however_it_is_pasted() {
    for text in [XXD, XXD_SKIPPING, XXD_WORDS, XXD_SWAPPED, XXD_PLAIN, XXD_C, HEXDUMP, OD, OD_TEXT]
    {
        let collapsed = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let collapsed: String = collapsed.map(|words| words.join(" ") + "\n").collect();
        let quoted: String = text.lines().map(|line| format!("> {line} \n\n")).collect();
        let titled = format!("\u{feff}$ some command\n{text}");
        for form in [text, &text.replace('\n', "\r\n"), &collapsed, &quoted, &titled] {
            assert_eq!(bytes(form), sample(), "{form}");
        }
    }
}

#[test]
fn the_drivers_logs_are_big_endian_words_behind_any_prefix() {
    let entry = [0, 0, 0, 0x48, 0xde, 0xad, 0xbe, 0xef];
    for prefix in [
        "",
        "[   71.042311] ",
        "<7>[71.042311][ T1234] ",
        "[Fri Dec 11 19:09:11 2020] ",
        "Feb 03 19:09:11 node1234 kernel: [71.042311] ",
        "2020-12-11T19:09:11.000123+00:00 cafe kernel: ",
        "7,1234,71042311,-;",
    ] {
        for lines in [
            &["<mlx4_ib> dump_cqe: CQE contents 00000048 deadbeef"][..],
            &["ib_mthca 0000:ff:1f.7: CQE contents 00000048 deadbeef"],
            &["  [ 0] 00000048", "  [ 4] deadbeef"],
            &["  [00]  00000048 deadbeef"],
            &["cqe: 00000000: 00 00 00 48", "cqe: 00000004: de ad be ef"],
            &["entry00000000: 48000000 efbeadde                    ...H...."],
            &["00 00 00 48 de ad be ef                          ...H...."],
        ] {
            let title = "local QP operation err (QPN 000048, WQE @ 00000a43, CQN 000084, index 3)";
            let log: String =
                [title].iter().chain(lines).map(|it| format!("{prefix}{it}\n")).collect();
            assert_eq!(bytes(&log), entry, "{log}");
            let dump = Dump::read(&log, Big).unwrap();
            assert_eq!((dump.skipped_lines(), dump.first_skipped_line()), (1, Some(1)), "{log}");
        }
    }
}

#[test]
fn bare_words_take_the_cards_order_and_say_so() {
    for text in [
        "0102030a 0000000b",
        "0x0102030A, 0X0000000B,",
        "0102030a\n0000000b\n",
        "{ 0x102030a, 0xb } // two words",
        "[    1.5] 0102030a\n[    1.6] 0000000b",
        "words: 0102030a 0000000b",
    ] {
        let [big, little] = [Big, Little].map(|card| Dump::read(text, card).expect(text));
        assert_eq!((big.bytes(), big.assumed()), (&[1, 2, 3, 10, 0, 0, 0, 11][..], Some(Big)));
        assert_eq!(
            (little.bytes(), little.assumed()),
            (&[10, 3, 2, 1, 11, 0, 0, 0][..], Some(Little))
        );
        assert_eq!(Dump::read_as(text, Little).unwrap().assumed(), None);
    }
    assert_eq!(bytes("00000000 ffffffff"), [0, 0, 0, 0, 255, 255, 255, 255]);
}

#[test]
fn a_whole_log_gives_only_its_completions() {
    let log = "[1.0] pci 0000:ff:1f.7: [15b3:1003] 0x1000 0x2000 and so on\n\
               [2.0] CQE contents 00000048\n00000049 0000004a\n[3.0] Code: 48 89 e5 41 57\n";
    assert_eq!(bytes(log), [0, 0, 0, 0x48, 0, 0, 0, 0x49, 0, 0, 0, 0x4a]);
}

#[test]
fn order_counts_for_a_word_without_its_zeros_and_not_for_a_run_of_bytes() {
    let words = Dump::read("0x7, 0xffffffff", Little).unwrap();
    assert_eq!((&words.bytes()[..4], words.assumed()), (&[7, 0, 0, 0][..], Some(Little)));
    assert_eq!(Dump::read_as(XXD_PLAIN, Little).unwrap().bytes(), sample());
}

#[test]
fn words_behind_offsets_need_their_order_told() {
    let gdb = "0x601040 <ring>:\t0x0a000000\n0x601044 <ring+4>:\t0x02000000\n";
    for text in
        [gdb, "00000000: 0a000000 02000000  ........", "0000000 0000 0a00 0000 0200\n0000008"]
    {
        assert!(refusal(text).ends_with("nothing tells the order of those bytes"), "{text}");
        assert_eq!(Dump::read_as(text, Little).unwrap().bytes(), [0, 0, 0, 10, 0, 0, 0, 2]);
    }
    assert_eq!(Dump::read_as(HEXDUMP_PLAIN, Little).unwrap().bytes(), sample());
}

#[test]
fn nothing_is_lost_without_a_message() {
    for (text, message) in [
        ("", "no hex"),
        ("just some words", "no hex"),
        ("0000000a 0000000b 0000000g", "line 1, column 19: this is not"),
        ("00000001 00000002\n0000000g 0000000b 0000000c", "line 2, column 1: this is not"),
        ("00000001\n0000000g\n00000003", "line 2, column 1: this is not"),
        ("00000001 00000002\n00000003 0000o004", "line 2, column 10: this is not"),
        ("log: 0000000a 000000b 0000000c 0000000d", "line 1, column 15: this is not"),
        ("01 02 03 04\n05 06 0g", "line 2, column 7: this is not"),
        ("0000000a 0000000b 000000c", "line 1: a word has 7 digits, where 8 are due"),
        ("0000000a 0000000b 0c", "line 1: a word has 2 digits, where 8 are due"),
        ("0123456789abcdef012", "a word has 19 digits, where 20 are due"),
        (
            "0000: 01 02\n0004: 03 04",
            "line 2 has the offset 0x4, but the lines before it end at 0x2",
        ),
        ("00000000  01 02\n*\n", "line 2: `*` needs"),
        ("*\n00000010  01 02", "line 1: `*` needs"),
        ("00000000  01 02\n*\n00000007", "line 3 has the offset 0x7"),
        ("0000000 01 02\n*\n0000010", "octal or hex"),
        ("00000000  01 02\n*\nfffffff0", "the dump has more than the 1048576 bytes"),
    ] {
        assert!(refusal(text).contains(message), "{text:?}: {}", refusal(text));
    }
    assert!(refusal(&" ".repeat(Dump::MAX_TEXT + 1)).contains("the text has more than"));
    assert_eq!(bytes("00000000  01 02\n*\n00100000").len(), MAX_BYTES);
}
