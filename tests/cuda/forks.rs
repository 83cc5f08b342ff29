//! A pool's capture, with streams that are forked from it.

use crate::{graphs::*, rig::*};

#[test]
fn a_graph_keeps_what_a_forked_stream_uses() {
    with_each_stream(|stream| {
        let (pool, saxpy) = (pool_on(stream), Saxpy::load(stream.context()));
        let (x, mut y, mut z) = (filled(&pool, 1.0), filled(&pool, 1.0), filled(&pool, 3.0));
        let (mut graph, ()) = capture(&pool, |_| {
            let side = stream.fork()?;
            saxpy.add_plainly(&side, &x, &mut y)?;
            saxpy.add(&side, &x, &mut y)?;
            side.memset_zeros(&mut z)?;
            Ok(stream.join(&side)?)
        });
        drop((x, z));
        let later = [7.0; 4].map(|value| filled(&pool, value));
        launch(&mut graph);
        assert_all(&y, 3.0);
        later.iter().for_each(|buffer| assert_all(buffer, 7.0));
    });
}

#[test]
fn the_uses_of_a_buffer_are_ordered_within_each_capture() {
    with_each_stream(|stream| {
        let (pool, saxpy) = (pool_on(stream), Saxpy::load(stream.context()));
        let (ones, mut sum) = (filled(&pool, 1.0), filled(&pool, 0.0));
        let side = stream.context().new_stream().unwrap();
        for round in 1..3 {
            let (mut graph, ()) = capture(&pool, |_| {
                side.join(stream)?;
                // The second term would get the first one's block, if that were free.
                for _ in 0..2 {
                    drop(pool.alloc_zeroed::<f32>(LEN)?);
                    let term = pool.alloc_uninit(LEN)?.init_from(&ones)?;
                    saxpy.add_plainly(&side, &term, &mut sum)?;
                }
                saxpy.add(stream, &ones, &mut sum)?;
                saxpy.add(&side, &ones, &mut sum)?;
                Ok(stream.join(&side)?)
            });
            launch(&mut graph);
            assert_all(&sum, 4.0 * round as f32);
        }
    });
}

#[test]
fn branches_that_share_only_inputs_stay_parallel() {
    let Some(gpu) = Gpu::acquire_stand_in() else { return };
    let (driver, stream) = (gpu.stand_in().unwrap(), context().new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&stream), Saxpy::load(stream.context()));
    let [x, mut y, mut z] = [1.0; 3].map(|value| filled(&pool, value));
    let (mut graph, ()) = capture(&pool, |_| {
        let side = stream.fork()?;
        saxpy.add_plainly(&stream, &x, &mut y)?;
        saxpy.add_plainly(&side, &x, &mut z)?;
        Ok(stream.join(&side)?)
    });
    let before = driver.critical_path();
    launch(&mut graph);
    assert_eq!(driver.critical_path(), before + 1);
}

#[test]
fn a_copy_between_devices_is_refused_and_leaves_the_capture_valid() {
    with_each_stream(|stream| {
        let Some(far) = other_context().map(|it| pool_on(&it.default_stream())) else { return };
        let pool = pool_on(stream);
        let (source, mut target) = (filled(&far, 1.0), filled(&pool, 2.0));
        let (mut graph, refusals) = capture(&pool, |_| {
            Ok([target.copy_from(&source), source.memcpy_dtod(stream, &mut target)])
        });
        assert_eq!(refusals, [Err(CAPTURING), Err(CAPTURING)]);
        launch(&mut graph);
        assert_all(&target, 2.0);
        drop(source);
        assert_eq!(far.stats().live_blocks, 0);
    });
}
