//! Backing a range of device addresses. The caller makes the device's context current.

use super::driver::{call, has_attribute, output, release};
use crate::backend::BackendError;
use cudarc::driver::sys;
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

    /// Creates memory and maps it at `address`, for the device and its peers to read and write. On
    /// failure nothing is left.
    ///
    /// # Safety
    ///
    /// The bytes are reserved, unmapped, whole pages.
    pub unsafe fn map(&self, address: u64, size: usize) -> Result<(), BackendError> {
        let kind = self.kind();
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let grant = |&device| sys::CUmemAccessDesc { location: location(device), flags };
        let grants: Vec<_> = std::iter::once(&self.device).chain(&self.peers).map(grant).collect();
        // SAFETY: the caller gives reserved, unmapped pages, and each step undoes only earlier ones.
        unsafe {
            let kind = ptr::from_ref(&kind).cast();
            let memory =
                output(|memory| call!(cuMemCreate(memory, size, kind, 0))).map_err(full_on_wsl)?;
            let mapped = call!(cuMemMap(address, size, 0, memory, 0)).and_then(|()| {
                // The mapping keeps the memory alive, so unmapping alone will free it.
                call!(cuMemSetAccess(address, size, grants.as_ptr(), grants.len()))
                    .and_then(|()| call!(cuMemRelease(memory)))
                    .inspect_err(|_| _ = call!(cuMemUnmap(address, size)))
            });
            mapped.inspect_err(|_| _ = call!(cuMemRelease(memory))).map_err(full_on_wsl)
        }
    }

    /// Maps and unmaps one page, since some devices advertise mapping and then refuse it. One that is
    /// only full passes.
    pub fn try_one_page(&self, page: usize) -> Result<(), BackendError> {
        let address = reserve(page, page)?;
        // SAFETY: the page has just been reserved, and no work ever uses it.
        unsafe {
            let mapped = self.map(address, page);
            if mapped.is_ok() {
                release(|| call!(cuMemUnmap(address, page)));
            }
            release(|| call!(cuMemAddressFree(address, page)));
            if mapped == Err(BackendError::OutOfMemory) { Ok(()) } else { mapped }
        }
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
