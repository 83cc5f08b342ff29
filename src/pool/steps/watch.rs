//! Noting when the buffers of one step come and go.

use crate::{plan::Planner, pool::core::Request, sync::Mutex};
use std::sync::Arc;

/// A step's requests, in order. Time counts requests.
#[derive(Default)]
pub(crate) struct Course(pub(super) Vec<Lifetime>);

pub(super) struct Lifetime {
    pub request: Request,
    /// How many requests had been made when it was freed. `None` if it outlived the step.
    pub end: Option<u32>,
}

impl Course {
    /// The request's number. What lies past the planner's limit is left out.
    pub(super) fn start(&mut self, request: Request) -> Option<usize> {
        let index = self.0.len();
        (index < Planner::MAX_ITEMS).then(|| {
            self.0.push(Lifetime { request, end: None });
            index
        })
    }

    /// The same for a step that is read rather than watched.
    #[cfg(feature = "trace")]
    #[track_caller]
    pub fn allocate(&mut self, size: usize) -> Option<usize> {
        let request = Request { size, align: 1, site: std::panic::Location::caller() };
        (1..=crate::arena::MAX_REQUEST).contains(&size).then(|| self.start(request)).flatten()
    }

    pub fn free(&mut self, index: usize) {
        let now = self.0.len() as u32;
        if let Some(lifetime) = self.0.get_mut(index) {
            lifetime.end = Some(now);
        }
    }
}

/// `None` once the step is over.
#[derive(Clone)]
pub(in crate::pool) struct Watch(Arc<Mutex<Option<Course>>>);

/// Stays with a watched buffer until it is freed.
pub(in crate::pool) struct Watched(Watch, usize);

impl Watch {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Course::default()))))
    }

    pub fn start(&self, request: Request) -> Option<Watched> {
        let index = self.0.lock().as_mut()?.start(request)?;
        Some(Watched(self.clone(), index))
    }

    pub(super) fn finish(&self) -> Course {
        self.0.lock().take().unwrap_or_default()
    }
}

impl Watched {
    pub fn end(&self) {
        if let Some(course) = &mut *self.0.0.lock() {
            course.free(self.1);
        }
    }
}
