//! The executor's cost for a node against bare channels, and its behaviour under overload.

use crossbeam_channel::{Receiver, Sender, unbounded};
use device_buddy::{
    backend::{Host, Sim},
    runtime::{DeviceManager, Executor, Function, Graph, Network, RuntimeError},
};
use device_buddy_benches::{
    Outcome,
    timing::{Race, print_table},
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

const RUNNERS: usize = 2;
const SIZES: [usize; 3] = [100, 1_000, 10_000];
const MIB: usize = 1 << 20;

fn main() -> Outcome {
    let device = DeviceManager::builder("cpu", Host::new()).runners(RUNNERS).start()?;
    device.add_network(Network::new("empty").function(Function::new("empty", |_| Ok(()))))?;
    let (executor, bare) = (Executor::builder().device(&device).build()?, Bare::start());
    let mut races = Vec::new();
    for nodes in SIZES {
        let (chain, fan) = (graph(&executor, nodes, |at| at - 1)?, graph(&executor, nodes, |_| 0)?);
        let repeats = 20_000 / nodes;
        let run = |graph: &Graph| {
            executor.run(graph.state().unwrap(), ()).unwrap().wait().result.unwrap()
        };
        let mut race = Race::default();
        race.enter("chain", || (0..repeats).for_each(|_| run(&chain)));
        race.enter("chain through channels", || {
            (0..repeats).for_each(|_| bare.run(Work::Chain(nodes)))
        });
        race.enter("fan-out", || (0..repeats).for_each(|_| run(&fan)));
        race.enter("fan-out through channels", || {
            (0..repeats).for_each(|_| bare.run(Work::Root(nodes)))
        });
        races.push(race.run(31, nodes * repeats));
    }
    print_table(["100 nodes", "1,000", "10,000"].into_iter(), &races);
    for (nodes, times) in SIZES.iter().zip(&races) {
        println!("{nodes} nodes:");
        times.print_ratio("chain", "chain through channels");
        times.print_ratio("fan-out", "fan-out through channels");
    }
    overload()
}

fn graph(executor: &Executor, nodes: usize, parent: fn(usize) -> usize) -> Outcome<Graph> {
    let mut graph = executor.graph("empty").node("0", "empty", ["cpu"]);
    for at in 1..nodes {
        let name = at.to_string();
        graph = graph.node(&name, "empty", ["cpu"]).order(&parent(at).to_string(), &name);
    }
    Ok(graph.build()?)
}

/// A node, with how many its graph still has.
#[derive(Clone, Copy)]
enum Work {
    Chain(usize),
    Root(usize),
    Leaf,
}

/// As many threads as a device manager has, which only pass nodes on: each from a runner to the
/// waiter, and its children from there to the runners.
struct Bare {
    to_run: Sender<Work>,
    results: Receiver<()>,
}

impl Bare {
    fn start() -> Self {
        let ((to_run, runs), (to_wait, waits), (done, results)) =
            (unbounded(), unbounded(), unbounded());
        for _ in 0..RUNNERS {
            let (runs, to_wait): (Receiver<Work>, _) = (runs.clone(), to_wait.clone());
            thread::spawn(move || runs.iter().try_for_each(|work| to_wait.send(work)));
        }
        let (next, mut leaves) = (to_run.clone(), 0);
        thread::spawn(move || {
            for work in waits {
                match work {
                    Work::Chain(1) => done.send(()).unwrap(),
                    Work::Chain(left) => next.send(Work::Chain(left - 1)).unwrap(),
                    Work::Root(nodes) => {
                        leaves = nodes - 1;
                        (0..leaves).for_each(|_| next.send(Work::Leaf).unwrap());
                    }
                    Work::Leaf if leaves == 1 => done.send(()).unwrap(),
                    Work::Leaf => leaves -= 1,
                }
            }
        });
        Self { to_run, results }
    }

    fn run(&self, work: Work) {
        self.to_run.send(work).unwrap();
        self.results.recv().unwrap();
    }
}

/// Memory admits 8 runs, and the queue as many. They are offered 80 at a time, with no pause.
fn overload() -> Outcome {
    const OFFERED: usize = 100_000;
    const LIMIT: usize = 68 * MIB;
    let start = |name: &str| -> Outcome<_> {
        let stage = |name| {
            Function::new(name, |_| {
                thread::sleep(Duration::from_micros(20));
                Ok(())
            })
        };
        let network = Network::new("model").function(stage("make").output::<u8>("y", 8 * MIB));
        let device = DeviceManager::builder(name, Sim::new()).limit(LIMIT).start()?;
        device.add_network(network.function(stage("take").input::<u8>("x", 8 * MIB)))?;
        Ok(device)
    };
    let devices = [start("a")?, start("b")?];
    let executor = Executor::builder().device(&devices[0]).device(&devices[1]).queue(8).build()?;
    let graph = executor.graph("split").node("1", "make", ["a", "b"]).node("2", "take", ["b", "a"]);
    let graph = graph.edge("1", "y", "2", "x").build()?;
    let (completed, mut refused, began) = (Arc::new(AtomicUsize::new(0)), 0, Instant::now());
    for offered in 1..=OFFERED {
        let counter = Arc::clone(&completed);
        match executor.run(graph.state()?, ()) {
            Ok(run) => {
                run.then(move |done| _ = counter.fetch_add(done.result.is_ok().into(), Relaxed))
            }
            Err(refusal) if matches!(refusal.error, RuntimeError::QueueFull) => refused += 1,
            Err(refusal) => return Err(refusal.error.into()),
        }
        // The next burst comes once there is room for a run, while the rest are still in flight.
        while offered % 80 == 0
            && offered - refused - completed.load(Relaxed) >= 8
            && began.elapsed().as_secs() < 100
        {
            thread::yield_now();
        }
    }
    executor.shutdown()?;
    let (completed, peaks) = (
        completed.load(Relaxed),
        devices.each_ref().map(|it| it.backend().stats().peak_reserved_bytes),
    );
    println!(
        "\n{OFFERED} runs offered: {completed} completed, {refused} refused; peaks {peaks:?} of {LIMIT} bytes"
    );
    if completed + refused != OFFERED || peaks.iter().any(|&peak| peak > LIMIT) {
        return Err("a run was lost or failed, or the limit was passed".into());
    }
    Ok(())
}
