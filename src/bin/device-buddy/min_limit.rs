//! The search for the least limit at which a trace completes.

use device_buddy::trace::Report;

/// No block is smaller.
const FINEST_STEP: usize = 256;

/// Bisects between the peaks of an `unlimited` run, to within a hundred-thousandth. The limit that
/// it returns has been seen to be enough.
pub fn search<E>(
    unlimited: &Report,
    mut completes: impl FnMut(usize) -> Result<bool, E>,
) -> Result<usize, E> {
    let mut too_little = unlimited.peak_live_bytes.saturating_sub(1);
    let mut enough = unlimited.peak_reserved_bytes;
    // A limit changes how a pool grows, so even what the unlimited one took may not do.
    while !completes(enough)? {
        (too_little, enough) = (enough, enough.saturating_mul(2).max(FINEST_STEP));
    }
    let step = (enough / 100_000).max(FINEST_STEP);
    while enough.saturating_sub(too_little) > step {
        let limit = too_little.midpoint(enough);
        *if completes(limit)? { &mut enough } else { &mut too_little } = limit;
    }
    Ok(enough)
}
