//! Reading PyTorch snapshots. The pickles are spelled out here, so that our own writer is not trusted.

use device_buddy::trace::{
    Action::{self, Allocate, AllocateFailure, Free, Reallocate},
    TraceError, TraceReader,
};
use flate2::{Compression, write::GzEncoder};
use std::io::{self, Read, Write};

type Pickle = Vec<u8>;

fn text(text: &str) -> Pickle {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

fn number(number: u64) -> Pickle {
    [&[0x8a, 9], &number.to_le_bytes()[..], &[0]].concat()
}

fn list(items: &[Pickle]) -> Pickle {
    [b"](", &items.concat()[..], b"e"].concat()
}

fn dict(entries: &[(&str, Pickle)]) -> Pickle {
    let entries: Vec<_> =
        entries.iter().map(|(key, value)| [text(key), value.clone()].concat()).collect();
    [b"}(", &entries.concat()[..], b"u"].concat()
}

fn whole(value: &[u8]) -> Pickle {
    [b"\x80\x05", value, b"."].concat()
}

fn entry(action: &str, address: u64, size: u64) -> Pickle {
    dict(&[("action", text(action)), ("addr", number(address)), ("size", number(size))])
}

fn block(state: &str, size: u64, requested: u64) -> Pickle {
    dict(&[("state", text(state)), ("size", number(size)), ("requested_size", number(requested))])
}

fn snapshot(blocks: &[Pickle], traces: &[Pickle]) -> Pickle {
    let segment =
        dict(&[("device", number(0)), ("address", number(1000)), ("blocks", list(blocks))]);
    whole(&dict(&[("segments", list(&[segment])), ("device_traces", list(traces))]))
}

fn rows(reader: Result<TraceReader<'_>, TraceError>) -> Vec<(u64, Action, u64, usize)> {
    reader
        .unwrap()
        .map(Result::unwrap)
        .map(|it| (it.line, it.action, it.pointer, it.size))
        .collect()
}

fn refusal(input: impl Read) -> String {
    TraceReader::new(input).unwrap_err().to_string()
}

#[test]
fn what_was_live_before_the_first_entry_is_allocated_first() {
    let entries = [
        entry("free_requested", 5000, 7),
        entry("alloc", 1512, 9),
        entry("free_completed", 5000, 7),
        entry("segment_alloc", 9000, 1 << 21),
        dict(&[("action", text("oom")), ("size", number(1 << 40))]),
        entry("alloc", u64::MAX, 3),
        entry("alloc", u64::MAX, 4),
    ];
    let blocks = [
        block("active_allocated", 512, 100),
        block("active_allocated", 512, 9),
        block("inactive", 512, 1),
        block("active_pending_free", 512, 200),
    ];
    let pickle = snapshot(&blocks, &[list(&entries)]);
    let expected = [
        (0, Allocate, 1000, 100),
        (0, Allocate, 2536, 200),
        (0, Allocate, 5000, 7),
        (2, Allocate, 1512, 9),
        (3, Free, 5000, 7),
        (5, AllocateFailure, 0, 1 << 40),
        (6, Allocate, u64::MAX, 3),
        (7, Reallocate, u64::MAX, 4),
    ];
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(&pickle).unwrap();
    for file in [zipped.finish().unwrap(), pickle] {
        assert_eq!(rows(TraceReader::new(&file[..])), expected);
        assert_eq!(TraceReader::new(&file[..]).unwrap().assumptions().live_before, 3);
    }
}

#[test]
fn requested_frees_count_where_no_completed_ones_were_kept() {
    let entries = list(&[entry("alloc", 1000, 5), entry("free_requested", 1000, 5)]);
    let [freed, pending] = ["inactive", "active_pending_free"]
        .map(|state| snapshot(&[block(state, 512, 5)], std::slice::from_ref(&entries)));
    assert_eq!(rows(TraceReader::new(&freed[..])), [(1, Allocate, 1000, 5), (2, Free, 1000, 5)]);
    assert_eq!(rows(TraceReader::new(&pending[..])), [(1, Allocate, 1000, 5)]);
}

#[test]
fn the_oldest_snapshots_are_a_list_of_segments() {
    let history = list(&[dict(&[("real_size", number(77))])]);
    let old =
        dict(&[("state", text("active_allocated")), ("size", number(512)), ("history", history)]);
    let pickle = whole(&list(&[dict(&[("address", number(64)), ("blocks", list(&[old]))])]));
    assert_eq!(rows(TraceReader::new(&pickle[..])), [(0, Allocate, 64, 77)]);
}

#[test]
fn the_device_that_needs_most_is_taken_unless_one_is_named() {
    let traces =
        [list(&[entry("alloc", 1, 1), entry("alloc", 2, 2)]), list(&[entry("alloc", 3, 4)])];
    let pickle = snapshot(&[], &traces);
    assert_eq!(TraceReader::new(&pickle[..]).unwrap().assumptions().chosen_device, Some(1));
    assert_eq!(rows(TraceReader::new(&pickle[..])).len(), 1);
    assert_eq!(rows(TraceReader::for_device(&pickle[..], 0)).len(), 2);
    let absent = TraceReader::for_device(&pickle[..], 2).unwrap_err();
    assert_eq!(absent.to_string(), "the snapshot has nothing on device 2");
}

#[test]
fn the_origin_is_the_users_own_frame_also_in_a_list_that_is_filled_after_it_is_stored() {
    let frame = |file, name| {
        dict(&[("filename", text(file)), ("name", text(name)), ("line", b"M\x2c\x01".into())])
    };
    let frames = [
        frame("??", "malloc"),
        frame("/env/torch/nn.py", "linear"),
        frame("/a/app/net.py", "step"),
    ];
    let backward = [
        frame("??", "torch::unwind::unwind()"),
        frame("??", "at::_ops::bmm::call(at::Tensor const&)"),
        frame("??", "torch::autograd::generated::BmmBackward0::apply(std::vector<at::Tensor>&&)"),
    ];
    let with = |address, more: (&str, Pickle)| {
        dict(&[
            ("action", text("alloc")),
            ("addr", number(address)),
            ("size", b"K\x01".into()),
            more,
        ])
    };
    let entries = [
        with(1, ("frames", [b"]\x94(", &frames.concat()[..], b"e"].concat())),
        with(2, ("frames", b"h\x00".into())),
        with(3, ("user_metadata", text("cache"))),
        with(4, ("frames", list(&backward))),
        with(5, ("frames", list(&backward[..2]))),
    ];
    let pickle = snapshot(&[], &[list(&entries)]);
    let origins = TraceReader::new(&pickle[..])
        .unwrap()
        .map(|event| event.unwrap().origin.unwrap().to_string());
    let (step, node) = ("app/net.py:300 step", "torch::autograd::generated::BmmBackward0::apply");
    assert_eq!(Vec::from_iter(origins), [step, step, "cache", node, "at::_ops::bmm::call"]);
}

#[test]
fn a_pickle_that_would_run_code_or_is_damaged_is_refused() {
    let cases: [(&[u8], &str); 11] = [
        (b"cos\nsystem\n", "byte 2: the pickle has opcode 0x63"),
        (b"NN\x93", "byte 4: the pickle has opcode 0x93"),
        (b"N)R", "byte 4: the pickle has opcode 0x52"),
        (b"\x80\x06", "its protocol is not from 2 to 5"),
        (b"", "lacks its values"),
        (b"]e", "ends that never began"),
        (b"}Na", "no such container"),
        (b"}(Nu", "a key has no value"),
        (b"h\x05", "has not stored"),
        (b"Nr\xff\xff\xff\x7f", "skips entries"),
        (b"}", "not a PyTorch memory snapshot"),
    ];
    for (pickle, expected) in cases {
        let found = refusal(&whole(pickle)[..]);
        assert!(found.contains(expected), "{found}");
    }
    let negative = dict(&[
        ("action", text("alloc")),
        ("addr", number(1)),
        ("size", b"J\xff\xff\xff\xff".into()),
    ]);
    let pickle = snapshot(&[], &[list(&[negative])]);
    assert_eq!(refusal(&pickle[..]), "line 1: a record of the snapshot has no usable \"size\"");
    (2..pickle.len()).for_each(|len| assert!(refusal(&pickle[..len]).ends_with("is cut off")));
}

#[test]
fn input_past_a_limit_is_not_read_to_its_end() {
    let endless =
        |start: &'static [u8], byte| refusal(b"\x80\x04".chain(start).chain(io::repeat(byte)));
    assert_eq!(endless(b"", b'('), "byte 66: the snapshot has more than 64 levels of nesting");
    assert!(endless(b"N", 0x85).ends_with("64 levels of nesting"));
    assert!(endless(b"X\xff\xff\xff\xff", b'x').ends_with("16777216 bytes in a string"));
    // A list that holds itself.
    assert!(refusal(&whole(b"]\x94h\x00a")[..]).contains("not a PyTorch memory snapshot"));
}

#[test]
fn damage_that_only_the_end_of_the_file_shows_is_refused() {
    let pickle = snapshot(&[], &[list(&[entry("alloc", 1, 0x77)])]);
    let mut zipped = GzEncoder::new(Vec::new(), Compression::none());
    zipped.write_all(&pickle).unwrap();
    let mut zipped = zipped.finish().unwrap();
    let size = zipped.windows(9).position(|it| it == &number(0x77)[..9]).unwrap() + 2;
    zipped[size] += 1;
    assert!(refusal(&zipped[..]).contains("checksum"));
    assert!(refusal(&pickle.repeat(2)[..]).ends_with("more follows its end"));
}

#[test]
fn one_record_cannot_stand_for_any_number() {
    let repeated = |record: Pickle| {
        let batch = [b"(", &b"h\x00".repeat(1 << 12)[..], b"e"].concat();
        [b"]", &record[..], b"\x94a", &batch.repeat(1 << 12)].concat()
    };
    let pickle = snapshot(&[], &[repeated(dict(&[]))]);
    assert_eq!(refusal(&pickle[..]), "the snapshot has more than 16777216 entries");
}
