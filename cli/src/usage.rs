//! Says on one line what is wrong with a command line.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// The flags of perftest that `bench` lacks, from its `perftest_parameters.c`.
const PERFTEST: &[(char, &str)] = &[
    ('A', "atomic_type"),
    ('b', "bidirectional"),
    ('C', "report-cycles"),
    ('e', "events"),
    ('H', "report-histogram"),
    ('I', "inline_size"),
    ('L', "hop_limit"),
    ('M', "MGID"),
    ('O', "dualport"),
    ('o', "outs"),
    ('Q', "cq-mod"),
    ('r', "rx-depth"),
    ('T', "tos"),
    ('U', "report-unsorted"),
    ('u', "qp-timeout"),
    ('W', "report-counters"),
    ('w', "limit_bw"),
    ('X', "vector"),
    ('y', "limit_msgrate"),
    ('z', "comm_rdma_cm"),
];

/// The flags of `ibv_rc_pingpong` that `pingpong` lacks, from rdma-core's `rc_pingpong.c`.
const STOCK_PINGPONG: &[(char, &str)] =
    &[('j', "dm"), ('N', "new_send"), ('O', "iodp"), ('o', "odp"), ('P', "prefetch"), ('t', "ts")];

/// `command` is the first argument that is no flag.
pub fn explain(error: &clap::Error, command: &str) -> String {
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
        && let Some(name) = stock_name(command, flag)
    {
        return format!(
            "error: `bareverbs {command}` does not support {name}; --help lists the flags that it takes"
        );
    }
    let text = error.to_string();
    let is_footer = |line: &str| line.starts_with("Usage:") || line.starts_with("For more");
    // clap's tip to put `--` before a flag would make it a host's name or a file's.
    let is_kept = |line: &&str| !line.is_empty() && !line.starts_with("tip: to pass");
    let lines = text.lines().take_while(|line| !is_footer(line)).map(str::trim);
    lines.filter(is_kept).collect::<Vec<_>>().join(" ")
}

/// Names a flag that the stock tool for `command` has.
fn stock_name(command: &str, flag: &str) -> Option<String> {
    let (tool, flags) = match command {
        "rping" if flag == "-q" => return Some("the stock tool's '-q'".into()),
        "bench" => ("perftest", PERFTEST),
        "pingpong" => ("ibv_rc_pingpong", STOCK_PINGPONG),
        _ => return None,
    };
    let spellings = flags.iter().map(|(short, long)| (format!("-{short}"), format!("--{long}")));
    let (short, long) =
        spellings.into_iter().find(|(short, long)| flag == short || flag == long)?;
    Some(format!("{tool}'s '{short}' ('{long}')"))
}
