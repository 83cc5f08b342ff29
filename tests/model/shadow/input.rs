//! The one decoder: bytes to words, and words to numbers.

/// The bytes of one operation. A fixed width lets a shrinker or a fuzzer drop or move an operation
/// without changing the meaning of the rest.
pub const WORD: usize = 8;

/// The largest size and alignment that the crate accepts.
pub const MAX_REQUEST: usize = 1 << (usize::BITS - 2);

/// Bytes that are read from the front. Past their end they read as zeros.
pub struct Fields<'a>(&'a [u8]);

/// Two words of settings, and then one word for each operation.
pub fn split(bytes: &[u8]) -> (Fields<'_>, impl Iterator<Item = Fields<'_>>) {
    let (settings, operations) = bytes.split_at(bytes.len().min(2 * WORD));
    (Fields(settings), operations.chunks(WORD).map(Fields))
}

impl Fields<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A number below `bound`, which is at most 256.
    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    /// An index, for [`pick`].
    pub fn index(&mut self) -> usize {
        self.byte().into()
    }

    /// Three bytes: a size that is mostly within 64 `page`s, and often at the edge of a rounding.
    pub fn size(&mut self, page: usize) -> usize {
        let (class, high, low) = (self.below(32), self.index(), self.index());
        let near = |edge: usize| (edge + 1).saturating_sub([1, 0, 2, 64, 65, 66, 257, 1][low % 8]);
        match class {
            0..=3 => 1 + low,
            4..=8 => near(64 * (1 + high % 32)),
            9..=14 => near(page * (1 + high % 4)),
            15..=16 => near(page / 4 * (1 + high)),
            // These share a few bins, so that a bin's oldest block is often too small.
            17..=20 => 4 * page + page / 64 * (high % 16),
            21..=30 => 1 + (page << (class - 21)) / 1024 * (256 * high + low) / 1024,
            _ => [0, 0, 0, MAX_REQUEST - 64, MAX_REQUEST, MAX_REQUEST + 1, usize::MAX][low % 7],
        }
    }

    /// One byte: mostly a power of two up to four `page`s; at times the largest, or a bad one.
    pub fn alignment(&mut self, page: usize) -> usize {
        match self.index() {
            0..128 => 1,
            byte @ 128..250 => (4 * page) >> (byte % (page.ilog2() as usize - 2)),
            byte => [0, 3, 96, MAX_REQUEST, 2 * MAX_REQUEST, usize::MAX][byte - 250],
        }
    }
}

/// One of `items`, unless there are none.
pub fn pick<T>(items: impl IntoIterator<Item = T>, index: usize) -> Option<T> {
    let mut items = Vec::from_iter(items);
    let index = index.checked_rem(items.len())?;
    Some(items.swap_remove(index))
}

pub fn is_usable_alignment(align: usize) -> bool {
    align.is_power_of_two() && align <= MAX_REQUEST
}
