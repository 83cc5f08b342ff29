//! Growable buffers: each is one huge block that spans the first pages of a range of its own.

use super::{Model, Owner, Subject, Taken};
use crate::shadow::{
    input::{MAX_REQUEST, pick},
    layout::Tile,
    settings::page_of,
};
use device_buddy::{BlockKind, BlockState, Error, backend::BackendError};

impl<B: Subject> Model<B> {
    pub(super) fn alloc_growable(&mut self, max_len: usize) {
        if max_len > MAX_REQUEST {
            let outcome = self.pool.alloc_growable::<u8>(max_len);
            return assert!(matches!(outcome, Err(Error::TooLarge { .. })));
        }
        // The largest would use up the addresses that other requests count on.
        let max_len = max_len.min(1024 * page_of(&self.backend));
        let (size, reserved) = (self.whole_pages(0), self.tracker.books().reserved);
        let (calls, is_pooled) =
            (self.tracker.books().calls, !self.controls.bypasses(max_len.max(1)));
        let outcome = self.pool.alloc_growable::<u8>(max_len);
        let births = Vec::from_iter(self.tracker.books().regions.values().map(|it| it.born));
        let new = births.into_iter().filter(|&born| born > calls);
        self.growable_regions.extend(new.map(|born| (born, is_pooled || outcome.is_err())));
        self.judge_mapping(size, reserved, outcome.as_ref().err());
        let Ok(buffer) = outcome else { return };
        assert_eq!((buffer.len(), buffer.max_len()), (0, max_len));

        let (address, start) = (buffer.address(), buffer.address() - B::HEADER);
        let region = self.tracker.books().regions[&start].born;
        self.growable_regions.insert(region, is_pooled);
        let (kind, state) = (BlockKind::Huge, BlockState::Live);
        let tile = Tile { start, size, requested: 0, kind, state };
        // Never 0, which is what new elements are.
        let (mark, owner) = (region as u8 | 1, Owner::Growable(buffer));
        assert!(self.taken.insert(address, Taken { tile, region, mark, owner }).is_none());
    }

    pub(super) fn resize(&mut self, index: usize, len: usize) {
        let growable = self.taken.iter().filter(|(_, it)| matches!(it.owner, Owner::Growable(_)));
        let Some((&address, &Taken { tile: old, mark, .. })) = pick(growable, index) else {
            return;
        };
        let Owner::Growable(mut buffer) = self.disown(address) else { unreachable!() };
        let (how, len) = (index / 7 % 4, len % (buffer.max_len() + 2));
        let (old_len, reserved) = (buffer.len(), self.tracker.books().reserved);
        let (mapped_before, calls) = {
            let books = self.tracker.books();
            (books.regions[&old.start].mapped_end(), books.memory_calls)
        };
        let outcome = match how {
            0 if len <= old_len => {
                buffer.truncate(len);
                Ok(())
            }
            1 if len <= old_len => {
                buffer.truncate(len);
                buffer.shrink_to_fit()
            }
            1 => buffer.reserve(len - old_len),
            _ => buffer.resize(len),
        };
        let (mapped, has_faults, has_called) = {
            let books = self.tracker.books();
            (
                books.regions[&old.start].mapped_end(),
                !books.fired.is_empty(),
                books.memory_calls > calls,
            )
        };
        let (is_longer, is_pooled) =
            (len > old_len, self.growable_regions[&self.taken[&address].region]);
        let new_len = if is_longer && (outcome.is_err() || how == 1) { old_len } else { len };
        let requested = match is_longer {
            true if outcome.is_ok() => len.max(old.requested),
            false if how != 0 => len,
            _ => old.requested,
        };
        assert_eq!(
            (buffer.address(), buffer.len(), buffer.capacity()),
            (address, new_len, requested)
        );
        let kept = new_len.min(old_len);
        // SAFETY: the buffer is live, and has `new_len` bytes.
        unsafe {
            B::assert_filled(address, kept, mark);
            B::assert_filled(address + kept, new_len - kept, 0);
        }
        B::mark(&mut buffer, mark);
        let (max_len, size, needed) =
            (buffer.max_len(), self.walked(address).size, self.whole_pages(requested));
        let block = self.taken.get_mut(&address).unwrap();
        (block.owner, block.tile) = (Owner::Growable(buffer), Tile { size, requested, ..old });
        assert!(
            size == needed || (size == old.size && size > needed),
            "{size} bytes for {requested}"
        );

        if len > max_len {
            assert!(matches!(outcome, Err(Error::OutOfBounds { .. })));
        } else if is_longer {
            let more = self.whole_pages(len).saturating_sub(old.size);
            assert!(
                old.size + more > mapped_before || outcome.is_ok(),
                "spare pages were not used"
            );
            self.judge_mapping(more, reserved, outcome.as_ref().err());
        } else {
            assert_eq!(outcome.is_err(), has_faults, "{outcome:?}");
            assert!(how == 0 || size == needed || has_faults, "{size} bytes are kept for {len}");
            match how {
                0 => assert!(!has_called),
                1 => assert!(!(has_called && is_pooled)),
                _ => assert!(mapped == size || has_faults, "{mapped} bytes are mapped for {len}"),
            }
        }
    }

    fn whole_pages(&self, len: usize) -> usize {
        (B::HEADER + len).next_multiple_of(page_of(&self.backend))
    }

    /// Checks the answer to a call that had to map `more` bytes beside the `reserved` ones.
    fn judge_mapping(&mut self, more: usize, reserved: usize, error: Option<&Error>) {
        let most = self.pool.limit().unwrap_or(usize::MAX).min(self.pool.backend().capacity);
        let fired = self.tracker.books().fired.clone();
        self.may_unmap = reserved + more > most;
        if self.may_unmap || !fired.is_empty() {
            self.update_cached();
        }
        self.update_fenced(self.may_unmap);
        // With room to grow, it may still take the pages of free blocks.
        self.may_unmap |= more > 0;
        match error {
            None => {}
            Some(Error::OutOfMemory(report)) => assert!(
                fired.contains(&BackendError::OutOfMemory) || self.pinned_bytes() + more > most,
                "{report}, with {} bytes pinned",
                self.pinned_bytes()
            ),
            Some(Error::Backend(error)) => assert!(fired.contains(error)),
            Some(error) => panic!("{error}"),
        }
    }
}
