//! Logs for the tests of the reader and of the command.

use flate2::{Compression, write::GzEncoder};
use std::{io::Write, path::PathBuf};

/// 3 MiB and 1 MiB, then 2 MiB in place of the first: at most 4 MiB are live.
pub const SMALL: &str = "\
Thread,Time,Action,Pointer,Size,Stream
7,10:00:00.000001,allocate,0x7f00,3145728,0x0
7,10:00:00.000002,allocate,0x7fa0,1048576,0x0
7,10:00:00.000003,free,0x7f00,3145728,0x0
7,10:00:00.000004,allocate,0x7f00,2097152,0x0
7,10:00:00.000005,free,0x7fa0,1048576,0x0
7,10:00:00.000006,free,0x7f00,2097152,0x0
";

pub const MIB: usize = 1 << 20;

/// A log with only the columns that matter. Its first row is line 2.
pub fn log_of(rows: &[&str]) -> String {
    rows.iter().fold("Action,Pointer,Size\n".to_owned(), |log, row| log + row + "\n")
}

pub fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn bundled(name: &str) -> PathBuf {
    PathBuf::from(format!("{}/traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR")))
}
