//! A workload that runs twice on a growing range.

use super::{
    input::{is_usable_alignment, split},
    ops::Op,
    settings::{Subject, page_of},
    watched::Watched,
};
use device_buddy::{Growth, Pool};

pub fn run<B: Subject>(bytes: &[u8]) {
    let (mut settings, words) = split(bytes);
    let backend = Watched::new(B::default());
    let (ledger, page) = (backend.ledger.clone(), page_of(&backend));
    let builder = Pool::builder(backend).growth(Growth::Range);
    let pool = builder.chunk_size(page << settings.below(4)).build().unwrap();
    let ops: Vec<_> = words.map(|word| Op::decode(word, page)).collect();

    let workload = || {
        let (mut live, mut addresses) = (Vec::new(), Vec::new());
        for op in &ops {
            match *op {
                Op::Alloc { size, align }
                    if is_usable_alignment(align) && size.max(align) <= 128 * page =>
                {
                    let buffer = pool.alloc_aligned::<u8>(size, align).unwrap();
                    addresses.push(buffer.address());
                    live.push(buffer);
                }
                Op::Free { index, .. } if !live.is_empty() => drop(live.remove(index % live.len())),
                _ => {}
            }
        }
        addresses
    };
    let first = workload();
    let calls = ledger.books().calls;
    let second = workload();
    assert_eq!(ledger.books().calls, calls, "the second run called the backend");
    assert_eq!(second, first, "the second run took other addresses");
}
