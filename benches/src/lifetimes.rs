//! Made-up, seeded inputs for the planner.

use device_buddy::plan::Item;
use fastrand::Rng;

const MIB: f64 = (1 << 20) as f64;

/// Between `largest / spread` and `largest`, evenly on a log scale.
fn log_uniform(rng: &mut Rng, largest: f64, spread: f64) -> f64 {
    largest / spread.powf(rng.f64())
}

fn item(start: u64, end: u64, bytes: f64) -> Item {
    Item::new(start..end, (bytes as usize).next_multiple_of(256)).aligned(256)
}

/// A server with room for `slots` requests. Each keeps state of its own size until another takes its
/// slot at random, and passes through layers whose activations have its size too.
pub fn requests(seed: u64, count: usize, slots: usize) -> Vec<Item> {
    let (mut rng, mut items, mut now) = (Rng::with_seed(seed), Vec::new(), 0);
    let mut live: Vec<(u64, f64)> = Vec::new();
    for _ in 0..count {
        if live.len() == slots {
            let (start, size) = live.swap_remove(rng.usize(..slots));
            items.push(item(start, now, size));
        }
        let size = log_uniform(&mut rng, 512.0 * MIB, 128.0);
        live.push((now, size / 2.0));
        for _ in 0..4 {
            let layer = [(0, 2, size / 4.0), (1, 4, size), (3, 5, size / 4.0)];
            items.extend(layer.map(|(start, end, size)| item(now + start, now + end, size)));
            now += 5;
        }
    }
    items.extend(live.into_iter().map(|(start, size)| item(start, now, size)));
    items
}

/// Continuous batching: each request has a key and a value cache in each of 8 layers, sized for its
/// prompt and answer. If `page` is given, they are instead replaced by larger ones every `page` tokens.
pub fn batching(seed: u64, count: usize, batch: usize, page: Option<u64>) -> Vec<Item> {
    const CACHES: u64 = 16;
    const TICKS: u64 = 2 * CACHES + 2;
    let (mut rng, mut items) = (Rng::with_seed(seed), Vec::new());
    let mut free_at = vec![0; batch];
    for _ in 0..count {
        let slot = free_at.iter_mut().min().expect("the batch has a slot");
        let prompt = log_uniform(&mut rng, 4096.0, 64.0) as u64;
        let answer = log_uniform(&mut rng, 1024.0, 32.0) as u64;
        let (first, page) = (*slot + rng.u64(..8), page.unwrap_or(answer));
        for from in (0..answer).step_by(page as usize) {
            let to = answer.min(from + page);
            let (start, end) = ((first + from) * TICKS, (first + to) * TICKS + 1);
            let bytes = ((prompt + to) * 2048) as f64;
            items.extend((0..CACHES).map(|at| item(start + 2 * at, end + 2 * at, bytes)));
        }
        let (start, bytes) = (first * TICKS, (prompt * 8192) as f64);
        items.extend((0..CACHES).map(|at| item(start + 2 * at, start + 2 * at + 3, bytes)));
        *slot = first + answer + 1;
    }
    items
}

/// Random starts, lengths and sizes, with about `live` buffers at once.
pub fn random(seed: u64, count: usize, live: usize) -> Vec<Item> {
    let mut rng = Rng::with_seed(seed);
    let one = |_| {
        let start = rng.u64(..16 * count as u64);
        let end = start + rng.u64(1..32 * live as u64);
        item(start, end, log_uniform(&mut rng, 64.0 * MIB, 64.0))
    };
    (0..count).map(one).collect()
}

/// The side of the square that [`cut_square`] cuts, and so the height that its buffers fit in.
pub const SQUARE: usize = 1 << 20;

/// A square of time and memory, cut again and again into two parts or a pinwheel of five, less the
/// fraction `dropped` of the parts.
pub fn cut_square(seed: u64, count: usize, dropped: f64) -> Vec<Item> {
    let (mut rng, mut parts) = (Rng::with_seed(seed), vec![(0, 1024, 1024)]);
    while parts.len() < count {
        let (start, end, size) = parts.swap_remove(rng.usize(..parts.len()));
        if end - start < 8 || size < 8 {
            parts.push((start, end, size));
            continue;
        }
        let (left, low) = (rng.u64(start + 1..end - 1), rng.usize(1..size - 1));
        let (right, high) = (rng.u64(left + 1..end), rng.usize(low + 1..size));
        match rng.u8(..3) {
            0 => parts.extend([(start, left, size), (left, end, size)]),
            1 => parts.extend([(start, end, low), (start, end, size - low)]),
            _ => parts.extend([
                (start, right, low),
                (right, end, high),
                (left, end, size - high),
                (start, left, size - low),
                (left, right, high - low),
            ]),
        }
    }
    parts.retain(|_| rng.f64() >= dropped);
    parts.into_iter().map(|(start, end, size)| Item::new(start..end, size * 1024)).collect()
}
