//! Admission control: the count of a device's memory in use, and the reservations that wait for it
//! in the pool's queue.
//!
//! Runs and networks wait in order of arrival for the count to have room, and each release serves
//! them. The first then takes its memory from the pool, after the requests that have waited there
//! for longer, such as a function's own through [`Pool::waiting`](crate::Pool::waiting).
//!
//! A reservation that lacks memory holds up no such request. What it lacks is held by runs in
//! flight, and their functions would have to wait behind it.
//!
//! A run is promised its capacity when it is accepted. A network that would break such a promise is
//! refused, and a run that comes after a network counts on that being loaded.

use super::{
    Device, Hardware,
    capacity::Capacity,
    hardware::{AnyBuffer, Memory},
    health::Health,
};
use crate::{
    Error,
    alloc::{ClientQueue, Ticket, Waiter},
    runtime::RuntimeError,
    sync::Mutex,
};
use hashbrown::HashMap;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Has another thread call [`AdmissionControl::serve_queue`]. It does not block.
pub(super) type Waker = Arc<dyn Fn() + Send + Sync>;

pub struct AdmissionControl {
    rank: u64,
    /// The device's name, for errors.
    name: Arc<str>,
    alignment: usize,
    /// The bytes that a block may take beyond its aligned size.
    overhead: usize,
    memory: Arc<dyn Memory>,
    health: Arc<Health>,
    wake: Waker,
    counters: Mutex<Counters>,
}

struct Counters {
    capacity: Capacity,
    /// The resident bytes of the networks that are queued or loading.
    incoming: usize,
    /// The bytes of the accepted runs that do not have them yet, by their addresses.
    promised: HashMap<usize, usize, ahash::RandomState>,
    /// The bytes held by runs, and by networks while they load. They are released when that work
    /// ends, so a reservation may wait for them.
    transient: usize,
    /// For each network, the most that a run of one of its functions needs.
    run_sizes: Vec<usize>,
    queue: ClientQueue<Queued>,
    /// The tickets of the queued reservations, by their addresses.
    tickets: HashMap<usize, Ticket, ahash::RandomState>,
}

struct Queued {
    reservation: Arc<dyn Reservation>,
    wake: Waker,
}

impl Waiter for Queued {
    fn wake(&self) {
        (self.wake)();
    }
}

/// A run's or a network's request for device memory.
pub trait Reservation: Send + Sync {
    /// Returns the bytes to reserve. `headroom` gives what must stay free so that any function on the
    /// device can still run.
    fn needed(&self, admission: &AdmissionControl, headroom: &dyn Fn() -> usize) -> usize;

    /// Takes all the memory that is needed, or none. It is called with the admission lock held.
    /// One that `is_alone` has nothing to wait for.
    fn take(
        &self,
        admission: &AdmissionControl,
        needed: usize,
        is_alone: bool,
    ) -> Result<(), Error>;

    /// Continues once the reservation has left the queue, granted or not. It is called with no lock
    /// held.
    fn proceed(self: Arc<Self>, admission: &AdmissionControl, outcome: Result<(), RuntimeError>);
}

pub enum ReserveOutcome {
    Granted,
    Queued,
}

fn address_of(reservation: &dyn Reservation) -> usize {
    std::ptr::from_ref(reservation).addr()
}

impl Counters {
    fn headroom(&self) -> usize {
        self.run_sizes.iter().copied().max().unwrap_or(0)
    }

    /// What a new network has to leave.
    fn headroom_with_promises(&self) -> usize {
        self.promised.values().copied().fold(self.headroom(), usize::max)
    }
}

impl AdmissionControl {
    pub(super) fn new<B: Device>(
        name: Arc<str>,
        hardware: &Arc<Hardware<B>>,
        limit: usize,
        health: Arc<Health>,
        wake: Waker,
    ) -> Self {
        static NEXT_RANK: AtomicU64 = AtomicU64::new(0);
        Self {
            rank: NEXT_RANK.fetch_add(1, Relaxed),
            name,
            alignment: hardware.pool.alignment(),
            overhead: hardware.pool.block_overhead(),
            memory: hardware.clone(),
            health,
            wake,
            counters: Mutex::new(Counters {
                capacity: Capacity::new(hardware.clone(), limit),
                incoming: 0,
                promised: HashMap::default(),
                transient: 0,
                run_sizes: Vec::new(),
                queue: hardware.pool.client_queue(),
                tickets: HashMap::default(),
            }),
        }
    }

    /// The device's rank. Runs reserve memory on devices in the order of their ranks, which rules
    /// out deadlock.
    pub fn rank(&self) -> u64 {
        self.rank
    }

    pub fn available(&self) -> usize {
        let mut counters = self.counters.lock();
        counters
            .capacity
            .up_to(usize::MAX)
            .saturating_sub(counters.transient.max(counters.headroom()))
    }

    /// The most that a run could be promised now.
    pub fn capacity(&self) -> usize {
        let mut counters = self.counters.lock();
        counters.capacity.up_to(usize::MAX).saturating_sub(counters.incoming)
    }

    /// The bytes that admission counts for a buffer of `size` bytes.
    pub fn footprint(&self, size: usize) -> usize {
        let Self { alignment, overhead, .. } = *self;
        match size {
            0 => 0,
            _ => size.div_ceil(alignment).saturating_mul(alignment).saturating_add(overhead),
        }
    }

    pub fn alloc(&self, sizes: &[usize], is_alone: bool) -> Result<Vec<Box<dyn AnyBuffer>>, Error> {
        self.memory.alloc(sizes, is_alone)
    }

    /// Fails unless `needed` bytes fit with no run in flight, beside `others`.
    fn check_capacity(
        &self,
        needed: usize,
        others: usize,
        counters: &mut Counters,
    ) -> Result<(), RuntimeError> {
        match counters.capacity.up_to(needed.saturating_add(others)).saturating_sub(others) {
            capacity if needed <= capacity => Ok(()),
            capacity => {
                Err(RuntimeError::DoesNotFit { device: self.name.clone(), needed, capacity })
            }
        }
    }

    /// Keeps networks from taking what a run will need, until it is granted or [forgotten](Self::forget).
    pub fn promise(&self, run: &dyn Reservation) -> Result<(), RuntimeError> {
        let (needed, mut counters) = (run.needed(self, &|| 0), self.counters.lock());
        // Every network leaves the headroom, or is refused.
        let others = if counters.incoming > 0 && needed > counters.headroom() {
            counters.incoming
        } else {
            0
        };
        self.check_capacity(needed, others, &mut counters)?;
        counters.promised.insert(address_of(run), needed);
        Ok(())
    }

    pub fn forget(&self, run: &dyn Reservation) {
        self.counters.lock().promised.remove(&address_of(run));
    }

    /// Counts a network's `resident` bytes as incoming, unless it could never be loaded. Either
    /// [`add_resident`](Self::add_resident) or [`abandon_network`](Self::abandon_network) follows.
    pub fn expect_network(
        &self,
        loading: &dyn Reservation,
        resident: usize,
    ) -> Result<(), RuntimeError> {
        let mut counters = self.counters.lock();
        self.check_capacity(loading.needed(self, &|| counters.headroom()), 0, &mut counters)?;
        counters.incoming += resident;
        Ok(())
    }

    /// Releases the `bytes` that a network has reserved for a load that has failed.
    pub fn abandon_network(&self, bytes: usize, resident: usize) {
        self.update_counters(|counters| {
            counters.transient -= bytes;
            counters.incoming -= resident;
        });
    }

    /// The bytes to reserve, or `None` if the reservation has to wait for transient memory.
    fn room_for(
        &self,
        reservation: &dyn Reservation,
        counters: &mut Counters,
    ) -> Result<Option<usize>, RuntimeError> {
        self.health.check()?;
        let needed = reservation.needed(self, &|| counters.headroom_with_promises());
        if !counters.promised.contains_key(&address_of(reservation)) {
            self.check_capacity(needed, 0, counters)?;
        }
        let room = counters.capacity.by_bytes().saturating_sub(needed);
        Ok((counters.transient <= room).then_some(needed))
    }

    /// Tries to grant a reservation whose turn has come. `false` means that it has to wait for
    /// transient memory.
    fn try_grant(
        &self,
        reservation: &dyn Reservation,
        counters: &mut Counters,
    ) -> Result<bool, RuntimeError> {
        let Some(needed) = self.room_for(reservation, counters)? else { return Ok(false) };
        // The counters alone cannot grant the reservation: the pool's free bytes may be fragmented,
        // so only allocating shows that it fits.
        match reservation.take(self, needed, counters.transient == 0) {
            Ok(()) => counters.transient += needed,
            Err(Error::OutOfMemory(_)) if counters.transient > 0 => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        counters.promised.remove(&address_of(reservation));
        Ok(true)
    }

    /// Grants or queues a reservation, first come, first served. It is queued only if `may_wait`
    /// returns `true`.
    pub fn reserve(
        &self,
        reservation: Arc<dyn Reservation>,
        may_wait: impl FnOnce() -> bool,
    ) -> Result<ReserveOutcome, RuntimeError> {
        let mut counters = self.counters.lock();
        let is_contested = counters.queue.is_contested();
        match (!is_contested).then(|| self.try_grant(&*reservation, &mut counters)) {
            Some(Ok(true)) => Ok(ReserveOutcome::Granted),
            Some(Err(error)) => {
                drop(counters);
                Err(self.health.check_for_loss(error))
            }
            _ if may_wait() => {
                let address = address_of(&*reservation);
                let queued = Arc::new(Queued { reservation, wake: Arc::clone(&self.wake) });
                let ticket = counters.queue.join(&queued);
                counters.tickets.insert(address, ticket);
                // No release may be coming, so a worker puts it behind those who wait for the pool.
                if is_contested && counters.queue.len() == 1 {
                    queued.wake();
                }
                Ok(ReserveOutcome::Queued)
            }
            _ => Err(RuntimeError::QueueFull),
        }
    }

    /// Takes a reservation out of the queue, and says whether it was there. It then never proceeds.
    pub fn withdraw(&self, reservation: &dyn Reservation) -> bool {
        let mut counters = self.counters.lock();
        let Some(ticket) = counters.tickets.remove(&address_of(reservation)) else { return false };
        counters.queue.leave(ticket);
        drop(counters);
        self.serve_queue();
        true
    }

    /// Stops counting transient bytes that have been freed.
    pub fn release(&self, bytes: usize) {
        self.update_counters(|counters| counters.transient -= bytes);
    }

    /// Releases the `bytes` that a network reserved for loading, and counts its `resident` bytes
    /// from now on. It fails, and changes nothing, if some function on the device could then not run.
    pub fn add_resident(
        &self,
        bytes: usize,
        resident: usize,
        run_size: usize,
    ) -> Result<(), RuntimeError> {
        let mut outcome = Ok(());
        self.update_counters(|counters| {
            counters.capacity.add_network(resident);
            outcome =
                self.check_capacity(counters.headroom_with_promises().max(run_size), 0, counters);
            if outcome.is_err() {
                return counters.capacity.remove_network(resident);
            }
            counters.transient -= bytes;
            counters.incoming -= resident;
            counters.run_sizes.push(run_size);
        });
        outcome
    }

    pub fn remove_resident(&self, resident: usize, run_size: usize) {
        self.update_counters(|counters| {
            counters.capacity.remove_network(resident);
            let at = counters.run_sizes.iter().position(|&size| size == run_size);
            at.map(|at| counters.run_sizes.swap_remove(at));
        });
    }

    /// Grants the queued reservations that can be granted now.
    pub(super) fn serve_queue(&self) {
        self.update_counters(|_| {});
    }

    /// Changes the counters, then grants queued reservations in order until one has to wait.
    fn update_counters(&self, change: impl FnOnce(&mut Counters)) {
        let mut counters = self.counters.lock();
        change(&mut counters);
        while let Some((ticket, first)) = counters.queue.next(None) {
            let first = Arc::clone(&first.reservation);
            if matches!(self.room_for(&*first, &mut counters), Ok(Some(_)))
                && !counters.queue.take_turn_in_pool(ticket)
            {
                return;
            }
            let outcome = self.try_grant(&*first, &mut counters);
            if matches!(outcome, Ok(false)) {
                return counters.queue.leave_pool();
            }
            counters.queue.leave(ticket);
            counters.tickets.remove(&address_of(&*first));
            drop(counters);
            first.proceed(
                self,
                outcome.map(drop).map_err(|error| self.health.check_for_loss(error)),
            );
            counters = self.counters.lock();
        }
    }
}
