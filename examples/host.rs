//! Pooled CPU buffers: `cargo run --example host`.

use device_buddy::{Error, Pool, backend::Host};

fn main() -> Result<(), Error> {
    let pool = Pool::builder(Host::new()).limit(64 << 20).build()?;

    // Only the first step takes memory from the system. The others reuse it.
    for step in 1..=3 {
        let mut samples = pool.alloc_zeroed::<f32>(1 << 20)?;
        let (mut front, mut back) = samples.split_mut_at(1 << 19)?;
        front.fill(step as f32);
        back.copy_from(&front)?;

        let sum: f32 = samples.iter().sum();
        println!("step {step}: sum {sum}, {} backend calls so far", pool.stats().backend_calls);
    }

    if let Err(refusal) = pool.alloc_bytes(100 << 20) {
        println!("{refusal}");
    }
    println!("trimming returned {} bytes", pool.trim()?);
    Ok(())
}
