//! What streams cost in memory, order and driver calls. The stand-in driver counts these; nothing
//! here is a time, or a GPU's figure.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use device_buddy::{Pool, backend::Cuda, interop::cudarc::OnStream};
use device_buddy_benches::{Outcome, gpu::load_saxpy};
use stand_in_cuda::{Gpu, StandIn};
use std::sync::Arc;

const STEPS: usize = 100;
const MIB: usize = 1 << 20;

/// What a step allocates: the buffers that the consumer reads, and the producer's own.
const SHAPES: [(&str, &[usize], &[usize]); 5] = [
    ("one 8 MiB buffer", &[8 * MIB], &[]),
    ("one 2 GiB buffer", &[2048 * MIB], &[]),
    ("four buffers, 1 to 24 MiB", &[MIB, 24 * MIB, 3 * MIB, 10 * MIB], &[]),
    ("32 MiB, and 16 MiB of scratch", &[32 * MIB], &[16 * MIB]),
    ("64 buffers of 64 KiB", &[64 << 10; 64], &[]),
];

fn main() -> Outcome {
    if Gpu::acquire_stand_in().is_none() {
        return Ok(());
    }
    println!("A producer and a consumer stream, with the host {STEPS} steps ahead:");
    println!(
        "{:32} {:>22} {:>22} {:>11}",
        "", "reserved / one stream", "longest chain / work", "host waits"
    );
    for (name, handed_over, scratch) in SHAPES {
        let [alone, (reserved, chain, waits)] =
            [pipeline(false, handed_over, scratch)?, pipeline(true, handed_over, scratch)?];
        println!("{name:32} {:22.2} {chain:22.2} {waits:11}", reserved as f64 / alone.0 as f64);
    }

    let gpu = Gpu::acquire_stand_in().ok_or("the stand-in is gone")?;
    let (driver, context) = (gpu.stand_in().ok_or("this is no stand-in")?, CudaContext::new(0)?);
    println!("\nDriver calls for a warm allocation and its drop:");
    for (name, stream) in [
        ("default", context.default_stream()),
        ("per-thread", context.per_thread_stream()),
        ("created", context.new_stream()?),
    ] {
        let pool = Pool::builder(Cuda::on_stream(&stream)?).build()?;
        let calls = |work: &dyn Fn() -> Outcome| -> Outcome<u64> {
            let before = work().map(|()| driver.calls())?;
            work().map(|()| driver.calls() - before)
        };
        let ours = calls(&|| Ok(pool.alloc_bytes(MIB).map(drop)?))?;
        // SAFETY: the memory is never read.
        let theirs = calls(&|| Ok(unsafe { stream.alloc::<u8>(MIB) }.map(drop)?))?;
        println!("{name:>10} stream: pool {ours}, cudarc {theirs}");
    }
    across_streams(driver, &context)
}

fn across_streams(driver: &StandIn, context: &Arc<CudaContext>) -> Outcome {
    let (home, side, saxpy) = (context.new_stream()?, context.new_stream()?, load_saxpy(context)?);
    let pool = Pool::builder(Cuda::on_stream(&home)?).build()?;
    let calls = |work: &mut dyn FnMut() -> Outcome| -> Outcome<f64> {
        let mut steps = || (0..STEPS).try_for_each(|_| work()).map(|()| driver.calls());
        let before = steps()?;
        Ok((steps()? - before) as f64 / STEPS as f64)
    };
    macro_rules! launch {
        ($stream:expr, $x:expr, $y:expr) => {{
            let mut launch = $stream.launch_builder(&saxpy);
            launch.arg(&1.0f32).arg($x).arg($y).arg(&1u32);
            // SAFETY: the arguments match the kernel, and hold one value each.
            Ok(unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.map(drop)?)
        }};
    }
    println!("\nDriver calls for a launch on two buffers:");
    for (name, stream) in [("the home stream", &home), ("another", &side)] {
        let (x, mut y) = (pool.alloc_zeroed::<f32>(1)?, pool.alloc_zeroed::<f32>(1)?);
        let plain = calls(&mut || launch!(stream, &x, &mut y))?;
        let explicit = calls(&mut || {
            let (x, y) = (OnStream::read(&x, stream)?, OnStream::write(&mut y, stream)?);
            launch!(stream, &x, &y)
        })?;
        let (x, mut y) = (home.alloc_zeros::<f32>(1)?, home.alloc_zeros::<f32>(1)?);
        let theirs = calls(&mut || launch!(stream, &x, &mut y))?;
        println!("on {name}: plain {plain}, OnStream {explicit}, cudarc {theirs}");
    }

    println!("\nDriver calls for a buffer that one stream fills and a kernel on another reads:");
    for (name, keeps_up) in [("far behind", false), ("keeping up", true)] {
        let calls = |work: &mut dyn FnMut() -> Outcome| {
            calls(&mut || work().map(|()| _ = keeps_up.then(|| driver.run_pending())))
        };
        let mut y = pool.alloc_zeroed::<f32>(1)?;
        let plain = calls(&mut || {
            let x = pool.alloc_zeroed::<f32>(2 * MIB)?;
            launch!(side, &x, &mut y)
        })?;
        let explicit = calls(&mut || {
            let x = pool.alloc_zeroed::<f32>(2 * MIB)?;
            let (x, y) = (OnStream::read(&x, &side)?, OnStream::write(&mut y, &side)?);
            launch!(side, &x, &y)
        })?;
        let mut y = home.alloc_zeros::<f32>(1)?;
        let theirs = calls(&mut || {
            let x = home.alloc_zeros::<f32>(2 * MIB)?;
            launch!(side, &x, &mut y)
        })?;
        println!("with the device {name}: plain {plain}, OnStream {explicit}, cudarc {theirs}");
    }
    Ok(())
}

/// Returns the peak reserved bytes, the share of the work that is in its longest ordered chain, and
/// how often the host waited.
fn pipeline(
    has_two_streams: bool,
    handed_over: &[usize],
    scratch: &[usize],
) -> Outcome<(usize, f64, u64)> {
    let gpu = Gpu::acquire_stand_in().ok_or("the stand-in is gone")?;
    let (driver, context) = (gpu.stand_in().ok_or("this is no stand-in")?, CudaContext::new(0)?);
    let pool = Pool::builder(Cuda::on_stream(&context.new_stream()?)?).build()?;
    let consumer = if has_two_streams { context.new_stream()? } else { pool.stream().clone() };
    let waits = driver.host_waits();
    for _ in 0..STEPS {
        let fill = |sizes: &[usize]| -> Result<Vec<_>, _> {
            sizes.iter().map(|&size| pool.alloc_zeroed::<u8>(size)).collect()
        };
        let (_scratch, mut outputs) = (fill(scratch)?, fill(handed_over)?);
        outputs.iter_mut().try_for_each(|output| consumer.memset_zeros(output))?;
    }
    let chain = driver.critical_path() as f64 / driver.operations() as f64;
    Ok((pool.stats().peak_reserved_bytes, chain, driver.host_waits() - waits))
}
