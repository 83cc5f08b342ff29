//! Blocks held by address, and each way that freeing one can be refused.

use crate::rig::*;
use device_buddy::{
    BadFree, BlockState, Error, Pool,
    backend::{Addressable, Backend, Host},
};

on_addressable_backends!(
    a_raw_block_stays_live_until_its_address_is_freed,
    an_empty_buffer_has_the_null_address,
    foreign_addresses_are_refused,
    interior_addresses_name_their_block,
    a_buffers_own_address_is_refused,
    a_double_free_is_refused_after_merging_and_trimming,
    huge_blocks_are_told_apart_in_the_same_ways,
);

fn free<B: Backend<Memory: Addressable>>(pool: &Pool<B>, address: usize) -> Result<(), BadFree> {
    // SAFETY: these tests own all raw blocks of their pools, and never touch their memory.
    match unsafe { pool.free_raw(address) } {
        Ok(()) => Ok(()),
        Err(Error::BadFree { address: named, reason, .. }) if named == address => Err(reason),
        Err(other) => panic!("{other}"),
    }
}

fn a_raw_block_stays_live_until_its_address_is_freed<B: Backend<Memory: Addressable>>(
    rig: &Rig<B>,
) {
    let pool = rig.pool();
    let buffer = pool.alloc_zeroed::<f32>(250).unwrap();
    let address = buffer.address();
    assert_eq!(buffer.into_raw(), address);
    let other = pool.alloc_bytes(1000).unwrap();
    assert_ne!(other.address(), address);
    other.free().unwrap();
    assert_eq!((audit(&pool).requested_bytes, pool.blocks()[0].state), (1000, BlockState::Raw));
    assert_eq!(free(&pool.clone(), address), Ok(()));
    assert_eq!(audit(&pool).live_blocks, 0);

    assert_eq!(pool.alloc_bytes(1000).unwrap().into_raw(), address);
    assert_eq!(free(&pool, address), Ok(()));
}

fn an_empty_buffer_has_the_null_address<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool();
    pool.reserve(1).unwrap();
    assert_eq!(pool.alloc_bytes(0).unwrap().into_raw(), 0);
    assert_eq!([free(&pool, 0), free(&pool, 0)], [Ok(()); 2]);
}

fn foreign_addresses_are_refused<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool();
    let own = pool.alloc_bytes(64).unwrap().into_raw();
    let past_end = own - rig.header() + 2 * MIB;
    for address in [1, own - rig.header() - 1, past_end, (&raw const own).addr(), usize::MAX] {
        assert_eq!(free(&pool, address), Err(BadFree::Foreign), "{address:#x}");
    }
    assert_eq!(free(&rig.pool(), own), Err(BadFree::Foreign));
    assert_eq!(free(&pool, own), Ok(()));
}

fn interior_addresses_name_their_block<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool();
    let owned = pool.alloc_bytes(1000).unwrap();
    let raw = pool.alloc_bytes(1000).unwrap().into_raw();
    for start in [owned.address(), raw] {
        for offset in [1, 256, 999] {
            let result = free(&pool, start + offset);
            assert_fails!(result, BadFree::Interior { block, .. } if block == start);
        }
    }
    assert_eq!(audit(&pool).live_blocks, 2);
    assert_eq!(free(&pool, raw), Ok(()));
}

fn a_buffers_own_address_is_refused<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool();
    let address = pool.alloc_bytes(4).unwrap().into_raw();
    assert_eq!(free(&pool, address), Ok(()));
    let successor = pool.alloc_from_slice(&[42u32]).unwrap();
    assert_eq!(successor.address(), address);
    assert_eq!(free(&pool, address), Err(BadFree::Owned));
    assert_holds(&successor, &[42]);
    assert_eq!(successor.free(), Ok(()));
}

fn a_double_free_is_refused_after_merging_and_trimming<B: Backend<Memory: Addressable>>(
    rig: &Rig<B>,
) {
    let pool = rig.pool();
    let addresses = [(); 3].map(|()| pool.alloc_bytes(1000).unwrap().into_raw());
    for address in addresses {
        assert_eq!(free(&pool, address), Ok(()));
        assert_eq!(free(&pool, address), Err(BadFree::DoubleFree));
    }
    assert_eq!(pool.trim(), Ok(2 * MIB));
    assert_eq!(addresses.map(|address| free(&pool, address)), [Err(BadFree::DoubleFree); 3]);
    audit(&pool);
}

fn huge_blocks_are_told_apart_in_the_same_ways<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.huge_threshold(4 * MIB));
    let huge = pool.alloc_aligned::<u8>(4 * MIB, 64 * KIB).unwrap();
    assert_eq!(free(&pool, huge.address()), Err(BadFree::Owned));
    let address = huge.into_raw();
    assert_fails!(free(&pool, address + MIB), BadFree::Interior { block, .. } if block == address);
    assert_eq!(free(&pool, address), Ok(()));
    assert_eq!(free(&pool, address), Err(BadFree::DoubleFree));
    pool.trim().unwrap();
    assert_eq!(audit(&pool).reserved_bytes, 0);
    assert_eq!(free(&pool, address), Err(BadFree::DoubleFree));
}

#[test]
fn a_descriptor_in_a_payload_does_not_make_a_block() {
    let pool = Pool::builder(Host::new()).build().unwrap();
    let address = pool.alloc_from_slice(&[7u8; 256]).unwrap().into_raw();
    let payload = std::ptr::with_exposed_provenance_mut::<u8>(address);
    // SAFETY: the block is ours, and its descriptor takes the 64 bytes before it.
    unsafe {
        assert_eq!(payload.add(255).read(), 7);
        payload.copy_from(payload.sub(64), 64);
    }
    assert_fails!(free(&pool, address + 64), BadFree::Interior { .. });
    assert_eq!(free(&pool, address), Ok(()));
}
