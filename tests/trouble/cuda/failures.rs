//! Driver calls that fail under pressure, and errors that stick.

use super::{capture, launch, rig::*};
use device_buddy::{
    Error, Pool,
    backend::{BackendError, Cuda},
    interop::cudarc::OnStream,
};

const CUDA_ERROR_OUT_OF_MEMORY: u32 = 2;
const CUDA_ERROR_ILLEGAL_ADDRESS: u32 = 700;

/// Moves pages, resizes a growable buffer, and grows the pool within a capture.
fn workload(pool: &Pool<Cuda>) -> Result<(), Error> {
    let (hole, _anchor) = (pool.alloc_zeroed::<u8>(4 * MIB)?, pool.alloc_bytes(2 * MIB)?);
    drop(hole);
    drop(pool.alloc_zeroed::<u8>(6 * MIB)?);
    let mut cache = pool.alloc_growable::<u8>(64 * MIB)?;
    cache.resize(4 * MIB)?;
    cache.resize(1)?;
    pool.trim()?;
    // SAFETY: nothing is read or borrowed.
    unsafe { pool.capture(|_| pool.alloc_zeroed::<u8>(4 * MIB).map(drop))?.0.launch() }
}

#[test]
fn any_driver_call_may_fail_through_moving_resizing_and_capture() {
    for growth in GROWTHS {
        for code in [CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY] {
            for k in 1.. {
                let Some(gpu) = Gpu::acquire_stand_in() else { return };
                let builder = builder_on(&context().new_stream().unwrap()).growth(growth);
                let pool = builder.limit(8 * MIB).build().unwrap();
                let driver = gpu.stand_in().unwrap();
                println!("{growth:?}: call {k} fails with {code}");
                let calls = driver.calls();
                driver.fail_call(k, code);
                match workload(&pool) {
                    Ok(()) | Err(Error::Backend(_) | Error::OutOfMemory(_)) => {}
                    Err(error) => panic!("{error}"),
                }
                driver.clear_faults();
                if driver.calls() < calls + k {
                    break;
                }
                pool.check().unwrap();
                let stats = pool.stats();
                assert_eq!((stats.live_bytes, stats.reserved_bytes), (0, driver.used_memory(0)));
                pool.trim().unwrap();
                assert_eq!(pool.stats().reserved_bytes, 0);
                workload(&pool).unwrap();
            }
        }
    }
}

#[test]
fn a_sticky_error_poisons_the_pool_whichever_call_meets_it() {
    for call in ["grow", "read", "trim", "kernel", "lend", "capture", "launch", "stream", "shrink"]
    {
        let Some(gpu) = Gpu::acquire_stand_in() else { return };
        let (driver, context) = (gpu.stand_in().unwrap(), context());
        let [home, side] = [(); 2].map(|()| context.new_stream().unwrap());
        let pool = pool_on(&home);
        let (x, mut cache) = (filled(&pool, 1.0), pool.alloc_growable::<u8>(8 * MIB).unwrap());
        cache.resize(4 * MIB).unwrap();
        let (mut graph, y) = capture(&pool, || Ok(pool.alloc_zeroed::<u8>(1)?));
        launch(&mut graph);
        driver.fail_all(CUDA_ERROR_ILLEGAL_ADDRESS);
        let error = match call {
            "grow" => pool.alloc_bytes(8 * MIB).err(),
            "read" => x.read_to_vec().err(),
            "trim" => pool.trim().err(),
            "kernel" => OnStream::read(&x, &side).err(),
            "lend" => lent(&x, |_| ()).err(),
            // SAFETY: nothing is captured.
            "capture" => unsafe { pool.capture(|_| Ok::<_, Error>(())) }.err(),
            // SAFETY: nothing is borrowed.
            "launch" => unsafe { graph.launch() }.err(),
            "stream" => x.record_use(&pool.on_stream(&side).unwrap()).err(),
            _ => cache.resize(0).and_then(|()| cache.resize(1)).err(),
        };
        let is_lost = matches!(error, Some(Error::Backend(BackendError::Lost { code: 700, .. })));
        assert!(is_lost, "{call}: {error:?}");
        assert!(matches!(pool.alloc_bytes(1), Err(Error::Poisoned(_))), "{call}");
        drop((x, y, cache, graph, pool, home, side, context));
        driver.clear_faults();
        driver.take_leaks();
    }
}
