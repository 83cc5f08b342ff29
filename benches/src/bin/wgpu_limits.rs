//! How close to its peak a workload can be limited on wgpu, and how many chunks it makes.
//!
//! Every size is divided by each of the scales, so that the traces fit any adapter. No memory is touched.

use device_buddy::{Pool, backend::Wgpu};
use device_buddy_benches::{
    Outcome,
    workload::{Step, Workload},
};

const SCALES: [usize; 3] = [8, 32, 128];
const TARGET: f64 = 1.15;

fn main() -> Outcome {
    let gpu = Wgpu::open()?;
    println!("adapter: {gpu}\n");
    println!(
        "For each scale: the least limit for three passes over the peak, whose target is {TARGET};"
    );
    println!(
        "then with no limit, the reserved bytes over the peak and the calls of the first and the third pass;"
    );
    for mut workload in Workload::from_arguments()? {
        print!("{:16}", workload.name);
        let sizes = Vec::from_iter(workload.steps.iter().map(|step| step.size));
        for scale in SCALES {
            for (step, size) in workload.steps.iter_mut().zip(&sizes) {
                step.size = size.div_ceil(scale);
            }
            let (peak, pool) = (workload.peak() as f64, Pool::builder(gpu.clone()).build()?);
            let [first, _, third] =
                calls_of_passes(&workload, &pool).ok_or("the adapter is too small")?;
            let reserved = pool.stats().peak_reserved_bytes as f64 / peak;
            drop(pool);
            let least = least_limit(&workload, &gpu) as f64 / peak;
            let pool = Pool::builder(gpu.clone()).limit((1.5 * peak) as usize).build()?;
            let [.., limited] = calls_of_passes(&workload, &pool).ok_or("it does not fit")?;
            print!(" | 1/{scale:<3} {least:5.3} {reserved:4.2} {first:4}/{third:<3} {limited:4}");
        }
        println!();
    }
    Ok(())
}

fn calls_of_passes(workload: &Workload, pool: &Pool<Wgpu>) -> Option<[u64; 3]> {
    let pass = || {
        let before = pool.stats().backend_calls;
        completes(workload, pool).then(|| pool.stats().backend_calls - before)
    };
    Some([pass()?, pass()?, pass()?])
}

fn completes(workload: &Workload, pool: &Pool<Wgpu>) -> bool {
    let mut slots = Vec::from_iter((0..workload.slots).map(|_| None));
    workload.steps.iter().all(|&Step { slot, size }| {
        slots[slot].take().is_some()
            || pool.alloc_bytes(size).map(|it| slots[slot] = Some(it)).is_ok()
    })
}

/// Bisects to a thousandth of the peak.
fn least_limit(workload: &Workload, gpu: &Wgpu) -> usize {
    let peak = workload.peak();
    let (mut fails, mut fits) = (peak, 2 * peak);
    while fits - fails > peak / 1000 {
        let limit = fails.midpoint(fits);
        let pool = Pool::builder(gpu.clone()).limit(limit).build();
        let is_enough = pool.is_ok_and(|pool| calls_of_passes(workload, &pool).is_some());
        *if is_enough { &mut fits } else { &mut fails } = limit;
    }
    fits
}
