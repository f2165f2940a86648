//! Takes the examples that cannot run as they stand out of the manual's pages.

use std::path::Path;
use std::{env, fs};

fn main() {
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    let write = |name, text: &str| fs::write(Path::new(&out).join(name), text).unwrap();

    let [program] = &examples("getting-started.md", "rust,no_run")[..] else {
        panic!("getting-started.md should have one program that needs a real card");
    };
    write("two_hosts.rs", program);

    // The guide says to run each example in a `main`, after the lines of its first.
    let guide = examples("guide.md", "rust");
    let (setup, rest) = guide.split_first().expect("the guide has examples");
    let main = "fn main() -> Result<(), Box<dyn std::error::Error>>";
    let doctest = |example| format!("```\n{main} {{\n{setup}{example}Ok(())\n}}\n```\n");
    write("guide.md", &rest.iter().map(doctest).collect::<String>());
}

/// The code blocks of a page that open with `fence`.
fn examples(page: &str, fence: &str) -> Vec<String> {
    let path = format!("../../docs/{page}");
    println!("cargo::rerun-if-changed={path}");
    let (text, fence) = (fs::read_to_string(path).unwrap(), format!("{fence}\n"));
    text.split("```").filter_map(|block| block.strip_prefix(&fence)).map(String::from).collect()
}
