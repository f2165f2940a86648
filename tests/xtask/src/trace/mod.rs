//! `cargo xtask trace`: our driver's firmware commands against Linux's, field by field.
//!
//! Both drivers take a software card through the same life. Each difference must be named in the
//! family's page beside this file, so the explanations there cannot fall behind.

mod bnxt_re;
mod fields;
mod mlx4;
mod mlx5;
mod mthca;
mod ours;

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use bareverbs::mthca::layout::{ArbelSrqContext, TavorSrqContext};
use bareverbs_model::Model;
use clap::{Args as _, FromArgMatches};

use crate::{rig, workspace};
use fields::{Found, Kind, Sent, Trace};

/// A card whose commands are compared.
struct Row {
    model: Model,
    early_firmware: bool,
    /// The rig's check that boots Linux on it, and what the guest then does before it unloads.
    boot: &'static str,
    linux: &'static str,
    take_apart: fn(&Sent<'_>) -> Result<(Kind, Found)>,
    explained: &'static str,
}

const MLX5: Row = Row {
    model: Model::Mlx5,
    early_firmware: false,
    boot: "mlx5",
    linux: "pyverbs mr; pingpong uc; pingpong xsrq -e; rules multicast resize srq-events migration",
    take_apart: mlx5::take_apart,
    explained: include_str!("mlx5.md"),
};
const MLX4: Row = Row {
    model: Model::Mlx4,
    boot: "mlx4",
    linux: "pyverbs mr; pingpong uc; pingpong xsrq -e; rules multicast resize qp-events srq-events migration",
    take_apart: mlx4::take_apart,
    explained: include_str!("mlx4.md"),
    ..MLX5
};
const TAVOR: Row = Row {
    model: Model::MthcaTavor,
    boot: "mthca-tavor",
    linux: "pyverbs mr; pingpong uc; rules multicast resize qp-events srq-events migration",
    take_apart: mthca::take_apart::<TavorSrqContext>,
    explained: include_str!("mthca.md"),
    ..MLX5
};
const ROWS: [Row; 8] = [
    MLX4,
    Row {
        model: Model::Mlx4Roce,
        boot: "mlx4-roce",
        linux: "pingpong uc; pingpong xsrq -e; rules resize",
        explained: concat!(include_str!("mlx4.md"), include_str!("mlx4-roce.md")),
        ..MLX4
    },
    MLX5,
    // Linux cannot use UMR on it, and so creates each region with its pages, as we always do.
    Row { early_firmware: true, boot: "mlx5-early", ..MLX5 },
    Row {
        model: Model::Mlx5Roce,
        boot: "mlx5-roce",
        linux: "pyverbs mr; pingpong uc; pingpong xsrq -e",
        ..MLX5
    },
    TAVOR,
    Row {
        model: Model::MthcaArbel,
        boot: "mthca-arbel",
        take_apart: mthca::take_apart::<ArbelSrqContext>,
        ..TAVOR
    },
    Row {
        model: Model::BnxtRe,
        boot: "bnxt_re",
        linux: "pyverbs mr; rules resize flush",
        take_apart: bnxt_re::take_apart,
        explained: include_str!("bnxt_re.md"),
        ..MLX5
    },
];
/// What the guest does on every card.
const TRAFFIC: &str = "pingpong rc; pingpong ud; pingpong srq -e -q 4 -r 16";
/// How many of a field's values are shown.
const SHOWN: usize = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The cards to compare on [default: all]
    #[arg(value_name = "MODEL")]
    cards: Vec<Model>,
}

pub fn run(args: &Args) -> Result<()> {
    for card in &args.cards {
        ensure!(ROWS.iter().any(|row| row.model == *card), "{card} has no comparison yet");
    }
    let chosen = ROWS.iter().filter(|it| args.cards.is_empty() || args.cards.contains(&it.model));
    let failed: Vec<_> = chosen.filter_map(|row| compare(row).context(row.boot).err()).collect();
    failed.iter().for_each(|error| eprintln!("{error:#}"));
    ensure!(failed.is_empty(), "{} comparisons failed", failed.len());
    Ok(())
}

/// Runs both drivers, prints the differences and checks that each is explained.
fn compare(row: &Row) -> Result<()> {
    let (linux, ours) = (linux(row)?, ours::trace(row)?);
    let mut unexplained = BTreeSet::new();
    let mut report = |name: &str, line: String| {
        println!("{line}");
        if !row.explained.contains(&format!("`{name}`")) {
            unexplained.insert(name.to_owned());
        }
    };
    for (one, other, who) in [(&linux, &ours, "Linux"), (&ours, &linux, "we")] {
        for command in one.0.keys().filter(|command| !other.0.contains_key(*command)) {
            report(command.name, format!("{command}: only {who} sent it"));
        }
    }
    let (mut commands, mut fields, mut same) = (0, 0, 0);
    for (command, our_fields) in &ours.0 {
        let Some(their_fields) = linux.0.get(command) else { continue };
        commands += 1;
        for field in our_fields.keys().chain(their_fields.keys()).collect::<BTreeSet<_>>() {
            let none = BTreeSet::new();
            let [ours, theirs] =
                [our_fields, their_fields].map(|all| all.get(field).unwrap_or(&none));
            fields += 1;
            if !ours.is_empty() && ours.is_subset(theirs) {
                same += 1;
                continue;
            }
            let show = |values: &BTreeSet<String>| {
                values.iter().take(SHOWN).cloned().collect::<Vec<_>>().join(" ")
            };
            // Bits that only Linux sets, in no field of ours, are explained for their whole layout.
            let (layout, name) = field.rsplit_once('.').unwrap_or(("", field));
            let name = if ours.is_empty() && name.starts_with("byte ") { layout } else { name };
            report(
                name,
                format!("{command}: {field}: ours [{}], Linux's [{}]", show(ours), show(theirs)),
            );
        }
    }
    println!(
        "{}: {same} of {fields} fields in {commands} kinds of command have only values that Linux sends too.",
        row.boot
    );
    ensure!(same != 0, "the traces have nothing in common");
    ensure!(unexplained.is_empty(), "the family's page does not explain these: {unexplained:?}");
    Ok(())
}

fn linux(row: &Row) -> Result<Trace> {
    let command = rig::Args::augment_args(clap::Command::new("rig"));
    let (boot, life) = (format!("stable/{}", row.boot), format!("{TRAFFIC}; {}; down", row.linux));
    let matches =
        command.try_get_matches_from(["rig", &format!("{boot}/active"), "--run", &life])?;
    rig::run(&rig::Args::from_arg_matches(&matches)?)?;

    let mut trace = Trace::default();
    for line in
        fs::read_to_string(workspace::target().join(format!("rig/{boot}/commands.jsonl")))?.lines()
    {
        let command: serde_json::Value = serde_json::from_str(line)?;
        let number =
            |key: &str| command[key].as_u64().with_context(|| format!("no {key} in {line}"));
        let text = |key: &str| command[key].as_str().with_context(|| format!("no {key} in {line}"));
        trace.add((row.take_apart)(&Sent {
            opcode: number("opcode")?.try_into()?,
            variant: number("op_modifier")?.try_into()?,
            modifier: number("input_modifier")?.try_into()?,
            input: u64::from_str_radix(text("input")?.trim_start_matches("0x"), 16)?,
            inbox: &hex::decode(text("inbox")?)?,
        })?);
    }
    Ok(trace)
}
