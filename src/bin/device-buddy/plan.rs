//! `device-buddy plan`.

use crate::{
    args::PlanArgs,
    failure::{Failure, Status, printable, warn},
    input::Input,
    output::{Output, real_path},
    report::size,
};
use device_buddy::{
    plan::{Outcome, Plan, PlanError, Planner},
    trace::Lifetimes,
};
use std::{
    io::{self, ErrorKind, Write},
    time::{Duration, Instant},
};

pub fn run(args: &PlanArgs) -> Result<Status, Failure> {
    let path = &args.buffers;
    if let Some(output) = args.output.as_deref().filter(|it| real_path(it) == real_path(path)) {
        return Err(Failure::in_file(
            Status::BadInput,
            output,
            "--output would overwrite the input",
        ));
    }
    let input = Input::new(path, None, false)?;
    let lifetimes = Lifetimes::read(input.bytes()?).map_err(|error| input.bad(error))?;
    let assumed = lifetimes.assumptions();
    if assumed.lacks_header {
        warn(
            path,
            "there is no header, so the columns are taken as id, lower, upper, size, alignment",
        );
    }
    if let Some(line) = assumed.cut_off_at {
        warn(path, &format!("the file is cut off at line {line}, which was skipped"));
    }
    // A path that cannot be written should not cost a whole search.
    let output = args.output.as_deref().map(Output::create).transpose()?;

    let (planner, start) = (Planner::new().timeout(args.timeout), Instant::now());
    let planner = args.capacity.into_iter().fold(planner, Planner::capacity);
    let plan = planner.plan(lifetimes.items()).map_err(|error| match error {
        PlanError::Invalid(_) => Failure::in_file(Status::WorkFailed, path, error),
        _ => input.bad(error),
    })?;
    let (time, missed) = (start.elapsed(), args.capacity.filter(|&it| plan.height() > it));

    if let (Some(output), None) = (output, missed) {
        output.keep(|file| lifetimes.write(&plan, file))?;
    }
    match print(args, &plan, time) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            return Err(Failure::usage(format!("cannot print: {error}")));
        }
        _ => {}
    }
    let Some(capacity) = missed else { return Ok(Status::Done) };
    let cause = if plan.outcome() == Outcome::ProvenImpossible {
        format!("no plan fits in {capacity} bytes: at least {} are needed", plan.lower_bound())
    } else {
        format!("found no plan that fits in {capacity} bytes in time; a longer --timeout may")
    };
    Err(Failure::in_file(Status::WorkFailed, path, cause))
}

fn print(args: &PlanArgs, plan: &Plan, time: Duration) -> io::Result<()> {
    let (buffers, height, lower_bound) = (plan.offsets().len(), plan.height(), plan.lower_bound());
    let outcome = match plan.outcome() {
        Outcome::MeetsCapacity => "meets capacity",
        Outcome::ProvenBest => "proven best",
        Outcome::ProvenImpossible => "proven impossible",
        _ => "time is up",
    };
    let out = &mut io::stdout().lock();
    if args.json {
        let object = serde_json::json!({
            "file": args.buffers.to_string_lossy(),
            "buffers": buffers,
            "height": height,
            "lower_bound": lower_bound,
            "optimal": height == lower_bound,
            "outcome": outcome.replace(' ', "_"),
            "capacity": args.capacity,
            "seconds": time.as_secs_f64(),
        });
        return writeln!(out, "{object}");
    }
    writeln!(out, "{}: {outcome}, after {:.2} s", printable(&args.buffers), time.as_secs_f64())?;
    writeln!(out, "buffers      {buffers}")?;
    writeln!(out, "height       {height} ({})", size(height))?;
    let share = 100.0 * lower_bound.max(1) as f64 / height.max(1) as f64;
    writeln!(out, "lower bound  {lower_bound} ({share:.2}% of the height)")
}
