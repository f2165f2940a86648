//! The manual's relative links lead to files and headings that exist, and reach every page.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[derive(Default)]
struct Page {
    links: Vec<String>,
    anchors: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (text, mut page) = (fs::read_to_string(path).unwrap(), Self::default());
        let mut heading = String::new();
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => heading.clear(),
                Event::Text(text) | Event::Code(text) => heading.push_str(&text),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&heading)),
                _ => {}
            }
        }
        page
    }
}

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    let is_dropped = |c: char| !c.is_alphanumeric() && !"-_".contains(c);
    heading.to_lowercase().replace(' ', "-").replace(is_dropped, "")
}

#[test]
fn links_resolve_and_reach_every_page() {
    let root = Path::new(ROOT).canonicalize().unwrap();
    let mut unread = vec![root.join("README.md")];
    let mut reached = BTreeSet::from_iter(unread.clone());
    let mut broken = Vec::new();
    while let Some(path) = unread.pop() {
        for link in Page::read(&path).links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = |target: &PathBuf| {
                anchor.is_empty() || Page::read(target).anchors.iter().any(|it| it == anchor)
            };
            let Some(target) = target.canonicalize().ok().filter(has_anchor) else {
                broken.push(format!("{}: {link}", path.display()));
                continue;
            };
            if target.extension().is_some_and(|it| it == "md") && reached.insert(target.clone()) {
                unread.push(target);
            }
        }
    }
    assert!(broken.is_empty(), "these links lead nowhere: {broken:#?}");

    let pages = format!("{}/docs/**/*.md", glob::Pattern::escape(root.to_str().unwrap()));
    let pages: BTreeSet<_> = glob::glob(&pages).unwrap().map(Result::unwrap).collect();
    let orphans: Vec<_> = pages.difference(&reached).collect();
    assert!(orphans.is_empty(), "no link from the README leads to {orphans:#?}");
}
