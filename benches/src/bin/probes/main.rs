//! Asks the driver what NVIDIA's documents leave open, and prints one answer a line.
//!
//! Many probes break a rule on purpose, so each group runs in a process of its own. The same
//! program runs on the stand-in, whose answers can be compared with a GPU's line by line.

mod captures;
mod graphs;
mod raw_streams;
mod streams;

use cudarc::driver::{CudaContext, CudaStream, DriverError, LaunchConfig, PushKernelArg, sys};
use device_buddy::{Pool, backend::Cuda};
use device_buddy_benches::{Outcome, calls, gpu};
use std::{env, process::Command, sync::Arc, time::Duration};

/// Long enough that no call takes half of it without waiting.
const KERNEL: Duration = Duration::from_millis(100);
const PAGE: usize = 2 << 20;

type Group = fn(&Arc<CudaContext>) -> Outcome;

const GROUPS: [(&str, Group); 12] = [
    ("handles", streams::handles),
    ("per-thread", streams::exited_threads),
    ("blocking", streams::blocking_streams),
    ("waits", streams::waits_for_kernels),
    ("no-context", streams::without_a_context),
    ("beside-capture", captures::calls_beside),
    ("in-capture", captures::calls_within),
    ("destroyed-streams", raw_streams::destroyed),
    ("raw-captures", raw_streams::captured),
    ("legacy", captures::legacy_stream),
    ("peer-copies", captures::peer_copies),
    ("user-objects", graphs::user_objects),
];

fn main() -> Outcome {
    if let Some(name) = env::args().nth(1) {
        if name == "overrun" {
            return overrun(&CudaContext::new(0)?);
        }
        let (_, group) = GROUPS.iter().find(|(it, _)| *it == name).ok_or("no such group")?;
        // The stand-in would otherwise end this process for the rules that it breaks.
        let _harness = stand_in_cuda::Gpu::acquire().map(std::mem::ManuallyDrop::new);
        let context = CudaContext::new(0)?;
        // SAFETY: the probes order the uses of their slices themselves.
        unsafe { context.disable_event_tracking() };
        return group(&context);
    }
    let Some(_context) = gpu::any_device()? else { return Ok(()) };
    let mut failed = Vec::new();
    for (name, _) in GROUPS {
        println!("\n{name}");
        if !Command::new(env::current_exe()?).arg(name).status()?.success() {
            failed.push(name);
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("no answer from {failed:?}").into()) }
}

/// Writes past a pooled buffer, to see whether compute-sanitizer finds that.
fn overrun(context: &Arc<CudaContext>) -> Outcome {
    let (saxpy, pool) = (gpu::load_saxpy(context)?, Pool::builder(Cuda::new(context)?).build()?);
    let (x, mut y) = (pool.alloc_zeroed::<f32>(128)?, pool.alloc_zeroed::<f32>(64)?);
    let mut launch = pool.stream().launch_builder(&saxpy);
    // SAFETY: none; the kernel is meant to write past `y`, in a process that does nothing else.
    unsafe {
        launch.arg(&1f32).arg(&x).arg(&mut y).arg(&65u32).launch(LaunchConfig::for_num_elems(65))
    }?;
    Ok(context.synchronize()?)
}

/// The code of `cuStreamGetId` for `stream`, and the id. A driver that lacks the call gives 500.
fn stream_id(stream: &CudaStream) -> (u32, u64) {
    type GetId = unsafe extern "C" fn(sys::CUstream, *mut u64) -> u32;
    let mut id = 0;
    // SAFETY: the type is that of `cuda.h`, and the call writes one id.
    let code = unsafe {
        calls::look_up::<GetId>("cuStreamGetId").map(|get| get(stream.cu_stream(), &mut id))
    };
    (code.unwrap_or(500), id)
}

fn code<T>(outcome: Result<T, DriverError>) -> u32 {
    outcome.map_or_else(|error| error.0 as u32, |_| 0)
}
