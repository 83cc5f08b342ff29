//! An operator's persistent memory, as each stream sees it.

use crate::{
    Error, Pool,
    backend::Backend,
    pool::{Ends, Guest},
};
use std::sync::Arc;

/// A program that makes a stream for each request must not pile them up here.
const STREAMS_REMEMBERED: usize = 32;

pub(super) type Shared<B> = Arc<Guest<B>>;

/// Each stream follows the preparation once. After that its runs read with no event and no wait.
pub(super) struct Prepared<B: Backend> {
    /// Of the preparation's device work.
    ends: Ends<B>,
    /// On the stream of the preparation.
    first: Shared<B>,
    /// On other streams, the latest last.
    others: Vec<Shared<B>>,
}

impl<B: Backend> Prepared<B> {
    /// The preparation's work has all been queued.
    pub fn new(memory: Guest<B>) -> Result<Self, Error> {
        Ok(Self { ends: memory.ends()?, first: Arc::new(memory), others: Vec::new() })
    }

    /// The memory at home on `stream`, and that of a forgotten stream, to be dropped outside any lock.
    pub fn on(&mut self, stream: &Pool<B>) -> Result<(Shared<B>, Option<Shared<B>>), Error> {
        if self.first.is_on(stream) {
            return Ok((Arc::clone(&self.first), None));
        }
        let memory = match self.others.iter().rposition(|memory| memory.is_on(stream)) {
            Some(index) => self.others.remove(index),
            None => Arc::new(self.first.visit(stream, &self.ends)?),
        };
        self.others.push(Arc::clone(&memory));
        Ok((memory, (self.others.len() > STREAMS_REMEMBERED).then(|| self.others.remove(0))))
    }
}
