//! Operators, memory groups and scratch stacks, whose slots all share a chunk.

use crate::rig::*;
use device_buddy::{backend::Wgpu, interop::wgpu::CommandScope, workspace::*};

on_adapter!(operators_prepare_and_run_in_a_shared_region, a_scratch_stack_serves_a_scope);

const LEN: usize = 200;

/// `y = x + 2 weights`, through a temporary.
struct Bias(wgpu::ComputePipeline);

impl Operator<Wgpu> for Bias {
    fn declare(&self) -> Declaration<Wgpu> {
        Declaration::new()
            .slot("kept", Slot::persistent::<u32>(LEN))
            .slot("sum", Slot::temporary::<u32>(LEN))
            .keeps_copy_of("weights")
    }

    fn prepare(&self, pack: &mut Pack<'_, Wgpu>) -> OperatorResult {
        Ok(pack.write::<u32>("kept")?.copy_from(pack.read("weights")?)?)
    }

    fn run(&self, pack: &mut Pack<'_, Wgpu>) -> OperatorResult {
        let mut scope = CommandScope::new(pack.pool())?;
        let (x, kept) =
            (scope.read(pack.read::<u32>("x")?)?, scope.read(pack.read::<u32>("kept")?)?);
        let (sum, y) =
            (scope.write(pack.write::<u32>("sum")?)?, scope.write(pack.write::<u32>("y")?)?);
        scope.copy(sum, x)?;
        scope.dispatch(&self.0, &[kept, sum], groups(LEN))?;
        scope.copy(y, sum)?;
        Ok(scope.submit()?)
    }
}

fn operators_prepare_and_run_in_a_shared_region(wgpu: &Wgpu) {
    let pool = pool(wgpu);
    let weights = pool.alloc_from_slice(&ramp(LEN, 1)).unwrap();
    // Persistent slots are only read, so they get a chunk that nothing writable lies in.
    let constants = pool.apart_from(&weights);
    let bias = Workspace::new(&constants, "bias", Bias(axpy(wgpu, "read"))).unwrap();
    bias.prepare(&pool, &mut [Arg::input("weights", &weights)]).unwrap();
    let group = MemoryGroup::new().operator(&bias).slot("hidden", Slot::temporary::<u32>(LEN));
    let manager = group.allocate(&pool, 1).unwrap();
    let (mut y, calls) = (pool.alloc_zeroed::<u32>(LEN).unwrap(), pool.stats().backend_calls);
    for step in 1..4 {
        let (x, lease) =
            (pool.alloc_from_slice(&ramp(LEN, step)).unwrap(), manager.acquire(&pool).unwrap());
        let mut hidden = lease.write::<u32>("hidden").unwrap();
        bias.run(&lease, &mut [Arg::input("x", &x), Arg::output("y", &mut hidden)]).unwrap();
        bias.run(&lease, &mut [Arg::input("x", &hidden), Arg::output("y", &mut y)]).unwrap();
        assert_eq!(y.read_to_vec().unwrap(), ramp(LEN, step + 4));
    }
    assert_eq!(pool.stats().backend_calls, calls);
}

fn a_scratch_stack_serves_a_scope(wgpu: &Wgpu) {
    let (pool, axpy) = (pool(wgpu), axpy(wgpu, "read_write"));
    let mut scratch = Scratch::new(&pool).unwrap();
    for step in 1..4 {
        let mut frame = scratch.frame();
        let [mut x, mut y] = [(); 2].map(|()| frame.push::<u32>(LEN).unwrap());
        x.write_from(&ramp(LEN, step)).unwrap();
        let mut scope = CommandScope::new(&pool).unwrap();
        let bindings = [scope.write(x).unwrap(), scope.write(&mut y).unwrap()];
        scope.zero(bindings[1]).unwrap();
        scope.dispatch(&axpy, &bindings, groups(LEN)).unwrap();
        scope.submit().unwrap();
        assert_eq!(y.read_to_vec().unwrap(), ramp(LEN, 2 * step));
    }
    assert_eq!(scratch.capacity(), 1024 + 4 * LEN);
}
