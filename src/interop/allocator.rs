//! A host pool as an allocator for `allocator-api2`'s collections.

use crate::{Pool, backend::Host};
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::ptr::{self, NonNull};

type Granted = Result<NonNull<[u8]>, AllocError>;

fn slice_at(address: usize, size: usize) -> Granted {
    let start = NonNull::new(ptr::with_exposed_provenance_mut(address)).ok_or(AllocError)?;
    Ok(NonNull::slice_from_raw_parts(start, size))
}

/// Collections grow in place when their right buddy is free, which one in a thread's cache is not.
/// They shrink in place too. A huge or bypassing block moves instead, or stays whole if there is no
/// room for that.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use device_buddy::{Pool, backend::Host};
///
/// let pool = Pool::builder(Host::new()).limit(1 << 20).build()?;
/// let mut tokens = Vec::new_in(&pool);
/// tokens.extend(0..1000u32);
/// assert!(tokens.try_reserve(1 << 20).is_err());
/// # Ok::<(), device_buddy::Error>(())
/// ```
// SAFETY: a block stays valid until it is deallocated, since it holds the pool as a buffer would.
// Clones share one pool, and so does every handle of a host pool its one lane.
unsafe impl Allocator for Pool<Host> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Granted {
        if layout.size() == 0 {
            return slice_at(layout.align(), 0);
        }
        let address = self.alloc_unowned(layout.size(), layout.align()).or(Err(AllocError))?;
        slice_at(address, layout.size())
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: the caller gives up a block from `allocate`.
            unsafe { self.free_unowned(block.addr().get()) }
        }
    }

    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: the caller's promise.
        unsafe { self.reallocate(block, old, new) }
    }

    unsafe fn grow_zeroed(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: the caller's promise; the new bytes lie within the grown block.
        unsafe {
            let grown = self.reallocate(block, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: the caller's promise.
        unsafe { self.reallocate(block, old, new) }
    }
}

impl Pool<Host> {
    /// # Safety
    ///
    /// The caller owns `block`, which came from `allocate` with the layout `old`.
    unsafe fn reallocate(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        let (address, kept) = (block.addr().get(), old.size().min(new.size()));
        let may_stay = kept > 0 && address.is_multiple_of(new.align());
        // SAFETY: the caller's promise. A new block is disjoint from the old, and both hold `kept`.
        unsafe {
            if may_stay && self.resize_unowned(address, new.size()) {
                return slice_at(address, new.size());
            }
            let moved = match self.allocate(new) {
                // Collections abort if they cannot shrink, and the old block is large enough.
                Err(_) if may_stay && new.size() <= old.size() => {
                    return slice_at(address, new.size());
                }
                moved => moved?,
            };
            moved.cast::<u8>().copy_from_nonoverlapping(block, kept);
            self.deallocate(block, old);
            Ok(moved)
        }
    }
}
