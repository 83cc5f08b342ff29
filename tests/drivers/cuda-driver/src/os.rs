//! Host address space: inaccessible ranges that serve as device addresses, and pinned blocks.

use std::ops::Range;
use std::ptr;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[derive(Debug)]
struct Pages {
    start: usize,
    len: usize,
}

impl Pages {
    fn map(len: usize, protection: i32) -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: an anonymous mapping at an address the kernel picks disturbs nothing else.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start as usize, len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no reference into it is ever made.
        unsafe { libc::munmap(self.start as *mut _, self.len) };
    }
}

/// Addresses that fault when the host touches them.
#[derive(Debug)]
pub struct DeviceAddresses {
    start: usize,
    _pages: Pages,
}

impl DeviceAddresses {
    /// Reserves `len` bytes at a multiple of `alignment` that is not a multiple of twice that,
    /// so a caller who counts on more than was promised is always wrong.
    pub fn reserve(len: usize, alignment: usize) -> Option<Self> {
        let pages = Pages::map(len.checked_add(alignment.checked_mul(2)?)?, libc::PROT_NONE)?;
        let start = pages.start.next_multiple_of(alignment) | alignment;
        Some(Self { start, _pages: pages })
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

/// Host memory shared with the caller, and so only ever reached through raw pointers.
#[derive(Debug)]
pub struct PinnedBlock(Pages);

impl PinnedBlock {
    pub fn filled(byte: u8, len: usize) -> Option<Self> {
        let pages = Pages::map(len, libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the new mapping is writable and `len` bytes long.
        unsafe { ptr::write_bytes(pages.start as *mut u8, byte, len) };
        Some(Self(pages))
    }

    pub fn start(&self) -> usize {
        self.0.start
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        assert!(range.start <= range.end && range.end <= self.0.len);
        let mut bytes = vec![0; range.len()];
        let from = (self.0.start + range.start) as *const u8;
        // SAFETY: the range is inside the mapping, and `bytes` is a separate allocation.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset <= self.0.len && bytes.len() <= self.0.len - offset);
        let to = (self.0.start + offset) as *mut u8;
        // SAFETY: the range is inside the mapping, and no slice ever points into the mapping.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
    }
}
