//! Any bytes as the planner's input: they are planned or refused, and no proof contradicts a plan.

#![no_main]

use device_buddy::{
    plan::{Item, Outcome, Plan, PlanError, Planner},
    trace::Lifetimes,
};
use std::time::Duration;

const HEADER: &[u8] = b"id,lower,upper,size,alignment\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    round_trip(bytes);
    round_trip(&[HEADER, bytes].concat());

    let items = bytes.chunks_exact(3).take(24).map(|it| {
        let (start, length) = (u64::from(it[0] % 16), u64::from(it[0] / 16));
        Item::new(start..start + length, it[1].into()).aligned([1, 2, 3, 4, 8][it[2] as usize % 5])
    });
    let items: Vec<_> = items.collect();
    let mirror = |it: &Item| {
        Item::new(32 - it.lifetime().end..32 - it.lifetime().start, it.size())
            .aligned(it.alignment())
    };
    // Time reversed has the same least height, and takes the search down other paths.
    let mirrored: Vec<_> = items.iter().map(mirror).collect();
    let [forward, backward] = [&items, &mirrored].map(|it| plan(it).expect("the sizes are small"));
    assert!(
        forward.lower_bound() <= backward.height() && backward.lower_bound() <= forward.height()
    );
});

/// The planner validates each plan itself.
fn plan(items: &[Item]) -> Option<Plan> {
    match Planner::new().timeout(Duration::from_millis(5)).plan(items) {
        Ok(plan) => {
            assert!(plan.lower_bound() <= plan.height());
            assert_eq!(plan.outcome() == Outcome::ProvenBest, plan.lower_bound() == plan.height());
            Some(plan)
        }
        Err(PlanError::TooLarge) => None,
        Err(error) => panic!("{error}"),
    }
}

fn round_trip(input: &[u8]) {
    let Ok(lifetimes) = Lifetimes::read(input) else { return };
    let Some(plan) = plan(lifetimes.items()) else { return };
    let mut output = Vec::new();
    lifetimes.write(&plan, &mut output).unwrap();
    assert_eq!(Lifetimes::read(&output[..]).unwrap().items(), lifetimes.items());
}
