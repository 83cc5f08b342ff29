//! The operations on a pool with several streams and threads.

use super::clocked::PAGE;
use crate::shadow::{
    input::{Fields, MAX_REQUEST, is_usable_alignment},
    settings::Controls,
};
use device_buddy::backend::BackendError;

/// The streams that a handle can be for: these, and after them the per-thread stream.
pub const SHARED_STREAMS: usize = 4;

/// The model's own thread, and two workers.
pub const THREADS: usize = 3;

/// An operation, the thread that does it, and the stream whose handle it uses.
#[derive(Debug)]
pub struct Step {
    pub op: Op,
    pub thread: usize,
    pub stream: usize,
    /// The thread does it while it ends, after the pool has seen it go. Another takes its place.
    pub is_last: bool,
}

/// Indices are taken modulo the number of things that there are to choose from.
#[derive(Debug)]
pub enum Op {
    Alloc {
        size: usize,
        align: usize,
    },
    /// Asks for about all that the limit leaves, once idle memory is returned.
    FillLimit {
        less: usize,
    },
    /// Allocates, drops, and allocates the same again.
    Cycle(usize),
    /// Launches work on a buffer, on its home stream or on the step's.
    Use {
        index: usize,
        at_home: bool,
    },
    Free {
        index: usize,
        how: Release,
    },
    /// A growable buffer takes each length in turn, is used at home and on `user`, and is dropped.
    Growable {
        lens: [usize; 3],
        user: usize,
    },
    DropHandle,
    Reserve(usize),
    Trim,
    FlushCache,
    SetControls(Controls),
    SetStalled {
        queue: usize,
        is_stalled: bool,
    },
    Advance {
        queue: usize,
        steps: u64,
    },
    /// Lets all the work so far end, unseen by the host.
    CatchUp,
    SetCapturing(bool),
    /// Fails `count` backend calls in a row, after letting `skip` pass.
    Fail {
        skip: u64,
        count: u64,
        error: BackendError,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Release {
    Drop,
    Call,
    AsRaw,
}

impl Step {
    pub fn decode(mut word: Fields, has_workers: bool) -> Self {
        let (code, who, stream) = (word.below(68), word.index(), word.below(SHARED_STREAMS + 2));
        let thread = if has_workers { who % THREADS } else { 0 };
        let size = |word: &mut Fields| word.size(PAGE).clamp(1, MAX_REQUEST);
        let op = match code {
            0..=16 => Op::Alloc {
                size: size(&mut word),
                align: Some(word.alignment(PAGE))
                    .filter(|&it| is_usable_alignment(it))
                    .unwrap_or(1),
            },
            17..=18 => Op::FillLimit { less: word.below(8) * PAGE / 4 },
            19..=20 => Op::Cycle(size(&mut word)),
            21..=30 => Op::Use { index: word.index(), at_home: word.below(4) == 1 },
            31..=47 => Op::Free {
                index: word.index(),
                how: match word.below(8) {
                    1 => Release::Call,
                    2 => Release::AsRaw,
                    _ => Release::Drop,
                },
            },
            48..=50 => Op::DropHandle,
            51 => Op::Reserve(size(&mut word)),
            52 => Op::Trim,
            53 => Op::FlushCache,
            54 => Op::SetControls(Controls::decode(&mut word, PAGE)),
            55..=56 => Op::SetStalled { queue: word.index(), is_stalled: word.below(2) == 1 },
            57..=59 => Op::Advance { queue: word.index(), steps: 1 + word.below(4) as u64 },
            60 => Op::CatchUp,
            61 => Op::SetCapturing(word.below(4) == 1),
            64..=67 => Op::Growable {
                lens: [(); 3].map(|()| word.below(32) * PAGE / 4),
                user: word.below(SHARED_STREAMS),
            },
            _ => Op::Fail {
                skip: word.below(8) as u64,
                count: [1, 1, 2, 8][word.below(4)],
                error: match word.below(4) {
                    0 => BackendError::OutOfMemory,
                    1 => BackendError::Capturing,
                    _ => BackendError::Call { call: "injected", code: 999 },
                },
            },
        };
        Self { op, thread, stream: stream.min(SHARED_STREAMS), is_last: thread > 0 && who >= 224 }
    }
}
