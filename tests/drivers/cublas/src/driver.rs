//! The few driver entry points that the stand-in cuBLAS calls.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use libloading::Library;

type Launch = unsafe extern "C" fn(
    usize,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    usize,
    *const *const c_void,
    *const c_void,
) -> u32;

pub struct Driver {
    pub current_context: extern "C" fn(&mut usize) -> u32,
    pub push_context: extern "C" fn(usize) -> u32,
    pub pop_context: extern "C" fn(&mut usize) -> u32,
    pub load_module: unsafe extern "C" fn(&mut usize, *const c_char) -> u32,
    pub unload_module: extern "C" fn(usize) -> u32,
    pub function: unsafe extern "C" fn(&mut usize, usize, *const c_char) -> u32,
    pub launch: Launch,
    _library: Library,
}

impl Driver {
    /// `None` unless `libcuda.so` is the stand-in, the only driver with a built-in `sgemm`.
    pub fn get() -> Option<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(|| Self::load().ok()).as_ref()
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the field types match the stand-in's definitions, which check every handle.
        unsafe {
            let library = Library::new("libcuda.so")?;
            library.get::<extern "C" fn()>("standInReset")?;
            Ok(Self {
                current_context: *library.get("cuCtxGetCurrent")?,
                push_context: *library.get("cuCtxPushCurrent_v2")?,
                pop_context: *library.get("cuCtxPopCurrent_v2")?,
                load_module: *library.get("cuModuleLoadData")?,
                unload_module: *library.get("cuModuleUnload")?,
                function: *library.get("cuModuleGetFunction")?,
                launch: *library.get("cuLaunchKernel")?,
                _library: library,
            })
        }
    }
}
