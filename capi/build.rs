//! Gives dependents the linker's version script, as `DEP_BAREVERBS_CAPI_VERSIONS`.

fn main() {
    println!("cargo::rerun-if-changed=versions.map");
    println!("cargo::metadata=versions={}/versions.map", env!("CARGO_MANIFEST_DIR"));
}
