//! Which streams need not wait again before they use a buffer.
//!
//! An entry covers only the bytes of the use that made it. Those bytes were borrowed then, so no use that
//! conflicts could have begun and still be waiting to queue its work. Any that begins later ends the entry.

use super::Access;
use crate::backend::cuda::stream::Stream;
use std::ops::Range;

/// Forgetting an entry costs only a wait.
const ENTRIES: usize = 16;

/// A stream, and the address of the buffer's record of it; 0 on the home stream.
pub type Follower = (Stream, usize);

/// For each entry, the follower is ordered after all uses of these bytes that the access conflicts with.
#[derive(Debug, Default)]
pub struct Followed(Vec<(Follower, Range<usize>, Access)>);

impl Followed {
    /// Notes that a use begins, and says whether its stream already follows all that it must.
    pub fn begin(&mut self, follower: Follower, bytes: &Range<usize>, access: Access) -> bool {
        self.0.retain_mut(|(other, covered, allowed)| {
            if *other == follower || covered.end <= bytes.start || bytes.end <= covered.start {
                return true;
            }
            *allowed = Access::Read;
            access == Access::Read
        });
        self.0.iter().any(|(other, covered, allowed)| {
            *other == follower
                && access <= *allowed
                && covered.start <= bytes.start
                && bytes.end <= covered.end
        })
    }

    pub fn add(&mut self, follower: Follower, bytes: &Range<usize>, access: Access) {
        if self.0.len() == ENTRIES {
            self.0.remove(0);
        }
        self.0.push((follower, bytes.clone(), access));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
