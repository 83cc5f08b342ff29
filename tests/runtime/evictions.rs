//! What fits once evictions have left pages partly used.

use crate::rig::*;
use std::sync::{Arc, Mutex};

fn has_all_that_is_available<B: Device>(
    builder: DeviceManagerBuilder<B>,
    mut seed: u64,
) -> Outcome {
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % bound
    };
    let (device, mut names) = (builder.limit(32 * MIB).start()?, Vec::new());
    for round in 0..6 {
        for at in 0..12 {
            let name = format!("{round}-{at}");
            let weights = idle(&name).constant("w", vec![0u8; 1 + below(2 * MIB)]);
            if device.add_network(Network::new(&*name).function(weights)).is_ok() {
                names.push(name);
            }
        }
        for name in names.extract_if(.., |_| below(2) == 0) {
            device.evict_network(&name)?;
        }
        let all = device.available_memory().saturating_sub(4096);
        let first = below(all + 1) * (round % 2);
        let large = idle("large").output::<u8>("y", first).output::<u8>("z", all - first);
        device.add_network(network([large]))?;
        start(&device, "large").wait().result?;
        device.evict_network("model")?;
    }
    names.iter().try_for_each(|name| device.evict_network(name))?;
    assert_eq!(device.available_memory(), 32 * MIB);
    Ok(())
}

#[test]
fn a_run_gets_all_the_memory_that_is_available() -> Outcome {
    for seed in 0..12 {
        has_all_that_is_available(sim("ranges"), seed)?;
        let chunks = Sim::new().with_layout(256, 2 * MIB, None);
        has_all_that_is_available(DeviceManager::builder("chunks", chunks), seed)?;
    }
    has_all_that_is_available(host("cpu"), 0)
}

#[test]
fn a_functions_own_buffer_counts_only_while_it_lives() -> Outcome {
    let own = Arc::new(Mutex::new(None));
    let kept = Arc::clone(&own);
    let hoard = Function::<Sim>::new("hoard", move |pack| {
        *kept.lock().unwrap() = Some(pack.pool().alloc_bytes(40 * MIB)?);
        Ok(())
    });
    let device = loaded(sim("card").limit(64 * MIB), [hoard]);
    start(&device, "hoard").wait().result?;
    device.add_network(Network::new("other").function(idle("other")))?;
    device.evict_network("other")?;
    assert_eq!(device.available_memory(), 24 * MIB);
    *own.lock().unwrap() = None;
    assert_eq!(device.available_memory(), 64 * MIB);
    Ok(())
}

/// A graph on `device` that needs twice the output of its function "make".
fn twice(executor: &Executor, graph: GraphBuilder, device: &str) -> Result<Run<()>, RuntimeError> {
    let graph = graph.node("1", "make", [device]).node("2", "make", [device]);
    Ok(executor.run(graph.output("y1", "1", "y").output("y2", "2", "y").build()?.state()?, ())?)
}

fn weights(size: usize) -> Network<Sim> {
    Network::new("weights").function(idle("weights").constant("w", vec![0u8; size]))
}

#[test]
fn a_run_leaves_room_for_a_network_that_is_queued_before_it() -> Outcome {
    let latch = Latch::default();
    let functions = [latch.function("hold"), idle("make")].map(|it| it.output::<u8>("y", 6 * MIB));
    let device = loaded(sim("card").limit(16 * MIB), functions);
    let (executor, holder) = (executor_of(&[&device]), start(&device, "hold"));
    let loading = device.add_network_async(weights(8 * MIB));
    let refused = twice(&executor, executor.graph("g"), "card");
    latch.open();
    assert_is!(refused, Err(RuntimeError::DoesNotFit { .. }));
    Ok(holder.wait().result.and(loading.wait())?)
}

#[test]
fn a_network_leaves_room_for_a_run_that_waits_on_another_device() -> Outcome {
    let latch = Latch::default();
    let a = loaded(sim("a").limit(8 * MIB), [latch.function("hold").output::<u8>("y", 6 * MIB)]);
    let b = loaded(sim("b").limit(16 * MIB), [idle("make").output::<u8>("y", 6 * MIB)]);
    let (executor, holder) = (executor_of(&[&a, &b]), start(&a, "hold"));
    let run = twice(&executor, executor.graph("g").node("0", "hold", ["a"]), "b")?;
    let refused = b.add_network(weights(8 * MIB));
    latch.open();
    assert_is!(refused, Err(RuntimeError::DoesNotFit { .. }));
    holder.wait().result.and(run.wait().result)?;
    Ok(b.add_network(weights(8 * MIB))?)
}
