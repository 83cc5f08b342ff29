//! Borrowed and shared ranges of a buffer.

use crate::rig::*;
use device_buddy::{Error, backend::Backend};
use std::ops::Bound::{Excluded, Unbounded};

on_every_backend!(
    views_count_from_their_own_start,
    ranges_outside_the_buffer_are_refused,
    a_view_writes_only_its_own_range,
    halves_are_disjoint_and_split_again,
    views_cast_only_where_whole_and_aligned,
    shared_ranges_own_the_block_together,
);

fn views_count_from_their_own_start<B: Backend>(rig: &Rig<B>) {
    let buffer = rig.pool().alloc_from_slice(&[0u32, 1, 2, 3, 4, 5]).unwrap();
    let middle = buffer.view(1..5).unwrap();
    let inner = middle.view(1..=2).unwrap();
    assert_eq!((inner.address(), inner.size()), (buffer.address() + 8, 8));
    assert_holds(middle, &[1, 2, 3, 4]);
    assert_holds(inner, &[2, 3]);
    assert_holds(middle.view((Excluded(1), Unbounded)).unwrap(), &[3, 4]);
    assert_holds(buffer.view(6..).unwrap(), &[]);
}

#[expect(clippy::reversed_empty_ranges)]
fn ranges_outside_the_buffer_are_refused<B: Backend>(rig: &Rig<B>) {
    let mut buffer = rig.pool().alloc_zeroed::<u32>(6).unwrap();
    assert_fails!(buffer.view(..7), Error::OutOfBounds { start: 0, end: 7, len: 6, .. });
    assert_fails!(buffer.view(7..), Error::OutOfBounds { start: 7, .. });
    assert_fails!(buffer.view(4..3), Error::OutOfBounds { start: 4, end: 3, .. });
    assert_fails!(buffer.view(..=usize::MAX), Error::OutOfBounds { .. });
    assert_fails!(buffer.view((Excluded(usize::MAX), Unbounded)), Error::OutOfBounds { .. });
    assert_fails!(buffer.view(..2).unwrap().view(..3), Error::OutOfBounds { len: 2, .. });
    assert_fails!(buffer.view_mut(..=6), Error::OutOfBounds { end: 7, .. });
    assert_fails!(buffer.split_mut_at(7), Error::OutOfBounds { end: 7, .. });
    assert_fails!(buffer.into_shared().share(..7), Error::OutOfBounds { end: 7, .. });
}

fn a_view_writes_only_its_own_range<B: Backend>(rig: &Rig<B>) {
    let mut buffer = rig.pool().alloc_from_slice(&[9u16; 6]).unwrap();
    buffer.view_mut(1..3).unwrap().write_from(&[1, 2]).unwrap();
    buffer.view_mut(4..5).unwrap().set_zero().unwrap();
    buffer.view_mut(3..3).unwrap().set_zero().unwrap();
    assert_holds(&buffer, &[9, 1, 2, 9, 0, 9]);
}

fn halves_are_disjoint_and_split_again<B: Backend>(rig: &Rig<B>) {
    let mut buffer = rig.pool().alloc_from_slice(&[1u8, 2, 3, 4, 5]).unwrap();
    let (mut front, back) = buffer.split_mut_at(2).unwrap();
    let (mut middle, last) = back.into_split(1).unwrap();
    front.copy_from(&last).unwrap();
    middle.write_from(&[7]).unwrap();
    assert_holds(&buffer, &[4, 5, 7, 4, 5]);
    for mid in [0, 5] {
        let (front, back) = buffer.split_mut_at(mid).unwrap();
        assert_eq!((front.len(), back.len()), (mid, 5 - mid));
    }
}

fn views_cast_only_where_whole_and_aligned<B: Backend>(rig: &Rig<B>) {
    let mut bytes = rig.pool().alloc_zeroed::<u8>(12).unwrap();
    bytes.view_mut(4..8).unwrap().cast::<u32>().unwrap().write_from(&[u32::MAX]).unwrap();
    assert_holds(bytes.view(2..10).unwrap().cast::<u16>().unwrap(), &[0, 0xffff, 0xffff, 0]);
    let odd = bytes.address() + 1;
    let misaligned = bytes.view(1..5).unwrap().cast::<u32>();
    assert_fails!(misaligned, Error::BadCast { address, size: 4, .. } if address == odd);
    assert_fails!(bytes.view_mut(..6).unwrap().cast::<u32>(), Error::BadCast { size: 6, .. });
}

fn shared_ranges_own_the_block_together<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let whole = pool.alloc_from_slice(&[0x0101u16, 0x0202, 0x0303]).unwrap().into_shared();
    let tail = whole.share(1..).unwrap();
    let bytes = tail.share(1..).unwrap().cast::<u8>().unwrap();
    assert_fails!(whole.cast::<u32>(), Error::BadCast { size: 6, .. });
    drop(whole);
    let _neighbour = pool.alloc_zeroed::<u16>(3).unwrap();
    assert_holds(&tail.clone(), &[0x0202, 0x0303]);
    drop(tail);
    assert_holds(&bytes, &[3, 3]);
    assert_eq!(audit(&pool).live_blocks, 2);
    drop(bytes);
    assert_eq!(audit(&pool).live_blocks, 1);
}

#[test]
fn host_buffers_iterate_by_reference() {
    let pool = device_buddy::Pool::builder(device_buddy::backend::Host::new()).build().unwrap();
    let mut buffer = pool.alloc_from_slice(&[1u32, 2, 3]).unwrap();
    for value in &mut buffer {
        *value *= 10;
    }
    for value in &mut buffer.view_mut(1..).unwrap() {
        *value += 1;
    }
    assert_eq!(Vec::from_iter(&buffer), [&10, &21, &31]);
    assert_eq!(Vec::from_iter(&buffer.into_shared().share(2..).unwrap()), [&31]);
}
