//! Fencing the legacy stream without using it.
//!
//! The pool fences any of its streams whenever it looks for idle memory. But any call on the legacy stream invalidates a
//! capture of a blocking stream, and one may begin right after the pool has asked.

use super::{
    event::{Event, EventCache},
    stream::Proxy,
};
use crate::backend::BackendError;
use once_cell::race::OnceBox;
use std::sync::Arc;

/// A blocking stream with no work of its own. CUDA orders each call on it after the legacy stream's work.
#[derive(Debug, Default)]
pub struct LegacyFollower(OnceBox<Proxy>);

impl LegacyFollower {
    /// An event after the legacy stream's work so far, or `None` if that has ended.
    pub fn fence(&self, cache: &Arc<EventCache>) -> Result<Option<Event>, BackendError> {
        let proxy = self.0.get_or_try_init(|| Proxy::blocking(cache).map(Box::new))?;
        let end = proxy.stream().record_new(cache)?;
        Ok((!end.raw().has_passed()?).then_some(end))
    }
}
