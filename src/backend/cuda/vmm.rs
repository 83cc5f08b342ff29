//! Backing a range of device addresses. The caller makes the device's context current.

use super::driver::{call, output};
use crate::backend::BackendError;
use cudarc::driver::sys;

/// The page size, if the device can map memory at all.
pub fn page_size(device: sys::CUdevice) -> Result<Option<usize>, BackendError> {
    let can_map = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    // SAFETY: the call writes one integer.
    if unsafe { output(|value| call!(cuDeviceGetAttribute(value, can_map, device))) }? == 0 {
        return Ok(None);
    }
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let kind = allocation_kind(device);
    // SAFETY: the call reads `kind` and writes one size.
    unsafe { output(|page| call!(cuMemGetAllocationGranularity(page, &kind, minimum))) }.map(Some)
}

/// Creates memory and maps it, readable and writable, at `address`. On failure nothing is left.
///
/// # Safety
///
/// The bytes are reserved, unmapped, whole pages.
pub unsafe fn map(device: sys::CUdevice, address: u64, size: usize) -> Result<(), BackendError> {
    let kind = allocation_kind(device);
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: location(device), flags };
    // SAFETY: the addresses are the caller's promise, and each step undoes only earlier ones.
    unsafe {
        let memory = output(|memory| call!(cuMemCreate(memory, size, &kind, 0)))?;
        let mapped = call!(cuMemMap(address, size, 0, memory, 0)).and_then(|()| {
            // The mapping keeps the memory alive, so unmapping alone will free it.
            call!(cuMemSetAccess(address, size, &access, 1))
                .and_then(|()| call!(cuMemRelease(memory)))
                .inspect_err(|_| _ = call!(cuMemUnmap(address, size)))
        });
        mapped.inspect_err(|_| _ = call!(cuMemRelease(memory)))
    }
}

fn allocation_kind(device: sys::CUdevice) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: zero is valid for each field, in each version's bindings, and is its default.
        ..unsafe { std::mem::zeroed() }
    }
}

/// From CUDA 13.2 on the id is inside a union, so the fields are not named here.
fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: in every version this is a valid type followed by a 32-bit id.
    unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>([on_device, device]) }
}
