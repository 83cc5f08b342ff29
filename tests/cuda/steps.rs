//! Planned steps on streams and in graphs.

use crate::rig::*;
use device_buddy::{Buffer, Pool, Steps, backend::Cuda};

/// `y += 3 x`, through three buffers that are live one after another. Returns their addresses.
fn step(
    pool: &Pool<Cuda>,
    saxpy: &Saxpy,
    x: &Buffer<f32, Cuda>,
    y: &mut Buffer<f32, Cuda>,
) -> Outcome<Vec<usize>> {
    let add = |_| {
        let term = pool.alloc_uninit(LEN)?.init_from(x)?;
        saxpy.add(pool.stream(), &term, &mut *y)?;
        Ok(term.address())
    };
    (0..3).map(add).collect()
}

#[test]
fn a_graph_runs_in_the_plans_region_and_has_it_to_itself() -> Outcome {
    let Some(_gpu) = Gpu::acquire() else { return Ok(()) };
    let pool = pool_on(&context().new_stream()?);
    let (saxpy, x) = (Saxpy::load(pool.stream().context()), filled(&pool, 1.0));
    let (mut y, mut steps) = (filled(&pool, 0.0), Steps::new(&pool)?);
    step(steps.begin()?, &saxpy, &x, &mut y)?;
    let planned = step(steps.begin()?, &saxpy, &x, &mut y)?;
    for outlives_steps in [false, true] {
        let handle = steps.begin()?.clone();
        // SAFETY: what the graph writes is read after its launch, and on this thread.
        let (mut graph, captured) = unsafe { pool.capture(|_| step(&handle, &saxpy, &x, &mut y)) }?;
        assert_eq!(captured, planned);
        let mut bystander = filled(steps.begin()?, 7.0);
        if outlives_steps {
            steps = Steps::new(&pool)?;
            bystander = filled(&pool, 7.0);
            pool.trim()?;
        }
        // SAFETY: no buffer is borrowed, and the module is loaded.
        unsafe { graph.launch() }?;
        assert_all(&bystander, 7.0);
    }
    assert_all(&y, 12.0);
    Ok(())
}

#[test]
fn a_slot_that_another_stream_reads_is_not_overwritten_early() -> Outcome {
    let Some(_gpu) = Gpu::acquire() else { return Ok(()) };
    let context = context();
    let (pool, other) = (pool_on(&context.new_stream()?), context.new_stream()?);
    let (saxpy, mut sum, mut steps) =
        (Saxpy::load(&context), filled(&pool, 0.0), Steps::new(&pool)?);
    for value in 1..=4 {
        saxpy.add(&other, &filled(steps.begin()?, value as f32), &mut sum)?;
    }
    assert_eq!(steps.stats().served, 3);
    assert_all(&sum, 10.0);
    Ok(())
}

#[test]
fn graphs_of_one_pool_share_the_region_and_keep_it_until_the_last_is_gone() -> Outcome {
    let Some(_gpu) = Gpu::acquire() else { return Ok(()) };
    let pool = pool_on(&context().new_stream()?);
    let (saxpy, x) = (Saxpy::load(pool.stream().context()), filled(&pool, 1.0));
    let (mut y, mut steps) = (filled(&pool, 0.0), Steps::new(&pool)?);
    step(steps.begin()?, &saxpy, &x, &mut y)?;
    let (handle, shared) = (steps.begin()?.clone(), pool.graph_pool()?);
    // SAFETY: the buffer is used only by the second graph, and no other thread has the stream.
    let (first, mut passed) = unsafe { shared.capture(|_| handle.alloc_zeroed::<f32>(LEN)) }?;
    let record = |_: &_| {
        saxpy.add(pool.stream(), &x, &mut passed)?;
        drop(passed);
        step(&handle, &saxpy, &x, &mut y)
    };
    // SAFETY: as above.
    let (mut second, _) = unsafe { shared.capture(record) }?;
    drop((first, shared));
    let bystander = filled(steps.begin()?, 7.0);
    // SAFETY: no buffer is borrowed, and the module is loaded.
    unsafe { second.launch() }?;
    assert_all(&bystander, 7.0);
    assert_eq!(steps.stats().served, 3);

    drop(second);
    step(steps.begin()?, &saxpy, &x, &mut y)?;
    assert_eq!(steps.stats().served, 6);
    Ok(())
}
