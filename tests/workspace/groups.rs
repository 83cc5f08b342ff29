//! Memory groups, their managers and leases.

use crate::rig::*;
use device_buddy::{
    Error, Pool,
    backend::{Backend, Host, Sim},
    workspace::{Refusal::*, *},
};
use std::{
    cell::RefCell,
    thread,
    time::{Duration, Instant},
};

fn needing<B: Backend>(bytes: usize) -> Op<B> {
    Op::new(move || Declaration::new().slot("t", Slot::temporary::<u8>(bytes)))
}

fn regions(pool: &Pool, count: usize) -> Manager {
    MemoryGroup::new().slot("x", Slot::temporary::<u32>(64)).allocate(pool, count).unwrap()
}

#[test]
fn a_region_is_as_large_as_what_is_live_together() {
    let pool = pool(Host::new());
    let [small, large] = [1024, 4096].map(|bytes| needing(bytes).on(&pool));
    let bytes = |group: MemoryGroup| group.allocate(&pool, 1).unwrap().region_bytes();
    assert_eq!(bytes(MemoryGroup::new().operator(&small).operator(&large)), 4096);

    let late = MemoryGroup::new().slot("late", Slot::temporary::<u8>(2048).during(1..2));
    assert_eq!(bytes(late.clone().operator(&small).operator(&large)), 6144);
    let group = late.operator(&small).operator_during(0..1, &large);
    assert_eq!(bytes(group.clone()), 4096);

    let mut lease = group.allocate(&pool, 1).unwrap().acquire(&pool).unwrap();
    assert_eq!(refusal(lease.read::<u8>("late")), NotLive);
    lease.next_step();
    small.run(&lease, &mut []).unwrap();
    assert!(matches!(large.run(&lease, &mut []), Err(WorkspaceError::NoRoom { step: 1, .. })));
    lease.rewind();
    large.run(&lease, &mut []).unwrap();
}

#[test]
fn activations_pass_from_layer_to_layer_within_the_region() {
    const LAYERS: usize = 8;
    let pool = pool(Host::new());
    let increment = needing(256).running(|pack| {
        pack.write::<u8>("t")?.fill(0xFF);
        let (x, mut y) = (pack.read::<u32>("x")?, pack.write::<u32>("y")?);
        y.iter_mut().zip(&*x).for_each(|(y, x)| *y = x + 1);
        Ok(())
    });
    let increment = increment.on(&pool);
    let activation = |step| Slot::temporary::<u32>(64).during(step..step + 2);
    let group = (0..=LAYERS).fold(MemoryGroup::new(), |all, i| all.slot(("x", i), activation(i)));
    let manager = group.operator(&increment).allocate(&pool, 1).unwrap();
    assert_eq!(manager.region_bytes(), 3 * 256);

    let mut lease = manager.acquire(&pool).unwrap();
    lease.write::<u32>(("x", 0)).unwrap().fill(10);
    for layer in 1..=LAYERS {
        lease.next_step();
        let (x, y) = (lease.read::<u32>(("x", layer - 1)), lease.write::<u32>(("x", layer)));
        increment
            .run(&lease, &mut [Arg::input("x", x.unwrap()), Arg::output("y", y.unwrap())])
            .unwrap();
        assert_eq!(refusal(lease.read::<u32>(("x", layer))), Borrowed);
    }
    lease.next_step();
    assert_eq!(*lease.read::<u32>(("x", LAYERS)).unwrap(), [18; 64]);
    assert_eq!(refusal(lease.read::<u32>("y")), Missing);
}

#[test]
fn a_new_region_shows_nothing_of_earlier_buffers() {
    let pool = pool(Host::new());
    let address = pool.alloc_from_slice(&[7u32; 64]).unwrap().address();
    let lease = regions(&pool, 1).acquire(&pool).unwrap();
    let x = lease.read::<u32>("x").unwrap();
    assert_eq!((x.address(), &*x), (address, &[0; 64][..]));
}

#[test]
fn warm_runs_on_two_streams_call_no_backend_allocate_nothing_and_keep_their_addresses() {
    let sim = Sim::new();
    let pool = pool(sim.clone());
    let streams = [pool.clone(), pool.on_stream(sim.new_stream()).unwrap()];
    let op = Op::new(|| {
        let all = Declaration::new().slot("t", Slot::temporary::<u8>(1 << 20));
        all.slot("kept", Slot::persistent::<u8>(1 << 20))
    });
    let op = op.running(|pack| {
        let addresses = [pack.write::<u8>("t")?.address(), pack.read::<u8>("kept")?.address()];
        pack.value::<std::sync::Mutex<Vec<_>>>("seen")?.lock().unwrap().push(addresses);
        Ok(())
    });
    let (op, seen) = (op.on(&pool), std::sync::Mutex::new(Vec::<[usize; 2]>::new()));
    let manager = MemoryGroup::new().operator(&op).allocate(&pool, 2).unwrap();
    let round = || {
        for lease in streams.each_ref().map(|stream| manager.acquire(stream).unwrap()) {
            op.run(&lease, &mut [Arg::value("seen", &seen)]).unwrap();
        }
    };
    round();
    let (calls, stats) = (sim.stats().calls, pool.stats());
    (0..10).for_each(|_| round());
    assert_eq!((sim.stats().calls, pool.stats()), (calls, stats));
    let seen = seen.into_inner().unwrap();
    assert_eq!(seen, seen[..2].repeat(11));
    assert_disjoint(&[seen[0][0], seen[1][0], seen[0][1]].map(|address| (address, 1 << 20)));
}

#[test]
fn with_every_region_out_a_run_is_refused_times_out_or_waits() {
    let pool = pool(Host::new());
    let manager = regions(&pool, 2);
    let [first, second] = [(); 2].map(|()| manager.try_acquire(&pool).unwrap().unwrap());
    assert!(manager.try_acquire(&pool).unwrap().is_none());
    let (start, timeout) = (Instant::now(), Duration::from_millis(10));
    assert!(manager.acquire_timeout(&pool, timeout).unwrap().is_none());
    assert!(start.elapsed() >= timeout);

    thread::scope(|scope| {
        let patient = scope.spawn(|| manager.acquire(&pool).unwrap());
        let timed = scope.spawn(|| manager.acquire_timeout(&pool, Duration::MAX).unwrap().unwrap());
        thread::sleep(timeout);
        assert!(!patient.is_finished() && !timed.is_finished());
        drop((first, second));
    });
}

#[test]
fn concurrent_runs_never_share_a_region() {
    let pool = pool(Host::new());
    let manager = regions(&pool, 2);
    thread::scope(|scope| {
        for mark in 0..5 {
            let (pool, manager) = (&pool, &manager);
            scope.spawn(move || {
                for _ in 0..200 {
                    let lease = manager.acquire(pool).unwrap();
                    let mut x = lease.write::<u32>("x").unwrap();
                    x.fill(mark);
                    thread::yield_now();
                    assert_eq!(*x, [mark; 64]);
                }
            });
        }
    });
}

#[test]
fn regions_count_against_the_budget_until_the_last_lease_is_gone() {
    let pool = pool(Host::new());
    let (budget, group) = (pool.budget("runs", 2048), MemoryGroup::new());
    let group = group.slot("x", Slot::temporary::<u8>(1024));
    assert!(matches!(group.allocate(&budget, 3), Err(WorkspaceError::Pool(Error::OutOfMemory(_)))));
    let lease = group.allocate(&budget, 2).unwrap().acquire(&pool).unwrap();
    assert_eq!(budget.usage().requested_bytes, 2048);
    drop(lease);
    assert_eq!(budget.usage().requested_bytes, 0);
}

#[test]
fn bad_groups_are_errors() {
    let pool = pool(Host::new());
    for count in [0, usize::MAX] {
        let refused = MemoryGroup::new().allocate(&pool, count);
        assert!(matches!(refused, Err(WorkspaceError::BadRegionCount(_))));
    }
    let lasting = MemoryGroup::new().slot("x", Slot::persistent::<u8>(1));
    assert_eq!(refusal(lasting.allocate(&pool, 1)), NotTemporary);
}

#[test]
fn an_operator_cannot_run_another_in_the_room_that_it_has() {
    thread_local!(static REACHED: RefCell<Option<(Lease, Workspace)>> = const { RefCell::new(None) });
    let pool = pool(Host::new());
    let outer = needing(64).running(|_| {
        Ok(REACHED
            .with_borrow(|it| it.as_ref().map(|(lease, op)| op.run(lease, &mut [])))
            .unwrap()?)
    });
    let outer = outer.on(&pool);
    let manager = MemoryGroup::new().operator(&outer).allocate(&pool, 1).unwrap();
    REACHED.set(Some((manager.acquire(&pool).unwrap(), needing(64).on(&pool))));
    REACHED.with_borrow(|reached| {
        let (lease, other) = reached.as_ref().unwrap();
        assert!(matches!(outer.run(lease, &mut []), Err(WorkspaceError::NoRoom { .. })));
        other.run(lease, &mut []).unwrap();
    });
    REACHED.take();
}
