//! `selftest --like`: a software card with the figures in a report.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::decode::{self, Part};
use bareverbs::trace::{Event, Reader, Timeline};
use bareverbs::{Family, LinkLayer};
use bareverbs_model::{CardSpec, Figure, Model};
use encoding_rs_io::DecodeReaderBytes;
use serde_json::Value;

use super::{FORMAT, VERSION};

/// A report has a few MiB.
const MOST_BYTES: u64 = 64 << 20;

/// What a report's owner ran.
#[derive(Debug)]
pub struct Like {
    pub card: CardSpec,
    pub port: u8,
    pub has_peer: bool,
}

/// The fields in a trace's replies, as `Layout.FIELD`, each with all its values in order.
type Answers = BTreeMap<String, Vec<u64>>;

impl Like {
    pub fn read(path: &Path) -> Result<Self> {
        Self::of(&load(path).with_context(|| format!("cannot read {path:?}"))?)
            .with_context(|| format!("cannot use {path:?}"))
    }

    fn of(report: &Value) -> Result<Self> {
        let ((identity, mut answers), card) = (replay(&report["trace"])?, &report["card"]);
        let number =
            |text: &Value| u16::from_str_radix(text.as_str()?.trim_start_matches("0x"), 16).ok();
        let told =
            card["family"].as_str().and_then(|it| it.parse().ok()).zip(number(&card["part_id"]));
        let (family, device) =
            identity.or(told).context("it names no card of a family that we know")?;
        // A kernel also drives cards that our own driver would refuse by their number.
        answers.extend(identity.map(|_| (Figure::DEVICE.into(), vec![device.into()])));
        let version = card["firmware_version"]
            .as_str()
            .unwrap_or_default()
            .split('.')
            .filter_map(|it| it.parse().ok());
        for (part, value) in ["MAJOR", "MINOR", "SUBMINOR"].into_iter().zip(version) {
            answers.extend(
                ["QueryFirmware", "Versions"]
                    .map(|layout| (format!("{layout}.{part}"), vec![value])),
            );
        }

        let links = links(card, &answers);
        let model = model(family, device, links.contains(&LinkLayer::Ethernet))?;
        let figure =
            |most: &Figure| Some(Figure::new(most.name(), *answers.get(most.name())?.last()?));
        let figures = model.figures().iter().filter_map(figure).collect::<Vec<_>>().leak();
        let cables = [0, 1].map(|index| *links.get(index).unwrap_or(&LinkLayer::Ethernet));
        let card = CardSpec::new(model)
            .ports(links.len().clamp(1, 2) as u8)
            .cables(cables)
            .figures(figures);
        let port = report["port"].as_u64().and_then(|it| it.try_into().ok()).unwrap_or(1);
        Ok(Self { card, port, has_peer: report["selftest"]["peer"].is_object() })
    }
}

fn load(path: &Path) -> Result<Value> {
    let mut text = String::new();
    DecodeReaderBytes::new(File::open(path)?).take(MOST_BYTES + 1).read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= MOST_BYTES,
        "it has more than {MOST_BYTES} bytes, which no report has"
    );
    let not_ours = "it is not a whole file from `bareverbs selftest --report`";
    let report: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).context(not_ours)?;
    ensure!(report["format"] == FORMAT, not_ours);
    let version = report["version"].as_u64().context(not_ours)?;
    ensure!(version <= VERSION, "it has version {version}, and this release reads up to {VERSION}");
    Ok(report)
}

/// The card's family and device number, and what it answered.
fn replay(trace: &Value) -> Result<(Option<(Family, u16)>, Answers)> {
    let (mut reader, mut timeline, mut identity, mut answers) =
        (Reader::new(), Timeline::new(), None, Answers::new());
    for line in trace.as_array().into_iter().flatten().map(|it| format!("{it}\n")) {
        let Some(record) = reader
            .read(line.as_bytes())
            .map_err(|it| anyhow::anyhow!("its trace is damaged: {it}"))?
        else {
            continue;
        };
        let step = timeline.explain(&record);
        match record.event {
            Event::Identity { family, device, .. } => identity = family.map(|it| (it, device)),
            Event::Reply { status: 0, message, mailbox, .. }
                if !message.is_empty() || !mailbox.is_empty() =>
            {
                step.parts().iter().for_each(|part| note(part, &mut answers));
            }
            _ => {}
        }
    }
    Ok((identity, answers))
}

fn note(part: &Part<'_>, answers: &mut Answers) {
    for field in part.fields() {
        let value = match field.value() {
            decode::Value::Flag(set) => set.into(),
            decode::Value::Number(number) | decode::Value::Code(number, _) => number,
            decode::Value::Layout(nested) => {
                note(&nested, answers);
                continue;
            }
            _ => continue,
        };
        answers.entry(format!("{}.{}", part.name(), field.name())).or_default().push(value);
    }
}

/// Each port's link layer: as the card had it, or if that never opened, as its own settings would.
fn links(card: &Value, answers: &Answers) -> Vec<LinkLayer> {
    let layer = |is_ethernet| if is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
    if let Some(ports) = card["ports"].as_array() {
        return ports.iter().map(|port| layer(port["link_layer"] == "ethernet")).collect();
    }
    let said = |name: &str, index: usize| {
        answers.get(name).and_then(|it| it.get(index).copied()).unwrap_or(0)
    };
    let is_ethernet = |port| {
        let can = |name: &str| said(&format!("QueryPort.{name}"), port) != 0;
        said("Capabilities.IS_ETHERNET", 0) != 0
            || can("ETHERNET") && (can("PREFERS_ETHERNET") || !can("INFINIBAND"))
    };
    (0..said("QueryDevice.PORTS", 0).clamp(1, 2) as usize)
        .map(|port| layer(is_ethernet(port)))
        .collect()
}

fn model(family: Family, device: u16, has_ethernet: bool) -> Result<Model> {
    use bareverbs::mthca::layout::{PCI_VENDOR, Variant};

    Ok(match (family, has_ethernet) {
        (Family::Mlx4, false) => Model::Mlx4,
        (Family::Mlx4, true) => Model::Mlx4Roce,
        (Family::Mlx5, false) => Model::Mlx5,
        (Family::Mlx5, true) => Model::Mlx5Roce,
        (Family::Mthca, _) if Variant::of(PCI_VENDOR, device) == Some(Variant::Tavor) => {
            Model::MthcaTavor
        }
        (Family::Mthca, _) => Model::MthcaArbel,
        (Family::BnxtRe, _) => Model::BnxtRe,
        _ => bail!("there is no model of the family {family}"),
    })
}
