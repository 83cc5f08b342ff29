//! What the CUDA driver's own calls cost: the figures behind the pool's design.

use cudarc::driver::{CudaContext, CudaStream, sys};
use device_buddy::backend::{Backend, Cuda};
use device_buddy_benches::{Outcome, gpu};
use std::time::Instant;

const MIB: usize = 1 << 20;
const ROUNDS: usize = 31;

fn main() -> Outcome {
    let Some(context) = gpu::real_device()? else { return Ok(()) };
    let cuda = Cuda::new(&context)?;
    println!("| MiB | Map, µs | Unmap, µs | cuMemAlloc, µs | cuMemFree, µs |");
    for mebibytes in [2, 8, 64, 512] {
        let [map, unmap] = mapping(&cuda, mebibytes * MIB)?;
        let [allocate, free] = allocating(&cuda, mebibytes * MIB)?;
        println!("| {mebibytes} | {map:.0} | {unmap:.0} | {allocate:.0} | {free:.0} |");
    }
    for (name, threshold) in [("default", 0), ("raised", u64::MAX)] {
        let micros = stream_ordered(&context, threshold)?;
        println!("cudarc's alloc of 1 GiB after a synchronize, {name} threshold: {micros:.1} µs");
    }
    println!("cuStreamIsCapturing: {:.0} ns", capture_query(&*context.new_stream()?)?);
    Ok(())
}

/// The median of the microseconds that `work` takes, and what it gave each time.
fn timed<T, E>(mut work: impl FnMut(usize) -> Result<T, E>) -> Result<(f64, Vec<T>), E> {
    let (mut times, mut results) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let start = Instant::now();
        results.push(work(round)?);
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok((median(times), results))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn mapping(cuda: &Cuda, size: usize) -> Outcome<[f64; 2]> {
    let range = cuda.reserve_range(ROUNDS * size)?;
    // SAFETY: each piece of the range is mapped once and unmapped once, and no work uses it.
    unsafe {
        let (map, _) = timed(|piece| cuda.map(&range, piece * size, size))?;
        let (unmap, _) = timed(|piece| cuda.unmap(&range, piece * size, size))?;
        cuda.release_range(&range)?;
        Ok([map, unmap])
    }
}

fn allocating(cuda: &Cuda, size: usize) -> Outcome<[f64; 2]> {
    let (allocate, regions) = timed(|_| cuda.allocate(size))?;
    // SAFETY: each region is released once, and no work uses it.
    let (free, _) = timed(|index| unsafe { cuda.release(&regions[index]) })?;
    Ok([allocate, free])
}

fn stream_ordered(context: &std::sync::Arc<CudaContext>, threshold: u64) -> Outcome<f64> {
    gpu::set_release_threshold(context, threshold)?;
    let (stream, mut times) = (context.default_stream(), Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        // SAFETY: the memory is never read.
        let block = unsafe { stream.alloc::<u8>(1024 * MIB) }?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
        drop(block);
        stream.synchronize()?;
    }
    Ok(median(times))
}

/// In nanoseconds, which are the microseconds of a thousand calls.
fn capture_query(stream: &CudaStream) -> Outcome<f64> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is alive, and the call writes one status.
    let mut ask = || unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) }.result();
    Ok(timed(|_| (0..1000).try_for_each(|_| ask()))?.0)
}
