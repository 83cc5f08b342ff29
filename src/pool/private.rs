//! Handles for graph capture, whose blocks no other request gets while the graph exists.

use super::{
    Error, Pool,
    streams::{Lane, Role},
};
use crate::{
    backend::{Backend, Keeper},
    sync::Mutex,
};
use std::{ptr::NonNull, sync::Arc};

impl<B: Backend> Pool<B> {
    /// The stream that this handle allocates for on the calling thread, as a handle of its own.
    pub(crate) fn resolved(&self) -> Result<Self, Error> {
        let lane = match (&self.lane.role, self.backend().stream_of_this_thread(&self.lane.stream))
        {
            (Role::Private { parent, .. }, _) => Arc::clone(parent),
            (_, Some(own)) => self.lane.pool.shared_lane(own, Role::Ordinary)?,
            _ => Arc::clone(&self.lane),
        };
        Ok(self.with_lane(lane))
    }

    /// A handle with a new lane that draws on this one's. `stream` is the same queue.
    pub(crate) fn private(&self, stream: B::Stream) -> Self {
        let role = Role::Private { parent: Arc::clone(&self.lane), keeper: Mutex::default() };
        let Lane { pool, stream_id, .. } = &*self.lane;
        let lane = self.core().state.lock().add_lane(pool, stream, *stream_id, role);
        self.with_lane(lane)
    }

    /// Runs `record`, during which alone a private handle allocates: launches overwrite its free
    /// blocks. It also takes the requests that this thread makes of its parent.
    pub(crate) fn while_capturing<R>(&self, keeper: &Arc<Keeper>, record: impl FnOnce() -> R) -> R {
        let local = self.lane.pool.local();
        // SAFETY: `self` keeps the lane until `_open` has put back the one before.
        let before = local.and_then(|local| unsafe { local.redirect(Some((&*self.lane).into())) });
        self.lane.set_graph(Some(Arc::clone(keeper)));
        let _open = Open { lane: &self.lane, before };
        record()
    }
}

struct Open<'a, B: Backend> {
    lane: &'a Lane<B>,
    before: Option<NonNull<Lane<B>>>,
}

impl<B: Backend> Drop for Open<'_, B> {
    fn drop(&mut self) {
        self.lane.set_graph(None);
        // SAFETY: that lane's capture encloses this one.
        _ = self.lane.pool.local().map(|local| unsafe { local.redirect(self.before) });
    }
}

impl<B: Backend> Lane<B> {
    fn set_graph(&self, graph: Option<Arc<Keeper>>) {
        if let Role::Private { keeper, .. } = &self.role {
            *keeper.lock() = graph;
        }
    }
}
