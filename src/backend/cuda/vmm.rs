//! Backing a range of device addresses. The caller makes the device's context current.

use super::driver::{call, has_attribute, output, release};
use crate::backend::BackendError;
use cudarc::driver::sys::{self, CUmemGenericAllocationHandle as Handle};
use std::ptr;

/// What memory a range is backed with, and who may reach it.
#[derive(Clone, Debug)]
pub struct Mapper {
    pub device: sys::CUdevice,
    pub peers: Vec<sys::CUdevice>,
    /// Bits of `CUmemAllocationHandleType`.
    pub handle_types: u32,
    pub is_rdma_capable: bool,
}

/// `CUmemAllocationProp`. The bindings of some versions cannot hold a set of handle types.
#[repr(C)]
struct AllocationKind {
    memory_type: sys::CUmemAllocationType,
    handle_types: u32,
    location: sys::CUmemLocation,
    win32_metadata: usize,
    compression: u8,
    is_rdma_capable: bool,
    reserved: [u8; 6],
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<AllocationKind>() == size_of::<sys::CUmemAllocationProp>());

impl Mapper {
    fn kind(&self) -> AllocationKind {
        AllocationKind {
            memory_type: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: self.handle_types,
            location: location(self.device),
            win32_metadata: 0,
            compression: 0,
            is_rdma_capable: self.is_rdma_capable,
            reserved: [0; 6],
        }
    }

    /// The page size, if the device can map memory at all.
    pub fn page_size(&self) -> Result<Option<usize>, BackendError> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as CAN_MAP;
        if !has_attribute(self.device, CAN_MAP)? {
            return Ok(None);
        }
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let kind = self.kind();
        let kind = ptr::from_ref(&kind).cast();
        // SAFETY: the call reads `kind` and writes one size.
        unsafe { output(|page| call!(cuMemGetAllocationGranularity(page, kind, minimum))) }
            .map(Some)
    }

    pub fn create(&self, size: usize) -> Result<Handle, BackendError> {
        let kind = self.kind();
        let kind = ptr::from_ref(&kind).cast();
        // SAFETY: the call reads `kind` and writes one handle.
        unsafe { output(|memory| call!(cuMemCreate(memory, size, kind, 0))) }.map_err(full_on_wsl)
    }

    /// Maps memory of these sizes side by side from `start` on, for the device and its peers to read and write. On
    /// failure none of it is mapped.
    ///
    /// # Safety
    ///
    /// That many bytes are reserved, unmapped, whole pages.
    pub unsafe fn map(&self, start: usize, run: &[(usize, Handle)]) -> Result<(), BackendError> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let grant = |&device| sys::CUmemAccessDesc { location: location(device), flags };
        let grants: Vec<_> = std::iter::once(&self.device).chain(&self.peers).map(grant).collect();
        let (start, mut len) = (start as u64, 0);
        let mapped = run.iter().try_for_each(|&(size, memory)| {
            // SAFETY: these are among the caller's unmapped pages.
            unsafe { call!(cuMemMap(start + len as u64, size, 0, memory, 0)) }.map(|()| len += size)
        });
        // SAFETY: the call reads the grants, and names the mappings that have just been made.
        let grant =
            |()| unsafe { call!(cuMemSetAccess(start, len, grants.as_ptr(), grants.len())) };
        let outcome = mapped.and_then(grant).map_err(full_on_wsl);
        if outcome.is_err() && len > 0 {
            // SAFETY: nobody has been told of these mappings.
            release(|| unsafe { call!(cuMemUnmap(start, len)) });
        }
        outcome
    }

    /// Maps and unmaps one page, since some devices advertise mapping and then refuse it. One that is
    /// only full passes.
    pub fn try_one_page(&self, page: usize) -> Result<(), BackendError> {
        let address = reserve(page, page)?;
        let mapped = self.create(page).and_then(|memory| {
            // SAFETY: the page has just been reserved, no work ever uses it, and the handle is not used again.
            unsafe {
                let mapped = self.map(address as usize, &[(page, memory)]);
                if mapped.is_ok() {
                    release(|| call!(cuMemUnmap(address, page)));
                }
                release(|| call!(cuMemRelease(memory)));
                mapped
            }
        });
        // SAFETY: the page is ours, and is not mapped.
        release(|| unsafe { call!(cuMemAddressFree(address, page)) });
        if mapped == Err(BackendError::OutOfMemory) { Ok(()) } else { mapped }
    }
}

pub fn reserve(size: usize, page: usize) -> Result<u64, BackendError> {
    // SAFETY: the call writes one address.
    unsafe { output(|address| call!(cuMemAddressReserve(address, size, page, 0, 0))) }
        .map_err(full_on_wsl)
}

/// Under WSL2 a full device answers mapping calls with `CUDA_ERROR_NOT_READY`.
fn full_on_wsl(error: BackendError) -> BackendError {
    match error {
        BackendError::Call { code: 600, .. } => BackendError::OutOfMemory,
        other => other,
    }
}

/// From CUDA 13.2 on the id is inside a union, so the fields are not named here.
fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: in every version this is a valid type followed by a 32-bit id.
    unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>([on_device, device]) }
}
