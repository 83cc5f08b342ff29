//! The state of a run in flight, and where its values are.

use super::{
    Finished, RunId, Timings,
    demands::Demands,
    ending::{Completion, Ending},
    placement::Placement,
};
use crate::{
    runtime::{
        RuntimeError, State,
        device::{
            Caller, Cell, Deadline, DeviceState, Input, LoadedFunction, Origin, Output, Staging,
            WorkerPool,
        },
        graph::{Layout, Node},
        signal::Promise,
    },
    sync::CachePadded,
    sync::{
        Mutex,
        threads::{
            RwLock,
            atomic::{AtomicU32, AtomicUsize, Ordering},
        },
    },
};
use std::{sync::Arc, time::Instant};
use tracing::Span;

pub struct RunState {
    pub(super) id: RunId,
    pub(super) layout: Arc<Layout>,
    pub(super) replicas: Vec<u16>,
    /// A table with one cell for each slot and device, indexed by `slot * devices + device`.
    pub(super) cells: Vec<Cell>,
    ports: Vec<RwLock<Option<Staging>>>,
    pub(super) demands: Demands,
    /// The `queue` span, which is set while the run counts against its submit queue's capacity.
    queued: Mutex<Option<Span>>,
    /// For each node, how many of its parents have ended.
    pub(super) finished_parents: Vec<AtomicU32>,
    /// How many nodes are ready or running.
    pub(super) unfinished: CachePadded<AtomicUsize>,
    pub(super) span: Span,
    pub(super) clock: Option<(Instant, Mutex<Timings>)>,
    deadline: Option<Instant>,
    pub(super) ending: Ending,
}

/// Makes a run's span within the caller's span, unless that is another run's `result`. Otherwise a
/// chain of callbacks that each start the next run would keep every earlier span open.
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

impl RunState {
    pub(super) fn new(
        mut state: State,
        placement: Placement,
        promise: Promise<Finished<()>>,
    ) -> Self {
        let (id, layout) = (RunId::next(), Arc::clone(state.layout()));
        let mut run = Self {
            id,
            replicas: placement.replicas,
            cells: Vec::new(),
            ports: state.buffers().drain(..).map(|buffer| RwLock::new(Some(buffer))).collect(),
            demands: Demands::default(),
            queued: Mutex::default(),
            finished_parents: layout.nodes.iter().map(|_| AtomicU32::new(0)).collect(),
            unfinished: CachePadded(AtomicUsize::new(layout.roots.len())),
            span: run_span(id, &layout.name),
            clock: state.is_timed().then(|| (Instant::now(), Mutex::default())),
            deadline: state.deadline(),
            ending: Ending::new(Completion {
                state,
                error: None,
                promise,
                accepted: None,
                guards: placement.guards,
            }),
            layout,
        };
        let count = run.layout.slots * run.layout.devices.len();
        let mut cells = Vec::from_iter((0..count).map(|_| Cell::default()));
        for node in (0..run.layout.nodes.len() as u32).filter(|_| count > 0) {
            run.each_use(node, |cell, size| {
                cells[cell].size = cells[cell].size.max(size);
                cells[cell].uses.fetch_add(1, Ordering::Relaxed);
            });
        }
        run.demands = Demands::new(&run.layout.devices, &cells);
        Self { cells, ..run }
    }

    #[inline]
    pub fn node(&self, node: u32) -> &Node {
        &self.layout.nodes[node as usize]
    }

    #[inline]
    pub(super) fn device_number(&self, node: u32) -> usize {
        self.node(node).replicas[usize::from(self.replicas[node as usize])].device
    }

    #[inline]
    pub fn device(&self, node: u32) -> &Arc<DeviceState> {
        &self.layout.devices[self.device_number(node)]
    }

    #[inline]
    pub fn function(&self, node: u32) -> &LoadedFunction {
        &self.node(node).replicas[usize::from(self.replicas[node as usize])].function
    }

    fn size_of(&self, value: u32) -> usize {
        self.layout.values[value as usize].size
    }

    fn cell_number(&self, value: u32, node: u32) -> usize {
        self.layout.values[value as usize].slot * self.layout.devices.len()
            + self.device_number(node)
    }

    /// The cell that holds `value` on the device of `node`.
    fn cell(&self, value: u32, node: u32) -> &Cell {
        &self.cells[self.cell_number(value, node)]
    }

    /// Gives `visit` the number of each cell that `node` reads or writes, and the bytes that it uses.
    #[inline]
    pub(super) fn each_use(&self, node: u32, mut visit: impl FnMut(usize, usize)) {
        for &value in self.node(node).inputs.iter().chain(&self.node(node).outputs) {
            let (here, size) = (self.cell_number(value, node), self.size_of(value));
            let produced =
                self.layout.values[value as usize].producer.map(|it| self.cell_number(value, it));
            produced
                .into_iter()
                .filter(|&produced| produced != here)
                .chain([here])
                .for_each(|cell| visit(cell, size));
        }
    }

    /// Its deadline, and the workers that watch it. A run with no node ends as it starts.
    pub(super) fn watched_deadline(&self) -> Option<(&WorkerPool, Deadline)> {
        let deadline = self.deadline.filter(|_| !self.replicas.is_empty())?;
        Some((&self.device(0).workers, (deadline, self.id.get())))
    }

    /// Counts the run as waiting, unless it is already. Returns `false` if its submit queue is full.
    pub(super) fn join_queue(&self) -> bool {
        let mut queued = self.queued.lock();
        if queued.is_none() && self.layout.submit_queue.join_queue() {
            *queued = Some(self.inner_span(|run| tracing::info_span!(parent: run, "queue")));
        }
        queued.is_some()
    }

    pub(super) fn leave_queue(&self) {
        let queued = self.queued.lock().take();
        queued.inspect(|_| self.layout.submit_queue.leave_queue());
    }

    /// Frees a cell's memory, if it has any.
    pub(super) fn free(&self, number: usize) {
        let (cell, devices) = (&self.cells[number], &self.layout.devices);
        let Some(buffer) = cell.buffer.write().take() else { return };
        drop(buffer);
        let admission = &devices[number % devices.len()].admission;
        admission.release(admission.footprint(cell.size.max(1)));
    }

    /// Frees the memory that the run still holds, and gives the state its buffers back. No node may
    /// be in flight.
    pub(super) fn finish(&self, state: &mut State) {
        self.watched_deadline().inspect(|(workers, deadline)| workers.deadlines.remove(*deadline));
        self.leave_queue();
        (0..self.cells.len()).for_each(|cell| self.free(cell));
        state.buffers().extend(self.ports.iter().filter_map(|port| port.write().take()));
    }

    /// Makes a child of the run's span, with that span's subscriber and not the current thread's.
    #[inline]
    pub(super) fn inner_span(&self, make: impl FnOnce(&Span) -> Span) -> Span {
        let with = |(_, subscriber): (&_, &_)| {
            tracing::dispatcher::with_default(subscriber, || make(&self.span))
        };
        self.span.with_subscriber(with).unwrap_or_else(Span::none)
    }
}

impl Caller for RunState {
    fn input(&self, node: u32, port: usize) -> Input<'_> {
        let value = self.node(node).inputs[port];
        let origin = match self.layout.values[value as usize].producer {
            Ok(producer) if self.device_number(producer) == self.device_number(node) => None,
            Ok(producer) => Some(Origin::Device(self.cell(value, producer))),
            Err(input) => Some(Origin::Input(&self.ports[input])),
        };
        Input { value, cell: self.cell(value, node), size: self.size_of(value), origin }
    }

    fn output(&self, node: u32, port: usize) -> Output<'_> {
        let value = self.node(node).outputs[port];
        Output {
            cell: self.cell(value, node),
            size: self.size_of(value),
            exports: &self.layout.values[value as usize].exports,
            ports: &self.ports,
        }
    }

    /// The error does not say which end of the copy is lost, so the pool of each is asked.
    #[cold]
    fn check_copy_for_loss(&self, node: u32, error: RuntimeError) -> RuntimeError {
        let values = self.node(node).inputs.iter().map(|&it| &self.layout.values[it as usize]);
        let ends = values.filter_map(|value| value.producer.ok()).chain([node]);
        ends.filter_map(|end| self.device(end).check_pool_for_loss()).last().unwrap_or(error)
    }

    #[cold]
    fn fail(&self, error: RuntimeError) {
        self.ending.fail(error);
    }
}
