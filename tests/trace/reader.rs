//! The forms that a log comes in, and what can be wrong with one.

use crate::common::*;
use device_buddy::trace::{
    Action::{self, Allocate, AllocateFailure, Free},
    LogError, LogFault, LogReader,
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

fn read_from(input: impl Read) -> Result<Vec<Row>, LogError> {
    LogReader::new(input)?.map(|event| event.map(|it| (it.action, it.pointer, it.size))).collect()
}

fn read(log: impl AsRef<[u8]>) -> Result<Vec<Row>, LogError> {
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
        let lines = LogReader::new(log.as_bytes()).unwrap().map(|event| event.unwrap().line);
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
fn a_gzip_file_cut_or_damaged_anywhere_is_an_error() {
    let whole = gzip(SMALL);
    for len in 2..whole.len() {
        let error = read(&whole[..len]).unwrap_err();
        assert!(matches!(error.fault, LogFault::Io(_)), "cut to {len} bytes: {error}");
    }
    let mut wrong_checksum = whole.clone();
    wrong_checksum[whole.len() - 8] ^= 1;
    let error = read(wrong_checksum).unwrap_err();
    assert!(matches!(error, LogError { line: 8, fault: LogFault::Io(_), .. }), "{error}");
}

#[test]
fn a_bad_value_is_named_with_its_line_and_column() {
    let cases = [
        ("alloc,0x1,8", r#"Action is "alloc", but must be allocate, free or allocate failure"#),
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
    assert_eq!(message(log_of(&["allocate,\"0x1,8", "free,0x1\",8"])), expected(2));
    // Cut off inside the size, which would otherwise read as a smaller one.
    let cut = read(&SMALL[..SMALL.len() - 8]).unwrap_err();
    assert!(matches!(cut, LogError { line: 7, fault: LogFault::FieldCount { .. }, .. }), "{cut}");
}

#[test]
fn files_that_are_not_logs_are_refused() {
    let late_header = "\n".repeat(100) + SMALL;
    for log in ["", "\n", "Action,Size\nfree,1\n", "{\"segments\": []}", &late_header] {
        assert!(message(log).starts_with("line 1: found no header with the columns"), "{log:?}");
    }
    assert_eq!(
        message("\nSize,Action,Pointer,size"),
        "line 2: the header has two columns named Size"
    );
    let utf16: Vec<_> =
        format!("\u{feff}{SMALL}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(message(utf16), "line 1: the file is UTF-16; save it as UTF-8");
}

#[test]
fn an_endless_line_is_not_read_to_its_end() {
    let error = read_from(SMALL.as_bytes().chain(io::repeat(b'x'))).unwrap_err();
    assert!(matches!(error, LogError { line: 8, fault: LogFault::LineTooLong, .. }), "{error}");
}

#[test]
fn the_reader_ends_after_its_first_error() {
    let log = log_of(&["free,1,1", "oops", "free,2,2"]);
    let outcomes = LogReader::new(log.as_bytes()).unwrap().map(|event| event.is_ok());
    assert_eq!(Vec::from_iter(outcomes), [true, false]);
}
