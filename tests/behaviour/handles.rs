//! A backend as a user would write it for an API like wgpu's: buffer objects and no addresses.

use device_buddy::backend::{Backend, BackendError, OpaqueMemory, Properties, Region, Span};
use std::{convert::Infallible, sync::Mutex};

pub const MAX_CHUNK: usize = 512 << 20;

pub struct Handles;

fn with_bytes<T>(span: &Span<'_, Handles>, work: impl FnOnce(&mut [u8]) -> T) -> T {
    work(&mut span.handle().lock().unwrap()[span.address()..][..span.size()])
}

// SAFETY: each region is a vector of its own, and all access to it is synchronous and checked.
unsafe impl Backend for Handles {
    type Memory = OpaqueMemory;
    type Handle = Mutex<Vec<u8>>;
    type Stream = ();
    type Fence = Infallible;
    type Usage = ();

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(256);
        properties.max_chunk = MAX_CHUNK;
        properties
    }

    fn allocate(&self, size: usize) -> Result<Region<Self::Handle>, BackendError> {
        assert!(size <= MAX_CHUNK, "{size} bytes are more than one buffer object holds");
        Ok(Region::new(0, size, Mutex::new(vec![0; size])))
    }

    unsafe fn release(&self, region: &Region<Self::Handle>) -> Result<(), BackendError> {
        region.handle.lock().unwrap().clear();
        Ok(())
    }

    unsafe fn zero(&self, target: Span<'_, Self>) -> Result<(), BackendError> {
        with_bytes(&target, |bytes| bytes.copy_from_slice(&vec![0; bytes.len()]));
        Ok(())
    }

    unsafe fn write(&self, target: Span<'_, Self>, source: &[u8]) -> Result<(), BackendError> {
        with_bytes(&target, |bytes| bytes.copy_from_slice(source));
        Ok(())
    }

    unsafe fn read(&self, source: Span<'_, Self>, target: &mut [u8]) -> Result<(), BackendError> {
        with_bytes(&source, |bytes| target.copy_from_slice(bytes));
        Ok(())
    }

    unsafe fn copy(
        &self,
        target: Span<'_, Self>,
        source: Span<'_, Self>,
    ) -> Result<(), BackendError> {
        let staged = with_bytes(&source, |bytes| bytes.to_vec());
        with_bytes(&target, |bytes| bytes.copy_from_slice(&staged));
        Ok(())
    }

    fn home_stream(&self) {}

    fn fence(&self, (): &()) -> Result<Option<Infallible>, BackendError> {
        Ok(None)
    }

    fn has_passed(&self, fence: &Infallible) -> Result<bool, BackendError> {
        match *fence {}
    }

    fn wait(&self, fence: &Infallible) -> Result<(), BackendError> {
        match *fence {}
    }
}

#[test]
fn the_block_that_is_held_back_serves_only_the_same_request_and_strands_nothing() {
    use device_buddy::Pool;
    const MIB: usize = 1 << 20;
    let pool = Pool::builder(Handles).chunk_size(8 * MIB).limit(8 * MIB).build().unwrap();
    let [gap, pad] = [3 * MIB, 256].map(|size| pool.alloc_bytes(size).unwrap());
    let last = pool.alloc_bytes(2 * MIB).unwrap();
    let address = last.address();
    gap.free().unwrap();
    drop(last);
    // Best fit would take the gap, which is smaller than the free end.
    assert_eq!(pool.alloc_bytes(2 * MIB).unwrap().address(), address);
    assert_eq!(pool.alloc_aligned::<u8>(2 * MIB, MIB).unwrap().address() % MIB, 0);
    drop(pad);

    for _ in 0..100 {
        drop(pool.alloc_bytes(5 * MIB).unwrap());
    }
    std::thread::scope(|scope| _ = scope.spawn(|| drop(pool.alloc_bytes(8 * MIB).unwrap())));
    drop(pool.alloc_bytes(5 * MIB).unwrap());
    drop(pool.alloc_bytes(6 * MIB).unwrap());
    assert_eq!((pool.stats().live_bytes, pool.check()), (0, Ok(())));
}
