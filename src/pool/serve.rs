//! The slow path of an allocation: what the pool tries, and in which order.

use super::{
    Error,
    apart::ChunkId,
    core::{Core, Request},
    grow::Refusal,
    state::Grant,
    streams::{Lane, Role, SIDES, Side},
    threads::{Cache, Local},
};
use crate::{
    arena::{MAX_BLOCKS, Miss},
    backend::Backend,
};

/// A request, and where its block is to come from.
pub(super) struct Want<'a, B: Backend> {
    pub request: Request,
    /// The lane whose free blocks it takes, and the one that its block will be freed into. They
    /// differ only in a capture.
    pub source: &'a Lane<B>,
    pub home: &'a Lane<B>,
    pub side: Side,
    /// If the pool has to grow for it, it gets a chunk of its own.
    pub is_alone: bool,
    /// It takes no free block.
    pub bypasses: bool,
    /// Chunks that it must not lie in.
    pub apart: &'a [ChunkId],
}

impl<B: Backend> Clone for Want<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Want<'_, B> {}

impl<'a, B: Backend> Want<'a, B> {
    pub fn plain(lane: &'a Lane<B>, request: Request, side: Side) -> Self {
        let (source, home) = (lane, lane);
        Self { request, source, home, side, is_alone: false, bypasses: false, apart: &[] }
    }
}

impl<B: Backend> Core<B> {
    #[cold]
    #[inline(never)]
    pub fn serve(&self, lane: &Lane<B>, request: Request) -> Result<Grant<B>, Error> {
        self.serve_apart(lane, request, &[])
    }

    pub fn serve_apart(
        &self,
        lane: &Lane<B>,
        request: Request,
        apart: &[ChunkId],
    ) -> Result<Grant<B>, Error> {
        let lane = lane.pool.local().map_or(lane, |local| local.redirected(lane));
        self.check_poison()?;
        self.conclude(self.serve_quietly(lane, request, apart))
    }

    fn serve_quietly(
        &self,
        lane: &Lane<B>,
        request: Request,
        apart: &[ChunkId],
    ) -> Result<Grant<B>, Error> {
        let backend = &self.source.backend;
        let (local, mut state) = (lane.pool.local(), self.state.lock());
        local.as_ref().inspect(|local| local.settle(&mut state));
        let is_small = request.size <= self.config.small_limit;
        if let Some(local) = local.as_ref().filter(|_| is_small && !apart.is_empty()) {
            // Such blocks are freed into the cache but never taken from it, so they would pile up there.
            let size = state.heap.block_size(request.size);
            local.cache_locked(&mut state, |cache, state| {
                cache.size_after_miss(state, lane.index, size)
            });
        }
        let (small_side, has_returning) = (state.small_side, state.has_returning);
        drop(state);

        let side = if is_small { small_side } else { Side::Main };
        let mut want = Want { apart, ..Want::plain(lane, request, side) };
        if let Role::Private { parent, .. } = &lane.role {
            if lane.graph().is_none() {
                return Err(Error::CaptureEnded);
            }
            if let Some(grant) = self.take_free_block(&want)? {
                return Ok(grant);
            }
            want.source = parent;
        } else {
            want.bypasses = self.config.checks.isolate
                || request.size >= lane.pool.thread_settings().bypass_from();
            want.is_alone = want.bypasses || request.size >= self.config.huge_threshold;
        }

        // A thread that is growing does this too, and a request that fits must not wait for it.
        if has_returning && let Some(_growth) = self.growth.try_lock() {
            self.recycle_passed(self.source.may_release(&want.source.stream));
        }
        if let Some(grant) = self.take_free_block(&want)? {
            return Ok(grant);
        }

        let mut seals = self.growth.lock();
        let may_release = backend.may_release(&want.source.stream)?;
        self.recycle_passed(may_release);
        // The small side leaves caches some room. It then grows now, rather than in some later step.
        let is_worth_shedding = |local: &Local<'_, B>| {
            local.cache_locked(&mut self.state.lock(), |cache, state| {
                let small = state.heap.chunks().filter(|(_, it)| it.data.side == Side::Small);
                let room = small.map(|(_, chunk)| chunk.len - chunk.unmapped).sum::<usize>() / 4;
                want.side == Side::Main || cache.bytes >= room.max(self.small_step() / 2)
            })
        };
        let local =
            local.filter(|it| want.side == small_side && !want.bypasses && is_worth_shedding(it));
        loop {
            if let Some(grant) = self.take_free_block(&want)? {
                return Ok(grant);
            }
            let shed =
                |local: &Local<'_, B>| local.cache_locked(&mut self.state.lock(), Cache::shed);
            if local.as_ref().map_or(0, shed) == 0 {
                break;
            }
        }
        self.adopt_finished(&mut seals, want.source);
        if let Some(grant) = self.take_free_block(&want)? {
            return Ok(grant);
        }
        if let Some(grant) = self.relieve(&want, may_release)? {
            return Ok(grant);
        }

        if let Some(grant) = self.reclaim_from_busy(&want)? {
            return Ok(grant);
        }

        let outcome = self.under_pressure(&want, may_release, |is_pressed| {
            loop {
                // Other threads free and allocate while this one is with the backend.
                let found = if is_pressed {
                    self.take_from_either_side(want)
                } else {
                    self.take_free_block(&want)
                };
                if let Some(grant) = found.map_err(Refusal::Failed)? {
                    return Ok(grant);
                }
                if want.is_alone {
                    return self.alloc_huge(&want);
                }
                self.grow(&want)?;
            }
        });
        match outcome {
            // Better a pooled block than none.
            Err(Error::OutOfMemory(_)) if want.bypasses => {
                self.take_from_either_side(Want { bypasses: false, ..want })?.map_or(outcome, Ok)
            }
            outcome => outcome,
        }
    }

    /// Damaged blocks on the way are set aside, for the caller to report.
    pub fn take_free_block(&self, want: &Want<'_, B>) -> Result<Option<Grant<B>>, Error> {
        let (Request { size, align, .. }, mut state) = (want.request, self.state.lock());
        if state.holders >= MAX_BLOCKS {
            return Err(Error::TooManyBlocks);
        }
        if want.bypasses {
            return Ok(None);
        }
        state.heap.enter(want.source.heap_lane(want.side));
        loop {
            let placed = match want.apart {
                [] => state.heap.alloc(size, align),
                apart => state
                    .heap
                    .alloc_among(size, align, |chunk| !apart.iter().any(|id| id.names(chunk))),
            };
            match placed {
                Ok(placed) => return Ok(Some(state.grant(want.home, placed, want.request))),
                Err(Miss::NoFit) => return Ok(None),
                Err(Miss::Corrupt(_)) => continue,
            }
        }
    }

    fn take_from_either_side(&self, want: Want<'_, B>) -> Result<Option<Grant<B>>, Error> {
        let sides = [want.side].into_iter().chain(SIDES);
        sides
            .filter_map(|side| self.take_free_block(&Want { side, ..want }).transpose())
            .next()
            .transpose()
    }

    /// Makes sure that one free block of `lane` holds `size` bytes.
    pub fn reserve(&self, lane: &Lane<B>, request: Request) -> Result<(), Error> {
        let want = Want::plain(lane, request, Side::Main);
        self.with_growth(&want, || {
            loop {
                let mut state = self.state.lock();
                state.heap.enter(lane.heap_lane(Side::Main));
                if state.heap.can_hold(request.size) {
                    // What was reserved is meant for every request.
                    state.small_side = Side::Main;
                    return Ok(());
                }
                drop(state);
                self.grow(&want)?;
            }
        })
    }

    /// Runs `attempt` under the growth lock, until it succeeds or no more memory can be found for it.
    pub fn with_growth<T>(
        &self,
        want: &Want<'_, B>,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        self.check_poison()?;
        let mut seals = self.growth.lock();
        let may_release = self.source.backend.may_release(&want.source.stream).map_err(Error::from);
        let outcome = may_release.and_then(|may_release| {
            self.recycle_passed(may_release);
            self.adopt_finished(&mut seals, want.source);
            self.under_pressure(want, may_release, |_| attempt())
        });
        drop(seals);
        self.conclude(outcome)
    }

    /// Repeats `attempt`, with ever dearer means of finding memory in between. It is told whether it
    /// has failed before. The caller holds the growth lock.
    fn under_pressure<T>(
        &self,
        want: &Want<'_, B>,
        may_release: bool,
        attempt: impl Fn(bool) -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let mut has_returned_all = !may_release;
        for failures in 0.. {
            let (cause, shortfall) = match attempt(failures > 0) {
                Ok(done) => return Ok(done),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Hopeless(cause)) => (cause, None),
                Err(Refusal::Short { cause, missing, spare }) => (cause, Some((missing, spare))),
            };
            let is_hopeless = shortfall.is_none();
            self.state.lock().news.pressed_by = Some(want.request.size);
            let could_be_here =
                !is_hopeless || want.request.size <= self.state.lock().reserved.now();
            match (failures, shortfall) {
                (0, _) if could_be_here => self.drain_caches(),
                (1, _) => self.gather(want.source)?,
                // Returning every idle byte would not make room, and would leave the pool cold.
                (2.., _) if !has_returned_all && self.would_pass_limit(want.request.size) => {
                    has_returned_all = true
                }
                (2.., Some((missing, spare))) if !has_returned_all => {
                    let has_spared = spare.is_some();
                    let mut returned = self.return_idle(want.source, missing, spare)?;
                    if returned == 0 && has_spared {
                        // A spared piece may be larger than the request needs. And without those
                        // pages, a chunk of less than whole pages may fit.
                        returned = self.return_idle(want.source, missing, None)?;
                    }
                    // Even with nothing returned, one more try sees what was freed meanwhile.
                    has_returned_all = returned == 0;
                }
                _ => {
                    return Err(self.out_of_memory(
                        want.request.size,
                        cause,
                        is_hopeless,
                        may_release,
                        !want.apart.is_empty(),
                    ));
                }
            }
        }
        unreachable!("each round returns memory, of which there is only so much")
    }

    /// Whether `size` more bytes would pass the limit with no idle byte left.
    fn would_pass_limit(&self, size: usize) -> bool {
        self.state
            .lock()
            .frozen(|state, _| state.load.live.now().saturating_add(size) > state.cap.most)
    }

    pub fn drain_caches(&self) {
        self.state.lock().each_cache(|cache, state| _ = cache.drain(state));
    }
}
