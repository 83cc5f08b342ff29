//! Just enough of cuBLAS for an `f32` matrix product on the stand-in CUDA driver.
//!
//! The product is a kernel launch, so the driver defers and checks it like any other, and a
//! leaked handle shows up as a leaked module.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]
#![allow(non_snake_case)]

mod driver;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use driver::Driver;

/// `cublasStatus_t`.
#[repr(u32)]
enum Status {
    Success = 0,
    NotInitialized = 1,
    InvalidValue = 7,
    ExecutionFailed = 13,
}

struct Handle {
    driver: &'static Driver,
    context: usize,
    module: usize,
    sgemm: usize,
    stream: usize,
}

impl Handle {
    fn new() -> Option<Self> {
        let driver = Driver::get()?;
        let succeeded = |code| (code == 0).then_some(());
        let (mut context, mut module) = (0, 0);
        succeeded((driver.current_context)(&mut context))?;
        // SAFETY: the image is a C string.
        succeeded(unsafe { (driver.load_module)(&mut module, c".entry sgemm".as_ptr()) })?;
        let mut handle = Self { driver, context, module, sgemm: 0, stream: 0 };
        // SAFETY: the name is a C string.
        succeeded(unsafe { (driver.function)(&mut handle.sgemm, module, c"sgemm".as_ptr()) })?;
        Some(handle)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // cudarc destroys a handle on any thread without binding its context.
        if (self.driver.push_context)(self.context) == 0 {
            (self.driver.unload_module)(self.module);
            (self.driver.pop_context)(&mut 0);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(out: Option<&mut MaybeUninit<Box<Handle>>>) -> Status {
    let Some(out) = out else { return Status::InvalidValue };
    let Some(handle) = Handle::new() else { return Status::NotInitialized };
    out.write(Box::new(handle));
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Option<Box<Handle>>) -> Status {
    if handle.is_some() { Status::Success } else { Status::NotInitialized }
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Option<&mut Handle>, stream: usize) -> Status {
    let Some(handle) = handle else { return Status::NotInitialized };
    handle.stream = stream;
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cublasSgemm_v2(
    handle: Option<&Handle>,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: Option<&f32>,
    a: usize,
    lda: i32,
    b: usize,
    ldb: i32,
    beta: Option<&f32>,
    c: usize,
    ldc: i32,
) -> Status {
    fn by_address<T>(value: &T) -> *const c_void {
        ptr::from_ref(value).cast()
    }

    let Some(handle) = handle else { return Status::NotInitialized };
    let (Some(alpha), Some(beta)) = (alpha, beta) else { return Status::InvalidValue };
    let rows_a = if transpose_a == 0 { m } else { k };
    let rows_b = if transpose_b == 0 { k } else { n };
    let strides_fit = lda >= rows_a.max(1) && ldb >= rows_b.max(1) && ldc >= m.max(1);
    if transpose_a.max(transpose_b) > 2 || m.min(n).min(k) < 0 || !strides_fit {
        return Status::InvalidValue;
    }
    let arguments = [
        by_address(&transpose_a),
        by_address(&transpose_b),
        by_address(&m),
        by_address(&n),
        by_address(&k),
        by_address(alpha),
        by_address(&a),
        by_address(&lda),
        by_address(&b),
        by_address(&ldb),
        by_address(beta),
        by_address(&c),
        by_address(&ldc),
    ];
    let &Handle { driver, sgemm, stream, .. } = handle;
    // SAFETY: the arguments match the built-in kernel's parameters and outlive the call.
    let code = unsafe {
        (driver.launch)(sgemm, 1, 1, 1, 1, 1, 1, 0, stream, arguments.as_ptr(), ptr::null())
    };
    if code == 0 { Status::Success } else { Status::ExecutionFailed }
}
