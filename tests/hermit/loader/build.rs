//! Links the loader at 1 MiB, under the application.

fn main() {
    for argument in ["--no-pie", "--image-base=0x100000", "--entry=entry32"] {
        println!("cargo::rustc-link-arg={argument}");
    }
}
