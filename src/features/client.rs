//! A pool handle with no element type: a stream, and what the handle adds to each request.

use super::{
    checks::Checks,
    idle::IdleTimer,
    patterns::BufferInfo,
    planned::{self, Plan},
    side_table::SideTable,
};
use crate::{
    alloc::{
        Account, Allocation, Allocator, BudgetNode, Cap, ChunkId, Config, Core, Handler, Handlers,
        Hooks, Options, PoolEvent, PoolRef, Request, Site, addresses, admin,
    },
    arena::MAX_REQUEST,
    backend::Backend,
    error::{Error, Misuse},
};
use std::{ptr, sync::Arc, time::Duration};

/// What all handles of a pool share. The pool closes when the last of them goes.
struct OpenPool<B: Backend> {
    idle_timer: Option<IdleTimer>,
    /// The heap of uploads, where they have their own.
    uploads: Option<Arc<Allocator<B>>>,
    table: Arc<SideTable<B>>,
    pool: PoolRef<B>,
}

impl<B: Backend> Drop for OpenPool<B> {
    fn drop(&mut self) {
        (self.idle_timer, self.uploads) = (None, None);
        self.pool.backend().free_released(true);
        self.pool.close();
        self.table.release_quarantine(&self.pool, 0);
        self.pool.observe(|| PoolEvent::Closed);
    }
}

/// What only some handles have.
pub struct Extras<B: Backend> {
    pub timeout: Option<Duration>,
    /// Chunks that its blocks must not lie in.
    pub apart: Vec<ChunkId>,
    pub plan: Option<Arc<Plan<B>>>,
}

pub struct Client<B: Backend> {
    /// It comes before `open`, so that the pool itself lets go of its streams last.
    allocator: Arc<Allocator<B>>,
    open: Arc<OpenPool<B>>,
    account: Option<Arc<Account>>,
    /// With none, requests take the quick way. A pool whose blocks all need more gives every handle some.
    extras: Option<Arc<Extras<B>>>,
}

impl<B: Backend> Clone for Client<B> {
    fn clone(&self) -> Self {
        self.on(Arc::clone(&self.allocator))
    }
}

impl<B: Backend> Client<B> {
    /// The first handle of a new pool.
    pub fn open(
        backend: B,
        (config, cap): (Config, Cap),
        handlers: Handlers,
        checks: Checks,
        on_misuse: Handler<Misuse>,
    ) -> Result<Self, Error> {
        let (queue, table) =
            (backend.home_stream(), Arc::new(SideTable::new(checks, &config.backend, on_misuse)));
        let hooks = Hooks {
            state: Arc::clone(&table) as _,
            on_free: SideTable::on_free,
            free_slot: planned::free_slot,
        };
        // SAFETY: the reference goes straight into an `OpenPool`, whose drop closes the pool.
        let pool = unsafe { PoolRef::new(backend, (config, cap), handlers, hooks) };
        let mut open = OpenPool { idle_timer: None, uploads: None, table, pool };
        open.uploads = Allocator::for_uploads(&open.pool)?.map(Arc::new);
        open.idle_timer =
            config.idle_time.map(|time| IdleTimer::start(open.pool.clone(), time)).transpose()?;
        let open = Arc::new(open);
        let allocator = Arc::new(Allocator::on_queue(&open.pool, queue)?);
        // Blocks that have an account count for their call sites.
        let account = (checks.call_sites || checks.need_own_blocks() || open.pool.is_observed())
            .then(Arc::default);
        Ok(Self { allocator, open, account, extras: None }.with_extras(|_| ()))
    }

    /// The same handle for another stream of its pool.
    pub fn on(&self, allocator: Arc<Allocator<B>>) -> Self {
        assert!(ptr::eq(&**allocator.pool(), self.core()), "a stream stays in its pool");
        Self {
            allocator,
            open: Arc::clone(&self.open),
            account: self.account.clone(),
            extras: self.extras.clone(),
        }
    }

    /// This handle for the one queue that it means on the calling thread, outside any graph.
    pub fn resolved(&self) -> Result<Self, Error> {
        Ok(self
            .allocator
            .resolved()?
            .map_or_else(|| self.clone(), |allocator| self.on(Arc::new(allocator))))
    }

    /// The handle that this one uploads through, if that is another.
    pub fn for_uploads(&self) -> Option<Self> {
        let is_free_to = |_: &_| self.plan().is_none() && !self.allocator.has_memory_set_aside();
        self.open.uploads.as_ref().filter(is_free_to).map(|it| self.on(Arc::clone(it)))
    }

    /// Like `resolved`, but the handle of a graph pool stays as it is.
    pub fn resolved_thread(&self) -> Result<Self, Error> {
        if self.allocator.stream().is_graph_pool() { Ok(self.clone()) } else { self.resolved() }
    }

    pub fn with_account(&self, change: impl FnOnce(&mut Account)) -> Self {
        let mut account = self.account.as_deref().cloned().unwrap_or_default();
        change(&mut account);
        Self { account: Some(Arc::new(account)), ..self.clone() }
    }

    pub fn with_extras(&self, change: impl FnOnce(&mut Extras<B>)) -> Self {
        let mut extras = match self.extras.as_deref() {
            Some(Extras { timeout, apart, plan }) => {
                Extras { timeout: *timeout, apart: apart.clone(), plan: plan.clone() }
            }
            None => Extras { timeout: None, apart: Vec::new(), plan: None },
        };
        change(&mut extras);
        let has_any = extras.timeout.is_some()
            || !extras.apart.is_empty()
            || extras.plan.is_some()
            || self.inspects_blocks();
        Self { extras: has_any.then(|| Arc::new(extras)), ..self.clone() }
    }

    /// The same handle, apart from any plan.
    pub fn unplanned(&self) -> Self {
        if self.plan().is_some() {
            self.with_extras(|extras| extras.plan = None)
        } else {
            self.clone()
        }
    }

    /// Whether checks or an observer need more of every block than the core does.
    fn inspects_blocks(&self) -> bool {
        self.table().checks().need_own_blocks() || self.core().is_observed()
    }

    #[inline(always)]
    pub fn allocator(&self) -> &Arc<Allocator<B>> {
        &self.allocator
    }

    #[inline(always)]
    pub fn core(&self) -> &Core<B> {
        self.allocator.pool()
    }

    pub fn table(&self) -> &SideTable<B> {
        &self.open.table
    }

    pub fn budget(&self) -> Option<&Arc<BudgetNode>> {
        self.account.as_ref()?.budget.as_ref()
    }

    /// Whether a block is of this handle's pool, and counts against its budget.
    #[allow(dead_code, reason = "its only user, wgpu's command scope, is optional")]
    pub fn pays_for(&self, block: &Allocation<B>) -> bool {
        ptr::eq(block.core(), self.core())
            && admin::budget_of(block).as_ref().map(Arc::as_ptr) == self.budget().map(Arc::as_ptr)
    }

    pub fn label(&self) -> Option<&Arc<str>> {
        self.account.as_ref()?.label.as_ref()
    }

    pub fn plan(&self) -> Option<&Arc<Plan<B>>> {
        self.extras.as_ref()?.plan.as_ref()
    }

    /// A request with this handle's account.
    #[inline(always)]
    pub fn request(&self, size: usize, align: usize, site: Site) -> Request<'_> {
        Request { account: self.account.as_ref(), ..Request::new(size, align, site) }
    }

    /// Runs a slow call of the core with what this handle adds to its search for memory.
    pub fn searching<T>(&self, call: impl FnOnce(Options<'_>) -> T) -> T {
        let timeout = self.extras.as_ref().and_then(|extras| extras.timeout);
        call(Options {
            timeout,
            empty_quarantine: &|| self.table().release_quarantine(self.core(), 0),
        })
    }

    /// Room for `len` elements of `element_size` bytes, aligned to `align`, a power of two, and its address.
    #[inline(always)]
    pub fn allocate(
        &self,
        (len, element_size): (usize, usize),
        align: usize,
        site: Site,
    ) -> Result<(Allocation<B>, usize), Error> {
        let quick = match (len.checked_mul(element_size), &self.extras) {
            (Some(size @ 1..=MAX_REQUEST), None) => {
                self.allocator.allocate_quickly(self.request(size, align, site))
            }
            (Some(size @ 1..=MAX_REQUEST), Some(extras)) => {
                let planned = extras.plan.as_ref().and_then(|plan| {
                    plan.allocate(&self.allocator, self.request(size, align, site))
                });
                planned.map(|(block, address)| (block.in_registers(), address))
            }
            _ => None,
        };
        let (block, address) = match quick {
            Some((block, address)) => (block, address),
            None => {
                let (block, address) = self.allocate_slowly(
                    &self.allocator,
                    self.plan(),
                    (len, element_size),
                    align,
                    site,
                )?;
                (block.in_registers(), address)
            }
        };
        Ok((block, address))
    }

    /// Like `allocate`, with the number of leading bytes that may not be zero.
    pub fn allocate_for_zeros(
        &self,
        (len, element_size): (usize, usize),
        align: usize,
        site: Site,
    ) -> Result<((Allocation<B>, usize), usize), Error> {
        /// Only the slow way knows which pages are fresh. Less than this is cleared sooner than that is found out.
        const WORTH_ASKING: usize = 256 << 10;

        let size = len.saturating_mul(element_size);
        if !self.core().config().backend.is_zeroed
            || !(WORTH_ASKING..=MAX_REQUEST).contains(&size)
            || self.inspects_blocks()
            || self.plan().is_some()
        {
            return Ok((self.allocate((len, element_size), align, site)?, size));
        }
        let (request, apart) =
            (self.request(size, align, site), self.extras.as_ref().map_or(&[][..], |it| &it.apart));
        let ((block, address), fresh_from) = self
            .searching(|options| self.allocator.allocate_noting_zeros(request, apart, options))?;
        Ok(((block, address), fresh_from.saturating_sub(address).min(size)))
    }

    /// Room for `size` bytes on another stream of the pool, apart from any plan, and its address.
    #[inline]
    pub fn allocate_on(
        &self,
        allocator: &Allocator<B>,
        size: usize,
        site: Site,
    ) -> Result<(Allocation<B>, usize), Error> {
        if self.extras.is_none()
            && let 1..=MAX_REQUEST = size
            && let Some(allocated) = allocator.allocate_quickly(self.request(size, 1, site))
        {
            return Ok(allocated);
        }
        self.allocate_slowly(allocator, None, (size, 1), 1, site)
    }

    /// The address of a new raw block for the stream of `allocator`, if it can be had the quick way.
    #[inline(always)]
    pub fn allocate_raw_quickly(
        &self,
        allocator: &Allocator<B>,
        size: usize,
        site: Site,
    ) -> Option<usize> {
        (self.extras.is_none() && matches!(size, 1..=MAX_REQUEST)).then_some(())?;
        addresses::allocate_quickly(allocator, self.request(size, 1, site))
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(
        &self,
        allocator: &Allocator<B>,
        plan: Option<&Arc<Plan<B>>>,
        (len, element_size): (usize, usize),
        align: usize,
        site: Site,
    ) -> Result<(Allocation<B>, usize), Error> {
        let size = match len.checked_mul(element_size) {
            Some(size @ 1..=MAX_REQUEST) => size,
            Some(0) => return Ok(allocator.empty(align)),
            _ => return Err(Error::TooLarge { len, element_size }),
        };
        let zone = self.table().zone();
        let front = if zone == 0 { 0 } else { zone.max(align) };
        let Some(padded @ ..=MAX_REQUEST) = size.checked_add(front + zone) else {
            return Err(Error::TooLarge { len: size, element_size: 1 });
        };
        let (mut block, start) = self.allocate_block(
            allocator,
            Request { overhead: front + zone, ..self.request(padded, align, site) },
        )?;

        let recorder = plan.and_then(|plan| plan.recorder_for(allocator.stream()));
        if self.table().checks().reads_memory() || self.core().is_observed() || recorder.is_some() {
            let info = BufferInfo {
                payload: start + front..start + front + size,
                label: self.label().cloned(),
                site,
            };
            // SAFETY: the block is new, and was asked for with room for the zones.
            unsafe {
                self.table().add(&mut block, info, true, || recorder?.start(size, align, site))
            }?;
        }
        Ok((block, start + front))
    }

    fn allocate_block(
        &self,
        allocator: &Allocator<B>,
        request: Request<'_>,
    ) -> Result<(Allocation<B>, usize), Error> {
        let Some(Extras { timeout, apart, .. }) = self.extras.as_deref() else {
            return self.searching(|options| allocator.allocate(request, &[], options));
        };
        // A request that may wait does not pass those that are waiting.
        let may_be_quick = apart.is_empty()
            && !self.core().config().isolates
            && !(timeout.is_some() && self.core().is_contested(request.budget()));
        let quick = may_be_quick.then(|| allocator.allocate_quickly(request)).flatten();
        quick.map_or_else(
            || self.searching(|options| allocator.allocate(request, apart, options)),
            Ok,
        )
    }

    /// Gets ready to trim: frees what graphs have let go of, and empties the quarantine.
    pub fn prepare_trim(&self) -> Result<(), Error> {
        let core = self.core();
        core.check_alive()?;
        core.backend().free_released(false);
        if core.config().backend.runs_callbacks && admin::reserved_bytes(core) > 0 {
            core.checked(core.backend().synchronize())?;
        }
        self.table().release_quarantine_after(core, 0, || core.backend().synchronize());
        Ok(())
    }
}

/// Names a block in reports. `site` stands in for where it was asked for, if that is not known.
pub fn set_label<B: Backend>(
    block: &mut Allocation<B>,
    label: Arc<str>,
    site: Site,
) -> Result<(), Error> {
    if block.as_slot().is_some() {
        planned::set_label(block, &label);
    } else if block.has_block() {
        if block.is_hooked() {
            SideTable::of(block).set_label(block, &label);
        }
        block.relabel(label, site)?;
    }
    Ok(())
}
