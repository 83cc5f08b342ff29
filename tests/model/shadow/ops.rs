//! The operations on a pool and its backend.

use super::{input::Fields, settings::Controls};
use device_buddy::backend::BackendError;

/// Indices are taken modulo the number of things that there are to choose from.
#[derive(Clone, Debug)]
pub enum Op {
    Alloc {
        size: usize,
        align: usize,
    },
    /// Asks for about all of one free block, where an off-by-one would show.
    Fill {
        gap: usize,
        excess: isize,
    },
    /// Asks again for the size that was freed last, or a little less, as a cache would like.
    Again {
        less: usize,
    },
    /// Asks for about all that the limit leaves, once idle memory is returned.
    FillLimit {
        less: usize,
    },
    /// By dropping, or by a call that reports.
    Free {
        index: usize,
        reports: bool,
    },
    IntoRaw(usize),
    FreeRaw(Address),
    Reserve(usize),
    Trim,
    TrimTo(Level),
    /// With `None`, takes the limit away.
    SetLimit(Option<Level>),
    AllocGrowable {
        max_len: usize,
    },
    /// `len` is taken modulo a little more than the buffer's greatest.
    Resize {
        index: usize,
        len: usize,
    },
    FlushCache,
    SetControls(Controls),
    ResetPeaks,
    Stall,
    Resume,
    /// Fails `count` backend calls in a row, after letting `skip` pass.
    Fail {
        skip: u64,
        count: u64,
        error: BackendError,
    },
    /// Frees a buffer, or makes it raw, while the backend cannot order the work on it.
    LoseUses {
        index: usize,
        into_raw: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Address {
    /// Some bytes from the payload of a block, free or not.
    Near {
        block: usize,
        offset: isize,
    },
    /// One that was freed earlier.
    Freed(usize),
    Exactly(usize),
}

/// A number of reserved bytes.
#[derive(Clone, Copy, Debug)]
pub enum Level {
    BelowReserved(usize),
    /// Around what cannot be returned, where an off-by-one would show.
    NearPinned(isize),
    AbovePinned(usize),
}

impl Level {
    fn decode(word: &mut Fields, page: usize) -> Self {
        match word.below(4) {
            0 => Self::BelowReserved(word.size(page)),
            1 => Self::NearPinned(word.below(3) as isize - 1),
            _ => Self::AbovePinned(word.size(page)),
        }
    }
}

impl Op {
    pub fn decode(mut word: Fields, page: usize) -> Self {
        match word.below(80) {
            0..=16 => Self::Alloc { size: word.size(page), align: word.alignment(page) },
            17..=19 => Self::Again { less: word.below(4) * word.index() },
            20..=22 => Self::Fill { gap: word.index(), excess: word.below(3) as isize - 1 },
            23..=24 => Self::FillLimit { less: word.below(8) * page / 4 },
            25..=41 => Self::Free { index: word.index(), reports: word.below(4) == 1 },
            42 => Self::FlushCache,
            43 => Self::SetControls(Controls::decode(&mut word, page)),
            44..=46 => Self::IntoRaw(word.index()),
            47..=49 => Self::FreeRaw(match word.below(8) {
                0..=3 => Address::Near {
                    block: word.index(),
                    offset: [0, 0, 1, -1, 64, -64, -65, 256][word.below(8)],
                },
                4..=6 => Address::Freed(word.index()),
                _ => Address::Exactly([0, 1, 4096, usize::MAX][word.below(4)]),
            }),
            50..=51 => Self::Reserve(word.size(page)),
            52..=54 => Self::Trim,
            55 => Self::ResetPeaks,
            56..=57 => Self::Stall,
            58 => Self::Resume,
            64..=65 => Self::TrimTo(Level::decode(&mut word, page)),
            66..=68 => Self::SetLimit((word.below(4) > 0).then(|| Level::decode(&mut word, page))),
            69..=71 => Self::AllocGrowable { max_len: word.size(page) },
            72..=79 => Self::Resize { index: word.index(), len: word.size(page) },
            63 if word.below(8) == 0 => {
                Self::LoseUses { index: word.index(), into_raw: word.below(2) == 1 }
            }
            _ => Self::Fail {
                skip: word.below(6) as u64,
                count: [1, 1, 2, 8][word.below(4)],
                error: match word.below(2) {
                    0 => BackendError::OutOfMemory,
                    _ => BackendError::Call { call: "injected", code: 999 },
                },
            },
        }
    }
}
