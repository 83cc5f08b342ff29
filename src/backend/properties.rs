//! What a backend tells the pool about itself.

/// The sizes and limits of a backend. Start from [`new`](Self::new) and set what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// Regions start at multiples of this power of two, and so will all buffers. At least 64 for
    /// CPU memory.
    pub alignment: usize,
    /// Chunk sizes are multiples of this power of two, which is at least `alignment`.
    pub granularity: usize,
    /// The most that one call to `allocate` can give.
    pub max_chunk: usize,
    /// All the memory there is. A larger request is refused without a call.
    pub capacity: usize,
    /// Set if the backend can back a range of addresses page by page.
    pub ranges: Option<Ranges>,
    /// Set if addresses are scarce: all that the process may have. A pool's ranges then start small and
    /// grow up to [`Ranges::span`], and a larger request is huge by default.
    pub address_limit: Option<usize>,
    /// Whether [`allocate_exact`](super::Backend::allocate_exact) may be called.
    pub has_exact_sizes: bool,
    /// Whether what is written can be read back. If not, checked mode has nothing to check.
    pub has_contents: bool,
    /// Whether memory from `allocate` and `map` reads as zeros, so that it need not be cleared before its first use.
    pub is_zeroed: bool,
    /// Set if one piece of work cannot both read and write a chunk. What is uploaded then gets chunks of its own. Such a
    /// backend has one stream, and accepts [`note_use`](super::Backend::note_use).
    pub binds_whole_chunks: bool,
    /// Set if fences, waits and copies may run the user's callbacks. The pool then makes none under a lock, so
    /// [`fence_freed`](super::Backend::fence_freed) has to give `None`.
    pub runs_callbacks: bool,
    /// The largest request that thread caches should keep by size class, if the
    /// [usual one](crate::PoolBuilder::cached_size_limit) does not suit.
    pub cached_size_limit: Option<usize>,
    /// Which device it is, where a machine can have several. Recordings keep them apart by it.
    pub device: usize,
}

impl Properties {
    /// Chunks of any multiple of `alignment`, with no known limit and no ranges.
    pub fn new(alignment: usize) -> Self {
        let (max_chunk, capacity) = (usize::MAX, usize::MAX);
        Self {
            alignment,
            granularity: alignment,
            max_chunk,
            capacity,
            ranges: None,
            address_limit: None,
            has_exact_sizes: false,
            has_contents: true,
            is_zeroed: false,
            binds_whole_chunks: false,
            runs_callbacks: false,
            cached_size_limit: None,
            device: 0,
        }
    }
}

/// How a backend's address ranges are backed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ranges {
    /// Memory is mapped in multiples of this power of two, which is at least the alignment.
    pub page: usize,
    /// How many addresses to reserve at a time. The pool takes another range when one is full.
    pub span: usize,
    /// If a mapping can only be undone whole: the most to map in one call, a multiple of `page`.
    pub piece: Option<usize>,
    /// If memory is faster where aligned spans of this size are mapped whole: a power of two of at least `page`. A pool
    /// then grows up to such a boundary, where its limit allows.
    pub huge_page: Option<usize>,
}

impl Ranges {
    /// Ranges in which any mapped page can be unmapped by itself.
    pub fn new(page: usize, span: usize) -> Self {
        Self { page, span, piece: None, huge_page: None }
    }
}

/// The size of the largest mapping on devices.
pub(super) const DEVICE_PIECE: usize = 64 << 20;
