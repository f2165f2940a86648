//! `cargo xtask caller`: what a line that posts or polls adds to the function that it is in.
//!
//! Each line is compiled in a short function and in one with twenty more of it. The difference
//! leaves out what a program pays only once.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};
use xshell::{Shell, cmd};

use crate::workspace;

/// The most bytes that one line may add.
const LIMIT: Cost = Cost { code: 1024, stack: 512 };
const SECONDS_TARGET: f64 = 3.0;
const FEW: u64 = 4;
const MORE: u64 = 20;

/// Optimisation levels, as the caller's and the core's.
const MIXES: [&str; 6] = ["0/0", "3/0", "0/1", "0/3", "3/3", "z/z"];

/// Each line's name and text. `DATA` stands for its memory, and `ID` for its number.
const LINES: [(&str, &str); 11] = [
    ("send", "qp.post_send(Request::send(DATA).id(ID))?"),
    ("inline", "qp.post_send(Request::send(bytes).id(ID))?"),
    ("write", "qp.post_send(Request::write(DATA, remote).id(ID))?"),
    ("immediate", "qp.post_send(Request::write_with_immediate(DATA, remote, ID))?"),
    ("read", "qp.post_send(Request::read(DATA, remote).id(ID))?"),
    ("atomic", "qp.post_send(Request::compare_swap(DATA, remote, 0, ID))?"),
    ("datagram", "ud.post_send(Request::datagram(DATA, address.to(Qpn(ID), 1)))?"),
    ("post_sends", "qp.post_sends(&mut *requests)?"),
    ("post_recv", "qp.post_recv(ID, DATA)?"),
    ("poll", "if let Some(completion) = cq.poll()? { each(completion) }"),
    ("poll_into", "found += cq.poll_into(batch)?"),
];

/// A batch's loop is compiled for its iterator and may be inlined, so this line is only reported.
const UNLIMITED: &str = "post_sends";

/// Each level's name, its type, and how a request gets its memory.
const LEVELS: [(&str, &str, &str); 2] =
    [("safe", "Safe", "pool.take()?"), ("raw", "raw::Raw", "sge")];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The caller's optimisation level and the core's [default: all]
    #[arg(value_name = "MIX", value_parser = MIXES)]
    mixes: Vec<String>,
    /// Measure only these lines
    #[arg(long = "line", value_name = "LINE", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(LINES.map(|line| line.0)))]
    lines: Vec<String>,
    /// Measure the core of another checkout
    #[arg(long, value_name = "DIR")]
    checkout: Option<PathBuf>,
}

/// In bytes.
#[derive(Clone, Copy)]
struct Cost {
    code: u64,
    stack: u64,
}

/// The source of a function that has these lines.
fn function<'a>(
    name: &str,
    (_, level, data): (&str, &str, &str),
    lines: impl Iterator<Item = &'a str>,
) -> String {
    let mut source = format!(
        "#[unsafe(no_mangle)]
pub unsafe fn {name}<'a>(
    (qp, ud): (&mut QueuePair<Reliable, {level}>, &mut QueuePair<Datagram, {level}>),
    (cq, batch): (&mut Cq<{level}>, &mut Completions<16, {level}>),
    (pool, sge, bytes, remote, address): (&mut Pool, raw::Sge, &[u8], Remote, &AddressHandle),
    requests: &mut std::vec::Drain<'_, Request<'a, Reliable, {level}>>,
    each: fn(<{level} as Level>::Completion),
) -> Result<usize> {{
    let mut found = 0;
"
    );
    for (id, line) in lines.enumerate() {
        _ = writeln!(source, "    {};", line.replace("DATA", data).replace("ID", &id.to_string()));
    }
    source + "    Ok(found)\n}\n"
}

/// The core, ready for callers to be compiled against.
struct Core {
    folder: PathBuf,
    library: PathBuf,
}

impl Core {
    /// A caller is compiled against the core's metadata alone, so no code is generated for the core.
    fn build(sh: &Shell, checkout: &Path, level: &str) -> Result<Self> {
        let (cargo, folder) = (env!("CARGO"), checkout.join("target/caller"));
        // Level 1 is what a debug build gives its dependencies.
        let assertions = ["0", "1"].contains(&level);
        let level = if level == "z" { "'z'" } else { level };
        // Through the profile, so that a build script sees what it would in a user's build.
        let settings = [format!("opt-level={level}"), format!("debug-assertions={assertions}")];
        let settings = settings.map(|it| format!("--config=profile.dev.package.bareverbs.{it}"));
        cmd!(sh, "{cargo} rustc --quiet --lib --manifest-path {checkout}/core/Cargo.toml --target-dir {folder} {settings...} -- -Zno-codegen")
            .quiet()
            .envs([("RUSTC_BOOTSTRAP", "bareverbs"), ("CARGO_INCREMENTAL", "0")])
            .run()?;
        Ok(Self { library: folder.join("debug/libbareverbs.rlib"), folder })
    }

    /// Returns the object file. It stays in `target/caller` with its source, for `objdump`.
    fn compile(&self, sh: &Shell, name: &str, level: &str, functions: &str) -> Result<Vec<u8>> {
        let Self { folder, library } = self;
        let [source, object] = ["rs", "o"].map(|it| folder.join(name).with_extension(it));
        sh.write_file(&source, format!("use bareverbs::*;\n{functions}"))?;
        let rustc = Path::new(env!("CARGO")).with_file_name("rustc");
        cmd!(sh, "{rustc} {source} --edition=2024 --crate-type=lib --emit=obj -o {object} -Awarnings -Copt-level={level} -Zemit-stack-sizes --extern bareverbs={library} -L {folder}/debug/deps")
            .quiet()
            .env("RUSTC_BOOTSTRAP", "1")
            .run()?;
        Ok(sh.read_binary_file(object)?)
    }
}

/// The size and the frame of the function that is so named.
fn cost(file: &object::File<'_>, name: &str) -> Result<Cost> {
    let function = file.symbol_by_name(name).with_context(|| format!("{name} was not compiled"))?;
    // Each function has a section of its own, and a record of its frame that starts with its address.
    let is_its_own = |record: &object::Section<'_, '_>| {
        record.relocations().any(|(_, relocation)| {
            matches!(relocation.target(), RelocationTarget::Symbol(index)
                if file.symbol_by_index(index).is_ok_and(|it| it.section() == function.section()))
        })
    };
    let record = file.sections().filter(|it| it.name() == Ok(".stack_sizes")).find(is_its_own);
    let record = record.with_context(|| format!("{name} has no record of its frame"))?.data()?;
    let mut frame = record.get(size_of::<usize>()..).unwrap_or_default();
    Ok(Cost { code: function.size(), stack: leb128::read::unsigned(&mut frame)? })
}

/// Prints what each line adds in one mix, and returns the lines that add too much.
fn measure(sh: &Shell, core: &Core, mix: &str, lines: &[(&str, &str)]) -> Result<Vec<String>> {
    let (level, file_name) = (&mix[..1], format!("lines_{}", mix.replace('/', "_")));
    let mut source = String::new();
    for ((line, text), level) in lines.iter().flat_map(|line| LEVELS.map(|level| (line, level))) {
        for count in [FEW, FEW + MORE] {
            source +=
                &function(&format!("{line}_{}_{count}", level.0), level, (0..count).map(|_| *text));
        }
    }
    let bytes = core.compile(sh, &file_name, level, &source)?;
    let (file, mut over) = (object::File::parse(&*bytes)?, Vec::new());

    println!(
        "{mix:12} {:>10} {:>10} {:>10} {:>10}",
        "safe code", "safe stack", "raw code", "raw stack"
    );
    for (line, _) in lines {
        print!("{line:12}");
        for (level, ..) in LEVELS {
            let [few, more] =
                [FEW, FEW + MORE].map(|count| cost(&file, &format!("{line}_{level}_{count}")));
            let (few, more) = (few?, more?);
            ensure!(
                more.code > few.code,
                "more lines of {line} add no code, so they were not measured"
            );
            let each = |size: fn(Cost) -> u64| size(more).saturating_sub(size(few)).div_ceil(MORE);
            let (code, stack) = (each(|it| it.code), each(|it| it.stack));
            print!(" {code:10} {stack:10}");
            if *line != UNLIMITED && (code > LIMIT.code || stack > LIMIT.stack) {
                over.push(format!("{level} {line} in {mix}"));
            }
        }
        println!();
    }

    let posts = LINES.iter().map(|line| line.1).filter(|text| text.contains("post_send("));
    let (source, start) =
        (function("posts", LEVELS[0], posts.cycle().take(MORE as usize)), Instant::now());
    core.compile(sh, "posts", level, &source)?;
    let seconds = start.elapsed().as_secs_f64();
    let verdict = if seconds < SECONDS_TARGET { "met" } else { "MISSED" };
    println!("{MORE} posts compile in {seconds:.1} s, target {SECONDS_TARGET} s: {verdict}\n");
    Ok(over)
}

/// Fails if a line adds too much. The time to compile depends on the machine, and never fails.
pub fn run(args: &Args) -> Result<()> {
    let sh = workspace::shell()?;
    let checkout = std::path::absolute(args.checkout.as_deref().unwrap_or(workspace::root()))?;
    let is_among =
        |chosen: &[String], name| chosen.is_empty() || chosen.iter().any(|it| it == name);
    let lines: Vec<_> = LINES.into_iter().filter(|line| is_among(&args.lines, line.0)).collect();
    let mut by_core = BTreeMap::<_, Vec<_>>::new();
    for mix in MIXES.into_iter().filter(|mix| is_among(&args.mixes, mix)) {
        by_core.entry(&mix[2..]).or_default().push(mix);
    }

    let Cost { code, stack } = LIMIT;
    println!(
        "Bytes that one line adds, of {code} for code and {stack} for stack, by the caller's level/the core's\n"
    );
    let mut over = Vec::new();
    for (level, mixes) in by_core {
        let core = Core::build(&sh, &checkout, level)?;
        for mix in mixes {
            over.append(&mut measure(&sh, &core, mix, &lines)?);
        }
    }
    ensure!(over.is_empty(), "these lines add too much to their caller: {}", over.join(", "));
    Ok(())
}
