//! The memory of what is allocated on raw streams in captures.
//!
//! The branches of a graph may run at the same time, so each stream in a capture has a graph heap of its own. The
//! streams of the next capture take over the same heaps, in the order in which they first need one.

use crate::{
    BufferKind, Error, PoolEvent,
    alloc::{Allocation, Allocator, Site},
    backend::{
        BackendError, Cuda, Keeper,
        cuda::{LastFree, RawCapture, RawStream},
    },
    features::{Client, User, events, raw},
    sync::Mutex,
};
use hashbrown::HashMap;
use std::{
    collections::BTreeMap,
    fmt, ptr,
    sync::{self, Arc, MutexGuard, PoisonError, Weak},
};

/// The heaps of one graph pool, or of one capture that has none. Each graph that may use them retains this. It has no
/// `Pool` value, which would keep the pool from closing.
#[derive(Default)]
pub struct GraphMemory {
    heaps: Mutex<Heaps>,
    /// Held while a block is allocated outside a capture. It is taken before `heaps`.
    outside_capture: Mutex<()>,
}

#[derive(Default)]
struct Heaps {
    list: Vec<Arc<Allocator<Cuda>>>,
    /// Whether a capture, a save or a restore is using the heaps.
    is_busy: bool,
}

/// Marks a graph pool as busy until it is dropped.
struct Busy(Arc<GraphMemory>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.heaps.lock().is_busy = false;
    }
}

impl GraphMemory {
    fn claim(self: &Arc<Self>) -> Result<Busy, Error> {
        let _no_allocation = self.outside_capture.lock();
        match std::mem::replace(&mut self.heaps.lock().is_busy, true) {
            true => Err(BackendError::Capturing.into()),
            false => Ok(Busy(Arc::clone(self))),
        }
    }

    /// Runs `work` on the heaps, unless a capture is using them.
    pub fn while_idle<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&[Arc<Allocator<Cuda>>]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _busy = self.claim()?;
        let heaps = self.heaps.lock().list.clone();
        work(&heaps)
    }

    /// The heap with this number, which is at most one past the last.
    fn heap(&self, client: &Client<Cuda>, number: usize) -> Result<Arc<Allocator<Cuda>>, Error> {
        let (pool, list) = (client.allocator().pool(), &mut self.heaps.lock().list);
        if number == list.len() {
            let add = |it: &Allocator<Cuda>| it.graph_pool((*it.stream().queue).clone());
            let heap = match list.first() {
                Some(first) => add(first),
                None => add(&Allocator::on_queue(
                    pool,
                    pool.checked(pool.backend().queue_for_graphs())?,
                )?),
            };
            // No handle reaches the heap, so it may always allocate.
            heap.stream().set_capturing(Some(Arc::default()));
            list.push(Arc::new(heap));
        }
        Ok(Arc::clone(&list[number]))
    }

    /// A block for work that `stream` runs at once, from the heap that a capture's first stream takes over.
    pub fn allocate_outside_capture(
        &self,
        client: &Client<Cuda>,
        stream: &RawStream<'_>,
        size: usize,
        site: Site,
    ) -> Result<(Allocation<Cuda>, usize), Error> {
        let _no_capture_joins = self.outside_capture.lock();
        if self.heaps.lock().is_busy {
            return Err(BackendError::Capturing.into());
        }
        let heap = self.heap(client, 0)?;
        // A launch may overwrite the block, so it gets no red zones.
        let queue = &heap.stream().queue;
        let allocated = queue.serve_capture(|| client.allocate_on(&heap, size, site))?;
        client.core().checked(stream.follow_graph_heap(queue)).map(|()| allocated)
    }

    fn has_heap(&self, index: usize) -> bool {
        self.heaps.lock().list.iter().any(|heap| heap.stream().index == index)
    }
}

impl Drop for GraphMemory {
    fn drop(&mut self) {
        for heap in &self.heaps.lock().list {
            if let BufferKind::InGraphPool(graph_pool) = events::kind_on(heap.stream()) {
                heap.pool().observe(|| PoolEvent::GraphPoolReleased { graph_pool });
            }
        }
    }
}

impl fmt::Debug for GraphMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphMemory").finish_non_exhaustive()
    }
}

/// The id of a capture, which is never reused, and the address of a pool.
type Key = (u64, usize);

fn captures() -> MutexGuard<'static, BTreeMap<Key, Weak<CaptureMemory>>> {
    static CAPTURES: sync::Mutex<BTreeMap<Key, Weak<CaptureMemory>>> =
        sync::Mutex::new(BTreeMap::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn key(client: &Client<Cuda>, capture: &RawCapture<'_>) -> Option<Key> {
    Some((capture.id()?, address_of(client)))
}

fn address_of(client: &Client<Cuda>) -> usize {
    ptr::from_ref(client.core()).addr()
}

/// What one capture allocates from in one pool.
pub struct CaptureMemory {
    key: Key,
    /// The streams of the capture, by the ids that `RawCapture` gives its streams.
    branches: Mutex<HashMap<u64, Branch, ahash::RandomState>>,
    /// Retains the capture's own blocks that were used or freed off their home streams, until the capture is over.
    until_end: Arc<Keeper>,
    /// The heaps of the blocks that the capture has allocated and not freed, by address.
    outputs: Mutex<HashMap<usize, Arc<Allocator<Cuda>>, ahash::RandomState>>,
    /// What the graph retains, once that includes the heaps.
    graph: Mutex<Option<Weak<Keeper>>>,
    /// Declared last, so that the next capture finds the blocks of `until_end` free.
    memory: Busy,
}

struct Branch {
    heap: Arc<Allocator<Cuda>>,
    last_free: LastFree,
}

impl CaptureMemory {
    fn new(key: Key, memory: &Arc<GraphMemory>) -> Result<Arc<Self>, Error> {
        let (branches, until_end, outputs, graph) = Default::default();
        Ok(Arc::new(Self { key, branches, until_end, outputs, graph, memory: memory.claim()? }))
    }

    /// Makes `capture` allocate from `memory` while the result exists.
    pub fn join(
        client: &Client<Cuda>,
        capture: &RawCapture<'_>,
        memory: &Arc<GraphMemory>,
    ) -> Result<Arc<Self>, Error> {
        let joined = Self::new(key(client, capture).ok_or(Error::CaptureEnded)?, memory)?;
        // The graph may use the blocks of earlier captures with no call of its own.
        if !memory.heaps.lock().list.is_empty() {
            joined.retained_by_graph(client, capture)?;
        }
        captures().insert(joined.key, Arc::downgrade(&joined));
        Ok(joined)
    }

    /// The memory of `capture`, unless that has been invalidated. If no graph pool has joined it, its graph gets its own.
    pub fn of(client: &Client<Cuda>, capture: &RawCapture<'_>) -> Result<Option<Arc<Self>>, Error> {
        let Some(key) = key(client, capture) else { return Ok(None) };
        let mut captures = captures();
        if let Some(known) = captures.get(&key).and_then(Weak::upgrade) {
            return Ok(Some(known));
        }
        let made = Self::new(key, &Arc::default())?;
        captures.insert(key, Arc::downgrade(&made));
        drop(captures);
        made.retained_by_graph(client, capture)?.keep(Box::new(Arc::clone(&made)));
        Ok(Some(made))
    }

    /// What the graph retains, which from now on includes the heaps.
    fn retained_by_graph(
        &self,
        client: &Client<Cuda>,
        capture: &RawCapture<'_>,
    ) -> Result<Arc<Keeper>, Error> {
        let mut graph = self.graph.lock();
        if let Some(keeper) = graph.as_ref().and_then(Weak::upgrade) {
            return Ok(keeper);
        }
        let keeper = client.core().checked(capture.keeper())?.ok_or(Error::CaptureEnded)?;
        keeper.keep(Box::new(Arc::clone(&self.memory.0)));
        *graph = Some(Arc::downgrade(&keeper));
        Ok(keeper)
    }

    pub fn allocate(
        &self,
        client: &Client<Cuda>,
        capture: &RawCapture<'_>,
        size: usize,
        site: Site,
    ) -> Result<(Allocation<Cuda>, usize), Error> {
        self.retained_by_graph(client, capture)?;
        let (stream, mut branches) = (capture.stream_id(), self.branches.lock());
        if !branches.contains_key(&stream) {
            let heap = self.memory.0.heap(client, branches.len())?;
            branches.insert(stream, Branch { heap, last_free: LastFree::default() });
        }
        let heap = Arc::clone(&branches[&stream].heap);
        drop(branches);

        let queue = &heap.stream().queue;
        let allocated = queue.serve_capture(|| client.allocate_on(&heap, size, site))?;
        let followed = capture.follow(&self.branches.lock()[&stream].last_free);
        client.core().checked(followed.and_then(|()| queue.wait_for_earlier_owners()))?;
        self.outputs.lock().insert(allocated.1, heap);
        Ok(allocated)
    }

    /// Notes that the capture frees the block at `address`.
    pub fn forget_output(&self, address: usize) {
        self.outputs.lock().remove(&address);
    }

    /// The heap of the block at `address`, if a live graph with memory of its own allocates it at each launch.
    #[cold]
    pub fn heap_of_output(client: &Client<Cuda>, address: usize) -> Option<Arc<Allocator<Cuda>>> {
        let pool = address_of(client);
        // Collected first, since the drop of one takes the lock.
        let all = Vec::from_iter(captures().values().filter_map(Weak::upgrade));
        all.iter()
            .filter(|it| it.key.1 == pool)
            .find_map(|it| it.outputs.lock().get(&address).cloned())
    }

    /// Keeps a block of stream heap `home` from being reused while the capturing stream may use it.
    ///
    /// # Safety
    ///
    /// No other thread frees the raw block at `address` during this call.
    pub unsafe fn record_use(
        &self,
        client: &Client<Cuda>,
        capture: &RawCapture<'_>,
        (address, home): (usize, usize),
    ) -> Result<(), Error> {
        let graph = self.retained_by_graph(client, capture)?;
        let keeper = if self.memory.0.has_heap(home) { &self.until_end } else { &graph };
        // SAFETY: the caller keeps the block from being freed.
        unsafe { raw::record_use(client, address, User::Graph(Arc::downgrade(keeper))) }
    }

    /// Whether `home` is the heap of the capturing stream. If so, its later allocations follow the work so far.
    pub fn order_free_at_home(&self, capture: &RawCapture<'_>, home: usize) -> bool {
        let (stream, mut branches) = (capture.stream_id(), self.branches.lock());
        // A capture often begins by freeing an earlier graph's results, and should reuse their memory.
        let next = self.memory.0.heaps.lock().list.get(branches.len()).cloned();
        if let Some(heap) = next.filter(|heap| heap.stream().index == home) {
            branches.entry(stream).or_insert(Branch { heap, last_free: LastFree::default() });
        }
        branches.get_mut(&stream).is_some_and(|it| {
            it.heap.stream().index == home && capture.advance(&mut it.last_free).is_ok()
        })
    }
}

impl Drop for CaptureMemory {
    fn drop(&mut self) {
        let mut captures = captures();
        if captures.get(&self.key).is_some_and(|it| it.strong_count() == 0) {
            captures.remove(&self.key);
        }
    }
}

impl fmt::Debug for CaptureMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaptureMemory").field("id", &self.key.0).finish_non_exhaustive()
    }
}
