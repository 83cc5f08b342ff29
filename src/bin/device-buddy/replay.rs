//! `device-buddy replay`.

use crate::{
    args::{BackendName, GrowthName, ReplayArgs},
    failure::{Failure, Status, warn},
    input::{Input, is_standard_input},
    min_limit,
    output::{Output, real_path},
    report::{Printer, Row},
    warning,
};
use device_buddy::{
    Error, Growth, Pool, PoolBuilder, Shortage,
    backend::{Backend, BackendError, Host, Sim},
    plan::PlanError,
    trace::{Recorder, Replay, ReplayError, Report, Timeline, Verify},
};
use std::{
    io::{BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
};

/// About what PyTorch's viewer can still open.
const SNAPSHOT_EVENTS: usize = 1 << 20;

type NewStream<B> = fn(&B) -> Result<<B as Backend>::Stream, BackendError>;

pub fn run(args: &ReplayArgs) -> Result<Status, Failure> {
    check_paths(args)?;
    match args.backend {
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
        #[cfg(feature = "wgpu")]
        BackendName::Wgpu => {
            let wgpu = device_buddy::backend::Wgpu::open().map_err(Failure::usage)?;
            _ = writeln!(std::io::stderr(), "adapter: {wgpu}");
            replay_all(args, || Ok(wgpu.clone()), |_| Ok(()))
        }
        #[cfg(not(feature = "wgpu"))]
        BackendName::Wgpu => Err(Failure::usage("this build does not have the `wgpu` feature")),
    }
}

fn check_paths(args: &ReplayArgs) -> Result<(), Failure> {
    if args.traces.iter().filter(|trace| is_standard_input(trace)).count() > 1 {
        return Err(Failure::usage("standard input can be read only once"));
    }
    let mut taken = Vec::new();
    for (option, path) in
        [("--log", &args.log), ("--snapshot", &args.snapshot), ("--html", &args.html)]
    {
        let Some(path) = path else { continue };
        let [trace] = &args.traces[..] else {
            return Err(Failure::usage(format!("{option} takes one trace only")));
        };
        let mut others = [("the trace", real_path(trace))].into_iter().chain(taken.iter().cloned());
        if let Some((other, _)) = others.find(|(_, other)| *other == real_path(path)) {
            return Err(Failure::in_file(
                Status::BadInput,
                path,
                format!("{option} would overwrite {other}"),
            ));
        }
        taken.push((option, real_path(path)));
    }
    Ok(())
}

/// A trace that fails does not stop the rest. The status is the worst of them.
fn replay_all<B: Backend>(
    args: &ReplayArgs,
    backend: impl Fn() -> Result<B, Failure>,
    new_stream: NewStream<B>,
) -> Result<Status, Failure> {
    // With no device, no trace could run.
    backend()?;
    let command = Command { args, backend: &backend, new_stream };
    let (mut printer, mut status) = (Printer::new(args), Status::Done);
    for trace in &args.traces {
        match command.replay(trace) {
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

struct Command<'a, B: Backend> {
    args: &'a ReplayArgs,
    backend: &'a dyn Fn() -> Result<B, Failure>,
    new_stream: NewStream<B>,
}

impl<B: Backend> Command<'_, B> {
    fn builder(&self, limit: Option<usize>) -> Result<PoolBuilder<B>, Failure> {
        let builder = Pool::builder((self.backend)()?).limit(limit.unwrap_or(usize::MAX));
        // The variable may still name the very file that is being replayed.
        let builder = builder.ignore_record_variable();
        Ok(match self.args.growth {
            Some(GrowthName::Range) => builder.growth(Growth::Range),
            Some(GrowthName::Chunks) => builder.growth(Growth::Chunks),
            None => builder,
        })
    }

    fn replay_on<'p>(&self, pool: &'p Pool<B>) -> Replay<'p, B> {
        let new_stream = self.new_stream;
        let replay = Replay::new(pool).streams(move || new_stream(pool.backend()));
        if self.args.planned { replay.planned() } else { replay }
    }

    /// Each try reads the trace again, so that memory does not grow with it.
    fn least_limit(&self, input: &Input<'_>) -> Result<usize, Failure> {
        let run = |limit| {
            let pool = self.builder(limit)?.build().map_err(Failure::usage)?;
            Ok(self.replay_on(&pool).run(input.open()?))
        };
        let unlimited = run(None)?.map_err(|error| failure(input, error))?;
        min_limit::search(&unlimited, |limit| match run(Some(limit))? {
            Ok(_) => Ok(true),
            Err(ReplayError::Pool { error: Error::OutOfMemory(report), .. })
                if report.cause == Shortage::Limit =>
            {
                Ok(false)
            }
            Err(error) => Err(failure(input, error)),
        })
    }

    /// A plan needs its region alone. It is not made again, since a search in limited time may end elsewhere.
    fn least_limit_for(&self, region: usize, unlimited: &Report) -> Result<usize, Failure> {
        min_limit::search(unlimited, |limit| {
            let pool = self.builder(Some(limit))?.build().map_err(Failure::usage)?;
            match pool.alloc_bytes(region) {
                Err(Error::OutOfMemory(report)) if report.cause == Shortage::Limit => Ok(false),
                outcome => outcome.map(|_| true).map_err(Failure::usage),
            }
        })
    }

    fn replay<'t>(&self, trace: &'t Path) -> Result<Row<'t>, Failure> {
        let (args, input) = (self.args, Input::new(trace, self.args.device, self.args.min_limit)?);
        let searches_first = args.min_limit && !args.planned;
        let mut min_limit = searches_first.then(|| self.least_limit(&input)).transpose()?;
        let mut events = input.open()?;
        let create = |path: &Option<PathBuf>| path.as_deref().map(Output::create).transpose();
        let (log, snapshot, page) =
            (create(&args.log)?, create(&args.snapshot)?, create(&args.html)?);

        let (recorder, mut timeline) = (Recorder::ring(SNAPSHOT_EVENTS), Timeline::new());
        let builder = self.builder(min_limit.or(args.limit))?;
        let builder = if snapshot.is_some() { builder.record(&recorder) } else { builder };
        let pool = builder.build().map_err(Failure::usage)?;
        let mut replay =
            self.replay_on(&pool).compare().verify(match (args.verify, args.backend) {
                (false, _) => Verify::Off,
                (true, BackendName::Sim) => Verify::Addresses,
                (true, _) => Verify::Contents,
            });
        if let Some(log) = &log {
            replay = replay.log(&log.file);
        }
        if page.is_some() {
            replay = replay.timeline(&mut timeline);
        }
        let outcome = match (replay.run(&mut events), &log) {
            (Err(error @ ReplayError::Read(_)), _) => return Err(input.bad(error)),
            (Err(error @ ReplayError::Write(_)), Some(log)) => return Err(log.bad(error)),
            (outcome, _) => outcome,
        };
        let assumptions = { events }.assumptions();

        // A run that did not fit keeps its files, which end with the request that failed.
        let note = outcome.as_ref().err().map(ToString::to_string);
        let title = match trace.file_name().filter(|_| !is_standard_input(trace)) {
            Some(name) => name.to_string_lossy(),
            None => "standard input".into(),
        };
        log.map_or(Ok(()), |log| log.keep(|_| Ok(())))?;
        snapshot.map_or(Ok(()), |it| it.keep(|file| recorder.write_snapshot(file)))?;
        page.map_or(Ok(()), |page| {
            page.keep(|file| {
                let mut output = BufWriter::new(file);
                timeline
                    .write_html(&title, note.as_deref(), &mut output)
                    .and_then(|()| output.flush())
            })
        })?;

        let gaps = outcome.as_ref().map(|report| report.gaps).unwrap_or_default();
        warning::text(assumptions, gaps).inspect(|text| warn(trace, text));
        let report = outcome.map_err(|error| failure(&input, error))?;
        let growth =
            if pool.growth() == Growth::Range { GrowthName::Range } else { GrowthName::Chunks };
        if args.min_limit && args.planned {
            let region = { pool }.stats().peak_requested_bytes;
            min_limit = Some(match report.planning {
                Some(_) => self.least_limit_for(region, &report)?,
                None => self.least_limit(&input)?,
            });
        }
        Ok(Row { trace, growth, report, min_limit })
    }
}

fn failure(input: &Input<'_>, error: ReplayError) -> Failure {
    match error {
        ReplayError::Read(_)
        | ReplayError::Pool { error: Error::Plan(PlanError::TooManyItems), .. } => input.bad(error),
        _ => Failure::in_file(Status::WorkFailed, input.path, error),
    }
}
