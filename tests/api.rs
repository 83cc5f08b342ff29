//! What users rely on without saying so: types that cross threads, and errors that `?` can box.

use device_buddy::{backend::*, plan::*, workspace::*, *};
use std::hash::Hash;

macro_rules! assert_all {
    ([$($bounds:tt)+]: $($name:ty),+ $(,)?) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$name>();)+
    }};
}

fn shareable_on<B: Backend>() {
    assert_all!([Send + Sync + Clone]: Pool<B>, Budget<B>, SharedBuffer<f32, B>, Manager<B>);
    assert_all!([Send + Sync]: Buffer<f32, B>, Uninit<f32, B>, Growable<f32, B>, Steps<B>);
    assert_all!([Send + Sync]: View<'_, f32, B>, ViewMut<'_, f32, B>, PoolBuilder<B>, Workspace<B>);
    assert_all!([Send]: Lease<B>, Scratch<B>);
}

#[test]
fn handles_and_buffers_cross_threads() {
    shareable_on::<Host>();
    assert_all!([Send + Sync]: Arena, Block, Planner, Plan);
    #[cfg(feature = "cuda")]
    assert_all!([Send + Sync]: interop::cudarc::Graph, interop::cudarc::GraphPool);
    #[cfg(feature = "wgpu")]
    assert_all!([Send]: interop::wgpu::CommandScope<'_>);
    #[cfg(feature = "trace")]
    assert_all!([Send + Sync + Clone]: trace::Recorder, trace::Report);
    #[cfg(feature = "runtime")]
    {
        use runtime::*;
        assert_all!([Send + Sync + Clone]: DeviceManager<Host>, Executor, Graph);
        assert_all!([Send]: State, Run<()>, Pending<()>, Network, Function);
    }
}

#[test]
fn errors_can_be_boxed_and_sent() {
    macro_rules! errors {
        ($($name:ty),+) => { assert_all!([std::error::Error + Send + Sync + 'static]: $($name),+) };
    }
    errors!(Error, OutOfMemory, Misuse, Corruption, CastError<Buffer<u8>>, BackendError);
    errors!(ArenaError, PlanError, Violation, WorkspaceError);
    #[cfg(feature = "wgpu")]
    errors!(interop::wgpu::ScopeError);
    #[cfg(feature = "trace")]
    errors!(trace::TraceError, trace::ReplayError);
    #[cfg(feature = "runtime")]
    errors!(runtime::RuntimeError, runtime::Refused<()>);
}

#[test]
fn kinds_of_failure_can_be_counted_in_a_map() {
    assert_all!([Copy + Eq + Hash]: Reason, Shortage, MisuseKind, Fault, BadFree, Refusal);
}

#[cfg(feature = "trace")]
#[test]
fn a_cause_is_in_the_message_or_the_source_but_not_both() {
    let cause = || std::io::Error::other("the disk is full");
    let errors: [Box<dyn std::error::Error>; 2] =
        [trace::TraceFault::from(cause()).into(), trace::ReplayError::from(cause()).into()];
    for error in errors {
        let chain = std::iter::successors(Some(&*error), |error| error.source());
        assert_eq!(chain.filter(|error| error.to_string().contains("is full")).count(), 1);
    }
}
