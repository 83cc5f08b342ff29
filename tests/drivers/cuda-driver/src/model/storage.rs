//! Physical memory, apart from the addresses that lead to it.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::contents::Contents;
use super::history::History;
use crate::os::PinnedBlock;

/// What every byte of new memory holds, so that nothing passes by assuming zeros.
pub const FRESH_BYTE: u8 = 0xA5;

enum Bytes {
    Device(Contents),
    Pinned(PinnedBlock),
}

pub struct Memory {
    bytes: Bytes,
    pub history: History,
}

/// Shared with queued work, which therefore stays harmless after a premature free.
#[derive(Clone)]
pub struct Storage(Arc<Mutex<Memory>>);

impl Storage {
    fn new(bytes: Bytes) -> Self {
        Self(Arc::new(Mutex::new(Memory { bytes, history: History::default() })))
    }

    pub fn device(len: usize) -> Self {
        Self::new(Bytes::Device(Contents::filled(FRESH_BYTE, len)))
    }

    pub fn pinned(block: PinnedBlock) -> Self {
        Self::new(Bytes::Pinned(block))
    }

    pub fn lock(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The part of an access that falls in one allocation or mapping.
#[derive(Clone)]
pub struct Piece {
    /// The address at which the access sees the storage's first byte.
    pub base: usize,
    /// The serial of the allocation or mapping, which tells it from a later one at `base`.
    pub region: usize,
    pub storage: Storage,
    pub range: Range<usize>,
}

impl Piece {
    pub fn overlaps(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage.0, &other.storage.0)
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

/// The pieces' bytes, end to end.
pub fn gather(pieces: &[Piece]) -> Contents {
    let mut all = Contents::filled(0, pieces.iter().map(|piece| piece.range.len()).sum());
    let mut at = 0;
    for Piece { storage, range, .. } in pieces {
        match &storage.lock().bytes {
            Bytes::Device(contents) => all.copy_from(at, contents, range.clone()),
            Bytes::Pinned(block) => {
                all.copy_from(at, &Contents::from_vec(block.read(range.clone())), 0..range.len());
            }
        }
        at += range.len();
    }
    all
}

/// Spreads `source` over the pieces, in order.
pub fn scatter(source: &Contents, pieces: &[Piece]) {
    let mut at = 0;
    for Piece { storage, range, .. } in pieces {
        let part = at..at + range.len();
        at = part.end;
        match &mut storage.lock().bytes {
            Bytes::Device(contents) => contents.copy_from(range.start, source, part),
            Bytes::Pinned(block) => block.write(range.start, &source.read(part)),
        }
    }
}
