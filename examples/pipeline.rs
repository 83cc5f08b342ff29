//! Three shaders in a row on wgpu: scale a signal, blur it, and count its values into a histogram.
//! What lies between them comes from the pool, and is reused from frame to frame:
//! `cargo run --example pipeline --features wgpu`.

use device_buddy::{Pool, backend::Wgpu, interop::wgpu::CommandScope};

const LEN: usize = 1 << 16;
const BINS: usize = 16;
const GROUPS: [u32; 3] = [LEN as u32 / 64, 1, 1];

const SCALE: &str = "
    @group(0) @binding(0) var<uniform> gain: u32;
    @group(0) @binding(1) var<storage, read> x: array<u32>;
    @group(0) @binding(2) var<storage, read_write> y: array<u32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        y[id.x] = gain * x[id.x];
    }";
const BLUR: &str = "
    @group(0) @binding(0) var<storage, read> x: array<u32>;
    @group(0) @binding(1) var<storage, read_write> y: array<u32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        y[id.x] = (x[id.x] + x[(id.x + 1) % arrayLength(&x)]) / 2;
    }";
const COUNT: &str = "
    @group(0) @binding(0) var<storage, read> x: array<u32>;
    @group(0) @binding(1) var<storage, read_write> bins: array<atomic<u32>>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
        atomicAdd(&bins[x[id.x] % arrayLength(&bins)], 1);
    }";

fn compile(device: &wgpu::Device, shader: &str) -> wgpu::ComputePipeline {
    let source = wgpu::ShaderSource::Wgsl(shader.into());
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    })
}

/// Computes the shaders' result on the CPU.
fn expected(signal: &[u32], gain: u32) -> [u32; BINS] {
    let mut bins = [0; BINS];
    for i in 0..LEN {
        bins[(gain * (signal[i] + signal[(i + 1) % LEN]) / 2) as usize % BINS] += 1;
    }
    bins
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = match Wgpu::open() {
        Ok(gpu) => gpu,
        Err(error) => {
            println!("skipped: {error}");
            return Ok(());
        }
    };
    println!("on {gpu}");
    let [scale, blur, count] = [SCALE, BLUR, COUNT].map(|shader| compile(gpu.device(), shader));
    let pool = Pool::builder(gpu).limit(16 << 20).build()?;

    let signal: Vec<u32> = (0..LEN as u32).map(|i| i * (i % 97) % 1000).collect();
    let input = pool.alloc_from_slice(&signal)?;
    let mut warm_calls = None;
    for gain in 1..=8u32 {
        let uniform = pool.alloc_from_slice(&[gain])?;

        let mut scope = CommandScope::new(&pool)?;
        let (uniform, input) = (scope.read(&uniform)?, scope.read(&input)?);
        let scaled = scope.output::<u32>(LEN)?;
        scope.dispatch(&scale, &[uniform, input, scaled], GROUPS)?;
        let blurred = scope.output::<u32>(LEN)?;
        scope.dispatch(&blur, &[scaled.read_only(), blurred], GROUPS)?;
        scope.release(scaled)?;
        let bins = scope.output::<u32>(BINS)?;
        scope.dispatch(&count, &[blurred.read_only(), bins], GROUPS)?;
        let histogram = scope.keep::<u32>(bins)?;
        scope.submit()?;

        assert_eq!(histogram.into_buffer()?.read_to_vec()?, expected(&signal, gain));
        let calls = pool.stats().backend_calls;
        assert_eq!(calls, *warm_calls.get_or_insert(calls), "only the first frame takes memory");
    }
    println!("8 histograms match the CPU's, with {} bytes staged", pool.stats().staged_bytes);
    Ok(())
}
