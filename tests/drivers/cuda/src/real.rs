//! NVIDIA's own driver and libraries.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::time::Duration;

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

/// Calls a driver function, giving each argument with its C type. `None` if it fails.
macro_rules! call {
    ($driver:expr, $name:literal $(, $argument:expr => $type:ty)*) => {{
        // SAFETY: each use repeats a signature from `cuda.h`, and passes pointers that outlive the
        // call.
        let code = unsafe {
            let function = $driver.get::<unsafe extern "C" fn($($type),*) -> u32>($name).ok();
            function.map(|function| function($($argument),*))
        };
        (code == Some(0)).then_some(())
    }};
}

/// The first GPU. Its primary context is kept for good, since starting one takes most of a second.
#[derive(Debug)]
pub struct Device {
    driver: &'static Library,
    context: usize,
    spin: usize,
}

impl Device {
    /// `None` if there is no driver or no device. Panics if there is one that does not work.
    pub fn open() -> Option<Self> {
        let (driver, mut count) = (open(DRIVER)?, 0);
        call!(driver, "cuInit", 0 => u32)?;
        call!(driver, "cuDeviceGetCount", &mut count => *mut i32)?;
        (count > 0).then(|| Self::start(driver).expect("the GPU's context starts"))
    }

    fn start(driver: &'static Library) -> Option<Self> {
        let (mut context, mut module, mut spin) = (0, 0, 0);
        let ptx = CString::new(crate::SPIN_PTX).ok()?;
        call!(driver, "cuDevicePrimaryCtxRetain", &mut context => *mut usize, 0 => i32)?;
        let device = Self { driver, context, spin };
        device.run(|| {
            call!(driver, "cuModuleLoadData", &mut module => *mut usize, ptx.as_ptr() => *const c_char)?;
            let name = c"spin".as_ptr();
            call!(driver, "cuModuleGetFunction", &mut spin => *mut usize, module => usize, name => *const c_char)
        })?;
        Some(Self { spin, ..device })
    }

    fn run(&self, work: impl FnOnce() -> Option<()>) -> Option<()> {
        call!(self.driver, "cuCtxPushCurrent_v2", self.context => usize)?;
        let done = work();
        call!(self.driver, "cuCtxPopCurrent_v2", null_mut() => *mut usize).and(done)
    }

    /// Does nothing for a stream of another context.
    pub fn stall(&self, context: usize, stream: usize, time: Duration) -> Option<()> {
        if context != self.context {
            return Some(());
        }
        let mut nanoseconds = time.as_nanos() as u64;
        let mut argument = (&raw mut nanoseconds).cast::<c_void>();
        self.run(|| {
            call!(
                self.driver, "cuLaunchKernel", self.spin => usize,
                1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 0 => u32,
                stream => usize, &mut argument => *mut *mut c_void, 0 => usize
            )
        })
    }
}

pub fn has_cublas() -> bool {
    CUBLAS.iter().any(|name| open(name).is_some())
}
