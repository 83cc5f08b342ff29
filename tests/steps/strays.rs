//! A step from bytes, and later steps that stray from it in any way. Shared with `fuzz/`.

use device_buddy::{
    Buffer, Pool, StepStats, Steps,
    backend::{Backend, Host},
};
use std::time::Duration;

#[derive(Clone, Copy)]
enum Action {
    Allocate { size: usize, align: usize },
    Free(usize),
}

impl Action {
    fn new(kind: u8, value: u8) -> Self {
        match kind % 8 {
            0..=2 => Self::Free(value.into()),
            // Few sizes, so that a request often suits another's slot.
            3..=6 => Self::Allocate { size: 100 * (1 + usize::from(value % 5)), align: 1 },
            _ => Self::Allocate { size: 37 * usize::from(value), align: 1 << (value % 13) },
        }
    }
}

/// Live buffers, each filled with a number of its own.
struct Live<B: Backend>(Vec<(Buffer<u8, B>, u8)>, u8);

impl<B: Backend> Live<B> {
    fn perform(&mut self, pool: &Pool<B>, action: Action) -> usize {
        match action {
            Action::Allocate { size, align } => {
                self.1 = self.1.wrapping_add(1);
                let new = pool.alloc_aligned(size, align).unwrap();
                let (start, end) = (new.address(), new.address() + size);
                assert!(size == 0 || start.is_multiple_of(align));
                for (old, _) in self.0.iter().filter(|(old, _)| size > 0 && !old.is_empty()) {
                    assert!(end <= old.address() || old.address() + old.len() <= start, "overlap");
                }
                self.0.push((new.init_from_slice(&vec![self.1; size]).unwrap(), self.1));
                start
            }
            Action::Free(index) => {
                if let Some(index) = index.checked_rem(self.0.len()) {
                    let (buffer, mark) = self.0.remove(index);
                    assert!(buffer.read_to_vec().unwrap().iter().all(|&byte| byte == mark));
                }
                0
            }
        }
    }

    fn keep_only(&mut self, pool: &Pool<B>, count: usize) {
        while self.0.len() > count {
            self.perform(pool, Action::Free(count));
        }
    }
}

/// Returns the figures after the steps that stray.
pub fn run(bytes: &[u8]) -> StepStats {
    let (len, bytes) = bytes.split_first().map_or((0, bytes), |(len, rest)| (*len, rest));
    let (step, changes) = bytes.split_at(bytes.len().min(2 * usize::from(len % 96)));
    let step = Vec::from_iter(step.chunks_exact(2).map(|it| Action::new(it[0], it[1])));
    let pool = Pool::builder(Host::new()).build().unwrap();
    let mut steps = Steps::new(&pool).unwrap().planning_for(Duration::ZERO);
    let mut live = Live(Vec::new(), 0);
    let faithful = |steps: &mut Steps, live: &mut Live<Host>| {
        live.keep_only(&pool, 0);
        let handle = steps.begin().unwrap();
        let addresses = Vec::from_iter(step.iter().map(|&action| live.perform(handle, action)));
        live.keep_only(&pool, 0);
        addresses
    };
    faithful(&mut steps, &mut live);
    let planned = faithful(&mut steps, &mut live);
    assert_eq!(steps.stats().strayed, 0);

    // The changes pile up, so that steps stray ever further.
    let mut changed = step.clone();
    for change in changes.chunks_exact(4).take(64) {
        let (at, new) =
            (usize::from(change[1]) % (changed.len() + 1), Action::new(change[2], change[3]));
        match change[0] % 8 {
            0 | 1 => changed.insert(at, new),
            2 if at < changed.len() => changed[at] = new,
            3 if at < changed.len() => _ = changed.remove(at),
            4 if at < changed.len() => changed[at..].rotate_left(1),
            5 => changed.clone_from(&step),
            _ => {}
        }
        live.keep_only(&pool, [0, 0, 1, 2, 3, 8, 40, 100][usize::from(change[0] / 32)]);
        let handle = steps.begin().unwrap();
        changed.iter().for_each(|&action| _ = live.perform(handle, action));
    }
    let stats = steps.stats();
    assert_eq!(faithful(&mut steps, &mut live), planned, "straying leaves no trace");
    assert_eq!(steps.stats().strayed, stats.strayed);

    // Buffers may outlive the plan.
    let handle = steps.begin().unwrap().clone();
    step.iter().for_each(|&action| _ = live.perform(&handle, action));
    drop(steps);
    step.iter().for_each(|&action| _ = live.perform(&handle, action));
    live.keep_only(&pool, 0);
    pool.check().unwrap();
    assert_eq!(pool.stats().live_blocks, 0);
    stats
}
