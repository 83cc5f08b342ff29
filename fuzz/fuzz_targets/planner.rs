//! Any bytes as the planner's input: they are planned or refused, and no proof contradicts a plan.

#![no_main]

use device_buddy::{
    plan::{Gap, Item, Outcome, Plan, PlanError, Planner},
    trace::Lifetimes,
};
use std::time::Duration;

const HEADER: &[u8] = b"id,lower,upper,size,alignment\n";
const FULL_HEADER: &[u8] = b"start,end,size,gaps,hint,offset\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    round_trip(bytes);
    round_trip(&[HEADER, bytes].concat());
    round_trip(&[FULL_HEADER, bytes].concat());

    // Time reversed has the same least height, and takes the search down other paths.
    let [forward, backward] = [false, true].map(|is_reversed| {
        let (items, gaps) = problem(bytes, is_reversed);
        plan(&items, &gaps)
    });
    assert_eq!(forward.is_some(), backward.is_some());
    let (Some(forward), Some(backward)) = (forward, backward) else { return };
    assert!(
        forward.lower_bound() <= backward.height() && backward.lower_bound() <= forward.height()
    );
});

fn problem(bytes: &[u8], is_reversed: bool) -> (Vec<Item>, Vec<Gap>) {
    let span = |start: u64, end: u64| if is_reversed { 32 - end..32 - start } else { start..end };
    let (mut items, mut gaps) = (Vec::new(), Vec::new());
    for (index, it) in bytes.chunks_exact(5).take(24).enumerate() {
        let (start, length) = (u64::from(it[0] % 16), u64::from(it[0] / 16));
        let (size, alignment) = (usize::from(it[1]), [1, 2, 3, 4, 8][it[2] as usize % 5]);
        let (item, extra) =
            (Item::new(span(start, start + length), size).aligned(alignment), usize::from(it[4]));
        let gap = Gap::new(
            index,
            span(start + u64::from(it[3] / 8) % (length + 1) / 2, start + length / 2),
        );
        match it[3] % 8 {
            0 => gaps.push(gap),
            1 => gaps.push(gap.keeping(0..extra.min(size))),
            2 => gaps.push(gap.keeping(extra.min(size)..size)),
            _ => {}
        }
        items.push(match it[2] / 16 {
            0 => item.fixed_at(extra * alignment),
            1 => item.hinted_at(extra),
            _ => item,
        });
    }
    (items, gaps)
}

/// The planner validates each plan itself.
fn plan(items: &[Item], gaps: &[Gap]) -> Option<Plan> {
    match Planner::new().timeout(Duration::from_millis(5)).plan_with_gaps(items, gaps) {
        Ok(plan) => {
            assert!(plan.lower_bound() <= plan.height());
            assert_eq!(plan.outcome() == Outcome::ProvenBest, plan.lower_bound() == plan.height());
            Some(plan)
        }
        Err(
            PlanError::TooLarge
            | PlanError::BadGap(_)
            | PlanError::FixedMisaligned(_)
            | PlanError::FixedOverlap(..),
        ) => None,
        Err(error) => panic!("{error}"),
    }
}

fn round_trip(input: &[u8]) {
    let Ok(lifetimes) = Lifetimes::read(input) else { return };
    let Some(plan) = plan(lifetimes.items(), lifetimes.gaps()) else { return };
    let mut output = Vec::new();
    lifetimes.write(&plan, &mut output).unwrap();
    let again = Lifetimes::read(&output[..]).unwrap();
    let fixed = lifetimes.items().iter().zip(plan.offsets()).map(|(it, &at)| it.fixed_at(at));
    assert_eq!((again.items(), again.gaps()), (&Vec::from_iter(fixed)[..], lifetimes.gaps()));
}
