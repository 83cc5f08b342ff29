//! Planned buffers that are freed on other threads.

use crate::rig::*;
use device_buddy::Steps;

#[test]
fn the_region_goes_back_once_whoever_leaves_last() {
    explore(3, |growth| {
        let pool = stalled(growth);
        let mut steps = Steps::new(&pool).unwrap();
        drop(steps.begin().unwrap().alloc_bytes(256).unwrap());
        let planned = steps.begin().unwrap().alloc_bytes(256).unwrap();
        let freeing = spawn(move || drop(planned));
        let next = steps.begin().unwrap().alloc_bytes(256).unwrap();
        drop((steps, next));
        freeing.join().unwrap();
        finish(pool, Vec::new());
    });
}
