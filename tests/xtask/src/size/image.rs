//! One program of `tests/size`, linked for Cortex-M.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::{Object, ObjectSection, SectionKind};

use crate::{toolchain, workspace};

const TARGET: &str = "thumbv7em-none-eabihf";

/// What the compiler optimises the driver for.
#[derive(Clone, Copy, Debug)]
pub enum Goal {
    Size,
    Speed,
}

pub struct Image {
    pub code: u64,
    /// All else that takes room in flash: messages, tables and vtables.
    pub constants: u64,
    /// Every file that the compiler read for it.
    sources: Vec<PathBuf>,
}

impl Image {
    pub fn build(program: &str, families: &[&str], goal: Goal) -> Result<Self> {
        let (sh, folder) = (workspace::shell()?, workspace::target().join("size"));
        let mut cargo = toolchain::cargo(&sh, "rustc", TARGET, "core")?
            .args(["--release", "--locked", "--manifest-path", "tests/size/Cargo.toml"])
            .args(["--bin", program, "--features", &families.join(","), "--target-dir"])
            .arg(&folder);
        if let Goal::Speed = goal {
            for package in ["bareverbs", "bareverbs-size"] {
                cargo =
                    cargo.arg(format!("--config=profile.release.package.{package}.opt-level=3"));
            }
        }
        // If the image does not link for a panic, this shows one chain of calls that leads to it.
        let outcome = cargo.args(["--", "-Clink-arg=--why-live=*rust_begin_unwind*"]).run();
        outcome
            .with_context(|| format!("`{program}` does not build for {families:?} and {goal:?}"))?;

        let path = folder.join(TARGET).join("release").join(program);
        let bytes = sh.read_binary_file(&path)?;
        let file = object::File::parse(&*bytes)?;
        let size = |kinds: &[SectionKind]| {
            file.sections().filter(|it| kinds.contains(&it.kind())).map(|it| it.size()).sum()
        };
        Ok(Self {
            code: size(&[SectionKind::Text]),
            constants: size(&[
                SectionKind::ReadOnlyData,
                SectionKind::ReadOnlyString,
                SectionKind::Data,
            ]),
            sources: sh
                .read_file(path.with_extension("d"))?
                .split(' ')
                .map(PathBuf::from)
                .collect(),
        })
    }

    /// Those of its sources that are a family's own.
    pub fn sources_of(&self, family: &str) -> Vec<&Path> {
        let folder = Path::new("src/families").join(family);
        let all = self.sources.iter().map(PathBuf::as_path);
        all.filter(|path| path.ancestors().any(|it| it.ends_with(&folder))).collect()
    }
}
