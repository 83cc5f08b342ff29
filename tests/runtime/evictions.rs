//! What fits once evictions have left pages partly used.

use crate::rig::*;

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
