//! What a pool knows of a block beyond its descriptor: for checks, an observer or a step that is being recorded.
//!
//! Only blocks that need it have an entry. The core calls back for those when they are freed, so the rest pay nothing.

use super::{
    checks::Checks,
    events,
    patterns::{BufferInfo, Checker, FREED, FRESH, RED, fill},
    quarantine::Quarantine,
    steps::Recorded,
};
use crate::{
    alloc::{
        Allocation, Allocator, Borrowed, BufferKind, Core, Handler, HookState, Hooked, IdOf,
        PoolEvent, admin, without_unwinding,
    },
    backend::{Backend, BackendError, Keeper, Properties},
    error::{Error, Misuse, MisuseKind},
    sync::{
        Mutex,
        fork::{ForkSafe, Guards, Plain},
    },
};
use hashbrown::HashMap;
use std::{
    any::Any,
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Weak},
};

struct Entry<B: Backend> {
    info: BufferInfo,
    /// Set if the block's patterns have been written.
    armed: Option<Borrowed<B>>,
    /// Set instead while they have to be written when the pool wakes.
    discarded: Option<Borrowed<B>>,
    recorded: Option<Box<Recorded>>,
    /// What was found in a growable buffer's red zones before they moved. The block is retired at its free.
    misuse: Option<Box<Misuse>>,
}

/// What may use a raw block until its free.
pub enum User<B: Backend> {
    Stream(Arc<Allocator<B>>),
    /// A graph or a capture. The block is not reused while this keeper exists.
    Graph(Weak<Keeper>),
}

/// A raw block that is kept with its owning handle: a planned one, or one with uses that last until its free.
pub struct WholeRaw<B: Backend> {
    pub block: Allocation<B>,
    pub size: usize,
    pub users: Vec<User<B>>,
}

pub struct SideTable<B: Backend> {
    /// While this is locked, no block that has an entry is freed. It is taken before the quarantine's lock, and
    /// before that of a step's recorder, which a fork thus finds open.
    entries: Mutex<HashMap<IdOf<B>, Entry<B>, ahash::RandomState>>,
    quarantine: Quarantine<B>,
    /// Where reads run callbacks, checks cannot keep `entries` locked. Each then has a list here, and blocks that are
    /// freed meanwhile wait in the first. It is locked before `entries`.
    parked: Option<Mutex<Vec<Vec<Allocation<B>>>>>,
    /// The raw blocks that need more than an entry in the address map, by address. It is locked before the rest.
    pub(super) raw: Mutex<BTreeMap<usize, WholeRaw<B>>>,
    checks: Checks,
    /// The size of a red zone.
    zone: usize,
    on_misuse: Handler<Misuse>,
}

impl<B: Backend> SideTable<B> {
    pub fn new(checks: Checks, backend: &Properties, on_misuse: Handler<Misuse>) -> Self {
        let zone = checks.zone(backend.alignment);
        Self {
            entries: Mutex::default(),
            raw: Mutex::default(),
            quarantine: Quarantine::new(zone, backend.runs_callbacks),
            parked: backend.runs_callbacks.then(Mutex::default),
            checks,
            zone,
            on_misuse,
        }
    }

    /// The table of the block's pool.
    pub fn of(block: &Allocation<B>) -> &Self {
        Self::among(&*block.hooks().state)
    }

    pub fn among(hooks: &dyn HookState) -> &Self {
        (hooks as &dyn Any).downcast_ref().expect("every pool's hooks are its side table")
    }

    pub fn checks(&self) -> &Checks {
        &self.checks
    }

    pub fn zone(&self) -> usize {
        self.zone
    }

    /// Gives a new block an entry, and tells the observer of it. If it `has_zones`, it also writes the patterns.
    ///
    /// # Safety
    ///
    /// The buffer lies in the block, with room for a red zone on either side if it `has_zones`. Nothing uses it yet.
    pub unsafe fn add(
        &self,
        block: &mut Allocation<B>,
        info: BufferInfo,
        has_zones: bool,
        recorded: impl FnOnce() -> Option<Recorded>,
    ) -> Result<(), Error> {
        let mut armed = None;
        // In a capture nothing is written until later, and nothing can be read.
        if has_zones
            && self.checks.reads_memory()
            && block.core().device().may_release(block.stream())
        {
            let (Range { start, end }, zone) = (info.payload.clone(), self.zone);
            let payload = if self.checks.poison { start..end } else { end..end };
            let patterns = [(start - zone..start, RED), (end..end + zone, RED), (payload, FRESH)];
            for (bytes, value) in patterns {
                // SAFETY: the block has room for the zones, and has not been handed out.
                block.checked(unsafe { fill(block, bytes, value) })?;
            }
            // SAFETY: the entry is removed before the block is freed or gives up its stream.
            armed = Some(unsafe { block.borrow_on(block.home()) });
        }
        block.hook()?;
        events::allocated(block, &info, events::kind_on(block.home()));
        let mut entries = self.entries.lock();
        entries.insert(
            block.id(),
            Entry {
                info,
                armed,
                discarded: None,
                recorded: recorded().map(Box::new),
                misuse: None,
            },
        );
        Ok(())
    }

    /// Tells the observer of a block that has an entry, and whose buffer now has `size` bytes.
    pub fn announce(&self, block: &Allocation<B>, size: Option<usize>, kind: BufferKind) {
        let info = self.entries.lock().get_mut(&block.id()).map(|Entry { info, .. }| {
            size.inspect(|size| info.payload.end = info.payload.start + size);
            info.clone()
        });
        info.inspect(|info| events::allocated(block, info, kind));
    }

    /// Stops watching the red zones of a block whose buffer is about to change its size, after a last look at them. Says
    /// whether it was watching them. A misuse is reported too.
    pub fn disarm(&self, block: &Allocation<B>) -> Result<bool, Error> {
        let taken = self
            .entries
            .lock()
            .get_mut(&block.id())
            .map(|entry| (entry.armed.take(), entry.discarded.take(), entry.info.clone()));
        let info = match taken {
            Some((armed, discarded, _)) if block.core().device().is_asleep() => {
                return Ok(armed.or(discarded).is_some());
            }
            _ if !block.core().device().may_release(block.stream()) => return Ok(false),
            Some((Some(_), _, info)) => info,
            unarmed => return Ok(unarmed.is_some_and(|(_, discarded, _)| discarded.is_some())),
        };
        // SAFETY: the entry said that the zones were filled.
        match block.checked(unsafe { Checker::new(block, &info) }.check_zones(self.zone))? {
            None => Ok(true),
            Some(misuse) => {
                if let Some(entry) = self.entries.lock().get_mut(&block.id()) {
                    entry.misuse.get_or_insert_with(|| Box::new(misuse.clone()));
                }
                self.report(&misuse);
                Err(Error::Misuse(Box::new(misuse)))
            }
        }
    }

    /// Writes a block's red zones around its buffer's new size, and watches them again if that has worked.
    ///
    /// # Safety
    ///
    /// The block has room for the zones, and the caller has it exclusively.
    pub unsafe fn rearm(&self, block: &Allocation<B>) {
        let mut entries = self.entries.lock();
        let Some(entry) = entries.get_mut(&block.id()) else { return };
        // SAFETY: the entry is removed before the block is freed or gives up its stream.
        let borrowed = Some(unsafe { block.borrow_on(block.home()) });
        if block.core().device().is_asleep() {
            entry.discarded = borrowed;
            return;
        }
        let payload = entry.info.payload.clone();
        drop(entries);
        // SAFETY: the block has room for the zones, and the caller keeps it.
        if block.checked(unsafe { self.write_zones(block, payload) }).is_ok()
            && let Some(entry) = self.entries.lock().get_mut(&block.id())
        {
            entry.armed = borrowed;
        }
    }

    /// # Safety
    ///
    /// The block has room for a red zone on either side of its buffer, which is at `payload`.
    unsafe fn write_zones(
        &self,
        block: &Allocation<B>,
        Range { start, end }: Range<usize>,
    ) -> Result<(), BackendError> {
        // SAFETY: the zones lie in the block, and no buffer has their bytes.
        let write = |zone| unsafe { fill(block, zone, RED) };
        [start - self.zone..start, end..end + self.zone].into_iter().try_for_each(write)
    }

    /// Stops watching the red zones of every block, since a sleep has discarded them.
    pub fn forget_patterns(&self) {
        for entry in self.entries.lock().values_mut().filter(|entry| entry.armed.is_some()) {
            entry.discarded = entry.armed.take();
        }
    }

    /// Writes those red zones again once the pool is awake, and watches them. After a failure, a later call writes the rest.
    pub fn restore_patterns(&self) -> Result<(), BackendError> {
        for entry in self.entries.lock().values_mut() {
            let Some(block) = &entry.discarded else { continue };
            // SAFETY: the locked entry keeps the block from being freed or resized, and it had zones around this payload.
            unsafe {
                self.write_zones(&block.borrow_on(block.home()), entry.info.payload.clone())
            }?;
            entry.armed = entry.discarded.take();
        }
        Ok(())
    }

    pub fn set_label(&self, block: &Allocation<B>, label: &Arc<str>) {
        let address = self.entries.lock().get_mut(&block.id()).map(|Entry { info, .. }| {
            info.label = Some(Arc::clone(label));
            events::unique_address(block, info.payload.start)
        });
        address.inspect(|&address| block.core().observe(|| PoolEvent::Labelled { address, label }));
    }

    /// Takes a block out of use for good, with work on it that may never have ended.
    pub fn abandon(block: Allocation<B>) {
        Self::of(&block).forget(block.id()).inspect(|&address| events::freed(&block, address));
        block.retire(false);
    }

    /// Removes the entry of a block that will not be freed in the usual way, and gives its buffer's address.
    pub fn forget(&self, id: IdOf<B>) -> Option<usize> {
        self.take(id).map(|entry| entry.info.payload.start)
    }

    #[inline]
    fn take(&self, id: IdOf<B>) -> Option<Entry<B>> {
        let mut entries = self.entries.lock();
        let mut entry = entries.remove(&id)?;
        entry.recorded.take().inspect(|recorded| recorded.end());
        Some(entry)
    }

    /// The bytes of the buffer that lies within `block`, if a red zone comes first. It looks at every entry.
    pub fn buffer_in(&self, block: Range<usize>) -> Option<Range<usize>> {
        let entries = self.entries.lock();
        entries
            .values()
            .map(|entry| entry.info.payload.clone())
            .find(|payload| self.zone > 0 && block.contains(&payload.start))
    }

    /// The hook for a freed block that has an entry.
    pub fn on_free(block: Allocation<B>) -> Hooked<B> {
        let table = Self::of(&block);
        let parked = table.parked.as_ref().map(Mutex::lock);
        if parked.as_ref().is_some_and(|checks| !checks.is_empty()) {
            drop(parked);
            let state = Arc::clone(&block.hooks().state);
            return Self::among(&*state).park(block);
        }
        let entry = table.take(block.id());
        drop(parked);
        let Some(Entry { info, armed, discarded, misuse, .. }) = entry else {
            return Hooked::Free(block);
        };
        drop(discarded);
        let is_armed = armed.map(drop).is_some();
        events::freed(&block, info.payload.start);
        if let Some(misuse) = misuse {
            Self::retire_reported(block);
            return Hooked::Taken(Err(Error::Misuse(misuse)));
        }
        if !is_armed || !block.core().device().may_release(block.stream()) {
            return Hooked::Free(block);
        }
        // SAFETY: the entry said that the zones were filled.
        match block.checked(unsafe { Checker::new(&block, &info) }.check_zones(table.zone)) {
            Ok(misuse) if misuse.is_some() || table.checks.poison => {
                let state = Arc::clone(&block.hooks().state);
                Self::among(&*state).keep_freed(block, info, misuse)
            }
            _ => Hooked::Free(block),
        }
    }

    /// Keeps a freed block until the checks that are running have ended.
    fn park(&self, block: Allocation<B>) -> Hooked<B> {
        if let Some(first) =
            self.parked.as_ref().map(Mutex::lock).as_mut().and_then(|it| it.first_mut())
        {
            first.push(block);
            return Hooked::Taken(Ok(()));
        }
        Self::on_free(block)
    }

    /// Retires a block whose zones show a `misuse`, or else poisons it and puts it in quarantine.
    fn keep_freed(
        &self,
        block: Allocation<B>,
        info: BufferInfo,
        misuse: Option<Misuse>,
    ) -> Hooked<B> {
        if let Some(misuse) = misuse {
            self.retire(block, &misuse);
            return Hooked::Taken(Err(Error::Misuse(Box::new(misuse))));
        }
        // SAFETY: the buffer lies in the block, and the poison is read only once it has been written.
        let checker = unsafe { Checker::new(&block, &info) };
        // The read waits for the poison, or a stray write on another stream could land first and be covered by it.
        let poison = || {
            // SAFETY: the buffer is gone, and the block is not yet free.
            unsafe { fill(&block, info.payload.clone(), FREED) }?;
            checker.find_change(
                info.payload.start..info.payload.start + 1,
                FREED,
                MisuseKind::WriteAfterFree,
            )
        };
        // An empty growable buffer may have no page to read.
        if info.payload.is_empty() || block.checked(poison()).is_err() {
            return Hooked::Free(block);
        }
        // Another thread may free the block at once, and the pool with it.
        let pool = block.pool();
        // SAFETY: the buffer has just been poisoned.
        match unsafe { self.quarantine.put(block, info) } {
            // It shrinks by half, since each release waits for the device.
            Ok(bytes) => {
                _ = bytes > self.checks.quarantine
                    && self.release_quarantine(&pool, self.checks.quarantine / 2)
            }
            Err(block) => return Hooked::Free(block),
        }
        Hooked::Taken(Ok(()))
    }

    /// Takes a block that something has strayed into out of use for good.
    fn retire(&self, block: Allocation<B>, misuse: &Misuse) {
        Self::retire_reported(block);
        self.report(misuse);
    }

    fn retire_reported(block: Allocation<B>) {
        // The pool's end will not know of the block's uses.
        let has_ended = block.backend().synchronize().is_ok();
        block.retire(has_ended);
    }

    fn report(&self, misuse: &Misuse) {
        without_unwinding(|| tracing::error!(%misuse, "misuse"));
        without_unwinding(|| (self.on_misuse)(misuse));
    }

    /// Verifies and frees the oldest blocks in quarantine until at most `keep` bytes are left, and says whether it freed
    /// any. It waits only for the pool's own streams.
    pub fn release_quarantine(&self, core: &Core<B>, keep: usize) -> bool {
        self.release_quarantine_after(core, keep, || admin::drain_streams(core))
    }

    pub fn release_quarantine_after(
        &self,
        core: &Core<B>,
        keep: usize,
        wait: impl FnOnce() -> Result<(), BackendError>,
    ) -> bool {
        self.checks.poison
            && self.quarantine.release(core, keep, wait, |block, misuse| self.retire(block, misuse))
    }

    /// Waits for the device, and gives the first stray write into any red zone or any block in quarantine.
    pub fn check_all(&self, backend: &B) -> Result<Option<Misuse>, BackendError> {
        self.parked.as_ref().inspect(|checks| checks.lock().push(Vec::new()));
        let entries = self.entries.lock();
        let mut live = Vec::from_iter(entries.values().filter_map(|entry| {
            let block = entry.armed.as_ref()?;
            // SAFETY: the locked entry, or else parking, keeps the block from being freed until the handle has been dropped.
            Some((unsafe { block.borrow_on(block.home()) }, entry.info.clone()))
        }));
        let _entries = Some(entries).filter(|_| self.parked.is_none());
        live.sort_by_key(|(_, info)| info.payload.start);
        let check = |(block, info): (Borrowed<B>, _)| {
            // SAFETY: the entry is armed, so its zones have been filled.
            unsafe { Checker::new(&block, &info) }.check_zones(self.zone).transpose()
        };
        let found = backend.synchronize().and_then(|()| {
            let found = live.into_iter().find_map(check);
            found.or_else(|| self.quarantine.check_all().transpose()).transpose()
        });
        drop(self.parked.as_ref().and_then(|checks| checks.lock().pop()));
        found
    }

    pub fn heap_bytes(&self) -> usize {
        self.entries.lock().allocation_size()
    }
}

impl<B: Backend> HookState for SideTable<B> {}

impl<B: Backend> ForkSafe for SideTable<B> {
    fn lock_all(&self) -> Box<dyn Guards + '_> {
        Box::new(Plain((self.raw.lock(), self.entries.lock(), self.quarantine.lock_for_fork())))
    }
}
