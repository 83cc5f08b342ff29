//! Getting a run its memory before it starts, so that it can neither run out nor wait halfway.

use super::flight::{Cell, Flight};
use crate::{
    Error,
    runtime::{
        RuntimeError,
        device::{Claim, Place, Verdict},
    },
    sync::{Mutex, threads::atomic::Ordering::Relaxed},
};
use std::sync::Arc;
use tracing::Span;

#[derive(Default)]
pub(super) struct Admission {
    /// By the ranks of their devices.
    demands: Vec<Demand>,
    /// Set while it has a place in its desk's queue.
    queued: Mutex<Option<Span>>,
}

struct Demand {
    place: usize,
    rank: u64,
    bytes: usize,
}

impl Admission {
    pub fn new(places: &[Arc<Place>], cells: &[Cell]) -> Self {
        let demand = |(number, place): (usize, &Arc<Place>)| {
            let sizes =
                used(cells, number, places.len()).map(|cell| place.footprint(cell.size.max(1)));
            Some(Demand {
                place: number,
                rank: place.rank,
                bytes: sizes.reduce(usize::saturating_add)?,
            })
        };
        let mut demands = Vec::from_iter(places.iter().enumerate().filter_map(demand));
        demands.sort_by_key(|demand| demand.rank);
        Self { demands, queued: Mutex::default() }
    }

    fn stage_of(&self, place: &Place) -> usize {
        self.demands.partition_point(|demand| demand.rank < place.rank)
    }
}

/// The cells that the run needs on one of its `places` devices.
fn used(cells: &[Cell], place: usize, places: usize) -> impl Iterator<Item = &Cell> {
    cells.iter().skip(place).step_by(places).filter(|cell| cell.uses.load(Relaxed) > 0)
}

impl Flight {
    /// After an error nothing else knows of the run.
    pub(super) fn admit(self: &Arc<Self>) -> Result<(), RuntimeError> {
        // The first device checks by itself only if nobody is waiting there.
        for demand in &self.admission.demands {
            self.layout.places[demand.place].check_fit(&**self)?;
        }
        self.claim_from(0)
    }

    fn claim_from(self: &Arc<Self>, stage: usize) -> Result<(), RuntimeError> {
        for demand in &self.admission.demands[stage..] {
            match self.layout.places[demand.place].claim(self.clone(), || self.join_queue())? {
                Verdict::Granted => {}
                Verdict::InLine => return Ok(()),
            }
        }
        self.leave_queue();
        self.start();
        Ok(())
    }

    fn join_queue(&self) -> bool {
        let mut queued = self.admission.queued.lock();
        if queued.is_none() && self.layout.desk.join_queue() {
            *queued = Some(self.inner_span(|run| tracing::info_span!(parent: run, "queue")));
        }
        queued.is_some()
    }

    pub(super) fn leave_queue(&self) {
        let queued = self.admission.queued.lock().take();
        queued.inspect(|_| self.layout.desk.leave_queue());
    }

    /// Does nothing for a cell that has no memory.
    pub(super) fn free(&self, number: usize) {
        let (cell, places) = (&self.cells[number], &self.layout.places);
        let Some(parcel) = cell.parcel.write().take() else { return };
        drop(parcel);
        let place = &places[number % places.len()];
        place.repay(place.footprint(cell.size.max(1)));
    }
}

impl Claim for Flight {
    fn needed(&self, place: &Place, _headroom: usize) -> usize {
        self.admission.demands[self.admission.stage_of(place)].bytes
    }

    fn take(&self, place: &Place, _needed: usize) -> Result<(), Error> {
        let number = self.admission.demands[self.admission.stage_of(place)].place;
        let cells = || used(&self.cells, number, self.layout.places.len());
        let parcels = cells().map(|cell| place.alloc(cell.size)).collect::<Result<Vec<_>, _>>()?;
        cells().zip(parcels).for_each(|(cell, parcel)| *cell.parcel.write() = Some(parcel));
        Ok(())
    }

    fn proceed(self: Arc<Self>, place: &Place, outcome: Result<(), RuntimeError>) {
        if let Err(error) =
            outcome.and_then(|()| self.claim_from(self.admission.stage_of(place) + 1))
        {
            self.fail(error);
            self.deliver_later(place);
        }
    }
}
