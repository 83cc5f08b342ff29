//! What a capture forbids while it lasts. Breaking a rule invalidates the captures behind it.

use super::Driver;
use super::capture::Capture;
use super::timeline::{Kind, QueueId};
use crate::status::{Code, Outcome, Refusal, misuse};

/// Calls that are potentially unsafe whatever their arguments. Those that take a stream or an
/// event check for themselves, because a more specific rule may come first.
pub const POTENTIALLY_UNSAFE: &[&str] = &[
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemAddressReserve",
    "cuMemAddressFree",
    "cuMemCreate",
    "cuMemRelease",
    "cuMemMap",
    "cuMemUnmap",
    "cuMemSetAccess",
];

/// `CUstreamCaptureMode`, which both captures and threads have.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CaptureMode {
    #[default]
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

impl CaptureMode {
    pub fn from_raw(mode: u32) -> Outcome<Self> {
        match mode {
            0 => Ok(Self::Global),
            1 => Ok(Self::ThreadLocal),
            2 => Ok(Self::Relaxed),
            _ => Err(misuse(Code::INVALID_VALUE, format!("unknown capture mode {mode}"))),
        }
    }
}

impl Driver {
    pub fn exchange_capture_mode(&mut self, mode: u32) -> Outcome<u32> {
        let previous = self.capture_modes.insert(self.thread, CaptureMode::from_raw(mode)?);
        Ok(previous.unwrap_or_default() as u32)
    }

    /// Refuses a potentially unsafe call if the calling thread's mode bars it.
    pub(super) fn check_capture_mode(&mut self) -> Outcome {
        let mode = self.capture_modes.get(&self.thread).copied().unwrap_or_default();
        let barring = self.captures_where(|capture| {
            if capture.thread == self.thread {
                mode != CaptureMode::Relaxed && capture.mode != CaptureMode::Relaxed
            } else {
                mode == CaptureMode::Global && capture.mode == CaptureMode::Global
            }
        });
        let what = "potentially unsafe during a capture, and barred by this thread's capture mode";
        self.forbid(&barring, Code::CAPTURE_UNSUPPORTED, what)
    }

    pub(super) fn check_legacy_use(&mut self, queue: QueueId) -> Outcome {
        let what = "the legacy stream cannot be used while a blocking stream captures";
        self.forbid(&self.captures_barring(queue), Code::CAPTURE_IMPLICIT, what)
    }

    pub(super) fn check_context_wait(&mut self, device: usize) -> Outcome {
        let barring = self.captures_where(|c| c.members.values().any(|m| m.device == device));
        self.forbid(&barring, Code::CAPTURE_UNSUPPORTED, "a stream of the context is capturing")
    }

    /// Refuses the call if `queue` is capturing. `what` follows "is capturing, and".
    pub(super) fn forbid_in_capture(&mut self, queue: QueueId, code: Code, what: &str) -> Outcome {
        let Some(id) = self.capture_of(queue) else { return Ok(()) };
        let what = format!("{} is capturing, and {what}", self.timeline.describe(queue));
        Err(self.invalidate(id, code, what))
    }

    /// The captures that `queue` would implicitly wait for: none, unless it is a legacy stream.
    pub(super) fn captures_barring(&self, queue: QueueId) -> Vec<usize> {
        let (device, kind) = (self.timeline.device(queue), self.timeline.kind(queue));
        self.captures_where(|capture| {
            let mut members = capture.members.values();
            kind == Kind::Legacy && members.any(|m| m.device == device && m.kind.is_blocking())
        })
    }

    /// Invalidates capture `id`, unless it has ended, and gives the refusal to return.
    pub(super) fn invalidate(&mut self, id: usize, code: Code, what: impl Into<String>) -> Refusal {
        if let Some(capture) = self.captures.get_mut(&id) {
            capture.invalidated = true;
        }
        misuse(code, what)
    }

    fn forbid(&mut self, barring: &[usize], code: Code, what: &str) -> Outcome {
        for &id in barring {
            self.capture(id).invalidated = true;
        }
        if barring.is_empty() { Ok(()) } else { Err(misuse(code, what)) }
    }

    fn captures_where(&self, test: impl Fn(&Capture) -> bool) -> Vec<usize> {
        self.captures.iter().filter(|(_, capture)| test(capture)).map(|(&id, _)| id).collect()
    }
}
