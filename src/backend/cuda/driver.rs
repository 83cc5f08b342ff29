//! Reaching the driver without a panic, and in the right context.
//!
//! These calls go through cudarc's `sys` layer. Its safe layer keeps the errors of drops and returns
//! them from the next call in place of doing that call's work, which a fence cannot afford.

use crate::backend::BackendError;
use cudarc::driver::{CudaContext, DriverError, sys};
use std::{mem::MaybeUninit, sync::OnceLock};

/// Calls a driver function, and names it if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::driver::outcome(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use call;

pub fn outcome(call: &'static str, code: sys::CUresult) -> Result<(), BackendError> {
    code.result().map_err(|error| failure(call, error))
}

/// Keeps the code as a number: formatting cudarc's error calls the driver, which may be gone.
pub fn failure(call: &'static str, error: DriverError) -> BackendError {
    match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => BackendError::OutOfMemory,
        code => match code as i32 {
            // These stick: every later call in the context fails too.
            code @ (226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911) => {
                BackendError::Lost { call, code }
            }
            code => BackendError::Call { call, code },
        },
    }
}

/// Runs a call that writes one result.
///
/// # Safety
///
/// `fill` initialises its argument when it succeeds.
pub unsafe fn output<T>(
    fill: impl FnOnce(*mut T) -> Result<(), BackendError>,
) -> Result<T, BackendError> {
    let mut value = MaybeUninit::uninit();
    fill(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

pub fn has_attribute(
    device: sys::CUdevice,
    attribute: sys::CUdevice_attribute,
) -> Result<bool, BackendError> {
    // SAFETY: the call writes one integer.
    Ok(unsafe { output(|value| call!(cuDeviceGetAttribute(value, attribute, device))) }? != 0)
}

/// Runs a call of cudarc's, which would otherwise get a stored error in place of the user's next.
pub fn sparing_stored_error<T>(context: &CudaContext, work: impl FnOnce() -> T) -> T {
    let stored = context.check_err();
    let result = work();
    context.record_err(stored);
    result
}

/// Makes sure that the driver is there, since cudarc panics when a library or a symbol is not.
pub fn probe() -> Result<(), BackendError> {
    /// In cudarc's order, so that both find the same library.
    const LIBRARIES: [&str; 3] = ["libcuda.so", "libcuda.so.1", "nvcuda.dll"];
    /// The youngest functions that the backend calls: a driver with these has the rest.
    const SYMBOLS: [&str; 3] = ["cuInit", "cuMemMap", "cuGraphInstantiateWithFlags"];
    // Kept loaded, because drivers do not survive being unloaded.
    static DRIVER: OnceLock<libloading::Library> = OnceLock::new();

    if usize::BITS < 64 {
        return Err(BackendError::Unsupported("CUDA on a 32-bit host"));
    }
    let driver = match DRIVER.get() {
        Some(driver) => driver,
        None => {
            // SAFETY: this is the library that cudarc would load, with the same initialisers.
            let load = |name| unsafe { libloading::Library::new(name) }.ok();
            let found = LIBRARIES.into_iter().find_map(load);
            let found = found.ok_or(BackendError::NoDriver("the CUDA library was not found"))?;
            DRIVER.get_or_init(|| found)
        }
    };
    // SAFETY: the symbols are looked up, never called.
    let has = |name| unsafe { driver.get::<unsafe extern "C" fn()>(name) }.is_ok();
    if !SYMBOLS.into_iter().all(has) {
        return Err(BackendError::NoDriver("the CUDA driver is older than version 11.4"));
    }
    Ok(())
}

/// A context that something else keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(pub sys::CUcontext);

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    #[inline]
    pub fn of(context: &CudaContext) -> Self {
        Self(context.cu_ctx())
    }

    /// Like `run`, for calls that would invalidate a capture unless the thread's mode is relaxed.
    pub fn run_relaxed<T>(
        self,
        work: impl FnOnce() -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        self.run(|| {
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the call reads and writes one mode.
            let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
            exchange()?;
            let result = work();
            // Failing here must not undo `work`, whose result has to be owned.
            _ = exchange().or_else(|_| exchange());
            result
        })
    }

    /// Runs `work` with this context current, then puts back the one that was. The pool is called
    /// from within cudarc's methods, which have bound a context and rely on it.
    pub fn run<T>(self, work: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
        let Context(before) = current()?;
        if before == self.0 {
            return work();
        }
        // SAFETY: the driver checks context handles.
        unsafe { call!(cuCtxSetCurrent(self.0)) }?;
        let result = work();
        if !before.is_null() {
            // SAFETY: as above. Failing here must not undo `work`, whose result has to be owned.
            _ = unsafe { call!(cuCtxSetCurrent(before)) };
        }
        result
    }
}

/// On drop, puts back the context that was current when it was made. It goes around cudarc's
/// constructors and drops, which bind their own context and leave it bound.
#[derive(Debug)]
pub struct KeepCurrent(Option<Context>);

impl KeepCurrent {
    pub fn new() -> Self {
        Self(current().ok().filter(|context| !context.0.is_null()))
    }
}

impl Drop for KeepCurrent {
    fn drop(&mut self) {
        if let Some(before) = self.0.filter(|&before| current() != Ok(before)) {
            // SAFETY: the driver checks context handles.
            _ = unsafe { call!(cuCtxSetCurrent(before.0)) };
        }
    }
}

/// A value of cudarc's whose drop leaves the caller's context current.
#[derive(Debug)]
pub struct Contained<T> {
    value: T,
    /// After `value`, so that it is dropped after it.
    callers_context: Option<KeepCurrent>,
}

impl<T> Contained<T> {
    pub fn new(value: T) -> Self {
        Self { value, callers_context: None }
    }
}

impl<T> std::ops::Deref for Contained<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        self.callers_context = Some(KeepCurrent::new());
    }
}

/// Null if there is none.
fn current() -> Result<Context, BackendError> {
    // SAFETY: the call writes a context or null.
    unsafe { output(|current| call!(cuCtxGetCurrent(current))) }.map(Context)
}
