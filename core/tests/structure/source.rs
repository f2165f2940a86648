//! A crate's source files as tokens, without comments, documentation and unit tests.

use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};

pub struct Source {
    /// Its path from the folder that was read, such as `verbs/qp/mod.rs`.
    pub path: String,
    pub tokens: Vec<TokenTree>,
}

/// Every Rust file under `folder`, but for those named `tests.rs` or in a folder `tests`.
pub fn read(folder: &str) -> Vec<Source> {
    let (root, mut sources) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), Vec::new());
    let mut pending = vec![root.clone()];
    while let Some(path) = pending.pop() {
        if path.is_dir() && !path.ends_with("tests") {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs") {
            let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
            sources.push(Source::new(name, &fs::read_to_string(&path).unwrap()));
        }
    }
    assert!(!sources.is_empty(), "{folder} has no sources");
    sources
}

impl Source {
    pub fn new(path: &str, text: &str) -> Self {
        Self { path: path.into(), tokens: code(text.parse().unwrap()) }
    }
}

fn code(stream: TokenStream) -> Vec<TokenTree> {
    let (mut tokens, mut kept) = (stream.into_iter(), Vec::new());
    while let Some(token) = tokens.next() {
        let TokenTree::Group(group) = token else {
            kept.push(token);
            continue;
        };
        let text = (group.delimiter() == Delimiter::Bracket).then(|| group.stream().to_string());
        match text.unwrap_or_default().replace(' ', "") {
            text if text.starts_with("doc=") => {}
            // The item ends with its body or with a semicolon.
            text if text == "cfg(test)" || text.starts_with("cfg(all(test,") => {
                tokens.find(|token| match token {
                    TokenTree::Group(body) => body.delimiter() == Delimiter::Brace,
                    other => other.to_string() == ";",
                });
            }
            _ => {
                let inside = code(group.stream()).into_iter().collect();
                kept.push(Group::new(group.delimiter(), inside).into());
            }
        }
    }
    kept
}

/// What a group holds. Any other token holds nothing.
pub fn inside(token: &TokenTree) -> Vec<TokenTree> {
    match token {
        TokenTree::Group(group) => group.stream().into_iter().collect(),
        _ => Vec::new(),
    }
}

/// Whether the token at `index` is that word or sign.
pub fn is(tokens: &[TokenTree], index: usize, text: &str) -> bool {
    tokens.get(index).is_some_and(|it| !matches!(it, TokenTree::Group(_)) && it.to_string() == text)
}
