//! Reading allocation logs and replaying them through a pool.
//!
//! ```
//! use device_buddy::{Pool, backend::Sim, trace::{LogReader, Replay}};
//!
//! let log = "Thread,Time,Action,Pointer,Size,Stream\n\
//!            0,00:00:00.000001,allocate,0x1,4096,0x0\n\
//!            0,00:00:00.000002,free,0x1,4096,0x0\n";
//! let pool = Pool::builder(Sim::new()).build()?;
//! let report = Replay::new(&pool).run(LogReader::new(log.as_bytes())?)?;
//! assert_eq!(report.peak_live_bytes, 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod crew;
mod event;
mod lines;
mod perform;
mod reader;
mod replay;
mod script;
mod verify;
mod writer;

pub use event::{Action, Event, LogError, LogFault};
pub use reader::LogReader;
pub use replay::{Replay, ReplayError, Report};
pub use script::Gaps;
pub use verify::Verify;
