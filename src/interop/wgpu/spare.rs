//! The places that a scope's commands are done with, and that its later ones may use.

use super::chunks::Place;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Spare {
    /// The size of each, by its chunk and its start.
    by_start: BTreeMap<(usize, usize), usize>,
    /// The size, the chunk and the start of each.
    by_size: BTreeSet<(usize, usize, usize)>,
}

impl Spare {
    /// Adds a place, and merges it with its neighbours.
    pub fn put(&mut self, mut place: Place) {
        let before = self.by_start.range(..(place.chunk, place.start)).next_back();
        let before = before.map(|(&(chunk, start), &size)| Place { chunk, start, size });
        if let Some(left) = before.filter(|it| it.chunk == place.chunk && it.end() == place.start) {
            self.remove(left);
            place = Place { size: left.size + place.size, ..left };
        }
        if let Some(&size) = self.by_start.get(&(place.chunk, place.end())) {
            self.remove(Place { start: place.end(), size, ..place });
            place.size += size;
        }
        self.by_start.insert((place.chunk, place.start), place.size);
        self.by_size.insert((place.size, place.chunk, place.start));
    }

    /// The least place that holds `size` bytes, in none of the `avoided` chunks.
    pub fn find(&self, size: usize, avoided: &[usize]) -> Option<Place> {
        let mut large = self.by_size.range((size, 0, 0)..);
        let &(size, chunk, start) = large.find(|(_, chunk, _)| !avoided.contains(chunk))?;
        Some(Place { chunk, start, size })
    }

    /// Takes the first `size` bytes of a place that `find` has given, or all of it.
    pub fn take(&mut self, place: Place, size: usize) -> Place {
        self.remove(place);
        if size < place.size {
            self.put(Place { start: place.start + size, size: place.size - size, ..place });
        }
        Place { size: size.min(place.size), ..place }
    }

    fn remove(&mut self, place: Place) {
        self.by_start.remove(&(place.chunk, place.start));
        self.by_size.remove(&(place.size, place.chunk, place.start));
    }
}
