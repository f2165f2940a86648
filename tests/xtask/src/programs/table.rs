//! The checks. Each is a function in `tests/programs/checks.sh`.

use super::release::Release::{self, Bookworm, Latest, Trixie};

#[derive(Clone, Debug)]
pub struct Check {
    pub release: Release,
    pub words: String,
    /// For `bareverbs run`.
    pub flags: Vec<&'static str>,
    /// It needs the packages that take long to fetch.
    pub is_large: bool,
    pub is_quick: bool,
    /// How much the capture must show, for a program that could go round the fabric.
    pub least_bytes: u64,
    pub seconds: u32,
}

impl Check {
    pub fn name(&self) -> String {
        let words = self
            .words
            .split(' ')
            .take(if self.words.starts_with("pyverbs") { 2 } else { 5 })
            .chain(self.flags.iter().copied());
        let words: Vec<_> =
            words.map(|it| it.trim_start_matches('-').replace([':', ',', '%', '='], "")).collect();
        format!("{}/{}", self.release.name(), words.join("-"))
    }
}

const QUICK: &[&str] = &[
    "bookworm/pingpong-rc",
    "bookworm/perftest-ib_write_bw-R",
    "trixie/devinfo",
    "trixie/pingpong-ud",
    "trixie/pingpong-srq",
    "trixie/perftest-ib_send_lat",
    "trixie/ping-fault-packet-lossrate3",
    "trixie/addy",
    "latest/synchronous-localhost",
    "latest/payload-rc",
];

/// The groups of rdma-core's own tests that need no vendor's library and no raw Ethernet.
const PYVERBS: &str = "addr atomic cq cq_events cqex device fork mr odp parent_domain pd qp qpex relaxed_ordering shared_pd srq";

pub fn all() -> Vec<Check> {
    let check = |release, words: &str| Check {
        release,
        words: words.into(),
        flags: Vec::new(),
        is_large: false,
        is_quick: false,
        least_bytes: 0,
        seconds: 40,
    };
    let mut all = Vec::new();
    let connected = [
        "ping",
        "ping -q",
        "matose",
        "matose -m",
        "addy",
        "multicast",
        "synchronous 127.0.0.1",
        "synchronous localhost",
    ];
    let pingpongs =
        ["rc", "rc -e", "uc", "ud", "srq", "srq -e", "xsrq"].map(|it| format!("pingpong {it}"));
    for release in [Bookworm, Trixie, Latest] {
        let small = ["devinfo", "pingpong rc -N", "pingpong rc -t"]
            .into_iter()
            .chain(pingpongs.iter().map(|it| &**it))
            .chain(connected);
        all.extend(small.map(|it| check(release, it)));
    }
    for release in [Bookworm, Trixie] {
        for tool in ["send", "write", "read", "atomic"]
            .iter()
            .flat_map(|it| ["lat", "bw"].map(|what| format!("ib_{it}_{what}")))
        {
            all.extend(["", " -R"].map(|how| check(release, &format!("perftest {tool}{how}"))));
        }
        let more = [
            "ib_send_bw -c UC",
            "ib_send_bw -c UD",
            "ib_send_lat -c UD -R",
            "ib_write_bw -c XRC",
            "ib_send_bw -e -q 4",
            "ib_write_bw -b -l 8",
        ];
        all.extend(more.map(|it| check(release, &format!("perftest {it}"))));

        let large = |words: &str, least_bytes| Check {
            is_large: true,
            least_bytes,
            seconds: if words.starts_with("pyverbs") { 300 } else { 40 },
            ..check(release, words)
        };
        all.extend(
            ["write", "read", "send"].map(|verb| large(&format!("storage {verb}"), 4 << 20)),
        );
        all.push(large("storage send unchecked", 0));
        all.push(large("quick_perf rc_bw rc_lat ud_lat rc_rdma_write_poll_lat", 0));
        all.extend(["fabric verbs msg", "fabric verbs;ofi_rxm rdm"].map(|it| large(it, 100 << 16)));
        all.extend(
            ["tag_bw", "ucp_put_bw", "ucp_get"]
                .map(|test| large(&format!("ucx {test}"), 100 << 16)),
        );
        all.push(large("mpi", 32 << 20));
        if release == Trixie {
            all.push(large(&format!("pyverbs ours-mlx4 {PYVERBS} rdmacm"), 0));
        }
    }
    for words in ["ping", "matose", "pingpong rc", "perftest ib_read_bw -R"] {
        all.push(Check { flags: vec!["--fault", "packet-loss,rate=3%"], ..check(Trixie, words) });
    }
    for card in [
        "model:mlx5",
        "model:mlx5-roce",
        "model:mlx4-roce",
        "model:bnxt_re",
        "model:mthca-arbel",
        "model:mthca-tavor",
    ] {
        let words = ["pingpong rc -e", "pingpong ud", "perftest ib_write_bw", "ping", "addy"];
        all.extend(words.map(|it| Check { flags: vec!["-d", card], ..check(Trixie, it) }));
    }
    for card in ["model:mlx5-roce", "model:mlx4-roce", "model:bnxt_re"] {
        let words = ["pingpong rc -g 3", "pingpong ud -g 3", "perftest ib_write_bw -R"];
        all.extend(words.map(|it| Check { flags: vec!["-d", card], ..check(Trixie, it) }));
    }
    all.extend(["rc", "uc", "ud", "xrc"].map(|it| check(Latest, &format!("payload {it}"))));
    let rules =
        ["inline", "multicast", "resize", "overrun", "flush", "qp-events", "srq-events", "chains"];
    all.extend(rules.map(|it| check(Latest, &format!("rules {it}"))));
    let promises = [
        "threads",
        "refusals no.opcode.99",
        "unmapped not.mapped",
        "forked forked.this.one",
        "foreign_key another.protection.domain",
        "short_receive too.short",
        "destroyed still.in.use has.been.destroyed",
        "channels",
        "abort_batch",
        "unattended",
        "many_objects",
        "rejected nobody.listens private.data",
        "peer_exits",
        "exit_in_handler",
        "peer_killed did.not.answer",
        "many_connections",
    ];
    all.extend(promises.map(|it| Check {
        is_quick: !it.starts_with("many"),
        ..check(Latest, &format!("promise {it}"))
    }));
    all.iter_mut().for_each(|it| it.is_quick |= QUICK.contains(&&*it.name()));
    all
}
