//! Growth, moving, sleep and wake in any order, with failing driver calls, against a copy of every buffer's contents. A fuzz
//! target runs the same scripts.

use device_buddy::{Buffer, Contents, Error, Growable, Pool, View, backend::Cuda};
use stand_in_cuda::Gpu;

const MIB: usize = 1 << 20;
/// A buffer is marked, and checked, at every multiple of this.
const STRIDE: usize = MIB / 2;
const SLOTS: usize = 8;

enum Held {
    Plain(Buffer<u8, Cuda>),
    Growable(Growable<u8, Cuda>),
}

/// A buffer, and the byte at each multiple of the stride. `None` where a failed write may or may not have landed.
struct Slot(Held, Vec<Option<u8>>);

impl Slot {
    fn view(&self) -> View<'_, u8, Cuda> {
        match &self.0 {
            Held::Plain(buffer) => buffer.as_view(),
            Held::Growable(buffer) => buffer.as_view(),
        }
    }

    fn mark(&mut self, value: u8) -> Result<(), Error> {
        for (index, mark) in self.1.iter_mut().enumerate() {
            let byte = index * STRIDE..=index * STRIDE;
            *mark = None;
            match &mut self.0 {
                Held::Plain(buffer) => buffer.view_mut(byte)?.write_from(&[value]),
                Held::Growable(buffer) => buffer.view_mut(byte)?.write_from(&[value]),
            }?;
            *mark = Some(value);
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Error> {
        for (index, mark) in self.1.iter().enumerate() {
            let found = self.view().view(index * STRIDE..=index * STRIDE)?.read_to_vec()?;
            assert!(
                mark.is_none_or(|mark| found == [mark]),
                "{found:?} is not {mark:?} at {index}"
            );
        }
        Ok(())
    }
}

fn apply(
    pool: &Pool<Cuda>,
    slots: &mut [Option<Slot>],
    [op, slot, amount]: [u8; 3],
) -> Result<(), Error> {
    let (at, size) = (usize::from(slot) % SLOTS, (usize::from(amount) % 24 + 1) * STRIDE - 100);
    match (op % 10, &mut slots[at]) {
        (0..=2, slot @ None) => {
            let marks = vec![Some(0); size.div_ceil(STRIDE)];
            slot.insert(Slot(Held::Plain(pool.alloc_zeroed(size)?), marks)).mark(amount)?;
        }
        (3..=5, slot @ None) => {
            *slot = Some(Slot(Held::Growable(pool.alloc_growable(16 * MIB)?), Vec::new()))
        }
        (0 | 1, slot) => *slot = None,
        (2..=5, Some(slot)) => {
            if let Slot(Held::Growable(buffer), marks) = slot {
                if op % 10 == 2 {
                    buffer.truncate(size);
                }
                let outcome =
                    if op % 10 == 2 { buffer.shrink_to_fit() } else { buffer.resize(size) };
                marks.resize(buffer.len().div_ceil(STRIDE), Some(0));
                outcome?;
            }
            slot.check().and_then(|()| slot.mark(amount))?;
        }
        (6, _) if amount < 64 => _ = pool.trim()?,
        (7, _) if amount < 128 => {
            let contents = if amount % 4 == 0 { Contents::Discard } else { Contents::Save };
            let was_awake = !pool.is_asleep();
            // SAFETY: there is one thread, and all work goes through the pool's buffers.
            let outcome = unsafe { pool.sleep(contents) };
            if was_awake && pool.is_asleep() && contents == Contents::Discard {
                slots.iter_mut().flatten().for_each(|slot| slot.1.fill(Some(0)));
            }
            outcome?;
            assert_eq!(pool.stats().reserved_bytes, 0);
        }
        _ => pool.wake()?,
    }
    Ok(())
}

/// Each step of `script` is four bytes: an operation, a slot, an amount and the driver call to fail.
pub fn run(script: &[u8]) {
    let Some(gpu) = Gpu::acquire() else { return };
    let stream = Cuda::open(0).unwrap().stream().context().new_stream().unwrap();
    let pool = Pool::builder(Cuda::on_stream(&stream).unwrap()).limit(32 * MIB).build().unwrap();
    let mut slots = Vec::from_iter((0..SLOTS).map(|_| None));
    for step in script.chunks_exact(4) {
        let driver = gpu.stand_in().filter(|_| step[3] < 64);
        driver.inspect(|driver| {
            driver.fail_call(u64::from(step[3] / 2) + 1, [2, 999][usize::from(step[3] % 2)])
        });
        match apply(&pool, &mut slots, [step[0], step[1], step[2]]) {
            Ok(()) | Err(Error::OutOfMemory(_)) => {}
            Err(Error::Asleep) => assert!(pool.is_asleep()),
            Err(Error::Backend(error)) => assert!(driver.is_some(), "{error}"),
            Err(error) => panic!("{error}"),
        }
        driver.inspect(|driver| driver.clear_faults());
        pool.check().unwrap();
        gpu.stand_in()
            .inspect(|driver| assert_eq!(pool.stats().reserved_bytes, driver.used_memory(0)));
    }
    if script.len() % 8 < 4 {
        pool.wake().unwrap();
        slots.iter().flatten().for_each(|slot| slot.check().unwrap());
    }
}
