//! The last resorts of a request that does not fit: the user's callback, and waiting.

use super::{Error, OutOfMemory, Pool, PoolEvent, Reason, Shortage, core::Core};
use crate::{backend::Backend, block::Site};
use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

pub(super) type PressureCallback = Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

/// A callback that claims to have freed something is believed this often in a row with no sign of it.
const FRUITLESS_CALLS: usize = 8;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Other allocators on the device free memory without a sign.
const BLIND_RETRY: Duration = Duration::from_millis(50);

thread_local! {
    /// The ids of the pools whose callbacks this thread is in, then zeros. With no destructor, it
    /// still works while a thread exits.
    static IN_CALLBACKS_OF: Cell<[u64; 8]> = const { Cell::new([0; 8]) };
}

impl<B: Backend> Pool<B> {
    /// Repeats `attempt` for as long as there is hope that it will fit. No lock is held in between.
    #[inline]
    pub(super) fn persist<T>(
        &self,
        site: Site,
        attempt: impl Fn() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let attempt = || {
            // What a graph has let go of may still hold blocks, and be charged to a budget.
            self.backend().free_released(false);
            attempt()
        };
        match attempt() {
            Err(Error::OutOfMemory(report)) => self.keep_trying(report, site, &attempt),
            outcome => outcome,
        }
    }

    #[cold]
    fn keep_trying<T>(
        &self,
        mut report: Box<OutOfMemory>,
        site: Site,
        attempt: &dyn Fn() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (core, start, mut fruitless) = (self.core(), Instant::now(), 0);
        let patience = self.terms.as_ref().and_then(|terms| terms.patience).unwrap_or_default();
        // What was freed since the refusal has gone unseen, so the first look is a try.
        let mut seen = None;
        while report.reason != Reason::TooLarge {
            // A budget is paid back at the free, so the quarantine has nothing for it.
            let has_released = report.cause != Shortage::Budget && core.release_quarantine(0);
            let claims_room =
                !has_released && fruitless < FRUITLESS_CALLS && core.ask_for_room(&report);
            let may_fit = has_released
                || claims_room
                || self.wait_for_change(&mut seen, patience.saturating_sub(start.elapsed()));
            if !may_fit {
                break;
            }
            match attempt() {
                Err(Error::OutOfMemory(next)) => {
                    let has_shrunk = next.live_bytes < report.live_bytes;
                    fruitless = if has_shrunk { 0 } else { fruitless + usize::from(claims_room) };
                    report = next;
                }
                outcome => return outcome,
            }
        }
        core.observe(|| PoolEvent::Refused {
            size: report.requested,
            device_free: report.device_free_bytes,
            label: self.terms.as_ref().and_then(|terms| terms.label.as_ref()),
            site,
        });
        tracing::warn!(requested = report.requested, reason = ?report.reason, "out of memory");
        Err(Error::OutOfMemory(report))
    }

    /// False if there is no time left.
    fn wait_for_change(&self, seen: &mut Option<[usize; 3]>, left: Duration) -> bool {
        let look = || {
            self.backend().free_released(false);
            let limits = self.budget_account().into_iter().flat_map(|budget| budget.outward());
            self.core().state.lock().frozen(|state, _| {
                let limits = limits.fold(0, |sum, it| it.usage().limit.wrapping_add(sum));
                Some([state.load.live.now(), state.cap.most, limits])
            })
        };
        let (start, mut nap) = (Instant::now(), Duration::from_micros(20));
        while look() == *seen && start.elapsed() < left.min(BLIND_RETRY) {
            thread::sleep(nap);
            nap = (2 * nap).min(LONGEST_NAP);
        }
        *seen = look();
        !left.is_zero()
    }
}

impl<B: Backend> Core<B> {
    /// Whether the user's callback says that it has freed something.
    fn ask_for_room(&self, report: &OutOfMemory) -> bool {
        struct Restore([u64; 8]);

        impl Drop for Restore {
            fn drop(&mut self) {
                IN_CALLBACKS_OF.set(self.0);
            }
        }

        let Some(callback) = &self.handlers.on_pressure else { return false };
        // What the callback allocates must not call it again, but may call that of another pool.
        let mut pools = IN_CALLBACKS_OF.get();
        let _restore = Restore(pools);
        match pools.iter_mut().find(|id| [0, self.id].contains(id)) {
            Some(vacant @ 0) => *vacant = self.id,
            _ => return false,
        }
        IN_CALLBACKS_OF.set(pools);
        callback(report)
    }
}
