//! Copies to, from and between buffers.

use crate::rig::*;
use device_buddy::{Error, backend::Backend};

on_every_backend!(
    copies_need_equal_lengths,
    copies_leave_the_neighbours_alone,
    copies_cross_chunks_and_pools,
    contents_survive_growth_and_trimming,
);

fn copies_need_equal_lengths<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let mut buffer = pool.alloc_from_slice(&[1u32, 2, 3]).unwrap();
    for len in [0, 2, 4] {
        let (mut slice, other) = (vec![9; len], pool.alloc_zeroed(len).unwrap());
        for result in [buffer.write_from(&slice), buffer.copy_from(&other)] {
            assert_fails!(result, Error::LengthMismatch { from, to: 3, .. } if from == len);
        }
        let result = buffer.read_into(&mut slice);
        assert_fails!(result, Error::LengthMismatch { from: 3, to, .. } if to == len);
        assert_eq!(slice, vec![9; len]);
    }
    assert_holds(&buffer, &[1, 2, 3]);
}

fn copies_leave_the_neighbours_alone<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let [left, mut middle, right] = [1u8, 2, 3].map(|x| pool.alloc_from_slice(&[x; 256]).unwrap());
    middle.set_zero().unwrap();
    assert_holds(&middle, &[0; 256]);
    middle.write_from(&[7; 256]).unwrap();
    assert_holds(&middle, &[7; 256]);
    middle.copy_from(&right).unwrap();
    assert_holds(&middle, &[3; 256]);
    assert_holds(&left, &[1; 256]);
    assert_holds(&right, &[3; 256]);
    audit(&pool);
}

fn copies_cross_chunks_and_pools<B: Backend>(rig: &Rig<B>) {
    let (here, there) = (rig.pool(), rig.pool());
    let source = here.alloc_from_slice(&[5u64, 6, 7]).unwrap();
    let _rest_of_chunk = here.alloc_bytes(here.stats().largest_free_block).unwrap();
    let near = here.alloc_uninit(3).unwrap().init_from(&source).unwrap();
    let mut far = there.alloc_zeroed(2).unwrap();
    far.copy_from(near.view(1..).unwrap()).unwrap();
    drop((source, near));
    let _reuse = here.alloc_zeroed::<u64>(3).unwrap();
    assert_holds(&far, &[6, 7]);
}

fn contents_survive_growth_and_trimming<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool();
    let _lead = pool.alloc_bytes(2 * MIB - 4 * KIB).unwrap();
    // In a range this lies across two mappings.
    let values: Vec<u32> = (0..4096).collect();
    let buffer = pool.alloc_from_slice(&values).unwrap();
    drop(pool.alloc_bytes(16 * MIB).unwrap());
    assert!(pool.trim().unwrap() >= 14 * MIB);
    assert_holds(&buffer, &values);
}
