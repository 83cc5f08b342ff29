//! Capturing a step once and replaying it: `cargo run --example graph`.

mod common;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use device_buddy::Pool;
use std::error::Error;

const LEN: usize = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let Some(backend) = common::open_gpu()? else { return Ok(()) };
    let context = backend.stream().context().clone();
    let saxpy = common::load_saxpy(&context)?;
    // The default stream cannot be captured.
    let pool = Pool::builder(backend).build()?.on_stream(context.new_stream()?)?;
    let mut input = pool.alloc_zeroed::<f32>(LEN)?;

    // Ordinary code: each of four layers allocates its output, triples its input and frees that.
    let step = |_: &_| -> Result<_, Box<dyn Error>> {
        let mut x = pool.alloc_uninit(LEN)?.init_from(&input)?;
        for _ in 0..4 {
            let (mut y, len) = (pool.alloc_zeroed::<f32>(LEN)?, LEN as u32);
            let mut launch = pool.stream().launch_builder(&saxpy);
            launch.arg(&3.0f32).arg(&x).arg(&mut y).arg(&len);
            // SAFETY: the arguments match the kernel, hold `LEN` values and are on their home stream.
            unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
            x = y;
        }
        Ok(x)
    };
    // SAFETY: `output` is read only after a launch, and there is no other thread.
    let (mut graph, output) = unsafe { pool.capture(step) }?;

    for value in [1.0, 2.0, 3.0] {
        input.write_from(&vec![value; LEN])?;
        // SAFETY: no buffer is borrowed, and `saxpy` keeps its module loaded.
        unsafe { graph.launch() }?;
        if output.read_to_vec()?.iter().any(|&result| result != 81.0 * value) {
            return Err("the graph's result is wrong".into());
        }
        println!(
            "{value} became {}; {} MiB reserved",
            81.0 * value,
            pool.stats().reserved_bytes >> 20
        );
    }
    Ok(())
}
