//! What the CUDA driver's own calls cost: the figures behind the pool's design.

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, result, sys};
use device_buddy_benches::{
    Outcome,
    calls::{self, Spin},
    gpu,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const MIB: usize = 1 << 20;
const ROUNDS: usize = 15;
const SIZES: [usize; 4] = [2, 8, 64, 512];

/// A name and its microseconds.
type Row = (&'static str, Vec<f64>);

fn main() -> Outcome {
    let Some(context) = gpu::any_device()? else { return Ok(()) };
    let is_dry_run = gpu::is_stand_in(&context)?;
    let sizes = if is_dry_run { &SIZES[..1] } else { &SIZES };
    let mut rows = Vec::new();
    for mebibytes in sizes {
        add_sized(&mut rows, mebibytes * MIB)?;
    }
    rows.extend(queueing(&context.new_stream()?)?);
    for (name, threshold) in [
        ("cudarc's alloc of 1 GiB after a synchronize, default threshold", 0),
        ("The same, raised threshold", u64::MAX),
    ] {
        rows.push((name, vec![stream_ordered(&context, threshold)?]));
    }
    if is_dry_run {
        println!("{}", gpu::NO_FIGURES);
        return Ok(());
    }
    println!("Median microseconds; several columns are for {SIZES:?} MiB.");
    for (name, times) in rows {
        let times: Vec<_> = times.iter().map(|time| format!("{time:.3}")).collect();
        println!("| {name} | {} |", times.join(" | "));
    }
    Ok(())
}

fn median_micros(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

/// Adds a column for the calls that take, map and return `size` bytes.
fn add_sized(rows: &mut Vec<Row>, size: usize) -> Outcome {
    let mut samples = Vec::new();
    for _ in 0..ROUNDS {
        calls::each_call(size, |name, call| {
            let (code, time) = call();
            samples.push((name, time));
            Ok(code)
        })?;
    }
    if rows.is_empty() {
        rows.extend(samples[..samples.len() / ROUNDS].iter().map(|&(name, _)| (name, Vec::new())));
    }
    for (name, columns) in rows {
        let times = samples.iter().filter(|(it, _)| it == name).map(|&(_, time)| time);
        columns.push(median_micros(times.collect()));
    }
    Ok(())
}

/// The calls that ask about a stream or queue work on it, each timed in a batch.
fn queueing(stream: &Arc<CudaStream>) -> Outcome<Vec<Row>> {
    const BATCH: u32 = 100;
    let (context, raw) = (stream.context(), stream.cu_stream());
    let (spin, slice) = (Spin::load(context)?, stream.alloc_zeros::<u8>(512)?);
    let address = slice.device_ptr(stream).0;
    // SAFETY: its bytes are only ever copied.
    let mut pinned = unsafe { context.alloc_pinned::<u8>(256) }?;
    let host = pinned.as_mut_ptr()?.cast();
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    spin.launch(stream, Duration::ZERO)?;
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("no graph")?;

    let mut rows = Vec::new();
    macro_rules! time {
        ($name:literal, $call:expr) => {{
            let mut times = Vec::new();
            for _ in 0..ROUNDS {
                let start = Instant::now();
                (0..BATCH).try_for_each(|_| $call.map(drop))?;
                times.push(start.elapsed() / BATCH);
                stream.synchronize()?;
            }
            rows.push(($name, vec![median_micros(times)]));
        }};
    }
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the stream is alive, and each copy or fill stays within `slice` and `pinned`.
    unsafe {
        time!("cuCtxGetCurrent", result::ctx::get_current());
        time!("cuCtxSetCurrent", result::ctx::set_current(context.cu_ctx()));
        time!(
            "cuThreadExchangeStreamCaptureMode",
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).result()
        );
        time!("cuStreamIsCapturing", result::stream::is_capturing(raw));
        time!("cuStreamGetCaptureInfo", Outcome::Ok(calls::capture_info(stream)));
        time!("cuMemsetD8Async", result::memset_d8_async(address, 0, 256, raw));
        time!("cuMemcpyDtoDAsync", result::memcpy_dtod_async(address, address + 256, 256, raw));
        time!("cuMemcpyHtoDAsync", sys::cuMemcpyHtoDAsync_v2(address, host, 256, raw).result());
        time!("cuMemcpyDtoHAsync", sys::cuMemcpyDtoHAsync_v2(host, address, 256, raw).result());
    }
    time!("cuLaunchKernel", spin.launch(stream, Duration::ZERO));
    time!("cuGraphLaunch", graph.launch());
    Ok(rows)
}

fn stream_ordered(context: &Arc<CudaContext>, threshold: u64) -> Outcome<f64> {
    gpu::set_release_threshold(context, threshold)?;
    let (stream, mut times) = (context.default_stream(), Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        // SAFETY: the memory is never read.
        let block = unsafe { stream.alloc::<u8>(1024 * MIB) }?;
        times.push(start.elapsed());
        drop(block);
        stream.synchronize()?;
    }
    Ok(median_micros(times))
}
