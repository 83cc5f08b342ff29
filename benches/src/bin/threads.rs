//! Two threads on one pool, against a pool each and a locked peer.

use device_buddy::{
    Pool,
    backend::{Backend, Host, Sim},
};
use device_buddy_benches::{
    Outcome,
    subjects::{Subject, offset_allocator},
    timing::{Race, Times, print_table},
    workload::{Player, Step},
};
use std::{
    sync::{Arc, Barrier, Mutex, mpsc},
    thread::{self, Scope},
};

const ROUNDS: usize = 31;
const REPLACEMENTS: usize = 100_000;
const LARGEST: usize = 64 << 10;

/// Draws a size.
type Sizes = fn(&mut fastrand::Rng) -> usize;

#[derive(Clone, Copy, Debug)]
enum Threads {
    /// The same two make every run, as a thread pool's workers would.
    Lasting,
    /// They are new in each run, so filling and returning their caches is timed too.
    New,
}

struct Load {
    steps: [Vec<Step>; 2],
    live: usize,
    threads: Threads,
}

fn main() -> Outcome {
    let uniform: Sizes = |rng| rng.usize(1..=LARGEST);
    let by_doubling: Sizes = |rng| (LARGEST as f64 / 2f64.powf(12.0 * rng.f64())) as usize;
    let shapes = [
        ("even, 16", uniform, 16),
        ("even, 1024", uniform, 1024),
        ("log, 16", by_doubling, 16),
        ("log, 1024", by_doubling, 1024),
    ];
    println!("Columns: how sizes up to 64 KiB are spread, and how many blocks a thread holds.");
    for threads in [Threads::Lasting, Threads::New] {
        println!("\n{threads:?} threads:");
        let mut races = Vec::new();
        for (_, sizes, live) in shapes {
            let load = Load { steps: [1, 2].map(|seed| steps(seed, sizes, live)), live, threads };
            races.push(race(&load)?);
        }
        let mean = print_table(shapes.iter().map(|(name, ..)| *name), &races);
        mean.print_ratio("Sim, a pool each", "Sim, one pool");
        mean.print_ratio("Host, a pool each", "Host, one pool");
        mean.print_ratio("offset-allocator in a Mutex", "Sim, one pool");
    }
    Ok(())
}

/// Fills `live` slots, replaces blocks at random, and frees them all.
fn steps(seed: u64, sizes: Sizes, live: usize) -> Vec<Step> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut steps = Vec::from_iter((0..live).map(|slot| Step { slot, size: sizes(&mut rng) }));
    for _ in 0..REPLACEMENTS {
        let slot = rng.usize(..live);
        steps.extend([Step { slot, size: 0 }, Step { slot, size: sizes(&mut rng) }]);
    }
    steps.extend((0..live).map(|slot| Step { slot, size: 0 }));
    steps
}

fn race(load: &Load) -> Outcome<Times> {
    fn pools<B: Backend>(backend: fn() -> B) -> Outcome<[[Pool<B>; 2]; 2]> {
        let pool = || Pool::builder(backend()).build();
        let one = pool()?;
        Ok([[one.clone(), one], [pool()?, pool()?]])
    }

    let locked = Mutex::new(offset_allocator(2 * load.live));
    let ([one_sim, two_sims], [one_host, two_hosts]) = (pools(Sim::new)?, pools(Host::new)?);
    Ok(thread::scope(|scope| {
        let mut race = Race::default();
        race.enter("Sim, one pool", on_two_threads(scope, one_sim, load));
        race.enter("Sim, a pool each", on_two_threads(scope, two_sims, load));
        race.enter("Host, one pool", on_two_threads(scope, one_host, load));
        race.enter("Host, a pool each", on_two_threads(scope, two_hosts, load));
        race.enter("offset-allocator in a Mutex", on_two_threads(scope, [&locked; 2], load));
        race.run(ROUNDS, 2 * load.steps[0].len())
    }))
}

/// Starts a worker for each subject. They make one run for each call of the result, and end when that is dropped.
fn on_two_threads<'a, S: Subject<Block: Send> + Send + 'a>(
    scope: &'a Scope<'a, '_>,
    subjects: [S; 2],
    load: &'a Load,
) -> impl FnMut() + 'a {
    let (both_ready, (done, has_ended)) = (Arc::new(Barrier::new(2)), mpsc::channel());
    let starts = Vec::from_iter(subjects.into_iter().zip(&load.steps).map(|(subject, steps)| {
        let ((start, starts), both_ready, done) =
            (mpsc::channel(), both_ready.clone(), done.clone());
        scope.spawn(move || {
            let mut player = Player::new(subject, load.live);
            for () in starts {
                let mut run = || {
                    both_ready.wait();
                    player.play(steps);
                };
                match load.threads {
                    Threads::Lasting => run(),
                    Threads::New => thread::scope(|inner| inner.spawn(run).join().unwrap()),
                }
                done.send(()).unwrap();
            }
        });
        start
    }));
    move || {
        starts.iter().for_each(|start| start.send(()).unwrap());
        starts.iter().for_each(|_| has_ended.recv().unwrap());
    }
}
