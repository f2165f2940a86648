//! Our connection manager against librdmacm's programs, under Linux's driver and under our own.

use crate::rig::plan::{Boot, CLI, Check, LIBRARY, Program, check};

const PEER: Program = Program {
    name: "cm-peer",
    cargo: &["build", "--workspace", crate::workspace::AS_FOR_TESTS, "--bin=cm-peer"],
};

const CONNECTED: &[&str] = &["rping", "ucmatose", "rdma_server"];
const ALL: &[&str] = &["rping", "ucmatose", "rdma_server", "udaddy"];

/// What befalls packets. `udaddy` would wait for ever for a datagram that is lost.
const UNTIDY: &[&str] =
    &["--fault", "packet-duplication,rate=5%", "--fault", "packet-reordering,rate=5%"];
const LOSSY: &[&str] = &["--fault", "packet-loss,rate=3%"];

/// `how` is as `cm_stock` has it.
fn checks(how: &str, programs: &[&str]) -> Vec<Check> {
    let one = |program| Check {
        programs: vec![PEER, CLI],
        ..check(&format!("{how}/{program}"), &format!("cm_stock {how} {program}"))
    };
    programs.iter().map(one).collect()
}

/// Stock programs on our librdmacm, over the kernel's manager.
fn c_calls() -> Vec<Check> {
    vec![Check { programs: vec![CLI, LIBRARY], ..check("c-calls", "c_calls cm") }]
}

/// The examples of `bareverbs-tokio`. Their clients run under `prefix`.
fn streams(prefix: &str) -> Vec<Check> {
    macro_rules! examples {
        ($($name:literal),*) => {
            [$(Program { name: $name, cargo: &["build", "--workspace", concat!("--example=", $name)] }),*]
        };
    }
    let one = |program: Program| Check {
        programs: vec![program],
        ..check(&format!("streams/{}", program.name), &format!("streams {} {prefix}", program.name))
    };
    examples!("pipe", "kv", "grpc").map(one).into()
}

/// The boots that are made from one of a family's own, if that is of a sort that suits.
pub fn boots(boot: &Boot) -> Vec<Boot> {
    let with = |name: String, faults: &[&'static str], checks: &[Vec<Check>]| Boot {
        name,
        iommu: !boot.cards.is_empty(),
        serve_flags: [&boot.serve_flags[..], faults].concat(),
        checks: checks.concat(),
        ..boot.clone()
    };
    if let Some(card) = boot.name.strip_suffix("-vfio-opensm") {
        let untidy = [
            checks("loopback", &[ALL, &["ourselves", "commands"]].concat()),
            checks("loopback-gid", &["ucmatose", "ourselves"]),
            streams(""),
            c_calls(),
            checks("vfio-via", ALL),
            checks("vfio-gid", &["ucmatose"]),
        ];
        let lossy = [
            checks("loopback-gid", &["ucmatose"]),
            checks("vfio-via", CONNECTED),
            checks("vfio-gid", &["ucmatose"]),
        ];
        let mut boots = vec![
            with(format!("{card}-cm"), UNTIDY, &untidy),
            with(format!("{card}-cm-loss"), LOSSY, &lossy),
        ];
        boots
            .iter_mut()
            .flat_map(|boot| &mut boot.checks)
            .for_each(|it| it.variables.push(("OPENSM", "1")));
        boots
    } else if let Some(card) = boot.name.strip_suffix("-wire") {
        let untidy = [
            checks("far", &[ALL, &["ourselves", "commands"]].concat()),
            streams("far"),
            checks("far-ipv6", &["rping", "udaddy"]),
            checks("vfio", &[ALL, &["commands"]].concat()),
            ["ipv6", "global", "vlan", "gateway"]
                .map(|it| checks(&format!("vfio-{it}"), &["rping"]))
                .concat(),
        ];
        let lossy = [checks("far", CONNECTED), checks("vfio", CONNECTED)];
        let mut untidy = with(format!("{card}-cm"), UNTIDY, &untidy);
        if card == "mlx4-roce" {
            // Its two ends share a network namespace, where the route to each address starts at the
            // other card. These find a card, or check a request, by that route.
            let by_route = ["far/ourselves", "far/commands", "streams/", "far-ipv6/"];
            untidy.checks.retain(|check| !by_route.iter().any(|it| check.name.starts_with(it)));
        }
        vec![untidy, with(format!("{card}-cm-loss"), LOSSY, &lossy)]
    } else if ["mlx4-roce", "mlx5-roce", "bnxt_re"].contains(&boot.name.as_str()) {
        // Our own driver has the second card, and the stock driver the first.
        vec![with(format!("{}-two-drivers", boot.name), UNTIDY, &[checks("vfio", ALL)])]
    } else if boot.cards.is_empty() && boot.name == boot.family {
        vec![with(
            format!("{}-cm", boot.name),
            &[],
            &[checks("loopback", &[ALL, &["ourselves"]].concat()), streams(""), c_calls()],
        )]
    } else {
        Vec::new()
    }
}
