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

/// A name, the size of a buffer, and how many are live at once.
const LOADS: [(&str, usize, usize); 8] = [
    ("256 B", 256, 1),
    ("4 KiB", 4 << 10, 1),
    ("64 KiB", 64 << 10, 1),
    ("1 MiB", 1 << 20, 1),
    ("4 MiB", 4 << 20, 1),
    ("16 MiB", 16 << 20, 1),
    ("64 MiB", 64 << 20, 1),
    ("64 × 64 KiB", 64 << 10, 64),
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
        let roomy = Pool::builder(backend.clone()).cached_size_limit(16 << 20).build()?;
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: size as u64,
            usage,
            mapped_at_creation: false,
        };
        let mut race = Race::default();
        for (name, pool) in [("Pool", &pool), ("Pool, caching 16 MiB", &roomy)] {
            race.enter(name, move || {
                churn(live, || pool.alloc_bytes(black_box(size)).expect("there is no limit"))
            });
        }
        race.enter("create_buffer", || {
            churn(live, || device.create_buffer(black_box(&descriptor)))
        });
        races.push(race.run(ROUNDS, PAIRS));
    }
    print_table(LOADS.iter().map(|(name, ..)| *name), &races);
    for name in ["Pool", "Pool, caching 16 MiB"] {
        print!("{:36}", format!("create_buffer / {name}"));
        races.iter().for_each(|race| print!(" {:14.1}", race.of("create_buffer") / race.of(name)));
        println!();
    }
    Ok(())
}

/// Makes `live` buffers and drops them, again and again.
#[inline(always)]
fn churn<T>(live: usize, make: impl Fn() -> T) {
    if live == 1 {
        return (0..PAIRS).for_each(|_| _ = black_box(&make()));
    }
    let mut buffers = Vec::with_capacity(live);
    for _ in 0..PAIRS / live {
        buffers.extend((0..live).map(|_| make()));
        black_box(&mut buffers).clear();
    }
}
