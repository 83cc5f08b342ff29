//! What the properties and the fuzz targets have found, cut down to its cause.

use crate::shadow::watched::Watched;
use device_buddy::{Pool, backend::Sim};

const MIB: usize = 1 << 20;

#[test]
fn a_range_gives_up_its_free_end_for_the_last_bytes_under_the_limit() {
    let pool = Pool::builder(Sim::new()).limit(7 * MIB).huge_threshold(4 * MIB).build().unwrap();
    let _huge = pool.alloc_bytes(4 * MIB).unwrap();
    pool.reserve(2 * MIB).unwrap();

    let _rest = pool.alloc_bytes(3 * MIB).unwrap();
    assert_eq!(pool.stats().reserved_bytes, 7 * MIB);
}

#[test]
fn idle_memory_is_returned_for_a_request_that_only_a_range_can_hold() {
    let mut backend = Watched::new(Sim::new());
    backend.properties.max_chunk = 2 * MIB;
    backend.properties.ranges.as_mut().unwrap().span = 4 * MIB;
    let pool = Pool::builder(backend).limit(8 * MIB).build().unwrap();
    pool.reserve(4 * MIB).unwrap();

    let _large = pool.alloc_bytes(6 * MIB).unwrap();
    assert_eq!(pool.stats().reserved_bytes, 6 * MIB);
}

#[test]
fn an_aligned_request_takes_the_same_gap_once_the_range_has_grown() {
    let pool = Pool::builder(Sim::new()).build().unwrap();
    let workload = || {
        let [_first, misaligned, _between, aligned, _rest] =
            [256, 512, 3328, 512, 2 * MIB - 4608].map(|size| pool.alloc_bytes(size).unwrap());
        let gap = aligned.address();
        drop((misaligned, aligned));

        let small = pool.alloc_aligned::<u8>(512, 4096).unwrap();
        let _large = pool.alloc_bytes(2 * MIB).unwrap();
        assert_eq!(small.address(), gap);
        pool.stats().backend_calls
    };
    assert_eq!(workload(), workload());
}
