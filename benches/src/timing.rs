//! Timing several contestants in turn, so that noise falls on all of them alike.

use std::{
    fmt,
    time::{Duration, Instant},
};

/// Contestants, each a piece of work that can be repeated.
#[derive(Default)]
pub struct Race<'a>(Vec<(&'static str, Pass<'a>)>);

type Pass<'a> = Box<dyn FnMut() + 'a>;

/// A contestant that has had this long, and three rounds, sits out the rest.
const TIME_EACH: Duration = Duration::from_secs(2);

/// Each contestant's median time for one operation, in nanoseconds.
#[derive(Debug)]
pub struct Times(pub Vec<(&'static str, f64)>);

impl<'a> Race<'a> {
    /// Adds a contestant.
    pub fn enter(&mut self, name: &'static str, work: impl FnMut() + 'a) {
        self.0.push((name, Box::new(work)));
    }

    /// Runs `rounds` rounds. In each, every contestant runs twice in a row: the first run undoes what
    /// the one before did to the caches, and the second is timed.
    pub fn run(mut self, rounds: usize, operations: usize) -> Times {
        let mut samples = vec![Vec::new(); self.0.len()];
        for _ in 0..rounds {
            for ((_, work), samples) in self.0.iter_mut().zip(&mut samples) {
                if samples.len() >= 3 && 2 * samples.iter().sum::<Duration>() > TIME_EACH {
                    continue;
                }
                work();
                let start = Instant::now();
                work();
                samples.push(start.elapsed());
            }
        }
        let median = |mut samples: Vec<Duration>| {
            samples.sort();
            samples[samples.len() / 2].as_secs_f64() * 1e9 / operations as f64
        };
        Times(self.0.iter().map(|(name, _)| *name).zip(samples.into_iter().map(median)).collect())
    }
}

impl fmt::Debug for Race<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

impl Times {
    /// The time of one contestant.
    pub fn of(&self, name: &str) -> f64 {
        self.0.iter().find(|(entered, _)| *entered == name).expect("it was entered").1
    }

    /// Each contestant's geometric mean over several races.
    pub fn mean(races: &[Self]) -> Self {
        let mean =
            |name| races.iter().map(|race| race.of(name).ln()).sum::<f64>() / races.len() as f64;
        Self(races[0].0.iter().map(|&(name, _)| (name, mean(name).exp())).collect())
    }

    /// Prints one contestant's time over another's.
    pub fn print_ratio(&self, name: &str, peer: &str) {
        println!("{name} / {peer}: {:.3}", self.of(name) / self.of(peer));
    }
}

/// Prints a column of times for each workload, and one of their geometric means, which it returns.
pub fn print_table<'a>(workloads: impl Iterator<Item = &'a str>, races: &[Times]) -> Times {
    let mean = Times::mean(races);
    print!("{:36}", "ns per operation");
    workloads.chain(["geo. mean"]).for_each(|name| print!(" {name:>14}"));
    for &(name, _) in &mean.0 {
        print!("\n{name:36}");
        races.iter().chain([&mean]).for_each(|race| print!(" {:14.1}", race.of(name)));
    }
    println!("\n");
    mean
}
