//! A buffer of which only the two ends are written, so that checking it touches little memory.

use super::{Uninit, ViewMut, extent::Extent};
use crate::{
    backend::{Backend, StoreChoice},
    pool::{Error, observer::unique_address},
};

/// Sixteen bytes to put at each end. A buffer too short for both gets what fits.
pub(crate) type Mark = [u8; 16];

pub(crate) struct Marked<B: Backend> {
    pub buffer: Uninit<u8, B>,
    mark: Mark,
}

impl<B: Backend> Marked<B> {
    pub fn new(buffer: Uninit<u8, B>, mark: Mark) -> Result<Self, Error> {
        let mut marked = Self { buffer, mark };
        for end in marked.ends() {
            let len = end.len();
            end.upload(&mark[..len])?;
        }
        Ok(marked)
    }

    fn ends(&mut self) -> [ViewMut<'_, u8, B>; 2] {
        let Extent { address, len, .. } = self.buffer.extent;
        let front = len.min(size_of::<Mark>());
        let back = (len - front).min(size_of::<Mark>());
        [Extent::new(address, front), Extent::new(address + len - back, back)]
            .map(|extent| ViewMut { allocation: &self.buffer.allocation, extent })
    }

    /// Whether both ends still hold the mark, and the buffer.
    pub fn verify(mut self) -> Result<(bool, Uninit<u8, B>), Error> {
        let (mark, mut is_intact) = (self.mark, true);
        for end in self.ends() {
            let found = &mut Mark::default()[..end.len()];
            end.read_into(found)?;
            is_intact &= mark.starts_with(found);
        }
        Ok((is_intact, self.buffer))
    }
}

impl<B: Backend> Uninit<u8, B> {
    pub(crate) fn unique_address(&self) -> u64 {
        unique_address::<B>(self.allocation.block.tag, self.address())
    }

    /// Addresses can be compared only between buffers for which this is equal.
    pub(crate) fn address_space(&self) -> usize {
        if B::Memory::HAS_ADDRESSES { 0 } else { self.allocation.block.tag.chunk() + 1 }
    }
}
