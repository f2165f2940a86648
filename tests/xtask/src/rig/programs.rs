//! Our own programs that guests run.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::plan::{Boot, CLI, Program};
use crate::workspace;

/// The programs of some boots, each built once, before the first guest starts.
#[derive(Debug)]
pub struct Programs(HashMap<Program, PathBuf>);

impl Programs {
    pub fn build(boots: &[Boot], release: bool) -> Result<Self> {
        let profile: &[&str] = if release { &["--release"] } else { &[] };
        let mut built = HashMap::new();
        for program in boots.iter().flat_map(needed_by) {
            if let Entry::Vacant(entry) = built.entry(program) {
                entry.insert(workspace::build(&[program.cargo, profile].concat())?);
            }
        }
        Ok(Self(built))
    }

    /// The name and the file of each that `boot` needs.
    pub fn of(&self, boot: &Boot) -> impl Iterator<Item = (&str, &Path)> {
        let needed = self.0.iter().filter(|(program, _)| needed_by(boot).any(|it| it == **program));
        needed.map(|(program, file)| (program.name, file.as_path()))
    }
}

/// The command also serves the cards.
fn needed_by(boot: &Boot) -> impl Iterator<Item = Program> {
    let in_guest = boot.checks.iter().flat_map(|check| check.programs.iter().copied());
    in_guest.chain((!boot.cards.is_empty()).then_some(CLI))
}
