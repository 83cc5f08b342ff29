//! A kernel on pooled GPU buffers: `cargo run --example cuda`.

mod common;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use device_buddy::Pool;

const LEN: u32 = 1 << 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Some(backend) = common::open_gpu()? else { return Ok(()) };
    let pool = Pool::builder(backend).build()?;
    let stream = pool.stream();
    let saxpy = common::load_saxpy(stream.context())?;

    let ramp: Vec<f32> = (0..LEN).map(|at| at as f32).collect();
    let x = pool.alloc_from_slice(&ramp)?;

    // Each step gets the block that the last one freed, with no call to the driver's allocator.
    for a in [1.0f32, 2.0, 3.0] {
        let mut y = pool.alloc_uninit(x.len())?.init_from(&x)?;
        let mut launch = stream.launch_builder(&saxpy);
        launch.arg(&a).arg(&x).arg(&mut y).arg(&LEN);
        // SAFETY: the arguments match the kernel, both buffers hold `LEN` values, and the stream is
        // the pool's home stream.
        unsafe { launch.launch(LaunchConfig::for_num_elems(LEN)) }?;

        if !y.read_to_vec()?.into_iter().eq(ramp.iter().map(|x| a * x + x)) {
            return Err("the kernel's result is wrong".into());
        }
        println!("y = {a} x + y is right; {} backend calls so far", pool.stats().backend_calls);
    }
    Ok(())
}
