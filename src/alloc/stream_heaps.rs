//! The free lists of every stream, and the indexes that spare a request from looking at them all.
//!
//! A stream reuses its own free blocks with no event, since new work queues up behind the old. A block
//! reaches another stream's heap only behind a fence.
//!
//! An allocation or a free only marks its heap as changed. The indexes are brought up to date for the
//! changed heaps when a slow call needs them, so no call pays for a stream that has been idle.

use super::{
    config::IdOf,
    stream::{Role, SizePool, Stream},
};
use crate::{
    arena::FreeList,
    backend::{Backend, BackendError},
};
use hashbrown::HashMap;
use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// The heap of memory that no stream has used yet, and that any can take with no fence.
pub const UNUSED: usize = 0;
/// The heap of blocks that have left one stream, and that wait for another to be ordered after it.
pub const IN_TRANSIT: usize = 1;

pub const EVERY_EPOCH: [usize; 2] = [usize::MAX; 2];

/// A fence on a stream, and for each size pool the last epoch whose free blocks it covers.
pub type EpochFence<B> = (<B as Backend>::Fence, [usize; 2]);

struct StreamHeap<B: Backend> {
    stream: Option<Arc<Stream<B>>>,
    /// The blocks and the empty buffers that point at the stream.
    blocks: usize,
    /// Who can allocate from it: pool handles, threads whose own stream it is, and private heaps that
    /// draw on it. With none it is abandoned.
    handles: usize,
    has_changed: bool,
    indexed: Summary,
    fence: Option<EpochFence<B>>,
}

/// What the indexes say of a heap.
#[derive(Clone, Copy, Default)]
struct Summary {
    kind: Kind,
    free_bytes: usize,
    largest: usize,
    /// The host memory of its lists.
    metadata_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    NoStream,
    Shared,
    Abandoned,
    Graph,
    Reservation,
}

/// The free bytes of the heaps that are not shared in the usual way.
#[derive(Clone, Copy, Default)]
pub struct FreeBytes {
    pub abandoned: usize,
    pub in_graph_pools: usize,
    pub in_reservations: usize,
}

pub struct StreamHeaps<B: Backend> {
    heaps: Vec<StreamHeap<B>>,
    /// Two for each heap; see `SizePool::list_of`.
    lists: Vec<FreeList<IdOf<B>>>,
    vacant: Vec<usize>,
    /// The shared heap of each queue.
    by_id: HashMap<u64, usize, ahash::RandomState>,
    /// The id of the stream that is another queue on each thread, once there has been one.
    per_thread_id: Option<u64>,
    changed: Vec<usize>,
    /// The heaps that have free blocks which another stream could take, and the abandoned ones among them.
    sources: BTreeSet<usize>,
    abandoned_sources: BTreeSet<usize>,
    /// The last source that was looked at, so that a bounded search gets round to all of them.
    cursor: usize,
    by_free_bytes: BTreeSet<(usize, usize)>,
    by_largest: BTreeSet<(usize, usize)>,
    free_bytes: FreeBytes,
    metadata_bytes: usize,
    /// Abandoned heaps that had no blocks at all when they were last indexed.
    spent: Vec<usize>,
    /// The heaps that were abandoned while thread caches may have had their blocks.
    stranded: BTreeSet<usize>,
}

impl<B: Backend> StreamHeaps<B> {
    pub fn new() -> Self {
        let mut this = Self {
            heaps: Vec::new(),
            lists: Vec::new(),
            vacant: Vec::new(),
            by_id: HashMap::default(),
            per_thread_id: None,
            changed: Vec::new(),
            sources: BTreeSet::new(),
            abandoned_sources: BTreeSet::new(),
            cursor: 0,
            by_free_bytes: BTreeSet::new(),
            by_largest: BTreeSet::new(),
            free_bytes: FreeBytes::default(),
            metadata_bytes: 0,
            spent: Vec::new(),
            stranded: BTreeSet::new(),
        };
        assert_eq!([this.push_heap(), this.push_heap()], [UNUSED, IN_TRANSIT]);
        this
    }

    fn push_heap(&mut self) -> usize {
        let index = self.heaps.len();
        let indexed = Summary::default();
        self.heaps.push(StreamHeap {
            stream: None,
            blocks: 0,
            handles: 0,
            has_changed: false,
            indexed,
            fence: None,
        });
        self.lists.extend(SizePool::BOTH.map(|pool| FreeList::new(pool.list_of(index))));
        index
    }

    /// How many streams the pool has.
    pub fn count(&self) -> usize {
        self.heaps.len() - self.vacant.len() - 2
    }

    pub fn stream(&self, heap: usize) -> &Arc<Stream<B>> {
        self.heaps[heap].stream.as_ref().expect("a stream outlives its blocks")
    }

    pub fn streams(&self) -> impl Iterator<Item = &Arc<Stream<B>>> {
        self.heaps.iter().filter_map(|heap| heap.stream.as_ref())
    }

    /// A new handle on the shared heap of the queue `id`, if it has one.
    pub fn find(&mut self, id: u64) -> Option<&Arc<Stream<B>>> {
        let heap = *self.by_id.get(&id)?;
        self.add_handle(heap);
        Some(self.stream(heap))
    }

    /// Fails for a second stream that is another queue on each thread: a thread has room for one.
    pub fn claim_per_thread(&mut self, id: u64) -> Result<(), BackendError> {
        let is_the_one = *self.per_thread_id.get_or_insert(id) == id;
        is_the_one.then_some(()).ok_or(BackendError::Unsupported("a second per-thread stream"))
    }

    /// Adds a heap that has one handle.
    pub fn add(&mut self, id: u64, queue: Arc<B::Stream>, role: Role<B>) -> &Arc<Stream<B>> {
        let index = self.vacant.pop().unwrap_or_else(|| self.push_heap());
        let stream = Stream::new(index, id, queue, role);
        match stream.parent() {
            Some(parent) => self.add_handle(parent.index),
            None => _ = self.by_id.insert(id, index),
        }
        self.heaps[index].handles = 1;
        self.heaps[index].stream.insert(Arc::new(stream))
    }

    pub fn add_handle(&mut self, heap: usize) {
        self.touch(heap).handles += 1;
        self.stream(heap).set_has_handles(true);
    }

    /// Says whether the heap is abandoned now.
    ///
    /// # Safety
    ///
    /// The caller gives up a handle that it has on the heap. Without one, its stream may be dropped.
    pub unsafe fn remove_handle(&mut self, heap: usize) -> bool {
        let entry = self.touch(heap);
        entry.handles -= 1;
        let (is_abandoned, has_blocks) = (entry.handles == 0, entry.blocks > 0);
        if is_abandoned && has_blocks && self.stream(heap).is_cached() {
            self.stranded.insert(heap);
        }
        self.stream(heap).set_has_handles(!is_abandoned);
        is_abandoned
    }

    /// Whether the heap keeps its free blocks for an admission.
    pub fn is_reserving(&self, heap: usize) -> bool {
        self.heaps[heap].stream.as_ref().is_some_and(|stream| stream.is_reserving())
    }

    pub fn is_abandoned(&self, heap: usize) -> bool {
        self.heaps[heap].handles == 0
    }

    /// The heaps that have been abandoned since the last call, and whose blocks thread caches may have.
    pub fn take_stranded(&mut self) -> BTreeSet<usize> {
        let mut stranded = std::mem::take(&mut self.stranded);
        stranded.retain(|&heap| self.is_abandoned(heap));
        stranded
    }

    #[inline(always)]
    fn touch(&mut self, heap: usize) -> &mut StreamHeap<B> {
        #[cold]
        #[inline(never)]
        fn note(changed: &mut Vec<usize>, heap: usize) {
            changed.push(heap);
        }

        let entry = &mut self.heaps[heap];
        if !entry.has_changed {
            entry.has_changed = true;
            note(&mut self.changed, heap);
        }
        entry
    }

    #[inline(always)]
    pub fn add_block(&mut self, heap: usize) {
        self.touch(heap).blocks += 1;
    }

    /// # Safety
    ///
    /// The caller answers for `count` blocks that were added to the heap, and that no longer use its stream.
    #[inline(always)]
    pub unsafe fn remove_blocks(&mut self, heap: usize, count: usize) {
        self.touch(heap).blocks -= count;
    }

    pub fn list(&self, list: usize) -> &FreeList<IdOf<B>> {
        &self.lists[list]
    }

    #[inline(always)]
    pub fn list_mut(&mut self, list: usize) -> &mut FreeList<IdOf<B>> {
        self.touch(list / 2);
        &mut self.lists[list]
    }

    /// Like `list_mut` for a caller that also counts a block of the list's heap, which marks it as changed.
    #[inline(always)]
    pub fn list_of_counted(&mut self, list: usize) -> &mut FreeList<IdOf<B>> {
        &mut self.lists[list]
    }

    pub fn two_lists(&mut self, lists: [usize; 2]) -> [&mut FreeList<IdOf<B>>; 2] {
        lists.iter().for_each(|list| _ = self.touch(list / 2));
        self.lists.get_disjoint_mut(lists).expect("the lists differ")
    }

    pub fn lists(&self) -> &[FreeList<IdOf<B>>] {
        &self.lists
    }

    /// All lists, for an operation that changes the bytes of `heap` alone.
    pub fn lists_to_change(&mut self, heap: usize) -> &mut [FreeList<IdOf<B>>] {
        self.touch(heap);
        &mut self.lists
    }

    /// All lists, for an operation that may change any.
    pub fn all_lists_mut(&mut self) -> &mut [FreeList<IdOf<B>>] {
        (0..self.heaps.len()).for_each(|heap| _ = self.touch(heap));
        &mut self.lists
    }

    /// The free bytes of a heap's large pool.
    pub fn large_bytes(&self, heap: usize) -> usize {
        self.lists[SizePool::Large.list_of(heap)].bytes()
    }

    /// Whether a heap has more than `count` free blocks. It walks that many.
    pub fn has_more_free_blocks(&self, heap: usize, count: usize) -> bool {
        let lists = SizePool::BOTH.map(|pool| &self.lists[pool.list_of(heap)]);
        lists.iter().flat_map(|list| list.listed()).nth(count).is_some()
    }

    pub fn has_blocks(&self, heap: usize) -> bool {
        self.heaps[heap].blocks > 0
    }

    pub fn has_free_blocks(&self, heap: usize) -> bool {
        SizePool::BOTH.iter().any(|pool| !self.lists[pool.list_of(heap)].is_empty())
    }

    /// Ends the epoch of both lists of a heap, unless they are empty.
    pub fn end_epochs(&mut self, heap: usize) -> Option<[usize; 2]> {
        let has_any = self.has_free_blocks(heap);
        has_any.then(|| SizePool::BOTH.map(|pool| self.lists[pool.list_of(heap)].end_epoch()))
    }

    /// The fence that was made for a heap's free blocks, and that has not been seen to pass.
    pub fn fence_mut(&mut self, heap: usize) -> &mut Option<EpochFence<B>> {
        &mut self.heaps[heap].fence
    }

    fn summarise(&mut self, index: usize) -> Summary {
        let heap = &self.heaps[index];
        let kind = match heap.stream.as_ref().map(|stream| &stream.role) {
            None => Kind::NoStream,
            Some(_) if heap.handles == 0 => Kind::Abandoned,
            Some(Role::Graph { .. }) => Kind::Graph,
            Some(Role::Reservation { has_ended, .. }) if has_ended.load(Relaxed) => Kind::Abandoned,
            Some(Role::Reservation { .. }) => Kind::Reservation,
            Some(Role::Shared | Role::PerThread) => Kind::Shared,
        };
        let lists = &mut self.lists[2 * index..][..2];
        let free_bytes = lists.iter().map(FreeList::bytes).sum();
        let metadata_bytes = lists.iter().map(FreeList::heap_bytes).sum();
        Summary {
            kind,
            free_bytes,
            metadata_bytes,
            largest: lists[0].largest().max(lists[1].largest()),
        }
    }

    /// Enters a heap that has free blocks in the indexes, or takes it out.
    fn set_indexed(
        &mut self,
        heap: usize,
        Summary { kind, free_bytes, largest, .. }: Summary,
        is_in: bool,
    ) {
        fn set<K: Ord>(index: &mut BTreeSet<K>, key: K, is_in: bool) {
            _ = if is_in { index.insert(key) } else { index.remove(&key) };
        }
        let count =
            |sum: &mut usize| *sum = if is_in { *sum + free_bytes } else { *sum - free_bytes };

        match kind {
            _ if free_bytes == 0 || heap == IN_TRANSIT => return,
            Kind::Graph => return count(&mut self.free_bytes.in_graph_pools),
            Kind::Reservation => return count(&mut self.free_bytes.in_reservations),
            Kind::Abandoned => {
                count(&mut self.free_bytes.abandoned);
                set(&mut self.abandoned_sources, heap, is_in);
            }
            Kind::Shared | Kind::NoStream => {}
        }
        set(&mut self.by_largest, (largest, heap), is_in);
        if kind != Kind::NoStream {
            set(&mut self.sources, heap, is_in);
            set(&mut self.by_free_bytes, (free_bytes, heap), is_in);
        }
    }

    fn update_indexes(&mut self) {
        while let Some(index) = self.changed.pop() {
            let (now, heap) = (self.summarise(index), &mut self.heaps[index]);
            let before = std::mem::replace(&mut heap.indexed, now);
            heap.has_changed = false;
            self.metadata_bytes = self.metadata_bytes + now.metadata_bytes - before.metadata_bytes;
            if self.is_spent(index) {
                self.spent.push(index);
            }
            self.set_indexed(index, before, false);
            self.set_indexed(index, now, true);
        }
    }

    pub fn free_bytes(&mut self) -> FreeBytes {
        self.update_indexes();
        self.free_bytes
    }

    /// The size of the largest free block outside graph pools and reservations.
    pub fn largest_free(&mut self) -> usize {
        self.update_indexes();
        self.by_largest.last().map_or(0, |&(largest, _)| largest)
    }

    /// How many streams other than `destination` have free blocks to give.
    pub fn source_count(&mut self, destination: usize) -> usize {
        self.update_indexes();
        self.sources.len() - usize::from(self.sources.contains(&destination))
    }

    /// Those streams, one for each call and round in a circle.
    pub fn next_source(&mut self, destination: usize) -> Option<Arc<Stream<B>>> {
        self.update_indexes();
        let mut circle = self.sources.range(self.cursor + 1..).chain(&self.sources);
        self.cursor = *circle.find(|&&heap| heap != destination)?;
        Some(Arc::clone(self.stream(self.cursor)))
    }

    /// Up to `most` of the streams that have free blocks to give, those with the most bytes first.
    pub fn richest_sources(&mut self, most: usize) -> Vec<Arc<Stream<B>>> {
        self.update_indexes();
        self.by_free_bytes
            .iter()
            .rev()
            .take(most)
            .map(|&(_, heap)| Arc::clone(self.stream(heap)))
            .collect()
    }

    pub fn first_abandoned_source(&mut self) -> Option<Arc<Stream<B>>> {
        self.update_indexes();
        self.abandoned_sources.first().map(|&heap| Arc::clone(self.stream(heap)))
    }

    fn is_spent(&self, index: usize) -> bool {
        let heap = &self.heaps[index];
        heap.stream.is_some()
            && heap.handles == 0
            && heap.blocks == 0
            && !self.has_free_blocks(index)
    }

    /// Gives up the host memory of a heap's lists if they are empty. Their epochs start again, so a heap that
    /// has a fence is left alone.
    pub fn release_lists(&mut self, heap: usize) {
        if self.touch(heap).fence.is_none() && !self.has_free_blocks(heap) {
            for list in SizePool::BOTH.map(|pool| pool.list_of(heap)) {
                self.lists[list] = FreeList::new(list);
            }
        }
    }

    /// Removes the heaps that have no handle and no block. Their streams and fences are returned, since
    /// dropping those calls the driver.
    pub fn remove_spent(&mut self) -> Vec<impl Sized + use<B>> {
        let mut removed = Vec::new();
        loop {
            // Removing a private heap can leave its parent spent too.
            self.update_indexes();
            let Some(index) = self.spent.pop() else { return removed };
            let is_spent = self.is_spent(index);
            let Some(stream) = self.heaps[index].stream.take_if(|_| is_spent) else { continue };
            match stream.parent() {
                // SAFETY: `add` took this handle for the private heap, which has gone.
                Some(parent) => _ = unsafe { self.remove_handle(parent.index) },
                None => _ = self.by_id.remove(&stream.id),
            }
            removed.push((stream, self.heaps[index].fence.take()));
            self.release_lists(index);
            self.vacant.push(index);
        }
    }

    pub fn heap_bytes(&mut self) -> usize {
        self.update_indexes();
        self.heaps.capacity() * size_of::<StreamHeap<B>>()
            + self.lists.capacity() * size_of::<FreeList<IdOf<B>>>()
            + self.metadata_bytes
    }
}
