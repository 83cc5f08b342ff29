//! The search alone. Through the planner, a wrong proof is hidden whenever a faster search wins.

use super::*;
use crate::plan::{Item, Planner, validate};

fn decide(problem: &Problem, height: u64) -> Option<Vec<u64>> {
    let (mut search, mut effort) = (Search::new(problem), Effort::new(0, None));
    loop {
        effort.begin_turn(1000);
        match search.advance(Goal { height, is_required: true }, height + 1, &mut effort) {
            Verdict::Fits(offsets) => return Some(offsets),
            Verdict::TooLow(_) => return None,
            Verdict::Unknown => {}
        }
    }
}

#[test]
fn it_finds_the_least_height_and_nothing_lower() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let alignments: &[usize] = [&[1][..], &[1, 2], &[2, 4], &[1, 2, 3], &[4]][rng.usize(..5)];
        let (times, unit) = (rng.u64(2..8), rng.usize(1..=2));
        let items: Vec<_> = (0..rng.usize(1..10))
            .map(|_| {
                let start = rng.u64(..times);
                Item::new(start..rng.u64(start + 1..=times), unit * rng.usize(1..6))
                    .aligned(alignments[rng.usize(..alignments.len())])
            })
            .collect();
        let least = Planner::new().plan(&items).unwrap().height();
        let problem = Problem::new(&items).unwrap();
        assert_eq!(decide(&problem, least as u64 - 1), None, "{items:?}");
        let found = decide(&problem, least as u64).unwrap_or_else(|| panic!("{items:?}"));
        let mut offsets = vec![0; items.len()];
        for (piece, offset) in problem.pieces.iter().zip(found) {
            offsets[piece.item as usize] = offset as usize;
        }
        assert_eq!(validate(&items, &offsets), Ok(least), "{items:?}");
    }
}
