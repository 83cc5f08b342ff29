//! What a run keeps while it lasts, and where its values are.

use super::{Finished, RunId, Timings, admission::Admission, placement::Placement};
use crate::{
    pool::OwnLines,
    runtime::{
        RuntimeError, State,
        device::{AnyParcel, Place, Routine, Staging},
        graph::{Layout, Node},
        signal::{Pass, Promise},
    },
    sync::{
        Mutex,
        threads::{
            RwLock,
            atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering},
        },
    },
};
use std::{sync::Arc, time::Instant};
use tracing::Span;

pub struct Flight {
    pub(super) id: RunId,
    pub(super) layout: Arc<Layout>,
    replicas: Vec<u16>,
    /// For each slot, one for each device of the graph.
    pub(super) cells: Vec<Cell>,
    ports: Vec<RwLock<Option<Staging>>>,
    pub(super) admission: Admission,
    /// For each node, how many of its parents have ended.
    pub(super) arrivals: Vec<AtomicU32>,
    /// Nodes that are ready or running.
    pub(super) unfinished: OwnLines<AtomicUsize>,
    has_failed: AtomicBool,
    pub(super) span: Span,
    pub(super) clock: Option<(Instant, Mutex<Timings>)>,
    /// Until the run has ended.
    ending: Mutex<Option<Ending>>,
}

pub(super) struct Ending {
    pub state: State,
    pub error: Option<RuntimeError>,
    pub promise: Promise<Finished<()>>,
    pub passes: Vec<Pass>,
}

/// A slot on one device. The graph orders its writers and readers, so its locks only say so.
#[derive(Default)]
pub struct Cell {
    pub parcel: RwLock<Option<Box<dyn AnyParcel>>>,
    /// The value that was copied here last, and the runner on whose stream.
    pub arrival: Mutex<Option<(u32, usize)>>,
    pub(super) size: usize,
    /// How often nodes that have not ended will use it.
    pub(super) uses: AtomicUsize,
}

/// Where a value has to be copied from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Input(&'a RwLock<Option<Staging>>),
    Device(&'a Cell),
}

/// Within the caller's span, unless that is another run's `result`: callbacks that each start the next
/// run would keep all the spans before open.
fn run_span(id: RunId, graph: &str) -> Span {
    let current = Span::current();
    let is_result = |span: &tracing::Metadata<'_>| {
        span.name() == "result" && span.target().starts_with(env!("CARGO_CRATE_NAME"))
    };
    if !current.metadata().is_some_and(is_result) {
        return tracing::info_span!("run", id = id.get(), graph);
    }
    let span = tracing::info_span!(parent: None, "run", id = id.get(), graph);
    span.follows_from(current);
    span
}

impl Flight {
    pub(super) fn new(
        mut state: State,
        placement: Placement,
        promise: Promise<Finished<()>>,
    ) -> Self {
        let (id, layout) = (RunId::next(), Arc::clone(state.layout()));
        let mut flight = Self {
            id,
            replicas: placement.replicas,
            cells: Vec::new(),
            ports: state.buffers().drain(..).map(|buffer| RwLock::new(Some(buffer))).collect(),
            admission: Admission::default(),
            arrivals: layout.nodes.iter().map(|_| AtomicU32::new(0)).collect(),
            unfinished: AtomicUsize::new(layout.roots.len()).into(),
            has_failed: AtomicBool::new(false),
            span: run_span(id, &layout.name),
            clock: state.is_timed().then(|| (Instant::now(), Mutex::default())),
            ending: Mutex::new(Some(Ending {
                state,
                error: None,
                promise,
                passes: placement.passes,
            })),
            layout,
        };
        let count = flight.layout.slots * flight.layout.places.len();
        let mut cells = Vec::from_iter((0..count).map(|_| Cell::default()));
        for node in (0..flight.layout.nodes.len() as u32).filter(|_| count > 0) {
            flight.each_use(node, |cell, size| {
                cells[cell].size = cells[cell].size.max(size);
                cells[cell].uses.fetch_add(1, Ordering::Relaxed);
            });
        }
        flight.admission = Admission::new(&flight.layout.places, &cells);
        Self { cells, ..flight }
    }

    #[inline]
    pub fn node(&self, node: u32) -> &Node {
        &self.layout.nodes[node as usize]
    }

    #[inline]
    pub(super) fn place_number(&self, node: u32) -> usize {
        self.node(node).replicas[usize::from(self.replicas[node as usize])].place
    }

    #[inline]
    pub fn place(&self, node: u32) -> &Arc<Place> {
        &self.layout.places[self.place_number(node)]
    }

    #[inline]
    pub fn routine(&self, node: u32) -> &Routine {
        &self.node(node).replicas[usize::from(self.replicas[node as usize])].routine
    }

    pub fn size_of(&self, value: u32) -> usize {
        self.layout.values[value as usize].size
    }

    fn cell_number(&self, value: u32, node: u32) -> usize {
        self.layout.values[value as usize].slot * self.layout.places.len() + self.place_number(node)
    }

    /// Where `value` is on the device of `node`.
    pub fn cell(&self, value: u32, node: u32) -> &Cell {
        &self.cells[self.cell_number(value, node)]
    }

    /// `None` if `value` is made on the device of `node`.
    pub fn origin(&self, value: u32, node: u32) -> Option<Origin<'_>> {
        match self.layout.values[value as usize].maker {
            Ok(maker) if self.place_number(maker) == self.place_number(node) => None,
            Ok(maker) => Some(Origin::Device(self.cell(value, maker))),
            Err(port) => Some(Origin::Input(&self.ports[port])),
        }
    }

    /// The state's outputs that `value` goes to.
    pub fn exports_of(&self, value: u32) -> impl Iterator<Item = &RwLock<Option<Staging>>> {
        self.layout.values[value as usize].exports.iter().map(|&port| &self.ports[port])
    }

    /// Gives `visit` the number of each cell that `node` reads or writes, and the bytes that it uses.
    #[inline]
    pub(super) fn each_use(&self, node: u32, mut visit: impl FnMut(usize, usize)) {
        for &value in self.node(node).inputs.iter().chain(&self.node(node).outputs) {
            let (here, size) = (self.cell_number(value, node), self.size_of(value));
            let made =
                self.layout.values[value as usize].maker.map(|it| self.cell_number(value, it));
            made.into_iter()
                .filter(|&made| made != here)
                .chain([here])
                .for_each(|cell| visit(cell, size));
        }
    }

    /// A failed copy does not say at which end a device is lost, but their pools know.
    #[cold]
    pub fn judge_copy(&self, error: RuntimeError) -> RuntimeError {
        let places = self.layout.places.iter();
        match error.loss() {
            Some(_) => places.filter_map(|place| place.judge_by_pool()).fold(error, |_, lost| lost),
            None => error,
        }
    }

    /// The first error wins.
    #[cold]
    pub fn fail(&self, error: RuntimeError) {
        let mut error = Some(error);
        if let Some(ending) = self.ending.lock().as_mut().filter(|ending| ending.error.is_none()) {
            ending.error = error.take();
        }
        self.has_failed.store(true, Ordering::Release);
        crate::runtime::error::contain_callback(|| drop(error));
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Acquire)
    }

    /// Frees what it still holds, and makes its state whole again. No node is in flight.
    pub(super) fn wind_up(&self) -> Ending {
        self.leave_queue();
        (0..self.cells.len()).for_each(|cell| self.free(cell));
        let mut ending = self.ending.lock().take().expect("a run ends once");
        ending.state.buffers().extend(self.ports.iter().filter_map(|port| port.write().take()));
        ending
    }

    /// Makes a span within the run's, for the subscriber that has that one.
    #[inline]
    pub(super) fn inner_span(&self, make: impl FnOnce(&Span) -> Span) -> Span {
        let with = |(_, subscriber): (&_, &_)| {
            tracing::dispatcher::with_default(subscriber, || make(&self.span))
        };
        self.span.with_subscriber(with).unwrap_or_else(Span::none)
    }
}
