//! Uploading the next batch while the GPU works on this one: `cargo run --example two_streams`.

mod common;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use device_buddy::{Pool, backend::Pinned, interop::cudarc::OnStream};

const LEN: usize = 1 << 20;
const BATCHES: usize = 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Some(backend) = common::open_gpu()? else { return Ok(()) };
    let context = backend.stream().context().clone();
    let saxpy = common::load_saxpy(&context)?;
    let staging = Pool::builder(Pinned::new(&context)).build()?;

    // One pool, with a handle for each stream. A buffer's home is the stream that writes it.
    let pool = Pool::builder(backend).build()?;
    let uploads = pool.on_stream(context.new_stream()?)?;
    let compute = pool.on_stream(context.new_stream()?)?;
    let mut sum = compute.alloc_zeroed::<f32>(LEN)?;

    let mut host = [staging.alloc_zeroed::<f32>(LEN)?, staging.alloc_zeroed(LEN)?];
    for batch in 0..BATCHES {
        // Waits only for the upload of two batches ago.
        let host = &mut host[batch % 2];
        host.as_cells()?.iter().for_each(|value| value.set(batch as f32));
        let input = uploads.alloc_uninit(LEN)?.init_from_pinned(&*host)?;

        let (x, len) = (OnStream::read(&input, compute.stream())?, LEN as u32);
        let mut launch = compute.stream().launch_builder(&saxpy);
        launch.arg(&1.0f32).arg(&x).arg(&mut sum).arg(&len);
        // SAFETY: the arguments match the kernel and hold `LEN` values; `sum` is on its home stream.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
        // `input` is dropped here, long before the kernel runs. The pool takes turns with two blocks.
    }

    let expected = (0..BATCHES).sum::<usize>() as f32;
    if sum.read_to_vec()?.iter().any(|&value| value != expected) {
        return Err("the sum is wrong".into());
    }
    let reserved = pool.stats().peak_reserved_bytes >> 20;
    println!("{BATCHES} batches of 4 MiB were summed in {reserved} MiB of device memory");
    Ok(())
}
