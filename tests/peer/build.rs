//! Lets libibverbs find the program's own `open`, `write` and `mmap` before the C library's.

fn main() {
    println!("cargo::rustc-link-arg-bins=-rdynamic");
}
