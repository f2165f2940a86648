//! `cargo xtask capture`: Wireshark's dissector reads the model's captures.

mod manager;
mod traffic;

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{Device, GidKind, Profile};
use bareverbs_model::{Fabric, Model};

use crate::debian::{Packages, STABLE, Tree};
use crate::workspace;
use traffic::Packet;

const TSHARK: Packages = Packages { name: "tshark", suite: STABLE, packages: &["tshark"] };

/// What tshark prints of each packet.
const FIELDS: [&str; 6] = [
    "infiniband.bth.opcode",
    "infiniband.bth.destqp",
    "infiniband.bth.psn",
    "frame.protocols",
    "infiniband.grh.sgid",
    "_ws.expert.message",
];

/// One way for two cards to talk.
struct Wire {
    name: &'static str,
    model: Model,
    /// The kind of GID in the packets, if they have any.
    gid: Option<GidKind>,
    ipv4: bool,
    /// The protocols that tshark must find first.
    protocols: &'static str,
}

const fn infiniband(name: &'static str, model: Model, gid: Option<GidKind>) -> Wire {
    Wire { name, model, gid, ipv4: false, protocols: "erf:infiniband" }
}

const fn roce(name: &'static str, gid: GidKind, ipv4: bool, protocols: &'static str) -> Wire {
    Wire { name, model: Model::BnxtRe, gid: Some(gid), ipv4, protocols }
}

const WIRES: [Wire; 13] = [
    infiniband("mlx5", Model::Mlx5, None),
    infiniband("mlx5-grh", Model::Mlx5, Some(GidKind::InfiniBand)),
    infiniband("mlx4", Model::Mlx4, None),
    infiniband("mlx4-grh", Model::Mlx4, Some(GidKind::InfiniBand)),
    infiniband("mthca-tavor", Model::MthcaTavor, None),
    infiniband("mthca-arbel", Model::MthcaArbel, None),
    roce("roce-v1", GidKind::RoceV1, false, "eth:ethertype:infiniband"),
    roce("roce-v2-ipv4", GidKind::RoceV2, true, "eth:ethertype:ip:udp:infiniband"),
    roce("roce-v2-ipv6", GidKind::RoceV2, false, "eth:ethertype:ipv6:udp:infiniband"),
    Wire {
        model: Model::Mlx5Roce,
        ..roce("mlx5-ipv4", GidKind::RoceV2, true, "eth:ethertype:ip:udp:infiniband")
    },
    Wire {
        model: Model::Mlx5Roce,
        ..roce("mlx5-ipv6", GidKind::RoceV2, false, "eth:ethertype:ipv6:udp:infiniband")
    },
    Wire {
        model: Model::Mlx4Roce,
        ..roce("mlx4-v1", GidKind::RoceV1, false, "eth:ethertype:infiniband")
    },
    Wire {
        model: Model::Mlx4Roce,
        ..roce("mlx4-ipv4", GidKind::RoceV2, true, "eth:ethertype:ip:udp:infiniband")
    },
];

pub fn run() -> Result<()> {
    for model in Model::ALL {
        ensure!(WIRES.iter().any(|wire| wire.model == *model), "{model} has no row in `WIRES`");
    }
    let tshark = TSHARK.unpack()?;
    let folder = workspace::target().join("capture");
    fs::create_dir_all(&folder)?;
    for wire in &WIRES {
        let path = folder.join(wire.name).with_extension("pcapng");
        let checked = wire.record(&path).and_then(|posted| {
            wire.compare(&posted, &dissect(&tshark, &path, &FIELDS)?)?;
            Ok(posted)
        });
        let mut posted = checked.with_context(|| path.display().to_string())?;
        let packets = posted.len();
        posted.sort_by_key(|packet| packet.opcode);
        posted.dedup_by_key(|packet| packet.opcode);
        println!(
            "{:<13} tshark agrees on {packets} packets of {} opcodes",
            wire.name,
            posted.len()
        );
    }
    for wire in WIRES.iter().filter(|it| it.gid.is_none_or(|gid| gid == GidKind::RoceV2)) {
        let (path, fabric) = (folder.join(format!("{}-cm.pcapng", wire.name)), Fabric::new());
        let (devices, capture) = (wire.open(&fabric)?, fabric.capture(File::create(&path)?)?);
        let expected = manager::run(&devices)?;
        capture.finish()?;
        let read = dissect(&tshark, &path, &manager::FIELDS)?;
        manager::compare(&expected, &read).with_context(|| path.display().to_string())?;
        println!(
            "{:<13} tshark agrees on {} messages of the connection manager",
            wire.name,
            expected.len()
        );
    }
    Ok(())
}

impl Wire {
    fn open(&self, fabric: &Fabric) -> Result<[Device; 2]> {
        let open = |host: u8| -> Result<Device> {
            let profile = Profile::new().ipv4(self.ipv4.then(|| Ipv4Addr::new(192, 0, 2, host)));
            let device = Device::open_with(fabric.add(self.model)?.host()?, &profile)?;
            device.wait_until_active(1, traffic::PATIENCE)?;
            Ok(device)
        };
        Ok([open(1)?, open(2)?])
    }

    /// Captures the traffic of two cards, and returns the packets that their requests call for.
    fn record(&self, path: &Path) -> Result<Vec<Packet>> {
        let fabric = Fabric::new();
        let devices = self.open(&fabric)?;
        let gid_index = self.gid.map(|kind| {
            let gids = devices[0].gids(1)?.collect::<Result<Vec<_>, _>>()?;
            let is_ipv4 = |gid: bareverbs::Gid| gid.0.starts_with(&[0; 10]);
            let found = gids.iter().find(|it| it.kind == kind && is_ipv4(it.gid) == self.ipv4);
            found.map(|entry| entry.index).context("the port has no such GID")
        });
        let capture = fabric.capture(File::create(path)?)?;
        let posted = traffic::run(&devices, gid_index.transpose()?)?;
        capture.finish()?;
        Ok(posted)
    }

    fn compare(&self, posted: &[Packet], dissected: &str) -> Result<()> {
        let has_grh = matches!(self.gid, Some(GidKind::InfiniBand | GidKind::RoceV1));
        for (number, (line, expected)) in (1..).zip(dissected.lines().zip(posted)) {
            let [opcode, qpn, psn, protocols, sgid, complaint] =
                line.split('\t').collect::<Vec<_>>()[..]
            else {
                bail!("packet {number}: tshark printed {line:?}");
            };
            let read = parse(opcode).zip(parse(qpn)).zip(parse(psn));
            ensure!(
                read == Some(((expected.opcode.into(), expected.qpn), expected.psn))
                    && protocols.starts_with(self.protocols)
                    && sgid.is_empty() != has_grh
                    && complaint.is_empty(),
                "packet {number} should be {expected:?} in {}, but tshark read {line:?}",
                self.protocols
            );
        }
        let (read, expected) = (dissected.lines().count(), posted.len());
        ensure!(read == expected, "tshark read {read} packets, and there should be {expected}");
        Ok(())
    }
}

fn parse(field: &str) -> Option<u32> {
    field.strip_prefix("0x").map_or_else(|| field.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
}

/// A line for each packet, with the `fields` between tabs.
fn dissect(tshark: &Tree, capture: &Path, fields: &[&str]) -> Result<String> {
    let mut command = tshark.command("usr/bin/tshark");
    // An empty home, so that nobody's preferences apply.
    command.env("HOME", capture.with_extension("home")).env_remove("XDG_CONFIG_HOME");
    // RoCE v2 asks for a UDP checksum of zero, even over IPv6.
    command.args(["-o", "udp.ignore_ipv6_zero_checksum:TRUE"]);
    command.args(["-n", "-o", "ip.check_checksum:TRUE", "-T", "fields", "-r"]).arg(capture);
    let output = command.args(fields.iter().flat_map(|field| ["-e", field])).output()?;
    ensure!(output.status.success(), "tshark failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
