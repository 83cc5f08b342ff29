//! The planner on hard cases, whole traces, made-up servers and very many buffers.
//!
//! The arguments are hard cases, or folders of them, named `NAME.CAPACITY.csv`.

use device_buddy::{
    plan::{Item, Outcome::MeetsCapacity, Plan, Planner},
    trace::Lifetimes,
};
use device_buddy_benches::{
    Outcome,
    lifetimes::{SQUARE, batching, cut_square, random, requests},
    workload::Workload,
};
use std::{
    fs::{self, File},
    path::PathBuf,
    time::{Duration, Instant},
};

const MANY: u64 = 100_000;

/// Buffers, and a capacity that they are known to fit in.
type Case = (Vec<Item>, usize);

fn main() -> Outcome {
    let cases = cases_from_arguments()?;
    let (mut shuffled, mut reversed) = (cases.clone(), cases.clone());
    shuffled.iter_mut().for_each(|case| fastrand::Rng::with_seed(1).shuffle(&mut case.0));
    for item in reversed.iter_mut().flat_map(|case| &mut case.0) {
        let time = item.lifetime();
        *item = Item::new(!time.end..!time.start, item.size()).aligned(item.alignment());
    }
    println!("{:28} {:>10} {:>10} {:>10}", "", "solved", "total", "slowest");
    solve_all("cases", &cases)?;
    solve_all("cases, shuffled", &shuffled)?;
    solve_all("cases, time reversed", &reversed)?;
    for (name, dropped) in [("cut squares", 0.0), ("cut squares, less 5%", 0.05)] {
        let square = |seed| (cut_square(seed, 100 + 10 * seed as usize, dropped), SQUARE);
        solve_all(name, &Vec::from_iter((0..20).map(square)))?;
    }

    println!("\n{:28} {:>10} {:>10} {:>10} {:>10}", "", "buffers", "at once", "to 99%", "after");
    for workload in Workload::from_paths(Vec::new())? {
        come_close(&workload.name, &items_of(&workload))?;
    }
    for slots in [8, 24, 48, 64] {
        come_close(&format!("{slots} requests"), &requests(11, 30 * slots, slots))?;
    }
    for batch in [16, 32] {
        come_close(&format!("batch of {batch}"), &batching(12, 25 * batch, batch, None))?;
    }
    for batch in [4, 8, 16, 32] {
        come_close(
            &format!("batch of {batch}, growing"),
            &batching(13, 10 * batch, batch, Some(64)),
        )?;
    }

    println!("\n{:28} {:>10} {:>10} {:>10} {:>10}", "", "at once", "after", "given 1 s", "after");
    let shape = |lifetime: fn(u64) -> std::ops::Range<u64>| {
        let mut rng = fastrand::Rng::with_seed(2);
        let item = |at| Item::new(lifetime(at), rng.usize(1..1 << 20)).aligned(1 << rng.u8(..10));
        Vec::from_iter((0..MANY).map(item))
    };
    plan_many("all overlapping", &shape(|_| 0..1))?;
    plan_many("none overlapping", &shape(|at| at..at + 1))?;
    plan_many("nested", &shape(|at| at..2 * MANY - at))?;
    plan_many("staircase", &shape(|at| at..at + MANY / 4))?;
    plan_many("long and short", &shape(|at| at..at + if at % 2 == 0 { MANY / 2 } else { 1 }))?;
    for live in [100, 20_000] {
        plan_many(&format!("random, {live} live"), &random(3, MANY as usize, live))?;
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(peak) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("\npeak memory of this process: {}", peak.trim());
    }
    Ok(())
}

fn cases_from_arguments() -> Outcome<Vec<Case>> {
    let mut paths = Vec::new();
    for path in std::env::args_os().skip(1).map(PathBuf::from) {
        if path.is_dir() {
            let all = fs::read_dir(path)?.map(|it| Ok(it?.path())).collect::<Outcome<Vec<_>>>()?;
            paths.extend(all.into_iter().filter(|it| it.extension().is_some_and(|it| it == "csv")));
        } else {
            paths.push(path);
        }
    }
    let read = |path: &PathBuf| -> Outcome<Case> {
        let capacity = path.with_extension("").extension().and_then(|it| it.to_str()?.parse().ok());
        let capacity = capacity.ok_or("the name is not NAME.CAPACITY.csv")?;
        Ok((Lifetimes::read(File::open(path)?)?.items().to_vec(), capacity))
    };
    paths
        .iter()
        .map(|it| read(it).map_err(|error| format!("{}: {error}", it.display()).into()))
        .collect()
}

fn items_of(workload: &Workload) -> Vec<Item> {
    let (mut live, mut items) = (vec![(0, 0); workload.slots], Vec::new());
    for (now, step) in (0..).zip(&workload.steps) {
        let (start, size) = std::mem::replace(&mut live[step.slot], (now, step.size));
        items.extend(
            (size > 0).then(|| Item::new(start..now, size.next_multiple_of(256)).aligned(256)),
        );
    }
    items
}

fn timed(planner: Planner, items: &[Item]) -> Outcome<(Plan, f64)> {
    let start = Instant::now();
    Ok((planner.plan(items)?, start.elapsed().as_secs_f64()))
}

fn within(seconds: u64) -> Planner {
    Planner::new().timeout(Duration::from_secs(seconds))
}

fn percent(plan: &Plan) -> f64 {
    100.0 * plan.lower_bound() as f64 / plan.height() as f64
}

fn solve_all(name: &str, cases: &[Case]) -> Outcome {
    let (mut solved, mut total, mut slowest) = (0, 0.0, 0f64);
    for (items, capacity) in cases {
        let (plan, time) = timed(within(10).capacity(*capacity), items)?;
        solved += usize::from(plan.outcome() == MeetsCapacity);
        (total, slowest) = (total + time, slowest.max(time));
    }
    if !cases.is_empty() {
        println!("{name:28} {solved:4} of {:2} {total:8.2} s {slowest:8.2} s", cases.len());
    }
    Ok(())
}

fn come_close(name: &str, items: &[Item]) -> Outcome {
    let first = percent(&within(0).plan(items)?);
    let (plan, time) = timed(within(5).tolerance(0.01), items)?;
    println!("{name:28} {:10} {first:9.1}% {:9.1}% {time:8.2} s", items.len(), percent(&plan));
    Ok(())
}

fn plan_many(name: &str, items: &[Item]) -> Outcome {
    print!("{name:28}");
    for seconds in [0, 1] {
        let (plan, time) = timed(within(seconds), items)?;
        print!(" {:9.1}% {time:8.2} s", percent(&plan));
    }
    println!();
    Ok(())
}
