//! A [`Pool`] against a sorted list of its taken blocks, and the backend's own books.

mod cache;
mod expect;
mod growable;
mod limits;
mod unmapping;

use super::{
    input::{MAX_REQUEST, is_usable_alignment, pick, split},
    layout::Tile,
    ops::{Address, Op},
    settings::{self, Controls, Settings, Subject, page_of},
    spy::{Spy, Tracker, USES_LOST},
};
use device_buddy::{
    BlockKind, BlockState, Buffer, Error, Growable, Growth, Pool, backend::Properties,
};
use expect::Ask;
use std::collections::{BTreeMap, BTreeSet};

/// A block that is not free.
struct Taken<B: Subject> {
    tile: Tile,
    /// The `born` of its region.
    region: u64,
    mark: u8,
    owner: Owner<B>,
}

enum Owner<B: Subject> {
    Buffer(Buffer<u8, Spy<B>>),
    Growable(Growable<u8, Spy<B>>),
    Raw,
    /// The block was freed, and is cached, fenced or quarantined.
    Nobody,
}

struct Model<B: Subject> {
    pool: Pool<Spy<B>>,
    backend: B,
    tracker: Tracker,
    properties: Properties,
    settings: Settings,
    controls: Controls,
    /// The `born` of the regions that were taken for small requests alone.
    small_regions: BTreeSet<u64>,
    /// The `born` of the regions that were taken for growable buffers, and whether each stays in the pool.
    growable_regions: BTreeMap<u64, bool>,
    /// Whether small requests have regions of their own, which ends once something is reserved.
    keeps_small_apart: bool,
    /// The blocks that are not free, by payload address.
    taken: BTreeMap<usize, Taken<B>>,
    freed: Vec<usize>,
    /// The bytes of the growable blocks that have been freed.
    growable_spans: Vec<std::ops::Range<usize>>,
    last_freed_size: usize,
    is_stalled: bool,
    /// The present operation is a trim, or is short of memory.
    may_unmap: bool,
    /// The most live, requested and reserved bytes seen between operations.
    peaks: [usize; 3],
}

pub fn run<B: Subject>(growth: Growth, bytes: &[u8]) {
    let (mut fields, words) = split(bytes);
    let backend = B::default();
    let spy = Spy::new(backend.clone());
    let (tracker, page) = (spy.tracker.clone(), page_of(&backend));
    let (builder, settings) = settings::decode(&mut fields, growth, spy);
    let pool = builder.build().unwrap();
    let mut model = Model {
        properties: pool.backend().properties,
        pool,
        backend,
        tracker,
        settings,
        controls: settings.controls,
        small_regions: BTreeSet::new(),
        growable_regions: BTreeMap::new(),
        keeps_small_apart: settings.separates_small,
        taken: BTreeMap::new(),
        freed: Vec::new(),
        growable_spans: Vec::new(),
        last_freed_size: 0,
        is_stalled: false,
        may_unmap: false,
        peaks: [0; 3],
    };
    for word in words {
        let snapshot = model.snapshot_mappings();
        model.apply(Op::decode(word, page));
        model.judge_unmapping(snapshot);
        model.compare();
        model.tracker.books().fired.clear();
    }
    model.finish();
}

impl<B: Subject> Model<B> {
    fn apply(&mut self, op: Op) {
        match op {
            Op::Alloc { size, align } => self.alloc(size, align),
            Op::Again { less } => self.alloc(self.last_freed_size.saturating_sub(less), 1),
            Op::Fill { gap, excess } => {
                if let Some(gap) = pick(self.tiles().filter(Tile::is_free), gap) {
                    self.alloc((gap.size - B::HEADER).saturating_add_signed(excess), 1);
                }
            }
            Op::FillLimit { less } => {
                if let Some(limit) = self.pool.limit() {
                    let room = limit - limit % self.properties.granularity - self.pinned_bytes();
                    self.alloc(room.saturating_sub(B::HEADER + less), 1);
                }
            }
            Op::Free { index, reports } => {
                if let Some(address) = pick(self.owned(), index) {
                    self.free(address, reports);
                }
            }
            Op::IntoRaw(index) => {
                if let Some(address) = pick(self.buffers(), index) {
                    self.make_raw(address, BlockState::Raw);
                }
            }
            Op::FreeRaw(address) => self.free_any_address(address),
            Op::Reserve(size) => self.reserve(size),
            Op::Trim => self.trim_to(0),
            Op::TrimTo(level) => self.trim_to(self.bytes_at(level)),
            Op::SetLimit(level) => self.set_limit(level.map(|level| self.bytes_at(level))),
            Op::AllocGrowable { max_len } => self.alloc_growable(max_len),
            Op::Resize { index, len } => self.resize(index, len),
            Op::FlushCache => self.flush_cache(),
            Op::SetControls(controls) => {
                controls.apply(&self.pool);
                self.controls = controls;
            }
            Op::ResetPeaks => {
                self.pool.reset_peaks();
                self.peaks = [0; 3];
                let mut books = self.tracker.books();
                books.peak = books.reserved;
            }
            Op::Stall => self.is_stalled = self.backend.sim().map(|sim| sim.stall()).is_some(),
            Op::Resume => {
                self.backend.sim().inspect(|sim| sim.resume());
                self.is_stalled = false;
            }
            Op::Fail { skip, count, error } => self.tracker.books().fail_calls(skip, count, error),
            Op::LoseUses { index, into_raw } => self.lose_uses(index, into_raw),
        }
    }

    /// The addresses of the buffers and the raw blocks.
    fn owned(&self) -> Vec<usize> {
        let owned = self.taken.iter().filter(|(_, block)| !matches!(block.owner, Owner::Nobody));
        owned.map(|(&address, _)| address).collect()
    }

    fn buffers(&self) -> impl Iterator<Item = usize> {
        self.owned().into_iter().filter(|at| matches!(self.taken[at].owner, Owner::Buffer(_)))
    }

    fn alloc(&mut self, size: usize, align: usize) {
        if !is_usable_alignment(align) {
            let outcome = self.pool.alloc_aligned::<u8>(size, align);
            return assert_eq!(outcome.err(), Some(Error::BadAlignment(align)));
        }
        let bypasses = self.controls.bypasses(size);
        let is_alone = bypasses || size >= self.settings.huge_threshold;
        let is_apart = self.keeps_small_apart && size <= self.settings.small_limit;
        let ask = Ask { size, align, bypasses, is_alone, is_apart, reserves: false };
        let (before, promised) = (self.before(ask), self.promised_by_cache(ask));
        let may_replace = self.cached_bytes() > 0;
        let outcome = self.pool.alloc_aligned::<u8>(size, align);
        let address = outcome.as_ref().map(|buffer| buffer.address());
        let cached = address.ok().and_then(|address| self.served_by_cache(ask, address));
        let was_fenced = address.is_ok_and(|address| self.is_in_fenced_region(address));
        if promised.is_some() {
            assert_eq!((address.ok(), self.tracker.books().calls), (promised, before.calls));
        }
        self.update_after_request(ask, &before);
        self.judge(ask, &before, outcome.as_ref().err());
        let Ok(buffer) = outcome else { return };
        let address = buffer.address();
        assert_eq!(buffer.len(), size);
        assert_eq!(address % align.max(self.properties.alignment), 0, "{buffer:?} is misaligned");
        if size == 0 {
            return;
        }

        let is_huge = self.walked(address).kind == BlockKind::Huge;
        let books = self.tracker.books();
        if !self.is_stalled && books.fired.is_empty() && cached.is_none() {
            assert_eq!(self.in_state(BlockState::Fenced).next(), None, "a fence has passed unseen");
        }
        let (base, region) = books.regions.range(..=address).next_back().unwrap();
        let (start, born, mark) =
            (address - B::HEADER, region.born, books.calls as u8 ^ size as u8);
        // A huge block that still waits to go back may be handed out again, whole or in parts.
        if !(is_alone && was_fenced) {
            assert_eq!(is_huge, is_alone && born > before.calls);
        }
        let (kind, end) = match cached {
            _ if is_huge => (BlockKind::Huge, base + region.size),
            Some(tile) => (BlockKind::Arena, tile.end()),
            None => {
                // The successor of a cached block that was too small is as large as its class.
                let least = self.block_size(size);
                let most = if is_apart && may_replace { least + least / 8 } else { least };
                (BlockKind::Arena, start + self.walked(address).size.clamp(least, most))
            }
        };
        assert!(*base <= start && address + size <= base + region.mapped_end());
        let has_met_faults = !books.fired.is_empty();
        drop(books);
        let tile =
            Tile { start, size: end - start, requested: size, kind, state: BlockState::Live };
        let overlapped = self.taken.values().map(|block| block.tile);
        assert_eq!(overlapped.into_iter().find(|it| it.start < end && start < it.end()), None);
        if bypasses && !is_huge && !has_met_faults {
            assert!(!self.can_grow(ask, self.pinned_bytes()), "{buffer:?} did not bypass the pool");
        }
        let owner = Owner::Buffer(B::marked(buffer, mark));
        self.taken.insert(address, Taken { tile, region: born, mark, owner });
    }

    fn reserve(&mut self, size: usize) {
        let ask = Ask {
            size,
            align: 1,
            bypasses: false,
            is_alone: false,
            is_apart: false,
            reserves: true,
        };
        let before = self.before(ask);
        let outcome = self.pool.reserve(size);
        self.update_after_request(ask, &before);
        self.judge(ask, &before, outcome.as_ref().err());
        if outcome.is_ok() && size > 0 {
            assert!(size <= MAX_REQUEST && self.fits(ask, &[]));
            self.keeps_small_apart = false;
        }
    }

    /// Takes a block from its owner, and checks its contents.
    fn disown(&mut self, address: usize) -> Owner<B> {
        let block = self.taken.get_mut(&address).unwrap();
        let len = match &block.owner {
            Owner::Growable(buffer) => buffer.len(),
            _ => block.tile.requested,
        };
        // SAFETY: the block has an owner until the next line, and was filled when it was allocated.
        unsafe { B::assert_filled(address, len, block.mark) };
        std::mem::replace(&mut block.owner, Owner::Nobody)
    }

    fn free(&mut self, address: usize, reports: bool) {
        let waits = |model: &Self| model.backend.sim().map(|sim| sim.stats().host_waits);
        let waits_before = waits(self);
        let tile = self.taken[&address].tile;
        let owner = self.disown(address);
        let goes_past_cache = reports && matches!(owner, Owner::Buffer(_));
        let meets_cache = !goes_past_cache && self.is_cacheable(tile);
        let is_growable = matches!(owner, Owner::Growable(_));
        match owner {
            Owner::Growable(buffer) => drop(buffer),
            Owner::Buffer(buffer) if reports => assert_eq!(buffer.free(), Ok(())),
            Owner::Buffer(buffer) => drop(buffer),
            // SAFETY: the model owned this raw block, and has just given it up.
            _ => assert_eq!(unsafe { self.pool.free_raw(address) }, Ok(())),
        }
        assert_eq!(waits(self), waits_before, "a free has blocked");
        // An empty one has no bytes by which its address could be known again.
        self.freed.extend((tile.size > 0).then_some(address));
        self.last_freed_size = tile.requested;
        self.growable_spans.extend(is_growable.then(|| tile.span()));

        let has_room = self.cached_bytes() + tile.size <= self.settings.thread_cache;
        let returns = match is_growable {
            true => !self.growable_regions[&self.taken[&address].region],
            false => {
                self.controls.bypasses(tile.requested)
                    || tile.requested >= self.settings.huge_threshold
            }
        };
        let block = self.taken.get_mut(&address).unwrap();
        match (block.tile.kind, block.tile.state) {
            (_, BlockState::Quarantined) => {}
            (BlockKind::Huge, _) if returns => {
                block.tile.state = BlockState::Fenced;
                let books = self.tracker.books();
                let is_held = books.regions.values().any(|region| region.born == block.region);
                assert_eq!(is_held, self.is_stalled || !books.fired.is_empty());
            }
            _ if meets_cache && has_room => block.tile.state = BlockState::Cached,
            _ => _ = self.taken.remove(&address),
        }
        if !has_room {
            self.update_cached();
        }
        self.update_fenced(false);
    }

    fn make_raw(&mut self, address: usize, state: BlockState) {
        let Owner::Buffer(buffer) = self.disown(address) else { unreachable!() };
        assert_eq!(buffer.into_raw(), address);
        let block = self.taken.get_mut(&address).unwrap();
        (block.owner, block.tile.state) = (Owner::Raw, state);
    }

    /// Frees a buffer whose uses cannot be ordered. This runs only on `Sim`, since the pool then leaks all its memory by design.
    fn lose_uses(&mut self, index: usize, into_raw: bool) {
        let Some(address) = self.backend.sim().and(pick(self.buffers(), index)) else { return };
        self.tracker.books().loses_next_uses = true;
        if into_raw {
            return self.make_raw(address, BlockState::Quarantined);
        }
        let Owner::Buffer(buffer) = self.disown(address) else { unreachable!() };
        match index % 2 {
            0 => drop(buffer),
            _ => assert_eq!(buffer.free(), Err(Error::Backend(USES_LOST))),
        }
        self.taken.get_mut(&address).unwrap().tile.state = BlockState::Quarantined;
    }

    fn free_any_address(&mut self, address: Address) {
        let address = match address {
            Address::Near { block, offset } => pick(self.tiles(), block)
                .map(|tile| (tile.start + B::HEADER).wrapping_add_signed(offset)),
            Address::Freed(index) => pick(self.freed.iter().rev().copied(), index),
            Address::Exactly(address) => Some(address),
        };
        let Some(address) = address else { return };
        if let Some(Taken { owner: Owner::Raw, .. }) = self.taken.get(&address) {
            return self.free(address, true);
        }
        // SAFETY: no raw block has this address.
        match unsafe { self.pool.free_raw(address) } {
            Ok(()) => assert_eq!(address, 0),
            Err(Error::BadFree { address: named, reason, .. }) => {
                assert!(named == address && address != 0);
                self.judge_bad_free(address, reason);
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// The buffers outlive the pool's last clone, and the last of them returns all memory.
    fn finish(mut self) {
        self.tracker.books().faults.clear();
        for address in self.owned() {
            if matches!(self.taken[&address].owner, Owner::Raw) {
                self.free(address, true);
            }
        }
        let buffers: Vec<_> = self.owned().into_iter().map(|at| self.disown(at)).collect();
        let must_leak = self.taken.values().any(|it| it.tile.state == BlockState::Quarantined);
        drop(self.pool);
        assert_eq!(self.tracker.books().drops, usize::from(buffers.is_empty()));
        drop(buffers);

        let books = self.tracker.books();
        assert_eq!(books.drops, 1);
        assert_eq!(books.regions.is_empty(), !must_leak, "{:?}", books.regions);
    }
}
