//! Random input for the models, and the seeded runner.

use crate::shadow::WORD;
use quickcheck::{Arbitrary, Gen, QuickCheck};
use std::fmt;

const MOST_WORDS: usize = 160;

/// The bytes that a model decodes. They print as a literal, to be kept as a regression test.
#[derive(Clone)]
pub struct Script(pub Vec<u8>);

impl Arbitrary for Script {
    fn arbitrary(source: &mut Gen) -> Self {
        // quickcheck's own integers favour their extremes, which would skew the operations.
        let values: [u8; 256] = std::array::from_fn(|value| value as u8);
        let words = usize::from(*source.choose(&values).unwrap()) * source.size() / 256 + 3;
        Self((0..words * WORD).map(|_| *source.choose(&values).unwrap()).collect())
    }

    /// Drops runs of operations, long runs first.
    fn shrink(&self) -> Box<dyn Iterator<Item = Self>> {
        let bytes = self.0.clone();
        let len = bytes.len();
        let cuts = [32, 8, 2, 1].into_iter().flat_map(move |words| {
            let run = words * WORD;
            (2 * WORD..len).step_by(run).rev().map(move |at| at..len.min(at + run))
        });
        Box::new(cuts.map(move |cut| Self([&bytes[..cut.start], &bytes[cut.end..]].concat())))
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

/// Tries `cases` scripts, or as many as `QUICKCHECK_TESTS` says.
pub fn for_all(seed: u64, cases: u64, property: fn(Script)) {
    let cases = std::env::var("QUICKCHECK_TESTS").map_or(cases, |text| text.parse().unwrap());
    let source = Gen::from_size_and_seed(MOST_WORDS, seed);
    QuickCheck::new().rng(source).tests(cases).max_tests(cases).quickcheck(property);
}
