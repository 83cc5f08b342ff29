//! Plain and pinned allocations.

use cudarc::driver::{result, sys};

use crate::rig::*;

#[test]
fn fresh_memory_is_dirty_and_no_more_aligned_than_promised() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(PAGE).unwrap();
    assert_eq!(buffer % 512, 256);
    assert_eq!(download(&rig.a, buffer + 1000, 3).unwrap(), [FRESH; 3]);
    rig.finish(&[buffer]);
}

#[test]
fn an_access_must_stay_inside_a_live_allocation() {
    let Some(rig) = Rig::new() else { return };
    let buffer = allocate(100).unwrap();
    assert_eq!(download(&rig.a, buffer, 100).unwrap().len(), 100);
    rig.refused(fill(&rig.a, buffer, 0, 101), "leaves the allocation");
    rig.refused(upload(&rig.a, buffer - 1, &[0; 2]), "unmapped");
    rig.refused(fill(&rig.a, buffer, 0, usize::MAX), "wrap around");
    rig.refused(copy(&rig.a, buffer + 9, buffer, 10), "overlap");
    rig.refused(upload_from(&rig.a, buffer, (buffer + 50) as _, 1), "is a device address");
    free(buffer).unwrap();
    rig.refused(download(&rig.a, buffer, 1), "unmapped");
}

#[test]
fn a_free_must_name_a_live_allocation_of_its_kind() {
    let Some(rig) = Rig::new() else { return };
    let (buffer, host) = (allocate(512).unwrap(), pin(512).unwrap());
    rig.refused(allocate(0), "the size is zero");
    rig.refused(free(buffer + 256), "not the start");
    rig.refused(free(host as u64), "not the start of a live device allocation");
    rig.refused(unpin(buffer as _), "not the start of a live pinned allocation");
    free(buffer).unwrap();
    unpin(host).unwrap();
    rig.refused(free(buffer), "not the start");
}

#[test]
fn freeing_under_pending_work_is_caught_unless_the_host_waited() {
    let Some(rig) = Rig::new() else { return };
    for wait in [false, true] {
        let (buffer, host) = (allocate(8).unwrap(), pin(8).unwrap());
        download_to(&rig.a, host, buffer, 8).unwrap();
        if wait { &rig.a } else { &rig.b }.synchronize().unwrap();
        free(buffer).unwrap();
        unpin(host).unwrap();
        let expected: &[&str] = if wait { &[] } else { &["cuMemFree: ", "cuMemFreeHost: "] };
        assert_mentions(&rig.driver().take_violations(), expected);
    }
}

#[test]
fn running_out_of_memory_is_an_error_but_no_violation() {
    let Some(rig) = Rig::new() else { return };
    assert_eq!(rig.context.total_mem(), Ok(80 << 30));
    rig.driver().set_memory(0, 1000);
    let buffer = allocate(600).unwrap();
    assert_eq!(rig.context.mem_get_info(), Ok((400, 1000)));
    assert_eq!([401, usize::MAX].map(|len| code(allocate(len))), [2, 2]);
    assert_eq!([code(create(PAGE)), code(pin(1 << 40))], [2, 2]);
    free(buffer).unwrap();
    assert_eq!(rig.driver().used_memory(0), 0);
}

#[test]
fn huge_buffers_and_many_small_copies_are_cheap() {
    let Some(rig) = Rig::new() else { return };
    const LEN: usize = 18 << 30;
    const COPIES: u64 = 50_000;
    let (source, target) = (allocate(LEN).unwrap(), allocate(LEN + 5).unwrap());
    let stride = LEN as u64 / COPIES;
    fill(&rig.a, source, 0xFF, LEN).unwrap();
    for index in 0..COPIES {
        upload(&rig.a, source + index * stride, &index.to_le_bytes()).unwrap();
    }
    copy(&rig.a, target + 5, source, LEN).unwrap();
    for index in 0..COPIES {
        let bytes = download(&rig.a, target + 5 + index * stride + 1, 8).unwrap();
        assert_eq!(bytes, (index >> 8 | 0xFF << 56).to_le_bytes());
    }
    rig.finish(&[source, target]);
}

#[test]
fn pool_calls_are_validated() {
    use sys::CUmemPool_attribute::*;

    let Some(rig) = Rig::new() else { return };
    let mut threshold = u64::MAX;
    let value = (&raw mut threshold).cast();
    // SAFETY: the stand-in checks the handles, and `value` outlives the calls.
    unsafe {
        let pool = result::device::get_default_mem_pool(0).unwrap();
        assert_eq!(result::device::get_mem_pool(0), Ok(pool));
        result::mem_pool::set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value).unwrap();
        result::mem_pool::trim_to(pool, 0).unwrap();
        let read_only = CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
        rig.refused(result::mem_pool::set_attribute(pool, read_only, value), "cannot be set");
        rig.refused(result::mem_pool::trim_to(std::ptr::null_mut(), 0), "not a memory pool");
    }
}
