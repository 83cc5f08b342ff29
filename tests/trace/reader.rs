//! The forms that a log comes in, and what can be wrong with one.

use crate::common::*;
use device_buddy::trace::{
    Action::{self, Allocate, AllocateFailure, Free, Reallocate},
    TraceError, TraceFault, TraceReader,
};
use std::io::{self, Read};

type Row = (Action, u64, usize);

const SMALL_ROWS: [Row; 6] = [
    (Allocate, 0x7f00, 3 * MIB),
    (Allocate, 0x7fa0, MIB),
    (Free, 0x7f00, 3 * MIB),
    (Allocate, 0x7f00, 2 * MIB),
    (Free, 0x7fa0, MIB),
    (Free, 0x7f00, 2 * MIB),
];

fn read_from(input: impl Read) -> Result<Vec<Row>, TraceError> {
    TraceReader::new(input)?.map(|event| event.map(|it| (it.action, it.pointer, it.size))).collect()
}

fn read(log: impl AsRef<[u8]>) -> Result<Vec<Row>, TraceError> {
    read_from(log.as_ref())
}

#[track_caller]
fn message(log: impl AsRef<[u8]>) -> String {
    read(log).unwrap_err().to_string()
}

#[test]
fn plain_and_gzipped_logs_read_alike() {
    let (front, back) = SMALL.split_at(100);
    for log in [SMALL.into(), gzip(SMALL), [gzip(front), gzip(back)].concat()] {
        assert_eq!(read(log).unwrap(), SMALL_ROWS);
    }
}

#[test]
fn logs_that_editors_and_spreadsheets_saved_read_alike() {
    let each_line = |change: fn(&str) -> String| SMALL.lines().map(change).collect::<String>();
    let forms = [
        SMALL.trim_end().to_owned(),
        SMALL.replace('\n', "\r\n"),
        SMALL.replace('\n', "\r"),
        SMALL.replace('\n', "\n\n,,,,,\n"),
        SMALL.replace('\n', ",,\n"),
        SMALL.replace(',', ";"),
        SMALL.replace(',', "\t"),
        SMALL.replace(',', " , "),
        SMALL.to_uppercase(),
        SMALL.replace(",0x0\n", ".0,0x0\n"),
        SMALL.replace(",0x0\n", ".00,0x0\n"),
        format!("\u{feff}{SMALL}"),
        format!("Run of Tuesday, second try\n\n{SMALL}"),
        each_line(|line| format!("\"{}\"\n", line.replace(',', "\",\""))),
        each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n"),
    ];
    for log in forms {
        assert_eq!(read(&log).unwrap(), SMALL_ROWS, "{log:?}");
        assert_eq!(read(gzip(&log)).unwrap(), SMALL_ROWS, "{log:?}");
    }
    assert_eq!(read(format!("\u{feff}{}", log_of(&["free,1,2"]))).unwrap(), [(Free, 1, 2)]);
}

#[test]
fn every_spelling_that_rmm_has_used_is_read() {
    let log = "Time,Action,Pointer,Size,Stream\n\
               15:04:05:000001,allocate,0xffffffffffffffff,1,0\n\
               15:04:05:000002,free,4096,0,94\n\
               15:04:05:000003,allocate failure,(nil),512,0x5e\n";
    let expected = [(Allocate, u64::MAX, 1), (Free, 4096, 0), (AllocateFailure, 0, 512)];
    assert_eq!(read(log).unwrap(), expected);
}

#[test]
fn events_know_their_lines() {
    for ending in ["\n", "\r\n", "\r"] {
        let log = format!("title\n{}", log_of(&["free,1,1", "", "free,2,2"])).replace('\n', ending);
        let lines = TraceReader::new(log.as_bytes()).unwrap().map(|event| event.unwrap().line);
        assert_eq!(Vec::from_iter(lines), [3, 5]);
    }
}

#[test]
fn input_may_arrive_a_byte_at_a_time_between_interruptions() {
    struct Trickle<'a>(&'a [u8], bool);
    impl Read for Trickle<'_> {
        fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
            self.1 = !self.1;
            if self.1 {
                return Err(io::ErrorKind::Interrupted.into());
            }
            self.0.by_ref().take(1).read(target)
        }
    }
    for log in [SMALL.replace('\n', "\r\n").into_bytes(), gzip(SMALL)] {
        assert_eq!(read_from(Trickle(&log, false)).unwrap(), SMALL_ROWS);
    }
}

#[test]
fn a_log_that_is_cut_off_anywhere_gives_its_whole_rows_and_says_so() {
    for whole in [gzip(SMALL), SMALL.into()] {
        let mut counts = Vec::new();
        for len in 2..whole.len() {
            let Ok(mut reader) = TraceReader::new(&whole[..len]) else { continue };
            let rows = Vec::from_iter(
                reader.by_ref().map(Result::unwrap).map(|it| (it.action, it.pointer, it.size)),
            );
            assert_eq!(rows, SMALL_ROWS[..rows.len()], "cut to {len} bytes");
            let is_whole = whole[0] == b'T'
                && (rows.is_empty()
                    || [&b"\n"[..], b",", b",0", b",0x0"]
                        .iter()
                        .any(|it| whole[..len].ends_with(it)));
            assert!(
                is_whole || reader.assumptions().cut_off_at == Some(rows.len() as u64 + 2),
                "{len}"
            );
            counts.push(rows.len());
        }
        assert!((1..=6).all(|count| counts.contains(&count)) && counts.last() == Some(&6));
    }
}

#[test]
fn the_end_of_a_log_is_read_with_no_header() {
    let reader = TraceReader::new(&SMALL.as_bytes()[50..]).unwrap();
    assert!(reader.assumptions().lacks_header);
    assert_eq!(read(&SMALL[50..]).unwrap(), SMALL_ROWS[1..]);
}

#[test]
fn the_logs_of_rmms_first_logger_are_read() {
    let log = "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,Current Allocs,Start,End,Elapsed,Location\n\
               Alloc,0,0x7f00,0,512,0,0,1,0.1,0.2,0.1,join.cu:40\n\
               Realloc,0,0x7f00,0,1024,0,0,1,0.3,0.4,0.1,join.cu:41\n\
               Free,0,0x7f00,0,0,0,0,0,0.5,0.6,0.1,join.cu:42\n";
    assert_eq!(
        read(log).unwrap(),
        [(Allocate, 0x7f00, 512), (Reallocate, 0x7f00, 1024), (Free, 0x7f00, 0)]
    );
    let pool = device_buddy::Pool::builder(device_buddy::backend::Sim::new()).build().unwrap();
    let events = || TraceReader::new(log.as_bytes()).unwrap();
    let report = device_buddy::trace::Replay::new(&pool).run(events()).unwrap();
    assert_eq!((report.peak_live_bytes, report.gaps), (1024, Default::default()));
    assert_eq!(events().next().unwrap().unwrap().origin.as_deref(), Some("join.cu:40"));
}

#[test]
fn endless_blank_rows_are_not_read_to_their_end() {
    let error = read_from(SMALL.as_bytes().chain(io::repeat(b'\n'))).unwrap_err();
    assert!(matches!(error.fault, TraceFault::TooManyBlankRows), "{error}");
}

#[test]
fn a_damaged_gzip_file_is_an_error() {
    let whole = gzip(SMALL);
    let mut wrong_checksum = whole.clone();
    wrong_checksum[whole.len() - 8] ^= 1;
    let error = read(wrong_checksum).unwrap_err();
    assert!(matches!(error, TraceError { line: 8, fault: TraceFault::Io(_), .. }), "{error}");
}

#[test]
fn a_bad_value_is_named_with_its_line_and_column() {
    let cases = [
        ("take,0x1,8", r#"Action is "take", but must be allocate, free or allocate failure"#),
        ("free,7f00,8", r#"Pointer is "7f00", but must be 0x and hex digits"#),
        ("free,0x,8", r#"Pointer is "0x""#),
        ("free,0x10000000000000000,8", r#"Pointer is "0x10000000000000000""#),
        ("free,0x1,-8", r#"Size is "-8", but must be a whole number of bytes"#),
        ("free,0x1,1.5E+09", r#"Size is "1.5E+09""#),
        ("free,0x1,1.000", r#"Size is "1.000""#),
        ("free,0x1,", r#"Size is """#),
        ("free,0x1,18446744073709551616", r#"Size is "18446744073709551616""#),
        ("free,0x1,\u{1b}[2J", r#"Size is "\u{1b}[2J""#),
    ];
    for (row, expected) in cases {
        let found = message(log_of(&["allocate,0x1,8", row]));
        assert!(found.starts_with(&format!("line 3: {expected}")), "{found}");
    }
}

#[test]
fn a_row_of_the_wrong_width_is_refused() {
    let expected =
        |found| format!("line 2: the row has {found} values, but the header has 3 columns");
    assert_eq!(message(log_of(&["allocate,0x1"])), expected(2));
    assert_eq!(message(log_of(&["allocate,0x1,1,024"])), expected(4));
}

#[test]
fn files_that_are_not_logs_are_refused() {
    let late_header = "\n".repeat(100) + SMALL;
    for log in ["", "\n", "Action,Size\nfree,1\n", &late_header] {
        assert!(message(log).starts_with("line 1: found no header with the columns"), "{log:?}");
    }
    assert_eq!(
        message("\nSize,Action,Pointer,size"),
        "line 2: the header has two columns named Size"
    );
}

#[test]
fn utf16_is_read_by_its_byte_order_mark() {
    let text = format!("\u{feff}{}", SMALL.replace(',', "\t").replace('\n', "\r\n"));
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        let log = Vec::from_iter(text.encode_utf16().flat_map(encode));
        assert_eq!(read(&log).unwrap(), SMALL_ROWS);
        assert_eq!(read(gzip(&log)).unwrap(), SMALL_ROWS);
        assert!(message(&log[2..]).contains("UTF-16 with no byte-order mark"));
    }
}

#[test]
fn other_formats_are_named() {
    let long_line = [&b"SQLite format 3\0"[..], &[0; 100_000]].concat();
    let files: [(&[u8], &str); 10] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04\x14\0\0\0", "zip"),
        (b"PK\x03\x04\x14\0\0\0xl/workbook.xml", "xlsx"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "xls"),
        (b"%PDF-1.7\n", "pdf"),
        (b"\n<!DOCTYPE html>\n<html>", "html"),
        (b"\x89PNG\r\n\x1a\n", "png"),
        (b"\x28\xb5\x2f\xfd\0\0\0\0", "zst"),
        (b"PAR1\x15\x04", "parquet"),
        (&long_line, "sqlite"),
    ];
    for (file, name) in files {
        let plan = device_buddy::trace::Lifetimes::read(file).unwrap_err().to_string();
        for found in [message(file), message(gzip(file)), plan] {
            assert!(found.starts_with("the file is ") && found.contains(name), "{found}");
        }
    }
    // These titles begin as a bitmap and a program do.
    for title in ["BM run", "MZ run"] {
        assert_eq!(read(format!("{title}\n{SMALL}")).unwrap(), SMALL_ROWS);
    }
}

#[test]
fn deallocate_is_a_free() {
    assert_eq!(read(SMALL.replace("free", "Deallocate")).unwrap(), SMALL_ROWS);
}

#[test]
fn labels_that_are_not_utf8_stay_distinct() {
    let log =
        b"Action,Pointer,Size,Label\nalloc,1,1,caf\xe9\nalloc,2,1,caf\xe8\nalloc,3,1,caf\xc3\xa9\n";
    let labels = TraceReader::new(&log[..]).unwrap().map(|it| it.unwrap().origin.unwrap());
    assert_eq!(Vec::from_iter(labels), [r"caf\xe9", r"caf\xe8", "café"].map(Into::into));
}

#[test]
fn a_quoted_cell_may_span_lines_but_a_stray_quote_hides_no_row() {
    let log = "\"Title\nAction,Pointer,Size,Note\n\nfree,1,1,\"two\r\nlines\"\nfree,2,2,\n";
    let lines = TraceReader::new(log.as_bytes()).unwrap().map(|event| event.unwrap().line);
    assert_eq!(Vec::from_iter(lines), [4, 6]);
    let many = "free,2,2,\n".repeat(300_000);
    for rest in ["free,2,2,\n", "free,2,2,\"b\"\n", &many] {
        let found = message(format!("Action,Pointer,Size,Note\nfree,1,1,\"a\n{rest}"));
        assert!(found.starts_with("line 2: a quote is not closed"), "{found}");
    }
}

#[test]
fn an_endless_line_is_not_read_to_its_end() {
    let error = read_from(SMALL.as_bytes().chain(io::repeat(b'x'))).unwrap_err();
    assert!(matches!(error, TraceError { line: 8, fault: TraceFault::LineTooLong, .. }), "{error}");
}

#[test]
fn the_reader_ends_after_its_first_error() {
    let log = log_of(&["free,1,1", "oops", "free,2,2"]);
    let outcomes = TraceReader::new(log.as_bytes()).unwrap().map(|event| event.is_ok());
    assert_eq!(Vec::from_iter(outcomes), [true, false]);
}
