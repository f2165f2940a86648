//! Compares our library's symbols and layouts with rdma-core's.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, SymbolIndex};
use xshell::cmd;

use super::release::Release;
use crate::{rdma_core, workspace};

/// The symbols that a new program can link to, each with its version. Vendors' private ones have none.
fn exports(library: &Path) -> Result<BTreeSet<(String, String)>> {
    let bytes = fs::read(library)?;
    let file = ElfFile64::<Endianness>::parse(&*bytes)?;
    let (endian, symbols, mut found) =
        (file.endian(), file.elf_dynamic_symbol_table(), BTreeSet::new());
    let versions = file.elf_section_table().versions(endian, &*bytes)?.unwrap_or_default();
    for (index, symbol) in symbols.iter().enumerate().filter(|it| it.1.is_definition(endian)) {
        let (name, index) = (
            symbols.symbol_name(endian, symbol)?,
            versions.version_index(endian, SymbolIndex(index)),
        );
        let version = versions
            .version(index)?
            .map(|it| String::from_utf8_lossy(it.name()))
            .filter(|it| !it.contains("PRIVATE"));
        if !index.is_hidden() {
            found.insert((
                String::from_utf8_lossy(name).into_owned(),
                version.unwrap_or_default().into_owned(),
            ));
        }
    }
    Ok(found)
}

pub fn check(library: &Path) -> Result<()> {
    let ours = exports(library)?;
    for release in [Release::Bookworm, Release::Trixie, Release::Latest] {
        let folder = release.prepare(false)?.tree.join(if release == Release::Latest {
            "lib"
        } else {
            "usr/lib/x86_64-linux-gnu"
        });
        let mut theirs = exports(&folder.join("libibverbs.so.1"))?;
        theirs.extend(exports(&folder.join("librdmacm.so.1"))?);
        let missing: Vec<_> = theirs.difference(&ours).collect();
        ensure!(missing.is_empty(), "we lack these symbols of {}: {missing:?}", release.name());
        println!("ok   we have all {} symbols of {}", theirs.len(), release.name());
    }
    let (sh, cargo, headers) =
        (workspace::shell()?, env!("CARGO"), rdma_core::fetch()?.join("include"));
    let said = cmd!(
        sh,
        "{cargo} test --quiet --workspace --lib -- --ignored --nocapture every_layout_and_number"
    )
    .env("CPATH", headers)
    .read()?;
    let agreed = said.lines().find(|it| it.ends_with("facts agree"));
    ensure!(agreed.is_some(), "the layouts were not compared");
    println!("ok   {} with the headers", agreed.unwrap_or_default());
    Ok(())
}
