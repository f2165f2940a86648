//! libibverbs and librdmacm in one file, which `build.rs` links as a shared library.
#![cfg_attr(shared_library, no_main)]

#[cfg(shared_library)]
use bareverbs_capi as _;

#[cfg(not(shared_library))]
fn main() {
    eprintln!("the libraries for C programs need Linux, with glibc as a shared library");
}
