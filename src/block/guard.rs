//! The keyed hashes that guard a descriptor.
//!
//! Each covers half of the fields and the place where the descriptor is kept, so a descriptor fails
//! when it is overwritten, copied elsewhere or made by another arena. They catch accidents; they
//! are not cryptographic.

use super::{BlockId, Body, Links};

/// One arena's secret.
#[derive(Clone, Copy)]
pub struct Key([u64; 6]);

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key")
    }
}

impl Key {
    pub fn random() -> Self {
        let source = ahash::RandomState::new();
        Self(std::array::from_fn(|word| source.hash_one(word)))
    }

    #[inline(always)]
    pub fn front<I: BlockId>(&self, id: I, links: &Links<I>) -> u32 {
        let key = &self.0;
        let (id, node) = (id.bits(), u64::from(links.node));
        let (left, right) = (links.left.bits(), links.right.bits());
        let hash = if size_of::<I>() <= 4 {
            fold((left | right << 32) ^ key[0], (node | id << 32) ^ key[1])
        } else {
            fold(left ^ key[0], right ^ key[1]) ^ fold(node ^ key[2], id ^ key[3])
        };
        hash as u32
    }

    #[inline(always)]
    pub fn back<I: BlockId>(&self, id: I, body: &Body) -> u64 {
        let key = &self.0;
        // One product does for four fields: a change to any one of them changes a factor.
        let place = body.start as u64 ^ (body.size as u64).rotate_left(29);
        let owner = body.tag.0 ^ (body.requested as u64).rotate_left(13);
        fold(place ^ key[4], owner ^ key[5]).wrapping_add(id.bits())
    }

    /// A secret that is never zero.
    pub fn salt(&self) -> u32 {
        fold(self.0[0], self.0[5]) as u32 | 1
    }
}

/// Both halves of the full product, so that every input bit reaches the low bits too.
#[inline(always)]
fn fold(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}
