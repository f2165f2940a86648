//! Tells the crate how it is optimised, which no built-in `cfg` does.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(optimised, smallest)");
    let level = std::env::var("OPT_LEVEL").unwrap_or_default();
    // With no optimiser to fold the families away, forced inlining makes each post 600 KB of code.
    if level != "0" {
        println!("cargo::rustc-cfg=optimised");
    }
    if level == "z" {
        println!("cargo::rustc-cfg=smallest");
    }
}
