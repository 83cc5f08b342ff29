//! Labels, call sites and the leak report.

use crate::rig::*;
use device_buddy::backend::{Addressable, Backend};

on_addressable_backends!(
    the_leak_report_adds_up_what_is_live,
    every_way_to_allocate_knows_its_caller,
    a_refusal_names_the_five_largest_holders,
);

fn the_leak_report_adds_up_what_is_live<B: Backend<Memory: Addressable>>(rig: &Rig<B>) {
    let pool = rig.pool();
    let layers = [300; 3].map(|size| pool.labelled("layer").alloc_bytes(size).unwrap());
    let mut renamed = pool.budget("tenant", MIB).labelled("old").alloc_bytes(200).unwrap();
    let mut named = pool.alloc_zeroed::<u8>(100).unwrap();
    renamed.set_label("new").and(named.set_label("late")).unwrap();
    let raw = pool.alloc_bytes(50).unwrap().into_raw();
    drop(pool.alloc_bytes(5000).unwrap());

    let report = pool.leak_report();
    let holdings = report.holdings.iter();
    let found =
        holdings.map(|it| (it.label.as_deref(), it.budget.as_deref(), it.buffers, it.bytes));
    let expected = [
        (Some("layer"), None, 3, 900),
        (Some("new"), Some("tenant"), 1, 200),
        (Some("late"), None, 1, 100),
        (None, None, 1, 50),
    ];
    assert_eq!(Vec::from_iter(found), expected);
    let start = "1.22 KiB still live:\n  900 B in 3 buffers \"layer\" from ";
    assert!(report.to_string().starts_with(start), "{report}");

    drop((layers, renamed, named));
    // SAFETY: it is a raw block of this pool, and is not used again.
    unsafe { pool.free_raw(raw) }.unwrap();
    assert_eq!(pool.leak_report().to_string(), "nothing is live");
    let _heirs = [100, 200, 300].map(|size| pool.alloc_bytes(size).unwrap());
    assert!(pool.leak_report().holdings.iter().all(|it| it.label.is_none()));
    audit(&pool);
}

fn every_way_to_allocate_knows_its_caller<B: Backend>(rig: &Rig<B>) {
    // Devices keep call sites unasked, also for a block that comes from the cache.
    let pool = rig.pool_with(|pool| pool.call_sites(rig.header() > 0));
    drop(pool.alloc_bytes(5).unwrap());
    let before = line!();
    let _a = pool.alloc_bytes(5).unwrap();
    let _b = pool.alloc_zeroed::<u8>(4).unwrap();
    let _c = pool.alloc_from_slice(&[0u8; 3]).unwrap();
    let _d = pool.alloc_uninit::<u8>(2).unwrap();
    let _e = pool.alloc_aligned::<u8>(1, 1024).unwrap();
    let _f = pool.alloc_growable::<u8>(1).unwrap();
    let sites = pool.leak_report().holdings.into_iter().map(|it| it.site.unwrap());
    let expected = Vec::from_iter((1..=6).map(|nth| (file!(), before + nth)));
    assert_eq!(Vec::from_iter(sites.map(|it| (it.file(), it.line()))), expected);
}

fn a_refusal_names_the_five_largest_holders<B: Backend>(rig: &Rig<B>) {
    let pool = rig.pool_with(|pool| pool.limit(2 * MIB));
    let _held = [3, 7, 1, 5, 2, 6, 4].map(|it| pool.labelled(it.to_string()).alloc_bytes(it));
    let holders = refusal(pool.alloc_bytes(GIB)).holders;
    assert_eq!(Vec::from_iter(holders.iter().map(|it| it.bytes)), [7, 6, 5, 4, 3]);
}
