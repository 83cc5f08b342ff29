//! Entry points for virtual memory management.

use super::{Out, answer, call, non_null};
use crate::model::{AccessDescription, AllocationProperties};
use crate::status::{Code, require};

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    granularity: Out<usize>,
    properties: Option<&AllocationProperties>,
    option: u32,
) -> Code {
    answer("cuMemGetAllocationGranularity", granularity, |driver| {
        driver.granularity(non_null(properties)?, option)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    start: Out<usize>,
    len: usize,
    alignment: usize,
    hint: usize,
    flags: u64,
) -> Code {
    answer("cuMemAddressReserve", start, |driver| driver.reserve(len, alignment, hint, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(start: usize, len: usize) -> Code {
    call("cuMemAddressFree", |driver| driver.free_reservation(start, len))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: Out<usize>,
    len: usize,
    properties: Option<&AllocationProperties>,
    flags: u64,
) -> Code {
    answer("cuMemCreate", handle, |driver| {
        driver.create_physical(len, non_null(properties)?, flags)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: usize) -> Code {
    call("cuMemRelease", |driver| driver.release_physical(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(start: usize, len: usize, offset: usize, handle: usize, flags: u64) -> Code {
    call("cuMemMap", |driver| driver.map(start, len, offset, handle, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: usize, len: usize) -> Code {
    call("cuMemUnmap", |driver| driver.unmap(start, len))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    start: usize,
    len: usize,
    descriptions: *const AccessDescription,
    count: usize,
) -> Code {
    call("cuMemSetAccess", |driver| {
        require!(!descriptions.is_null(), "the access descriptions are null");
        // SAFETY: the caller passes `count` descriptions, and any bits are valid in their fields.
        driver.set_access(start, len, unsafe { std::slice::from_raw_parts(descriptions, count) })
    })
}
