//! `bareverbs devices`: what `--device` can name.

use std::fmt;

use anyhow::Result;
use bareverbs_model::{Model, Personality};
use serde::Serialize;

use crate::output::printable;

#[derive(Debug, Serialize)]
pub struct Report {
    devices: Vec<Entry>,
}

#[derive(Debug, Default, Serialize)]
struct Entry {
    name: String,
    model: bool,
    via: String,
    description: String,
    guid: Option<String>,
    pci_address: Option<String>,
    problem: Option<String>,
}

/// Lists the real cards and then the models. It opens none of them.
pub fn list() -> Result<Report> {
    let mut devices = Vec::new();
    #[cfg(target_os = "linux")]
    devices.extend(bareverbs_linux::devices()?.iter().map(Entry::real));
    devices.extend((crate::cards::default() == crate::cards::SHARED).then(|| Entry {
        name: crate::cards::SHARED.into(),
        model: true,
        via: "model".into(),
        description: "a card on the fabric of `bareverbs run`".into(),
        ..Entry::default()
    }));
    let models = Model::ALL.iter().map(|it| (it.name(), it.description().into()));
    let like =
        |it: &Personality| (it.name, format!("{}, with a real card's figures", it.description));
    devices.extend(models.chain(Personality::ALL.iter().map(like)).map(|(name, description)| {
        Entry {
            name: name.into(),
            model: true,
            via: "model".into(),
            description,
            ..Entry::default()
        }
    }));
    Ok(Report { devices })
}

#[cfg(target_os = "linux")]
impl Entry {
    fn real(card: &bareverbs_linux::Card) -> Self {
        let words = [
            card.family().map(|family| family.to_string()),
            card.pci_id().map(|(vendor, device)| format!("PCI {vendor:04x}:{device:04x}")),
            card.driver().map(|driver| format!("bound to {driver}")),
        ];
        Self {
            name: card.name().into(),
            model: false,
            via: card.via().to_string(),
            description: words.into_iter().flatten().collect::<Vec<_>>().join(", "),
            guid: card.guid().map(|guid| guid.to_string()),
            pci_address: card.pci_address().map(|address| address.to_string()),
            problem: card.problem().map(ToString::to_string),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.devices.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
        writeln!(f, "{:width$}  {:6}  {:19}  CARD", "DEVICE", "VIA", "NODE GUID")?;
        for Entry { name, via, guid, description, problem, .. } in &self.devices {
            let guid = guid.as_deref().unwrap_or("-");
            writeln!(
                f,
                "{}",
                printable(&format!("{name:width$}  {via:6}  {guid:19}  {description}"))
            )?;
            if let Some(problem) = problem {
                writeln!(f, "{:width$}  unusable: {}", "", printable(problem))?;
            }
        }
        Ok(())
    }
}
