//! The graphs that use a buffer.

use super::{Access, Usage};
use crate::backend::{
    Keeper,
    cuda::{CudaQueue, Launches, stream::Stream},
};
use std::sync::{Arc, atomic::Ordering::Relaxed};

#[derive(Clone, Debug)]
pub struct GraphUse {
    pub launches: Arc<Launches>,
    pub has_written: bool,
    /// The graph is launched on the buffer's home stream.
    pub is_at_home: bool,
    /// Not so for a buffer of the graph's own pool, whose block stays the graph's anyway.
    is_kept: bool,
}

impl Usage {
    pub(super) fn graphs(&self) -> Vec<GraphUse> {
        self.0.get().map_or_else(Vec::new, |uses| uses.graphs.lock().clone())
    }

    /// Makes each launch of a graph count as a use.
    pub(crate) fn join_graph(
        &self,
        launches: &Arc<Launches>,
        home: Option<&CudaQueue>,
        access: Access,
        is_kept: bool,
    ) {
        let (stream, writes) = (launches.queue.stream, access == Access::Write);
        if let Some(home) = home.filter(|home| home.stream != stream) {
            launches.follow_stream(home);
            home.graph_pool.as_deref().inspect(|pool| launches.precede_all(pool));
        }
        let visits = self.visits().filter(|visit| writes || visit.has_written.load(Relaxed));
        visits.for_each(|visit| launches.follow_once(&visit.end));

        let mut graphs = self.uses().graphs.lock();
        graphs.retain(|graph| !graph.launches.are_over());
        for other in graphs.iter().filter(|other| other.conflicts(stream, access)) {
            launches.alternate_with(&other.launches);
        }
        match graphs.iter_mut().find(|graph| Arc::ptr_eq(&graph.launches, launches)) {
            Some(known) => {
                known.has_written |= writes;
                known.is_kept |= is_kept;
            }
            None => graphs.push(GraphUse {
                launches: Arc::clone(launches),
                has_written: writes,
                is_at_home: home.is_some_and(|home| home.stream == stream),
                is_kept,
            }),
        }
    }

    pub(crate) fn keeper(&self) -> Option<Arc<Keeper>> {
        self.graphs().iter().filter(|graph| graph.is_kept).find_map(|it| it.launches.keeper())
    }
}

impl GraphUse {
    /// Whether its launches and this use need more order than one stream gives.
    pub fn conflicts(&self, stream: Stream, access: Access) -> bool {
        self.launches.queue.stream != stream && (self.has_written || access == Access::Write)
    }
}
