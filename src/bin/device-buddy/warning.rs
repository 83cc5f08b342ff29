//! The one warning about a trace that was not whole.

use device_buddy::trace::{Assumptions, Gaps};

pub fn text(assumed: Assumptions, gaps: Gaps) -> Option<String> {
    let counts = [
        (assumed.live_before, "blocks that were live before it began, allocated first"),
        (gaps.unmatched_frees, "frees of pointers that it never allocated, skipped"),
        (gaps.failed_allocations, "failed allocations, skipped"),
        (gaps.unfreed_allocations, "allocations that it never frees, freed at its end"),
        (gaps.reassigned_rows, "rows past 64 threads or 256 streams, given to the first one"),
    ];
    let others = [
        assumed.lacks_header.then(|| "no header, so RMM's order of columns was assumed".to_owned()),
        assumed.cut_off_at.map(|line| format!("been cut off at line {line}, which was skipped")),
        assumed
            .chosen_device
            .map(|device| format!("several devices, of which {device} was taken (see --device)")),
    ];
    let counts = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{what}: {count}"));
    let notes: Vec<_> = others.into_iter().flatten().chain(counts).collect();
    (!notes.is_empty()).then(|| format!("the trace has {}", notes.join("; ")))
}
