//! Moving a block between live and cached: its descriptor, and the counts that its thread has not reported yet.

use crate::{
    alloc::{
        blocks::Blocks,
        config::{HandleOf, IdOf, has_slab},
        holders::{ANONYMOUS, HolderId},
        request::Request,
        stats::{Load, TrustedPeak},
        taken::Issued,
        tally::Tally,
    },
    backend::Backend,
    block::{BlockState, Body, Key, Record},
};

/// What a cache needs to rewrite a block's state and to count it.
pub struct Accounting {
    key: Key,
    /// What the cache has served and taken back since the last flush.
    pub load: Load,
    pub tally: Tally,
}

/// Whether a request's block counts for a holder. Where descriptors are inline, only handles with an
/// account ask for that.
#[inline(always)]
pub fn has_holder<B: Backend>(request: Request<'_>) -> bool {
    has_slab::<B>() || request.account.is_some()
}

/// `IS_LOCKED` means that the caller has the pool's lock, and counts the block for its holder itself.
impl Accounting {
    pub(super) fn new(key: Key) -> Self {
        Self { key, load: Load::default(), tally: Tally::default() }
    }

    /// Says whether the tally has counted a freed block, or need not.
    #[inline(always)]
    pub fn remove_from_tally<B: Backend>(&mut self, holder: HolderId, requested: usize) -> bool {
        (!has_slab::<B>() && holder == ANONYMOUS) || self.tally.remove(holder, requested)
    }

    #[inline(always)]
    pub fn flush_load<B: Backend>(&mut self, blocks: &mut Blocks<B>) {
        blocks.add_load(std::mem::take(&mut self.load));
    }

    /// Flushes the load if it has risen by more than `tolerance`. False, with nothing done, if that would take the
    /// pool's load past `trusted_peak`.
    #[inline(always)]
    pub fn keep_within<B: Backend>(
        &mut self,
        tolerance: usize,
        blocks: &mut Blocks<B>,
        trusted_peak: TrustedPeak,
    ) -> bool {
        if self.load.live.peak() > tolerance {
            if trusted_peak
                .is_passed_by(blocks.load(), [self.load.live.now(), self.load.requested.now()])
            {
                return false;
            }
            self.flush_load(blocks);
        }
        true
    }

    /// A block's descriptor and the owner's half of it, if that is intact and still the block's.
    ///
    /// # Safety
    ///
    /// The block is live or cached, and the caller owns it.
    #[inline(always)]
    pub(super) unsafe fn verify<'a, B: Backend>(
        &self,
        block: HandleOf<B>,
    ) -> Option<(&'a Record<IdOf<B>>, Body)> {
        // SAFETY: a descriptor stays in place until its block is freed into the arena.
        let record = unsafe { block.record.as_ref() };
        // Inline, the other half is the one that an overrun hits first. A buddy may be rewriting it,
        // but any doubt only sends the caller to the locked path.
        if !has_slab::<B>() {
            record.links(&self.key, block.id).ok()?;
        }
        let body = record.body(&self.key, block.id).ok().filter(|body| body.tag == block.tag)?;
        Some((record, body))
    }

    /// Makes one of its blocks live. The caller then takes it off its list.
    ///
    /// # Safety
    ///
    /// The block is in this cache.
    #[inline(always)]
    pub(super) unsafe fn hand_out<B: Backend, const IS_LOCKED: bool>(
        &mut self,
        block: HandleOf<B>,
        request: Request<'_>,
    ) -> Option<Issued<B>> {
        // SAFETY: the cache owns its blocks.
        let (record, body) = unsafe { self.verify::<B>(block) }?;
        let mut holder = ANONYMOUS;
        if !IS_LOCKED {
            self.load.live.tolerates(body.size).then_some(())?;
            if has_holder::<B>(request) {
                holder = self.tally.add(request, false)?;
            }
        }
        let tag = block
            .tag
            .next_generation()
            .with_state(BlockState::Live)
            .hooked_if(request.overhead > 0);
        record.set_owner(&self.key, block.id, body, request.size, tag);
        self.load.add(body.size, request.size);
        Some(Issued::new(block, holder))
    }

    /// Marks a verified block as cached, and returns its new handle. The caller then lists it.
    #[inline(always)]
    pub(super) fn take_in<B: Backend, const IS_LOCKED: bool>(
        &mut self,
        block: HandleOf<B>,
        holder: HolderId,
        (record, body): (&Record<IdOf<B>>, Body),
    ) -> Option<HandleOf<B>> {
        (IS_LOCKED || self.remove_from_tally::<B>(holder, body.requested)).then_some(())?;
        let tag = block.tag.unhooked().with_state(BlockState::Cached);
        record.set_owner(&self.key, block.id, body, body.requested, tag);
        self.load.sub(body.size, body.requested);
        Some(HandleOf::<B> { tag, ..block })
    }
}
