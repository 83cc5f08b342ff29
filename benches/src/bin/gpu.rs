//! Allocation logs on a GPU: our pool against cudarc's own `alloc`.

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use device_buddy::{Growth, Pool, backend::Cuda};
use device_buddy_benches::{
    Outcome, gpu,
    subjects::Subject,
    timing::{Race, Times, print_table},
    workload::{Player, Workload},
};
use std::sync::Arc;

const ROUNDS: usize = 7;
const OURS: &str = "Pool, range";

/// cudarc's `alloc`, which takes from the driver's stream-ordered pool.
struct Cudarc(Arc<CudaStream>);

impl Subject for Cudarc {
    type Block = CudaSlice<u8>;

    fn alloc(&mut self, size: usize) -> CudaSlice<u8> {
        // SAFETY: the memory is never read.
        unsafe { self.0.alloc(size) }.unwrap()
    }

    unsafe fn free(&mut self, _block: CudaSlice<u8>) {}
}

fn main() -> Outcome {
    let Some(context) = gpu::any_device()? else { return Ok(()) };
    let is_dry_run = gpu::is_stand_in(&context)?;

    let workloads = Workload::from_arguments()?;
    let rounds = if is_dry_run { 1 } else { ROUNDS };
    let races =
        workloads.iter().map(|it| race(&context, it, rounds)).collect::<Outcome<Vec<_>>>()?;
    if is_dry_run {
        println!("{}", gpu::NO_FIGURES);
        return Ok(());
    }
    let mean = print_table(workloads.iter().map(|workload| &*workload.name), &races);
    for (peer, _) in mean.0.iter().filter(|(name, _)| name.starts_with("cudarc")) {
        mean.print_ratio(peer, OURS);
    }
    Ok(())
}

/// Each run ends with a synchronize, as a step of a real program does. That is when the driver's
/// pool gives back what is over its release threshold.
fn race(context: &Arc<CudaContext>, workload: &Workload, rounds: usize) -> Outcome<Times> {
    let stream = context.default_stream();
    let mut race = Race::default();
    for (name, growth) in [(OURS, Growth::Range), ("Pool, chunks", Growth::Chunks)] {
        let pool = Pool::builder(Cuda::new(context)?).growth(growth).build()?;
        let (mut player, stream) = (Player::new(pool, workload.slots), &stream);
        race.enter(name, move || {
            player.play(&workload.steps);
            stream.synchronize().unwrap();
        });
    }
    for (name, threshold, is_tracking) in [
        ("cudarc, default", 0, true),
        ("cudarc, default, no tracking", 0, false),
        ("cudarc, raised", u64::MAX, true),
        ("cudarc, raised, no tracking", u64::MAX, false),
    ] {
        let (mut player, stream) = (Player::new(Cudarc(stream.clone()), workload.slots), &stream);
        race.enter(name, move || {
            configure(context, threshold, is_tracking).unwrap();
            player.play(&workload.steps);
            stream.synchronize().unwrap();
        });
    }
    let times = race.run(rounds, workload.steps.len());
    configure(context, 0, true)?;
    stream.synchronize()?;
    Ok(times)
}

fn configure(context: &CudaContext, release_threshold: u64, is_tracking: bool) -> Outcome {
    gpu::set_release_threshold(context, release_threshold)?;
    // SAFETY: no slice is live, and there is only one stream.
    unsafe {
        if is_tracking { context.enable_event_tracking() } else { context.disable_event_tracking() }
    }
    Ok(())
}
