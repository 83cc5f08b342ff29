//! A warm allocation and its drop, against `create_buffer` and its drop, on one device.
//!
//! Neither side touches the memory or submits anything. The device has wgpu's default memory hints, under
//! which it cuts buffers from large blocks of its own.

use device_buddy::{Pool, backend::Wgpu};
use device_buddy_benches::{
    Outcome,
    timing::{Race, print_table},
};
use std::hint::black_box;
use wgpu::BufferUsages;

const PAIRS: usize = 4096;
const ROUNDS: usize = 31;

/// A name, the sizes that take turns, and how many buffers are live at once.
const LOADS: [(&str, [usize; 2], usize); 9] = [
    ("256 B", [256; 2], 1),
    ("64 KiB", [64 << 10; 2], 1),
    ("1 MiB", [1 << 20; 2], 1),
    ("16 MiB", [16 << 20; 2], 1),
    ("64 MiB", [64 << 20; 2], 1),
    ("64 × 64 KiB", [64 << 10; 2], 64),
    ("4 KiB, 64 KiB", [4 << 10, 64 << 10], 1),
    ("2 MiB, 4 MiB", [2 << 20, 4 << 20], 1),
    ("8 × 4 MiB", [4 << 20; 2], 8),
];

fn main() -> Outcome {
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    let adapter = pollster::block_on(instance.request_adapter(&options))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let backend = Wgpu::new(&device, &queue)?;
    println!("adapter: {backend}\n");

    let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
    let mut races = Vec::new();
    for (_, size, live) in LOADS {
        let pool = Pool::builder(backend.clone()).build()?;
        let descriptor = |size| wgpu::BufferDescriptor {
            label: None,
            size: size as u64,
            usage,
            mapped_at_creation: false,
        };
        let mut race = Race::default();
        race.enter("Pool", || {
            churn(size, live, |size| pool.alloc_bytes(size).expect("there is no limit"))
        });
        race.enter("create_buffer", || {
            churn(size, live, |size| device.create_buffer(&descriptor(size)))
        });
        races.push(race.run(ROUNDS, PAIRS));
    }
    print_table(LOADS.iter().map(|(name, ..)| *name), &races);
    print!("{:36}", "create_buffer / Pool");
    races.iter().for_each(|race| print!(" {:14.1}", race.of("create_buffer") / race.of("Pool")));
    println!();
    Ok(())
}

/// Makes `live` buffers and drops them, again and again.
#[inline(always)]
fn churn<T>(sizes: [usize; 2], live: usize, make: impl Fn(usize) -> T) {
    let make = |turn: usize| make(black_box(sizes[turn % 2]));
    if live == 1 {
        return (0..PAIRS).for_each(|turn| _ = black_box(&make(turn)));
    }
    let mut buffers = Vec::with_capacity(live);
    for _ in 0..PAIRS / live {
        buffers.extend((0..live).map(make));
        black_box(&mut buffers).clear();
    }
}
