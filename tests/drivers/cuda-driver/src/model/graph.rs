//! Graphs, their executable forms, and launches.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::access::Operation;
use super::timeline::{Clock, Kind, QueueId};
use super::{Driver, next_serial};
use crate::status::{Code, Outcome, misuse, require};

const AUTO_FREE: u64 = 1;
const DEVICE_LAUNCH: u64 = 4;
const NODE_PRIORITY: u64 = 8;

pub enum Task {
    /// Does nothing, but makes a stream that entered a capture need joining even with no work.
    Fork,
    Run(Operation),
    /// Waits for whatever this event stands for at launch.
    WaitFor(usize),
}

pub struct Node {
    /// The stream that it was captured from, which may be gone.
    pub stream: QueueId,
    pub device: usize,
    /// The nodes that it follows. A tick is a position in the graph, counting from 1.
    pub after: Clock,
    pub task: Task,
}

pub type Graph = Arc<[Node]>;

pub struct Executable {
    pub device: usize,
    graph: Graph,
    /// A queue for each captured stream, so that branches stay unordered and can race.
    branches: BTreeMap<QueueId, QueueId>,
    /// The end of the latest launch, which the next one follows on any stream.
    launched: Clock,
}

impl Driver {
    /// Needs no current context, and cudarc binds none.
    pub fn destroy_graph(&mut self, graph: usize) -> Outcome {
        self.graph(graph)?;
        self.graphs.remove(&graph);
        Ok(())
    }

    pub fn instantiate(&mut self, graph: usize, flags: u64) -> Outcome<usize> {
        let device = self.current_device()?;
        let (source, graph) = (graph, self.graph(graph)?);
        require!(
            matches!(flags & !NODE_PRIORITY, 0 | AUTO_FREE | DEVICE_LAUNCH),
            "flags {flags:#x} are not valid for instantiation"
        );
        let mut branches = BTreeMap::new();
        for node in graph.iter() {
            let open = || self.timeline.open(node.device, Kind::GraphBranch);
            branches.entry(node.stream).or_insert_with(open);
        }
        let (handle, launched) = (next_serial(), Clock::default());
        self.user_objects.share(source, handle);
        self.executables.insert(handle, Executable { device, graph, branches, launched });
        Ok(handle)
    }

    /// Needs no current context, and leaves launches pending.
    pub fn destroy_executable(&mut self, handle: usize) -> Outcome {
        self.executable(handle)?;
        self.remove_executable(handle);
        Ok(())
    }

    pub(super) fn remove_executable(&mut self, handle: usize) {
        let executable = self.executables.remove(&handle).expect("the caller found it");
        executable.branches.into_values().for_each(|branch| self.timeline.close(branch));
    }

    /// Runs nothing. Takes no part in the order of launches, so that it cannot hide a race.
    pub fn upload_graph(&mut self, handle: usize, stream: usize) -> Outcome {
        self.launch_queue(stream)?;
        self.executable(handle).map(drop)
    }

    pub fn launch_graph(&mut self, handle: usize, stream: usize) -> Outcome {
        let queue = self.launch_queue(stream)?;
        let executable = self.executable(handle)?;
        let (graph, branches) = (executable.graph.clone(), executable.branches.clone());
        let mut start = executable.launched.clone();
        // Every node is checked before any is queued, so that a refused launch has no effect.
        let waits = graph.iter().map(|node| self.check_node(node)).collect::<Outcome<Vec<_>>>()?;

        start.join(&self.timeline.mark(queue));
        let mut ends = Vec::<Clock>::new();
        for (node, (mut after, operation)) in graph.iter().zip(waits) {
            let branch = branches[&node.stream];
            after.join(&start);
            node.after.stamps().for_each(|earlier| after.join(&ends[earlier.tick as usize - 1]));
            self.timeline.wait(branch, &after);
            if let Some(operation) = &operation {
                self.submit(branch, operation);
            }
            ends.push(self.timeline.mark(branch));
        }
        let mut end = start;
        ends.iter().for_each(|clock| end.join(clock));
        self.timeline.wait(queue, &end);
        self.user_objects.note_launch(handle, &end);
        self.executable(handle)?.launched = self.timeline.mark(queue);
        Ok(())
    }

    /// Checks that a node can still run, and returns what it waits for outside the graph, and its work.
    fn check_node(&mut self, node: &Node) -> Outcome<(Clock, Option<Operation>)> {
        Ok(match &node.task {
            Task::Fork => (Clock::default(), None),
            Task::Run(operation) => (Clock::default(), Some(self.resolve_captured(operation)?)),
            Task::WaitFor(event) => (self.uncaptured_clock(*event)?, None),
        })
    }

    fn launch_queue(&mut self, stream: usize) -> Outcome<QueueId> {
        let queue = self.queue(stream)?;
        self.forbid_in_capture(queue, Code::CAPTURE_UNSUPPORTED, "cannot take a graph")?;
        Ok(queue)
    }

    fn graph(&self, graph: usize) -> Outcome<Graph> {
        let unknown = || misuse(Code::INVALID_VALUE, format!("{graph:#x} is not a live graph"));
        self.graphs.get(&graph).cloned().ok_or_else(unknown)
    }

    fn executable(&mut self, handle: usize) -> Outcome<&mut Executable> {
        self.executables.get_mut(&handle).ok_or_else(|| {
            misuse(Code::INVALID_VALUE, format!("{handle:#x} is not a live executable graph"))
        })
    }
}
