//! `cargo xtask trace`: our mlx4 driver's firmware commands against Linux's, field by field.
//!
//! Both drivers take a software card through the same life. Each difference must be named in
//! `differences.md`, so the explanations there cannot fall behind.

mod fields;
mod ours;

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use clap::{Args as _, FromArgMatches};

use crate::{rig, workspace};
use fields::Trace;

const EXPLAINED: &str = include_str!("differences.md");
/// What the guest does between loading and unloading its drivers.
const LINUX: &str = "pingpong rc; pingpong uc; pingpong ud; pingpong srq -e -q 4 -r 16; \
                     pingpong xsrq -e; \
                     rules multicast resize qp-events srq-events migration; pyverbs mr; down";
/// How many of a field's values are shown.
const SHOWN: usize = 4;

/// Runs both drivers, prints the differences and checks that each is explained.
pub fn run() -> Result<()> {
    let (linux, ours) = (linux()?, ours::trace()?);
    let mut unexplained = BTreeSet::new();
    let mut report = |name: &str, line: String| {
        println!("{line}");
        if !EXPLAINED.contains(&format!("`{name}`")) {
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
            let name = field.rsplit('.').next().unwrap_or(field);
            report(
                name,
                format!("{command}: {field}: ours [{}], Linux's [{}]", show(ours), show(theirs)),
            );
        }
    }
    println!(
        "{same} of {fields} fields in {commands} kinds of command have only values that Linux sends too."
    );
    ensure!(same != 0, "the traces have nothing in common");
    ensure!(unexplained.is_empty(), "differences.md does not explain these: {unexplained:?}");
    Ok(())
}

fn linux() -> Result<Trace> {
    let command = rig::Args::augment_args(clap::Command::new("rig"));
    let matches = command.try_get_matches_from(["rig", "stable/mlx4/active", "--run", LINUX])?;
    rig::run(&rig::Args::from_arg_matches(&matches)?)?;

    let mut trace = Trace::default();
    for line in
        fs::read_to_string(workspace::target().join("rig/stable/mlx4/commands.jsonl"))?.lines()
    {
        let command: serde_json::Value = serde_json::from_str(line)?;
        let number =
            |key: &str| command[key].as_u64().with_context(|| format!("no {key} in {line}"));
        let text = |key: &str| command[key].as_str().with_context(|| format!("no {key} in {line}"));
        trace.add(fields::Sent {
            opcode: number("opcode")?.try_into()?,
            variant: number("op_modifier")?.try_into()?,
            modifier: number("input_modifier")?.try_into()?,
            input: u64::from_str_radix(text("input")?.trim_start_matches("0x"), 16)?,
            inbox: &hex::decode(text("inbox")?)?,
        });
    }
    Ok(trace)
}
