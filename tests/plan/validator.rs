//! The validator refuses every bad plan, and no good one.

use super::*;
use device_buddy::plan::{Violation, validate};

#[test]
fn it_agrees_with_comparing_every_pair() {
    let mut verdicts = [0; 2];
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let items = small_items(&mut rng, 8);
        let offsets: Vec<_> = items.iter().map(|it| it.alignment() * rng.usize(..12)).collect();
        let placed = |at: usize| (&items[at], offsets[at]);
        let is_good = (0..items.len()).all(|a| (0..a).all(|b| !collide(placed(a), placed(b))));
        match validate(&items, &offsets) {
            Ok(_) => assert!(is_good, "{items:?} at {offsets:?}"),
            Err(Violation::Overlap(a, b)) => assert!(a < b && collide(placed(a), placed(b))),
            Err(other) => panic!("{other}"),
        }
        verdicts[usize::from(is_good)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 1000), "{verdicts:?}");
}

#[test]
fn it_names_each_fault() {
    let items = [Item::new(0..2, 8), Item::new(1..3, 8).aligned(4)];
    assert_eq!(validate(&items, &[0, 8]), Ok(16));
    assert_eq!(validate(&items, &[0]), Err(Violation::Count));
    assert_eq!(validate(&items, &[0, 10]), Err(Violation::Misaligned(1)));
    assert_eq!(validate(&items, &[1, 8]), Err(Violation::Overlap(0, 1)));
    assert_eq!(validate(&items, &[usize::MAX, 8]), Err(Violation::Overflow(0)));
    assert_eq!(validate(&[items[0].aligned(0)], &[0]), Err(Violation::Misaligned(0)));
    let backward = Item::new(std::ops::Range { start: 2, end: 1 }, 8);
    assert_eq!(validate(&[backward], &[0]), Err(Violation::BackwardLifetime(0)));
}
