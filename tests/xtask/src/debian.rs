//! Fetches Debian packages and unpacks them under `target/downloads`.
//!
//! Nothing is installed and no package script runs, so none of this needs root. Several checkouts
//! can share the folder through a symbolic link: a lock keeps them apart.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::workspace;

/// The release before [`STABLE`]. Guests run only its kernel.
pub const OLD_STABLE: &str = "bookworm";
/// The release that guests run.
pub const STABLE: &str = "trixie";
/// Newer programs for that release. Its QEMU is the first with a vfio-user client.
pub const BACKPORTS: &str = "trixie-backports";

const MIRROR_SETTING: &str = "BAREVERBS_DEBIAN_MIRROR";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Some amd64 packages that are unpacked into one tree, with all that they depend on.
#[derive(Debug, Hash)]
pub struct Packages {
    /// Names the tree's folder.
    pub name: &'static str,
    /// The suite to prefer: [`STABLE`] or [`BACKPORTS`].
    pub suite: &'static str,
    pub packages: &'static [&'static str],
}

/// An unpacked tree.
#[derive(Debug)]
pub struct Tree(PathBuf);

impl Packages {
    /// Returns the tree, fetching it first unless an earlier run did.
    pub fn unpack(&self) -> Result<Tree> {
        let Self { name, suite, packages } = *self;
        let tree = cached(name, self, |sh, tree| {
            eprintln!("Fetching {} from Debian {suite}", packages.join(" "));
            let apt = Apt::update(sh, suite)?;
            let install = ["install", "--download-only", "--no-install-recommends", "-t", suite];
            apt.get().args(install).args(packages).read()?;
            apt.extract(tree)
        });
        tree.map(Tree)
    }
}

/// Unpacks today's versions of the packages that `package` brings in and whose names start with
/// `prefix`. The mirror is asked once a day, and a version is fetched once.
pub fn unpack_current(name: &str, suite: &str, package: &str, prefix: &str) -> Result<Tree> {
    const DAY: u64 = 24 * 60 * 60;
    let today = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() / DAY;
    let answer = cached("versions", &(suite, package, prefix, today), |sh, folder| {
        let install = ["install", "--simulate", "--no-install-recommends", "-t", suite, package];
        let steps = Apt::update(sh, suite)?.get().args(install).read()?;
        let versions: Vec<_> = (steps.lines())
            .filter_map(|step| step.strip_prefix("Inst ")?.split_once(" ("))
            .filter(|(name, _)| name.starts_with(prefix))
            .filter_map(|(name, rest)| Some(format!("{name}={}", rest.split_once(' ')?.0)))
            .collect();
        ensure!(!versions.is_empty(), "apt would install no {prefix}* for {package}");
        Ok(sh.write_file(folder.join("list"), versions.join(" "))?)
    })?;
    let versions = fs::read_to_string(answer.join("list"))?;
    let tree = cached(name, &versions, |sh, tree| {
        eprintln!("Fetching {versions} from Debian {suite}");
        let apt = Apt::update(sh, suite)?;
        {
            let _in_archives = sh.push_dir(apt.archives());
            apt.get().arg("download").args(versions.split(' ')).read()?;
        }
        apt.extract(tree)
    });
    tree.map(Tree)
}

impl Tree {
    /// The tree's top folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Runs one of the tree's programs on the tree's own loader and libraries, not the host's.
    pub fn command(&self, program: &str) -> Command {
        let libraries = self.0.join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(libraries).arg(self.0.join(program));
        command
    }
}

/// The folder for `name` and `key`, which `fill` makes if it is missing. It appears whole or not
/// at all, so an interrupted run leaves nothing that the next one would trust.
pub fn cached(
    name: &str,
    key: &impl Hash,
    fill: impl FnOnce(&Shell, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let downloads = downloads()?;
    let folder = downloads.join(format!("{name}-{:08x}", hasher.finish() as u32));
    if folder.exists() {
        return Ok(folder);
    }
    let _lock = lock()?;
    if !folder.exists() {
        let sh = Shell::new()?;
        let partial = downloads.join("partial");
        sh.remove_path(&partial)?;
        sh.create_dir(&partial)?;
        fill(&sh, &partial).with_context(|| format!("cannot prepare {name}"))?;
        fs::rename(&partial, &folder)?;
    }
    Ok(folder)
}

/// Waits until nobody else is fetching, and keeps them out until the file is dropped.
pub fn lock() -> Result<File> {
    let lock = File::create(downloads()?.join("lock"))?;
    lock.lock()?;
    Ok(lock)
}

/// The folder that holds all that is fetched.
pub fn downloads() -> Result<PathBuf> {
    let folder = workspace::target().join("downloads");
    fs::create_dir_all(&folder)?;
    Ok(folder.canonicalize()?)
}

/// `apt-get` with a state of its own, in which nothing is installed.
struct Apt<'a> {
    sh: &'a Shell,
    state: PathBuf,
}

impl<'a> Apt<'a> {
    /// Reads the lists of `suite`, and of those that go with it.
    fn update(sh: &'a Shell, suite: &str) -> Result<Self> {
        let suites: &[_] = if suite == OLD_STABLE { &[OLD_STABLE] } else { &[STABLE, BACKPORTS] };
        let apt = Self { sh, state: downloads()?.join(format!("apt-{}", suites[0])) };
        let origin = format!("[arch=amd64 signed-by={KEYRING}] {}", mirror(sh)?);
        let sources = suites.iter().map(|suite| format!("deb {origin} {suite} main\n"));
        sh.write_file(apt.state.join("sources.list"), sources.collect::<String>())?;
        sh.create_dir(apt.state.join("lists/partial"))?;
        sh.remove_path(apt.archives())?;
        sh.create_dir(apt.archives().join("partial"))?;
        apt.get().args(["update", "--error-on=any"]).read()?;
        Ok(apt)
    }

    fn archives(&self) -> PathBuf {
        self.state.join("archives")
    }

    /// Unpacks the packages that have been downloaded into `tree`, and deletes them.
    fn extract(&self, tree: &Path) -> Result<()> {
        for file in self.sh.read_dir(self.archives())? {
            if file.extension().is_some_and(|extension| extension == "deb") {
                cmd!(self.sh, "dpkg-deb --extract {file} {tree}").quiet().run()?;
            }
        }
        Ok(self.sh.remove_path(self.archives())?)
    }

    fn get(&self) -> Cmd<'a> {
        let state = self.state.display();
        let settings = [
            format!("Dir::Etc::SourceList={state}/sources.list"),
            format!("Dir::State::Lists={state}/lists"),
            format!("Dir::Cache={state}"),
            "Dir::Etc::SourceParts=-".into(),
            "Dir::State::status=/dev/null".into(),
            "Debug::NoLocking=1".into(),
            "APT::Architecture=amd64".into(),
            "APT::Architectures=amd64".into(),
            "Acquire::Languages=none".into(),
            "Acquire::Retries=3".into(),
        ];
        let settings = settings.iter().flat_map(|setting| ["-o", setting]);
        let no_hooks = workspace::root().join("tests/xtask/apt.conf");
        cmd!(self.sh, "apt-get -qq -c {no_hooks} {settings...}").quiet()
    }
}

/// The Debian mirror: the one in the setting, or else the one that this machine uses.
fn mirror(sh: &Shell) -> Result<String> {
    if let Ok(mirror) = sh.var(MIRROR_SETTING) {
        return Ok(mirror);
    }
    let known = cmd!(sh, "apt-get indextargets --no-release-info --format '$(REPO_URI)'")
        .read()
        .context("fetching Debian packages needs apt-get and dpkg-deb")?;
    known.lines().find(|uri| uri.ends_with("/debian/")).map(String::from).with_context(|| {
        format!("apt knows no Debian mirror: set {MIRROR_SETTING} to the address of one")
    })
}
