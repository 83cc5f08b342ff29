//! Reserving and committing pages with `mmap`.

use crate::backend::BackendError;
use rustix::{
    io::Errno,
    mm::{self, MapFlags, MprotectFlags, ProtFlags},
};

pub use rustix::param::page_size;

pub fn reserve(size: usize) -> Result<*mut u8, BackendError> {
    let anywhere = std::ptr::null_mut();
    // SAFETY: with no fixed address, the new mapping replaces nothing.
    unsafe { mm::mmap_anonymous(anywhere, size, ProtFlags::empty(), MapFlags::PRIVATE) }
        .map(|start| start.cast())
        // Only the size can be at fault. This is how valgrind refuses a large one.
        .map_err(|errno| if errno == Errno::INVAL { Errno::NOMEM } else { errno })
        .map_err(failed("mmap"))
}

/// # Safety
///
/// The pages come from `reserve`.
pub unsafe fn commit(start: *mut u8, size: usize) -> Result<(), BackendError> {
    // SAFETY: the pages are ours, and only gain access.
    unsafe { mm::mprotect(start.cast(), size, MprotectFlags::READ | MprotectFlags::WRITE) }
        .map_err(failed("mprotect"))
}

/// # Safety
///
/// The pages come from `reserve`, and nothing uses them.
pub unsafe fn decommit(start: *mut u8, size: usize) -> Result<(), BackendError> {
    // Mapping over the pages frees them and their commit charge; `madvise` does not everywhere.
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the pages that this replaces are ours and unused.
    unsafe { mm::mmap_anonymous(start.cast(), size, ProtFlags::empty(), flags) }
        .map(drop)
        .map_err(failed("mmap"))
}

/// # Safety
///
/// This is one whole result of `reserve`, and nothing uses it.
pub unsafe fn release(start: *mut u8, size: usize) -> Result<(), BackendError> {
    // SAFETY: the pages are ours and unused.
    unsafe { mm::munmap(start.cast(), size) }.map_err(failed("munmap"))
}

fn failed(call: &'static str) -> impl Fn(Errno) -> BackendError {
    move |errno| match errno {
        Errno::NOMEM => BackendError::OutOfMemory,
        _ => BackendError::Call { call, code: errno.raw_os_error() },
    }
}
