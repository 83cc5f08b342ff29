//! Six MLP blocks at 512 tokens, in one command scope against one scope for each operation.
//!
//! The shaders only add their inputs, since the memory is what is measured.

use device_buddy::{
    Buffer, Pool,
    backend::Wgpu,
    interop::wgpu::{Binding, CommandScope, ScopeError},
};
use device_buddy_benches::Outcome;

const TOKENS: usize = 512;
const WIDTH: usize = 768;
const HIDDEN: usize = 4 * WIDTH;
const BLOCKS: usize = 6;
const MIB: f64 = (1 << 20) as f64;

type Tensor = Buffer<u32, Wgpu>;

/// The weights and the bias of each of a block's two layers.
type Block = [[Tensor; 2]; 2];

/// `sums[n]` writes the sum of `n + 1` inputs, of which the shorter ones are repeated.
struct Shaders([wgpu::ComputePipeline; 3]);

impl Shaders {
    fn new(device: &wgpu::Device) -> Self {
        Self([1, 2, 3].map(|inputs| {
            let declare = |at| format!("@group(0) @binding({at}) var<storage, read> x{at}: array<u32>;");
            let term = |at| format!("+ x{at}[id.x % arrayLength(&x{at})]");
            let source = format!(
                "{} @group(0) @binding({inputs}) var<storage, read_write> y: array<u32>;
                 @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
                     y[id.x] = 1 {};
                 }}",
                String::from_iter((0..inputs).map(declare)),
                String::from_iter((0..inputs).map(term)),
            );
            let source = wgpu::ShaderSource::Wgsl(source.into());
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            })
        }))
    }

    fn sum(
        &self,
        scope: &mut CommandScope<'_>,
        inputs: &[Binding],
        width: usize,
    ) -> Result<Binding, ScopeError> {
        let output = scope.output::<u32>(TOKENS * width)?;
        let bindings = Vec::from_iter(inputs.iter().map(|it| it.read_only()).chain([output]));
        scope.dispatch(
            &self.0[inputs.len() - 1],
            &bindings,
            [(TOKENS * width / 64) as u32, 1, 1],
        )?;
        Ok(output)
    }
}

fn in_one_scope(
    pool: &Pool<Wgpu>,
    shaders: &Shaders,
    blocks: &[Block],
    x: Tensor,
) -> Outcome<Tensor> {
    let mut scope = CommandScope::new(pool)?;
    let mut x = scope.hold(x)?;
    for [up, down] in blocks {
        let (weights, bias) = (scope.read(&up[0])?, scope.read(&up[1])?);
        let hidden = shaders.sum(&mut scope, &[x, weights, bias], HIDDEN)?;
        let active = shaders.sum(&mut scope, &[hidden], HIDDEN)?;
        scope.release(hidden)?;
        let (weights, bias) = (scope.read(&down[0])?, scope.read(&down[1])?);
        let change = shaders.sum(&mut scope, &[active, weights, bias], WIDTH)?;
        scope.release(active)?;
        let next = shaders.sum(&mut scope, &[x, change], WIDTH)?;
        scope.release(change)?;
        scope.release(std::mem::replace(&mut x, next))?;
    }
    let y = scope.keep(x)?;
    scope.submit()?;
    Ok(y.into_buffer()?)
}

fn one_by_one(
    pool: &Pool<Wgpu>,
    shaders: &Shaders,
    blocks: &[Block],
    mut x: Tensor,
) -> Outcome<Tensor> {
    let sum = |inputs: &[&Tensor], width| -> Result<Tensor, ScopeError> {
        let mut scope = CommandScope::new(pool)?;
        let inputs = inputs.iter().map(|&it| scope.read(it)).collect::<Result<Vec<_>, _>>()?;
        let output = shaders.sum(&mut scope, &inputs, width)?;
        let kept = scope.keep(output)?;
        scope.submit().and_then(|()| kept.into_buffer())
    };
    for [up, down] in blocks {
        let active = sum(&[&sum(&[&x, &up[0], &up[1]], HIDDEN)?], HIDDEN)?;
        let change = sum(&[&active, &down[0], &down[1]], WIDTH)?;
        drop(active);
        x = sum(&[&x, &change], WIDTH)?;
    }
    Ok(x)
}

fn main() -> Outcome {
    let gpu = Wgpu::open()?;
    println!("adapter: {gpu}\n");
    println!("{:24} {:>16} {:>13} {:>12}", "", "activations MiB", "reserved MiB", "staged bytes");
    let (shaders, mut results) = (Shaders::new(gpu.device()), Vec::new());
    type Way = fn(&Pool<Wgpu>, &Shaders, &[Block], Tensor) -> Outcome<Tensor>;
    for (name, run) in
        [("a submit each operation", one_by_one as Way), ("one submit", in_one_scope)]
    {
        let (pool, mut rng) =
            (Pool::builder(gpu.clone()).limit(143 << 20).build()?, fastrand::Rng::with_seed(1));
        let mut random =
            |len| pool.alloc_from_slice(&Vec::from_iter((0..len).map(|_| rng.u32(..))));
        let mut layer = |width| Outcome::Ok([random(WIDTH * HIDDEN)?, random(width)?]);
        let blocks = (0..BLOCKS)
            .map(|_| Ok([layer(HIDDEN)?, layer(WIDTH)?]))
            .collect::<Outcome<Vec<_>>>()?;
        let weights = pool.stats().live_bytes;
        results.push(run(&pool, &shaders, &blocks, random(TOKENS * WIDTH)?)?.read_to_vec()?);
        let stats = pool.stats();
        let [activations, reserved] =
            [stats.peak_live_bytes - weights, stats.peak_reserved_bytes].map(|it| it as f64 / MIB);
        println!("{name:24} {activations:16.1} {reserved:13.1} {:12}", stats.staged_bytes);
    }
    if results[0] == results[1] {
        Ok(())
    } else {
        Err("the two ways give different results".into())
    }
}
