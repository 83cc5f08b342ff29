//! Gives each test a CUDA driver: the real one if there is a GPU, or else a strict stand-in.
//!
//! ```
//! let Some(_gpu) = stand_in_cuda::Gpu::acquire() else { return };
//! let context = cudarc::driver::CudaContext::new(0).unwrap();
//! let stream = context.default_stream();
//! let numbers = stream.clone_htod(&[1, 2, 3]).unwrap();
//! assert_eq!(stream.clone_dtoh(&numbers).unwrap(), [1, 2, 3]);
//! // Dropped last, `_gpu` panics if anything above raced, broke a rule or leaked.
//! ```

mod control;
mod libraries;
mod real;

use std::io::Write;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use control::StandIn;
use libraries::Libraries;

/// The kernel `spin(u64 nanoseconds)`, which keeps its stream busy for that long.
pub const SPIN_PTX: &str = include_str!("spin.ptx");

/// Set this to `1` to use the stand-in even where there is a GPU.
const FORCE_STAND_IN: &str = "DEVICE_BUDDY_STAND_IN";

/// With this set to `n`, the stand-in runs its work before every `n`-th query, as a GPU might have.
const PROGRESS: &str = "STAND_IN_PROGRESS";

/// One bug can cause thousands of findings, and the first few are the useful ones.
const FINDINGS_SHOWN: usize = 20;

#[derive(Debug)]
enum Backend {
    Real(real::Device),
    StandIn(Libraries),
    Missing,
}

/// Chosen once, because cudarc keeps the first library that it finds.
fn backend() -> &'static Backend {
    static BACKEND: OnceLock<Backend> = OnceLock::new();
    BACKEND.get_or_init(|| {
        let forced = std::env::var_os(FORCE_STAND_IN).is_some_and(|value| value == "1");
        if !forced && let Some(device) = real::Device::open() {
            Backend::Real(device)
        } else if cfg!(all(target_os = "linux", target_pointer_width = "64")) {
            Backend::StandIn(Libraries::load())
        } else {
            Backend::Missing
        }
    })
}

/// On a GPU, keeps a stream busy for far longer than the host takes to queue a test's work, so that a
/// missing wait gives wrong data. The stand-in defers all work anyway, and there this does nothing.
///
/// # Safety
///
/// `stream` is a live stream of the live context `context`.
pub unsafe fn stall<C, S>(context: *mut C, stream: *mut S) {
    if let Backend::Real(device) = backend() {
        let time = std::time::Duration::from_millis(5);
        device.stall(context.addr(), stream.addr(), time).expect("the long kernel is launched");
    }
}

fn skip(reason: &str) -> Option<Gpu> {
    let thread = std::thread::current();
    // Bypasses the test runner's capture, which would hide the line for a passing test.
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", thread.name().unwrap_or("a test"));
    None
}

/// Sole use of the driver for one test. Declare it first, so that it is dropped last.
///
/// On the stand-in, dropping it runs pending work and panics if there were violations or leaks.
#[derive(Debug)]
#[must_use = "the checks run, and other tests may start, when this is dropped"]
pub struct Gpu {
    stand_in: Option<StandIn>,
    _turn: MutexGuard<'static, ()>,
}

impl Gpu {
    /// Waits for other tests to finish, then starts the stand-in afresh if it is in use.
    ///
    /// Prints a line and returns `None` where there is no GPU and the stand-in cannot run.
    pub fn acquire() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let stand_in = match backend() {
            Backend::Real(_) => None,
            Backend::StandIn(libraries) => Some(StandIn::reset(libraries)),
            Backend::Missing => return skip("no GPU, and the stand-in driver needs 64-bit Linux"),
        };
        Some(Self { stand_in, _turn: turn })
    }

    /// Like [`Gpu::acquire`], but also skips on a real driver.
    pub fn acquire_stand_in() -> Option<Self> {
        match backend() {
            Backend::Real(_) => skip(&format!("needs the stand-in driver; set {FORCE_STAND_IN}=1")),
            _ if std::env::var_os(PROGRESS).is_some() => skip("needs work to stay pending"),
            _ => Self::acquire(),
        }
    }

    /// Whether cudarc will find a cuBLAS to go with the driver.
    pub fn has_cublas() -> bool {
        match backend() {
            Backend::Real(_) => real::has_cublas(),
            Backend::StandIn(_) => true,
            Backend::Missing => false,
        }
    }

    /// The stand-in's controls, or `None` on a real driver.
    pub fn stand_in(&self) -> Option<&StandIn> {
        self.stand_in.as_ref()
    }

    /// Makes a child process use the same driver. A stand-in there has default settings.
    pub fn configure(&self, command: &mut Command) {
        if let Backend::StandIn(libraries) = backend() {
            libraries.expose_to(command);
            command.env(FORCE_STAND_IN, "1");
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Some(stand_in) = self.stand_in.as_ref().filter(|_| !std::thread::panicking()) else {
            return;
        };
        stand_in.drain();
        let report =
            list("violation", &stand_in.take_violations()) + &list("leak", &stand_in.take_leaks());
        assert!(report.is_empty(), "the stand-in CUDA driver found:{report}");
    }
}

fn list(kind: &str, findings: &[String]) -> String {
    let (shown, hidden) = findings.split_at(findings.len().min(FINDINGS_SHOWN));
    let mut lines: String = shown.iter().map(|finding| format!("\n  {kind}: {finding}")).collect();
    if !hidden.is_empty() {
        lines += &format!("\n  and {} more", hidden.len());
    }
    lines
}
