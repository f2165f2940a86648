//! Links `src/library.rs` as a shared library.
//!
//! A `cdylib` would not be installed, and its symbols could have no versions: rustc gives its linker
//! a version script of its own, which allows no second one.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(shared_library)");
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|it| it.contains("crt-static"));
    let has_glibc = var("CARGO_CFG_TARGET_ENV").is_ok_and(|it| it == "gnu") && !is_static;
    let Some(versions) = var("DEP_BAREVERBS_CAPI_VERSIONS").ok().filter(|_| has_glibc) else {
        return;
    };
    println!("cargo::rerun-if-changed={versions}");
    println!("cargo::rustc-cfg=shared_library");
    // Its threads run for as long as the process, so it is never unloaded.
    let flags = "-Wl,-soname,libibverbs.so.1,-Bsymbolic,-z,nodelete";
    for flag in ["-shared", flags, "-Xlinker", &format!("--version-script={versions}")] {
        println!("cargo::rustc-link-arg-bin=libbareverbs={flag}");
    }
}
