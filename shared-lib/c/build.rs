//! The Rust library already has the name `weir`, so this one is renamed when it is installed.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libweir.so");
}
