//! A long mixed run on several threads and streams of `Sim`, to see that nothing piles up.

use device_buddy::{Error, Growable, Limit, Pool, Uninit, backend::Sim};
use device_buddy_benches::Outcome;
use std::{sync::Mutex, thread};

const MIB: usize = 1 << 20;
const THREADS: usize = 4;
const SLOTS: usize = 512;
/// A thread stops allocating while it holds this much, so that the peak does not rise with the time.
const WORKING_SET: usize = 190 * MIB;
/// Threads and their streams are new in each shift. Buffers outlast them.
const SHIFTS: usize = 100;

fn main() -> Outcome {
    let operations = std::env::args().nth(1).map_or(Ok(100_000_000), |count| count.parse())?;
    let mut has_grown = false;
    // The second limit is about 1.1 times the peak, so pages move all the time.
    for limit in [Limit::None, Limit::Bytes(920 * MIB)] {
        println!("{operations} operations, limit {limit:?}");
        let [first, last] = soak(limit, operations)?;
        for (name, at) in [("reserved", 0), ("metadata", 1)] {
            let ratio = last[at] as f64 / first[at] as f64;
            println!("  {name}: {} after a tenth, {} at the end: {ratio:.3}", first[at], last[at]);
            has_grown |= ratio > 1.05;
        }
    }
    if has_grown { Err("something grew by more than 5%".into()) } else { Ok(()) }
}

/// The reserved and metadata bytes after a tenth of the operations, and after all.
fn soak(limit: Limit, operations: usize) -> Outcome<[[usize; 2]; 2]> {
    let sim = Sim::new();
    let pool = Pool::builder(sim.clone()).limit(limit).build()?;
    let mut held: [Vec<_>; THREADS] = std::array::from_fn(|_| (0..SLOTS).map(|_| None).collect());
    let (mailbox, mut marks) = (Mutex::new(None), Vec::new());
    for shift in 0..SHIFTS {
        thread::scope(|scope| {
            let work = |(thread, slots)| {
                let worker = Worker { sim: &sim, pool: &pool, mailbox: &mailbox };
                let rng = fastrand::Rng::with_seed((shift * THREADS + thread) as u64);
                scope.spawn(move || worker.run(slots, rng, operations / SHIFTS / THREADS))
            };
            let threads =
                Vec::from_iter(held.iter_mut().map(Vec::as_mut_slice).enumerate().map(work));
            threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
        })?;
        pool.check()?;
        let stats = pool.stats();
        marks.push([stats.reserved_bytes, stats.metadata_bytes]);
    }
    let stats = pool.stats();
    println!(
        "  peak live {} MiB, {} backend calls",
        stats.peak_live_bytes / MIB,
        stats.backend_calls
    );
    Ok([marks[SHIFTS / 10 - 1], marks[SHIFTS - 1]])
}

type Slot = Option<Uninit<u8, Sim>>;

struct Worker<'a> {
    sim: &'a Sim,
    pool: &'a Pool<Sim>,
    /// Buffers change threads through this.
    mailbox: &'a Mutex<Slot>,
}

impl Worker<'_> {
    fn run(
        &self,
        slots: &mut [Slot],
        mut rng: fastrand::Rng,
        operations: usize,
    ) -> Result<(), Error> {
        let stream = self.sim.new_stream();
        let own = self.pool.on_stream(&stream)?;
        let handles =
            [self.pool.clone(), own.labelled("soak"), (*own.budget("soak", 64 * MIB)).clone(), own];
        let mut growable: Growable<u8, Sim> = handles[3].alloc_growable(16 * MIB)?;
        let size_of = |slot: &Slot| slot.as_ref().map_or(0, Uninit::size);
        let (mut held, mut at) = (slots.iter().map(size_of).sum::<usize>() - size_of(&slots[0]), 0);
        for _ in 0..operations {
            // `held` leaves out the slot in hand.
            held += size_of(&slots[at]);
            at = rng.usize(..SLOTS);
            let slot = &mut slots[at];
            held -= size_of(slot);
            let outcome = match rng.u32(..1000) {
                0 => {
                    stream.stall();
                    continue;
                }
                1..4 => {
                    stream.resume();
                    continue;
                }
                4 => growable.resize(rng.usize(..=16 * MIB)),
                5..25 => {
                    std::mem::swap(slot, &mut self.mailbox.lock().expect("no thread panics"));
                    continue;
                }
                25..45 => slot.as_ref().map_or(Ok(()), |buffer| buffer.record_use(&handles[3])),
                _ if slot.take().is_some() || held > WORKING_SET => Ok(()),
                _ => {
                    let size = (8.0 * MIB as f64 / 2f64.powf(16.0 * rng.f64())) as usize;
                    handles[rng.usize(..8).min(3)]
                        .alloc_bytes(size)
                        .map(|buffer| *slot = Some(buffer))
                }
            };
            if !matches!(outcome, Err(Error::OutOfMemory(_))) {
                outcome?;
            }
        }
        stream.resume();
        Ok(())
    }
}
