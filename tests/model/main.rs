//! Random operations against shadow models. Each property is checked after every step.
//!
//! **`Arena`**, over several chunks of any size:
//! - Blocks are aligned and never overlap, and `blocks()` is exactly the model's list.
//! - A request is refused only if no gap can hold it; `largest_free_block` is exact.
//! - Stale and foreign handles are refused, and only wholly free chunks can be removed.
//!
//! **`Pool`**, with inline descriptors (`Host`) and with the slab (`Sim`), in both growth modes,
//! under random settings, stalls and backend failures, with thread caches and without, with small
//! requests kept apart or not, and with changing reuse and bypass controls:
//! - Blocks are aligned and never overlap, contents survive, and `blocks()` is the model's list.
//! - Every statistic is the model's. Reserved bytes are the backend's, and never pass the limit.
//! - The pool does not grow while a free block in the request's pool, small or large, holds it.
//! - The cache takes exactly the blocks that it should, and serves the latest again with no call.
//! - It is out of memory only if returning every wholly free mapping would not have helped.
//! - Nothing is unmapped under a live block, and without pressure or a trim only what moves to or from a growable buffer.
//! - `trim` returns all that can be returned, `trim_to` no more than it must, and a free never blocks.
//! - A limit is refused only if it is below what cannot be returned.
//! - A growable buffer keeps its address and contents, gains zeros, and holds only the pages of its capacity.
//! - `free_raw` refuses every bad address, for the right reason.
//! - The last buffer or clone returns everything, unless device work could not be ordered.
//!
//! **Several stalled streams** and threads, with per-thread streams, against vector clocks:
//! - Bytes reach a stream only after all earlier work on them, and the backend only once the host
//!   has seen that work end, a growable buffer's too. None go back during a capture, from under a
//!   live block, or for a request that had room to grow.
//! - What is freed at home is reusable there with no call; what others are done with, before growth.
//! - Nothing is stranded: a refusal means that neither merging nor returning memory would help.
//! - The host blocks only for a trim, to make room, or to keep huge blocks from piling up.
//! - A trim lets go of every stream that has no handle, buffer or thread.
//!
//! **A repeated workload** on a range takes the same addresses and makes no backend call, apart
//! from the requests that thread caches serve.
//!
//! **Damaged inline descriptors** are reported once and never handed out again; no intact block is
//! reported, no payload changes, and no request fails for it.
//!
//! Set `QUICKCHECK_TESTS` for more cases. The fuzz targets run the same models.

mod regressions;
mod script;
mod shadow;

use device_buddy::{
    Growth,
    backend::{Host, Sim},
};
use script::for_all;
use shadow::{arena, corruption, pool, repeat, streams};

#[test]
fn an_arena_matches_its_model() {
    for_all(1, 150, |script| arena::run(&script.0));
}

#[test]
fn a_host_range_matches_its_model() {
    for_all(2, 100, |script| pool::run::<Host>(Growth::Range, &script.0));
}

#[test]
fn host_chunks_match_their_model() {
    for_all(3, 100, |script| pool::run::<Host>(Growth::Chunks, &script.0));
}

#[test]
fn a_device_range_matches_its_model() {
    for_all(4, 150, |script| pool::run::<Sim>(Growth::Range, &script.0));
}

#[test]
fn device_chunks_match_their_model() {
    for_all(5, 100, |script| pool::run::<Sim>(Growth::Chunks, &script.0));
}

#[test]
fn streams_share_a_range_in_order() {
    for_all(10, 150, |script| streams::run(Growth::Range, &script.0));
}

#[test]
fn streams_share_chunks_in_order() {
    for_all(11, 150, |script| streams::run(Growth::Chunks, &script.0));
}

#[test]
fn a_repeated_workload_makes_no_backend_call() {
    for_all(6, 500, |script| repeat::run::<Sim>(&script.0));
    for_all(7, 500, |script| repeat::run::<Host>(&script.0));
}

#[test]
fn damage_in_a_range_is_reported_and_contained() {
    for_all(8, 100, |script| corruption::run(Growth::Range, &script.0));
}

#[test]
fn damage_in_chunks_is_reported_and_contained() {
    for_all(9, 100, |script| corruption::run(Growth::Chunks, &script.0));
}
