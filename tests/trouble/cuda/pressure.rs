//! Moving pages and growable buffers, beside kernels and graphs. The stand-in fails a test that
//! unmaps under pending work, or launches a graph whose pages have gone.

use super::{capture, launch, rig::*};
use crate::rig::refusal;
use device_buddy::Reason;

#[test]
fn memory_moves_only_after_a_kernel_on_another_stream() {
    for growth in GROWTHS {
        let Some(_gpu) = Gpu::acquire() else { return };
        let context = context();
        let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
        let pool = builder_on(&home).growth(growth).limit(6 * MIB).build().unwrap();
        let mut x = pool.alloc_zeroed::<f32>(MIB / 2).unwrap();
        x.view_mut(..LEN).unwrap().write_from(&[2.0; LEN]).unwrap();
        let (saxpy, mut y) = (Saxpy::load(&context), filled(&pool, 1.0));
        saxpy.add(&side, &x, &mut y).unwrap();
        drop(x);
        let _large = pool.alloc_zeroed::<u8>(4 * MIB).unwrap();
        assert_all(&y, 3.0);
    }
}

#[test]
fn a_growable_buffer_serves_kernels_and_keeps_its_pages_for_a_graph() {
    let Some(_gpu) = Gpu::acquire() else { return };
    let context = context();
    let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
    let (pool, saxpy) = (pool_on(&home), Saxpy::load(&context));
    let (x, mut cache) = (filled(&pool, 1.0), pool.alloc_growable::<f32>(64 * MIB).unwrap());
    cache.resize(2 * MIB).unwrap();
    saxpy.add(&side, &x, cache.view_mut(2 * MIB - LEN..).unwrap()).unwrap();
    cache.resize(MIB).unwrap();
    assert_eq!(pool.stats().reserved_bytes, 6 * MIB);

    let (mut graph, ()) = capture(&pool, || saxpy.add(&home, &x, cache.view_mut(MIB - LEN..)?));
    cache.resize(2 * MIB).unwrap();
    launch(&mut graph);
    assert_eq!(cache.view(MIB - 1..MIB + 1).unwrap().read_to_vec().unwrap(), [1.0, 0.0]);
    cache.resize(0).unwrap();
    launch(&mut graph);
    drop(cache);
    pool.trim().unwrap();
    launch(&mut graph);
    drop((graph, x));
    pool.trim().unwrap();
    assert_eq!(pool.stats().reserved_bytes, 0);
}

#[test]
fn a_refusal_blames_the_graphs_that_hold_the_memory() {
    for growth in GROWTHS {
        let Some(_gpu) = Gpu::acquire() else { return };
        let builder = builder_on(&context().new_stream().unwrap()).growth(growth);
        let pool = builder.limit(8 * MIB).build().unwrap();
        let earlier = pool.alloc_zeroed::<u8>(4 * MIB).unwrap();
        let (graph, ()) =
            capture(&pool, || Ok(pool.alloc_uninit(4 * MIB)?.init_from(&earlier).map(drop)?));
        drop(earlier);
        let refused = refusal(pool.alloc_bytes(6 * MIB));
        assert_eq!((refused.reason, refused.graph_bytes), (Reason::Graphs, 8 * MIB));
        assert!(refused.to_string().contains("8.00 MiB held by graphs"), "{refused}");
        drop(graph);
        pool.alloc_bytes(6 * MIB).unwrap();
    }
}
