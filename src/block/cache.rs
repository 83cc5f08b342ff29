//! Guarded access to descriptors, wherever they are kept.

use super::{BlockId, Body, Fault, Links, NOT_FREE, Tag, guard::Key, record::Record};
use hashbrown::HashMap;

/// A place to keep descriptors. It stores bytes and checks nothing.
pub trait Store: Send + 'static {
    type Id: BlockId;

    /// The bytes that a descriptor takes at the start of its block.
    const HEADER: usize;

    /// Makes room for the descriptor of a block at `start`.
    fn create(&mut self, start: usize) -> Self::Id;

    fn destroy(&mut self, id: Self::Id);

    /// Stores the first record under an id from `create`.
    fn put(&mut self, id: Self::Id, record: Record<Self::Id>);

    fn get(&self, id: Self::Id) -> &Record<Self::Id>;

    fn get_mut(&mut self, id: Self::Id) -> &mut Record<Self::Id>;

    /// Where the block starts, as far as that is known without trusting its descriptor.
    fn presumed_start(&self, id: Self::Id) -> usize;

    /// The host memory that the store itself holds.
    fn heap_bytes(&self) -> usize;
}

/// All descriptors of one arena. What `save` writes, `load` returns, or else it names the fault.
///
/// Buddies and handles reach a descriptor by id. The map finds one by address, and a block enters
/// it when its address becomes its only handle, so that no other block pays for hashing.
pub struct MetadataCache<S: Store> {
    store: S,
    key: Key,
    by_address: HashMap<usize, S::Id, ahash::RandomState>,
}

impl<S: Store> MetadataCache<S> {
    pub fn new(store: S) -> Self {
        Self { store, key: Key::random(), by_address: HashMap::default() }
    }

    /// An id for a new block at `start`. It must be saved before anything else.
    #[inline(always)]
    pub fn create(&mut self, start: usize) -> S::Id {
        self.store.create(start)
    }

    #[inline(always)]
    pub fn load(&self, id: S::Id) -> Result<(Links<S::Id>, Body), Fault> {
        let record = self.store.get(id);
        let links = self.verify_links(id, record)?;
        if record.back_guard != self.key.back(id, &record.body) {
            return Err(Fault::BackGuard);
        }
        Ok((links, record.body))
    }

    #[inline(always)]
    pub fn load_links(&self, id: S::Id) -> Result<Links<S::Id>, Fault> {
        self.verify_links(id, self.store.get(id))
    }

    #[inline(always)]
    fn verify_links(&self, id: S::Id, record: &Record<S::Id>) -> Result<Links<S::Id>, Fault> {
        let links = record.links();
        if record.front_guard != self.key.front(id, &links) {
            return Err(Fault::FrontGuard);
        }
        Ok(links)
    }

    /// Unverified. A wrong "no" only forgoes a merge, and a "yes" is followed by `load`.
    #[inline(always)]
    pub fn seems_free(&self, id: S::Id) -> bool {
        self.store.get(id).node != NOT_FREE
    }

    #[inline(always)]
    pub fn save(&mut self, id: S::Id, links: Links<S::Id>, body: Body) {
        let Links { node, left, right } = links;
        let (front_guard, back_guard) = (self.key.front(id, &links), self.key.back(id, &body));
        self.store.put(id, Record { front_guard, node, left, right, body, back_guard });
    }

    /// Changes the links alone, if their guard holds. Damage is thus never signed over.
    #[inline(always)]
    pub fn relink(
        &mut self,
        id: S::Id,
        change: impl FnOnce(&mut Links<S::Id>),
    ) -> Result<(), Fault> {
        let record = self.store.get_mut(id);
        let mut links = record.links();
        if record.front_guard != self.key.front(id, &links) {
            return Err(Fault::FrontGuard);
        }
        change(&mut links);
        Links { node: record.node, left: record.left, right: record.right } = links;
        record.front_guard = self.key.front(id, &links);
        Ok(())
    }

    /// Ends a descriptor's life. What is left of it fails both guards.
    #[inline(always)]
    pub fn invalidate(&mut self, id: S::Id) {
        let record = self.store.get_mut(id);
        record.front_guard = !record.front_guard;
        record.body.tag = Tag::INVALID;
        self.store.destroy(id);
    }

    /// Makes damage last: the links are no longer kept up, so they must fail even if the stray
    /// write is undone.
    pub fn condemn(&mut self, id: S::Id) {
        let record = self.store.get_mut(id);
        record.front_guard = self.key.front(id, &record.links()) ^ self.key.salt();
    }

    pub fn presumed_start(&self, id: S::Id) -> usize {
        self.store.presumed_start(id)
    }

    /// A start for generations that differs between arenas, so their handles do too.
    pub fn first_generation(&self) -> u32 {
        self.key.salt().rotate_left(16)
    }

    /// Makes a block findable by its payload address.
    pub fn index(&mut self, address: usize, id: S::Id) {
        self.by_address.insert(address, id);
    }

    /// Finds an indexed block and takes it out of the map. Reads nothing at `address`.
    pub fn unindex(&mut self, address: usize) -> Option<S::Id> {
        self.by_address.remove(&address)
    }

    pub fn store(&self) -> &S {
        &self.store
    }

    pub fn heap_bytes(&self) -> usize {
        self.store.heap_bytes() + self.by_address.allocation_size()
    }

    /// The stored bytes, for tests to damage.
    #[cfg(test)]
    pub fn record_mut(&mut self, id: S::Id) -> &mut Record<S::Id> {
        self.store.get_mut(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::SlabStore;

    const LINKS: Links<u32> = Links { node: 7, left: 3, right: u32::NONE };

    fn saved(cache: &mut MetadataCache<SlabStore>) -> u32 {
        let id = cache.create(4096);
        cache.save(id, LINKS, Body::free(2, 4096, 512));
        id
    }

    #[test]
    fn every_flipped_bit_fails_the_guard_of_its_half() {
        type Flip = fn(&mut Record<u32>, u32);
        let flips: [(Fault, u32, Flip); 9] = [
            (Fault::FrontGuard, 32, |r, bit| r.front_guard ^= 1 << bit),
            (Fault::FrontGuard, 32, |r, bit| r.node ^= 1 << bit),
            (Fault::FrontGuard, 32, |r, bit| r.left ^= 1 << bit),
            (Fault::FrontGuard, 32, |r, bit| r.right ^= 1 << bit),
            (Fault::BackGuard, usize::BITS, |r, bit| r.body.start ^= 1 << bit),
            (Fault::BackGuard, usize::BITS, |r, bit| r.body.size ^= 1 << bit),
            (Fault::BackGuard, usize::BITS, |r, bit| r.body.requested ^= 1 << bit),
            (Fault::BackGuard, 64, |r, bit| r.body.tag.0 ^= 1 << bit),
            (Fault::BackGuard, 64, |r, bit| r.back_guard ^= 1 << bit),
        ];
        let mut cache = MetadataCache::new(SlabStore::default());
        let id = saved(&mut cache);
        for (fault, bits, flip) in flips {
            for bit in 0..bits {
                flip(cache.record_mut(id), bit);
                assert_eq!(cache.load(id), Err(fault), "bit {bit}");
                flip(cache.record_mut(id), bit);
                assert_eq!(cache.load(id), Ok((LINKS, Body::free(2, 4096, 512))));
            }
        }
    }

    #[test]
    fn each_half_fails_in_another_slot_or_arena() {
        let mut cache = MetadataCache::new(SlabStore::default());
        let (original, other) = (saved(&mut cache), saved(&mut cache));
        let copy = *cache.record_mut(original);

        cache.record_mut(other).back_guard = copy.back_guard;
        assert_eq!(cache.load(other), Err(Fault::BackGuard));
        *cache.record_mut(other) = copy;
        assert_eq!(cache.load(other), Err(Fault::FrontGuard));

        let mut stranger = MetadataCache::new(SlabStore::default());
        assert_eq!(saved(&mut stranger), original);
        *stranger.record_mut(original) = copy;
        assert_eq!(stranger.load(original), Err(Fault::FrontGuard));
    }

    #[test]
    fn relinking_does_not_sign_over_damage() {
        let mut cache = MetadataCache::new(SlabStore::default());
        let id = saved(&mut cache);
        cache.record_mut(id).right = 9;
        assert_eq!(cache.relink(id, |links| links.left = 1), Err(Fault::FrontGuard));
        assert_eq!(cache.load_links(id), Err(Fault::FrontGuard));
    }

    #[test]
    fn a_condemned_descriptor_stays_bad_when_the_damage_is_undone() {
        let mut cache = MetadataCache::new(SlabStore::default());
        let id = saved(&mut cache);
        cache.record_mut(id).left ^= 1;
        cache.condemn(id);
        cache.record_mut(id).left ^= 1;
        assert_eq!(cache.load(id), Err(Fault::FrontGuard));
    }

    #[test]
    fn an_invalidated_descriptor_does_not_load() {
        let mut cache = MetadataCache::new(SlabStore::default());
        let id = saved(&mut cache);
        cache.invalidate(id);
        assert_eq!(cache.load_links(id), Err(Fault::FrontGuard));
    }
}
