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
