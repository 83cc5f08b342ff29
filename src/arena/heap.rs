//! The buddy system: splitting and merging, the same for both stores.

use super::{
    bins::{Bins, TAILS, bin_of},
    chunks::Chunk,
    damage::Damage,
};
use crate::block::{
    BlockId, BlockKind, BlockState, Body, Corruption, Fault, Key, Links, MetadataCache, NOT_FREE,
    Record, Store, Tag,
};
use std::ptr::NonNull;

/// A block and both halves of its verified descriptor.
type Loaded<Id> = (Id, Links<Id>, Body);

/// The note that a block was indexed with, and its handle unless it is damaged.
type Unindexed<Id> = (u32, Result<(Id, Tag), Corruption>);

/// The largest request, and the largest alignment. Their sum, rounded, still fits a `usize`.
pub const MAX_REQUEST: usize = 1 << (usize::BITS - 2);

/// The most live blocks that an owner may ask for, so that they and their free buddies all have
/// 32-bit numbers.
pub const MAX_BLOCKS: usize = 1 << 30;

/// A block that was handed out. `id` and `tag` together are its handle.
#[derive(Clone, Copy, Debug)]
pub struct Placed<I: BlockId> {
    pub id: I,
    /// Its descriptor, which stays in place until the block is freed.
    pub record: NonNull<Record<I>>,
    pub tag: Tag,
    /// Of the payload.
    pub address: usize,
    /// Of the whole block.
    pub size: usize,
}

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    NoFit,

    /// The chosen block was damaged. It is out of the bins now, so the next try picks another.
    Corrupt(Corruption),
}

/// Chunks, tiled by blocks. Its owner keeps a `T` with each chunk.
///
/// Free blocks are kept apart in lanes. Every operation acts on the current lane, and sees another
/// lane's blocks as if they were live.
///
/// Every descriptor is verified before it is believed. A damaged one is condemned and from then on
/// looks like a live block to its buddies, so the rest of the heap carries on.
pub struct Heap<S: Store, T> {
    pub(super) cache: MetadataCache<S>,
    /// The free blocks of the current lane; `parked` has those of the others.
    pub(super) bins: Bins<S::Id>,
    pub(super) lane: usize,
    pub(super) parked: Vec<Bins<S::Id>>,
    pub(super) chunks: Vec<Option<Chunk<S::Id, T>>>,
    pub(super) vacant_chunks: Vec<usize>,
    pub(super) damage: Damage<S::Id>,
    /// Blocks start at multiples of this power of two, and it is at least `S::HEADER`.
    pub(super) granule: usize,
    generation: u32,
}

/// The size of the block for a request.
#[inline(always)]
pub fn block_size<S: Store>(requested: usize, granule: usize) -> usize {
    (requested + S::HEADER + granule - 1) & granule.wrapping_neg()
}

impl<S: Store, T> Heap<S, T> {
    pub fn new(store: S, granule: usize) -> Self {
        assert!(granule.is_power_of_two() && (S::HEADER..=MAX_REQUEST).contains(&granule));
        let cache = MetadataCache::new(store);
        Self {
            generation: cache.first_generation(),
            cache,
            bins: Bins::new(),
            lane: 0,
            parked: vec![Bins::placeholder()],
            chunks: Vec::new(),
            vacant_chunks: Vec::new(),
            damage: Damage::default(),
            granule,
        }
    }

    #[inline(always)]
    pub fn block_size(&self, requested: usize) -> usize {
        block_size::<S>(requested, self.granule)
    }

    /// Hands out a block whose payload is aligned to `align`, a power of two. Both `requested` and
    /// `align` are from 1 to [`MAX_REQUEST`].
    #[inline(always)]
    pub fn alloc(&mut self, requested: usize, align: usize) -> Result<Placed<S::Id>, Miss> {
        self.alloc_sized(requested, self.block_size(requested), align)
    }

    /// The same with a block of `size`, a multiple of the granule that holds the request. It may get
    /// less, where that still holds the request.
    #[inline(always)]
    pub fn alloc_sized(
        &mut self,
        requested: usize,
        size: usize,
        align: usize,
    ) -> Result<Placed<S::Id>, Miss> {
        let node = if align > self.granule {
            self.find_and_align(requested, align)?
        } else {
            match self.bins.closest(size) {
                Some(node) => node,
                None => self.find_last_resort(requested).ok_or(Miss::NoFit)?,
            }
        };
        self.take(node, requested, size)
    }

    /// Hands out the front of a free block.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        node: u32,
        requested: usize,
        size: usize,
    ) -> Result<Placed<S::Id>, Miss> {
        let (id, links, free) = self.load_free(node)?;
        let (start, tag) = (free.start, self.next_tag(free.tag.chunk(), BlockKind::Arena));
        let address = start + S::HEADER;

        if free.size <= size {
            let body = Body { start, size: free.size, requested, tag };
            let record = self.cache.save(id, Links { node: NOT_FREE, ..links }, body).into();
            self.bins.remove(node);
            return Ok(Placed { id, record, tag, address, size: free.size });
        }

        let rest = self.cache.create(start + size);
        let taken = Links { node: NOT_FREE, left: links.left, right: rest };
        let record = self.cache.save(id, taken, Body { start, size, requested, tag }).into();
        self.bins.unlink(node);
        let body = Body { start: start + size, size: free.size - size, ..free };
        self.save_free(rest, Links { node, left: id, right: links.right }, body);
        self.set_left(links.right, rest);
        Ok(Placed { id, record, tag, address, size })
    }

    /// Frees an `Arena` block, merges it with its free buddies, and returns what it was.
    #[inline(always)]
    pub fn free(&mut self, id: S::Id, tag: Tag) -> Result<Body, Corruption> {
        debug_assert!(tag.is(BlockKind::Arena));
        let (links, body) = self.load_held(id, tag)?;
        if S::HEADER > 0
            && links.left != S::Id::NONE
            && !self.cache.load_links(links.left).is_ok_and(|left| left.right == id)
            && self.has_another_left_buddy(links.left, body.start)
        {
            return Err(self.condemn(id, Fault::Outdated));
        }
        self.merge_and_bin(id, links, Body::free(tag.chunk(), body.start, body.size));
        Ok(body)
    }

    /// Tells an outdated link, which may lead into a payload, from a link to a damaged buddy.
    #[cold]
    fn has_another_left_buddy(&self, linked: S::Id, start: usize) -> bool {
        self.descriptor_at(start - 1).is_some_and(|left| {
            left.kind != BlockKind::Invalid && left.start != self.cache.presumed_start(linked)
        })
    }

    /// Bins the span `body` under `id`, together with whichever buddies are free.
    #[inline(always)]
    pub(super) fn merge_and_bin(&mut self, id: S::Id, mut links: Links<S::Id>, mut body: Body) {
        let right = self.free_buddy(links.right, |links| links.left == id);
        if let Some((right_links, right)) = right {
            self.cache.invalidate(links.right);
            (links.node, links.right) = (right_links.node, right_links.right);
            body.size += right.size;
        } else if S::HEADER > 0 {
            // An overrun is reported when the buffer that did it is freed, not only its victim.
            self.verify_links(links.right);
        }

        let mut survivor = id;
        if let Some((left_links, left)) = self.free_buddy(links.left, |links| links.right == id) {
            self.cache.invalidate(id);
            if right.is_some() {
                self.bins.remove(links.node);
            }
            survivor = links.left;
            (links.node, links.left) = (left_links.node, left_links.left);
            (body.start, body.size) = (left.start, left.size + body.size);
        } else if right.is_none() {
            links.node = self.bins.create();
            return self.save_free(id, links, body);
        }
        self.bins.unlink(links.node);
        self.save_free(survivor, links, body);
        self.set_left(links.right, survivor);
    }

    /// The descriptor of a buddy that is free, intact and `points_back`.
    #[inline(always)]
    pub(super) fn free_buddy(
        &mut self,
        id: S::Id,
        points_back: impl FnOnce(&Links<S::Id>) -> bool,
    ) -> Option<(Links<S::Id>, Body)> {
        if id == S::Id::NONE || !self.cache.seems_free(id) {
            return None;
        }
        let lane = self.lane;
        self.load_if(id, |bins, links, body| {
            points_back(links) && (body.tag.lane() != lane || bins.lists(links.node, id, body.size))
        })
        .ok()
        .filter(|(_, body)| body.tag.lane() == lane)
    }

    /// The descriptor of the block that a bin's node stands for.
    #[inline(always)]
    pub(super) fn load_free(&mut self, node: u32) -> Result<Loaded<S::Id>, Miss> {
        let listed = *self.bins.node(node);
        self.load_if(listed.block, |_, links, body| links.node == node && body.size == listed.size)
            .map(|(links, body)| (listed.block, links, body))
            .map_err(Miss::Corrupt)
    }

    /// The descriptor that a handle stands for.
    #[inline(always)]
    pub(super) fn load_held(
        &mut self,
        id: S::Id,
        tag: Tag,
    ) -> Result<(Links<S::Id>, Body), Corruption> {
        self.load_if(id, |_, _, body| body.tag == tag)
    }

    /// Loads a descriptor, and condemns it if its guards fail or it is not `current`.
    #[inline(always)]
    pub(super) fn load_if(
        &mut self,
        id: S::Id,
        current: impl FnOnce(&Bins<S::Id>, &Links<S::Id>, &Body) -> bool,
    ) -> Result<(Links<S::Id>, Body), Corruption> {
        let fault = match self.cache.load(id) {
            Ok((links, body)) if current(&self.bins, &links, &body) => return Ok((links, body)),
            Ok(_) => Fault::Outdated,
            Err(fault) => fault,
        };
        Err(self.condemn(id, fault))
    }

    #[inline(always)]
    fn verify_links(&mut self, id: S::Id) {
        if id != S::Id::NONE
            && let Err(fault) = self.cache.load_links(id)
        {
            self.condemn(id, fault);
        }
    }

    #[inline(always)]
    pub(super) fn set_left(&mut self, id: S::Id, left: S::Id) {
        self.relink(id, |links| links.left = left);
    }

    #[inline(always)]
    pub(super) fn relink(&mut self, id: S::Id, change: impl FnOnce(&mut Links<S::Id>)) {
        if id != S::Id::NONE
            && let Err(fault) = self.cache.relink(id, change)
        {
            self.condemn(id, fault);
        }
    }

    /// Saves a free block and bins its node, which must be in no bin.
    #[inline(always)]
    pub(super) fn save_free(&mut self, id: S::Id, links: Links<S::Id>, body: Body) {
        let mut bin = bin_of(body.size);
        if links.right == S::Id::NONE {
            let chunk = self.chunk_mut(body.tag.chunk());
            chunk.last = id;
            if chunk.grows {
                bin = TAILS;
            }
        }
        self.bins.link(links.node, bin, id, body.size);
        let (requested, tag) = (self.bins.epoch, body.tag.with_lane(self.lane));
        self.cache.save(id, links, Body { requested, tag, ..body });
    }

    #[inline(always)]
    pub(super) fn next_tag(&mut self, chunk: usize, kind: BlockKind) -> Tag {
        self.generation = self.generation.wrapping_add(1);
        Tag::new(self.generation, chunk, kind, BlockState::Live).with_side(self.lane)
    }

    /// Changes who holds a block that is not free, and returns its new body.
    pub fn set_state(
        &mut self,
        id: S::Id,
        tag: Tag,
        state: BlockState,
    ) -> Result<Body, Corruption> {
        self.retag(id, tag, tag.with_state(state))
    }

    #[inline]
    pub fn retag(&mut self, id: S::Id, old: Tag, tag: Tag) -> Result<Body, Corruption> {
        let (_, body) = self.load_held(id, old)?;
        self.cache.save_body(id, Body { tag, ..body });
        Ok(Body { tag, ..body })
    }

    /// Makes a held block findable by its payload address.
    pub fn index(&mut self, address: usize, id: S::Id, note: u32) {
        self.cache.index(address, id, note);
    }

    /// The note and the handle of the block that was indexed under `address`, which it no longer is.
    pub fn unindex(&mut self, address: usize) -> Option<Unindexed<S::Id>> {
        let (id, note) = self.cache.unindex(address)?;
        let left_its_buffer = |body: &Body| {
            matches!(body.tag.state(), BlockState::Raw | BlockState::Quarantined)
                && (body.start + S::HEADER..body.end()).contains(&address)
        };
        Some((
            note,
            self.load_if(id, |_, _, body| left_its_buffer(body)).map(|(_, body)| (id, body.tag)),
        ))
    }

    pub fn granule(&self) -> usize {
        self.granule
    }

    pub fn key(&self) -> Key {
        self.cache.key()
    }

    #[inline(always)]
    pub fn store(&self) -> &S {
        self.cache.store()
    }

    /// The host memory held for bookkeeping, which leaves out inline descriptors.
    pub fn metadata_bytes(&self) -> usize {
        self.cache.heap_bytes()
            + self.lanes().map(|(_, bins)| bins.heap_bytes()).sum::<usize>()
            + self.holes() * 2 * size_of::<(usize, S::Id)>()
            + self.chunks.capacity() * size_of::<Option<Chunk<S::Id, T>>>()
    }
}
