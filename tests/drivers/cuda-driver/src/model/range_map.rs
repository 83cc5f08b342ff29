//! A map from disjoint byte ranges to values, where the latest assignment wins.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct RangeMap<V> {
    /// Each range's end and value, keyed by its start.
    entries: BTreeMap<usize, (usize, V)>,
}

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new() }
    }
}

impl<V: Clone> RangeMap<V> {
    pub fn assign(&mut self, range: Range<usize>, value: V) {
        if range.is_empty() {
            return;
        }
        self.split_at(range.start);
        self.split_at(range.end);
        while let Some((&covered, _)) = self.entries.range(range.clone()).next() {
            self.entries.remove(&covered);
        }
        self.entries.insert(range.start, (range.end, value));
    }

    /// The entries that overlap `range`, in order and clipped to it.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &V)> {
        let before = self.entries.range(..range.start).next_back();
        before.into_iter().chain(self.entries.range(range.clone())).filter_map(
            move |(&start, (end, value))| {
                let clipped = start.max(range.start)..range.end.min(*end);
                (!clipped.is_empty()).then_some((clipped, value))
            },
        )
    }

    fn split_at(&mut self, point: usize) {
        if let Some((_, (end, value))) = self.entries.range_mut(..point).next_back()
            && *end > point
        {
            let tail = (std::mem::replace(end, point), value.clone());
            self.entries.insert(point, tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RangeMap;

    #[test]
    fn agrees_with_an_array_for_every_three_assignments() {
        const LEN: usize = 5;
        let ranges = || (0..=LEN).flat_map(|start| (start..=LEN).map(move |end| start..end));
        let triples = ranges().flat_map(|a| ranges().map(move |b| (a.clone(), b)));
        for steps in triples.flat_map(|(a, b)| ranges().map(move |c| [a.clone(), b.clone(), c])) {
            let mut map = RangeMap::default();
            let mut array = [None; LEN];
            for (value, range) in steps.iter().enumerate() {
                map.assign(range.clone(), value);
                array[range.clone()].fill(Some(value));
            }
            for window in ranges() {
                let found = map.within(window.clone()).flat_map(|(r, &v)| r.map(move |i| (i, v)));
                let expected = window.filter_map(|i| Some((i, array[i]?)));
                assert!(found.eq(expected), "after {steps:?}");
            }
        }
    }
}
