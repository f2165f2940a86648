//! Every board's build script. It names the linker scripts: the board's, its runtime's and defmt's.

use std::env;

fn main() -> Result<(), env::VarError> {
    let scripts: &[&str] = match env::var("CARGO_CFG_TARGET_ARCH")?.as_str() {
        // This runtime's script includes `memory.x` itself.
        "arm" => &["-Tlink.x"],
        "aarch64" => &["-Tmemory.x", "-Timage.ld"],
        "riscv64" => &["-Tmemory.x", "-Tlink.x"],
        _ => &["-Tmemory.x", "--no-pie"],
    };
    for argument in scripts.iter().chain(&["-Tdefmt.x"]) {
        println!("cargo::rustc-link-arg={argument}");
    }
    println!("cargo::rustc-link-search={}", env::var("CARGO_MANIFEST_DIR")?);
    println!("cargo::rerun-if-changed=memory.x");
    Ok(())
}
