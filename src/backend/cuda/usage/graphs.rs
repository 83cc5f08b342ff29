//! The graphs that use a buffer.

use super::{Access, Operand, Usage, Uses};
use crate::backend::{
    BackendError, Keeper,
    cuda::{
        CudaQueue, Launches,
        capture::{Capture, Graph},
        event::EventCache,
        fence::Fence,
        foreign::{ForeignGraph, Inbox},
        marker::Marker,
        stream::Stream,
    },
};
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct GraphUses {
    pools: Vec<PoolGraphUse>,
    foreign: Vec<ForeignGraphUse>,
}

#[derive(Clone, Debug)]
struct PoolGraphUse {
    launches: Arc<Launches>,
    access: Access,
    /// The graph is launched on the buffer's home stream.
    is_at_home: bool,
    /// Not so for a buffer of the graph's own pool, whose block stays the graph's anyway.
    is_kept: bool,
}

#[derive(Clone, Debug)]
struct ForeignGraphUse {
    graph: Arc<ForeignGraph>,
    access: Access,
    /// The host has waited for the earlier uses that this conflicts with.
    waited: Option<Access>,
    /// Its launches are not seen, so all work on these streams stands for them.
    streams: Vec<CudaQueue>,
}

fn conflict(one: Access, other: Access) -> bool {
    one.max(other) == Access::Write
}

impl GraphUses {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.foreign.is_empty()
    }

    /// The pools' graphs whose launches and this use need more order than one stream gives.
    pub fn conflicting(&self, stream: Stream, access: Access) -> impl Iterator<Item = &Launches> {
        let conflicting = self.pools.iter().filter(move |it| conflict(it.access, access));
        conflicting.map(|it| &*it.launches).filter(move |it| it.queue.stream != stream)
    }

    /// Runs `follow` for each stream that may have a conflicting launch of a foreign graph. One that is
    /// being captured cannot be marked, and that must not make the buffer unusable.
    fn each_foreign_stream(
        &self,
        access: Access,
        mut follow: impl FnMut(&CudaQueue) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        let conflicting = self.foreign.iter().filter(|it| conflict(it.access, access));
        conflicting.flat_map(|it| &it.streams).try_for_each(|queue| match follow(queue) {
            Err(BackendError::Capturing) => Ok(()),
            outcome => outcome,
        })
    }

    /// Makes later work on `stream` follow the launches that `access` conflicts with.
    pub fn precede(&self, stream: Stream, access: Access) -> Result<(), BackendError> {
        self.conflicting(stream, access).try_for_each(|launches| launches.end.precede(stream))?;
        self.each_foreign_stream(access, |queue| queue.precede(stream))
    }

    pub fn add_fences(
        &self,
        access: Access,
        fences: &mut Vec<(u64, Fence)>,
    ) -> Result<(), BackendError> {
        let elsewhere =
            self.pools.iter().filter(|it| !it.is_at_home && conflict(it.access, access));
        fences.extend(
            elsewhere.map(|it| (it.launches.queue.stream.id(), Fence::after(&it.launches.end))),
        );
        self.each_foreign_stream(access, |queue| {
            queue.mark().map(|event| fences.push((queue.stream.id(), Fence::at(event))))
        })
    }
}

impl Uses {
    /// A copy, so that no driver call is made under the lock.
    pub fn live_graphs(&self) -> GraphUses {
        let mut graphs = self.graphs.lock();
        graphs.foreign.retain(|it| !it.graph.is_gone());
        graphs.clone()
    }
}

impl Usage {
    pub(in crate::backend::cuda) fn keeper(&self, inbox: &Arc<Inbox>) -> Option<Arc<Keeper>> {
        let GraphUses { pools, foreign } = self.uses.get()?.live_graphs();
        let of_a_pool = pools.iter().filter(|it| it.is_kept).find_map(|it| it.launches.keeper());
        of_a_pool.or_else(|| foreign.iter().find_map(|it| it.graph.keeper(inbox)))
    }
}

impl Operand<'_> {
    /// Makes each launch of a pool's graph count as this use.
    pub(crate) fn join_pool_graph(&self, launches: &Arc<Launches>, is_kept: bool) {
        let (uses, stream) = (self.usage.uses.get_or_default(), launches.queue.stream);
        if let Some(home) = self.home.filter(|home| home.stream != stream) {
            launches.follow_stream(home);
            home.graph_pool.as_deref().inspect(|pool| launches.precede_all(pool));
        }
        uses.streams.conflicting(self.access, None).for_each(|it| launches.follow_once(&it.marker));
        uses.followed.lock().clear();

        let mut graphs = uses.graphs.lock();
        graphs.pools.retain(|graph| !graph.launches.are_over());
        graphs.conflicting(stream, self.access).for_each(|other| launches.alternate_with(other));
        match graphs.pools.iter_mut().find(|graph| Arc::ptr_eq(&graph.launches, launches)) {
            Some(known) => {
                known.access = known.access.max(self.access);
                known.is_kept |= is_kept;
            }
            None => graphs.pools.push(PoolGraphUse {
                launches: Arc::clone(launches),
                access: self.access,
                is_at_home: self.home.is_some_and(|home| home.stream == stream),
                is_kept,
            }),
        }
    }

    /// Runs `change` on the buffer's entry for `graph`, which is added if need be.
    fn in_foreign_graph<T>(
        &self,
        graph: &Arc<ForeignGraph>,
        events: &Arc<EventCache>,
        change: impl FnOnce(&mut ForeignGraphUse) -> T,
    ) -> T {
        let uses = self.usage.uses.get_or_default();
        uses.followed.lock().clear();
        let foreign = &mut uses.graphs.lock().foreign;
        let at =
            foreign.iter().rposition(|it| Arc::ptr_eq(&it.graph, graph)).unwrap_or_else(|| {
                foreign.retain(|it| !it.graph.is_gone());
                let (streams, graph) = (graph.streams(events), Arc::clone(graph));
                foreign.push(ForeignGraphUse { graph, access: self.access, waited: None, streams });
                foreign.len() - 1
            });
        foreign[at].access = foreign[at].access.max(self.access);
        change(&mut foreign[at])
    }

    /// Has `graph` keep the buffer. `events` is of the graph's context.
    pub(in crate::backend::cuda) fn keep_for(&self, graph: &Graph, events: &Arc<EventCache>) {
        match graph {
            Graph::Pool(launches) => self.join_pool_graph(launches, true),
            Graph::Foreign(graph) => self.in_foreign_graph(graph, events, |_| ()),
        }
    }

    /// Has a foreign graph keep the buffer, and waits for the buffer's earlier uses: nothing else could
    /// order them before launches that the pool does not see.
    pub(super) fn join_foreign_graph(
        &self,
        graph: &Arc<ForeignGraph>,
        capture: Capture,
        events: &Arc<EventCache>,
    ) -> Result<(), BackendError> {
        if self.in_foreign_graph(graph, events, |it| it.waited >= Some(self.access)) {
            return Ok(());
        }
        let wait_for = |queue: &CudaQueue| match queue.mark() {
            // A stream of this capture, or one that it implicitly follows, precedes its launches.
            Err(BackendError::Capturing)
                if Capture::of(queue.stream)?.is_none_or(|it| it.id == capture.id) =>
            {
                Ok(())
            }
            event => event?.synchronize(),
        };
        self.home.map_or(Ok(()), wait_for)?;
        let uses = self.usage.uses.get_or_default();
        let graphs = uses.live_graphs();
        let launches = graphs.pools.iter().filter(|it| conflict(it.access, self.access));
        let markers = uses.streams.conflicting(self.access, None).map(|it| &it.marker);
        for marker in markers.chain(launches.map(|it| &it.launches.end)) {
            match &**marker {
                Marker::Stream(queue) => wait_for(queue),
                marker => marker.with_event(|event| event.synchronize()),
            }?;
        }
        self.in_foreign_graph(graph, events, |it| it.waited = it.waited.max(Some(self.access)));
        Ok(())
    }
}
