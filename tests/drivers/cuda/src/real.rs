//! Looks for NVIDIA's own libraries.

use libloading::Library;

/// Not `libcuda.so`: a driver with no device must not take the name that the stand-in needs.
const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

const CUBLAS: &[&str] = if cfg!(windows) {
    &["cublas64_13.dll", "cublas64_12.dll", "cublas64_11.dll"]
} else {
    &["libcublas.so", "libcublas.so.13", "libcublas.so.12", "libcublas.so.11"]
};

/// Never unloads, because NVIDIA's libraries start threads.
fn open(name: &str) -> Option<&'static Library> {
    // SAFETY: these libraries' initialisers have no preconditions.
    unsafe { Library::new(name) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

pub fn has_device() -> bool {
    let Some(driver) = open(DRIVER) else { return false };
    let mut count = 0;
    // SAFETY: the signatures are those in `cuda.h`, and `count` outlives the call.
    unsafe {
        let init = driver.get::<unsafe extern "C" fn(u32) -> u32>("cuInit");
        let get_count = driver.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDeviceGetCount");
        init.is_ok_and(|init| init(0) == 0)
            && get_count.is_ok_and(|get_count| get_count(&mut count) == 0)
            && count > 0
    }
}

pub fn has_cublas() -> bool {
    CUBLAS.iter().any(|name| open(name).is_some())
}
