//! `device-buddy replay`.

use crate::{
    args::{BackendName, GrowthName, ReplayArgs},
    failure::{Failure, Status, warn},
    min_limit,
    output::Output,
    report::{Printer, Row},
};
use device_buddy::{
    Error, Growth, Pool, Shortage,
    backend::{Backend, BackendError, Host, Sim},
    trace::{Gaps, LogReader, Replay, ReplayError, Verify},
};
use std::{fs::File, io::ErrorKind, path::Path, process::ExitCode};

type NewStream<B> = fn(&B) -> Result<<B as Backend>::Stream, BackendError>;

pub fn run(args: &ReplayArgs) -> ExitCode {
    let outcome = check_log_path(args).and_then(|()| match args.backend {
        BackendName::Sim => replay_all(args, || Ok(Sim::new()), |sim| Ok(sim.new_stream())),
        BackendName::Host => replay_all(args, || Ok(Host::new()), |_| Ok(())),
        #[cfg(feature = "cuda")]
        BackendName::Cuda => {
            use device_buddy::backend::Cuda;
            replay_all(
                args,
                || Cuda::open(0).map_err(Failure::usage),
                |cuda| {
                    let made = cuda.stream().context().new_stream();
                    let failure = |code| BackendError::Call { call: "cuStreamCreate", code };
                    made.map(Into::into).map_err(|error| failure(error.0 as i32))
                },
            )
        }
        #[cfg(not(feature = "cuda"))]
        BackendName::Cuda => Err(Failure::usage("this build does not have the `cuda` feature")),
    });
    ExitCode::from(outcome.unwrap_or_else(|failure| failure.print()) as u8)
}

fn check_log_path(args: &ReplayArgs) -> Result<(), Failure> {
    let Some(log) = &args.log else { return Ok(()) };
    let [trace] = &args.traces[..] else {
        return Err(Failure::usage("--log takes one trace only"));
    };
    if log.canonicalize().is_ok_and(|log| trace.canonicalize().is_ok_and(|trace| trace == log)) {
        return Err(Failure::in_file(Status::BadInput, log, "--log would overwrite the trace"));
    }
    Ok(())
}

/// A trace that fails does not stop the rest. The status is the worst of them.
fn replay_all<B: Backend>(
    args: &ReplayArgs,
    backend: impl Fn() -> Result<B, Failure>,
    new_stream: NewStream<B>,
) -> Result<Status, Failure> {
    let mut printer = Printer::new(args);
    let mut status = Status::Done;
    for trace in &args.traces {
        let pool = build_pool(args, backend()?, args.limit)?;
        let outcome = match args.min_limit {
            false => replay_one(args, trace, &pool, new_stream),
            true => replay_at_least_limit(args, trace, pool, &backend, new_stream),
        };
        match outcome {
            Ok(row) => match printer.print(&row) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                Err(error) => return Err(Failure::usage(format!("cannot print: {error}"))),
            },
            Err(failure) => status = status.max(failure.print()),
        }
    }
    Ok(status)
}

/// Each try reads the trace again, so that memory does not grow with it.
fn replay_at_least_limit<'a, B: Backend>(
    args: &ReplayArgs,
    trace: &'a Path,
    unlimited: Pool<B>,
    backend: impl Fn() -> Result<B, Failure>,
    new_stream: NewStream<B>,
) -> Result<Row<'a>, Failure> {
    if trace.metadata().is_ok_and(|it| !it.is_file()) {
        return Err(Failure::in_file(
            Status::BadInput,
            trace,
            "--min-limit reads a trace many times, so it must be a file",
        ));
    }
    let run = |pool: Pool<B>| {
        Ok(Replay::new(&pool).streams(|| new_stream(pool.backend())).run(open(trace)?))
    };
    let failure = |error| match error {
        ReplayError::Read(_) => Failure::in_file(Status::BadInput, trace, error),
        _ => Failure::in_file(Status::WorkFailed, trace, error),
    };
    let limited = |limit| build_pool(args, backend()?, Some(limit));
    let limit = min_limit::search(&run(unlimited)?.map_err(failure)?, |limit| {
        match run(limited(limit)?)? {
            Ok(_) => Ok(true),
            Err(ReplayError::Pool { error: Error::OutOfMemory(report), .. })
                if report.cause == Shortage::Limit =>
            {
                Ok(false)
            }
            Err(error) => Err(failure(error)),
        }
    })?;
    Ok(Row { min_limit: Some(limit), ..replay_one(args, trace, &limited(limit)?, new_stream)? })
}

fn open(trace: &Path) -> Result<LogReader<'static>, Failure> {
    let bad = |cause: &dyn std::fmt::Display| Failure::in_file(Status::BadInput, trace, cause);
    LogReader::new(File::open(trace).map_err(|error| bad(&error))?).map_err(|error| bad(&error))
}

fn build_pool<B: Backend>(
    args: &ReplayArgs,
    backend: B,
    limit: Option<usize>,
) -> Result<Pool<B>, Failure> {
    let mut builder = Pool::builder(backend);
    match args.growth {
        Some(GrowthName::Range) => builder = builder.growth(Growth::Range),
        Some(GrowthName::Chunks) => builder = builder.growth(Growth::Chunks),
        None => {}
    }
    if let Some(limit) = limit {
        builder = builder.limit(limit);
    }
    builder.build().map_err(Failure::usage)
}

fn replay_one<'a, B: Backend>(
    args: &ReplayArgs,
    trace: &'a Path,
    pool: &Pool<B>,
    new_stream: NewStream<B>,
) -> Result<Row<'a>, Failure> {
    let bad = |path, cause: &dyn std::fmt::Display| Failure::in_file(Status::BadInput, path, cause);
    let events = open(trace)?;
    let log_path = args.log.as_deref().unwrap_or(trace);
    let log = args.log.as_deref().map(Output::create).transpose();
    let log = log.map_err(|error| bad(log_path, &error))?;

    let mut replay = Replay::new(pool).streams(|| new_stream(pool.backend())).verify(
        match (args.verify, args.backend) {
            (false, _) => Verify::Off,
            (true, BackendName::Sim) => Verify::Addresses,
            (true, _) => Verify::Contents,
        },
    );
    if let Some(log) = &log {
        replay = replay.log(&log.file);
    }
    let outcome = match replay.run(events) {
        Err(error @ ReplayError::Read(_)) => return Err(bad(trace, &error)),
        Err(error @ ReplayError::Write(_)) => return Err(bad(log_path, &error)),
        outcome => outcome,
    };
    // A run that did not fit keeps its log, which ends with the request that failed.
    log.map_or(Ok(()), Output::keep).map_err(|error| bad(log_path, &error))?;

    let report = outcome.map_err(|error| Failure::in_file(Status::WorkFailed, trace, error))?;
    warn_of(trace, report.gaps);
    let growth =
        if pool.growth() == Growth::Range { GrowthName::Range } else { GrowthName::Chunks };
    Ok(Row { trace, growth, report, min_limit: None })
}

fn warn_of(trace: &Path, gaps: Gaps) {
    let notes = [
        (gaps.unmatched_frees, "frees of pointers that it never allocated, skipped"),
        (gaps.failed_allocations, "failed allocations, skipped"),
        (gaps.unfreed_allocations, "allocations that it never frees, freed at its end"),
        (gaps.reassigned_rows, "rows past 64 threads or 256 streams, given to the first one"),
    ];
    let notes = notes.iter().filter(|(count, _)| *count > 0);
    let notes: Vec<_> = notes.map(|(count, what)| format!("{what}: {count}")).collect();
    if !notes.is_empty() {
        warn(trace, &format!("the log has {}", notes.join("; ")));
    }
}
