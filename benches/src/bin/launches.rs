//! The host's time to launch a kernel on two buffers: ours, in both forms, against cudarc's slices.

use cudarc::driver::{CudaStream, LaunchConfig, PushKernelArg};
use device_buddy::{Pool, backend::Cuda, interop::cudarc::OnStream};
use device_buddy_benches::{
    Outcome, gpu,
    timing::{Race, print_table},
};

const LEN: u32 = 64;
const LAUNCHES: usize = 500;

fn main() -> Outcome {
    let Some(context) = gpu::any_device()? else { return Ok(()) };
    let is_dry_run = gpu::is_stand_in(&context)?;
    let saxpy = &gpu::load_saxpy(&context)?;
    let (home, side) = (context.new_stream()?, context.new_stream()?);
    let pool = Pool::builder(Cuda::on_stream(&home)?).build()?;

    macro_rules! launch {
        ($stream:expr, $x:expr, $y:expr) => {{
            let mut launch = $stream.launch_builder(saxpy);
            launch.arg(&1.0f32).arg($x).arg($y).arg(&LEN);
            // SAFETY: the arguments match the kernel, and hold `LEN` values.
            unsafe { launch.launch(LaunchConfig::for_num_elems(LEN)) }.unwrap();
        }};
    }
    let mut races = Vec::new();
    for stream in [&*home, &*side] {
        let mut race = Race::default();
        let pooled = || pool.alloc_zeroed::<f32>(LEN as usize);
        let (x, mut y) = (pooled()?, pooled()?);
        race.enter(".arg(&buffer)", batch(stream, move || launch!(stream, &x, &mut y)));
        let (x, mut y) = (pooled()?, pooled()?);
        let explicit = move || {
            let (x, y) =
                (OnStream::read(&x, stream).unwrap(), OnStream::write(&mut y, stream).unwrap());
            launch!(stream, &x, &y);
        };
        race.enter("OnStream", batch(stream, explicit));
        let (x, mut y) =
            (home.alloc_zeros::<f32>(LEN as usize)?, home.alloc_zeros::<f32>(LEN as usize)?);
        race.enter("CudaSlice", batch(stream, move || launch!(stream, &x, &mut y)));
        races.push(race.run(if is_dry_run { 1 } else { 31 }, LAUNCHES));
    }
    match is_dry_run {
        true => println!("{}", gpu::NO_FIGURES),
        false => _ = print_table(["home stream", "another"].into_iter(), &races),
    }
    Ok(())
}

fn batch<'a>(stream: &'a CudaStream, mut launch: impl FnMut() + 'a) -> impl FnMut() + 'a {
    move || {
        (0..LAUNCHES).for_each(|_| launch());
        stream.synchronize().unwrap();
    }
}
