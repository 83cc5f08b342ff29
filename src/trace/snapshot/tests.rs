//! The parts of an export that PyTorch's readers need and ours does not.

use super::{unpickler::unpickle, values::Value};
use crate::{Growth, Pool, backend::Sim, trace::Recorder};

#[test]
fn segments_and_their_entries_add_up_to_what_is_reserved_and_blocks_tile_them() {
    for (growth, segment_count) in [(Growth::Range, 2), (Growth::Chunks, 3)] {
        let recorder = Recorder::ring(100);
        let builder = Pool::builder(Sim::new()).growth(growth).chunk_size(2 << 20);
        let pool = builder.record(&recorder).build().unwrap();
        let [_low, _next, middle, _high] =
            [(); 4].map(|()| pool.alloc_bytes((8 << 20) - 1).unwrap());
        drop(middle);
        pool.trim().unwrap();

        let mut file = Vec::new();
        recorder.write_snapshot(&mut file).unwrap();
        let (values, root) = unpickle(&file[..]).unwrap();
        let number = |of, key| values.number(values.get(of, key)).unwrap() as i64;
        let list = |of, key| values.list(values.get(of, key));

        let segments = list(root, "segments");
        for &segment in segments {
            let mut at = number(segment, "address");
            for &block in list(segment, "blocks") {
                assert_eq!(number(block, "address"), at);
                at += number(block, "size");
            }
            assert_eq!(at - number(segment, "address"), number(segment, "total_size"));
        }
        let entries = values.list(list(root, "device_traces")[0]);
        let action = |&entry: &Value| values.text(values.get(entry, "action")).unwrap();
        let change = |&entry| match action(&entry) {
            "segment_map" | "segment_alloc" => number(entry, "size"),
            "segment_unmap" | "segment_free" => -number(entry, "size"),
            _ => 0,
        };
        let taken: i64 = entries.iter().map(change).sum();
        let listed: i64 = segments.iter().map(|&it| number(it, "total_size")).sum();
        assert_eq!([taken, listed], [pool.stats().reserved_bytes as i64; 2]);
        assert_eq!(segments.len(), segment_count);
        let allocated: i64 = segments.iter().map(|&it| number(it, "allocated_size")).sum();
        assert_eq!(allocated, 3 * ((8 << 20) - 1));
        let frees = entries.iter().map(action).filter(|it| it.starts_with("free"));
        assert_eq!(Vec::from_iter(frees), ["free_requested", "free_completed"]);
    }
}
