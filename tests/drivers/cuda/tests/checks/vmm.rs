//! The rules of virtual memory management.

use cudarc::driver::{CudaContext, sys};

use crate::rig::*;

const STEP: u64 = PAGE as u64;

#[test]
fn reservations_are_whole_pages_aligned_and_freed_exactly() {
    let Some(rig) = Rig::new() else { return };
    rig.refused(reserve(PAGE + 1, 0), "host page size");
    rig.refused(reserve(PAGE, 3 * PAGE), "power of two");
    let start = reserve(2 * PAGE, 1 << 30).unwrap();
    assert_eq!(start % (1 << 30), 0);
    rig.refused(unreserve(start, PAGE), "not exactly one reservation");
    rig.refused(unreserve(start + STEP, PAGE), "not exactly one reservation");
    back(start + STEP, PAGE);
    rig.refused(unreserve(start, 2 * PAGE), "still has mappings");
    unmap(start + STEP, PAGE).unwrap();
    unreserve(start, 2 * PAGE).unwrap();
}

#[test]
fn physical_memory_is_granular_and_on_a_device() {
    let Some(rig) = Rig::new() else { return };
    assert_eq!(granularity(), Ok(PAGE));
    rig.refused(create(PAGE / 2), "granularity");
    rig.refused(create(0), "granularity");
    rig.refused(create_with(PAGE, &properties(2), 0), "no device 2");
    rig.refused(create_with(PAGE, &properties(0), 1), "flags");
    let (mut untyped, mut nowhere) = (properties(0), properties(0));
    untyped.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_INVALID;
    nowhere.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID;
    rig.refused(create_with(PAGE, &untyped, 0), "must be pinned");
    rig.refused(create_with(PAGE, &nowhere, 0), "must be a device");
    let handle = create(PAGE).unwrap();
    release(handle).unwrap();
    rig.refused(release(handle), "not a live physical handle");
}

#[test]
fn a_mapping_puts_a_whole_handle_on_free_reserved_addresses() {
    let Some(rig) = Rig::new() else { return };
    let (start, handle) = (reserve(4 * PAGE, 0).unwrap(), create(2 * PAGE).unwrap());
    rig.refused(map(start, PAGE, PAGE, handle), "offset");
    rig.refused(map(start + 4096, 2 * PAGE, 0, handle), "the address");
    rig.refused(map(start, PAGE + 4096, 0, handle), "granularity");
    rig.refused(map(start, PAGE, 0, handle), "handle's size");
    rig.refused(map(start + 3 * STEP, 2 * PAGE, 0, handle), "not inside one reservation");
    map(start, 2 * PAGE, 0, handle).unwrap();
    rig.refused(map(start + STEP, 2 * PAGE, 0, handle), "already mapped");

    release(handle).unwrap();
    rig.refused(map(start + 2 * STEP, 2 * PAGE, 0, handle), "not a live physical handle");
    assert_eq!(rig.driver().used_memory(0), 2 * PAGE);
    unmap(start, 2 * PAGE).unwrap();
    assert_eq!(rig.driver().used_memory(0), 0);
    unreserve(start, 4 * PAGE).unwrap();
}

#[test]
fn unmap_and_set_access_take_only_whole_mappings() {
    let Some(rig) = Rig::new() else { return };
    let start = reserve(3 * PAGE, 0).unwrap();
    back(start, 2 * PAGE);
    rig.refused(unmap(start, PAGE), "only part");
    rig.refused(unmap(start + STEP, PAGE), "only part");
    rig.refused(unmap(start, 3 * PAGE), "not mapped");
    rig.refused(grant(start, PAGE, 0, READ), "only part");
    rig.refused(grant(start, 3 * PAGE, 0, READ), "not mapped");
    back(start + 2 * STEP, PAGE);
    tear_down(start, 3 * PAGE);
}

#[test]
fn every_new_mapping_needs_access_for_the_device_that_uses_it() {
    let Some(rig) = Rig::new() else { return };
    let (start, handle) = (reserve(PAGE, 0).unwrap(), create(PAGE).unwrap());
    map(start, PAGE, 0, handle).unwrap();
    rig.refused(download(&rig.a, start, 1), "cuMemSetAccess");
    grant(start, PAGE, 0, READ).unwrap();
    assert_eq!(download(&rig.a, start, 1).unwrap(), [FRESH]);
    rig.refused(fill(&rig.a, start, 1, 1), "cuMemSetAccess");
    grant(start, PAGE, 0, READ_WRITE).unwrap();

    let peer = CudaContext::new(1).unwrap().default_stream();
    rig.refused(fill(&peer, start, 1, 1), "not granted to device 1");
    grant(start, PAGE, 1, READ_WRITE).unwrap();
    fill(&peer, start, 1, 1).unwrap();
    peer.synchronize().unwrap();

    unmap(start, PAGE).unwrap();
    map(start, PAGE, 0, handle).unwrap();
    rig.refused(download(&rig.a, start, 1), "cuMemSetAccess");
    release(handle).unwrap();
    tear_down(start, PAGE);
}

#[test]
fn an_access_may_span_mappings_but_not_a_hole() {
    let Some(rig) = Rig::new() else { return };
    let start = reserve(2 * PAGE, 0).unwrap();
    let seam = start + STEP;
    back(start, PAGE);
    rig.refused(upload(&rig.a, seam - 2, &[1, 2, 3, 4]), &format!("unmapped address {seam:#x}"));
    back(seam, PAGE);
    upload(&rig.a, seam - 2, &[1, 2, 3, 4]).unwrap();
    assert_eq!(download(&rig.a, seam - 1, 4).unwrap(), [2, 3, 4, FRESH]);
    tear_down(start, 2 * PAGE);
}

#[test]
fn taking_a_mapping_away_under_pending_work_is_caught() {
    let Some(rig) = Rig::new() else { return };
    let start = reserve(2 * PAGE, 0).unwrap();
    back(start, PAGE);
    back(start + STEP, PAGE);
    fill(&rig.a, start, 1, 1).unwrap();
    unmap(start + STEP, PAGE).unwrap();
    grant(start, PAGE, 0, READ_WRITE).unwrap();
    rig.silent();
    grant(start, PAGE, 0, READ).unwrap();
    rig.caught("cuMemSetAccess: ");
    unmap(start, PAGE).unwrap();
    rig.caught("still has pending work");

    back(start, 2 * PAGE);
    fill(&rig.a, start, 1, 1).unwrap();
    rig.a.synchronize().unwrap();
    tear_down(start, 2 * PAGE);
}

#[test]
fn aliases_share_bytes_and_races_but_unmap_apart() {
    let Some(rig) = Rig::new() else { return };
    let (first, handle) = (reserve(2 * PAGE, 0).unwrap(), create(PAGE).unwrap());
    let second = first + STEP;
    map(first, PAGE, 0, handle).unwrap();
    map(second, PAGE, 0, handle).unwrap();
    release(handle).unwrap();
    grant(first, 2 * PAGE, 0, READ_WRITE).unwrap();

    fill(&rig.a, first, 5, 1).unwrap();
    assert_eq!(download(&rig.a, second, 1).unwrap(), [5]);
    rig.refused(copy(&rig.a, second, first, 1), "overlap");
    fill(&rig.a, first, 6, 1).unwrap();
    download(&rig.b, second, 1).unwrap();
    rig.caught("race");

    unmap(second, PAGE).unwrap();
    assert_eq!(download(&rig.a, first, 1).unwrap(), [6]);
    unmap(first, PAGE).unwrap();
    unreserve(first, 2 * PAGE).unwrap();
}

#[test]
fn support_can_be_turned_off() {
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as VMM;

    let Some(rig) = Rig::new() else { return };
    assert_eq!(rig.context.attribute(VMM), Ok(1));
    rig.driver().set_vmm_supported(false);
    assert_eq!(rig.context.attribute(VMM), Ok(0));
    assert_eq!([code(granularity()), code(reserve(PAGE, 0)), code(create(PAGE))], [801; 3]);
}
