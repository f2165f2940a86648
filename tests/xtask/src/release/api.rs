//! `cargo xtask api`: compares all that is public with the listings in `tests/api`.
//!
//! The cards' hardware layouts outnumber the verbs, so each family's are listed apart, in `layouts`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bareverbs::Family;
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::rig::plan::CLI;
use crate::workspace;

const LIBRARIES: [&str; 6] = [
    "bareverbs",
    "bareverbs-linux",
    "bareverbs-hermit",
    "bareverbs-model",
    "bareverbs-tests",
    "bareverbs-tokio",
];

/// Traits that the compiler implements, and that say nothing of what a program may do.
const INCIDENTAL: [&str; 6] =
    ["Freeze", "Unpin", "UnsafeUnpin", "StructuralPartialEq", "RefUnwindSafe", "UnwindSafe"];

/// Together they print every member but those of `serve`, which its own tests read.
const JSON_RUNS: [&str; 7] = [
    "devices",
    "info",
    "pingpong -n 1 --fault packet-loss,nth=99",
    "bench -n 1 -s 8 --fault packet-loss,nth=99",
    "selftest a_bad_local_key --fault packet-loss,nth=99",
    "decode mlx4 cqe",
    "decode cli/tests/decode/version-1.jsonl",
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Write the listings instead
    #[arg(long)]
    bless: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let sh = workspace::shell()?;
    let (cargo, folder) = (env!("CARGO"), workspace::target().join("api"));
    let packages = LIBRARIES.iter().flat_map(|name| ["-p", name]);
    cmd!(sh, "{cargo} doc --quiet --no-deps --all-features {packages...} --target-dir {folder}")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", "-Dwarnings -Zunstable-options --output-format=json")
        .quiet()
        .run()?;

    let program = workspace::build(CLI.cargo)?;
    let command = [flags(&sh, &program)?, members(&sh, &program)?].concat();
    let mut differences = compare(&sh, "command", &command, args.bless)?;
    let mut unmet = sh.read_dir(sh.create_dir("tests/api/layouts")?)?;
    for name in LIBRARIES {
        let json = folder.join("doc").join(name.replace('-', "_")).with_extension("json");
        let mut listings = BTreeMap::<_, Vec<_>>::new();
        for line in [features(&sh, name)?, items(&json)?].concat() {
            let layouts = layouts_of(&line).map(|family| format!("layouts/{family}"));
            listings.entry(layouts.unwrap_or(name.into())).or_default().push(line);
        }
        for (listing, lines) in listings {
            differences += compare(&sh, &listing, &lines, args.bless)?;
            unmet.retain(|path| path.file_stem() != Path::new(&listing).file_name());
        }
    }
    ensure!(unmet.is_empty(), "nothing that these list is public any more: {unmet:?}");
    ensure!(
        differences == 0,
        "{differences} lines of the public API differ. A line that has gone breaks programs; \
         `cargo xtask api --bless` accepts the change"
    );
    println!("The public API is as listed.");
    Ok(())
}

/// The family among whose hardware layouts the item of `line` is. Its path is the line's first.
fn layouts_of(line: &str) -> Option<Family> {
    let (_, path) = line.split_once("bareverbs::")?;
    let (module, _) = path.split_once("::layout")?;
    Family::ALL.iter().copied().find(|family| family.name() == module)
}

/// A line for each item, and one for each type that lists the traits that it implements.
fn items(json: &Path) -> Result<Vec<String>> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let (mut lines, mut traits) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    let mut implementations = HashSet::new();
    for item in api.items() {
        let line = item.to_string();
        if let Some((name, owner)) = line.split_once(" for ").filter(|_| line.contains("impl")) {
            implementations.insert(item.id());
            let name = shorten(name, 0).replace("impl ", "");
            // What a layout turns into, such as its bytes, is no part of the verbs.
            let is_from_layout = layouts_of(&line).is_some() && !owner.contains("::");
            if !is_from_layout
                && !INCIDENTAL.contains(&name.rsplit([' ', '!']).next().unwrap_or_default())
            {
                traits.entry(shorten(owner, 1)).or_default().push(name);
            }
        } else if line.starts_with("pub type")
            || !item.parent_id().is_some_and(|id| implementations.contains(&id))
        {
            // A block's heading says something only if it has bounds.
            lines.extend(
                (!line.starts_with("impl ") || line.contains('<')).then(|| shorten(&line, 1)),
            );
        }
    }
    lines.extend(traits.iter().map(|(owner, names)| format!("{owner}: {}", names.join(", "))));
    Ok(lines)
}

/// Takes the modules out of each path but the first `kept`.
fn shorten(line: &str, mut kept: usize) -> String {
    let is_in_path = |it: char| it.is_alphanumeric() || "_:".contains(it);
    let pieces = line.split_inclusive(|it| !is_in_path(it)).map(|mut piece| {
        if piece.contains("::") && kept != 0 {
            kept -= 1;
            return piece;
        }
        while let Some((module, rest)) = piece.split_once("::")
            && module.starts_with(char::is_lowercase)
        {
            piece = rest;
        }
        piece
    });
    pieces.collect()
}

fn features(sh: &Shell, name: &str) -> Result<Vec<String>> {
    let cargo = env!("CARGO");
    let metadata = cmd!(sh, "{cargo} metadata --no-deps --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let tables =
        packages.filter(|it| it["name"] == name).filter_map(|it| it["features"].as_object());
    Ok(tables.flatten().map(|(feature, _)| format!("feature {feature}")).collect())
}

/// A line for each flag of each subcommand, as its help gives them.
fn flags(sh: &Shell, program: &Path) -> Result<Vec<String>> {
    let help = cmd!(sh, "{program} -h").read()?;
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let mut lines = Vec::new();
    for command in rows.map_while(|row| row.split_whitespace().next()).filter(|&it| it != "help") {
        let help = cmd!(sh, "{program} {command} -h").read()?;
        let rows = help.lines().map(str::trim).filter(|row| row.starts_with('-'));
        let flags = rows.filter_map(|row| row.split("  ").next());
        lines.extend(flags.map(|flag| format!("bareverbs {command} {flag}")));
    }
    Ok(lines)
}

/// A line for each member of the JSON that the commands print.
fn members(sh: &Shell, program: &Path) -> Result<Vec<String>> {
    fn walk(path: &str, value: &Value, lines: &mut BTreeSet<String>) {
        for item in value.as_array().into_iter().flatten() {
            walk(&format!("{path}[]"), item, lines);
        }
        for (name, member) in value.as_object().into_iter().flatten() {
            // A card's fields are data, and are listed with their layouts.
            let name = if path.ends_with(".fields") { "*" } else { name };
            let path = format!("{path}.{name}");
            walk(&path, member, lines);
            lines.insert(path);
        }
    }
    let (mut lines, folder) = (BTreeSet::new(), sh.create_temp_dir()?);
    let input = folder.path().join("input");
    sh.write_file(&input, "00".repeat(32))?;
    for run in JSON_RUNS {
        let words: Vec<_> = run.split(' ').collect();
        let command = words[0];
        // Most commands read no input, and may end before a pipe has taken it.
        let mut run = Command::from(cmd!(sh, "{program} {words...} --json"));
        let output = run.stdin(File::open(&input)?).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "{run:?} ended with {}", output.status);
        for line in str::from_utf8(&output.stdout)?.lines() {
            walk(&format!("bareverbs {command} --json "), &serde_json::from_str(line)?, &mut lines);
        }
    }
    Ok(Vec::from_iter(lines))
}

/// Prints the lines that differ from the listing, and returns how many there are.
fn compare(sh: &Shell, name: &str, lines: &[String], bless: bool) -> Result<usize> {
    let path = format!("tests/api/{name}.txt");
    if bless {
        sh.write_file(&path, lines.join("\n") + "\n")?;
    }
    let listing = sh.read_file(&path)?;
    let listed: BTreeSet<_> = listing.lines().collect();
    let found: BTreeSet<_> = lines.iter().map(String::as_str).collect();
    listed.difference(&found).for_each(|line| println!("- {line}"));
    found.difference(&listed).for_each(|line| println!("+ {line}"));
    Ok(listed.symmetric_difference(&found).count())
}
