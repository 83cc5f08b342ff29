//! Bytes kept as runs, so that filling or copying gigabytes costs almost nothing.

use std::ops::Range;
use std::sync::Arc;

use super::range_map::RangeMap;

#[derive(Clone)]
enum Run {
    Repeated(u8),
    /// Position `p` holds `bytes[p - origin]`, wrapping, so splitting a run leaves it unchanged.
    Literal {
        bytes: Arc<Vec<u8>>,
        origin: usize,
    },
}

pub struct Contents {
    runs: RangeMap<Run>,
    len: usize,
}

impl Contents {
    fn of(run: Run, len: usize) -> Self {
        let mut runs = RangeMap::default();
        runs.assign(0..len, run);
        Self { runs, len }
    }

    pub fn filled(byte: u8, len: usize) -> Self {
        Self::of(Run::Repeated(byte), len)
    }

    pub fn from_vec(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self::of(Run::Literal { bytes: Arc::new(bytes), origin: 0 }, len)
    }

    /// Overwrites the bytes from `at` onwards with `range` of `source`.
    pub fn copy_from(&mut self, at: usize, source: &Self, range: Range<usize>) {
        let shift = at.wrapping_sub(range.start);
        for (part, run) in source.runs.within(range) {
            let mut run = run.clone();
            if let Run::Literal { origin, .. } = &mut run {
                *origin = origin.wrapping_add(shift);
            }
            self.runs.assign(part.start.wrapping_add(shift)..part.end.wrapping_add(shift), run);
        }
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut out = Vec::with_capacity(range.len());
        for (part, run) in self.runs.within(range) {
            match run {
                // `vec!` is a memset even in unoptimised builds, unlike `resize`.
                Run::Repeated(byte) => out.append(&mut vec![*byte; part.len()]),
                Run::Literal { bytes, origin } => {
                    out.extend_from_slice(&bytes[part.start.wrapping_sub(*origin)..][..part.len()]);
                }
            }
        }
        out
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.read(0..self.len)
    }
}
