//! The stand-in driver is a shared library, and takes the fuzzer's runtime from the target that loads it.

fn main() {
    println!("cargo::rustc-link-arg-bin=pages=-Wl,--export-dynamic");
}
