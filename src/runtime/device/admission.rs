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
//! Networks keep whole pages, of which an eviction may leave only a part in use. So the capacity for
//! runs is the largest block that fits beside the networks, where that is less than the bytes say.

use super::{
    Device, Hardware,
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
    limit: usize,
    alignment: usize,
    /// The bytes that a block may take beyond its aligned size.
    overhead: usize,
    memory: Arc<dyn Memory>,
    health: Arc<Health>,
    wake: Waker,
    counters: Mutex<Counters>,
}

struct Counters {
    /// The bytes that networks hold until they are evicted.
    resident: usize,
    /// The largest block that fits beside the networks.
    room: usize,
    /// Whether work was in flight when that was measured, whose own blocks may have made it too small.
    is_room_in_doubt: bool,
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
    /// Returns the bytes to reserve. `headroom` is what must stay free so that any function on the
    /// device can still run.
    fn needed(&self, admission: &AdmissionControl, headroom: usize) -> usize;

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
            limit,
            alignment: hardware.pool.alignment(),
            overhead: hardware.pool.block_overhead(),
            memory: hardware.clone(),
            health,
            wake,
            counters: Mutex::new(Counters {
                resident: 0,
                room: limit,
                is_room_in_doubt: false,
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
        let counters = self.counters.lock();
        self.capacity_by(&counters).saturating_sub(counters.transient.max(counters.headroom()))
    }

    /// The most that one run can have.
    pub fn capacity(&self) -> usize {
        self.capacity_by(&self.counters.lock())
    }

    fn capacity_by(&self, counters: &Counters) -> usize {
        self.limit.saturating_sub(counters.resident).min(counters.room)
    }

    fn measure_room(&self, counters: &mut Counters) {
        counters.room = self.memory.room_for_values(self.limit);
        counters.is_room_in_doubt = counters.transient > 0;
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

    /// Fails if the reservation could not be granted even with no run in flight.
    pub fn check_fit(&self, reservation: &dyn Reservation) -> Result<(), RuntimeError> {
        self.needed_by(reservation, &mut self.counters.lock()).map(drop)
    }

    fn needed_by(
        &self,
        reservation: &dyn Reservation,
        counters: &mut Counters,
    ) -> Result<usize, RuntimeError> {
        let needed = reservation.needed(self, counters.headroom());
        self.check_capacity(needed, counters).map(|()| needed)
    }

    fn check_capacity(&self, needed: usize, counters: &mut Counters) -> Result<(), RuntimeError> {
        let by_bytes = self.limit.saturating_sub(counters.resident);
        if counters.is_room_in_doubt && needed > counters.room && needed <= by_bytes {
            self.measure_room(counters);
        }
        match self.capacity_by(counters) {
            capacity if needed <= capacity => Ok(()),
            capacity => {
                Err(RuntimeError::DoesNotFit { device: self.name.clone(), needed, capacity })
            }
        }
    }

    /// The bytes to reserve, or `None` if the reservation has to wait for transient memory.
    fn room_for(
        &self,
        reservation: &dyn Reservation,
        counters: &mut Counters,
    ) -> Result<Option<usize>, RuntimeError> {
        self.health.check()?;
        let needed = self.needed_by(reservation, counters)?;
        let room = self.capacity_by(counters) - needed;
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
            let (needed, room) =
                (counters.headroom().max(run_size), self.memory.room_for_values(self.limit));
            if needed > room {
                let device = self.name.clone();
                outcome = Err(RuntimeError::DoesNotFit { device, needed, capacity: room });
                return;
            }
            counters.transient -= bytes;
            counters.resident += resident;
            counters.run_sizes.push(run_size);
            (counters.room, counters.is_room_in_doubt) = (room, counters.transient > 0);
        });
        outcome
    }

    pub fn remove_resident(&self, resident: usize, run_size: usize) {
        self.update_counters(|counters| {
            counters.resident -= resident;
            let at = counters.run_sizes.iter().position(|&size| size == run_size);
            at.map(|at| counters.run_sizes.swap_remove(at));
            self.measure_room(counters);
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
