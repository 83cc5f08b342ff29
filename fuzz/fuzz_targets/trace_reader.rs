//! Any bytes as a log or a snapshot: they are replayed or refused, and what a replay logs replays the same.

#![no_main]

use device_buddy::{
    Error, Growth, Pool,
    backend::Sim,
    trace::{Gaps, Recorder, Replay, ReplayError, Report, TraceReader, Verify},
};

const LIMIT: usize = 255 << 20;
const HEADER: &[u8] = b"Action,Pointer,Size\n";

/// A snapshot, as far as the first entry of its first device.
const ENTRIES: &[u8] = b"\x80\x04}\x8c\x0ddevice_traces]](";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let growth = if bytes.len().is_multiple_of(2) { Growth::Range } else { Growth::Chunks };
    round_trip(bytes, growth);
    // Most inputs have no header, and would never reach the rows or the entries.
    round_trip(&[HEADER, bytes].concat(), growth);
    round_trip(&[br#"{"traceEvents":[{"name":"[memory]","#, bytes, b"}]}"].concat(), growth);
    round_trip(&[ENTRIES, bytes, b"eas."].concat(), growth);
});

fn round_trip(input: &[u8], growth: Growth) {
    let Ok(events) = TraceReader::new(input) else { return };
    let (mut log, recorder) = (Vec::new(), Recorder::ring(usize::MAX));
    let first = match replay(events, growth, &mut log, &recorder) {
        Ok(report) => report,
        Err(ReplayError::Read(error)) => return assert!(!error.to_string().is_empty()),
        Err(ReplayError::Pool {
            error: Error::OutOfMemory(_) | Error::TooLarge { .. }, ..
        }) => {
            return;
        }
        Err(error) => panic!("{error}"),
    };
    assert!(first.peak_live_bytes <= first.peak_reserved_bytes);

    for model in first.models.iter().filter(|model| model.failed_at_line.is_none()) {
        assert!((first.peak_live_bytes..=LIMIT).contains(&model.peak_reserved_bytes));
    }
    // The files show the buffers that graph pools took, and not the blocks in them.
    if first.has_unplannable_buffers {
        return;
    }
    let again = |file: &[u8]| {
        replay(TraceReader::new(file).unwrap(), growth, &mut Vec::new(), &Recorder::ring(0))
            .unwrap()
    };
    let mut snapshot = Vec::new();
    recorder.write_snapshot(&mut snapshot).unwrap();
    assert_eq!(again(&snapshot).peak_live_bytes, first.peak_live_bytes);

    let second = again(&log);
    // Empty allocations that follow a failure are counted, but not made.
    assert!(second.allocations <= first.allocations);
    assert_eq!(figures(&second), figures(&first));
    assert_eq!(second.gaps, Gaps::default());
}

fn replay(
    events: TraceReader,
    growth: Growth,
    log: &mut Vec<u8>,
    recorder: &Recorder,
) -> Result<Report, ReplayError> {
    let sim = Sim::new();
    let builder = Pool::builder(sim.clone()).growth(growth).limit(LIMIT).record(recorder);
    let pool = builder.huge_threshold(LIMIT / 2).build().unwrap();
    let outcome = Replay::new(&pool).compare().verify(Verify::Addresses).log(log).run(events);

    assert_eq!(pool.stats().live_blocks, 0);
    drop(pool);
    assert!(sim.stats().peak_reserved_bytes <= LIMIT);
    assert_eq!(sim.stats().regions, 0);
    outcome
}

fn figures(report: &Report) -> (usize, usize, u64) {
    (report.peak_live_bytes, report.peak_reserved_bytes, report.backend_calls)
}
