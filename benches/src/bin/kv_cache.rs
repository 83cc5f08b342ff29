//! Three ways to keep a server's KV caches in a fixed limit, and what appending to a host cache costs.
//!
//! The stand-in driver counts the calls. Nothing here is a GPU's figure.

use device_buddy::{
    Error, Growable, Pool, Uninit,
    backend::{Cuda, Host},
};
use device_buddy_benches::{Outcome, calls::memory_calls, timing::Race};
use stand_in_cuda::Gpu;
use std::{collections::VecDeque, hint::black_box};

const LIMIT: usize = 16 << 30;
const CACHES: usize = 32;
/// The bytes of one token in one cache.
const ROW: usize = 8 << 10;
const CONTEXT: usize = 8192;
const STEPS: usize = 20_000;
/// Caches grow by this many tokens, as they would by a block in a paged cache.
const STRIDE: usize = 16;

#[derive(Clone, Copy, Debug)]
enum Way {
    Growable,
    GreatestLength,
    /// By half again, into a new buffer. The copy itself is left out.
    Copying,
}

enum Cache {
    Growable(Box<Growable<u8, Cuda>>),
    Fixed(Uninit<u8, Cuda>),
}

impl Cache {
    fn new(pool: &Pool<Cuda>, way: Way) -> Result<Self, Error> {
        Ok(match way {
            Way::Growable => Self::Growable(pool.alloc_growable(CONTEXT * ROW)?.into()),
            Way::GreatestLength => Self::Fixed(pool.alloc_bytes(CONTEXT * ROW)?),
            Way::Copying => Self::Fixed(pool.alloc_bytes(0)?),
        })
    }

    fn make_room(&mut self, pool: &Pool<Cuda>, tokens: usize) -> Result<(), Error> {
        match self {
            Self::Growable(cache) => cache.reserve(tokens * ROW)?,
            Self::Fixed(cache) if cache.len() < tokens * ROW => {
                *cache =
                    pool.alloc_bytes((cache.len() / 2 * 3).clamp(tokens * ROW, CONTEXT * ROW))?;
            }
            Self::Fixed(_) => {}
        }
        Ok(())
    }
}

/// The tokens that a request has, and those that it ends with.
type Request = (usize, usize);

/// Whether the request has got room for its tokens.
fn fits(
    pool: &Pool<Cuda>,
    way: Way,
    caches: &mut Vec<Cache>,
    (tokens, _): Request,
) -> Outcome<bool> {
    let mut grow = || {
        while caches.len() < CACHES {
            caches.push(Cache::new(pool, way)?);
        }
        caches.iter_mut().try_for_each(|cache| cache.make_room(pool, tokens))
    };
    match grow() {
        Err(Error::OutOfMemory(_)) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

/// Serves an endless queue for `STEPS` steps. A request starts once there is room for its prompt, and the youngest makes way when
/// another cannot grow. Gives the requests that were served, and the driver calls for each.
fn serve(way: Way) -> Outcome<(usize, f64)> {
    let gpu = Gpu::acquire_stand_in().ok_or("the stand-in driver cannot run here")?;
    let driver = gpu.stand_in().ok_or("this is no stand-in")?;
    let pool = Pool::builder(Cuda::open(0)?).limit(LIMIT).build()?;
    let (mut rng, calls) = (fastrand::Rng::with_seed(1), memory_calls(driver));
    let mut length = || (4096.0 / 2f64.powf(5.0 * rng.f64())) as usize;
    let (mut waiting, mut batch, mut served, mut may_start) =
        (VecDeque::new(), Vec::new(), 0, true);
    for _ in (0..STEPS).step_by(STRIDE) {
        while may_start {
            let request = waiting.pop_front().unwrap_or_else(|| {
                let prompt = length();
                (prompt, prompt + length())
            });
            let mut caches = Vec::new();
            // A tenth of the limit is left for the running requests to grow into.
            let is_crowded = pool.stats().live_bytes + request.0 * ROW * CACHES > LIMIT / 10 * 9;
            may_start = !is_crowded && fits(&pool, way, &mut caches, request)?;
            if may_start { batch.push((request, caches)) } else { waiting.push_front(request) }
        }
        let mut at = 0;
        while let Some(((tokens, last), caches)) = batch.get_mut(at) {
            let longer = (*tokens + STRIDE).min(*last);
            if fits(&pool, way, caches, (longer, *last))? {
                (*tokens, at) = (longer, at + 1);
            } else if let Some((youngest, _)) = batch.pop() {
                waiting.push_front(youngest);
            }
        }
        let ended = batch.extract_if(.., |((tokens, last), _)| tokens == last).count();
        (served, may_start) = (served + ended, ended > 0);
    }
    Ok((served, (memory_calls(driver) - calls) as f64 / served as f64))
}

fn time_appends() -> Outcome {
    const ROWS: usize = 2048;
    let (pool, row) = (Pool::builder(Host::new()).build()?, [1.0f32; 768]);
    let most = ROWS * row.len();
    let append = |cache: &mut Growable<f32>| {
        (0..ROWS).for_each(|_| cache.extend_from_slice(black_box(&row)).unwrap());
    };
    let (mut kept, mut vec, mut race) = (pool.alloc_growable(most)?, Vec::new(), Race::default());
    race.enter("Vec, cleared", || {
        vec.clear();
        (0..ROWS).for_each(|_| vec.extend_from_slice(black_box(&row)));
        black_box(&mut vec);
    });
    race.enter("Growable, cleared", || {
        kept.clear();
        append(&mut kept);
    });
    race.enter("Growable, new in a warm pool", || append(&mut pool.alloc_growable(most).unwrap()));
    let times = race.run(101, ROWS);
    println!("\nAppending rows of 3 KiB on the host:");
    times.print_ratio("Growable, cleared", "Vec, cleared");
    times.print_ratio("Growable, new in a warm pool", "Vec, cleared");
    Ok(())
}

fn main() -> Outcome {
    println!("{:16} {:>16} {:>22}", "", "requests served", "memory calls for each");
    for way in [Way::Growable, Way::GreatestLength, Way::Copying] {
        let (served, calls) = serve(way)?;
        println!("{:16} {served:16} {calls:22.1}", format!("{way:?}"));
    }
    time_appends()
}
