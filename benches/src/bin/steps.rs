//! Allocation logs as planned steps: efficiency, time to plan, and time against the ordinary pool.

use device_buddy::{
    Pool, Steps,
    backend::{Backend, Host, Sim},
};
use device_buddy_benches::{
    Outcome,
    timing::{Race, Times, print_table},
    workload::{Player, Workload},
};
use std::time::Instant;

fn main() -> Outcome {
    let workloads = Workload::from_arguments()?;
    let races = workloads.iter().map(race).collect::<Outcome<Vec<_>>>()?;
    let mean = print_table(workloads.iter().map(|workload| &*workload.name), &races);
    mean.print_ratio("planned on Sim", "ordinary on Sim");
    mean.print_ratio("planned on Host", "ordinary on Host");
    Ok(())
}

fn race(workload: &Workload) -> Outcome<Times> {
    let mut race = Race::default();
    enter(&mut race, ["planned on Sim", "ordinary on Sim"], Sim::new, workload)?;
    enter(&mut race, ["planned on Host", "ordinary on Host"], Host::new, workload)?;
    Ok(race.run(31, workload.steps.len()))
}

fn enter<'a, B: Backend>(
    race: &mut Race<'a>,
    [planned, ordinary]: [&'static str; 2],
    backend: fn() -> B,
    workload: &'a Workload,
) -> Outcome {
    let pool = Pool::builder(backend()).build()?;
    let mut steps = Steps::new(&pool)?;
    let mut player = Player::new(steps.begin()?.clone(), workload.slots);
    player.play(&workload.steps);
    let (live, start) = (pool.stats().peak_requested_bytes, Instant::now());
    steps.begin()?;
    println!(
        "{} {planned}: the region is {:.2}% live at the peak, planned in {:.2?}",
        workload.name,
        100.0 * live as f64 / steps.stats().region_bytes as f64,
        start.elapsed()
    );
    race.enter(planned, move || {
        steps.begin().unwrap();
        player.play(&workload.steps);
        assert_eq!(steps.stats().strayed, 0);
    });
    let mut player = Player::new(Pool::builder(backend()).build()?, workload.slots);
    race.enter(ordinary, move || player.play(&workload.steps));
    Ok(())
}
