//! Buffers as `CudaSlice`s. The stand-in fails a test in which the driver frees one.

use crate::rig::*;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[test]
fn a_lent_slice_is_ordered_on_other_streams_too() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let [home, side, third] = [(); 3].map(|()| context.new_stream().unwrap());
    let pool = pool_on(&home);
    let (mut x, mut copy) = (filled(&pool, 1.0), filled(&pool, 0.0));
    third.memcpy_htod(&[2.0; LEN], &mut x).unwrap();
    lent(&x, |slice| side.memcpy_dtod(slice, &mut copy)).unwrap().unwrap();
    // SAFETY: the slice stays where it is.
    let written = unsafe { x.with_cuda_slice_mut(|slice| third.memcpy_htod(&[3.0; LEN], slice)) };
    written.unwrap().unwrap();
    assert_all(&x, 3.0);
    assert_all(&copy, 2.0);
}

#[test]
fn a_view_lends_only_its_range() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let pool = pool_on(&context().default_stream());
    let x = pool.alloc_from_slice(&[1u8, 2, 3, 4]).unwrap();
    let read = lent(x.view(1..3).unwrap(), |slice| pool.stream().clone_dtoh(slice));
    assert_eq!(read.unwrap().unwrap(), [2, 3]);
    assert_eq!(lent(x.view(..0).unwrap(), |slice| slice.len()), Ok(0));
}

#[test]
fn a_borrower_that_panics_frees_nothing() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let x = filled(&pool_on(&context().default_stream()), 1.0);
    assert!(catch_unwind(AssertUnwindSafe(|| lent(&x, |_| panic!()))).is_err());
    assert_all(&x, 1.0);
}

#[test]
fn only_the_lent_slice_is_taken_back() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let (pool, side) = (pool_on(&context.default_stream()), context.new_stream().unwrap());
    // SAFETY: the slice ends in `take_back`.
    let (mut slice, loan) = unsafe { filled(&pool, 1.0).lend() }.unwrap();
    side.memcpy_htod(&[2.0; LEN], &mut slice).unwrap();
    let (loan, _stranger) = loan.take_back(side.alloc_zeros(LEN).unwrap()).unwrap_err();
    assert_eq!(pool.stats().live_blocks, 1);
    assert_all(&loan.take_back(slice).unwrap(), 2.0);
    assert_eq!(pool.stats().live_blocks, 0);
}

#[test]
fn a_read_elsewhere_precedes_the_reuse_of_a_slice_that_is_taken_back() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
    let (pool, mut seen) = (pool_on(&home), filled(&pool_on(&side), 0.0));
    // SAFETY: the slice ends in `take_back`.
    let (slice, loan) = unsafe { filled(&pool, 1.0).lend() }.unwrap();
    side.memcpy_dtod(&slice, &mut seen).unwrap();
    drop(loan.take_back(slice).unwrap());
    assert_all(&filled(&pool, 2.0), 2.0);
    assert_all(&seen, 1.0);
}
