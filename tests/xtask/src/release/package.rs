//! `cargo xtask package`: uses the packages and the repository as a newcomer would.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace;

const CARGO: &str = env!("CARGO");
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// What the README's example needs.
const NEEDED: [&str; 2] = ["bareverbs", "bareverbs-model"];

pub fn run() -> Result<()> {
    let sh = workspace::shell()?;
    let example = readme_example(&sh)?;
    let (outside, built) = (sh.create_temp_dir()?, workspace::target().join("outside"));
    let outside = outside.path();
    sh.set_var("CARGO_TARGET_DIR", &built);
    sh.set_var("CARGO_PROFILE_DEV_DEBUG", "false");

    let packages = unpack(&sh, &built, outside)?;
    let patch = |(name, folder): &(String, PathBuf)| {
        format!("--config=patch.crates-io.{name}.path={:?}", folder.display())
    };
    let patches: Vec<_> = packages.iter().map(patch).collect();
    run_example(&sh, &outside.join("from-packages"), &example, &format!("{VERSION:?}"), &patches)?;
    for (name, folder) in &packages {
        let _inside = sh.push_dir(folder);
        ensure!(sh.read_file("LICENSE-MIT")?.contains("Permission"), "{name} has no licence");
        let patches = &patches;
        // A patch that this package does not use is only a warning.
        cmd!(sh, "{CARGO} check --quiet {patches...}").quiet().run()?;
        println!("ok   {name} builds from its package");
    }

    let url = format!("file://{}", workspace::root().display());
    let commit = cmd!(sh, "git rev-parse HEAD").read()?;
    let source = format!("{{ git = {url:?}, rev = {commit:?} }}");
    run_example(&sh, &outside.join("from-git"), &example, &source, &[])?;
    sh.change_dir(outside);
    cmd!(sh, "{CARGO} install --quiet --debug --root . --git {url} --rev {commit} bareverbs-cli")
        .quiet()
        .run()?;
    let program = outside.join("bin/bareverbs");
    cmd!(sh, "{program} pingpong").read()?;
    let maps = cmd!(sh, "{program} run -- cat /proc/self/maps").read()?;
    ensure!(maps.contains("bin/libbareverbs"), "`run` does not load the installed C libraries");
    let script = cmd!(sh, "{program} completions bash").read()?;
    let complete = "COMP_WORDS=(bareverbs ping) COMP_CWORD=1; _bareverbs bareverbs ping bareverbs";
    let offered =
        cmd!(sh, "bash").stdin(format!("{script}\n{complete}; echo $COMPREPLY")).read()?;
    ensure!(offered == "pingpong", "bash completes `ping` as {offered:?}");
    println!(
        "ok   the command installs from git, runs, brings its C libraries, and completes in bash"
    );
    Ok(())
}

fn readme_example(sh: &Shell) -> Result<String> {
    let readme = sh.read_file("README.md")?;
    let block = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
    Ok(block.context("the README has no example")?.0.into())
}

/// Packages every crate that is published, and returns each one's name and unpacked folder.
fn unpack(sh: &Shell, built: &Path, into: &Path) -> Result<Vec<(String, PathBuf)>> {
    let metadata = cmd!(sh, "{CARGO} metadata --no-deps --format-version 1").read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let all = metadata["packages"].as_array().into_iter().flatten();
    let names: Vec<_> =
        all.filter(|it| it["publish"].is_null()).filter_map(|it| it["name"].as_str()).collect();
    let chosen = names.iter().flat_map(|name| ["-p", name]);
    cmd!(sh, "{CARGO} package --quiet --no-verify --allow-dirty {chosen...}").quiet().run()?;
    let unpack = |name: &&str| {
        let archive = built.join(format!("package/{name}-{VERSION}.crate"));
        cmd!(sh, "tar -xf {archive} -C {into}").quiet().run()?;
        Ok((name.to_string(), into.join(format!("{name}-{VERSION}"))))
    };
    names.iter().map(unpack).collect()
}

/// Runs `example` in a new crate, whose dependencies come from `source`.
fn run_example(
    sh: &Shell,
    folder: &Path,
    example: &str,
    source: &str,
    flags: &[String],
) -> Result<()> {
    let needed: String = NEEDED.map(|name| format!("{name} = {source}\n")).concat();
    let manifest =
        format!("[package]\nname = \"user\"\nedition = \"2024\"\n[dependencies]\n{needed}");
    sh.write_file(folder.join("Cargo.toml"), manifest)?;
    sh.write_file(folder.join("src/main.rs"), example)?;
    let _inside = sh.push_dir(folder);
    cmd!(sh, "{CARGO} run --quiet {flags...}").quiet().run()?;
    println!("ok   the README's example runs with bareverbs = {source}");
    Ok(())
}
