//! Everything that a pool's lock protects.

use super::{
    Stats,
    allocation::Allocation,
    core::Request,
    limit::Cap,
    mappings::Mappings,
    notes::Notes,
    outcome::News,
    source::Owned,
    stats::{Gauge, Load},
    streams::{Bursts, Fenced, Lane, LaneEntry, Side},
    threads::ThreadRecord,
};
use crate::{
    arena::{Heap, Placed, broken},
    backend::{Backend, BackendError, StoreChoice},
    block::{Corruption, Record, Store, Tag},
};
use hashbrown::HashMap;
use std::{collections::VecDeque, ops::Range, ptr::NonNull, sync::Arc};

pub(super) type StoreOf<B> = <<B as Backend>::Memory as StoreChoice>::Store;
pub(super) type IdOf<B> = <StoreOf<B> as Store>::Id;

/// What the pool keeps with each chunk of its heap.
pub(super) struct Backing<B: Backend> {
    pub region: Owned<B>,
    pub side: Side,
    /// Set in a range.
    pub mappings: Option<Mappings>,
}

impl<B: Backend> Backing<B> {
    pub fn mapped_end(&self) -> usize {
        self.mappings.as_ref().map_or(self.region.address + self.region.size, Mappings::end)
    }

    /// Forgets the mappings of a range that is mapped from its start with no holes, and returns them.
    pub fn take_mappings(&mut self) -> Vec<Range<usize>> {
        let span = self.region.address..self.mapped_end();
        self.mappings
            .as_mut()
            .filter(|_| !span.is_empty())
            .map_or_else(Vec::new, |it| it.remove(span))
    }
}

/// The handle of a block that is not free, which reaches its descriptor without the lock.
pub(super) struct Held<B: Backend> {
    pub record: NonNull<Record<IdOf<B>>>,
    pub tag: Tag,
    pub id: IdOf<B>,
}

// SAFETY: the pointer acts as a shared reference to a record, which is `Sync`.
unsafe impl<B: Backend> Send for Held<B> {}
// SAFETY: as above.
unsafe impl<B: Backend> Sync for Held<B> {}

impl<B: Backend> Clone for Held<B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Held<B> {}

impl<B: Backend> Held<B> {
    /// # Safety
    ///
    /// The heap does not get the block back while the record is in use.
    #[inline(always)]
    pub unsafe fn record<'a>(&self) -> &'a Record<IdOf<B>> {
        // SAFETY: a descriptor stays in place until its block is freed.
        unsafe { self.record.as_ref() }
    }
}

/// A block for a buffer, counted as a holder of the pool and of `home`.
pub(super) struct Grant<B: Backend> {
    pub home: NonNull<Lane<B>>,
    pub block: Held<B>,
    pub address: usize,
}

// SAFETY: `home` acts as an `Arc` of a lane, which is `Send` and `Sync`, as the other fields are.
unsafe impl<B: Backend> Send for Grant<B> {}

impl<B: Backend> Clone for Grant<B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Grant<B> {}

impl<B: Backend> Grant<B> {
    /// The same, without the padding of one that was returned through memory. Where it meets the quick
    /// way's grant, that would otherwise be stored too and read back in wider words, which stalls.
    #[inline(always)]
    pub fn in_registers(self) -> Self {
        let Self { home, block: Held { record, tag, id }, address } = self;
        Self { home, block: Held { record, tag, id }, address }
    }
}

pub(super) struct State<B: Backend> {
    pub heap: Heap<StoreOf<B>, Backing<B>>,
    /// One for each buffer, raw block and cached block, and one for all `Pool` values together.
    /// The last frees the pool.
    pub holders: usize,
    pub load: Load,
    pub reserved: Gauge,
    /// Changed only under the growth lock too.
    pub cap: Cap,
    pub notes: Notes<B>,
    /// Planned buffers that are known only by their addresses.
    pub parked: HashMap<usize, Allocation<B>, ahash::RandomState>,
    pub quarantined_bytes: usize,
    pub news: News,
    /// How the device was lost. The flag says the same, for the fast path.
    pub failure: Option<BackendError>,
    pub is_poisoned: bool,
    /// Where small requests look first.
    pub small_side: Side,
    pub lanes: Vec<Option<LaneEntry<B>>>,
    /// An index in `lanes` that stays empty; see `transit_lane`.
    pub transit: Option<usize>,
    /// The id of the stream that is another queue on each thread, once there has been one.
    pub per_thread_id: Option<u64>,
    pub threads: Vec<Arc<ThreadRecord<B>>>,
    /// No `Pool` value is left.
    pub is_closed: bool,
    pub fenced: VecDeque<Fenced<B>>,
    pub fenced_bytes: usize,
    /// Some fenced block may be due to go back to the backend.
    pub has_returning: bool,
    /// The fewest live bytes since blocks began to wait on fences.
    pub trough: usize,
    pub bursts: Bursts,
    /// Freed blocks whose descriptors turned out to be damaged.
    pub lost_bytes: usize,
    /// Some work off a home stream could not be ordered, so no fence vouches for all memory.
    pub has_unordered_work: bool,
    /// The addresses returned last, which tell a double free from a foreign address.
    pub returned: VecDeque<Range<usize>>,
}

impl<B: Backend> State<B> {
    pub fn new(heap: Heap<StoreOf<B>, Backing<B>>, small_side: Side, cap: Cap) -> Self {
        Self {
            heap,
            holders: 1,
            load: Load::default(),
            reserved: Gauge::default(),
            cap,
            notes: Notes::<B>::default(),
            parked: HashMap::default(),
            quarantined_bytes: 0,
            news: News::default(),
            failure: None,
            is_poisoned: false,
            small_side,
            lanes: Vec::new(),
            transit: None,
            per_thread_id: None,
            threads: Vec::new(),
            is_closed: false,
            fenced: VecDeque::new(),
            fenced_bytes: 0,
            has_returning: false,
            trough: 0,
            bursts: Bursts::default(),
            lost_bytes: 0,
            has_unordered_work: false,
            returned: VecDeque::new(),
        }
    }

    /// Counts a block that the heap has just handed out.
    #[inline(always)]
    pub fn grant(&mut self, home: &Lane<B>, placed: Placed<IdOf<B>>, request: Request) -> Grant<B> {
        self.holders += 1;
        home.count_holder(1);
        self.load.add(placed.size, request.size);
        let block = Held { record: placed.record, tag: placed.tag, id: placed.id };
        // SAFETY: the block is live.
        unsafe { block.record() }.set_site(request.site);
        Grant { home: home.into(), block, address: placed.address }
    }

    pub fn count_taken(&mut self, bytes: usize) {
        self.reserved.add(bytes);
        self.news.taken += bytes;
    }

    pub fn count_returned(&mut self, bytes: usize) {
        self.reserved.sub(bytes);
        self.news.returned += bytes;
    }

    #[inline(always)]
    pub fn held(&self, id: IdOf<B>, tag: Tag) -> Held<B> {
        Held { record: self.heap.store().get(id).into(), tag, id }
    }

    /// Frees a live `Arena` block into its home's lane, and returns its size unless it is damaged.
    #[inline(always)]
    pub fn free(&mut self, home: usize, id: IdOf<B>, tag: Tag) -> Option<usize> {
        self.heap.enter(2 * home + tag.side());
        let body = self.heap.free(id, tag).ok()?;
        self.load.sub(body.size, body.requested);
        Some(body.size)
    }

    /// The same for a block that no longer counts as live.
    pub fn free_unowned(&mut self, home: usize, id: IdOf<B>, tag: Tag, size: usize) {
        self.heap.enter(2 * home + tag.side());
        if self.heap.free(id, tag).is_err() {
            self.lost_bytes += size;
        }
    }

    /// Notes addresses as they leave the heap, so that a double free is known for one even while
    /// the backend is still taking them back.
    pub fn note_returned(&mut self, addresses: Range<usize>) {
        const REMEMBERED: usize = 1024;
        if self.returned.len() == REMEMBERED {
            self.returned.pop_front();
        }
        self.returned.push_back(addresses);
    }

    /// The thread caches are frozen, and hold `cached_bytes`. Backend calls are left out.
    pub fn stats(&self, cached_bytes: usize) -> Stats {
        let Self { heap, load, reserved, fenced_bytes, quarantined_bytes, lanes, .. } = self;
        let lost_bytes = heap.lost_bytes() + self.lost_bytes;
        let mappings = heap.chunks().filter_map(|(_, chunk)| chunk.data.mappings.as_ref());
        let is_shared =
            |lane: usize| lanes[lane / 2].as_ref().is_some_and(|it| !it.is_held_by_graphs());
        Stats {
            live_blocks: load.blocks as usize,
            live_bytes: load.live.now(),
            requested_bytes: load.requested.now(),
            reserved_bytes: reserved.now(),
            idle_bytes: reserved.now()
                - load.live.now()
                - fenced_bytes
                - quarantined_bytes
                - lost_bytes,
            quarantined_bytes: *quarantined_bytes,
            cached_bytes,
            fenced_bytes: *fenced_bytes,
            lost_bytes,
            peak_live_bytes: load.live.peak().min(reserved.peak()),
            peak_requested_bytes: load.requested.peak().min(reserved.peak()),
            peak_reserved_bytes: reserved.peak(),
            largest_free_block: heap.largest_free(is_shared),
            chunks: heap.chunks().count(),
            backend_calls: 0,
            metadata_bytes: heap.metadata_bytes()
                + self.notes.allocation_size()
                + mappings.map(Mappings::heap_bytes).sum::<usize>(),
            corrupt_blocks: heap.damaged_blocks(),
        }
    }

    pub fn check(&mut self) -> Result<(), Corruption> {
        self.frozen(|Self { heap, load, reserved, .. }, cached_bytes| {
            let tally = heap.check()?;
            let counted = (load.blocks as usize, load.live.now(), load.requested.now());
            if (tally.live_blocks, tally.live_bytes, tally.requested_bytes) != counted {
                return Err(broken("the live blocks are miscounted"));
            }
            if tally.cached_bytes != cached_bytes {
                return Err(broken("the cached blocks are miscounted"));
            }
            // Less is fine: memory leaves the heap before the backend is called, and is counted after.
            if heap.chunks().map(|(_, chunk)| chunk.len - chunk.unmapped).sum::<usize>()
                > reserved.now()
            {
                return Err(broken("the chunks hold more than is reserved"));
            }
            Ok(())
        })
    }
}
