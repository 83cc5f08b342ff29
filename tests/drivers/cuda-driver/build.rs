//! Names the library so that, once loaded, it answers `dlopen("libcuda.so")`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // `nodelete` keeps the state, and holds back the exit check, across a `dlclose`.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so,-z,nodelete");
    }
}
