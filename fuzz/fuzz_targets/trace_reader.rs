//! Any bytes as a log: they are replayed or refused, and what a replay logs replays the same.

#![no_main]

use device_buddy::{
    Error, Growth, Pool,
    backend::Sim,
    trace::{Gaps, LogReader, Replay, ReplayError, Report, Verify},
};

const LIMIT: usize = 255 << 20;
const HEADER: &[u8] = b"Action,Pointer,Size\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let growth = if bytes.len().is_multiple_of(2) { Growth::Range } else { Growth::Chunks };
    round_trip(bytes, growth);
    // Most inputs have no header, and would never reach the rows.
    round_trip(&[HEADER, bytes].concat(), growth);
});

fn round_trip(input: &[u8], growth: Growth) {
    let Ok(events) = LogReader::new(input) else { return };
    let mut log = Vec::new();
    let first = match replay(events, growth, &mut log) {
        Ok(report) => report,
        Err(ReplayError::Read(error)) => return assert!(error.line > 0),
        Err(ReplayError::Pool {
            error: Error::OutOfMemory(_) | Error::TooLarge { .. }, ..
        }) => {
            return;
        }
        Err(error) => panic!("{error}"),
    };
    assert!(first.peak_live_bytes <= first.peak_reserved_bytes);

    let second = replay(LogReader::new(&log[..]).unwrap(), growth, &mut Vec::new()).unwrap();
    assert_eq!(figures(&second), figures(&first));
    assert_eq!(second.gaps, Gaps::default());
}

fn replay(events: LogReader, growth: Growth, log: &mut Vec<u8>) -> Result<Report, ReplayError> {
    let sim = Sim::new();
    let builder = Pool::builder(sim.clone()).growth(growth).limit(LIMIT);
    let pool = builder.huge_threshold(LIMIT / 2).build().unwrap();
    let outcome = Replay::new(&pool).verify(Verify::Addresses).log(log).run(events);

    assert_eq!(pool.stats().live_blocks, 0);
    drop(pool);
    assert!(sim.stats().peak_reserved_bytes <= LIMIT);
    assert_eq!(sim.stats().regions, 0);
    outcome
}

fn figures(report: &Report) -> (u64, usize, usize, u64) {
    (report.allocations, report.peak_live_bytes, report.peak_reserved_bytes, report.backend_calls)
}
