//! Imports between a crate's layers run one way.

use std::collections::HashMap;

use proc_macro2::TokenTree;

use crate::source::{self, Source, inside, is};

/// Top to bottom. A module may import from its own row and from those below. The longest match
/// counts, and `*` is any module.
pub type Layers = &'static [&'static [&'static str]];

const LAYERS: Layers = &[
    // The tools. A family's own, and its raw commands, are among them.
    &[
        "connect",
        "exchange",
        "trace",
        "decode",
        "open",
        "sizing",
        "hal::conformance",
        "families::*::decode",
        "families::*::trace",
        "families::*::timeline",
        "families::*::firmware::raw",
    ],
    &["verbs", "raw"],
    &["families::*"],
    &["families::hcr"],
    &["families::mellanox"],
    &["mad"],
    &["driver", "queue"],
    // What the table generates. The enums of rings and control paths are the backend's types.
    &["backend", "families"],
    &["memory"],
    &["pci", "sync"],
    &["types", "error", "profile"],
    &["hal"],
    &["ids", "layout", "logging", "Family"],
];

type Path = Vec<String>;

fn split(text: &str, separator: &str) -> Path {
    text.split(separator).map(String::from).collect()
}

/// The table, and each family's implementation of its trait, join all the layers.
fn may_import_anything(file: &str) -> bool {
    let path = split(file, "/");
    let is_row = path.len() == 3 && path[0] == "families" && path[2] == "mod.rs";
    is_row || ["lib.rs", "main.rs", "families/mod.rs"].contains(&file)
}

/// A module's or an item's row of `layers`.
fn layer(layers: Layers, path: &[String]) -> usize {
    let is_folder = |it: &str| {
        ["hcr", "mellanox"].contains(&it) || bareverbs::Family::ALL.iter().any(|f| f.name() == it)
    };
    let fits = |pattern: &Path| {
        pattern.len() <= path.len()
            && pattern.iter().zip(path).all(|(a, b)| a == b || a == "*" && is_folder(b))
    };
    let rows = layers.iter().enumerate();
    let patterns = rows.flat_map(|(row, all)| all.iter().map(move |it| (split(it, "::"), row)));
    let best = patterns.filter(|it| fits(&it.0)).max_by_key(|(pattern, row)| (pattern.len(), *row));
    best.unwrap_or_else(|| panic!("{} is in no layer", path.join("::"))).1
}

/// The paths of the use tree, or the one plain path, that `tokens` start with.
fn tree(tokens: &[TokenTree], mut prefix: Path) -> Vec<Path> {
    match tokens.first() {
        Some(TokenTree::Ident(name)) => {
            prefix.push(name.to_string());
            let goes_on = is(tokens, 1, ":") && is(tokens, 2, ":");
            if goes_on { tree(&tokens[3..], prefix) } else { vec![prefix] }
        }
        Some(group @ TokenTree::Group(_)) => inside(group)
            .split(|token| token.to_string() == ",")
            .filter(|branch| !branch.is_empty())
            .flat_map(|branch| tree(branch, prefix.clone()))
            .collect(),
        _ => vec![prefix],
    }
}

/// Every path in `module` that starts with `crate` or `super`, from the crate's root.
fn imports(tokens: &[TokenTree], module: &[String]) -> Vec<Path> {
    let mut found = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let before = |back, text| is(tokens, at.wrapping_sub(back), text);
        let is_start = !(before(1, "in") || before(1, ":") && before(2, ":"));
        if is_start && is(tokens, at + 1, ":") && (before(0, "crate") || before(0, "super")) {
            for path in tree(&tokens[at..], Vec::new()) {
                let up = path.iter().take_while(|it| *it == "super").count();
                let base = if up == 0 { &[] } else { &module[..module.len() - up] };
                found.push([base, &path[up.max(1)..]].concat());
            }
        }
        let inner = before(2, "mod").then(|| tokens[at - 1].to_string());
        found.extend(imports(&inside(token), &[module, inner.as_slice()].concat()));
    }
    found
}

/// The paths of the `use` items among `tokens`.
fn uses(tokens: &[TokenTree]) -> Vec<Path> {
    let starts = (0..tokens.len()).filter(|&at| is(tokens, at, "use"));
    starts.flat_map(|at| tree(&tokens[at + 1..], Vec::new())).collect()
}

/// For each name that the crate's root re-exports, the module that it comes from.
fn root_names(sources: &[Source]) -> HashMap<String, String> {
    let file = |path: &str| &sources.iter().find(|it| it.path == path).unwrap().tokens;
    let mut paths = uses(file("lib.rs"));
    for module in ["types", "verbs"] {
        let tokens = file(&format!("{module}/mod.rs"));
        let at =
            (0..tokens.len()).find(|&at| is(tokens, at, "mod") && is(tokens, at + 1, "public"));
        let public = uses(&inside(&tokens[at.unwrap() + 2]));
        paths.extend(public.into_iter().map(|path| [vec![module.into()], path].concat()));
    }
    paths.extend(["layout::layouts", "layout::codes"].map(|it| split(it, "::")));
    paths.into_iter().map(|path| (path[path.len() - 1].clone(), path[0].clone())).collect()
}

fn upward(layers: Layers, sources: &[Source], root_names: &HashMap<String, String>) -> Vec<String> {
    let mut found = Vec::new();
    for Source { path: file, tokens } in sources.iter().filter(|it| !may_import_anything(&it.path))
    {
        let module = split(file.trim_end_matches(".rs").trim_end_matches("/mod"), "/");
        for mut path in imports(tokens, &module).into_iter().filter(|path| !path.is_empty()) {
            if let Some(owner) = root_names.get(&path[0]) {
                path.insert(0, owner.clone());
            }
            if layer(layers, &path) < layer(layers, &module) {
                found.push(format!("{file}: {}", path.join("::")));
            }
        }
    }
    found
}

/// Checks a crate whose `lib.rs`, if it has one, re-exports each item by name.
#[track_caller]
pub fn assert_one_way(sources: &[Source], layers: Layers) {
    let paths = sources.iter().filter(|it| it.path == "lib.rs").flat_map(|it| uses(&it.tokens));
    let root_names = paths.map(|path| (path[path.len() - 1].clone(), path[0].clone())).collect();
    let found = upward(layers, sources, &root_names);
    assert!(found.is_empty(), "these imports run upward:\n{}", found.join("\n"));
}

#[test]
fn no_module_imports_from_a_layer_above_its_own() {
    let sources = source::read("src");
    let found = upward(LAYERS, &sources, &root_names(&sources));
    assert!(found.is_empty(), "these imports run upward:\n{}", found.join("\n"));
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let text = "use crate::{Device, Qpn, decode::{self}, families::{dispatch, mlx4}};
        pub(in crate::verbs) fn f(_: super::trace::Window, _: super::icm::Table) {}";
    let sources = [Source::new("families/hcr/a.rs", text)];
    assert_eq!(
        upward(LAYERS, &sources, &root_names(&source::read("src"))),
        ["verbs::Device", "decode::self", "families::mlx4", "families::hcr::trace::Window"]
            .map(|path| format!("families/hcr/a.rs: {path}"))
    );
}
