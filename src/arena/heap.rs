//! The buddy system: splitting and merging, the same for both stores.

use super::{
    chunk::Chunk,
    damage::Damage,
    free_list::{FreeList, Node, TAILS, bin_of},
};
use crate::block::{
    AddressMap, BlockId, BlockKind, BlockState, Body, Corruption, Fault, Handle, Key, Links,
    MetadataCache, NOT_FREE, Store, Tag,
};
use std::collections::BTreeSet;

/// A block and both halves of its verified descriptor.
pub(super) type Loaded<Id> = (Id, Links<Id>, Body);

/// The largest request, and the largest alignment. Their sum, rounded, still fits a `usize`.
pub const MAX_REQUEST: usize = 1 << (usize::BITS - 2);

/// The most live blocks that an owner may ask for, so that they and their free buddies all have
/// 32-bit numbers.
pub const MAX_BLOCKS: usize = 1 << 30;

/// A block that was handed out, and where it lies.
#[derive(Clone, Copy, Debug)]
pub struct Placed<I: BlockId> {
    pub handle: Handle<I>,
    /// The address of the payload.
    pub address: usize,
    /// The size of the whole block.
    pub size: usize,
    /// Its payload is all zero from this address on, which may be past its end.
    pub fresh_from: usize,
}

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    NoFit,

    /// The chosen block was damaged. It is out of the bins now, so the next try picks another. `last_unlisted`
    /// has the report.
    Corrupt,
}

/// When a small block leaves a gap before itself; see `gaps`.
#[derive(Clone, Copy, Default)]
pub(super) struct Gaps {
    /// The largest block that leaves one.
    pub largest_block: usize,
    /// Whether a free end that has no room for the gap counts as too small. Placement then does not depend on how far a range has
    /// grown.
    pub are_required: bool,
}

/// Chunks, tiled by blocks. Its owner keeps a `T` with each chunk.
///
/// The owner also keeps the free lists, and names one for each operation.
///
/// Every descriptor is verified before it is believed. A damaged one is marked corrupt and from then on
/// looks like a live block to its buddies, so the rest of the heap carries on.
pub struct Heap<S: Store, T> {
    pub(super) cache: MetadataCache<S>,
    pub(super) chunks: Vec<Option<Chunk<S::Id, T>>>,
    pub(super) vacant_chunks: Vec<usize>,
    /// The chunks that can grow.
    pub(super) ranges: BTreeSet<usize>,
    /// Each hole's size, chunk and start.
    pub(super) holes: BTreeSet<(usize, usize, usize)>,
    pub(super) damage: Damage<S::Id>,
    /// Blocks start at multiples of this power of two, and it is at least `S::HEADER`.
    pub(super) granule: usize,
    pub(super) gaps: Gaps,
    generation: u32,
}

pub(super) type List<S> = FreeList<<S as Store>::Id>;

/// The size of the block for a request.
#[inline(always)]
pub fn block_size<S: Store>(requested: usize, granule: usize) -> usize {
    (requested + S::HEADER + granule - 1) & granule.wrapping_neg()
}

/// The body of a free block, stamped with `list` and its epoch.
#[inline(always)]
fn in_list<I: BlockId>(list: &FreeList<I>, body: Body) -> Body {
    Body { requested: list.epoch(), tag: body.tag.with_list(list.id()), ..body }
}

impl<S: Store, T> Heap<S, T> {
    pub fn new(store: S, granule: usize) -> Self {
        assert!(granule.is_power_of_two() && (S::HEADER..=MAX_REQUEST).contains(&granule));
        let cache = MetadataCache::new(store);
        Self {
            generation: cache.first_generation(),
            cache,
            ranges: BTreeSet::new(),
            holes: BTreeSet::new(),
            chunks: Vec::new(),
            vacant_chunks: Vec::new(),
            damage: Damage::default(),
            granule,
            gaps: Gaps::default(),
        }
    }

    #[inline(always)]
    pub fn block_size(&self, requested: usize) -> usize {
        block_size::<S>(requested, self.granule)
    }

    /// Hands out a block whose payload is aligned to `align`, a power of two. Both `requested` and
    /// `align` are from 1 to [`MAX_REQUEST`].
    #[inline(always)]
    pub fn alloc(
        &mut self,
        list: &mut List<S>,
        requested: usize,
        align: usize,
    ) -> Result<Placed<S::Id>, Miss> {
        self.alloc_sized(list, requested, self.block_size(requested), align)
    }

    /// Like `alloc`, with a block of `size`, a multiple of the granule that holds the request. It may get
    /// less, where that still holds the request.
    #[inline(always)]
    pub fn alloc_sized(
        &mut self,
        list: &mut List<S>,
        requested: usize,
        size: usize,
        align: usize,
    ) -> Result<Placed<S::Id>, Miss> {
        let node = if align > self.granule {
            self.find_and_align(list, requested, align)?
        } else {
            match list.closest(size) {
                Some(node) => node,
                None => match self.find_last_resort(list, requested).ok_or(Miss::NoFit)? {
                    node if self.may_leave_gap(size) => self.leave_gap(list, node, size)?,
                    node => node,
                },
            }
        };
        self.take(list, node, requested, size)
    }

    /// Hands out the front of a free block.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        list: &mut List<S>,
        node: u32,
        requested: usize,
        size: usize,
    ) -> Result<Placed<S::Id>, Miss> {
        self.cache.reserve();
        let Node { block: id, size: whole, .. } = *list.node(node);
        let block = self.cache.entry(id);
        let is_listed =
            |links: &Links<S::Id>, body: &Body| links.node == node && body.size == whole;
        let Some((Links { left, right, .. }, free)) =
            self.damage.load_if(&self.cache, &block, is_listed)
        else {
            self.damage.unlist(list, node);
            return Err(Miss::Corrupt);
        };
        self.generation = self.generation.wrapping_add(1);
        let tag = Tag::new(self.generation, free.tag.chunk(), BlockKind::Arena, BlockState::Live)
            .with_low_bit_of(list.id());
        let (start, handle) = (free.start, Handle { id, record: block.record.into(), tag });
        let address = start + S::HEADER;
        let mut fresh_from = usize::MAX;
        if S::HEADER > 0
            && right == S::Id::NONE
            && let Some(chunk) = &mut self.chunks[free.tag.chunk()]
        {
            fresh_from = chunk.fresh_from;
            chunk.fresh_from = fresh_from.max(start + whole.min(size));
        }
        if whole <= size {
            block.save(
                Links { node: NOT_FREE, left, right },
                Body { start, size: whole, requested, tag },
            );
            list.remove(node);
            return Ok(Placed { handle, address, size: whole, fresh_from });
        }

        let rest = self.cache.create_reserved(start + size);
        block.save(
            Links { node: NOT_FREE, left, right: rest.id },
            Body { start, size, requested, tag },
        );
        let body = Body {
            start: start + size,
            size: whole - size,
            requested: list.epoch(),
            tag: free.tag,
        };
        rest.save(Links { node, left: id, right }, body);
        self.relist(list, node, rest.id, right, body);
        Ok(Placed { handle, address, size, fresh_from })
    }

    /// Frees an `Arena` block, merges it with its free buddies, and returns what it was unless it is damaged.
    #[inline(always)]
    pub fn free(&mut self, list: &mut List<S>, id: S::Id, tag: Tag) -> Option<Body> {
        debug_assert!(tag.is(BlockKind::Arena));
        let block = self.cache.entry(id);
        let (links, body) = self.damage.load_if(&self.cache, &block, |_, body| body.tag == tag)?;
        if block.record.is_indexed() {
            self.cache.unindex(id, body.start);
        }
        if S::HEADER > 0
            && links.left != S::Id::NONE
            && !self.cache.load_links(links.left).is_ok_and(|left| left.right == id)
            && self.has_another_left_buddy(links.left, body.start)
        {
            self.mark_corrupt(id, Fault::Outdated);
            return None;
        }
        self.merge_and_bin(list, id, links, Body::free(tag.chunk(), body.start, body.size));
        Some(body)
    }

    /// Removes the entry that has stayed in the address map while a block was cached, if it has one.
    pub fn unindex(&mut self, id: S::Id, tag: Tag) {
        if self.cache.entry(id).record.is_indexed()
            && let Some((_, body)) = self.load_if(id, |_, body| body.tag == tag)
        {
            self.cache.unindex(id, body.start);
        }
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
    pub(super) fn merge_and_bin(
        &mut self,
        list: &mut List<S>,
        id: S::Id,
        mut links: Links<S::Id>,
        mut body: Body,
    ) {
        let Self { cache, damage, .. } = self;
        let mut block = cache.entry(id);
        links.node = NOT_FREE;
        if let Some((buddy, its_links, right)) =
            damage.free_buddy(cache, list, links.right, |links| links.left == id)
        {
            buddy.invalidate();
            (links.node, links.right) = (its_links.node, its_links.right);
            body.size += right.size;
        } else if S::HEADER > 0
            && links.right != S::Id::NONE
            && let Err(fault) = cache.load_links(links.right)
        {
            // An overrun is reported when the buffer that did it is freed, not only its victim.
            damage.mark(cache, links.right, fault);
        }

        if let Some((buddy, its_links, left)) =
            damage.free_buddy(cache, list, links.left, |links| links.right == id)
        {
            std::mem::replace(&mut block, buddy).invalidate();
            if links.node != NOT_FREE {
                list.remove(links.node);
            }
            (links.node, links.left) = (its_links.node, its_links.left);
            (body.start, body.size) = (left.start, left.size + body.size);
        }

        let body = in_list(list, body);
        if links.node == NOT_FREE {
            let node = list.create();
            block.save(Links { node, ..links }, body);
            list.link(node, self.bin_for(id, links.right, body), id, body.size);
        } else {
            block.save(links, body);
            let survivor = block.id;
            self.relist(list, links.node, survivor, links.right, body);
        }
    }

    /// Tells its node and its right buddy of a free block that has been saved with a new span.
    #[inline(always)]
    fn relist(&mut self, list: &mut List<S>, node: u32, id: S::Id, right: S::Id, body: Body) {
        list.relink(node, self.bin_for(id, right, body), id, body.size);
        self.set_left(right, id);
    }

    /// The descriptor of a buddy that is free in `list`, intact and `points_back`.
    #[inline(always)]
    pub(super) fn free_buddy(
        &mut self,
        list: &List<S>,
        id: S::Id,
        points_back: impl FnOnce(&Links<S::Id>) -> bool,
    ) -> Option<(Links<S::Id>, Body)> {
        let (_, links, body) = self.damage.free_buddy(&self.cache, list, id, points_back)?;
        Some((links, body))
    }

    /// The descriptor of the block that a node stands for. A damaged block loses its node.
    #[inline(always)]
    pub(super) fn load_free(&mut self, list: &mut List<S>, node: u32) -> Option<Loaded<S::Id>> {
        let Node { block, size, .. } = *list.node(node);
        match self.load_if(block, |links, body| links.node == node && body.size == size) {
            Some((links, body)) => Some((block, links, body)),
            None => {
                self.damage.unlist(list, node);
                None
            }
        }
    }

    /// The descriptor that a handle stands for.
    pub(super) fn load_held(
        &mut self,
        id: S::Id,
        tag: Tag,
    ) -> Result<(Links<S::Id>, Body), Corruption> {
        self.load_if(id, |_, body| body.tag == tag).ok_or_else(|| self.damage().report_on(id))
    }

    /// Loads a descriptor, and marks it corrupt if its guards fail or it is not `current`.
    #[inline(always)]
    pub(super) fn load_if(
        &mut self,
        id: S::Id,
        current: impl FnOnce(&Links<S::Id>, &Body) -> bool,
    ) -> Option<(Links<S::Id>, Body)> {
        self.damage.load_if(&self.cache, &self.cache.entry(id), current)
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
            self.mark_corrupt(id, fault);
        }
    }

    /// Saves a free block that has no node yet, and bins it.
    #[inline(always)]
    pub(super) fn save_unlisted(
        &mut self,
        list: &mut List<S>,
        id: S::Id,
        links: Links<S::Id>,
        body: Body,
    ) {
        let node = list.create();
        self.cache.save(id, Links { node, ..links }, in_list(list, body));
        list.link(node, self.bin_for(id, links.right, body), id, body.size);
    }

    /// Saves a free block whose node is in some bin of `list`, and moves that to the right one.
    #[inline(always)]
    pub(super) fn save_listed(
        &mut self,
        list: &mut List<S>,
        id: S::Id,
        links: Links<S::Id>,
        body: Body,
    ) {
        self.cache.save(id, links, in_list(list, body));
        list.relink(links.node, self.bin_for(id, links.right, body), id, body.size);
    }

    /// The bin that a free block belongs in. One with no `right` buddy is noted as the last of its chunk.
    #[inline(always)]
    fn bin_for(&mut self, id: S::Id, right: S::Id, body: Body) -> usize {
        if right == S::Id::NONE {
            let chunk = self.chunk_mut(body.tag.chunk());
            chunk.last = id;
            if S::HEADER > 0 {
                chunk.fresh_from = chunk.fresh_from.max(body.start + S::HEADER);
            }
            if chunk.grows {
                return TAILS;
            }
        }
        bin_of(body.size)
    }

    #[inline(always)]
    pub(super) fn next_tag(&mut self, chunk: usize, kind: BlockKind) -> Tag {
        self.generation = self.generation.wrapping_add(1);
        Tag::new(self.generation, chunk, kind, BlockState::Live)
    }

    /// Gives a block that is not free another tag, and returns its new body.
    #[inline]
    pub fn retag(&mut self, id: S::Id, old: Tag, tag: Tag) -> Result<Body, Corruption> {
        let (_, body) = self.load_held(id, old)?;
        self.cache.save_body(id, Body { tag, ..body });
        Ok(Body { tag, ..body })
    }

    /// The body of a block that is not free, if it is intact and `is_expected`.
    #[inline(always)]
    pub fn verify(
        &mut self,
        id: S::Id,
        is_expected: impl FnOnce(&Body) -> bool,
    ) -> Result<Body, Corruption> {
        match self.load_if(id, |_, body| is_expected(body)) {
            Some((_, body)) => Ok(body),
            None => Err(self.damage().report_on(id)),
        }
    }

    #[inline(always)]
    pub fn addresses(&self) -> &AddressMap<S::Id> {
        self.cache.addresses()
    }

    #[inline(always)]
    pub fn addresses_mut(&mut self) -> &mut AddressMap<S::Id> {
        self.cache.addresses_mut()
    }

    #[inline(always)]
    pub fn damage(&self) -> &Damage<S::Id> {
        &self.damage
    }

    #[cold]
    pub(super) fn mark_corrupt(&mut self, id: S::Id, fault: Fault) -> Corruption {
        self.damage.mark(&self.cache, id, fault)
    }

    /// Finishes putting damaged blocks out of use. No owner may be rewriting a descriptor meanwhile, or it would sign
    /// over the mark.
    #[cold]
    pub fn contain_damage(&mut self, lists: &mut [List<S>]) {
        self.damage.contain(&self.cache, lists);
    }

    /// The damage found since the last call, also where the operation itself could go on.
    pub fn take_unreported_damage(&mut self) -> Vec<Corruption> {
        self.damage.take_unreported()
    }

    /// Changes whenever a block is handed out.
    pub fn generation(&self) -> u32 {
        self.generation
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

    /// The host memory held for bookkeeping, apart from inline descriptors and the free lists.
    pub fn metadata_bytes(&self) -> usize {
        self.cache.heap_bytes()
            // A hole is in two B-trees, whose nodes are about half full.
            + self.holes() * 2 * size_of::<[usize; 5]>()
            + self.chunks.capacity() * size_of::<Option<Chunk<S::Id, T>>>()
    }
}
