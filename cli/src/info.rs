//! `bareverbs info`: what a card is, and the state of its ports.

use std::fmt;

use anyhow::Result;
use bareverbs::{Device, DeviceInfo, GidKind, LinkLayer, PortState, Profile};
use bareverbs_model::Fabric;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::cards::{self, Card, Links};
use crate::trace::Trace;

/// The command line of `bareverbs info`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A model, a kernel name (mlx4_0), a GUID, or vfio: and a PCI address
    #[arg(short, long, alias = "ib-dev", default_value = cards::default())]
    device: String,
    #[command(flatten)]
    links: Links,
}

/// The same tree is shown to people and to programs.
#[derive(Debug, Serialize)]
pub struct Report(Value);

macro_rules! fields {
    ($from:expr, $($name:ident),*) => { json!({ $(stringify!($name): $from.$name),* }) };
}

pub fn query(args: &Args) -> Result<Report> {
    describe(&Card::open_with(
        &args.device,
        &Fabric::new(),
        &Trace::default(),
        &args.links.of(Profile::new()),
    )?)
}

pub fn describe(card: &Card) -> Result<Report> {
    let info: &DeviceInfo = card.device.info();
    let ports = (1..=info.ports).map(|number| port(&card.device, number));
    let features = info.features.iter_names().map(|(name, _)| name.to_ascii_lowercase());
    let report = json!({
        "device": card.name,
        "model": card.software().is_some(),
        "family": info.family.to_string(),
        "vendor_id": format!("{:#06x}", info.vendor_id),
        "part_id": format!("{:#06x}", info.part_id),
        "hardware_version": info.hardware_version,
        "firmware_version": info.firmware_version.map(|part| part.to_string()).join("."),
        "node_guid": info.node_guid.to_string(),
        "system_guid": info.system_guid.to_string(),
        "features": features.collect::<Vec<_>>(),
        "limits": fields!(
            info.limits, pds, regions, region_bytes, cqs, cq_capacity, completion_vectors, qps,
            queue_depth, send_sges, recv_sges, reads_out, reads_in, srqs, srq_depth, srq_sges,
            multicast_groups, group_members
        ),
        "ports": ports.collect::<Result<Vec<_>>>()?,
    });
    card.check().map(|()| Report(report))
}

fn port(device: &Device, number: u8) -> Result<Value> {
    let port = device.port(number)?;
    let gids = device.gids(number)?.map(|entry| {
        let entry = entry?;
        let kind = match entry.kind {
            GidKind::InfiniBand => "infiniband",
            GidKind::RoceV1 => "roce_v1",
            GidKind::RoceV2 => "roce_v2",
            _ => "other",
        };
        Ok(json!({ "index": entry.index, "gid": entry.gid.to_string(), "kind": kind }))
    });
    Ok(json!({
        "port": number,
        "state": match port.state {
            PortState::Down => "down",
            PortState::Init => "init",
            PortState::Armed => "armed",
            PortState::Active => "active",
            _ => "other",
        },
        "link_layer": match port.link_layer {
            LinkLayer::InfiniBand => "infiniband",
            LinkLayer::Ethernet => "ethernet",
            _ => "other",
        },
        "max_mtu": port.max_mtu.bytes(),
        "active_mtu": port.active_mtu.bytes(),
        "lid": port.lid.0,
        "lmc": port.lmc,
        "sm_lid": port.sm_lid.0,
        "lanes": port.lanes,
        "lane_mbps": port.lane_mbps,
        "max_message_bytes": port.max_message_bytes,
        "mac": port.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")),
        "gids": gids.collect::<Result<Vec<_>>>()?,
    }))
}

impl Report {
    /// Leaves out what would tell a stranger which card and which network it is.
    pub fn without_addresses(mut self) -> Self {
        let strip = |object: &mut Value| {
            let is_address =
                |name: &str| name.ends_with("_guid") || ["mac", "gids"].contains(&name);
            object
                .as_object_mut()
                .into_iter()
                .for_each(|it| it.retain(|name, _| !is_address(name)));
        };
        self.0["ports"].as_array_mut().into_iter().flatten().for_each(strip);
        strip(&mut self.0);
        let selector = self.0["device"].as_str().and_then(|name| name.parse().ok());
        if let Some(bareverbs_linux::Selector::Guid(_)) = selector {
            self.0["device"] = "(by its GUID)".into();
        }
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_object().map_or(Ok(()), |fields| show(f, 0, fields))
    }
}

/// Prints a field on each line, and what is nested further in.
fn show(f: &mut fmt::Formatter<'_>, indent: usize, fields: &Map<String, Value>) -> fmt::Result {
    const VALUE_COLUMN: usize = 22;
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        let label = format!("{:indent$}{name}:", "");
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if items.iter().all(Value::is_object) {
            writeln!(f, "{label}")?;
            items.iter().filter_map(Value::as_object).try_for_each(|it| show(f, indent + 2, it))?;
        } else {
            let words: Vec<_> = items.iter().map(text).collect();
            writeln!(f, "{label:VALUE_COLUMN$} {}", words.join(" "))?;
        }
    }
    Ok(())
}
