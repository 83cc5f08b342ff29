//! Which pages of a range are mapped, and by which calls.

use crate::backend::Ranges;
use std::{collections::BTreeMap, ops::Range};

pub struct Mappings {
    /// Each mapping's end address, by its start address.
    spans: BTreeMap<usize, usize>,
    base: usize,
    /// Set if any pages can be unmapped by themselves. Mappings that touch are then kept as one.
    page: Option<usize>,
}

impl Mappings {
    pub fn new(base: usize, ranges: Ranges) -> Self {
        Self { spans: BTreeMap::new(), base, page: ranges.piece.is_none().then_some(ranges.page) }
    }

    pub fn all(&self) -> impl Iterator<Item = Range<usize>> {
        self.spans.iter().map(|(&start, &end)| start..end)
    }

    /// Where the last mapping ends.
    pub fn end(&self) -> usize {
        self.spans.last_key_value().map_or(self.base, |(_, &end)| end)
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<usize>) {
        if self.page.is_some() {
            let left = self.spans.range(..start).next_back().filter(|(_, end)| **end == start);
            start = left.map_or(start, |(&start, _)| start);
            end = self.spans.remove(&end).unwrap_or(end);
        }
        self.spans.insert(start, end);
    }

    /// The memory that has to stay mapped for `span`, which is all mapped.
    pub fn around(&self, span: &Range<usize>) -> Range<usize> {
        if let Some(page) = self.page {
            let start = span.start - (span.start - self.base) % page;
            return start..self.base + (span.end - self.base).next_multiple_of(page);
        }
        let start = self.spans.range(..=span.start).next_back().map_or(span.start, |it| *it.0);
        start..self.spans.range(..span.end).next_back().map_or(span.end, |it| span.end.max(*it.1))
    }

    /// What can be unmapped of `span`, which is all mapped: its last whole mappings, and no more of
    /// them than reach `goal` bytes.
    pub fn whole_within(&self, span: Range<usize>, goal: usize) -> Option<Range<usize>> {
        let whole = match self.page {
            Some(page) => {
                let end = span.end - (span.end - self.base) % page;
                let start = self.base + (span.start - self.base).next_multiple_of(page);
                start.max(end.saturating_sub(goal.div_ceil(page).saturating_mul(page)))..end
            }
            None => {
                let mut inside =
                    self.spans.range(span.clone()).rev().filter(|(_, end)| **end <= span.end);
                let (&last, &end) = inside.next()?;
                let starts = std::iter::once(last).chain(inside.map(|(&start, _)| start));
                let mut start = end;
                for earlier in starts {
                    if end - start >= goal {
                        break;
                    }
                    start = earlier;
                }
                start..end
            }
        };
        (!whole.is_empty()).then_some(whole)
    }

    /// Forgets a span from `whole_within`, and returns its mappings from left to right.
    pub fn remove(&mut self, span: Range<usize>) -> Vec<Range<usize>> {
        if self.page.is_none() {
            let spans: Vec<_> = self.spans.range(span).map(|(&start, &end)| start..end).collect();
            spans.iter().for_each(|it| _ = self.spans.remove(&it.start));
            return spans;
        }
        let (&start, &end) = self.spans.range(..=span.start).next_back().expect("it is mapped");
        self.spans.remove(&start);
        self.spans
            .extend([(start, span.start), (span.end, end)].into_iter().filter(|(a, b)| a < b));
        vec![span]
    }

    pub fn heap_bytes(&self) -> usize {
        // A B-tree's nodes are about half full.
        self.spans.len() * 2 * size_of::<[usize; 2]>()
    }
}
