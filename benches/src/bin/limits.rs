//! How close to its peak a workload can be limited, and what that costs in driver calls.

use device_buddy::{
    Pool,
    backend::{Backend, Cuda, Host, Sim},
};
use device_buddy_benches::{
    Outcome,
    calls::memory_calls,
    workload::{Step, Workload},
};
use stand_in_cuda::Gpu;

const MIB: usize = 1 << 20;

fn main() -> Outcome {
    let mut workloads = Workload::from_arguments()?;
    if std::env::args_os().len() == 1 {
        workloads.extend(
            [(1, 64), (2, 512), (3, 2048)].map(|(seed, largest)| serving(seed, largest * MIB)),
        );
    }
    println!(
        "Least limit for three passes, as MiB over the peak; the target is 1% of the peak and 32 MiB."
    );
    println!(
        "The stand-in's calls in two passes, on a device of 80 GiB, and of 1.25 and 1.05 times the peak."
    );
    println!(
        "{:16} {:>8} {:>7} {:>6} {:>6} {:>47}",
        "", "peak MiB", "target", "Sim", "Host", "calls"
    );
    for workload in &workloads {
        let peak = workload.peak();
        let over = [least_limit(workload, Sim::new), least_limit(workload, Host::new)];
        let [sim, host] = over.map(|limit| (limit - peak).div_ceil(MIB));
        print!(
            "{:16} {:8} {:7} {sim:6} {host:6}",
            workload.name,
            peak / MIB,
            peak / 100 / MIB + 32
        );
        for memory in [80 << 30, peak / 4 * 5, peak / 20 * 21] {
            match driver_calls(workload, memory)? {
                Some([first, second]) => print!(" {first:8}/{second:<6}"),
                None => print!(" {:>15}", "does not fit"),
            }
        }
        println!();
    }
    Ok(())
}

/// The calls that take or return memory in each of two passes, as the stand-in driver counts them.
fn driver_calls(workload: &Workload, memory: usize) -> Outcome<Option<[u64; 2]>> {
    let gpu = Gpu::acquire_stand_in().ok_or("the stand-in driver cannot run here")?;
    let driver = gpu.stand_in().ok_or("this is no stand-in")?;
    driver.set_memory(0, memory);
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let pass = || {
        let before = memory_calls(driver);
        completes(workload, &pool).then(|| memory_calls(driver) - before)
    };
    Ok(pass().zip(pass()).map(Into::into))
}

fn completes<B: Backend>(workload: &Workload, pool: &Pool<B>) -> bool {
    let mut slots = Vec::from_iter((0..workload.slots).map(|_| None));
    workload.steps.iter().all(|&Step { slot, size }| {
        slots[slot].take().is_some()
            || pool.alloc_bytes(size).map(|it| slots[slot] = Some(it)).is_ok()
    })
}

/// Finds the least limit under which the workload runs, by bisection, to a mebibyte.
fn least_limit<B: Backend>(workload: &Workload, backend: fn() -> B) -> usize {
    let mut fails = workload.peak();
    let mut fits = 2 * fails + 64 * MIB;
    while fits - fails > MIB {
        let limit = fails.midpoint(fits);
        let pool = Pool::builder(backend()).limit(limit).build();
        *if pool.is_ok_and(|pool| (0..3).all(|_| completes(workload, &pool))) {
            &mut fits
        } else {
            &mut fails
        } = limit;
    }
    fits
}

/// A made-up server whose shapes vary widely. Each request keeps state of its own size for a random
/// time, and passes through layers whose activations have its size too.
fn serving(seed: u64, largest: usize) -> Workload {
    const REQUESTS: usize = 24;
    let (mut rng, mut steps) = (fastrand::Rng::with_seed(seed), Vec::new());
    let weights = REQUESTS + 3..REQUESTS + 43;
    steps.extend(weights.clone().map(|slot| Step { slot, size: largest / 8 }));
    for request in 0..600 {
        let size = (largest as f64 / 2f64.powf(7.0 * rng.f64())) as usize;
        let slot = if request < REQUESTS { request } else { rng.usize(..REQUESTS) };
        steps.extend((request >= REQUESTS).then_some(Step { slot, size: 0 }));
        steps.push(Step { slot, size: size / 2 });
        for _ in 0..4 {
            let layer = [(0, size / 4), (1, size), (0, 0), (2, size / 4), (1, 0), (2, 0)];
            steps.extend(layer.map(|(slot, size)| Step { slot: REQUESTS + slot, size }));
        }
    }
    steps.extend((0..REQUESTS).chain(weights.clone()).map(|slot| Step { slot, size: 0 }));
    Workload { name: format!("serving, {} MiB", largest / MIB), steps, slots: weights.end }
}
