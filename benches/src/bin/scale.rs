//! A million live blocks: the time to replace a random one, and the metadata of each.

use device_buddy::{Arena, Pool, backend::Sim};
use device_buddy_benches::{
    Outcome,
    subjects::{SPAN, Subject, offset_allocator},
    timing::{Race, print_table},
    workload::{Player, Step},
};

const BLOCKS: usize = 1_000_000;
const REPLACED: usize = 200_000;
const ROUNDS: usize = 11;

fn main() -> Outcome {
    let mut random = fastrand::Rng::with_seed(1);
    // From 256 B to 64 KiB, each doubling as likely as the next.
    let mut allocate = |slot| Step { slot, size: (256.0 * (8.0 * random.f64()).exp2()) as usize };
    let fill: Vec<Step> = (0..BLOCKS).map(&mut allocate).collect();
    // Each run gets its own choices, so that none finds the last one's descriptors in a cache.
    let mut victims = fastrand::Rng::with_seed(2);
    let replace = |slot| [Step { slot, size: 0 }, allocate(slot)];
    let churn: Vec<Step> =
        (0..2 * ROUNDS * REPLACED).map(|_| victims.usize(..BLOCKS)).flat_map(replace).collect();

    let mut arena = filled(Arena::new(SPAN)?, &fill);
    let mut pool = filled(Pool::builder(Sim::new()).build()?, &fill);
    let mut peer = filled(offset_allocator(BLOCKS), &fill);
    let mut race = Race::default();
    race.enter("Arena", churning(&mut arena, &churn));
    race.enter("Pool on Sim", churning(&mut pool, &churn));
    race.enter("offset-allocator", churning(&mut peer, &churn));
    let times = print_table(["random"].into_iter(), &[race.run(ROUNDS, 2 * REPLACED)]);
    times.print_ratio("Arena", "offset-allocator");
    times.print_ratio("Pool on Sim", "offset-allocator");

    let (bytes, blocks) = (arena.subject.metadata_bytes(), arena.subject.blocks().len());
    print_metadata("Arena", bytes, blocks);
    print_metadata("Pool on Sim", pool.subject.stats().metadata_bytes, pool.subject.blocks().len());
    Ok(())
}

fn filled<S: Subject>(subject: S, fill: &[Step]) -> Player<S> {
    let mut player = Player::new(subject, BLOCKS);
    player.play(fill);
    player
}

fn churning<S: Subject>(player: &mut Player<S>, churn: &[Step]) -> impl FnMut() {
    let mut runs = churn.chunks(2 * REPLACED);
    move || player.play(runs.next().expect("there are steps for every run"))
}

fn print_metadata(name: &str, bytes: usize, blocks: usize) {
    let (each, each_live) = (bytes / blocks, bytes / BLOCKS);
    println!(
        "{name}: {each} B of metadata a block ({blocks} with the free ones), {each_live} B a live block"
    );
}
