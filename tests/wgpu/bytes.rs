//! Fills, transfers and copies of bytes that are not whole words.

use crate::rig::*;
use device_buddy::{backend::Wgpu, interop::wgpu::CommandScope};

on_adapter!(
    every_offset_and_size_leaves_the_bytes_around_alone,
    every_shift_is_copied_within_and_between_chunks,
    long_transfers_and_copies_go_in_pieces,
    threads_write_the_bytes_of_one_word,
    an_open_scope_does_not_undo_a_write_to_its_word,
    threads_share_the_staging_memory_and_the_quarantine,
    copies_cross_devices,
);

fn every_offset_and_size_leaves_the_bytes_around_alone(wgpu: &Wgpu) {
    let (pool, mut model) = (pool(wgpu), noise(16, 0));
    let mut buffer = pool.alloc_from_slice(&model).unwrap();
    for (start, size) in (0..4).flat_map(|start| (1..12).map(move |size| (start, size))) {
        let (range, values) = (start..start + size, noise(size, (start * 16 + size) as u64));
        buffer.view_mut(range.clone()).unwrap().set_zero().unwrap();
        model[range.clone()].fill(0);
        assert_eq!(buffer.read_to_vec().unwrap(), model, "zeros at {range:?}");
        buffer.view_mut(range.clone()).unwrap().write_from(&values).unwrap();
        model[range.clone()].copy_from_slice(&values);
        assert_eq!(buffer.read_to_vec().unwrap(), model, "a write at {range:?}");
        assert_eq!(buffer.view(range).unwrap().read_to_vec().unwrap(), values);
    }
}

fn every_shift_is_copied_within_and_between_chunks(wgpu: &Wgpu) {
    let (pool, values) = (pool(wgpu), noise(300, 1));
    let source = pool.alloc_from_slice(&values).unwrap();
    for (pool, shares) in [(pool.clone(), true), (pool.apart_from(&source), false)] {
        let mut model = noise(300, 2);
        let mut target = pool.alloc_from_slice(&model).unwrap();
        assert_eq!(target.handle() == source.handle(), shares);
        for (from, to) in (0..16).map(|both| (both / 4, both % 4)) {
            for size in [1, 2, 3, 4, 9, 256, 257] {
                let part = source.view(from..from + size).unwrap();
                target.view_mut(to..to + size).unwrap().copy_from(part).unwrap();
                model[to..to + size].copy_from_slice(&values[from..from + size]);
                assert_eq!(target.read_to_vec().unwrap(), model, "{size} from {from} to {to}");
            }
        }
    }
}

fn long_transfers_and_copies_go_in_pieces(wgpu: &Wgpu) {
    let (pool, size) = (pool(wgpu), 9 * MIB + 2);
    let mut model = noise(2 * size + 16, 3);
    let mut buffer = pool.alloc_zeroed::<u8>(model.len() + 1).unwrap();
    let mut all = buffer.view_mut(1..).unwrap();
    all.write_from(&model).unwrap();
    // The first keeps the place within a word, and the second does not.
    for to in [size + 2, size + 7] {
        let (front, mut back) = all.split_mut_at(to).unwrap();
        back.view_mut(..size).unwrap().copy_from(front.view(..size).unwrap()).unwrap();
        model.copy_within(..size, to);
        assert!(all.read_to_vec().unwrap() == model, "to {to}");
    }
}

fn threads_write_the_bytes_of_one_word(wgpu: &Wgpu) {
    let mut word = pool(wgpu).alloc_zeroed::<u8>(4).unwrap();
    let (front, back) = word.split_mut_at(2).unwrap();
    let bytes = [front, back].map(|half| <[_; 2]>::from(half.into_split(1).unwrap()));
    std::thread::scope(|threads| {
        for (index, mut byte) in (0..).zip(bytes.into_iter().flatten()) {
            threads.spawn(move || {
                for value in (1..=50).map(|round| 50 * index + round) {
                    byte.write_from(&[value]).unwrap();
                    assert_eq!(byte.read_to_vec().unwrap(), [value]);
                }
            });
        }
    });
    assert_eq!(word.read_to_vec().unwrap(), [50, 100, 150, 200]);
}

fn an_open_scope_does_not_undo_a_write_to_its_word(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let mut word = pool.alloc_from_slice(&[1u8, 2, 3, 4]).unwrap();
    let (front, mut back) = word.split_mut_at(1).unwrap();
    let mut scope = CommandScope::new(&pool).unwrap();
    let front = scope.write(front).unwrap();
    scope.zero(front).unwrap();
    back.write_from(&[7, 8, 9]).unwrap();
    // Or the staging memory would still hold the right bytes.
    pool.alloc_from_slice(&[5u8; 3]).unwrap();
    scope.submit().unwrap();
    assert_eq!(word.read_to_vec().unwrap(), [0, 7, 8, 9]);
}

fn threads_share_the_staging_memory_and_the_quarantine(wgpu: &Wgpu) {
    let work = |pool: &device_buddy::Pool<Wgpu>, seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..10 {
            let (values, lead) = (noise(random.usize(1..5000), random.u64(..)), random.usize(..5));
            let source = pool.alloc_from_slice(&values).unwrap();
            let mut target = pool.alloc_zeroed::<u8>(lead + values.len()).unwrap();
            let mut scope = CommandScope::new(pool).unwrap();
            let to = scope.write(target.view_mut(lead..).unwrap()).unwrap();
            let from = scope.hold(source).unwrap();
            let from = scope.staged(from, &[to][..random.usize(..2)]).unwrap();
            scope.copy(to, from).and(scope.submit()).unwrap();
            assert!(target.read_to_vec().unwrap() == [vec![0; lead], values].concat());
            target.free().unwrap();
            if random.u8(..8) == 0 {
                pool.trim().and(pool.check_buffers()).unwrap();
            }
        }
    };
    for is_checked in [false, true] {
        let pool = &builder(wgpu).red_zones(is_checked).poison(is_checked).build().unwrap();
        std::thread::scope(|threads| {
            (0..4).for_each(|seed| _ = threads.spawn(move || work(pool, seed)))
        });
        assert_eq!((pool.check(), pool.stats().live_blocks), (Ok(()), 0));
    }
}

fn copies_cross_devices(wgpu: &Wgpu) {
    let (other, values) = (device_with(Default::default()), noise(5 * MIB + 1, 4));
    let source = pool(wgpu).alloc_from_slice(&values).unwrap();
    let room = pool(&other).alloc_uninit(5 * MIB).unwrap();
    let copy = room.init_from(source.view(1..).unwrap()).unwrap();
    assert!(copy.read_to_vec().unwrap() == values[1..]);
}
